import json
import os
import random
import re
import subprocess
import sys
import tracemalloc

import pytest
import torch
from typer.main import get_command

import treefold
from treefold.cli._app import app

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}


@pytest.mark.parametrize("seed", range(10))
def test_savings_count_the_distinct_prefixes(cli, jsonl, seed):
    rng = random.Random(seed)
    rows = [rng.choices(range(3), k=rng.randint(1, 8)) for _ in range(rng.randint(1, 30))]
    every = [tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)]
    result = cli("inspect", jsonl(*({"input_ids": row} for row in rows)), "--json").json()
    for way, prefixes in (("unfolded", every), ("folded", set(every))):
        assert result["tokens"][way] == len(prefixes)
        assert result["attention_pairs"][way] == sum(map(len, prefixes))
    assert sum(run["sequences"] for run in result["runs"] if run["parent"] is None) == len(rows)


def test_the_whole_output(cli, jsonl):
    path = jsonl({"prompt": "Colour? ", "completions": ["red", "ruby", "blue"]})
    assert cli("inspect", path).out.splitlines() == [
        "Rollouts   3 from rollouts.jsonl",
        "Columns    prompt, completions (completion)",
        "Tokenizer  bytes",
        "",
        "8 tokens x3  Colour?",
        "├── 1 token x2  r",
        "│   ├── 2 tokens  ed",
        "│   └── 3 tokens  uby",
        "└── 4 tokens  blue",
        "",
        "                   unfolded    folded    saving",
        "Tokens                   35        18     1.94x",
        "Attention pairs         222       141     1.57x",
        "",
        "No costly forks: rows that part do not go on alike.",
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [[n // 4] * 50 + [n] for n in range(3000)],
        [[0] * n + [1] for n in range(1200)],
    ],
    ids=["wide", "deep"],
)
def test_a_large_forest_fits_the_screen(cli, jsonl, rows):
    outcome = cli("inspect", jsonl(*({"input_ids": row} for row in rows)), "--lines", 20)
    drawing = outcome.out.split("\n\n")[1].splitlines()
    assert 15 <= len(drawing) <= 20
    assert all(len(line) <= 80 and "token" in line for line in drawing)


def test_text_stays_text(cli, jsonl):
    path = jsonl({"prompt": "[/b] :smile: \x1b[2J\x9b\u202e\r", "completion": "é"})
    assert r"[/b] :smile: \x1b[2J\x9b\u202e\ré" in cli("inspect", path).out


def test_a_tokenizer_counts_its_own_tokens(cli, jsonl, tokenizer_folder):
    path = jsonl({"prompt": "<end>", "completions": ["a", "b"]})
    result = cli("inspect", path, "--model", tokenizer_folder(), "--json").json()
    assert result["tokens"] == {"unfolded": 6, "folded": 4, "saving": 1.5}


def test_mistakes_get_one_message(cli, jsonl, tmp_path):
    assert "nowhere.jsonl: No such file" in cli("inspect", tmp_path / "nowhere.jsonl").error()
    assert "holds no .jsonl" in cli("inspect", tmp_path).error()
    path = jsonl({"prompt": "q", "completion": "a"}, {"prompt": "q", "completion": "\ud83d"})
    assert "line 2: '\\ud83d' is only half" in cli("inspect", path).error()
    assert "no rollouts after --skip 2" in cli("inspect", path, "--skip", 2).error()
    assert "cannot load a tokenizer" in cli("inspect", path, "--tokenizer", tmp_path).error()
    assert "no tokens" in cli("inspect", jsonl({"input_ids": []})).error()


def test_as_a_module_in_an_ascii_locale(jsonl):
    command = [sys.executable, "-m", "treefold", "inspect", jsonl({"input": "é", "output": "a"})]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert "3 tokens  ?a" in done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize(
    "prompt", ["q" * 50_000, [{"role": "user", "content": "q" * 50_000}]], ids="tm"
)
def test_a_prompt_is_held_once_for_all_its_completions(cli, jsonl, prompt):
    path = jsonl({"prompt": prompt, "completions": list(map(str, range(1000)))})
    cli("inspect", path, "--limit", 1)  # so that imports do not count
    tracemalloc.start()
    try:
        result = cli("inspect", path, "--json").json()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10_000_000 < result["tokens"]["unfolded"] / 5


@pytest.mark.parametrize(
    ("config", "folds", "saving"),
    [
        ({"model_type": "llama"}, True, 8 / 6),
        ({"model_type": "bloom", "n_head": 4, "n_layer": 40}, False, 1),
        (
            {"model_type": "llama", "max_position_embeddings": 3, "rope_parameters": DYNAMIC},
            False,
            1,
        ),
        ({"model_type": "t5"}, False, 1),
        ({"model_type": "no such type"}, None, 8 / 6),
    ],
)
def test_whether_a_model_folds_is_told_from_its_config(cli, jsonl, tmp_path, config, folds, saving):
    """The vocabulary alone would take 25 GB."""
    (tmp_path / "model.json").write_text(
        json.dumps(config | {"hidden_size": 128, "vocab_size": 10**8})
    )
    path = jsonl({"prompt": "qq", "completions": ["a", "bbb"]})
    result = cli("inspect", path, "--model", tmp_path / "model.json", "--json").json()
    assert (result["model"]["folds"], result["tokens"]["saving"]) == (folds, saving)
    assert bool(result["model"]["cause"]) == (not folds)


def test_the_version_says_what_was_built(cli):

    found = cli("--version", "--json").json()
    assert found["version"] == treefold.__version__
    assert [gpu["fault"] for gpu in found["gpus"]] == [None] * torch.cuda.device_count()
    assert cli("--version").out.split()[:2] == ["treefold", treefold.__version__]


@pytest.mark.gpu
def test_the_version_tries_the_card(cli):
    found = cli("--version", "--json").json()
    assert "sm_90a" in found["gpu_kernels"]["architectures"]
    assert {gpu["fault"] for gpu in found["gpus"]} == {None}


def test_the_help_lists_every_command_in_a_section(cli):

    sections = cli("--help").out.partition("Folding:")[2].strip("\n").split("\n\n")
    names = [re.findall(r"^  (\w+)", section, re.MULTILINE) for section in sections]
    assert names[0] == ["inspect", "compare"]
    assert {name for some in names for name in some} == set(get_command(app).commands)

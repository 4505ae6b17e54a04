"""The loop with nothing staged: compiled and PyTorch candidates, and a real model server."""

import contextlib
import http.client
import shutil
import socket
import subprocess
import time
from pathlib import Path

import numpy
import pytest
from search_support import by_number, events

EXAMPLE = Path(__file__).parents[3] / "examples/tune/transpose"
REFERENCE = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) * 2

def get_inputs():
    return [torch.rand(16, 16)]

def get_init_inputs():
    return []
"""
ANSWER = """Idea: {0}
```python
import torch

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return {0}
```
"""


def test_the_example_is_compiled_checked_and_timed(tune):
    report = tune("run", EXAMPLE, "--grid", "--candidates", 1)
    assert report["run"] == "transpose-run"
    assert report["best"]["verdict"]["timing"]["samples"] == 9


def test_a_wrong_pytorch_candidate_is_repaired(tune):
    Path("relu.py").write_text(REFERENCE)
    Path("reply-0").write_text(ANSWER.format("x * 2"))  # right only for positive inputs
    Path("reply-1").write_text(ANSWER.format("x + x.abs()"))
    options = ["--command", "cat reply-$TREEFOLD_PARENT", "--search", "greedy", "--no-compile"]
    report = tune("run", "relu.py", *options, "--candidates", 2, "--feedback", "none")
    assert by_number(report, "outcome") == {1: "wrong", 2: "right"}
    assert report["best"]["lineage"] == [0, 1, 2]


def test_baselines_that_were_timed_on_shared_memory_are_named(tune):
    Path("relu.py").write_text(REFERENCE)
    tune("init", "relu.py", "-o", "run")
    log, notes = Path("run/events.jsonl"), []
    for code in ("x + x.abs()", "x.abs() + x"):
        Path("model_new.py").write_text(ANSWER.format(code).split("```")[1].removeprefix("python"))
        tune("submit", "run", "model_new.py", "--parent", 0)
        [node] = tune("evaluate", "run", "--no-compile", "--profile", "none")["runs"][0][
            "candidates"
        ]
        notes.append(str(node["verdict"]["notes"]))
        log.write_text(log.read_text().replace(', "own_memory": true', ""))
    assert ["may be too high" in note for note in notes] == [False, True]


def save_random_model(path):
    """A Llama of one layer, which can write only letters and so never ends a reply."""
    import gguf

    letters = [f"<0x{code:02X}>" for code in range(256)]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *letters])
    writer.add_token_types([2, 3, 3] + [gguf.TokenType.BYTE] * 256)
    random = numpy.random.default_rng(0)
    head = numpy.zeros((259, 32), "float32")
    head[3 + ord("a") : 3 + ord("z")] = random.uniform(1, 2, (25, 32))
    writer.add_tensor("output.weight", head)
    writer.add_tensor("token_embd.weight", random.uniform(1, 2, (259, 32)).astype("float32"))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", numpy.ones(32, "float32"))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(
            f"blk.0.{name}.weight", random.normal(0, 0.01, (32, 32)).astype("float32")
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's llama-server on PATH")
    model = tmp_path_factory.mktemp("llama") / "model.gguf"
    save_random_model(model)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "--model", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--threads", "1", "--chat-template", "chatml", "--offline", "--log-disable"]
    with subprocess.Popen(command) as server:
        try:
            while not is_ready(port):
                assert server.poll() is None
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def is_ready(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        with contextlib.suppress(ConnectionError):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False


@pytest.mark.parametrize(("api", "path"), [("openai", "/v1"), ("anthropic", "")])
def test_a_real_server_plans_and_is_cut_off(tune, run, llama_server, api, path):
    options = ["--model", "any", "--api", api, "--base-url", llama_server + path]
    assert "the reply was cut off" in tune.error("run", run, *options, "--reply-tokens", 4)
    assert [len(event["plan"]) for event in events(run) if "plan" in event] == [4] * 5
    assert tune("report", run)["spent"]["tokens"] > 20 * 500  # 20 prompts, a token a letter

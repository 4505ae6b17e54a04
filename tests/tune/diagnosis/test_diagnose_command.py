"""The command, users' tools, and profiling with a stand-in for ncu that replays its pages."""

import json
import os
import sys

import pytest
from typer.testing import CliRunner

from treefold.cli.tune import app
from treefold.tune import diagnosis
from treefold.tune.judge import Judge, Launch, Settings
from treefold.tune.tasks import load_task

NCU = """#!/bin/sh
case "$*" in
  *--export*) echo "$*" > "$CASE_LOG"; eval "$COLLECT";;
  *"--page raw"*) cat "$CASE/raw.csv";;
  *cuda,sass) cat "$CASE/lines.csv";;
  *) cat "$CASE/sass.csv";;
esac
"""
COLLECTS = 'while [ "$1" != --export ]; do shift; done; echo report > "$2"'
WORKER = """
import json, os, shutil, sys
shutil.copy(os.environ["CASE"] + "/trace.json", sys.argv[2])
open(sys.argv[4], "w").write(json.dumps({"flops": 0, "bytes": 2e8, "precision": "float32"}))
"""
TASK = """
class Model: ...
def get_inputs(): ...
def get_init_inputs(): ...
"""


def command(*arguments, status=0):
    result = CliRunner().invoke(app, ["diagnose", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status
    return result.output


@pytest.fixture
def profile_spills(recorded, tmp_path, monkeypatch):
    (tmp_path / "ncu").write_text(NCU)
    (tmp_path / "ncu").chmod(0o755)
    (tmp_path / "task.py").write_text(TASK)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CASE", str(recorded / "spills.defect"))

    def profile(collect, timeout=60):
        launch = Launch(
            command=[sys.executable, "-c", WORKER],
            cwd=tmp_path,
            env={**os.environ, "COLLECT": collect, "CASE_LOG": str(tmp_path / "arguments")},
            marked=True,
            binaries=[recorded / "planted.sass"],
            build_log=(recorded / "ptxas.log").read_text(),
            sources=[],
        )
        with Judge(Settings(device="cuda", cache=tmp_path / "cache")) as judge:
            monkeypatch.setattr(judge, "launch", lambda *_: launch)
            task = load_task(tmp_path / "task.py")
            return diagnosis.diagnose(
                diagnosis.profile_candidate(task, judge=judge, timeout=timeout)
            )

    return profile


def test_a_task_is_traced_and_its_longest_kernels_are_counted(profile_spills, tmp_path):
    report = profile_spills(COLLECTS)
    assert report["notes"] == []
    assert "inputs and outputs would take 59.7 us" in report["roofline"]
    finding = report["findings"][0]
    assert (finding["tool"], finding["estimated"]) == ("spills", False)
    assert finding["evidence"][0].startswith("ptxas: 32 registers")
    for option in ("--clock-control none", "::regex:smooth:", "--profile-from-start off"):
        assert option in (tmp_path / "arguments").read_text()


@pytest.mark.parametrize(
    ("collect", "note"),
    [
        ("echo '==ERROR== ERR_NVGPUCTRPERM - The user does not have permission'; exit 1", "denies"),
        ("echo '==ERROR== LibraryNotLoaded'; echo bye; exit 9", "LibraryNotLoaded"),
        ("echo '==WARNING== No kernels were profiled.'", "No kernels were profiled"),
        ("echo /tmp/elsewhere", "ncu wrote no counters.ncu-rep"),
        ("sleep 60", "did not end within"),
    ],
)
def test_without_counters_the_rest_still_gives_advice(profile_spills, collect, note):
    report = profile_spills(collect, timeout=4 if "sleep" in collect else 60)
    assert any(each.startswith("No counters: ") and note in each for each in report["notes"])
    assert (report["findings"][0]["tool"], report["findings"][0]["estimated"]) == ("spills", True)


def test_the_command_reads_files_and_saves_them_as_one(recorded, tmp_path):
    case = recorded / "bank-conflicts.defect"
    text = command(
        case / "raw.csv", case / "sass.csv", case / "lines.csv", "--save", tmp_path / "p"
    )
    assert "1. Shared memory has bank conflicts: at most 2.04x [bank-conflicts]" in text
    assert "memory.cu:" in text
    assert command(tmp_path / "p") == text


def test_the_command_chooses_kernels_and_tools(recorded):
    sass = recorded / "planted.sass"
    report = json.loads(command(sass, "--kernel", "relax", "--json"))
    assert (len(report["kernels"]), len(report["findings"])) == (2, 1)
    report = json.loads(command(sass, "--tool", "spills", "--tool", "division", "--json"))
    assert {finding["tool"] for finding in report["findings"]} == {"spills", "division"}
    assert len(json.loads(command("--list-tools", "--json"))["tools"]) == 25
    for mistake, message in {"--kernel": "No kernel's name", "--tool": "no tool named"}.items():
        assert message in command(sass, mistake, "absent", status=1)


def test_a_kernels_name_stays_text(recorded, tmp_path):
    trace = (recorded / "small-grid.defect/trace.json").read_text()
    (tmp_path / "t").write_text(trace.replace("few_blocks", r"[red]\u001b[2J"))
    assert r"[red]\x1b[2J" in command(tmp_path / "t")


PLUGINS = '''
def exits(kernel):
    """Counts EXIT instructions."""
    count = sum(at["opcode"] == "EXIT" for at in kernel["instructions"])
    yield {"title": "Exits", "evidence": [f"{count} of them"], "advice": "Stay.", "gain": 3}

def for_compute(kernel):
    return [{"title": "Compute", "advice": "Less."}]
for_compute.bounds = ["compute"]

def broken(kernel):
    return [{"title": "No advice"}]
'''


def test_users_add_tools_through_an_entry_point(recorded, tmp_path, monkeypatch):
    (tmp_path / "my_tools.py").write_text(PLUGINS)
    (package := tmp_path / "my_tools-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: my-tools\nVersion: 1\n")
    names = ("exits", "for_compute", "broken", "absent")
    entries = "".join(f"{name} = my_tools:{name}\n" for name in names)
    (package / "entry_points.txt").write_text(f"[treefold.tune.tools]\n{entries}")
    monkeypatch.syspath_prepend(tmp_path)

    case = recorded / "bank-conflicts.defect"
    profile = diagnosis.load([case / "raw.csv", case / "sass.csv", case / "lines.csv"])
    report = diagnosis.diagnose(profile)
    assert [finding["tool"] for finding in report["findings"]] == ["exits", "bank-conflicts"]
    assert report["findings"][0]["evidence"] == ["1 of them"]
    assert [note.split()[2] for note in report["notes"]] == ["absent", "broken"]
    assert diagnosis.call_tool("for_compute", profile)["findings"][0]["gain"] is None
    assert "Counts EXIT instructions." in [tool["summary"] for tool in diagnosis.list_tools()]

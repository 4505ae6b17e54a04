import shutil
from pathlib import Path

import pytest
from search_support import BOWL, GRID, by_number, events, kernel, submit, write_task

from treefold.tune.judge import Energy, Judge


def opened(tune, run, count=1):
    return tune("next", run, "--count", count)["open"]


def test_a_round_is_judged_on_a_copy_and_carried_back(tune, run, task):
    assert [job["candidate"] for job in opened(tune, run, 4)] == [1, 2, 3, 4]
    for text in (kernel(50), kernel(10, answer=41), "if (", kernel(200)):
        submit(tune, run, text)
    shutil.rmtree(task)
    shutil.move(run, "elsewhere")
    assert tune("evaluate", "elsewhere")["runs"][0]["waiting"] == 0
    shutil.move("elsewhere", run)

    report = tune("report", run)
    assert by_number(report, "speedup") == {1: 2, 2: None, 3: None, 4: 0.5}
    assert by_number(report, "outcome") == {
        1: "right",
        2: "wrong",
        3: "does_not_compile",
        4: "right",
    }
    assert (report["best"]["candidate"], report["best"]["author"]) == (1, "a test")
    assert report["best"]["diff"].endswith("-us=100\n+us=50")


def test_next_repeats_the_open_candidates(tune, run):
    assert opened(tune, run, 2) == opened(tune, run, 2)
    submit(tune, run, kernel(50), "--candidate", 2)
    assert [job["candidate"] for job in opened(tune, run, 2)] == [1, 3]


def test_a_failure_is_repaired_three_times_and_then_remembered(tune, task):
    tune("init", task, "-o", "run", "--search", "greedy")
    submit(tune, "run", kernel(1, answer=0), "--parent", 0, note="guess the answer")
    for attempt in (1, 2, 3):
        tune("evaluate", "run")
        [job] = opened(tune, "run")
        assert (job["repair"], job["parent"]) == (True, attempt)
        assert f"got {attempt - 1}" in job["situation"]
        assert "Its aim: guess the answer" in job["situation"]
        assert f"answer={attempt - 1}" in job["source"]
        submit(tune, "run", kernel(1, answer=attempt))
    tune("evaluate", "run")
    [job] = opened(tune, "run")
    assert (job["repair"], job["parent"]) == (False, 0)
    assert "guess the answer (wrong: error: got 0)" in job["situation"]
    assert by_number(tune("report", "run"), "dead") == {
        1: True,
        2: True,
        3: True,
        4: True,
        5: False,
    }


def test_the_memory_credits_an_idea_and_not_its_repair(tune, task):
    tune("init", task, "-o", "run", "--search", "greedy")
    broken = submit(tune, "run", kernel(25, answer=0), "--parent", 0, note="use tiles")
    submit(tune, "run", kernel(25), "--parent", broken, note="mend a typo")
    submit(tune, "run", kernel(125), "--parent", 0, note="unroll")
    tune("evaluate", "run")
    situation = opened(tune, "run")[0]["situation"]
    assert "changed:\n- use tiles (4.00x)" in situation
    assert "slower:\n- unroll (0.80x)" in situation


def test_the_deadline_leaves_candidates_waiting(tune, run):
    submit(tune, run, kernel(50, first="sleep 600"), "--parent", 0)
    [result] = tune("evaluate", run, "--seconds", 0.5)["runs"]
    assert (result["waiting"], result["candidates"][0]["outcome"]) == (1, "waiting")


def test_what_a_deadline_cut_off_goes_last(tune, run, tmp_path):
    tune("init", write_task(tmp_path / "endless", kernel(100, first="sleep 600")), "-o", "other")
    for text in (kernel(25, first="sleep 600"), kernel(50)):
        submit(tune, run, text, "--parent", 0)
    for _ in range(12):  # four are enough on an idle machine
        result = tune("evaluate", "other", run, "--seconds", 1)["runs"][1]
        if (cause := result["candidates"][0]["cause"]) and result["waiting"] == 1:
            break
    assert "the deadline cut it off" in cause
    assert by_number(tune("report", run), "outcome") == {1: "waiting", 2: "right"}


def test_builds_that_outlast_the_deadline_hold_up_nothing_else(tune, tmp_path):
    for name, start in [("quick", None), ("stuck", kernel(100, first="# slow"))]:
        toml = write_task(tmp_path / f"{name}-task", start) / "task.toml"
        build = "if grep slow kernel.sh; then sleep 600; fi"
        toml.write_text(toml.read_text().replace("sh -n kernel.sh", build))
        tune("init", toml, "-o", name)
        submit(tune, name, kernel(50), "--parent", 0)
    submit(tune, "quick", kernel(25, first="# slow"), "--parent", 0)
    for seconds in (2, 8, 30):  # the first is enough on an idle machine
        stuck, quick = tune("evaluate", "stuck", "quick", "--seconds", seconds)["runs"]
        if quick["best"]:
            break
    assert [node["outcome"] for node in quick["candidates"]] == ["right", "waiting"]
    assert stuck["waiting"] == 1


def test_a_broken_task_costs_the_other_runs_nothing(tune, run, tmp_path):
    tune("init", write_task(tmp_path / "broken", kernel(100, answer=7)), "-o", "other")
    submit(tune, run, kernel(50), "--parent", 0)
    message = tune.error("evaluate", "other", run, run)
    assert "other: The task broken fails" in message
    assert message.endswith("\n  error: got 7")
    assert tune("report", run)["best"]["speedup"] == 2


def test_building_ahead_settles_only_what_does_not_compile(tune, run):
    for text in (kernel(50), "if ("):
        submit(tune, run, text, "--parent", 0)
    [result] = tune("evaluate", run, "--build-only")["runs"]
    assert [node["outcome"] for node in result["candidates"]] == ["waiting", "does_not_compile"]


def test_a_run_of_a_gpu_is_not_judged_on_a_cpu(tune, run):
    tune("evaluate", run)
    log = run / "events.jsonl"
    log.write_text(log.read_text().replace('"cpu"', '"H100"'))
    assert "was timed on H100" in tune.error("evaluate", run)


def test_energy_decides_between_equal_speeds(tune, run, monkeypatch):
    def meter(judge, task, subjects, deadline):
        return [Energy(1.0 if "frugal" in str(each) else 2.0, 0, 100) for each in subjects]

    monkeypatch.setattr(Judge, "energy", meter)
    for text in (kernel(50), kernel(50, first="# frugal"), kernel(80, first="# frugal")):
        submit(tune, run, text, "--parent", 0)
    assert tune("evaluate", run)["runs"][0]["best"]["candidate"] == 1
    assert tune("evaluate", run, "--energy", 1)["runs"][0]["best"]["candidate"] == 2
    assert tune("report", run)["baselines"][0]["verdict"]["energy"]["joules"] == 2


@pytest.mark.parametrize(("which", "nodes"), [("all", {0, 1, 2}), ("best", {2}), ("none", set())])
def test_each_evaluation_chooses_what_to_profile(tune, run, which, nodes):
    for text in (kernel(50), kernel(25), kernel(1, answer=0)):
        submit(tune, run, text, "--parent", 0)
    tune("evaluate", run, "--profile", which)
    assert {event["node"] for event in events(run) if event["event"] == "profiled"} == nodes


def test_mistakes_get_a_message_and_change_nothing(tune, run, task):
    Path("same.sh").write_text(kernel(100))
    Path("new.sh").write_text(kernel(1))
    before = events(run)
    for arguments, words in [
        (("submit", run, "new.sh"), "no candidate is open"),
        (("submit", run, "new.sh", "--candidate", 0), "candidate 0 is not open"),
        (("submit", run, "new.sh", "--parent", -1), "no candidate -1"),
        (("submit", run, "same.sh", "--parent", 0), "same as the task's own code"),
        (("submit", run, "absent.sh", "--parent", 0), "absent.sh"),
        (("submit", run, "--set", "A=1", "--parent", 0), "no parameter A"),
        (("submit", run, "--grid", 1), "no grid"),
        (("next", task), "is not a run"),
        (("init", task, "-o", task), "exists and is not a run"),
        (("init", task, "-o", run, "--search", "greedy"), "began with --search mcts"),
        (("init", task, "-o", run, "--exploration", "inf"), "must be finite"),
        (("report", run, "--export", "out"), "nothing to export"),
        (("report", run, "--html", "absent/page.html"), "cannot write"),
        (("run", run), "give one proposer"),
    ]:
        assert words in tune.error(*arguments)
    (task / "kernel.sh").write_text(kernel(99))
    assert "has changed since it began" in tune.error("init", task, "-o", run)
    assert events(run) == before


def test_a_budget_of_candidates_holds_until_it_is_raised(tune, run):
    tune("init", run, "--candidates", 1)
    assert len(opened(tune, run, 3)) == 1
    submit(tune, run, kernel(50))
    assert "budget of candidates is spent" in tune.error("next", run)
    tune("init", run, "--candidates", 3)
    assert len(opened(tune, run, 3)) == 2


@pytest.mark.parametrize("search", ["mcts", "greedy", "random"])
def test_the_grid_tries_each_point_once(tune, tmp_path, search):
    report = tune("run", write_task(tmp_path / "bowl", BOWL, GRID), "--grid", "--search", search)
    assert report["ended"] == "every point has been tried"
    assert (report["best"]["parameters"], report["best"]["speedup"]) == ({"A": 3, "B": 2}, 10)
    points = [{"A": 0, "B": 2} | node["parameters"] for node in report["tree"]]
    assert len({(point["A"], point["B"]) for point in points}) == len(points) == 15


def test_a_run_in_two_parts_chooses_as_an_unbroken_one(tune, tmp_path):
    task = write_task(tmp_path / "bowl", BOWL, GRID)
    whole = tune("run", task, "-o", "whole", "--grid", "--seed", 5, "--candidates", 7)
    tune("run", task, "-o", "parts", "--grid", "--seed", 5, "--candidates", 3)
    assert tune("run", "parts", "--grid", "--candidates", 7)["tree"] == whole["tree"]

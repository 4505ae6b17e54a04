"""What is found in kernels with planted defects, in their twins, and in NVIDIA's own."""

import csv
import functools
import json
from pathlib import Path

import pytest

from treefold.tune import diagnosis
from treefold.tune.diagnosis._profile import Device, Event, Profile, Work

NEED_COUNTERS = ["barriers", "divergence", "imbalance"]
IN_CODE = [
    *("uncoalesced", "bank-conflicts", "spills", "atomics", "narrow-loads", "float64", "division"),
    *("tensor-cores-idle", "serialised-wgmma", "older-mma"),
]
IN_LAUNCHES = ["last-wave", "small-grid", "occupancy", "launch-overhead", "host-waits"]
PAIRS = NEED_COUNTERS + IN_CODE + IN_LAUNCHES


def counted(folder):
    return diagnosis.load(path for path in folder.iterdir() if path.name != "details.csv")


@functools.cache
def full_report(folder):
    return diagnosis.diagnose(counted(folder))


def denied(folder):
    built = [folder.parent / "planted.sass", folder.parent / "ptxas.log"]
    return diagnosis.load([folder / "trace.json", *built])


def tools(report):
    return [finding["tool"] for finding in report["findings"]]


@pytest.mark.parametrize("pair", PAIRS)
def test_the_planted_defect_leads_and_its_bound_holds(recorded, pair):
    times = json.loads((recorded / "times.json").read_text())[pair]
    assert times["difference"] < 1e-5
    finding = full_report(recorded / f"{pair}.defect")["findings"][0]
    assert finding["tool"] == pair
    assert finding["evidence"]
    assert not finding["estimated"]
    real_gain = times["defect"] / times["twin"]
    assert finding["gain"] >= real_gain > 1.25
    if pair not in ("tensor-cores-idle", "launch-overhead"):  # whose twins are far from the best
        assert finding["gain"] < 1.5 * real_gain


@pytest.mark.parametrize("pair", PAIRS)
def test_the_twin_is_left_alone(recorded, pair):
    twin = recorded / f"{pair}.twin"
    expected = ["older-mma"] if pair == "tensor-cores-idle" else []  # that twin uses wmma
    assert tools(full_report(twin)) == expected
    assert tools(diagnosis.diagnose(denied(twin))) == expected


@pytest.mark.parametrize("pair", IN_CODE + IN_LAUNCHES)
def test_the_defect_leads_with_counters_denied(recorded, pair):
    report = diagnosis.diagnose(denied(recorded / f"{pair}.defect"))
    assert tools(report)[0] == pair
    assert "Without ncu's counters" in report["notes"][0]


def test_code_alone_shows_the_defects_that_lie_in_it(recorded):
    report = diagnosis.diagnose(diagnosis.load([recorded / "planted.sass"]))
    found = {
        (each["tool"], each["kernel"].removeprefix("planted::")) for each in report["findings"]
    }
    assert found == {
        ("uncoalesced", "scale<true>"),
        ("bank-conflicts", "transpose<true>"),
        ("spills", "smooth<true>"),
        ("atomics", "sum_rows<true>"),
        ("narrow-loads", "negate<true>"),
        ("float64", "relax<true>"),
        ("division", "discount<true>"),
        ("tensor-cores-idle", "product_by_fma"),
        ("serialised-wgmma", "repeat_by_wgmma<true>"),
        ("older-mma", "repeat_by_mma"),
        ("older-mma", "product_by_mma"),
    }
    assert all(each["estimated"] and each["gain"] > 1 for each in report["findings"])


def test_addresses_alone_show_no_waste_that_the_counters_deny(recorded):
    """In all recorded kernels, NVIDIA's and PyTorch's among them."""
    accused = set()
    for path in recorded.glob("*/sass.csv"):
        listing = ""
        for row in csv.reader(path.read_text().splitlines()):
            if row[0] == "Kernel Name":
                listing += f"Function : {row[1]}\n"
            elif row[0].startswith("0x"):
                listing += f"/*{row[0]}*/ {row[1]} ;\n"
        for tool in ("uncoalesced", "bank-conflicts", "no-reuse"):
            if tools(diagnosis.call_tool(tool, Profile([("listing", listing)]))):
                accused.add((path.parent.name, tool))
    assert accused == {(f"{tool}.defect", tool) for tool in ("uncoalesced", "bank-conflicts")}


def test_queued_atomics_lead_though_the_samples_blame_narrow_loads(recorded):
    """The recorded kernel, edited to sample as a histogram does: no warp waits at its atomics."""
    folder = recorded / "atomics.defect"
    name, headings, *rows = csv.reader((folder / "sass.csv").read_text().splitlines())
    for row in rows:
        row[1] = row[1].replace("LDG.E.128", "LDG.E")
        for column, heading in enumerate(headings):
            if "LDG" not in row[1] and (heading == "# Samples" or heading.startswith("stall_")):
                row[column] = "0"
    listing = "\n".join(",".join(f'"{cell}"' for cell in row) for row in (name, headings, *rows))
    raw = (folder / "raw.csv").read_text()
    for metrics, tool in ((raw, "atomics"), (raw.replace("d_atomic", "other"), "narrow-loads")):
        assert tools(diagnosis.diagnose(Profile([("raw", metrics), ("sass", listing)]))) == [tool]


@pytest.mark.parametrize(
    ("architecture", "blocks"), [(80, 32), (86, 16), (89, 24), (90, 32), (120, 24)]
)
def test_the_blocks_that_a_multiprocessor_holds(architecture, blocks):
    launch = Event("kernel", "work", 0, 1e-3, 10_000, 32, 16, 0)
    device = Device("a GPU", architecture, 84, 1536, 65536, 102_400)
    (kernel,) = Profile(events=[launch], device=device).parsed().kernels
    assert kernel.metrics["sm__maximum_warps_per_active_cycle_pct"] == pytest.approx(blocks / 0.48)


def test_the_log_of_ptxas_alone_shows_spills_and_serialisation(recorded):
    serialised, spills = diagnosis.diagnose(diagnosis.load([recorded / "ptxas.log"]))["findings"]
    assert serialised["evidence"] == [
        "ptxas serialised them due to wgmma pipeline crossing function boundary at a function call."
    ]
    assert "32 registers, 484 bytes of spill stores, 240 bytes of stack" in spills["evidence"][0]
    assert spills["gain"] is None


@pytest.mark.parametrize(
    ("pair", "code"),
    [
        ("uncoalesced", "in[index(i)]"),
        ("bank-conflicts", "tile[threadIdx.x][y]"),
        ("atomics", "if (kDefect) atomicAdd"),
        ("barriers", "__syncthreads"),
        ("float64", "0.75 * x"),
        ("division", "x / rate"),
        ("spills", "0.5f * (values[i]"),
        ("tensor-cores-idle", "sums[i][j] +="),
    ],
)
def test_a_finding_points_at_the_guilty_line(recorded, pair, code):
    place = full_report(recorded / f"{pair}.defect")["findings"][0]["source"][0]
    source = Path(__file__).parents[3] / "benchmarks/planted" / Path(place["file"]).name
    assert code in source.read_text().splitlines()[place["line"] - 1]


@pytest.mark.parametrize(
    ("case", "bound"),
    [
        ("uncoalesced.twin", "memory"),
        ("float64.defect", "compute"),
        ("occupancy.defect", "latency"),
        ("cublas-bfloat16", "mixed"),
    ],
)
def test_classes(recorded, case, bound):
    assert full_report(recorded / case)["kernels"][0]["bound"] == bound


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("cublas-bfloat16", []),
        ("cublas-tf32", []),
        ("cublas-float32", ["tensor-cores-idle"]),
        ("cudnn-attention", []),
        ("flash-attention", ["older-mma"]),
        ("sum", []),
        ("layer-norm", []),
        ("transposed-copy", ["uncoalesced"]),
        ("chain", ["fusion"]),
    ],
)
def test_libraries_get_no_harmful_advice(recorded, case, expected):
    assert tools(full_report(recorded / case)) == expected
    allowed = {*expected, "tensor-cores-waiting"} if case == "flash-attention" else {*expected}
    for name in ("raw.csv", "details.csv", "sass.csv", "trace.json"):
        assert set(tools(diagnosis.diagnose(diagnosis.load([recorded / case / name])))) <= allowed


def test_tensor_cores_are_not_advised_where_the_task_demands_float32(recorded):
    profile = counted(recorded / "cublas-float32")
    profile.work = Work(2 * 8192**3, 2 * 4 * 8192**2, "float32")
    assert tools(diagnosis.diagnose(profile)) == []
    profile.work = profile.work._replace(precision="tf32")
    (finding,) = diagnosis.diagnose(profile)["findings"]
    assert 21.4 / 2.7 <= finding["gain"] <= 9.7  # what TF32 took, and its peak


def test_a_tasks_work_gives_the_class_without_counters(recorded):
    profile = diagnosis.load([recorded / "cublas-bfloat16/trace.json"])
    profile.work = Work(2 * 8192**3, 2 * 2 * 8192**2, "bfloat16")
    report = diagnosis.diagnose(profile)
    assert report["kernels"][0]["bound"] == "compute"
    assert "would take 1.11 ms" in report["roofline"]  # at 989 TFLOP/s


def test_reading_rows_twice_is_extra_traffic(recorded):
    for case, expected in {"layer-norm": ["extra-traffic"], "uncoalesced.twin": []}.items():
        profile = counted(recorded / case)
        profile.work = Work(0, 2 * 4 * 8192 * (8192 if expected else 4096), "float32")
        assert tools(diagnosis.diagnose(profile)) == expected


@pytest.mark.parametrize(
    ("symptom", "case", "healthy"),
    [
        ("memory-latency", "occupancy.defect", "occupancy.twin"),
        ("cache-traffic", "transposed-copy", "cublas-bfloat16"),
        ("tensor-cores-waiting", "serialised-wgmma.defect", "cudnn-attention"),
    ],
)
def test_a_symptom_yields_to_its_cause_unless_asked_for(recorded, symptom, case, healthy):
    assert symptom not in tools(full_report(recorded / case))
    assert tools(diagnosis.call_tool(symptom, counted(recorded / case))) == [symptom]
    assert tools(diagnosis.call_tool(symptom, counted(recorded / healthy))) == []


def test_findings_are_ranked_by_their_gain_to_the_whole(recorded):
    cases = [recorded / "atomics.defect", recorded / "spills.defect"]
    report = diagnosis.diagnose(
        diagnosis.load(c / n for c in cases for n in ("raw.csv", "sass.csv"))
    )
    assert tools(report) == ["spills", "atomics"]
    for case, kernel, finding in zip(
        cases[::-1], report["kernels"], report["findings"], strict=True
    ):
        alone, share = full_report(case)["findings"][0]["gain"], kernel["share"]
        assert finding["gain"] == pytest.approx(1 / (1 - share + share / alone), rel=0.01)


def test_gaps_that_a_fast_host_would_close_are_no_overhead():
    def report(launch_period):
        events = [Event("call", "cudaLaunchKernel", n * launch_period, 5e-6) for n in range(10)]
        events += [Event("kernel", "work", 1e-5 + n * 1e-4, 5e-5) for n in range(10)]
        return diagnosis.diagnose(Profile(events=events))

    assert tools(report(1e-4)) == ["launch-overhead"]
    assert tools(report(1e-5)) == []


def test_texts_for_a_prompt(recorded):
    profile = counted(recorded / "bank-conflicts.defect")
    text = diagnosis.as_text(json.loads(json.dumps(diagnosis.diagnose(profile), allow_nan=False)))
    for part in ("Bound by memory", "bank conflicts", "16.5 times", "memory.cu:", "at most 2.0"):
        assert part in text
    raw = diagnosis.raw_metrics(profile)
    assert "l1tex__throughput.avg" in raw
    assert "Pad" not in raw

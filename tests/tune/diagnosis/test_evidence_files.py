"""Files as users save them give the clean file's result, or a message that names the cause."""

import csv
import gzip
import io
import json
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treefold._errors import UserError
from treefold.tune import diagnosis
from treefold.tune.diagnosis._profile import Profile

SAVED = Path(__file__).with_name("profile-v1.json.gz")


def report_of(*paths):
    return diagnosis.diagnose(diagnosis.load(paths))


def rewritten(text, number=str, **dialect):
    def cell(value):
        return number(value) if value.replace(".", "", 1).isdigit() else value

    out = io.StringIO()
    csv.writer(out, **dialect).writerows(map(cell, row) for row in csv.reader(io.StringIO(text)))
    return out.getvalue()


def grouped(marks):
    def number(value):
        whole, point, fraction = value.partition(".")
        return f"{int(whole):,}{point}{fraction}".translate(str.maketrans(marks))

    return number


FORMS = {
    "amid-output": lambda text: f'==PROF== Connected\nit said "hi, there\n1,2\n{text}done\n',
    "long-output": lambda text: f"{'.' * 200_000}\n{text}",
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "thousands": lambda text: rewritten(text, grouped({}), quoting=csv.QUOTE_ALL),
    "german": lambda text: rewritten(text, grouped({",": ".", ".": ","}), quoting=csv.QUOTE_ALL),
    "french": lambda text: rewritten(text, grouped({",": "\u202f", ".": ","}), delimiter=";"),
    "tabs": lambda text: rewritten(text, delimiter="\t"),
    "spreadsheet": lambda text: rewritten(text, lambda value: f"{float(value):.15g}"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "page", ["occupancy.defect/raw", "small-grid.defect/details", "spills.defect/sass"]
)
def test_a_page_in_another_form(recorded, tmp_path, page, form):
    clean = recorded / f"{page}.csv"
    (tmp_path / "saved.txt").write_bytes(FORMS[form](clean.read_text()).encode())
    report = report_of(tmp_path / "saved.txt")
    assert report == report_of(clean)
    assert report["findings"][0]["tool"] == page.partition(".")[0]


def test_ncus_own_units_and_names_join_the_other_sources(recorded):
    case = recorded / "bank-conflicts.defect"
    report = report_of(recorded / "transposes.csv", case / "sass.csv", recorded / "planted.sass")
    assert [kernel["name"] for kernel in report["kernels"]] == ["transpose<1>", "transpose<0>"]
    assert report["kernels"][0]["seconds"] == pytest.approx(161e-6, rel=0.01)
    (finding,) = report["findings"]
    assert finding["kernel"] == "transpose<1>"
    assert "LDS" in finding["evidence"][1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-3000].encode(), "line 3 is cut short"),
        (lambda text: text.rstrip()[:-2].encode(), "line 3 is cut short, inside a quote"),
        (lambda text: "".join(text.splitlines(True)[::2]).encode(), "no row of units"),
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: gzip.compress(text.encode())[:500], "Cannot read"),
        (lambda _: b"", "nothing to diagnose"),
        (lambda _: b"==ERROR== ERR_NVGPUCTRPERM - no permission", "ncu failed: ERR_NVGPUCTRPERM"),
        (lambda _: b"    Section: Launch Statistics", "--csv"),
        (lambda _: b'{"traceEvents": [', "damaged"),
        (lambda _: b'{"traceEvents": [{"ph": "X", "cat": "kernel"}]}', "lacks 'name'"),
        (lambda _: b'{"traceEvents": []}', "no GPU kernel"),
        (lambda _: b"SQLite format 3\0" + bytes(200), "not an export"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(recorded, tmp_path, change, message):
    (tmp_path / "bad").write_bytes(change((recorded / "occupancy.defect/raw.csv").read_text()))
    with pytest.raises(UserError, match=message):
        report_of(tmp_path / "bad")


def test_a_stored_profile_opens_though_its_page_ends_inside_a_quote(recorded, tmp_path):
    whole = recorded / "occupancy.defect/raw.csv"
    Profile([("raw.csv", whole.read_text().rstrip()[:-1])]).save(tmp_path / "stored")
    assert report_of(tmp_path / "stored") == report_of(whole)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(["raw.csv", "details.csv", "sass.csv", "trace.json"]),
    edits=st.lists(st.tuples(st.floats(0, 1), st.sampled_from(['"', ",", "\n", "-", "9e99", "é"]))),
)
def test_damage_never_gives_more_than_a_message(recorded, tmp_path_factory, name, edits):
    text = (recorded / "bank-conflicts.defect" / name).read_text()
    for place, insert in edits:
        at = int(place * len(text))
        text = text[:at] + insert + text[at + 1 :]
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(text.encode())
    try:
        report = report_of(path)
    except UserError:
        return
    assert all(finding["gain"] is None or finding["gain"] > 1 for finding in report["findings"])
    json.dumps(report, allow_nan=False)


def test_a_profile_of_version_1_opens_and_saves_again(tmp_path):
    report = report_of(SAVED)
    assert report["findings"][0]["tool"] == "bank-conflicts"
    diagnosis.load([SAVED]).save(tmp_path / "again")
    assert report_of(tmp_path / "again") == report


def test_a_newer_profile_is_refused(tmp_path):
    newer = json.loads(gzip.decompress(SAVED.read_bytes())) | {"version": 2}
    (tmp_path / "newer").write_text(json.dumps(newer))
    with pytest.raises(UserError, match="newer treefold"):
        report_of(tmp_path / "newer")


@pytest.mark.parametrize("case", ["host-waits.defect", "last-wave.defect"])
def test_an_nsys_export_says_what_the_trace_of_the_same_run_says(recorded, tmp_path, case):
    """The tables have the columns of nsys 2025.3, and the events of a recorded trace."""
    trace = diagnosis.load([recorded / case / "trace.json"])
    export = sqlite3.connect(tmp_path / "run?.sqlite")
    export.executescript("""
        CREATE TABLE StringIds (id, value);
        CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, nameId);
        CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY (start, end, deviceId, copyKind);
        CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, demangledName, gridX, gridY,
            gridZ, blockX, blockY, blockZ, registersPerThread, staticSharedMemory,
            dynamicSharedMemory);
        CREATE TABLE TARGET_INFO_GPU (id, name, computeMajor, computeMinor, smCount, maxWarpsPerSm,
            maxRegistersPerSm, maxShmemPerSm);
        INSERT INTO TARGET_INFO_GPU VALUES (0, 'H100', 9, 0, 132, 64, 65536, 233472);""")
    for number, event in enumerate(trace.events):
        launch = (
            event.blocks,
            1,
            1,
            event.block_threads,
            1,
            1,
            event.registers,
            0,
            event.shared_bytes,
        )
        table, *rest = {
            "call": ("RUNTIME", number),
            "copy": ("MEMCPY", 0, 2),
            "kernel": ("KERNEL", 0, number, *launch),
        }[event.kind]
        row = (round(event.start * 1e9), round((event.start + event.seconds) * 1e9), *rest)
        export.execute(f"INSERT INTO CUPTI_ACTIVITY_KIND_{table} VALUES {row}")
        export.execute("INSERT INTO StringIds VALUES (?, ?)", (number, event.name))
    export.commit()
    export.close()
    assert report_of(tmp_path / "run?.sqlite")["findings"] == diagnosis.diagnose(trace)["findings"]


def test_a_cubin_needs_no_gpu(recorded):
    findings = report_of(recorded / "memory.sm_90a.cubin")["findings"]
    spills = next(finding for finding in findings if finding["tool"] == "spills")
    assert spills["kernel"] == "planted::smooth<true>"
    assert spills["source"][0]["file"].endswith("memory.cu")
    others = {"atomics", "narrow-loads", "uncoalesced", "bank-conflicts"}
    assert {finding["tool"] for finding in findings} == {"spills", *others}


def test_a_listing_of_tritons_with_flags_after_its_section(tmp_path):
    (tmp_path / "listing").write_text(
        '\t.section\t.text.k,"ax",@progbits\n\t.sectionflags\t@"SHF_BARRIERS=1"\n/*0000*/ EXIT ;\n'
    )
    assert [kernel["name"] for kernel in report_of(tmp_path / "listing")["kernels"]] == ["k"]


KERNELS = """
__global__ void careless(float* x) { for (int i = 0; i < 99; ++i) x[0] = x[0] * x[0] * 0.1; }
__global__ void waves(float* x) { x[threadIdx.x] = sinf(x[threadIdx.x]); }
__global__ void doubles(double* x) { for (int i = 0; i < 99; ++i) x[0] = x[0] * x[0] * 0.1; }
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_objects_archives_and_listings_of_several_architectures(tmp_path):
    def run(command):
        subprocess.run(command, shell=True, cwd=tmp_path, check=True)

    (tmp_path / "k.cu").write_text(KERNELS)
    run("nvcc -c k.cu -gencode=arch=compute_80,code=[sm_80,sm_90] && ar rc k.a k.o")
    run(f"{diagnosis._programs.find('cuobjdump')} -sass k.o > k.txt")
    for name in ("k.o", "k.a", "k.txt"):
        report = report_of(tmp_path / name)
        assert len(report["kernels"]) == 3
        assert [(f["tool"], f["kernel"]) for f in report["findings"]] == [("float64", "careless")]


def test_a_binary_without_gpu_code():
    with pytest.raises(UserError, match="no machine code for a GPU"):
        report_of(shutil.which("true"))

"""Scores the diagnosis on kernels that its rules were not written from.

python benchmarks/tune_diagnosis/score.py FOLDER          # from cubins: needs nvcc and Triton
python benchmarks/tune_diagnosis/score.py FOLDER --ncu    # also from counters: needs an H100
"""

import argparse
import collections
import subprocess
import sys
import time
from pathlib import Path

from treefold.tune import diagnosis
from treefold.tune.diagnosis import _ncu

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HERE = Path(__file__).resolve().parent
SETS = {
    name: tomllib.loads((HERE / f"{name}.toml").read_text()) for name in ("planted", "textbook")
}
# The tools whose advice cures what was planted.
CURES = {
    "uncoalesced": ["uncoalesced"],
    "bank conflicts": ["bank-conflicts"],
    "atomics": ["atomics"],
    "float64": ["float64"],
    "local memory": ["spills"],
    "divergence": ["divergence"],
    "small grid": ["small-grid"],
    "small blocks": ["occupancy", "divergence"],
    "occupancy": ["occupancy"],
    "barriers": ["barriers"],
    "narrow accesses": ["narrow-loads"],
    "no tensor cores": ["tensor-cores-idle"],
    "no reuse": ["cache-traffic", "no-reuse"],
    "special functions": ["special-functions"],
}


def build(folder):
    import triton
    import triton_kernels
    from triton.backends.compiler import GPUTarget

    for name in ("kernels", "textbook"):
        options = ["-std=c++20", "-O3", "-lineinfo", "-arch=sm_90", "-cubin"]
        subprocess.run(
            ["nvcc", *options, HERE / f"{name}.cu", "-o", folder / f"{name}.cubin"], check=True
        )
    options = ["-O2", "-cudart=none", "-lcuda"]
    subprocess.run(["nvcc", HERE / "launch.cpp", *options, "-o", folder / "launch"], check=True)
    lines = []
    for name, launch in (SETS["textbook"] | SETS["planted"]).items():
        cubin = "textbook" if name in SETS["textbook"] else "kernels"
        shared = launch.get("shared_bytes", 0)
        if function := getattr(triton_kernels, name, None):
            aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}
            signature = dict.fromkeys(function.arg_names, "*fp32")
            compiled = triton.compile(
                triton.compiler.ASTSource(function, signature, attrs=aligned),
                GPUTarget("cuda", 90, 32),
                {"num_warps": launch["threads"] // 32},
            )
            cubin, shared = name, compiled.metadata.shared
            (folder / f"{name}.cubin").write_bytes(compiled.asm["cubin"])
        x, y, *_ = *launch["grid"], 1
        lines.append(f"{cubin}.cubin {name} {x} {y} {launch['threads']} {shared}\n")
    (folder / "launches").write_text("".join(lines))


def profile(folder):
    report = folder / "counters.ncu-rep"
    with (folder / "launches").open() as launches:
        command = ["ncu", *_ncu.collecting(report), "./launch"]
        subprocess.run(command, stdin=launches, cwd=folder, check=True)
    pages = {"raw": ["--print-units", "base"], "source": ["--print-source", "sass"]}
    for page, options in pages.items():
        text = _ncu.page(report, ["--page", page, *options], time.monotonic() + 600)
        (folder / f"{page}.csv").write_text(text)


def mark(planted, tools):
    if tools is None:
        return "not read"
    if planted == "nothing":
        return "false alarm" if tools else "rightly silent"
    if not tools:
        return "silent"
    if tools[0] in CURES[planted]:
        return "leads"
    return "follows" if set(tools) & set(CURES[planted]) else "other advice"


def score(folder):
    for evidence in ("*.cubin", "*.csv"):
        if not (paths := sorted(folder.glob(evidence))):
            continue
        profile = diagnosis.load(paths)
        read = {kernel.name for kernel in profile.parsed().kernels}
        for title, kernels in SETS.items():
            print(f"\n{title}, from {evidence}")
            marks = collections.Counter()
            for name, launch in kernels.items():
                tools = None
                if name in read:
                    findings = diagnosis.diagnose(profile, kernel=name)["findings"]
                    tools = [finding["tool"] for finding in findings]
                marks[result := mark(launch["planted"], tools)] += 1
                print(f"{name:34} {launch['planted']:18} {result:15} {', '.join(tools or [])}")
            print(", ".join(f"{result}: {count}" for result, count in marks.most_common()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--ncu", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    build(options.folder)
    if options.ncu:
        profile(options.folder)
    score(options.folder)

"""Copies and latency beside onnxslim's: python layout.py FOLDER MODEL.onnx ...

A model runs on the arrays in MODEL.npz, if that file lies beside it, and otherwise on random ones
with every symbolic size at 1. The optimised models go to FOLDER, and are used again from there.

Bytes are those that ONNX Runtime's profiler sees copies write, with its optimisations off. Latency
is CPU time on one thread, with all its optimisations on. Each round runs the original, a second
session of the original, and treefold's model, in changing order. The change is the median over the
rounds; that of the second session is the noise. Needs `pip install onnxslim`.
"""

import argparse
import collections
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from treefold.layout import optimize

INDEXED = {"Gather", "GatherND", "GatherElements", "ScatterND", "ScatterElements"}
COPIES = INDEXED | {"Transpose", "Slice", "Split", "Concat", "Tile", "Expand", "Pad"}
COPIES |= {"DepthToSpace", "SpaceToDepth"}


def open_session(model, optimized, profile=None):
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = (
        levels.ORT_ENABLE_ALL if optimized else levels.ORT_DISABLE_ALL
    )
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def feeds_of(source):
    if source.with_suffix(".npz").exists():
        return dict(np.load(source.with_suffix(".npz")))
    random, feeds = np.random.default_rng(0), {}
    for value in onnx.load(source).graph.input:
        shape = [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            feeds[value.name] = random.standard_normal(shape, np.float32)
        else:
            feeds[value.name] = random.integers(0, 2, shape)
    return feeds


def name_copies(graph, live):
    """Names "copy#..." the copies that depend on the inputs' elements, in subgraphs too."""
    live.update(value.name for value in graph.input)
    for node in graph.node:
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for body in bodies:
            name_copies(body, live)
        if bodies or (node.op_type not in ("Shape", "Size") and live.intersection(node.input)):
            if node.op_type in COPIES and not (node.op_type in INDEXED and node.input[1] in live):
                node.name = f"copy#{node.output[0]}"
            live.update(node.output)


def copied_bytes(path, feeds):
    """By operator."""
    model, copied = onnx.load(path), collections.Counter()
    name_copies(model.graph, set())
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(model.SerializeToString(), False, Path(folder, "profile"))
        session.run(None, feeds)
        for event in json.loads(Path(session.end_profiling()).read_text()):
            if event["name"].startswith("copy#") and event["name"].endswith("_kernel_time"):
                copied[event["args"]["op_name"]] += int(event["args"]["output_size"])
    return copied


def latency_cells(source, result, feeds, rounds, seconds):
    random, times, end = np.random.default_rng(0), [], time.thread_time() + seconds
    while not times or time.thread_time() < end:
        # Two sessions of one small model can differ by several percent, so it gets many.
        sessions = [open_session(path, True) for path in (source, source, result)]
        for session in sessions * 2:
            session.run(None, feeds)
        for _ in range(rounds):
            times.append([0.0] * len(sessions))
            for index in random.permutation(len(sessions)):
                start = time.thread_time()
                sessions[index].run(None, feeds)
                times[-1][index] = time.thread_time() - start
    original, again, ours = np.transpose(times)
    changes = (f"{np.median(other / original) - 1:+.1%}" for other in (ours, again))
    return [f"{1000 * np.median(original):.4g}", *changes]


def slim(source, output):
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(source)), output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=50, help="at least; 0 skips the timing")
    parser.add_argument("--seconds", type=float, default=5, help="at least, for each model")
    parser.add_argument("--no-bytes", action="store_true")
    arguments = parser.parse_args()
    headings = ["Model"] + ["MB copied", "onnxslim", "treefold"] * (not arguments.no_bytes)
    headings += ["ms", "change", "noise"] * bool(arguments.rounds)
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for source in arguments.models:
        feeds, cells = feeds_of(source), [source.stem]
        theirs, ours = (arguments.folder / f"{source.stem}.{n}.onnx" for n in ("onnxslim", "ours"))
        if not ours.exists():
            optimize(source, ours, inputs=feeds)
        if not arguments.no_bytes:
            if not theirs.exists():
                slim(source, theirs)
            cells += (f"{copied_bytes(p, feeds).total() / 1e6:.4g}" for p in (source, theirs, ours))
        if arguments.rounds:
            cells += latency_cells(source, ours, feeds, arguments.rounds, arguments.seconds)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

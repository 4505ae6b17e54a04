"""For profilers: warms a model up, then calls it once between cudaProfilerStart and Stop."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from treefold.tune.judge._messages import Setup
from treefold.tune.judge._verdict import Failure
from treefold.tune.judge.worker._call import Call, Holder, needing_gradients
from treefold.tune.judge.worker._models import weights
from treefold.tune.judge.worker._operators import Flops
from treefold.tune.judge.worker._runner import Runner
from treefold.tune.judge.worker._trees import tensors
from treefold.tune.tasks import Precision


def _setup(text: str) -> Setup:
    fields = json.loads(text)
    paths = {key: fields[key] and Path(fields[key]) for key in ("task", "cache", "candidate")}
    return Setup(**{**fields, **paths, "precision": Precision(fields["precision"])})


def _work(runner: Runner) -> dict[str, int]:
    """The reference's operations in matrix products, and the bytes that any kernel must move."""
    reference, arguments = runner.workshop.reference(0), runner.call.arguments
    names = needing_gradients(reference, arguments) if runner.call.upstream else []
    call = Call(Holder(reference), arguments, names, runner.call.upstream)
    with Flops() as counter:
        results = call()
    moved = tensors([arguments, call.upstream, results, weights(reference)])
    return {"flops": counter.total, "bytes": sum(x.nbytes for x in moved)}


def _trace(runner: Runner, path: Path, on_gpu: bool) -> None:
    device = "cuda" if on_gpu else None
    # torch.profiler wraps this one, and imports the compiler, which takes seconds.
    with torch.autograd.profiler.profile(use_device=device, use_kineto=True) as profile:
        runner.call()
        runner.synchronize()
    profile.export_chrome_trace(str(path))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("setup", type=_setup)
    parser.add_argument("--trace", type=Path)
    parser.add_argument("--work", type=Path)
    options = parser.parse_args(arguments)
    on_gpu = options.setup.device == "cuda"
    torch.set_grad_enabled(False)
    runner = Runner()
    try:
        runner.load(options.setup)
        runner.warm_up(0)
    except Failure as failure:
        sys.exit(failure.message)
    if on_gpu:
        torch.cuda.profiler.start()
    runner.call()
    runner.synchronize()
    if on_gpu:
        torch.cuda.profiler.stop()
    if options.trace:
        _trace(runner, options.trace, on_gpu)
    if options.work:
        work = {**_work(runner), "precision": options.setup.precision.value}
        options.work.write_text(json.dumps(work))

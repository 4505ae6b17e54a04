"""Time treefold.attention beside its peers on one GPU, and check each against float64.

    python benchmarks/attention.py [--only flex,treefold] [--dim 128] [WORKLOAD ...]

TFLOP/s counts visible query-key pairs alone: 4 D a pair and head forward, 10 D backward.
"""

import argparse
import statistics
from functools import partial

import peers
import torch
from workloads import WORKLOADS

import treefold

HEADS, KV_HEADS = 32, 8
SLOW_MS = 300  # a call this long varies too little to need a median


def ours(workload, **options):
    ids = workload.token_ids(vocab=50_000)
    packed = treefold.pack([ids[path] for path in workload.paths()])
    assert torch.equal(packed.input_ids.long(), ids), "not depth-first in order of appearance"
    forest = packed.to("cuda").forest
    return lambda q, k, v: treefold.attention(q, k, v, forest, **options)


def median_ms(step, runs=7):
    times = []
    for _ in range(2 + runs):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        step()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
        if len(times) > 2 and times[-1] > SLOW_MS:
            break
    return statistics.median(times[2:])


def reference(workload, q, k, v, grad):
    """out, dq, dk, dv of the last key/value head and its query heads, in float64."""
    group, end = HEADS // KV_HEADS, workload.layout()[1].cuda()
    inputs = q[:, -group:], k[:, -1], v[:, -1]
    q, k, v = (x.detach().double().requires_grad_() for x in inputs)
    index, outs = torch.arange(len(end), device="cuda"), []
    for rows in index.split(1024):
        visible = (index <= rows[:, None]) & (rows[:, None] < end)
        keys = visible.any(0).nonzero()[:, 0]
        scores = q[rows] @ k[keys].T * q.shape[-1] ** -0.5
        out = scores.masked_fill(~visible[:, None, keys], -torch.inf).softmax(-1) @ v[keys]
        out.backward(grad[rows, -group:].double())
        outs.append(out.detach())
    return torch.cat(outs), q.grad, k.grad[:, None], v.grad[:, None]


def measure(attend, qkv, grad, expected):
    out = attend(*qkv)
    results = out, *torch.autograd.grad(out, qkv, grad)
    errors = [
        (got.detach()[:, -want.shape[1] :] - want).norm() / want.norm()
        for got, want in zip(results, expected, strict=True)
    ]
    forward = median_ms(lambda: attend(*qkv))
    both = median_ms(lambda: torch.autograd.grad(attend(*qkv), qkv, grad))
    return forward, both, float(torch.stack(errors).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--only", type=lambda names: names.split(","))
    parser.add_argument("--dim", type=int, default=128)
    args = parser.parse_args()
    builders = peers.available(args.dim)
    builders["treefold"] = ours
    builders["deterministic"] = partial(ours, deterministic=True)
    torch._dynamo.config.recompile_limit = 64
    print(torch.cuda.get_device_name(), torch.__version__, "cuDNN", torch.backends.cudnn.version())
    print(f"{'workload':9} {'kernel':15} {'fwd ms':>8} {'f+b ms':>8}  TFLOP/s fwd bwd f+b    error")
    for name in args.workloads:
        workload = WORKLOADS[name]
        tokens = sum(length for _, length in workload.runs)
        *qkv, grad = (
            torch.randn(tokens, heads, args.dim, device="cuda", dtype=torch.bfloat16)
            for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
        )
        expected = reference(workload, *qkv, grad)
        qkv = [x.requires_grad_() for x in qkv]
        work = workload.visible_pairs() * HEADS * args.dim / 1e9
        for kernel in args.only or builders:
            try:
                attend = builders[kernel](workload)
                if attend is None:
                    continue
                forward, both, error = measure(attend, qkv, grad, expected)
            except torch.OutOfMemoryError:
                print(f"{name:9} {kernel:15} out of memory", flush=True)
                continue
            rates = 4 * work / forward, 10 * work / (both - forward), 14 * work / both
            print(
                f"{name:9} {kernel:15} {forward:8.2f} {both:8.2f} {'':8}",
                *(f"{rate:3.0f}" for rate in rates),
                f"{error:8.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()

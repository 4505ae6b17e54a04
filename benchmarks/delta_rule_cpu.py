"""Time treefold.delta_rule on the CPU beside Transformers' fallback on the replicated batch.

    python benchmarks/delta_rule_cpu.py [--threads 2] [--dtype bfloat16] [--prompt 2048] ...

The heads are Qwen3.5-9B's. Both run forward and backward, by turns, and the best time of each
counts. To save memory, the fallback takes one row at a time. It needs minutes.
"""

import argparse
import inspect

import torch
from attention_cpu import timed
from transformers.models.qwen3_5 import modeling_qwen3_5

import treefold
from treefold._operators import cpu

KEY_HEADS, HEADS, SIZE = 16, 32, 128


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", type=int, default=2048)
    parser.add_argument("--responses", type=int, default=8)
    parser.add_argument("--response", type=int, default=256, help="tokens in each response")
    parser.add_argument("--rows-at-once", type=int, default=1, help="for the fallback")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=2)
    return parser.parse_args()


def fallback(q, k, *others):
    """As the model calls it, whether or not flash-linear-attention is installed."""
    function = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    q, k = (x.repeat_interleave(HEADS // KEY_HEADS, 2) for x in (q, k))
    return function(q, k, *others, use_qk_l2norm_in_kernel=True)[0]


def folded(forest, inputs, d_out):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return timed(lambda *x: treefold.delta_rule(*x, forest, normalize=True), leaves, d_out)


def replicated(batches, inputs, d_out):
    """`batches` hold indices of packed tokens. Copying and summing the rows is not timed."""
    copies = torch.bincount(torch.cat(batches).flatten())[:, None, None]
    sums = [torch.zeros(x.shape) for x in (d_out, *inputs)]
    times = []
    for rows in batches:
        leaves = [x[rows].requires_grad_() for x in inputs]
        *seconds, results = timed(fallback, leaves, d_out[rows] / copies[rows])
        times.append(seconds)
        for total, result in zip(sums, results, strict=True):
            total.index_add_(0, rows.flatten(), result.flatten(0, 1).float())
    sums[0] /= copies
    return *map(sum, zip(*times, strict=True)), sums


def main():
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)
    packed = treefold.pack(
        [[0] * args.prompt + [1 + row] * args.response for row in range(args.responses)]
    )
    tokens = len(packed.forest)
    rows = torch.stack(packed.unpack(torch.arange(tokens)))
    *inputs, d_out = (
        torch.randn(tokens, heads, SIZE, dtype=dtype)
        for heads in (KEY_HEADS, KEY_HEADS, HEADS, HEADS)
    )
    g, beta = torch.rand(2, tokens, HEADS)
    inputs += [-2 * g * torch.logspace(-4, 0, HEADS), beta]  # heads forget over 1 to 10,000 tokens

    times = {"treefold": [], "replicated": []}
    for _ in range(args.repeats):
        *our_times, ours = folded(packed.forest, inputs, d_out)
        *their_times, theirs = replicated(rows.split(args.rows_at_once), inputs, d_out)
        gap = max(((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs, strict=True))
        if not gap < max(1e-5, 2 * torch.finfo(dtype).eps):
            raise SystemExit(f"the results differ by {gap:.1e}")
        times["treefold"].append(our_times)
        times["replicated"].append(their_times)
    best = {name: min(runs, key=sum) for name, runs in times.items()}

    print(f"{cpu.INSTRUCTION_SET.name}, threads: {args.threads}, {args.dtype}, gap {gap:.1e}")
    print(f"{'':<12}{'forward ms':>12}{'backward ms':>13}{'total ms':>10}")
    for name, (forward, backward) in best.items():
        total = forward + backward
        print(f"{name:<12}{forward * 1e3:>12.0f}{backward * 1e3:>13.0f}{total * 1e3:>10.0f}")
    print(
        f"{sum(best['replicated']) / sum(best['treefold']):.1f}x faster, "
        f"with {rows.numel() / tokens:.1f}x fewer tokens"
    )


if __name__ == "__main__":
    main()

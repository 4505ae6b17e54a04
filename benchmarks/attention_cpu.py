"""Time treefold.attention on the CPU beside PyTorch's own attention on the replicated batch.

    python benchmarks/attention_cpu.py [--threads 2] [--dtype bfloat16] [--prompt 2048] ...

Both run forward and backward, by turns, and the best time of each counts. The rates count the
pairs that each really has to compute.
"""

import argparse
import time

import torch
import torch.nn.functional as F

import treefold
from treefold._operators import cpu

FLOPS_PER_PAIR = 14  # times the head size: two products forward and five backward


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", type=int, default=2048)
    parser.add_argument("--responses", type=int, default=8)
    parser.add_argument("--response", type=int, default=256, help="tokens in each response")
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--kv-heads", type=int, default=8)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=5)
    return parser.parse_args()


def timed(function, inputs, d_out):
    """Seconds forward, seconds backward, and the output with the gradients."""
    start = time.perf_counter()
    out = function(*inputs)
    middle = time.perf_counter()
    gradients = torch.autograd.grad(out, inputs, d_out)
    return middle - start, time.perf_counter() - middle, (out.detach(), *gradients)


def main():
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)
    rows = [[0] * args.prompt + [1 + row] * args.response for row in range(args.responses)]
    packed = treefold.pack(rows)
    tokens = len(packed.forest)
    index = torch.stack(packed.unpack(torch.arange(tokens)))
    copies = torch.bincount(index.flatten())[:, None, None]

    def replicate(tensor):  # to [rows, heads, length, size]
        return tensor[index].transpose(1, 2).contiguous()

    def fold(tensor):  # sums over a token's copies
        flat = tensor.transpose(1, 2).flatten(0, 1).float()
        return torch.zeros(tokens, *flat.shape[1:]).index_add_(0, index.flatten(), flat)

    heads = args.heads, args.kv_heads, args.kv_heads, args.heads
    *inputs, d_out = (torch.randn(tokens, count, args.size, dtype=dtype) for count in heads)
    positions = packed.position_ids + 1
    contestants = {
        "treefold": (
            lambda q, k, v: treefold.attention(q, k, v, packed.forest),
            [tensor.clone().requires_grad_() for tensor in inputs],
            d_out,
        ),
        "replicated": (
            lambda q, k, v: F.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            ),
            [replicate(tensor).requires_grad_() for tensor in inputs],
            replicate(d_out / copies),
        ),
    }
    pairs = {"treefold": positions.sum().item(), "replicated": positions[index].sum().item()}

    ours, (out, *gradients) = (timed(*contestant)[2] for contestant in contestants.values())
    theirs = fold(out) / copies, *map(fold, gradients)
    gap = max(((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs, strict=True))
    if not gap < max(1e-5, 2 * torch.finfo(dtype).eps):
        raise SystemExit(f"the results differ by {gap:.1e}")

    times = {name: [] for name in contestants}
    for _ in range(args.repeats):
        for name, contestant in contestants.items():
            times[name].append(timed(*contestant)[:2])
    best = {name: min(runs, key=sum) for name, runs in times.items()}

    print(f"{cpu.INSTRUCTION_SET.name}, threads: {args.threads}, {args.dtype}, gap {gap:.1e}")
    print(f"{'':<12}{'forward ms':>12}{'backward ms':>13}{'total ms':>10}{'GFLOP/s':>9}")
    for name, (forward, backward) in best.items():
        total = forward + backward
        rate = FLOPS_PER_PAIR * args.size * args.heads * pairs[name] / total / 1e9
        milliseconds = f"{forward * 1e3:>12.0f}{backward * 1e3:>13.0f}{total * 1e3:>10.0f}"
        print(f"{name:<12}{milliseconds}{rate:>9.0f}")
    print(
        f"{sum(best['replicated']) / sum(best['treefold']):.2f}x faster, "
        f"with {pairs['replicated'] / pairs['treefold']:.2f}x fewer pairs"
    )


if __name__ == "__main__":
    main()

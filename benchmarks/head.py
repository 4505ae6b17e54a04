"""Time the fused head, forward plus backward, beside a chunked head of PyTorch's own operators.

    python benchmarks/head.py [--tokens N] [--size N] [--vocabulary N] [--dtype D] [--device D]

Memory is the peak of what a pass allocates, less the weight's gradient. Errors are against float64:
the mean for log-probs, and relative norms for the gradients.
"""

import argparse
import itertools
import statistics
import time

import torch
from torch.utils.checkpoint import checkpoint

from treefold.head._chunk import Transform
from treefold.head._head import Targets, score_targets


def chunked(layer, hidden, ids):
    def chunk(hidden, ids):
        return -torch.nn.functional.cross_entropy(layer(hidden).float(), ids, reduction="none")

    pieces = zip(hidden.split(4096), ids.to(hidden.device).split(4096), strict=True)
    return torch.cat([checkpoint(chunk, *piece, use_reentrant=False) for piece in pieces])


def fused(layer, hidden, ids):
    targets = Targets(torch.arange(len(ids)), ids, torch.ones(len(ids)))
    vocabulary = len(next(layer.parameters()))
    return score_targets(
        layer, hidden, targets, vocabulary=vocabulary, transform=Transform(), entropy=True
    )[0]


def fused_wrapped(layer, hidden, ids):
    """As with LoRA or a hook on the layer, which then has to be called."""
    return fused(torch.nn.Sequential(layer), hidden, ids)


def exact(layer, hidden, ids, weights):
    weight, hidden = (x.detach().double().requires_grad_() for x in (layer.weight, hidden))
    ids, parts = ids.to(hidden.device), []
    for start in range(0, len(ids), 1024):
        rows = slice(start, start + 1024)
        losses = torch.nn.functional.cross_entropy(
            hidden[rows] @ weight.T, ids[rows], reduction="none"
        )
        (-losses * weights[rows]).sum().backward()
        parts.append(-losses.detach())
    return torch.cat(parts), hidden.grad, weight.grad


def seconds(run, device):
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def with_peak_bytes(run, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return run(), torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, max(itertools.accumulate(event.nbytes() for event in events))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default)
    parser.add_argument("--tokens", type=int, help="32768 on a GPU, 2048 on the CPU")
    parser.add_argument("--size", type=int, help="hidden size: 4096 on a GPU, 256 on the CPU")
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    args.tokens = args.tokens or (32768 if on_gpu else 2048)
    args.size = args.size or (4096 if on_gpu else 256)
    args.dtype = args.dtype or ("bfloat16" if on_gpu else "float32")
    return args


def main():
    args = parse_arguments()
    torch.manual_seed(0)
    like = {"device": args.device, "dtype": getattr(torch, args.dtype)}
    layer = torch.nn.Linear(args.size, args.vocabulary, bias=False, **like)
    torch.nn.init.normal_(layer.weight, std=2 / args.size**0.5)
    hidden = torch.randn(args.tokens, args.size, **like, requires_grad=True)
    ids = torch.randint(args.vocabulary, (args.tokens,))
    weights = torch.randn(args.tokens, device=args.device)
    right = exact(layer, hidden, ids, weights)

    def runner(head):
        def run():
            logprobs = head(layer, hidden, ids)
            loss = (logprobs * weights).sum()
            return logprobs.detach(), *torch.autograd.grad(loss, [hidden, layer.weight])

        return run

    runs = {head.__name__: runner(head) for head in (chunked, fused, fused_wrapped)}
    details = {}
    for name, run in runs.items():  # which also warms them up
        results, peak = with_peak_bytes(run, args.device)
        gaps = [result - expected for result, expected in zip(results, right, strict=True)]
        details[name] = (
            f"{(peak - layer.weight.nbytes) / 2**30:5.2f} GiB  errors: "
            f"log-probs {gaps[0].abs().mean():.2e}, "
            f"states' gradient {gaps[1].norm() / right[1].norm():.2e}, "
            f"weight's {gaps[2].norm() / right[2].norm():.2e}"
        )
        del results, gaps

    # In turns, so that a device that heats up slows all alike.
    rounds = [[seconds(run, args.device) for run in runs.values()] for _ in range(args.runs)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    cpu = f"CPU, {torch.get_num_threads()} threads"
    print(
        f"{torch.cuda.get_device_name() if args.device == 'cuda' else cpu}: {args.tokens} tokens, "
        f"hidden size {args.size}, vocabulary {args.vocabulary}, {args.dtype}"
    )
    for name, taken in zip(runs, times, strict=True):
        print(f"{name:14} {taken * 1e3:8.1f} ms {times[0] / taken:5.2f}x {details[name]}")


if __name__ == "__main__":
    main()

"""Time treefold.convolve on one GPU against the floor of its memory traffic, after a check.

    python benchmarks/convolution.py [--channels 8192] [--width 4] [WORKLOAD ...]

The floor reads x and writes the output; backward it reads x and a gradient, and writes a gradient.
"""

import argparse

import torch
import torch.nn.functional as F
from attention import median_ms
from workloads import WORKLOADS

import treefold

BYTES_PER_MS = 3e9  # an H100's
CHECKED = slice(None, None, 61)  # channels
CALLS = 10  # in one timing, so that the host runs ahead as it does in a model


def reference(workload, x, weight, grad):
    """out, dx and dweight of the checked channels, from conv1d on each path in float64."""
    x, weight = (t.detach().double().requires_grad_() for t in (x[:, CHECKED], weight[CHECKED]))
    out = torch.zeros_like(x)
    for path in workload.paths():
        padded = F.pad(x[path].T, (weight.shape[1] - 1, 0))
        out[path] = F.silu(F.conv1d(padded, weight[:, None], groups=len(weight))).T
    return out.detach(), *torch.autograd.grad(out, (x, weight), grad[:, CHECKED].double())


def measure(workload, channels, width):
    """The error, and each pass's time and floor."""
    ids = workload.token_ids(vocab=50_000)
    forest = treefold.pack([ids[path] for path in workload.paths()]).to("cuda").forest
    x, weight, grad = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for shape in [(len(ids), channels), (channels, width), (len(ids), channels)]
    )

    def forward():
        return treefold.convolve(x, weight, forest, activation="silu")

    def backward():
        return torch.autograd.grad(out, (x, weight), grad, retain_graph=True)

    def calls(step):
        for _ in range(CALLS):
            step()

    out = forward()
    dx, d_weight = backward()
    results = out.detach()[:, CHECKED], dx[:, CHECKED], d_weight[CHECKED]
    pairs = zip(results, reference(workload, x, weight, grad.detach()), strict=True)
    error = float(torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max())
    assert error < 4e-3, f"the error against float64 is {error}"
    return error, [
        (median_ms(lambda step=step: calls(step)) / CALLS, tensors * x.nbytes / BYTES_PER_MS)
        for step, tensors in [(forward, 2), (backward, 3)]
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--channels", type=int, default=8192)
    parser.add_argument("--width", type=int, default=4)
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), torch.__version__)
    print(f"{'workload':9} {'fwd ms':>8} {'/ floor':>8} {'bwd ms':>8} {'/ floor':>8} {'error':>8}")
    for name in args.workloads:
        error, passes = measure(WORKLOADS[name], args.channels, args.width)
        times = (f"{ms:8.3f} {ms / floor:8.2f}" for ms, floor in passes)
        print(f"{name:9}", *times, f"{error:8.1e}", flush=True)


if __name__ == "__main__":
    main()

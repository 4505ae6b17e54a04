"""Time treefold.delta_rule on one GPU, with Qwen3.5-9B's heads, after a check against float64.

    python benchmarks/delta_rule.py [--dtype bfloat16] [--key-size 128] [WORKLOAD ...]

Heads forget over 1 to 10,000 tokens, and the error is that of the slowest, so a kernel that drops
old state shows. The floor moves each input and result once, at 3 TB/s.
"""

import argparse

import torch
from attention import median_ms
from workloads import WORKLOADS

import treefold

KEY_HEADS, HEADS, VALUE_SIZE = 16, 32, 128
GROUP = HEADS // KEY_HEADS
BYTES_PER_MS = 3e9  # an H100's
CALLS = 10  # in one timing, so that the host runs ahead as it does in a model


def one_head(workload, q, k, v, g, beta):
    """Solves for 256 tokens at a time."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    columns = q * q.shape[1] ** -0.5, k, v, g[:, None], beta[:, None]
    runs = zip(*(x.split([length for _, length in workload.runs]) for x in columns), strict=True)
    outs, states = [], []
    for (parent, _), run in zip(workload.runs, runs, strict=True):
        state = states[parent] if parent >= 0 else v.new_zeros(k.shape[1], VALUE_SIZE)
        for q, k, v, g, beta in zip(*(x.split(256) for x in run), strict=True):
            total = g.cumsum(0)
            decay = (total - total.T).clamp(max=0).exp().tril()
            written = torch.linalg.solve_triangular(
                beta * (k @ k.T) * decay,
                beta * (v - total.exp() * k @ state),
                upper=False,
                unitriangular=True,
            )
            outs.append(total.exp() * q @ state + (q @ k.T * decay) @ written)
            state = total[-1].exp() * state + ((total[-1] - total).exp() * k).T @ written
        states.append(state)
    return torch.cat(outs)


def reference(workload, inputs, grad):
    """The output and the five gradients, for the first key head and its heads."""
    widths = 1, 1, GROUP, GROUP, GROUP
    leaves = [x[:, :n].double().requires_grad_() for x, n in zip(inputs, widths, strict=True)]
    q, k, *rest = leaves
    heads = [one_head(workload, q[:, 0], k[:, 0], *(x[:, h] for x in rest)) for h in range(GROUP)]
    out = torch.stack(heads, 1)
    return out.detach(), *torch.autograd.grad(out, leaves, grad[:, :GROUP].double())


def measure(workload, dtype, key_size):
    """Milliseconds forward, for both passes, for both from an idle card; the floor; the error."""
    ids = workload.token_ids(vocab=50_000)
    forest = treefold.pack([ids[path] for path in workload.paths()]).to("cuda").forest
    q, k = torch.randn(2, len(ids), KEY_HEADS, key_size, device="cuda", dtype=dtype)
    v, grad = torch.randn(2, len(ids), HEADS, VALUE_SIZE, device="cuda", dtype=dtype)
    g, beta = torch.rand(2, len(ids), HEADS, device="cuda")
    inputs = q, k, v, -2 * g * torch.logspace(-4, 0, HEADS, device="cuda"), beta.to(dtype)
    expected = reference(workload, inputs, grad)
    inputs = [x.detach().requires_grad_() for x in inputs]

    def forward():
        return treefold.delta_rule(*inputs, forest, normalize=True)

    def both():
        out = forward()
        return out.detach(), *torch.autograd.grad(out, inputs, grad)

    def in_a_row(step):
        return median_ms(lambda: [step() is None for _ in range(CALLS)]) / CALLS

    pairs = zip(both(), expected, strict=True)
    error = float(torch.stack([(a[:, : b.shape[1]] - b).norm() / b.norm() for a, b in pairs]).max())
    assert error < 8e-3, f"the error against float64 is {error}"
    floor = (3 * (q.nbytes + k.nbytes) + 5 * v.nbytes) / BYTES_PER_MS
    return in_a_row(forward), in_a_row(both), median_ms(both), floor, error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--key-size", type=int, default=128)
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), torch.__version__)
    print(f"{'workload':9} {'fwd ms':>8} {'f+b ms':>8} {'one call':>8} {'floor ms':>8}    error")
    for name in args.workloads:
        *times, error = measure(WORKLOADS[name], getattr(torch, args.dtype), args.key_size)
        print(f"{name:9}", *(f"{ms:8.2f}" for ms in times), f"{error:8.1e}", flush=True)


if __name__ == "__main__":
    main()

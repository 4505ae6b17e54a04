"""The Triton half of the planted kernels. They take the arguments that kernels.cu describes."""

import triton
import triton.language as tl


@triton.jit
def column_softmax(a, b, out):
    offsets = tl.arange(0, 4096) * 4096 + tl.program_id(0)
    x = tl.load(a + offsets)
    weights = tl.exp(x - tl.max(x))
    tl.store(out + offsets, weights / tl.sum(weights))


@triton.jit
def layer_norm_in_one_warp(a, b, out):
    columns = tl.arange(0, 16384)
    offsets = tl.program_id(0) * 16384 + columns
    x = tl.load(a + offsets)
    x -= tl.sum(x) / 16384
    tl.store(out + offsets, x * tl.rsqrt(tl.sum(x * x) / 16384) * tl.load(b + columns))


@triton.jit
def expert_counts(a, b, out):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    experts = (tl.load(a + offsets) * 8).to(tl.int32)
    tl.atomic_add(out + experts, tl.load(b + offsets), sem="relaxed")


@triton.jit
def sum_in_one_program(a, b, out):
    sums = tl.zeros([1024], tl.float32)
    for first in range(0, 1 << 20, 1024):
        sums += tl.load(a + first + tl.arange(0, 1024))
    tl.store(out, tl.sum(sums))


@triton.jit
def product_in_ieee(a, b, out):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    sums = tl.zeros([64, 64], tl.float32)
    for first in range(0, 2048, 16):
        inner = first + tl.arange(0, 16)
        left = tl.load(a + rows * 2048 + inner[None, :])
        right = tl.load(b + inner[:, None] * 2048 + columns)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(out + rows * 2048 + columns, sums)


@triton.jit
def swiglu(a, b, out):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    gate = tl.load(a + offsets)
    tl.store(out + offsets, gate * tl.sigmoid(gate) * tl.load(b + offsets))

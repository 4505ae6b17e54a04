"""The output shapes that ONNX's own inference loses once a size has a symbol, or gets wrong.

Where the two differ, these follow ONNX Runtime.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from treefold.layout import _sizes
from treefold.layout._sizes import Size
from treefold.layout._values import TO_THE_END, UNKNOWN, Call, taken

Partial = Sequence[Size | None]  # None: a size that is not known


def output_shape(call: Call) -> Partial | None:
    if rule := _RULES.get(call.node.op_type):
        with contextlib.suppress(*UNKNOWN):
            return [
                None if size is None or _sizes.parts(size)[0] < 0 else size for size in rule(call)
            ]
    return None


def forced_sizes(call: Call) -> list[tuple[Size, Size]]:
    """Pairs of sizes that are equal whenever the node can run."""
    found: list[tuple[Size, Size]] = []
    with contextlib.suppress(*UNKNOWN):
        if call.node.op_type == "MatMul":
            found.append((call.shape(0)[-1], call.shape(1)[-2]))
        if call.node.op_type == "Concat":
            sizes = list(zip(*map(call.shape, range(len(call.shapes))), strict=True))
            del sizes[call.attribute("axis")]
            found.extend(pair for equal in sizes for pair in _multiples(equal))
    return found


def _multiples(equal: Sequence[Size]) -> Iterator[tuple[Size, Size]]:
    """If x[0::2] is as long as x[1::2], then the length of x is even."""
    names = (
        symbols[0] for factor, symbols in map(_sizes.parts, equal) if factor == len(symbols) == 1
    )
    slices = {(n.whole, n.start, n.step) for n in names if isinstance(n, _sizes.Strided)}
    for whole, start, step in slices:
        if start == 0 and (whole, step - 1, step) in slices:
            yield whole, _sizes.multiply(step, _sizes.divide(whole, step))


def _reshape(call: Call) -> Partial:
    sizes = call.items(1, "shape")
    if not call.attribute("allowzero"):
        sizes = [call.shape(0)[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if not all(size == -1 or _sizes.is_size(size) for size in sizes):
        raise ValueError(sizes)
    if not call.attribute("allowzero"):
        # A computed 0 also means "keep this axis", so it may not be the size that comes out.
        elements = _sizes.multiply(*call.shapes[0] or [])
        sizes = [-1 if _sizes.may_be_empty_without(size, elements) else size for size in sizes]
    if sizes.count(-1) == 1 and call.shapes[0] is not None:
        others = _sizes.multiply(*(size for size in sizes if size != -1))
        sizes[sizes.index(-1)] = _sizes.divide(_sizes.multiply(*call.shape(0)), others)
    return sizes


def _flatten(call: Call) -> Partial:
    shape, axis = call.shape(0), call.attribute("axis", 1)
    return [_sizes.multiply(*shape[:axis]), _sizes.multiply(*shape[axis:])]


def _broadcast(a: Size, b: Size) -> Size | None:
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    return next((size for size in (a, b) if isinstance(size, int)), None)


def _expand(call: Call) -> Partial:
    pairs = zip_longest(reversed(call.shape(0)), reversed(call.items(1)), fillvalue=1)
    return [_broadcast(a, b) for a, b in pairs][::-1]


def _concat(call: Call) -> Partial:
    axis = call.attribute("axis")
    shape: list[Size | None] = [None] * len(call.shape(0))
    shape[axis] = functools.reduce(
        _sizes.add, (call.shape(slot)[axis] for slot in range(len(call.shapes)))
    )
    return shape


def _slice(call: Call) -> Partial:
    before = call.shape(0)
    shape: list[Size | None] = list(before)
    for axis, start, end, step in call.slices():
        size = before[axis]
        to_the_end = end == size or (isinstance(end, int) and end >= TO_THE_END)
        if all(isinstance(x, int) for x in (size, start, end, step)):
            shape[axis] = len(taken(_sizes.parts(size)[0], start, end, step))
        elif to_the_end and isinstance(start, int) and isinstance(step, int) and 0 <= start < step:
            shape[axis] = _sizes.strided(size, start, step)
        else:
            shape[axis] = None
    return shape


def _pad(call: Call) -> Partial:
    shape, pads = list(call.shape(0)), call.items(1, "pads")
    axes = call.items(3, "", range(len(shape)))
    for index, axis in enumerate(axes):
        shape[axis] = _sizes.add(shape[axis], _sizes.add(pads[index], pads[index + len(axes)]))
    return shape


def _range(call: Call) -> Partial:
    start, limit, step = (call.items(slot)[0] for slot in range(3))
    counts_up = start == 0 and step == 1 and not isinstance(limit, float)
    return [limit if counts_up and _sizes.is_size(limit) else None]


def _tile(call: Call) -> Partial:
    return [_sizes.multiply(*pair) for pair in zip(call.shape(0), call.items(1), strict=True)]


def _depth_to_space(call: Call) -> Partial:
    block = call.attribute("blocksize")
    return [None, None, *(_sizes.multiply(size, block) for size in call.shape(0)[2:])]


def _frames(call: Call) -> Partial:
    """Of an STFT. Releases of ONNX infer different bins where `onesided` is left out."""
    return [None, _unknown(call, 1), _unknown(call, 2), 2]


def _unknown(call: Call, axis: int) -> Size:
    """Overrules ONNX's inference with a symbol of the axis's own."""
    return _sizes.symbol(f"{call.node.output[0]}[{axis}]")


def _window(call: Call) -> Partial:
    """Of a convolution or a pooling."""
    image, is_pool = call.shape(0)[2:], call.node.op_type.endswith("Pool")
    kernel: list[Any] = call.attribute("kernel_shape") or call.shape(1)[2:]
    mode, count = call.attribute("auto_pad", b"NOTSET"), len(image)
    pads = call.attribute("pads") if mode == b"NOTSET" else None
    shape: list[Size | None] = [None, None]
    for k, size in enumerate(image):
        stride = call.attribute("strides", [1] * count)[k]
        dilation = call.attribute("dilations", [1] * count)[k]
        before, after = (pads[k], pads[k + count]) if pads else (0, 0)
        excess = before + after - dilation * (kernel[k] - 1) - 1
        is_same, rounds_up = mode.startswith(b"SAME"), call.attribute("ceil_mode", 0)
        if call.node.op_type == "ConvTranspose":
            more = call.attribute("output_padding", [0] * count)[k] - excess - stride
            grown = _sizes.add(_sizes.multiply(size, stride), min(more, 0) if is_same else more)
            given = call.attribute("output_shape")
            shape.append(given[k - count] if given else grown)
        elif is_same and is_pool and (dilation > 1 or rounds_up):
            shape.append(_unknown(call, 2 + k))
        else:
            found = _positions(size, stride, -1 if is_same else excess, before, rounds_up)
            shape.append(_unknown(call, 2 + k) if found is None else found)
    return shape


def _positions(size: Size, stride: int, excess: int, before: int, rounds_up: int) -> Size | None:
    """How many windows fit. `excess` is the padding less a window's reach."""
    if not isinstance(size, int):
        if stride == 1 and not rounds_up:
            return _sizes.add(size, excess + 1)
        return _sizes.formula(f"windows {size},{stride},{excess},{rounds_up and before + 1}")
    if size + excess < 0:
        return None
    last = (size + excess + (stride - 1 if rounds_up else 0)) // stride
    return last if rounds_up and last * stride >= size + before else last + 1


def _resize(call: Call) -> Partial:
    def scaled(size: Size, scale: float) -> Size | None:
        if isinstance(size, int):
            return int(np.float32(size) * np.float32(scale))
        return _sizes.multiply(size, int(scale)) if scale == int(scale) else None

    shape: list[Size | None] = list(call.shape(0))
    axes = call.attribute("axes", range(len(shape)))
    if len(call.values) > 3 and call.node.input[3]:
        if call.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
            return [_unknown(call, axis) for axis in range(len(shape))]
        sizes = call.items(3)
    else:
        scales = call.items(min(len(call.values) - 1, 2), "scales")
        sizes = [scaled(call.shape(0)[a], scale) for a, scale in zip(axes, scales, strict=True)]
        if call.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize":
            sizes = [_unknown(call, axis) for axis in axes]
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    return shape


_RULES: dict[str, Callable[[Call], Partial]] = {
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"), _window),
    "Concat": _concat,
    "ConstantOfShape": lambda call: call.items(0),
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "STFT": _frames,
    "Tile": _tile,
}

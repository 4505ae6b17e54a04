"""Random inputs. Nothing says which sizes and values a model accepts, so several are tried."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from treefold.layout import _sizes
from treefold.layout._shapes import Shapes

# The bound of integers, the least integer, and whether floats are positive.
Spread = tuple[int, int, bool]
SPREADS: tuple[Spread, ...] = ((100, 0, False), (2, 0, False), (2, 1, True))

_MOST_ELEMENTS = 2**29


class CannotDraw(Exception):
    pass


def sizes_to_try(shapes: Shapes, names: Sequence[str]) -> Iterator[dict[str, int]]:
    """Values for the symbols: first all different, so that two axes cannot be confused."""
    leading: dict[str, bool] = {}
    for name in names:
        for axis, size in enumerate(_claimed(shapes, name)):
            for symbol in _sizes.parts(size)[1]:
                for term in _terms(symbol):
                    leading[term] = leading.get(term, False) or axis == 0
    last = {str(size) for name in names for size in _claimed(shapes, name)[-1:]}
    seen = []
    for batch, start, step in (
        (2, 3, 2),
        (1, 32, 32),
        (3, 4, 0),
        (2, 64, 0),
        (1, 224, 0),
        (1, 1, 0),
    ):
        sizes = {
            symbol: batch + k * bool(step) if is_leading else start + k * step
            for k, (symbol, is_leading) in enumerate(leading.items())
        }
        if sizes not in seen:
            seen.append(sizes)
            yield sizes
    if len(seen) > 1:  # a window of samples, with every other axis taken for a batch
        yield {symbol: 512 if symbol in last else 1 for symbol in leading}
    elif any(shapes.typed(name)[0].tensor_type.elem_type == TensorProto.BOOL for name in names):
        yield seen[0]  # again, for the opposite truth values


def sizes_in(shapes: Shapes, known: Mapping[str, Sequence[_sizes.Size]]) -> dict[str, int]:
    """The symbols to which the shapes of these tensors give a value."""
    return {
        symbols[0]: actual // factor
        for name, sizes in known.items()
        for (factor, symbols), actual in zip(
            map(_sizes.parts, shapes.shapes.get(name, [])), sizes, strict=False
        )
        if len(symbols) == 1 and isinstance(actual, int)
    }


def draw(
    shapes: Shapes, name: str, sizes: Mapping[str, int], spread: Spread, negated: bool = False
) -> NDArray[Any]:
    """With `negated`, truth values are the opposite ones, so that an If takes its other branch."""
    if name not in shapes.shapes:
        raise CannotDraw(f"'{name}' is not a tensor of known rank; --shape can give it one")
    shape = [
        factor * math.prod(_value(symbol, sizes) for symbol in symbols)
        for factor, symbols in map(_sizes.parts, _claimed(shapes, name))
    ]
    if math.prod(shape) > _MOST_ELEMENTS:
        raise CannotDraw(f"'{name}' would have {math.prod(shape):,} elements")
    dtype = helper.tensor_dtype_to_np_dtype(shapes.types[name].tensor_type.elem_type)
    random = np.random.default_rng(zlib.crc32(name.encode()))
    bound, least, positive = spread
    if dtype.kind == "f":
        values = random.standard_normal(shape, np.float32)
        return np.asarray(np.abs(values) + 0.5 if positive else values, dtype)
    integers = np.asarray(random.integers(least, 2 if dtype.kind == "b" else bound, shape))
    if dtype.kind == "b":
        return np.asarray(integers == (not negated))
    return integers.astype(str).astype(object) if dtype.kind == "O" else integers.astype(dtype)


def _claimed(shapes: Shapes, name: str) -> list[_sizes.Size]:
    return [shapes.claimed.get(str(size), size) for size in shapes.shapes.get(name, [])]


def _terms(symbol: str) -> list[str]:
    """Exporters name some sizes as sums and products of others: "past + 1"."""
    factors = (factor.strip() for term in symbol.split("+") for factor in term.split("*"))
    return [factor for factor in factors if not factor.isdecimal()]


def _value(symbol: str, sizes: Mapping[str, int]) -> int:
    return sum(
        math.prod(
            int(f) if f.isdecimal() else sizes.get(f, 1) for f in map(str.strip, term.split("*"))
        )
        for term in symbol.split("+")
    )

"""Evaluates the small tensors in which exporters compute shapes.

An array of dtype object holds sizes with symbols.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from treefold.layout import _sizes
from treefold.layout._sizes import Size

Value = NDArray[Any]

MAX_ELEMENTS = 64
TO_THE_END = 2**31 - 1  # the least of the numbers that exporters write for it


@dataclass(frozen=True)
class Call:
    """A node, with what is known of its inputs."""

    node: NodeProto
    shapes: Sequence[list[Size] | None]
    values: Sequence[Value | None]

    def attribute(self, name: str, default: Any = None) -> Any:
        found = [a for a in self.node.attribute if a.name == name]
        return helper.get_attribute_value(found[0]) if found else default

    def shape(self, slot: int) -> list[Size]:
        shape = self.shapes[slot]
        if shape is None:
            raise LookupError(slot)
        return shape

    def value(self, slot: int) -> Value:
        value = self.values[slot]
        if value is None:
            raise LookupError(slot)
        return value

    def items(self, slot: int, name: str = "", default: Sequence[int] = ()) -> list[Any]:
        """A list that early opsets give as an attribute, and later ones as an input."""
        if slot < len(self.node.input) and self.node.input[slot]:
            return list(self.value(slot).reshape(-1).tolist())
        return list(self.attribute(name, default))

    def slices(self) -> list[tuple[Any, Any, Any, Any]]:
        """A Slice's axis, start, end and step, for each axis that it names."""
        starts, ends = self.items(1, "starts"), self.items(2, "ends")
        axes = self.items(3, "axes", range(len(starts)))
        return list(zip(axes, starts, ends, self.items(4, "", [1] * len(starts)), strict=True))


# What a rule raises if an operand is unknown, or has a symbol where a number is needed.
UNKNOWN = (LookupError, TypeError, ValueError, ArithmeticError)


def evaluate(call: Call, shape: list[int], dtype: np.dtype[Any]) -> Value | None:
    """The value of a node's only output, whose shape and type are known."""
    rule = _RULES.get(call.node.op_type)
    if rule is not None:
        with contextlib.suppress(*UNKNOWN), np.errstate(all="raise"):
            value = np.asarray(rule(call, shape)).reshape(shape)
            if not any(isinstance(item, _sizes.Product) for item in value.flat):
                return value.astype(dtype)
            if dtype in (np.int32, np.int64):
                return value
    return None


_Rule = Callable[[Call, list[int]], Any]


def _numeric(function: Callable[..., Any]) -> _Rule:
    def rule(call: Call, _: list[int]) -> Any:
        values = [call.value(slot) for slot in range(len(call.values))]
        if any(value.dtype == object for value in values):
            raise TypeError(call.node.op_type)
        return function(*values)

    return rule


def _arithmetic(on_floats: np.ufunc, on_sizes: Callable[[Size, Size], Any]) -> _Rule:
    def rule(call: Call, _: list[int]) -> Any:
        a, b = call.value(0), call.value(1)
        return (on_floats if a.dtype.kind == "f" else np.frompyfunc(on_sizes, 2, 1))(a, b)

    return rule


def _equal(a: Size, b: Size) -> bool:
    if a == b or not (isinstance(a, _sizes.Product) or isinstance(b, _sizes.Product)):
        return a == b
    if any(isinstance(x, int) and x < 0 and _sizes.is_size(y) for x, y in ((a, b), (b, a))):
        return False
    raise ValueError(a, b)


def taken(size: int, start: int, end: int, step: int) -> range:
    """The indices of a Slice. Backwards, it differs from Python's at both ends."""
    if step < 0:
        start = max(start, -size)
        end = -size - 1 if end in (TO_THE_END, 2**63 - 1) else end
    return range(size)[start:end:step]


def _slice(call: Call, _: list[int]) -> Value:
    value = call.value(0)
    for axis, start, end, step in call.slices():
        value = np.take(value, np.array(taken(value.shape[axis], start, end, step), int), axis)
    return value


def _fill(call: Call, shape: list[int]) -> Value:
    value = call.attribute("value")
    return np.full(shape, 0 if value is None else numpy_helper.to_array(value).item())


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(
        ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"),
        lambda call, _: call.value(0),
    ),
    "Shape": lambda call, _: np.array(
        call.shape(0)[call.attribute("start") : call.attribute("end")], object
    ),
    "Size": lambda call, _: _sizes.multiply(*call.shape(0)),
    "Gather": lambda call, _: np.take(call.value(0), call.value(1), call.attribute("axis", 0)),
    "Concat": lambda call, _: np.concatenate(
        [call.value(slot) for slot in range(len(call.values))], call.attribute("axis")
    ),
    "Slice": _slice,
    "Transpose": lambda call, _: np.transpose(call.value(0), call.attribute("perm")),
    "Expand": lambda call, shape: np.broadcast_to(call.value(0), shape),
    "ConstantOfShape": _fill,
    "Where": lambda call, _: np.where(call.value(0), call.value(1), call.value(2)),
    "Add": _arithmetic(np.add, _sizes.add),
    "Sub": _arithmetic(np.subtract, _sizes.subtract),
    "Mul": _arithmetic(np.multiply, _sizes.multiply),
    "Div": _arithmetic(np.divide, _sizes.divide),
    "Equal": _arithmetic(np.equal, _equal),
    "Mod": lambda call, shape: _numeric(np.fmod if call.attribute("fmod") else np.mod)(call, shape),
    "Range": _numeric(lambda *bounds: np.array(range(*bounds))),
    "Min": _numeric(lambda *values: np.min(np.broadcast_arrays(*values), axis=0)),
    "Max": _numeric(lambda *values: np.max(np.broadcast_arrays(*values), axis=0)),
    "Neg": _numeric(np.negative),
    "Abs": _numeric(np.abs),
    "Not": _numeric(np.logical_not),
    "Less": _numeric(np.less),
    "Greater": _numeric(np.greater),
    "Floor": _numeric(np.floor),
    "Ceil": _numeric(np.ceil),
}

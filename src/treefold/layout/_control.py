"""The shapes that go into the subgraphs of If, Loop and Scan, and those that come out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper

from treefold.layout import _protos
from treefold.layout._shape_rules import Partial
from treefold.layout._values import TO_THE_END, Call

if TYPE_CHECKING:
    from treefold.layout._shapes import Shapes

    _Enter = Callable[[GraphProto, Mapping[str, "Typed"]], Shapes]

Typed = tuple[TypeProto, Partial | None]


def infer(
    node: NodeProto, outer: Shapes, enter: _Enter, opset: int
) -> tuple[list[Shapes], list[Typed]]:
    """The node's subgraphs, and its outputs. Both are empty for a node that is not understood."""
    operator, graphs = _protos.operator(node), list(_protos.subgraphs(node))
    if operator == "If" and len(graphs) == 2:
        scopes = [enter(graph, {}) for graph in graphs]
        pairs = zip(*map(_results, scopes), strict=False)
        return scopes, [_common(outer, a, b) for a, b in pairs]
    body, inputs = graphs[0], [outer.typed(name) for name in node.input]
    if len(inputs) != len(body.input):
        return [], []
    if operator == "Loop" and len(inputs) >= 2:
        # The count and the condition are scalars or lists of one, as the body declares them.
        counters: list[Typed] = [
            (helper.make_tensor_type_proto(kind, None), _one_element(value.type))
            for kind, value in zip((TensorProto.INT64, TensorProto.BOOL), body.input, strict=False)
        ]
        return _iterate(outer, enter, body, counters, inputs[2:], [])
    if operator == "Scan" and opset >= 9:
        call = Call(node, [], [])
        states = len(inputs) - call.attribute("num_scan_inputs", 0)
        axes = call.attribute("scan_input_axes", [0] * len(inputs))
        rows: list[Typed] = [
            (found, sizes and [s for k, s in enumerate(sizes) if k != axis % len(sizes)])
            for (found, sizes), axis in zip(inputs[states:], axes, strict=False)
        ]
        return _iterate(outer, enter, body, [], inputs[:states], rows)
    return [], []


def repeats(node: NodeProto, shapes: Shapes) -> int:
    """How often a body runs at most; 1 if that is not known."""
    if node.op_type == "Scan":
        call = Call(node, [], [])
        sizes = shapes.shapes.get(node.input[-call.attribute("num_scan_inputs", 1)])
        length = sizes[call.attribute("scan_input_axes", [0])[0] % len(sizes)] if sizes else None
        return length if isinstance(length, int) else 1
    count = shapes.number(node.input[0]) if node.op_type == "Loop" else None
    return count if count is not None and 0 <= count < TO_THE_END else 1


def _iterate(
    outer: Shapes,
    enter: _Enter,
    body: GraphProto,
    counters: Sequence[Typed],
    states: Sequence[Typed],
    rows: Sequence[Typed],
) -> tuple[list[Shapes], list[Typed]]:
    """A state keeps only those of its first sizes that the body hands on unchanged."""
    names = [value.name for value in body.input]
    while True:
        scope = enter(body, dict(zip(names, (*counters, *states, *rows), strict=False)))
        results = _results(scope)[bool(counters) :]
        if len(results) < len(states):
            return [], []
        kept = [_common(outer, a, b) for a, b in zip(states, results, strict=False)]
        if all(a[1] == b[1] for a, b in zip(kept, states, strict=True)):
            break
        states = kept
    stacked: list[Typed] = [
        (found, None if sizes is None else [None] * (len(sizes) + 1))
        for found, sizes in results[len(states) :]
    ]
    return [scope], [*states, *stacked]


def _results(scope: Shapes) -> list[Typed]:
    return [scope.typed(value.name) for value in scope.graph.output]


def _common(outer: Shapes, a: Typed, b: Typed) -> Typed:
    (found, first), (other, second) = a, b
    found = found if found.WhichOneof("value") else other
    if first is None or second is None or len(first) != len(second):
        return found, None
    pairs = zip(map(outer.own, first), map(outer.own, second), strict=True)
    return found, [x if x == y else None for x, y in pairs]


def _one_element(declared: TypeProto) -> Partial | None:
    tensor = declared.tensor_type
    return [1] * len(tensor.shape.dim) if tensor.HasField("shape") else None

"""Hands a model to the native passes as a plain graph."""

import functools

from onnx import AttributeProto, GraphProto, NodeProto, helper

from treefold import _layout
from treefold.layout import _protos, _sizes
from treefold.layout._model import Model, element_bytes
from treefold.layout._shapes import Shapes

ABSENT = -1

Attribute = int | float | str | list[int] | list[float]

_PLAIN = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS)


def to_graph(model: Model, shapes: Shapes, source: GraphProto | None = None) -> _layout.Graph:
    """Nodes whose value is a known constant are left out. Weights are read only if needed.

    `source` is a copy of the graph of `shapes`, in which subgraphs may have changed.
    """
    graph, source = _layout.Graph(), shapes.graph if source is None else source
    ids = {"": ABSENT}

    def tensor(name: str) -> int:
        if name not in ids:
            ids[name] = _add_tensor(graph, model, shapes, name)
        return ids[name]

    captured = [name for name in shapes.captured if name not in shapes.constants]
    graph.inputs = [tensor(name) for name in (*_protos.input_names(source), *captured)]
    for origin, node in enumerate(source.node):
        if not (node.output and node.output[0] in shapes.constants):
            graph.add_node(
                _layout.Node(
                    node.name,
                    _protos.operator(node),
                    [tensor(name) for name in node.input],
                    [tensor(name) for name in node.output],
                    plain_attributes(node),
                    [tensor(name) for name in _protos.captures(node)],
                    origin,
                )
            )
    graph.outputs = [tensor(value.name) for value in source.output]
    graph.symbols = list(shapes.symbols)
    graph.opset = _protos.opsets(model.proto).get("", 0)
    return graph


def plain_attributes(node: NodeProto) -> dict[str, Attribute]:
    attributes: dict[str, Attribute] = {}
    for attribute in node.attribute:
        if attribute.type == AttributeProto.STRING:
            attributes[attribute.name] = attribute.s.decode(errors="replace")
        elif attribute.type in _PLAIN:
            attributes[attribute.name] = helper.get_attribute_value(attribute)
    return attributes


def _add_tensor(graph: _layout.Graph, model: Model, shapes: Shapes, name: str) -> int:
    data_type = shapes.types[name].tensor_type.elem_type if name in shapes.types else 0
    shape = None
    if name in shapes.shapes:
        parts = map(_sizes.parts, shapes.shapes[name])
        shape = [(factor, [shapes.symbols[s] for s in symbols]) for factor, symbols in parts]
    fetch = None
    if name in shapes.constants and element_bytes(data_type):
        fetch = functools.partial(model.bytes_of, shapes.constants[name])
    return graph.add_tensor(name, data_type if 0 <= data_type < 256 else 0, shape, fetch)

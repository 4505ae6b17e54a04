"""Puts a rewritten graph back into the graph or subgraph that it came from."""

from collections.abc import Callable, MutableSequence
from typing import TypeVar

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from treefold import _layout
from treefold.layout import _protos
from treefold.layout._graph import ABSENT, plain_attributes
from treefold.layout._shapes import Shapes

_Item = TypeVar("_Item")


class Rebuilder:
    """Whatever the passes did not touch stays as it is in the message."""

    def __init__(
        self,
        model: ModelProto,
        target: GraphProto,
        shapes: Shapes,
        graph: _layout.Graph,
        names: _protos.Names,
    ) -> None:
        self.origins: list[int] = []  # for each node, the one that it was made from, or ABSENT
        self.node_names: list[str] = []  # of the nodes of `graph`
        self._model, self._shapes, self._graph = model, shapes, graph
        self._tensors = graph.tensors
        self._target, self._names = target, names
        self._made: dict[int, str] = {}  # the names of new tensors
        self._used: dict[str, _layout.Tensor] = {}
        self._nodes: list[NodeProto] = []
        self._taken_node_names: set[str] = set()
        self._constant_nodes = {
            node.output[0]: node
            for node in target.node
            if _protos.operator(node) == "Constant" and node.output[0] in shapes.constants
        }

    def run(self) -> None:
        for node in self._graph.nodes:
            self._add(node)
        for output in self._graph.outputs:
            self._name(output, "")
        graph = self._target
        graph.ClearField("node")
        graph.node.extend(self._nodes)
        self._store_constants()
        self._declare_types()

    def _name(self, index: int, stem: str) -> str:
        if index == ABSENT:
            return ""
        tensor = self._tensors[index]
        if not tensor.name and index not in self._made:
            self._made[index] = self._names.fresh(stem)
        name = tensor.name or self._made[index]
        if name not in self._used and name in self._constant_nodes:
            self._nodes.append(self._constant_nodes[name])
            self.origins.append(ABSENT)
        self._used[name] = tensor
        return name

    def _add(self, node: _layout.Node) -> None:
        proto = NodeProto(op_type=node.op, name=node.name)
        if node.origin != ABSENT:
            proto.CopyFrom(self._target.node[node.origin])
            if _protos.operator(proto) != node.op:
                proto.op_type = node.op
        if proto.name in self._taken_node_names or not (proto.name or node.origin != ABSENT):
            proto.name = self._names.fresh(proto.name or node.op)
        if proto.name:
            self._taken_node_names.add(proto.name)
        stem = proto.name or proto.op_type
        proto.input[:] = [self._name(t, f"{stem}_input") for t in node.inputs]
        proto.output[:] = [self._name(t, f"{stem}_output") for t in node.outputs]
        for captured in node.captures:
            self._name(captured, "")

        before, after = plain_attributes(proto), node.attributes
        changed = {
            key for key in (*before, *after) if repr(before.get(key)) != repr(after.get(key))
        }
        _remove(proto.attribute, lambda attribute: attribute.name in changed)
        proto.attribute.extend(helper.make_attribute(k, after[k]) for k in after if k in changed)
        self._nodes.append(proto)
        self.origins.append(node.origin)
        self.node_names.append(_protos.label(proto))

    def _store_constants(self) -> None:
        graph = self._target
        stored = {tensor.name for tensor in graph.initializer}
        lists_all = self._model.ir_version < 4  # then every initializer is also an input
        kept = set(self._used) | (set() if lists_all else {value.name for value in graph.input})
        for annotation in graph.quantization_annotation:
            kept.update(entry.value for entry in annotation.quant_parameter_tensor_names)
        elsewhere = {*self._constant_nodes, *self._shapes.captured}
        for name, tensor in self._used.items():
            if tensor.constant and name not in stored and name not in elsewhere:
                dims = [factor for factor, _ in tensor.shape or []]
                graph.initializer.append(
                    TensorProto(name=name, data_type=tensor.type, dims=dims, raw_data=tensor.read())
                )
                if lists_all:
                    graph.input.append(helper.make_tensor_value_info(name, tensor.type, dims))
        _remove(graph.initializer, lambda tensor: tensor.name not in kept)
        _remove(graph.input, lambda value: value.name in stored and value.name not in kept)

    def _declare_types(self) -> None:
        graph = self._target
        for value in graph.output:
            sizes = self._shapes.shapes.get(value.name, [])
            for dim, size in zip(value.type.tensor_type.shape.dim, sizes, strict=False):
                if isinstance(size, int) and dim.dim_value not in (0, size):
                    dim.ClearField("value")  # the checker may now see that it is wrong
        if not graph.value_info:
            return
        _remove(graph.value_info, lambda value: value.name not in self._used)
        for value in graph.value_info:
            self._drop_stale_sizes(value)
        for index, name in self._made.items():
            tensor = self._tensors[index]
            if not (tensor.constant or self._shapes.is_disputed):
                dims = [None if symbols else factor for factor, symbols in tensor.shape or []]
                graph.value_info.append(helper.make_tensor_value_info(name, tensor.type, dims))

    def _drop_stale_sizes(self, value: ValueInfoProto) -> None:
        """Runtimes reuse memory by declared sizes, so one that was harmless may be so no longer."""
        declared, sizes = value.type.tensor_type, self._shapes.shapes.get(value.name)
        if sizes is None or len(sizes) != len(declared.shape.dim):
            if declared.HasField("shape"):
                declared.ClearField("shape")
            return
        for dim, size in zip(declared.shape.dim, sizes, strict=True):
            said = dim.dim_param or str(dim.dim_value)
            if said not in (str(size), str(self._shapes.claimed.get(str(size)))):
                dim.ClearField("value")


def declare_fixed_outputs(model: ModelProto, shapes: Shapes) -> None:
    """Replaces the symbols of outputs whose sizes follow from those of the inputs."""
    for value in model.graph.output:
        dims, sizes = value.type.tensor_type.shape.dim, shapes.shapes.get(value.name, [])
        if len(dims) == len(sizes) and not shapes.is_disputed:
            for dim, size in zip(dims, sizes, strict=True):
                if isinstance(size, int):
                    dim.dim_value = size


def _remove(items: MutableSequence[_Item], is_unwanted: Callable[[_Item], bool]) -> None:
    for index in reversed(range(len(items))):
        if is_unwanted(items[index]):
            del items[index]

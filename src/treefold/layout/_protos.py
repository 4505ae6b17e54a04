"""Walks over ONNX's messages."""

import copy
from collections.abc import Iterable, Iterator

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto

OWN_DOMAINS = ("", "ai.onnx")


def operator(node: NodeProto) -> str:
    return node.op_type if node.domain in OWN_DOMAINS else f"{node.domain}::{node.op_type}"


def label(node: NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def describe(node: NodeProto) -> str:
    return f"{node.op_type} '{label(node)}'"


def opsets(model: ModelProto) -> dict[str, int]:
    return {"" if o.domain in OWN_DOMAINS else o.domain: o.version for o in model.opset_import}


def schema(node: NodeProto, versions: dict[str, int]) -> onnx.defs.OpSchema | None:
    domain = "" if node.domain in OWN_DOMAINS else node.domain
    try:
        return onnx.defs.get_schema(node.op_type, versions.get(domain, 0), domain)
    except onnx.defs.SchemaError:
        return None


def without_shape(found: TypeProto) -> TypeProto:
    """Also for the tensors in a sequence or an optional."""
    bare = inner = copy.deepcopy(found)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return bare


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def given(graph: GraphProto) -> set[str]:
    """The names that exist before any node has run."""
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return names | {tensor.values.name for tensor in graph.sparse_initializer}


def input_names(graph: GraphProto) -> list[str]:
    """The inputs that a run must be given."""
    stored = {tensor.name for tensor in graph.initializer}
    return [value.name for value in graph.input if value.name not in stored]


def free_names(graph: GraphProto) -> list[str]:
    """The outer names that a subgraph reads."""
    read = {name for node in graph.node for name in reads(node)}
    read.update(value.name for value in graph.output)
    return sorted(read - given(graph) - {name for node in graph.node for name in node.output})


def captures(node: NodeProto) -> list[str]:
    return sorted({name for graph in subgraphs(node) for name in free_names(graph)})


def reads(node: NodeProto) -> list[str]:
    return [name for name in (*node.input, *captures(node)) if name]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> list[NodeProto]:
    return [node for scope in all_graphs(graph) for node in scope.node]


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    def of_graph(graph: GraphProto) -> Iterator[TensorProto]:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        yield from of_nodes(graph.node)

    def of_nodes(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
        for node in nodes:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                yield from attribute.tensors
            for graph in subgraphs(node):
                yield from of_graph(graph)

    yield from of_graph(model.graph)
    for function in model.functions:
        yield from of_nodes(function.node)


class Names:
    """Gives names that no tensor or node of these graphs has, nor of their subgraphs."""

    def __init__(self, *graphs: GraphProto) -> None:
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}
        for scope in (inner for graph in graphs for inner in all_graphs(graph)):
            self._taken |= given(scope)
            self._taken.update(name for node in scope.node for name in (node.name, *node.output))
            self._taken.update(value.name for value in scope.value_info)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

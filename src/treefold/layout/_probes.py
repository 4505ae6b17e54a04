"""Chooses the inner tensors that the check compares, and leads those of subgraphs out to it.

Such a tensor becomes one more output of its If, Loop or Scan: that of a Loop's last pass, or those
of all passes of a Scan. The output is empty if the subgraph did not run.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from treefold.layout import _protos
from treefold.layout._check import Probe
from treefold.layout._model import Model
from treefold.layout._scopes import Scope
from treefold.layout._shapes import Shapes

_Graphs = tuple[GraphProto, GraphProto]  # the original, and the rewritten


def add(
    original: Model, rewritten: Model, scope: Scope, shapes: Shapes
) -> tuple[Model, Model, list[Probe]]:
    """The two models with the same probes, which come in the order in which they are computed."""
    models = [original, rewritten]
    if any(scope.inner.values()):
        models = [Model(copy.deepcopy(model.proto), model.folder) for model in models]
    graphs = models[0].proto.graph, models[1].proto.graph
    return models[0], models[1], list(_probes(graphs, scope, shapes, _protos.Names(*graphs)))


def _probes(graphs: _Graphs, scope: Scope, shapes: Shapes, names: _protos.Names) -> Iterator[Probe]:
    watched = _around_changes(*graphs)
    successors = dict(zip(scope.origins, graphs[1].node, strict=False))
    for origin, node in enumerate(list(graphs[0].node)):
        own = [
            Probe(name, data_type, f"'{name}', which {_protos.describe(node)} writes", origin)
            for name in node.output
            # ONNX Runtime cannot hand the later types to NumPy.
            if name in watched
            and 0 < (data_type := shapes.typed(name)[0].tensor_type.elem_type) <= TensorProto.UINT64
        ]
        if origin in successors and scope.inner.get(origin):
            nodes = node, successors[origin]
            for branch, probe, rank in list(_inside(nodes, origin, scope, shapes, names)):
                outlet = names.fresh("probe")
                for graph, each in zip(graphs, nodes, strict=True):
                    _lead_out(graph, each, branch, probe, rank, outlet)
                subgraph = f"{origin}.{branch}/{probe.subgraph}"
                yield replace(probe, name=outlet, origin=origin, subgraph=subgraph)
        yield from own


def _inside(
    nodes: tuple[NodeProto, NodeProto],
    origin: int,
    scope: Scope,
    shapes: Shapes,
    names: _protos.Names,
) -> Iterator[tuple[int, Probe, int | None]]:
    """The probes of a node's subgraphs, each with its subgraph's number and, in a Scan, a rank."""
    pairs = zip(*map(_protos.subgraphs, nodes), scope.inner[origin], strict=True)
    for branch, (before, after, inner) in enumerate(pairs):
        sizes = shapes.inner[origin][branch]
        for probe in _probes((before, after), inner, sizes, names):
            shape = sizes.shapes.get(probe.name)
            probe = replace(probe, what=f"{probe.what} in {_protos.describe(nodes[0])}")
            if nodes[0].op_type != "Scan":
                yield branch, probe, None
            elif shape is not None and None not in map(shapes.own, shape):  # the same in each pass
                yield branch, probe, len(shape)


def _lead_out(
    graph: GraphProto, node: NodeProto, branch: int, probe: Probe, rank: int | None, outlet: str
) -> None:
    def declared(name: str) -> ValueInfoProto:
        shape = None if rank is None else [None] * rank
        return helper.make_tensor_value_info(name, probe.data_type, shape)

    nothing = TensorProto(name=f"{outlet}:nothing", data_type=probe.data_type, dims=[0])
    for number, body in enumerate(_protos.subgraphs(node)):
        name = f"{outlet}:{number}"
        if node.op_type == "If":
            # Old opsets want one shape of both branches, so it is flattened in a way that hides it.
            body.initializer.append(helper.make_tensor(f"{name}:-1", TensorProto.INT64, [1], [-1]))
            body.node.append(helper.make_node("Identity", [f"{name}:-1"], [f"{name}:flat"]))
            source = probe.name if number == branch else nothing.name
            body.node.append(helper.make_node("Reshape", [source, f"{name}:flat"], [name]))
        else:
            body.node.append(helper.make_node("Identity", [probe.name], [name]))
        if node.op_type == "Loop":  # as its first state, after the count and the condition
            node.input.insert(2, nothing.name)
            body.input.insert(2, declared(f"{name}:last"))
        body.output.insert(1 if node.op_type == "Loop" else len(body.output), declared(name))
    node.output.insert(0 if node.op_type == "Loop" else len(node.output), outlet)
    graph.initializer.append(nothing)
    for attribute in node.attribute:
        if attribute.name in ("scan_output_axes", "scan_output_directions"):
            attribute.ints.append(0)


def _around_changes(before: GraphProto, after: GraphProto) -> set[str]:
    """The tensors that both graphs compute, and that a node which only one has reads or writes."""
    old, new = ({node.SerializeToString(): node for node in g.node} for g in (before, after))
    changed = [(old.get(key) or new[key]) for key in old.keys() ^ new.keys()]
    around = {name for node in changed for name in (*_protos.reads(node), *node.output) if name}
    return around.intersection(*({t for n in g.node for t in n.output} for g in (before, after)))

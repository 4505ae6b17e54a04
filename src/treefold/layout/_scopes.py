"""Rewrites a graph, and before it the subgraphs of its If, Loop and Scan nodes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from onnx import GraphProto

from treefold import _layout
from treefold.layout import _check, _keep, _protos
from treefold.layout._graph import to_graph
from treefold.layout._model import Model
from treefold.layout._rebuild import Rebuilder
from treefold.layout._shapes import Shapes
from treefold.layout._typical import Typical


@dataclass(frozen=True)
class Scope:
    """One graph or subgraph, before and after."""

    before: _layout.Graph
    after: _layout.Graph
    node_names: list[str]  # of the nodes of `after`
    origins: list[int]  # of the nodes in the new file
    proofs: int
    unproved: set[int]
    inner: dict[int, list["Scope"]]  # by the origin of the node with these subgraphs

    def all(self) -> Iterator["Scope"]:
        yield self
        for scopes in self.inner.values():
            for scope in scopes:
                yield from scope.all()

    def is_changed(self) -> bool:
        origins = [[node.origin for node in graph.nodes] for graph in (self.before, self.after)]
        return self.proofs > 0 or origins[0] != origins[1]


class Rewriter:
    def __init__(
        self, model: Model, options: _layout.RewriteOptions, keep: Collection[str]
    ) -> None:
        self._model, self._options, self._keep = model, options, keep
        self._names = _protos.Names(model.proto.graph)

    def rewrite(
        self,
        target: GraphProto,
        shapes: Shapes,
        typical: Typical,
        stays: bool = False,
        sums: Collection[int] = (),
    ) -> Scope:
        """Changes `target`, a copy of the graph of `shapes`. One that `stays` is only counted.

        The nodes at `sums` are kept, as are those that the user names.
        """
        proto, kept = self._model.proto, _keep.kept_nodes(target, self._keep).union(sums)
        inner = {}
        for index, scopes in shapes.inner.items():
            node = target.node[index]
            # Before version 4, a subgraph cannot hold constants of its own.
            is_closed = index in kept or proto.ir_version < 4 or _check.is_blind_to(proto, node)
            inner[index] = [
                self.rewrite(graph, scope, sizes, stays or is_closed or bool(scope.doubts))
                for graph, scope, sizes in zip(
                    _protos.subgraphs(node), scopes, typical.inner.get(index, []), strict=False
                )
            ]
        for name in (name for index in kept for name in target.node[index].output):
            shapes.constants.pop(name, None)
        graph = to_graph(self._model, shapes, target)
        if stays:
            names = [_protos.label(target.node[node.origin]) for node in graph.nodes]
            return Scope(graph, graph, names, [], 0, set(), inner)
        self._options.keep, self._options.symbols = kept, typical.values
        result = _layout.rewrite(graph, self._options)
        rebuilder = Rebuilder(proto, target, shapes, result.graph, self._names)
        rebuilder.run()
        names, origins = rebuilder.node_names, rebuilder.origins
        return Scope(graph, result.graph, names, origins, result.proofs, result.unproved, inner)

"""The nodes to leave alone: those that the user names, and sums whose rounding matters."""

import re
from collections.abc import Collection

from onnx import GraphProto, TensorProto

from treefold._errors import UserError
from treefold.layout import _protos
from treefold.layout._shapes import Shapes

_SUMS = re.compile("Reduce.*|.*Softmax|.*Normalization")
_WHOLE = (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64)


def check_patterns(graph: GraphProto, patterns: Collection[str]) -> None:
    for pattern in patterns:
        if not any(kept_nodes(scope, [pattern]) for scope in _protos.all_graphs(graph)):
            raise UserError(f"cannot keep '{pattern}': no node has or writes that name")


def kept_nodes(graph: GraphProto, patterns: Collection[str]) -> set[int]:
    wanted = re.compile("|".join(".*".join(map(re.escape, p.split("*"))) for p in patterns))
    return {
        k
        for k, node in enumerate(graph.node)
        if any(name and wanted.fullmatch(name) for name in (node.name, *node.output))
    }


def sums_before(shapes: Shapes, last: int) -> set[int]:
    """The sums along an axis whose rounding reaches the node `last`. Whole numbers stop it."""
    found, reached = set(), set[str]()
    for index, node in reversed(list(enumerate(shapes.graph.node[: last + 1]))):
        if index == last or reached.intersection(node.output):
            types = {n: shapes.typed(n)[0].tensor_type.elem_type for n in _protos.reads(node)}
            reached.update(name for name in types if types[name] not in _WHOLE)
            if _SUMS.fullmatch(node.op_type):
                found.add(index)
    return found

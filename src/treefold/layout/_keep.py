"""The nodes that the user wants left alone."""

import fnmatch
from collections.abc import Collection

from onnx import GraphProto, NodeProto

from treefold._errors import UserError
from treefold.layout import _protos


def check_patterns(graph: GraphProto, patterns: Collection[str]) -> None:
    for pattern in patterns:
        if not any(kept_nodes(scope, [pattern]) for scope in _protos.all_graphs(graph)):
            raise UserError(f"cannot keep '{pattern}': no node has or writes that name")


def kept_nodes(graph: GraphProto, patterns: Collection[str]) -> set[int]:
    return {k for k, node in enumerate(graph.node) if any(_matches(node, p) for p in patterns)}


def _matches(node: NodeProto, pattern: str) -> bool:
    literal = pattern.replace("[", "[[]")  # names have brackets
    return any(fnmatch.fnmatchcase(name, literal) for name in (node.name, *node.output) if name)

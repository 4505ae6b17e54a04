"""Compares a rewritten model with its original in ONNX Runtime, on random inputs.

Nodes that cannot run there, or that draw random numbers, are cut out of both: what they read is
compared like an output, and what they write is fed like an input.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, NodeProto, TypeProto, ValueInfoProto, helper

from treefold._errors import UserError, summary
from treefold.layout import _feeds, _protos
from treefold.layout._model import Damaged, Model
from treefold.layout._shapes import Shapes

# Of an output's largest magnitude. Sums may run in another order, so the last bits may differ.
_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-9}  # by the bytes of a float
_NEWEST_IR = 10  # later versions add nothing that a runtime needs, but it may refuse their number
_DRAWS = ("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform")

_Place = str | tuple[int, int]  # a name of the interface, or a cut node and a slot


class CannotCheck(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"the result cannot be checked, because {cause}. --no-check skips the check"
        )
        self.cause = cause


@dataclass(frozen=True)
class Check:
    runs: int
    largest_difference: float  # relative to the largest magnitude in its output
    skipped_nodes: int


class Reference:
    """The original's outputs, kept so that the model itself can be rewritten in place."""

    def __init__(self, model: Model, shapes: Shapes) -> None:
        self._shapes = shapes
        nodes = model.proto.graph.node
        random = {k for k, node in enumerate(nodes) if any(map(_draws, _nested(node)))}
        functions = {(function.domain, function.name) for function in model.proto.functions}
        opsets = _protos.opsets(model.proto)
        unknown = {
            k
            for k, node in enumerate(nodes)
            for inner in _nested(node)
            if (inner.domain, inner.op_type) not in functions and not _protos.schema(inner, opsets)
        }
        self._trials: list[tuple[dict[_Place, Any], dict[_Place, Any]]] = []
        try:
            self._record(model, random)
        except CannotCheck:
            if unknown <= random:
                raise
            self._record(model, random | unknown)

    def compare(self, model: Model, origins: Sequence[int]) -> Check:
        largest = 0.0
        try:
            session = _Session(model, origins, self._cut, self._fed)
            results = [(session.run(feeds), expected) for feeds, expected in self._trials]
        except _Failure as error:
            raise _differs(f"it does not run: {error}") from error
        for actual, expected in results:
            for place in expected.keys() & actual.keys():
                largest = max(largest, _difference(actual[place], expected[place], place))
        return Check(len(results), largest, len(self._cut))

    def _record(self, model: Model, cut: set[int]) -> None:
        graph = model.proto.graph
        self._cut = set(cut)
        self._fed: dict[_Place, TypeProto] = {}
        names: dict[_Place, str] = {name: name for name in _protos.input_names(graph)}
        lost: set[str] = set()  # of unknown shape, so that they cannot be fed
        for origin, node in enumerate(graph.node):
            if origin in cut or (lost and lost.intersection(_protos.reads(node))):
                self._cut.add(origin)
                for slot, name in enumerate(node.output):
                    if name in self._shapes.shapes:
                        names[origin, slot] = name
                        self._fed[origin, slot] = self._shapes.types[name]
                    elif name:
                        lost.add(name)
        try:
            session = _Session(model, range(len(graph.node)), self._cut, self._fed)
        except _Failure as error:
            raise CannotCheck(f"ONNX Runtime cannot load the original: {error}") from error
        self._run_trials(session, names)

    def _run_trials(self, session: "_Session", names: dict[_Place, str]) -> None:
        failure = "the inputs would be too large"
        for sizes in _feeds.sizes_to_try(self._shapes, list(names.values())):
            trial = None
            for spread in _feeds.SPREADS:
                try:
                    feeds = {
                        p: _feeds.draw(self._shapes, n, sizes, spread) for p, n in names.items()
                    }
                    trial = feeds, session.run(feeds)
                except (_Failure, _feeds.CannotDraw) as error:
                    failure = str(error)
                    continue
                if all(map(_is_finite, trial[1].values())):
                    break
            self._trials += [trial] if trial else []
            if len(self._trials) == 2:
                break
        if not self._trials:
            raise CannotCheck(f"the original does not run on random inputs: {failure}")


def refuse_damage(model: Model, shapes: Shapes) -> None:
    """ONNX's inference is stricter than runtimes are, so ONNX Runtime has the last word."""
    if not shapes.doubts:
        return
    try:
        _Session(model, [], set(), {})
    except _Failure as error:
        for index, doubt in shapes.doubts.items():
            node = model.proto.graph.node[index]
            if node.op_type in str(error):
                raise Damaged(f"{_protos.describe(node)} is not valid: {doubt}") from error


class _Failure(Exception):
    """ONNX Runtime's errors have no base class of their own."""


class _Session:
    def __init__(
        self, model: Model, origins: Sequence[int], cut: set[int], fed: dict[_Place, TypeProto]
    ) -> None:
        proto = model.proto
        self._inputs: dict[_Place, str] = {n: n for n in _protos.input_names(proto.graph)}
        self._outputs: dict[_Place, str] = {value.name: value.name for value in proto.graph.output}
        if cut:
            proto = self._without(proto, origins, cut, fed)
        options = onnxruntime.SessionOptions()
        # Its own optimisations have bugs of just the kind that is looked for here.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(model.folder.resolve())
        )
        version, proto.ir_version = proto.ir_version, min(proto.ir_version, _NEWEST_IR)
        try:
            self._session = onnxruntime.InferenceSession(
                proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            raise _Failure(summary(error)) from error
        finally:
            proto.ir_version = version

    def run(self, feeds: dict[_Place, Any]) -> dict[_Place, Any]:
        names = list(dict.fromkeys(self._outputs.values()))
        try:
            values = self._session.run(names, {n: feeds[p] for p, n in self._inputs.items()})
        except Exception as error:
            raise _Failure(summary(error)) from error
        by_name = dict(zip(names, values, strict=True))
        return {place: by_name[name] for place, name in self._outputs.items()}

    def _without(
        self, whole: ModelProto, origins: Sequence[int], cut: set[int], fed: dict[_Place, TypeProto]
    ) -> ModelProto:
        proto = ModelProto()
        proto.CopyFrom(whole)
        graph = proto.graph
        graph.ClearField("node")
        for origin, node in zip(origins, whole.graph.node, strict=True):
            if origin not in cut:
                graph.node.append(node)
                continue
            self._outputs.update(((origin, k), name) for k, name in enumerate(_protos.reads(node)))
            for slot, name in enumerate(node.output):
                if (origin, slot) in fed:
                    self._inputs[origin, slot] = name
                    graph.input.append(helper.make_value_info(name, fed[origin, slot]))
        there = _protos.given(graph) | {name for node in graph.node for name in node.output}
        self._outputs = {place: name for place, name in self._outputs.items() if name in there}
        graph.ClearField("output")
        graph.output.extend(ValueInfoProto(name=n) for n in dict.fromkeys(self._outputs.values()))
        return proto


def _nested(node: NodeProto) -> list[NodeProto]:
    scopes = (scope for graph in _protos.subgraphs(node) for scope in _protos.all_graphs(graph))
    return [node, *(inner for scope in scopes for inner in scope.node)]


def _draws(node: NodeProto) -> bool:
    return node.op_type.startswith(_DRAWS) or (node.op_type == "Dropout" and len(node.input) > 2)


def _is_finite(value: Any) -> bool:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return not is_float or bool(np.isfinite(value).all())


def _differs(how: str) -> UserError:
    return UserError(f"the rewritten model failed its check, so nothing was written: {how}")


def _difference(actual: Any, expected: Any, place: _Place) -> float:
    """Raises unless the two agree."""
    what = f"the output '{place}'" if isinstance(place, str) else f"an input of node {place[0]}"
    if isinstance(expected, dict):
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list) and len(actual) == len(expected):
        pairs = zip(actual, expected, strict=True)
        return max((_difference(a, b, place) for a, b in pairs), default=0.0)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise _differs(f"{what} has the shape {actual.shape} instead of {expected.shape}")
    finite = np.isfinite(expected) if expected.dtype.kind == "f" else np.zeros(expected.shape, bool)
    rest = actual[~finite], expected[~finite]
    if not np.array_equal(*rest, equal_nan=expected.dtype.kind == "f"):
        raise _differs(f"{what} has other values")
    if not finite.any():
        return 0.0
    wanted = expected[finite].astype(np.float64)
    scale = max(np.abs(wanted).max(), np.finfo(expected.dtype).tiny)
    difference = float(np.abs(actual[finite] - wanted).max() / scale)
    if not difference <= _TOLERANCES[expected.itemsize]:
        raise _differs(f"{what} is off by {difference:.2g} of its largest value")
    return difference

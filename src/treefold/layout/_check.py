"""Compares a rewritten model with its original in ONNX Runtime, around each change.

The rewritten model is fed the random numbers that the original drew. Nodes that cannot run are cut
out of both: what they read is compared, and what they write is fed like an input.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TypeProto, helper

from treefold._errors import UserError, summary
from treefold.layout import _feeds, _protos
from treefold.layout._inputs import Arrays
from treefold.layout._model import Damaged, Model
from treefold.layout._session import Failure, Place, Session, Values, places
from treefold.layout._shapes import Shapes

# Of a tensor's largest magnitude. Sums may run in another order, so the last bits may differ.
_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-9}  # by the bytes of a float
_DRAWS = ("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform")


class CannotCheck(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"the result cannot be checked, because {cause}. --no-check skips the check"
        )
        self.cause = cause


class Differs(UserError):
    def __init__(self, how: str) -> None:
        super().__init__(f"the rewritten model failed its check, so nothing was written: {how}")
        self.how = how


class Drifts(Differs):
    """Only in values, as it may if the model amplifies a difference in rounding."""

    def __init__(self, how: str, origin: int) -> None:
        super().__init__(how)
        self.origin = origin  # the node of the original at which it shows


class _Unequal(Exception):
    """Says how a tensor differs."""


@dataclass(frozen=True)
class Probe:
    """An inner tensor to compare."""

    name: str
    data_type: int
    what: str  # for a message
    origin: int  # the node of the original that writes it
    subgraph: str = ""  # the one that it is led out of


@dataclass(frozen=True)
class Check:
    runs: int = 0
    tensors: int = 0
    largest_difference: float = 0.0  # relative to the largest magnitude in its tensor
    skipped_nodes: int = 0
    unseen_subgraphs: int = 0  # that were rewritten


class Reference:
    """The original's values, of the outputs and of the `probes`."""

    def __init__(
        self, model: Model, shapes: Shapes, probes: Sequence[Probe], inputs: Sequence[Arrays]
    ) -> None:
        self._model, self._shapes, self._inputs = model, shapes, inputs
        self._probes = probes
        self._watched: dict[Place, str] = {probe.name: probe.name for probe in probes}
        self._trials: list[tuple[Values, Values]] = []
        nodes = model.proto.graph.node
        self._random = {k for k, node in enumerate(nodes) if _draws(node)}
        unknown = {k for k, node in enumerate(nodes) if _is_unknown(model.proto, node)}
        try:
            self._record(set())
        except CannotCheck:
            if not unknown:
                raise
            self._record(unknown)

    def compare(self, model: Model, origins: Sequence[int], exact: bool) -> Check:
        def fails(nodes: int) -> bool:
            try:
                self._compare(model, origins[:nodes], exact)
            except Failure:
                return True
            return False

        try:
            return self._compare(model, origins, exact)
        except Failure as error:
            # An earlier difference may be the cause, as when it changes a length. Then this raises.
            bisect.bisect_left(range(len(origins)), True, key=fails)
            raise Differs(f"it does not run: {error}") from error

    def _compare(self, model: Model, origins: Sequence[int], exact: bool) -> Check:
        fed = dict(self._fed)
        for place, value in self._trials[0][0].items():
            if not isinstance(place, str) and place not in fed:
                data_type = helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype)
                fed[place] = helper.make_tensor_type_proto(data_type, None)
        subgraphs: dict[Place, str] = {p.name: p.subgraph for p in self._probes if p.subgraph}
        largest, compared = 0.0, set()
        session = Session(model, self._watched, self._cut | self._random, fed, origins)
        for feeds, expected in self._trials:
            actual = session.run(feeds)
            for place, (what, origin) in self._in_order().items():
                if place in expected and place in actual:
                    try:
                        largest = max(largest, _difference(actual[place], expected[place], exact))
                    except _Unequal as error:
                        how = f"the first tensor that differs is {what}, and it {error}"
                        raise Drifts(how, origin) from None
                    if place not in subgraphs or expected[place].size:
                        compared.add(place)
        unseen = set(subgraphs.values()) - {subgraphs.get(place) for place in compared}
        return Check(len(self._trials), len(compared), largest, len(self._cut), len(unseen))

    def _in_order(self) -> dict[Place, tuple[str, int]]:
        """What a message calls each tensor, and the node at which it is compared."""
        graph, probes = self._model.proto.graph, defaultdict(list)
        for probe in self._probes:
            probes[probe.origin].append(probe)
        found: dict[Place, tuple[str, int]] = {}
        for origin, node in enumerate(graph.node):
            which = f"which {_protos.describe(node)}"
            if origin in self._cut or origin in self._random:
                for place, name in places("reads", origin, node).items():
                    found.setdefault(place, (f"'{name}', {which} reads", origin))
            for probe in probes[origin]:
                found.setdefault(probe.name, (probe.what, origin))
            for name in node.output:
                found.setdefault(name, (f"'{name}', {which} writes", origin))
        for value in graph.output:
            found.setdefault(value.name, (f"the output '{value.name}'", len(graph.node) - 1))
        return found

    def _record(self, cut: set[int]) -> None:
        self._cut = set(cut)
        self._fed: dict[Place, TypeProto] = {}
        watched, drawn = dict(self._watched), dict[Place, str]()
        lost: set[str] = set()  # of unknown shape, so that they cannot be fed
        for origin, node in enumerate(self._model.proto.graph.node):
            if origin in cut or (lost and lost.intersection(_protos.reads(node))):
                self._cut.add(origin)
                for place, name in places("writes", origin, node).items():
                    if name in self._shapes.shapes:
                        drawn[place], self._fed[place] = name, self._shapes.types[name]
                    else:
                        lost.add(name)
            elif origin in self._random:
                watched |= places("reads", origin, node) | places("writes", origin, node)
        try:
            session = Session(self._model, watched, self._cut, self._fed)
        except Failure as error:
            raise CannotCheck(f"ONNX Runtime cannot load the original: {error}") from error
        if self._inputs:
            self._run_given(session, drawn)
        else:
            names = _protos.input_names(self._model.proto.graph)
            self._run_random(session, {name: name for name in names} | drawn)
        for feeds, values in self._trials:
            feeds |= {p: v for p, v in values.items() if isinstance(p, tuple) and p[0] == "writes"}

    def _run_given(self, session: Session, drawn: dict[Place, str]) -> None:
        trials = []
        for arrays in self._inputs:
            feeds: Values = dict[Place, Any](arrays.items())
            sizes = _feeds.sizes_in(self._shapes, {name: x.shape for name, x in arrays.items()})
            try:
                for place, name in drawn.items():
                    feeds[place] = _feeds.draw(self._shapes, name, sizes, _feeds.SPREADS[0])
                trials.append((feeds, session.run(feeds)))
            except (Failure, _feeds.CannotDraw) as error:
                raise CannotCheck(f"the original does not run on your inputs: {error}") from error
        self._trials = trials

    def _run_random(self, session: Session, names: dict[Place, str]) -> None:
        failure = "the inputs would be too large"
        outputs = {value.name for value in self._model.proto.graph.output}
        for sizes in _feeds.sizes_to_try(self._shapes, list(names.values())):
            trial = None
            for spread in _feeds.SPREADS:
                try:
                    feeds = {
                        p: _feeds.draw(self._shapes, n, sizes, spread, negated=bool(self._trials))
                        for p, n in names.items()
                    }
                    trial = feeds, session.run(feeds)
                except (Failure, _feeds.CannotDraw) as error:
                    failure = str(error)
                    continue
                if all(_is_finite(v) for p, v in trial[1].items() if p in outputs):
                    break
            self._trials += [trial] if trial else []
            if len(self._trials) == 2:
                break
        if not self._trials:
            raise CannotCheck(
                f"the original does not run on random inputs, and --inputs gave none: {failure}"
            )


def refuse_damage(model: Model, shapes: Shapes) -> None:
    """ONNX's inference is stricter than runtimes are, so ONNX Runtime has the last word."""
    if not shapes.doubts:
        return
    try:
        Session(model, {})
    except Failure as error:
        for index, doubt in shapes.doubts.items():
            node = model.proto.graph.node[index]
            if node.op_type in str(error):
                raise Damaged(f"{_protos.describe(node)} is not valid: {doubt}") from error


def keep_valid(original: ModelProto, rewritten: ModelProto) -> None:
    """Where ONNX infers a wrong size, a right one in a new Reshape may contradict it."""

    def objection(model: ModelProto) -> str:
        try:
            onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        except onnx.shape_inference.InferenceError as error:
            return summary(error)
        return ""

    if (found := objection(rewritten)) and not objection(original):
        raise Differs(f"ONNX's checker would refuse it, so --keep the nodes near this: {found}")


def is_blind_to(model: ModelProto, node: NodeProto) -> bool:
    """Whether the node may be cut out, so that a change inside it would go unchecked."""
    return _draws(node) or _is_unknown(model, node)


def _nested(node: NodeProto) -> list[NodeProto]:
    return [node, *(inner for g in _protos.subgraphs(node) for inner in _protos.all_nodes(g))]


def _draws(node: NodeProto) -> bool:
    return any(
        inner.op_type.startswith(_DRAWS) or (inner.op_type == "Dropout" and len(inner.input) > 2)
        for inner in _nested(node)
    )


def _is_unknown(model: ModelProto, node: NodeProto) -> bool:
    functions = {(function.domain, function.name) for function in model.functions}
    opsets = _protos.opsets(model)
    return any(
        (inner.domain, inner.op_type) not in functions and not _protos.schema(inner, opsets)
        for inner in _nested(node)
    )


def _is_finite(value: Any) -> bool:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return not is_float or bool(np.isfinite(value).all())


def _difference(actual: Any, expected: Any, exact: bool) -> float:
    """Raises unless the two agree."""
    if isinstance(expected, dict):
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list) and len(actual) == len(expected):
        pairs = zip(actual, expected, strict=True)
        return max((_difference(a, b, exact) for a, b in pairs), default=0.0)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise _Unequal(f"has the shape {actual.shape} instead of {expected.shape}")
    if np.array_equal(actual, expected):
        return 0.0
    finite = np.isfinite(expected) if expected.dtype.kind == "f" else np.zeros(expected.shape, bool)
    rest = actual[~finite], expected[~finite]
    if not np.array_equal(*rest, equal_nan=expected.dtype.kind == "f"):
        raise _Unequal("has other values")
    if not finite.any():
        return 0.0
    wanted = expected[finite].astype(np.float64)
    scale = max(np.abs(wanted).max(), np.finfo(expected.dtype).tiny)
    difference = float(np.abs(actual[finite] - wanted).max() / scale)
    if not difference <= (0 if exact else _TOLERANCES[expected.itemsize]):
        raise _Unequal(f"is off by {difference:.2g} of its largest value")
    return difference

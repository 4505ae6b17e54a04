"""The values of the symbols at which bytes are counted. The result is right for all others."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto

from treefold.layout import _control, _feeds, _interface, _protos, _sizes
from treefold.layout._inputs import Arrays
from treefold.layout._model import Model
from treefold.layout._session import Failure, Place, Session
from treefold.layout._shapes import Shapes


@dataclass(frozen=True)
class Typical:
    """Of one graph or subgraph."""

    values: list[int]  # of its symbols, in order
    unknown: int  # how many of these, with its subgraphs', are 1 for want of knowing better
    repeats: int  # how often it runs, each time that its node does
    inner: dict[int, list["Typical"]]


def declared_sizes(graph: GraphProto, sizes: _interface.Sizes) -> dict[str, list[int | None]]:
    """The inputs' shapes as `sizes` would fix them."""
    fed = set(_protos.input_names(graph))
    inputs = GraphProto(input=[value for value in graph.input if value.name in fed])
    _interface.fix_sizes(inputs, sizes)
    return {
        value.name: [max(dim.dim_value, 0) or None for dim in value.type.tensor_type.shape.dim]
        for value in inputs.input
    }


def input_shapes(
    shapes: Shapes,
    declared: Mapping[str, Sequence[int | None]],
    channels_last: Collection[str],
    example: Arrays,
) -> dict[str, list[int]]:
    """Of the inputs with symbols: as declared, or else as in the example, or else the least."""
    found = {}
    for name, given in declared.items():
        sizes = shapes.shapes.get(name, [])
        if all(isinstance(size, int) for size in sizes):
            continue
        chosen = [given[0], *given[2:], given[1]] if name in channels_last else given
        others = example[name].shape if example else [_sizes.parts(size)[0] for size in sizes]
        found[name] = [size or other for size, other in zip(chosen, others, strict=True)]
    return found


def find(model: Model, shapes: Shapes, inputs: dict[str, list[int]], example: Arrays) -> Typical:
    """Infers the sizes again from those of the inputs. An example shows the others."""
    given = {name: (shapes.types[name], sizes) for name, sizes in inputs.items()}
    fixed = Shapes(model, given=given) if given else shapes
    measured: dict[str, int] = {}
    if example and all(list(example[name].shape) == sizes for name, sizes in inputs.items()):
        measured = _measure(model, shapes, _feeds.sizes_in(shapes, fixed.shapes), example)
    return _of_scope(shapes, fixed, measured, 1)


def _measure(model: Model, shapes: Shapes, known: Collection[str], run: Arrays) -> dict[str, int]:
    homes: dict[str, str] = {}
    for name, sizes in shapes.shapes.items():
        for symbol in (s for size in sizes for s in _sizes.parts(size)[1] if s not in known):
            homes.setdefault(symbol, name)
    if homes:
        with contextlib.suppress(Failure):  # then the report says that these sizes are unknown
            watched: dict[Place, str] = {name: name for name in homes.values()}
            values = Session(model, watched).run(run)
            return _feeds.sizes_in(shapes, {n: np.shape(values[n]) for n in homes.values()})
    return {}


def _of_scope(shapes: Shapes, fixed: Shapes, outer: dict[str, int], repeats: int) -> Typical:
    claimed = {symbol: size for symbol, size in shapes.claimed.items() if isinstance(size, int)}
    known = claimed | outer | _feeds.sizes_in(shapes, fixed.shapes)
    shared = {symbol: size for symbol, size in known.items() if symbol in shapes.symbols}
    inner = {
        index: [
            _of_scope(scope, twin, shared, _control.repeats(shapes.graph.node[index], fixed))
            for scope, twin in zip(scopes, fixed.inner[index] or scopes, strict=True)
        ]
        for index, scopes in shapes.inner.items()
        if scopes
    }
    unknown = (
        len(shapes.symbols) - len(shared) + sum(t.unknown for ts in inner.values() for t in ts)
    )
    return Typical([known.get(symbol, 1) for symbol in shapes.symbols], unknown, repeats, inner)

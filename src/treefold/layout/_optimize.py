"""From a file to a checked file that moves fewer bytes."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path

import onnx

from treefold import _layout
from treefold._errors import UserError
from treefold.layout import _interface, _report, _save
from treefold.layout._check import CannotCheck, Check, Reference, refuse_damage
from treefold.layout._graph import ABSENT, to_graph
from treefold.layout._model import Model, load
from treefold.layout._rebuild import Rebuilder, declare_fixed_outputs
from treefold.layout._report import Report
from treefold.layout._shapes import Shapes

Doing = Callable[[str], AbstractContextManager[None]]

_OLDEST_OPSET = 7


def optimize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    shapes: _interface.Sizes | None = None,
    max_rank: int | None = None,
    channels_last: Collection[str] = (),
    avoid: Collection[str] = (),
    check: bool = True,
) -> Report:
    """Writes to `output` an equivalent of the ONNX file `model` whose copies move fewer bytes.

    Args:
        output: None only reports.
        shapes: Fixes symbolic sizes: `{"batch": 1}`, or an input's shape, `{"x": (1, 3, 8, 8)}`.
        max_rank: No tensor may have more axes.
        channels_last: The inputs and outputs whose axis 1 moves to the end; "all" of rank 4.
        avoid: Operators never to add, and to replace where there is another way.
        check: Whether to compare the two models in ONNX Runtime before writing.

    Raises:
        LayoutError: Then nothing was written.
    """
    return run(
        Path(model),
        None if output is None else Path(output),
        sizes=shapes or {},
        channels_last=_names(channels_last),
        options=rewrite_options(max_rank, _names(avoid)),
        check=check,
    )


def rewrite_options(max_rank: int | None, avoid: Collection[str]) -> _layout.RewriteOptions:
    options = _layout.RewriteOptions()
    if max_rank is not None:
        if max_rank < 1:
            raise UserError(f"the highest rank must be at least 1, not {max_rank}")
        options.max_rank = min(max_rank, options.max_rank)
    known = {schema.name.lower(): schema.name for schema in onnx.defs.get_all_schemas()}
    for name in avoid:
        if name.lower() not in known:
            raise UserError(f"cannot avoid '{name}': ONNX has no such operator")
    options.avoid = {known[name.lower()] for name in avoid}
    if "Reshape" in options.avoid:
        raise UserError("cannot avoid Reshape: it copies nothing, and most rewrites need it")
    return options


def run(
    source: Path,
    output: Path | None,
    *,
    sizes: _interface.Sizes,
    channels_last: Collection[str],
    options: _layout.RewriteOptions,
    check: bool,
    doing: Doing = lambda _: contextlib.nullcontext(),
) -> Report:
    with doing("Reading"):
        model = load(source)
        if output:
            _save.check_destination(output, source, model)
        _interface.fix_sizes(model.proto.graph, sizes)
        _interface.put_channels_last(model.proto.graph, channels_last)
        shapes = Shapes(model)
        refuse_damage(model, shapes)
        if sizes:
            declare_fixed_outputs(model.proto, shapes)
        graph = to_graph(model, shapes)
    with doing("Rewriting"):
        try:
            before = _report.totals(graph, len(model.proto.graph.node))
            result = _layout.rewrite(graph, options)
        except OverflowError as error:
            raise UserError("the model's sizes are too large to count in 64 bits") from error
        _check_ranks(result.graph, options.max_rank)

    notes = _notes(result.graph)
    reference = None
    if check:
        with doing("Running the original"):
            reference = _reference(model, shapes, _is_changed(graph, result), notes)
    with doing("Checking and writing"):
        has_external_weights = bool(model.files())
        rebuilder = Rebuilder(model.proto, shapes, result.graph)
        rebuilder.run()
        with _save.saving(model, output, has_external_weights) as saved:
            found = reference.compare(saved, rebuilder.origins) if reference else Check(0, 0.0, 0)
    if found.skipped_nodes:
        notes.append(
            f"The check left out {found.skipped_nodes} nodes that ONNX Runtime cannot run, or that "
            "draw random numbers, and compared what they read."
        )
    nodes = model.proto.graph.node
    return Report(
        before,
        _report.totals(result.graph, len(nodes)),
        _report.largest_copies(result, rebuilder.node_names),
        dict(Counter(node.op_type for node in nodes if node.op_type in options.avoid)),
        result.proofs,
        found.runs,
        found.largest_difference,
        notes,
    )


def _names(given: Collection[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _is_changed(graph: _layout.Graph, result: _layout.Rewritten) -> bool:
    origins = [[node.origin for node in each.nodes] for each in (graph, result.graph)]
    return result.proofs > 0 or origins[0] != origins[1]


def _reference(model: Model, shapes: Shapes, needed: bool, notes: list[str]) -> Reference | None:
    try:
        return Reference(model, shapes)
    except CannotCheck as error:
        if needed:
            raise
        notes.append(f"Nothing was rewritten, and nothing checked: {error.cause}.")
        return None


def _check_ranks(graph: _layout.Graph, max_rank: int) -> None:
    tensors = graph.tensors
    places = [("an input", graph.inputs), ("an output", graph.outputs)]
    for node in graph.nodes:
        places.append((f"{node.op} '{node.name}'", node.inputs + node.outputs))
    for place, indices in places:
        for tensor in (tensors[index] for index in indices if index != ABSENT):
            if (rank := len(tensor.shape or [])) > max_rank:
                raise UserError(
                    f"cannot bring the rank down to {max_rank}: {place} needs "
                    f"'{tensor.name}', of rank {rank}"
                )


def _notes(graph: _layout.Graph) -> list[str]:
    notes = []
    if 0 < graph.opset < _OLDEST_OPSET:
        notes.append(
            f"Opset {graph.opset} is too old to rewrite; convert to {_OLDEST_OPSET} or later."
        )
    tensors = graph.tensors
    written = (tensors[index] for node in graph.nodes for index in node.outputs if index != ABSENT)
    if unknown := sum(tensor.shape is None for tensor in written):
        notes.append(
            f"Tensors of unknown rank, which are neither counted nor rewritten: {unknown}."
        )
    return notes

"""From a file to a checked file that moves fewer bytes."""

from __future__ import annotations

import contextlib
import copy
import os
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import onnx

from treefold import _layout
from treefold._errors import UserError
from treefold.layout import (
    _check,
    _inputs,
    _interface,
    _keep,
    _probes,
    _protos,
    _report,
    _save,
    _shapes,
    _typical,
)
from treefold.layout._check import CannotCheck, Check, Reference
from treefold.layout._graph import ABSENT
from treefold.layout._model import Model, load
from treefold.layout._rebuild import declare_fixed_outputs
from treefold.layout._report import Report
from treefold.layout._scopes import Rewriter, Scope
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
    inputs: _inputs.Runs = (),
    exact: bool = False,
    keep: Collection[str] = (),
    typical: _interface.Sizes | None = None,
) -> Report:
    """Writes to `output` an equivalent of the ONNX file `model` whose copies move fewer bytes.

    Args:
        output: None only reports.
        shapes: Fixes symbolic sizes: `{"batch": 1}`, or an input's shape, `{"x": (1, 3, 8, 8)}`.
        max_rank: No tensor may have more axes.
        channels_last: The inputs and outputs whose axis 1 moves to the end; "all" of rank 4.
        avoid: Operators never to add, and to replace where there is another way.
        check: Whether to compare the two models in ONNX Runtime before writing.
        inputs: What to compare them on, in place of random numbers: arrays by the names of the
            inputs, or an .npz file of such; or a list of these.
        exact: Makes only the rewrites that keep every bit of the outputs.
        keep: Nodes to leave alone, by their names or their outputs'. `*` stands for any text.
        typical: The sizes at which the report counts and speed is weighed, written as `shapes` is.
            They stay symbolic.

    Raises:
        LayoutError: Then nothing was written.
    """
    return run(
        Path(model),
        None if output is None else Path(output),
        sizes=shapes or {},
        channels_last=_names(channels_last),
        options=rewrite_options(max_rank, _names(avoid), exact),
        check=check,
        inputs=inputs,
        keep=_names(keep),
        typical=typical,
    )


def rewrite_options(
    max_rank: int | None, avoid: Collection[str], exact: bool = False
) -> _layout.RewriteOptions:
    options = _layout.RewriteOptions()
    options.exact = exact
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
    inputs: _inputs.Runs = (),
    keep: Collection[str] = (),
    typical: _interface.Sizes | None = None,
    doing: Doing = lambda _: contextlib.nullcontext(),
) -> Report:
    with doing("Reading"):
        original = load(source)
        graph = original.proto.graph
        if output:
            _save.check_destination(output, source, original)
        _keep.check_patterns(graph, keep)
        _interface.fix_sizes(graph, sizes)
        declared = _typical.declared_sizes(graph, typical or {})
        moved = _interface.put_channels_last(graph, channels_last)
        runs = _inputs.read(inputs, graph, moved)
        shapes = _shapes.infer(original)
        _check.refuse_damage(original, shapes)
        if sizes:
            declare_fixed_outputs(original.proto, shapes)
        example = runs[0] if runs else {}
        counted = _typical.input_shapes(shapes, declared, moved, example)
        values = _typical.find(original, shapes, counted, example)
    job = _Job(
        original, shapes, counted, values, output, options, keep, runs if check else None, doing
    )
    try:
        return job.attempt([])
    except _check.Drifts as error:
        if options.exact:
            raise
        # If these fail too, the first difference is the more telling.
        if sums := _keep.sums_before(shapes, error.origin):
            with contextlib.suppress(UserError):
                note = f"Sums left alone to keep their rounding: {len(sums)}. Without that, "
                return job.attempt([f"{note}{error.how}."], sums)
        options.exact = True
        with contextlib.suppress(UserError):
            return job.attempt(
                [f"Only rewrites that keep every bit were made. With the others, {error.how}."]
            )
        raise


@dataclass(frozen=True)
class _Job:
    original: Model
    shapes: Shapes
    sizes: dict[str, list[int]]
    typical: _typical.Typical
    output: Path | None
    options: _layout.RewriteOptions
    keep: Collection[str]
    runs: list[_inputs.Arrays] | None  # None: no check. Empty: on random inputs.
    doing: Doing

    def attempt(self, notes: list[str], sums: Collection[int] = ()) -> Report:
        original, options = self.original, self.options
        with self.doing("Rewriting"):
            model = Model(copy.deepcopy(original.proto), original.folder)
            graph = model.proto.graph
            try:
                scope = Rewriter(model, options, self.keep).rewrite(
                    graph, self.shapes, self.typical, sums=sums
                )
                before, after = (
                    _report.totals(scope, self.typical, len(_protos.all_nodes(each)), each is graph)
                    for each in (original.proto.graph, graph)
                )
            except OverflowError as error:
                raise UserError("the model's sizes are too large to count in 64 bits") from error
            for each in scope.all():
                _check_ranks(each.after, options.max_rank)
            if self.shapes.is_disputed:
                _check.keep_valid(original.proto, model.proto)
        notes += _notes(scope, self.typical)
        with (
            self.doing("Checking and writing"),
            _save.saving(model, self.output, bool(original.files())) as saved,
        ):
            found = self._compare(saved, scope, notes)
        nodes = _protos.all_nodes(graph)
        return Report(
            before,
            after,
            _report.largest_copies(scope, self.typical),
            dict(Counter(node.op_type for node in nodes if node.op_type in options.avoid)),
            sum(each.proofs for each in scope.all()),
            found.runs,
            found.largest_difference,
            notes,
            found.tensors,
            options.exact,
            self.sizes,
        )

    def _compare(self, saved: Model, scope: Scope, notes: list[str]) -> Check:
        if self.runs is None:
            return Check()
        original, rewritten, probes = _probes.add(self.original, saved, scope, self.shapes)
        try:
            reference = Reference(original, self.shapes, probes, self.runs)
        except CannotCheck as error:
            if self.runs or any(each.is_changed() for each in scope.all()):
                raise
            notes.append(f"Nothing was rewritten, and nothing checked: {error.cause}.")
            return Check()
        found = reference.compare(rewritten, scope.origins, self.options.exact)
        if found.skipped_nodes:
            notes.append(
                f"The check left out {found.skipped_nodes} nodes that ONNX Runtime cannot run, "
                "and compared what they read."
            )
        if found.unseen_subgraphs:
            notes.append(
                f"Rewritten subgraphs that the check did not see run: {found.unseen_subgraphs}. "
                "Give --inputs for each branch that matters."
            )
        return found


def _names(given: Collection[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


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


def _notes(scope: Scope, typical: _typical.Typical) -> list[str]:
    notes, unknown = [], 0
    if 0 < (opset := scope.after.opset) < _OLDEST_OPSET:
        notes.append(f"Opset {opset} is too old to rewrite; convert to {_OLDEST_OPSET} or later.")
    for each in scope.all():
        tensors, nodes = each.after.tensors, each.after.nodes
        unknown += sum(tensors[t].shape is None for n in nodes for t in n.outputs if t != ABSENT)
    if unknown:
        notes.append(
            f"Tensors of unknown rank, which are neither counted nor rewritten: {unknown}."
        )
    if typical.unknown:
        notes.append(
            f"Sizes that do not follow from the inputs' shapes, and count as 1: {typical.unknown}. "
            "With --inputs, those outside subgraphs are measured."
        )
    return notes

"""One call of a folded backbone: checks it, and runs it folded or as before."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame

from treefold.head._chunk import upload
from treefold.models import checks
from treefold.models._job import Job, find_verdict, try_folding, warn_once
from treefold.models._model import pausing
from treefold.models._obstacle import MACHINE_FAULTS, CannotFold, Obstacle
from treefold.models._undo import restoring
from treefold.models.calls._arguments import check_what_the_head_reads, read_arguments
from treefold.models.calls._backbone import Backbone
from treefold.models.calls._batch import Batch, Layout, read_batch
from treefold.models.calls._caches import CACHES
from treefold.models.calls._folding import Folding
from treefold.models.calls._later import for_later
from treefold.models.calls._layouts import Finding, probe_layout
from treefold.models.calls._prefill import Prefill, count_images, read_prefill
from treefold.models.calls._spread import Spread
from treefold.models.parallel import Ranks
from treefold.models.plan import read_rows
from treefold.models.readouts import Reading

_Forward = Callable[..., Any]


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def serve(folding: Folding, backbone: nn.Module, forward: _Forward, given: dict[str, Any]) -> Any:
    """`forward` is the backbone's own. If torch.compile is at work, it sees that and no more."""
    return _serve(folding, backbone, forward, given, eval_frame.get_eval_frame_callback())


@torch.compiler.disable  # type: ignore[untyped-decorator]
@restoring
def _serve(
    folding: Folding, backbone: nn.Module, forward: _Forward, given: dict[str, Any], compiler: Any
) -> Any:
    def compiled(**keywords: Any) -> Any:
        before = eval_frame.set_eval_frame(compiler)
        try:
            return forward(**keywords)
        finally:
            eval_frame.set_eval_frame(before)

    with pausing([folding]):
        return _Call(folding, Backbone(folding.head, backbone, forward), given, compiled).run()


class _Call:
    def __init__(
        self, folding: Folding, model: Backbone, given: dict[str, Any], forward: _Forward
    ) -> None:
        self._folding, self._model, self._given, self._forward = folding, model, given, forward
        self._ranks = Ranks(model)

    def run(self) -> Any:
        model, folding, given = self._model, self._folding, self._given
        with self._ranks.failing_together():
            work = self._read()
            outcome = self._check(work if isinstance(work, Batch | Prefill) else None)
            obstacle = next((x for x in (work, outcome) if isinstance(x, Obstacle)), None)
            if obstacle is not None and folding.strict:
                raise ValueError(f"model: {model.name} cannot be folded: {obstacle}")
        if obstacle is not None:
            verb = "runs" if folding.is_asked_for else "leaves"
            warn_once(model, obstacle, f"treefold {verb} {model.name} unfolded: {obstacle}")
        if outcome is None or isinstance(outcome, Obstacle):
            tokens = self._count_tokens()
            self._count(tokens, tokens)
            return self._forward(**given)

        outputs = outcome()
        as_dict = given.get("return_dict")
        as_dict = model.causal_lm.config.return_dict if as_dict is None else as_dict
        return outputs if as_dict else outputs.to_tuple()

    def _read(self) -> Batch | Prefill | Obstacle | None:
        """None if there is nothing to save."""
        model = self._model
        work: Batch | Prefill | None = None
        cache = next((x for x in map(self._given.get, CACHES) if x is not None), None)
        try:
            arguments = read_arguments(model, self._given)
            if cache is None:
                work = read_batch(model, arguments)
            elif arguments.caches and not any(checks.find_noise(model)):  # or a seed would differ
                work = read_prefill(model, arguments, cache)
            if work is None or not work.is_worth_folding:
                return None
            if cache is None:
                check_what_the_head_reads(model, arguments, self._folding.for_the_head)
        except CannotFold as error:
            obstacle: Obstacle = error.args[0]
            return obstacle
        return work

    def _check(self, work: Batch | Prefill | None) -> Callable[[], Any] | Obstacle | None:
        """What runs the work. Checks call the model, so ranks with shards all take part in each."""
        model, ranks = self._model, self._ranks
        batch = work if isinstance(work, Batch) else None
        everyone = ranks.gather((work is not None, None if batch is None else batch.layout))
        if not any(has_work for has_work, _ in everyone):
            return None
        verdict = self._verdict()
        if verdict.obstacle is not None:
            return None if work is None else verdict.obstacle

        layouts = sorted({layout for _, layout in everyone if layout is not None})
        findings = {layout: self._find(verdict, layout) for layout in layouts}
        obstacle = findings[batch.layout].obstacle if batch else None
        if layouts:
            rows = batch.rows if batch and not obstacle else read_rows(model, [], None, None, 1.0)
            job = try_folding(model, ranks, rows, None, self._folding.share_dropout, verdict)
        if batch is None:
            return functools.partial(self._prefill, work) if isinstance(work, Prefill) else None
        if obstacle is not None:
            return obstacle
        if isinstance(job, Obstacle):
            return job
        return functools.partial(self._fold, batch, job, findings[batch.layout])

    def _verdict(self) -> checks.Verdict:
        try:
            return find_verdict(self._model, self._ranks)
        except MACHINE_FAULTS:
            raise
        except Exception as error:  # as it may, if hooks hold something for each row of this call
            cause = f"it fails on a probe ({type(error).__name__}: {error})"
            return checks.Verdict(Obstacle(cause))

    def _find(self, verdict: checks.Verdict, layout: Layout) -> Finding:
        if layout not in verdict.layouts:
            verdict.layouts[layout] = probe_layout(self._model, layout)
        finding: Finding = verdict.layouts[layout]
        return finding

    def _prefill(self, prefill: Prefill) -> Any:
        self._count(len(prefill.rows.ids), prefill.computed_tokens)
        return prefill.run(self._model, self._forward, self._given)

    def _fold(self, batch: Batch, job: Job, finding: Finding) -> Any:
        from treefold.models.calls._returned import DeferredCache, SpreadingCache

        model, (piece,) = self._model, job.plan.pieces
        index = torch.full(batch.arguments.ids.shape, -1)
        index.view(-1)[batch.slots] = job.plan.states
        spread = Spread(model, piece.packed.input_ids[None], index)
        if self._folding.for_the_head:
            self._folding.spread = spread
        keywords = batch.arguments.outputs | {
            "position_ids": upload(batch.positions[..., piece.sources], model.device)
        }
        name, cache = finding.cache_name, None
        if name and finding.caches_only_attention and not batch.layout.is_shifted:
            spreading = SpreadingCache(model.causal_lm.config, spread.heads)
            keywords |= {name: spreading, "use_cache": True}
            cache = spreading.filled
        elif name:
            cache = DeferredCache(model.causal_lm.config, for_later(model, self._given, name))

        with replace(job, model=model.calling(self._forward, keywords)).walk(False) as walk:
            result = walk.forward(piece, lambda call, *_: Reading(call(), {})).outputs
        self._count(len(batch.slots), piece.size)
        outputs = spread.outputs(result.outputs, count_images(batch.rows))
        # Made anew, since the order of its fields is that of the tuple.
        return type(outputs)(**{**outputs, name: cache}) if name else outputs

    def _count_tokens(self) -> int:
        ids, mask = self._given.get("input_ids"), self._given.get("attention_mask")
        if not isinstance(ids, Tensor):
            return 0
        has_mask = isinstance(mask, Tensor) and mask.shape == ids.shape and not mask.is_meta
        return int(mask.count_nonzero()) if has_mask else ids.numel()  # type: ignore[union-attr]

    def _count(self, tokens: int, computed: int) -> None:
        self._folding.tokens += tokens
        self._folding.computed += computed

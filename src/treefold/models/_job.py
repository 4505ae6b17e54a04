"""Decides how a model runs a batch: folded or not, and in which pieces."""

import itertools
import warnings
from dataclasses import dataclass, replace

from torch.distributed import ProcessGroup

from treefold.models import checks
from treefold.models._model import Model
from treefold.models._obstacle import Obstacle
from treefold.models.parallel import Ranks, check_sequence_group
from treefold.models.plan import Plan, Rows, folded_plan, padded_plan
from treefold.models.readouts import LogProbs


@dataclass(frozen=True)
class Job:
    """A batch that is planned for a model. It can run many times while the model stays as it is."""

    model: Model
    verdict: checks.Verdict
    plan: Plan
    sequence_group: ProcessGroup | None = None

    def logprobs(self, entropy: bool) -> LogProbs:
        return LogProbs(self.model, self.verdict.transform, entropy)


def find_obstacle(model: Model) -> Obstacle | None:
    """Why `backward_job` folds no batch while the model is as it is now, if so."""
    ranks = Ranks(model)
    verdict = _verdict(model, ranks) if ranks.shards else checks.verdict(model)
    return verdict.balancing_obstacle(model) or _in_model(model, verdict)


def try_folding(model: Model, ranks: Ranks, rows: Rows, max_tokens: int | None) -> Job | Obstacle:
    """Like `prepare`, for a caller that has an unfolded way of its own."""
    verdict = _verdict(model, ranks)
    plan = verdict.balancing_obstacle(model) or _try_folded_plan(model, verdict, rows, max_tokens)
    job = plan if isinstance(plan, Obstacle) else Job(model, verdict, plan)
    return _spot_check(verdict, job, model, ranks) or job


def prepare(
    model: Model,
    ranks: Ranks,
    rows: Rows,
    max_tokens: int | None,
    *,
    strict: bool,
    sequence_group: ProcessGroup | None = None,
) -> Job:
    """What cannot be folded raises if `strict`, and otherwise runs unfolded after one warning.

    All `ranks`, which include those of `sequence_group`, call this inside `failing_together`.
    """
    if sequence_group is not None:
        ranks.check_in()
        rotary_kinds = len(set(checks.rotary_kinds(model, [1, *rows.lengths])))
        check_sequence_group(model, rows, sequence_group, rotary_varies=rotary_kinds > 1)
    verdict = _verdict(model, ranks)
    plan = _try_folded_plan(model, verdict, rows, max_tokens)
    job = plan if isinstance(plan, Obstacle) else Job(model, verdict, plan, sequence_group)
    mismatch = _spot_check(verdict, job, model, ranks)
    outcome = mismatch or job
    if isinstance(outcome, Job):
        return outcome

    _report(model, outcome, strict)
    kinds = checks.rotary_kinds(model, rows.lengths)
    if mismatch:  # the probe has missed something, so each row runs alone, to its own logits
        kinds, verdict = [(row,) for row in range(len(kinds))], replace(verdict, transform=None)
    elif not verdict.ignores_padding:
        kinds = [(length,) for length in rows.lengths]
    try:
        return Job(model, verdict, padded_plan(rows, kinds, max_tokens), sequence_group)
    except ValueError as error:
        raise ValueError(f"{error}: {outcome}") from None


def _verdict(model: Model, ranks: Ranks) -> checks.Verdict:
    """Ranks with shards probe together, even if the model has changed on only one."""
    again = any(ranks.gather(bool(ranks.shards) and checks.needs_probe(model)))
    return checks.verdict(model, again=again)


def _spot_check(
    verdict: checks.Verdict, job: Job | Obstacle, model: Model, ranks: Ranks
) -> Obstacle | None:
    if isinstance(job, Obstacle):
        return checks.spot_check(verdict, LogProbs(model, None, False), None, ranks)
    slices = 1 if job.sequence_group is None else job.sequence_group.size()
    return checks.spot_check(verdict, job.logprobs(entropy=False), job.plan, ranks, slices)


def _in_model(model: Model, verdict: checks.Verdict) -> Obstacle | None:
    return verdict.obstacle or checks.noise_obstacle(model, verdict.idle)


def _try_folded_plan(
    model: Model, verdict: checks.Verdict, rows: Rows, max_tokens: int | None
) -> Plan | Obstacle:
    if obstacle := _in_model(model, verdict):
        return obstacle
    varies = "its rotary scaling depends on a row's length"
    used = set(itertools.compress(checks.rotary_kinds(model, rows.lengths), rows.lengths))
    if len(used) > 1:
        return Obstacle(f"{varies}, and differs between these rows")
    plan = folded_plan(rows, max_tokens)
    reach = [piece.reach for piece in plan.pieces]
    if used and not used.issuperset(checks.rotary_kinds(model, reach)):
        return Obstacle(f"{varies}, and would differ for a prefix that max_tokens cuts off")
    return plan


def _report(model: Model, obstacle: Obstacle, strict: bool) -> None:
    if strict:
        raise ValueError(f"model: {model.name} cannot be folded: {obstacle}")
    warned = checks.history(model).warned
    if obstacle not in warned:
        warnings.warn(f"treefold runs {model.name} unfolded: {obstacle}", stacklevel=4)
        warned.add(obstacle)

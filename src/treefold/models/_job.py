"""Decides how a model runs a batch: folded or not, and in which pieces."""

import itertools
import warnings
from dataclasses import dataclass

from torch.distributed import ProcessGroup

from treefold.models import checks
from treefold.models._model import Model
from treefold.models._obstacle import Obstacle
from treefold.models.parallel import check_sequence_group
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
    verdict = checks.verdict(model)
    return verdict.balancing_obstacle(model) or _in_model(model, verdict)


def try_folding(model: Model, rows: Rows, max_tokens: int | None) -> Job | Obstacle:
    """For a caller that has an unfolded way of its own."""
    verdict = checks.verdict(model)
    plan = verdict.balancing_obstacle(model) or _try_folded_plan(model, verdict, rows, max_tokens)
    return plan if isinstance(plan, Obstacle) else Job(model, verdict, plan)


def prepare(
    model: Model,
    rows: Rows,
    max_tokens: int | None,
    *,
    strict: bool,
    sequence_group: ProcessGroup | None = None,
) -> Job:
    """What cannot be folded raises if `strict`, and otherwise runs unfolded after one warning."""
    if sequence_group is not None:
        rotary_kinds = len(set(checks.rotary_kinds(model, [1, *rows.lengths])))
        check_sequence_group(model, rows, sequence_group, rotary_varies=rotary_kinds > 1)
    verdict = checks.verdict(model)
    plan = _try_folded_plan(model, verdict, rows, max_tokens)
    if isinstance(plan, Obstacle):
        _report(model, plan, strict)
        kinds = checks.rotary_kinds(model, rows.lengths)
        if not verdict.ignores_padding:
            kinds = [(length,) for length in rows.lengths]
        plan = padded_plan(rows, kinds, max_tokens)
    return Job(model, verdict, plan, sequence_group)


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

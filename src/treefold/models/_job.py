"""Decides how a model runs a batch: folded or not, and in which pieces."""

import itertools
import math
import warnings
from dataclasses import dataclass, replace
from functools import cached_property

from torch.distributed import ProcessGroup

from treefold.forest._inputs import check_flags
from treefold.models import checks
from treefold.models._model import Model
from treefold.models._obstacle import Obstacle
from treefold.models.parallel import Ranks, check_sequence_group
from treefold.models.plan import Plan, Rows, family_of, folded_plan, no_images, padded_plan
from treefold.models.readouts import LogProbs
from treefold.models.run import Draws, Walk


@dataclass(frozen=True)
class Job:
    """A batch that is planned for a model. It can run many times while the model stays as it is.

    Each time it draws the same dropout masks.
    """

    model: Model
    verdict: checks.Verdict
    plan: Plan
    sequence_group: ProcessGroup | None = None

    def logprobs(self, entropy: bool) -> LogProbs:
        return LogProbs(self.model, self.verdict.transform, entropy)

    def walk(self, keep_attention: bool) -> Walk:
        return Walk(self.model, self.plan, keep_attention, self.sequence_group, self._draws)

    @cached_property
    def _draws(self) -> Draws:
        return Draws(self.model)


def find_obstacle(model: Model, share_dropout: bool) -> Obstacle | None:
    """Why `backward_job` folds no batch while the model is as it is now, if so."""
    ranks = Ranks(model)
    verdict = _verdict(model, ranks) if ranks.shards else checks.verdict(model)
    noise = list(checks.find_noise(model, verdict.idle))
    return (
        verdict.balancing_obstacle(model)
        or verdict.obstacle
        or checks.noise_obstacle(noise, share_dropout)
    )


def find_media_obstacle(model: Model, ranks: Ranks, rows: Rows) -> Obstacle | None:
    """Why some rank's images, video or audio do not fold, if so. All `ranks` call this together."""
    own = None if rows.opaque is None else rows.opaque.obstacle
    opaque = next(filter(None, ranks.gather(own)), None)
    images = None if opaque else _in_company(model, ranks, rows).images
    if images is None:
        return opaque
    return checks.image_obstacle(model, _verdict(model, ranks), images.family, ranks)


def try_folding(
    model: Model, ranks: Ranks, rows: Rows, max_tokens: int | None, share_dropout: bool
) -> Job | Obstacle:
    """Like `prepare`, for a caller that has an unfolded way of its own."""
    if model.is_multimodal and (obstacle := find_media_obstacle(model, ranks, rows)):
        return obstacle
    attempt = _Attempt(model, ranks, rows, share_dropout)
    job = attempt.fold(max_tokens, None, attempt.verdict.balancing_obstacle(model))
    attempt.give_notices(folded=isinstance(job, Job))
    return job


def prepare(
    model: Model,
    ranks: Ranks,
    rows: Rows,
    max_tokens: int | None,
    *,
    strict: bool,
    share_dropout: bool = True,
    sequence_group: ProcessGroup | None = None,
) -> Job:
    """What cannot be folded raises if `strict`, and otherwise runs unfolded after one warning.

    All `ranks`, which include those of `sequence_group`, call this inside `failing_together`.
    """
    check_flags(share_dropout=share_dropout)
    if sequence_group is not None:
        ranks.check_in()
        rotary_kinds = len(set(checks.rotary_kinds(model, [1, *rows.lengths])))
        check_sequence_group(model, rows, sequence_group, rotary_varies=rotary_kinds > 1)
    attempt = _Attempt(model, ranks, rows, share_dropout)
    outcome = attempt.fold(max_tokens, sequence_group)
    attempt.give_notices(folded=isinstance(outcome, Job))
    if isinstance(outcome, Job):
        return outcome

    if strict:
        raise ValueError(f"model: {model.name} cannot be folded: {outcome}")
    _warn_once(model, outcome, f"treefold runs {model.name} unfolded: {outcome}")
    rows, verdict = attempt.rows, attempt.verdict
    kinds = checks.rotary_kinds(model, rows.lengths)
    if attempt.mismatch:  # the probe has missed something, so each row runs to its own logits
        verdict = replace(verdict, transform=None)
    if attempt.mismatch or _rotary_depends_on_images(model, rows):
        kinds = [(row,) for row in range(len(kinds))]
    elif not verdict.ignores_padding:
        kinds = [(length,) for length in rows.lengths]
    try:
        return Job(model, verdict, padded_plan(rows, kinds, max_tokens), sequence_group)
    except ValueError as error:
        raise ValueError(f"{error}: {outcome}") from None


class _Attempt:
    """The checks of one batch. All `ranks` go through them together."""

    def __init__(self, model: Model, ranks: Ranks, rows: Rows, share_dropout: bool) -> None:
        self._model, self._ranks, self._share_dropout = model, ranks, share_dropout
        self.rows = _in_company(model, ranks, rows)
        self.verdict = _verdict(model, ranks)
        self.mismatch: Obstacle | None = None  # that the spot check has found
        is_text = self.rows.images is None
        self._noise = list(checks.find_noise(model, self.verdict.idle if is_text else ()))

    def fold(
        self, max_tokens: int | None, group: ProcessGroup | None, known: Obstacle | None = None
    ) -> Job | Obstacle:
        model, verdict, rows, ranks = self._model, self.verdict, self.rows, self._ranks
        in_images = rows.images and checks.image_obstacle(model, verdict, rows.images.family, ranks)
        plan = (
            known
            or (rows.opaque and rows.opaque.obstacle)
            or verdict.obstacle
            or in_images
            or checks.noise_obstacle(self._noise, self._share_dropout)
            or _try_folded_plan(model, rows, max_tokens)
        )
        folded = None if isinstance(plan, Obstacle) else plan
        logprobs = LogProbs(model, verdict.transform, False)
        slices = 1 if group is None else group.size()
        self.mismatch = checks.spot_check(verdict, logprobs, rows, folded, ranks, slices)
        if isinstance(plan, Obstacle):
            return self.mismatch or plan
        return self.mismatch or Job(model, verdict, plan, group)

    def give_notices(self, folded: bool) -> None:
        model, rows = self._model, self.rows
        if folded and self._noise:
            message = (
                f"treefold shares dropout masks ({self._noise[0].setting}): rows that share a "
                "token share its mask. A loss that adds over rows keeps its expected gradient. "
                "With share_dropout=False such a model runs unfolded"
            )
            _warn_once(model, "dropout", message, depth=1)
        is_text = rows.images is None and rows.opaque is None
        if is_text and model.placeholder is not None and (rows.ids == model.placeholder).any():
            message = (
                f"treefold found the image placeholder (id {model.placeholder}) in a batch without "
                "pixel_values, and scores it as an ordinary token"
            )
            _warn_once(model, "placeholder", message, depth=1)


def _in_company(model: Model, ranks: Ranks, rows: Rows) -> Rows:
    """If one rank has images, all run the tower: FSDP gathers its weights, and DDP awaits them."""
    if not model.is_multimodal:
        return rows
    opaque = rows.opaque and tuple(sorted(rows.opaque.inputs))
    all_opaque, have_images = zip(*ranks.gather((opaque, rows.images is not None)), strict=True)
    if ranks.shards and len(set(all_opaque)) > 1:
        names = ", ".join(next(filter(None, all_opaque)))
        raise ValueError(
            f"model: is sharded, and one rank's batch ({names}) runs unfolded in one call; every "
            "rank must then pass the same kinds of input"
        )
    family = family_of(model) if any(have_images) else None
    if family is None or rows.images is not None:
        return rows
    if rows.opaque is not None:  # such a rank still takes part in the checks
        return replace(rows, images=no_images(family, rows.ids[:0], []))
    return replace(rows, images=no_images(family, rows.ids, rows.lengths))


def _verdict(model: Model, ranks: Ranks) -> checks.Verdict:
    """Ranks with shards probe together, even if the model has changed on only one."""
    again = any(ranks.gather(bool(ranks.shards) and checks.needs_probe(model)))
    return checks.verdict(model, again=again)


def _try_folded_plan(model: Model, rows: Rows, max_tokens: int | None) -> Plan | Obstacle:
    varies = "its rotary scaling depends on a row's length"
    used = set(itertools.compress(checks.rotary_kinds(model, rows.lengths), rows.lengths))
    if len(used) > 1:
        return Obstacle(f"{varies}, and differs between these rows")
    if _rotary_depends_on_images(model, rows):
        return Obstacle(f"{varies}, and on the positions of its images")
    images = rows.images
    if images and images.two_way and images.spans.max() > (images.family.longest_span or math.inf):
        cause = "an image is longer than its window, and this Transformers lets it see past that"
        return Obstacle(cause, "upgrade Transformers")
    plan = folded_plan(rows, max_tokens)
    reach = [piece.reach for piece in plan.pieces if not piece.holds]
    if used and not used.issuperset(checks.rotary_kinds(model, reach)):
        return Obstacle(f"{varies}, and would differ for a prefix that max_tokens cuts off")
    return plan


def _rotary_depends_on_images(model: Model, rows: Rows) -> bool:
    if rows.images is None or rows.images.positions is None:
        return False
    return len(set(checks.rotary_kinds(model, [1, *rows.lengths]))) > 1


def _warn_once(model: Model, topic: object, message: str, depth: int = 0) -> None:
    """At the caller of `score` or `backward`. `depth` counts the frames below `prepare`."""
    warned = checks.history(model).warned
    if topic not in warned:
        warnings.warn(message, stacklevel=4 + depth)
        warned.add(topic)

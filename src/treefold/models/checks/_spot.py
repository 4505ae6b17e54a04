"""Now and then, compares one row of the real batch folded and unfolded. See docs/checks.md."""

import os
import weakref
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treefold.models._model import Model
from treefold.models._obstacle import Obstacle
from treefold.models._undo import restoring
from treefold.models.checks import _spot_sample
from treefold.models.checks._probe import Verdict
from treefold.models.checks._spot_passes import Passes, Trace, as_it_is, makes_all_logits
from treefold.models.parallel import Ranks
from treefold.models.plan import Plan, Rows, filler
from treefold.models.readouts import LogProbs
from treefold.models.run import Encoder

SWITCH = "TREEFOLD_SPOT_CHECK"

_RARER = 3  # checks come at calls 1, 3, 9, 27 and so on
_GROWTH = 1.5  # and at a batch this many times larger than any that was checked
_SHARE, _LEAST = 0.0005, 80  # a later check's size: a share of all tokens so far, or this many

_WINDOW = 16  # tokens to a median
_TOLERANCE = 4  # times the measured effect of rounding
_FINEST = 2**-16  # errors below this are never measured

# In opposite pairs: if rounding can send a token to another expert, one of a pair does so too.
_JITTERS = (1, -1, 2, -2, 3, -3)


@dataclass
class _Record:
    """Of a model in one state."""

    calls: int = 0
    next_check: int = 1
    longest_row: int = 0  # in a thorough check
    largest_piece: int = 0
    obstacle: Obstacle | None = None

    def count(self, plan: Plan) -> int:
        """Counts a call, and returns how many of its tokens to check."""
        longest, largest = max(plan.rows.lengths), max(p.size for p in plan.pieces)
        self.calls += 1
        thorough = _spot_sample.wanted_size(plan)
        if longest > _GROWTH * self.longest_row or largest > _GROWTH * self.largest_piece:
            return thorough
        if self.calls < self.next_check:
            return 0
        return min(thorough, max(_LEAST, int(_SHARE * self.calls * plan.computed_tokens)))

    def note_check(self, plan: Plan, size: int) -> None:
        """Only once it is over, so that an interrupted check runs again."""
        if self.calls >= self.next_check:
            self.next_check = _RARER * self.calls
        if size == _spot_sample.wanted_size(plan):
            self.longest_row = max(self.longest_row, *plan.rows.lengths)
            self.largest_piece = max(self.largest_piece, *(p.size for p in plan.pieces))


# By the id of a verdict, which lasts as long as its fingerprint; then by the modules' modes, and
# by whether there are images.
_records: dict[int, dict[tuple[bool, ...], _Record]] = {}


@restoring
def spot_check(
    verdict: Verdict,
    logprobs: LogProbs,
    rows: Rows,
    plan: Plan | None,
    ranks: Ranks,
    slices: int = 1,
) -> Obstacle | None:
    """A mismatch that this call or an earlier one has found.

    All `ranks` call this together, those that have no folded plan too, and get the same answer.
    """
    model = logprobs.model.without_ddp_or_compile()
    record, size = _record(model, verdict, rows), 0
    is_on = _is_on(model)
    room = 0 if plan is None else _spot_sample.affordable_size(plan, slices)
    if is_on and plan and _spot_sample.longest_stretch(rows, room) >= _spot_sample.SHORTEST:
        size = record.count(plan)
    obstacles, sizes = zip(*ranks.gather((record.obstacle if is_on else None, size)), strict=True)
    if any(obstacles) or not any(sizes):
        return next(filter(None, obstacles), None)

    comparison = None
    if plan is not None and size:
        length = _spot_sample.affordable_length(model, room, makes_all_logits(logprobs))
        if sample := _spot_sample.draw(model, rows, min(size, room), length):
            passes = Passes(replace(logprobs, model=model), sample)
            where = f" on rank {torch.distributed.get_rank()}" if ranks.talk else ""
            comparison = Comparison(passes, sample, f"a spot check of row {sample.row}{where}")
    record.obstacle = compare_in_step(model, comparison, ranks, rows)
    if plan is not None and size:
        record.note_check(plan, size)
    return record.obstacle


def _is_on(model: Model) -> bool:
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{SWITCH}: must be 0 or 1, not {value!r}")
    # ZeRO-3's ranks meet in every pass, and `Ranks` cannot keep them in step.
    return value == "1" and not hasattr(model.first_weight, "ds_id")


def _record(model: Model, verdict: Verdict, rows: Rows) -> _Record:
    if id(verdict) not in _records:
        _records[id(verdict)] = {}
        weakref.finalize(verdict, _records.pop, id(verdict))
    modes = tuple(module.training for module in model.modules)
    return _records[id(verdict)].setdefault((*modes, rows.images is None), _Record())


def compare_in_step(
    model: Model, own: "Comparison | None", ranks: Ranks, rows: Rows
) -> Obstacle | None:
    """Ranks with shards must call the model equally often, and its tower too if `rows` need it."""

    def idle(calls: int) -> None:
        piece = filler(folded=False)
        ids = torch.zeros(piece.shape, dtype=torch.int64)
        for _ in range(calls if ranks.shards else 0):
            with as_it_is(model), Encoder(model, rows, always=True).showing(piece) as shown:
                shown(ids, torch.ones_like(ids))

    own.run() if own else idle(2)
    for jitter in (*_JITTERS, None):
        own = own if own and own.first_mismatch() is not None else None
        if not any(ranks.gather(own is not None)):
            return None
        if jitter is not None:
            own.measure_rounding(jitter) if own else idle(1)
    found = None
    if own:
        found = own.explain()
    else:
        idle(3)
    return next(filter(None, ranks.gather(found)))


class Comparison:
    """Of the hidden states, in windows of tokens; and of the log-probs, as one more window."""

    def __init__(self, passes: Passes, sample: _spot_sample.Sample, name: str) -> None:
        self._passes, self._sample, self._name = passes, sample, name
        length = len(sample.tokens)
        self._windows = torch.arange(length).tensor_split(max(1, length // _WINDOW))

    def run(self) -> None:
        self._plain = self._passes.unfolded()
        self._states, self._logprobs = self._gaps(self._passes.folded())
        floor = max(_FINEST, self._plain.rounding)
        self._state_noise = floor
        self._logprob_noise = floor * max(1.0, self._plain.top_logit / _TOLERANCE)

    def measure_rounding(self, jitter: int) -> None:
        states, logprobs = self._gaps(self._passes.unfolded(jitter))
        self._state_noise = max(self._state_noise, *(_high(states[w]) for w in self._windows))
        self._logprob_noise = max(self._logprob_noise, _high(logprobs))

    def first_mismatch(self) -> tuple[str, Tensor, Tensor, float] | None:
        """What differs, at which tokens, by how much at each, and how much rounding explains."""
        candidates = [
            *(("hidden states", w, self._states[w], self._state_noise) for w in self._windows),
            ("log-probs", self._sample.scored, self._logprobs, self._logprob_noise),
        ]
        return next((c for c in candidates if c[2].median() > _TOLERANCE * c[3]), None)

    def explain(self) -> Obstacle:
        """Takes three more passes."""
        mismatch = self.first_mismatch()
        assert mismatch is not None
        what, tokens, gaps, noise = mismatch
        first = tokens[gaps > _TOLERANCE * noise][0]
        if what == "hidden states":  # the stretch that differs may begin in the window before
            agreeing = (self._states[:first] <= _TOLERANCE * noise).nonzero()
            first = agreeing.max() + 1 if len(agreeing) else first * 0
        module = self._first_module(tokens)
        return Obstacle(
            f"{self._name} found that its {what} differ folded "
            f"and unfolded from token {self._sample.start + int(first)} on, by "
            f"{float(gaps.median()):.1e} where rounding explains {noise:.1e}"
            + (f", first in {module}" if module else "")
        )

    def _first_module(self, tokens: Tensor) -> str | None:
        plain, jittered = (self._passes.unfolded(jitter, tokens).modules for jitter in (0, 1))
        folded = self._passes.folded(tokens).modules
        for name, x in plain.items():
            if all(name in other and other[name].shape == x.shape for other in (folded, jittered)):
                noise = max(_FINEST, self._plain.rounding, _high(_gap(jittered[name], x)))
                if _gap(folded[name], x).median() > _TOLERANCE * noise:
                    return name
        return None

    def _gaps(self, trace: Trace) -> tuple[Tensor, Tensor]:
        plain = self._plain.logprobs
        logprobs = _known((trace.logprobs.to(plain) - plain).abs(), plain)
        return _gap(trace.hidden, self._plain.hidden), logprobs


def _gap(x: Tensor, reference: Tensor) -> Tensor:
    """Relative, for each token."""
    size = torch.linalg.vector_norm(reference.float(), dim=1).clamp(min=1e-30)
    return _known(torch.linalg.vector_norm((x - reference).float(), dim=1) / size, size)


def _known(gaps: Tensor, reference: Tensor) -> Tensor:
    """A model that overflows unfolded too is not wrongly folded."""
    return gaps.nan_to_num(1e30, 1e30).where(reference.isfinite(), 0).cpu()


def _high(gaps: Tensor) -> float:
    return float(gaps.quantile(0.75))

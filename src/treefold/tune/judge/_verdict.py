"""What the judge says of a candidate, and which of several verdicts wins."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

_Key = TypeVar("_Key")

# Medians from two processes differ by about this share even where each has no spread.
_LEAST_DIFFERENCE = 0.01


class Outcome(str, Enum):
    right = "right"
    wrong = "wrong"
    does_not_compile = "does_not_compile"
    crash = "crash"
    timeout = "timeout"


class Failure(Exception):
    """Ends the judging of one candidate."""

    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(outcome, message)
        self.outcome = outcome
        self.message = message


@dataclass(frozen=True)
class Timing:
    median_ms: float
    low_ms: float
    """The first quartile."""
    high_ms: float
    """The third quartile."""
    min_ms: float
    samples: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, low, high, min(samples), len(samples))

    @classmethod
    def weighted(cls, shapes: Sequence["ShapeTiming"]) -> "Timing":
        """Each time is the weighted mean of the shapes' own."""
        total = sum(shape.weight for shape in shapes)
        median, low, high, least = (
            sum(shape.weight / total * getattr(shape.timing, name) for shape in shapes)
            for name in ("median_ms", "low_ms", "high_ms", "min_ms")
        )
        return cls(median, low, high, least, sum(shape.timing.samples for shape in shapes))

    def slower_than(self, other: "Timing") -> bool:
        """Whether the difference is more than the spread explains."""
        apart = self.median_ms > other.median_ms * (1 + _LEAST_DIFFERENCE)
        # A wide spread does not excuse a candidate: only the faster one's spread counts.
        return apart and self.median_ms > other.median_ms + (other.high_ms - other.low_ms)


@dataclass(frozen=True)
class ShapeTiming:
    shape: str
    weight: float
    timing: Timing


@dataclass(frozen=True)
class Energy:
    joules: float
    """Of the whole GPU, for one call."""
    spread: float
    """Between the windows with the most and the fewest joules a call."""
    watts: float


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    message: str = ""
    timing: Timing | None = None
    energy: Energy | None = None
    notes: tuple[str, ...] = ()
    only_pytorch: bool = False
    error: float | None = None
    """The largest RMS error of any call, relative to the RMS of the reference's output."""
    device: str = ""
    shapes: tuple[ShapeTiming, ...] = ()
    """Of a task that lists shapes. `timing` is then their weighted mean."""

    @property
    def right(self) -> bool:
        return self.outcome is Outcome.right

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        lists = {name: list(data[name]) for name in ("notes", "shapes")}
        return {**data, **lists, "outcome": self.outcome.value}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Verdict":
        return cls(
            Outcome(data["outcome"]),
            data.get("message", ""),
            Timing(**data["timing"]) if data.get("timing") else None,
            Energy(**data["energy"]) if data.get("energy") else None,
            tuple(data.get("notes", ())),
            data.get("only_pytorch", False),
            data.get("error"),
            data.get("device", ""),
            tuple(
                ShapeTiming(each["shape"], each["weight"], Timing(**each["timing"]))
                for each in data.get("shapes", ())
            ),
        )


def finalists(verdicts: Mapping[_Key, Verdict]) -> list[_Key]:
    """The right candidates that are no slower than the fastest, with the fastest first."""
    timings = {key: v.timing for key, v in verdicts.items() if v.right and v.timing}
    order = sorted(timings, key=lambda key: timings[key].median_ms)
    return [key for key in order if not timings[key].slower_than(timings[order[0]])]


def fastest(verdicts: Mapping[_Key, Verdict]) -> _Key | None:
    return next(iter(finalists(verdicts)), None)


def best(verdicts: Mapping[_Key, Verdict]) -> _Key | None:
    """Right first, then fast, then frugal. Energy decides only once the fastest's is known."""
    joules = {key: e.joules for key in finalists(verdicts) if (e := verdicts[key].energy)}
    leader = fastest(verdicts)
    return min(joules, key=joules.__getitem__) if leader in joules else leader

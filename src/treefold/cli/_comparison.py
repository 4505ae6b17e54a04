"""What `compare` found, as text and as JSON."""

from dataclasses import asdict, dataclass

from rich.console import RenderableType

from treefold.cli._terminal import counted, facts, savings, size
from treefold.cli.rollouts._sequences import Batch


@dataclass(frozen=True)
class Way:
    attention: str
    micro_batches: int
    tokens: int  # without padding
    padding: int
    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Gaps:
    logprob_max: float
    logprob_mean: float
    gradient: float  # norm of the difference over the norm of the unfolded gradient
    gradient_worst_tensor: float
    gradient_norm: float


@dataclass(frozen=True)
class Model:
    name: str
    type: str
    parameters: int
    pretrained: bool


@dataclass(frozen=True)
class Comparison:
    batch: Batch
    advantages: str
    model: Model
    device: str
    dtype: str
    max_tokens: int
    unfolded: Way
    folded: Way
    gaps: Gaps


def as_json(result: Comparison) -> dict[str, object]:
    return {
        **result.batch.as_json(),
        "advantages": result.advantages,
        "model": asdict(result.model),
        "device": result.device,
        "dtype": result.dtype,
        "max_tokens": result.max_tokens,
        "unfolded": asdict(result.unfolded),
        "folded": asdict(result.folded),
        "gaps": asdict(result.gaps),
    }


def as_text(result: Comparison) -> list[RenderableType]:
    model, old, new, gaps = result.model, result.unfolded, result.folded, result.gaps
    weights = f"{model.parameters / 1e6:,.1f}M {'pretrained' if model.pretrained else 'random'}"
    setup = [
        *result.batch.describe(),
        ("Advantages", result.advantages),
        ("Model", f"{model.name}: {model.type}, {weights} weights"),
        ("Device", f"{result.device}, {result.dtype}"),
        ("Budget", f"{counted(result.max_tokens, 'token')} a micro-batch, both ways"),
        ("Unfolded", _summary(old)),
        ("Folded", _summary(new)),
    ]
    costs = [
        ("Tokens", f"{old.tokens:,}", f"{new.tokens:,}", old.tokens / new.tokens),
        ("Time", _time(old.seconds), _time(new.seconds), old.seconds / new.seconds),
        (
            "Peak memory",
            size(old.peak_bytes),
            size(new.peak_bytes),
            old.peak_bytes / new.peak_bytes,
        ),
    ]
    scored = counted(result.batch.scored_tokens(), "scored token")
    agreement = [
        ("Log-prob gap", f"{gaps.logprob_mean:.1e} mean, {gaps.logprob_max:.1e} max, on {scored}"),
        (
            "Gradient gap",
            f"{gaps.gradient:.1e} relative, {gaps.gradient_worst_tensor:.1e} in the worst tensor",
        ),
    ]
    return [facts(setup), savings(costs), facts(agreement)]


def _summary(way: Way) -> str:
    padding = f", {way.padding / (way.tokens + way.padding):.1%} padding" if way.padding else ""
    return f"{way.attention}; {counted(way.micro_batches, 'micro-batch', 'micro-batches')}{padding}"


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"

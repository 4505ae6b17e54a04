"""Decides whether a model folds, by running a few tokens both ways."""

import functools
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treefold.forest import pack
from treefold.head._chunk import Transform
from treefold.models._model import Model
from treefold.models._obstacle import MACHINE_FAULTS, CannotFold, Obstacle
from treefold.models._undo import Change, hooked
from treefold.models.checks._audit import Audit, IndexWatch
from treefold.models.checks._structure import layer_obstacle
from treefold.models.plan import folded_plan, read_rows
from treefold.models.readouts import (
    REPLAYED,
    Finish,
    Project,
    Reading,
    Tail,
    diverted,
    hidden_states,
    is_usual_balancing,
)
from treefold.models.run import Walk, call_folded

# Four branches of one prefix, and a second tree: 23 tokens, a number that no other axis is likely
# to have. Branches are short, so that most tokens stand at an index that is not their position.
_PREFIX, _BRANCH, _BRANCHES = 4, 3, 4
_LENGTH = _PREFIX + _BRANCH

# A recurrence is also tried with a stem before the prefix, which then crosses the edge of a chunk.
CHUNK = 64
_STEM = CHUNK - 1

# Folding may move the last hidden states by this many times what rounding the embeddings does.
_TOLERANCE = 4

_Read = Callable[..., Reading]


@dataclass
class Verdict:
    obstacle: Obstacle | None = None  # why the model does not fold
    transform: Finish = None
    usual_balancing: bool = False
    ignores_padding: bool = True
    idle: tuple[str, ...] = ()  # name prefixes of the towers, such as vision, that text skips
    images_are_probed: bool = False
    image_obstacle: Obstacle | None = None

    def balancing_obstacle(self, model: Model) -> Obstacle | None:
        if not model.balances_experts or self.usual_balancing:
            return None
        return Obstacle(
            "its balancing loss is of an unknown kind", "set output_router_logits=False"
        )


def probe(model: Model) -> Verdict:
    rows = _rows(model)
    result = Verdict(layer_obstacle(model))
    result.transform, reading = _find_finish(model, rows[1:])
    read = hidden_states if isinstance(result.transform, Transform) else _own_logits
    outputs, unfolded = reading or _run_unfolded(model, rows[1:], read)
    balances = model.balances_experts and isinstance(getattr(outputs, "aux_loss", None), Tensor)
    if balances:
        tokens = torch.ones(2 * rows[1:].numel())
        result.usual_balancing = is_usual_balancing(model, outputs, tokens)

    if result.obstacle is None and reading is None:
        result.obstacle = Obstacle("its logits do not come from its output layer")
    if result.obstacle is None and balances:
        result.obstacle = result.balancing_obstacle(model)
    if result.obstacle is None:
        result.obstacle, result.idle = _compare_folded(model, rows, unfolded["hidden"], read)
    if result.obstacle is not None:
        result.ignores_padding = _ignores_padding(model, rows)
    return result


def _rows(model: Model) -> Tensor:
    """Row 0's branch is the one that the audit poisons."""
    special = {
        value
        for config in (model.causal_lm.config, model.config)
        for name, value in vars(config).items()
        if "token" in name and isinstance(value, int)
    }
    count = _PREFIX + _BRANCH * _BRANCHES + _LENGTH
    drawn = random.Random(0).sample(range(model.vocabulary), min(model.vocabulary, 2 * count))
    ordinary = [word for word in drawn if word not in special] or drawn
    ids = torch.tensor([ordinary[i % len(ordinary)] for i in range(count)])
    prefix, branches, other = ids.split([_PREFIX, _BRANCH * _BRANCHES, _LENGTH])
    forks = [torch.cat([prefix, branch]) for branch in branches.view(_BRANCH, _BRANCHES).T]
    return torch.stack([*forks, other])


def _find_finish(model: Model, rows: Tensor) -> tuple[Finish, Reading | None]:
    """How chunks of logits can be finished, if at all; and the unfolded pass to compare with.

    There is none if the output layer is never reached.
    """
    tail, values = Tail(), {}

    def respond(_: Project, hidden: Tensor, logits: Tensor) -> Tensor:
        values["hidden"] = hidden
        return tail.start(logits)

    def read(model: Model, call: Callable[[], Any]) -> Reading:
        assert model.output_layer is not None
        with diverted(model.output_layer, respond):
            return Reading(call(), values)

    if model.output_layer is None:
        return None, None
    try:
        reading = _run_unfolded(model, rows, read)
        known = bool(values) and tail.finish(reading.outputs.logits)
    except (RuntimeError, IndexError, ValueError) as error:
        if not values or isinstance(error, MACHINE_FAULTS):
            raise
        known = False  # it wants all of its logits
    if not values:
        return None, None
    if known and (transform := tail.transform()) is not None:
        return transform, reading
    finish: Finish = REPLAYED if known and _replays(model, rows, tail) else None
    return finish, _run_unfolded(model, rows, _own_logits)


def _replays(model: Model, rows: Tensor, tail: Tail) -> bool:
    """Whether the steps that one position took are right for all, in any layout."""
    if model.is_sharded:  # the output layer's weight is gone by the time the steps are known
        return False
    raw: list[Tensor] = []
    assert model.output_layer is not None
    with hooked(model.output_layer, lambda _, __, x: raw.append(x.clone())):
        logits = model(rows, torch.ones_like(rows)).logits
    try:
        replayed = tail(raw[0].flatten(0, 1).flip(0)[None])
    except MACHINE_FAULTS:
        raise
    except (RuntimeError, IndexError, ValueError):
        return False
    expected = logits.flatten(0, 1).flip(0)[None]
    if len(raw) != 1 or replayed.shape != expected.shape:
        return False
    close = _TOLERANCE * torch.finfo(expected.dtype).eps
    return torch.allclose(replayed.to(expected), expected, rtol=close, atol=close)


def _run_unfolded(model: Model, rows: Tensor, read: _Read) -> Reading:
    """Runs the rows twice in one batch, the second time with embeddings off by one rounding."""
    ids = rows.repeat(2, 1)
    with _jitter_second_half(model):
        return read(model, lambda: model(ids, torch.ones_like(ids)))


def _own_logits(model: Model, call: Callable[[], Any], *_: object) -> Reading:
    """In place of the hidden states, where what follows them has to be examined too."""
    outputs = call()
    return Reading(outputs, {"hidden": outputs.logits.masked_fill(outputs.logits.isinf(), 0)})


def _ignores_padding(model: Model, rows: Tensor) -> bool:
    """Whether rows padded on the right get the logits that they get without."""
    short = rows[:, :-2].repeat(2, 1)
    with _jitter_second_half(model):
        plain, jittered = model(short, torch.ones_like(short)).logits[:, -short.shape[1] :].chunk(2)
    mask = torch.ones_like(rows)
    mask[:, -2:] = 0
    padded = model(rows * mask, mask).logits[:, -_LENGTH:-2]
    return _gap(padded, plain) <= _TOLERANCE * _gap(jittered, plain)


def _jitter_second_half(model: Model) -> Change:
    def jitter(_: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
        noise = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0))
        noise[: len(noise) // 2] = 0
        return embeddings + embeddings * noise.to(embeddings) * _rounding(model, embeddings)

    return hooked(model.embedding, jitter)


def _rounding(model: Model, x: Tensor) -> float:
    """The relative precision of the model's arithmetic."""
    dtypes = [x.dtype, *(p.dtype for p in model.outermost.parameters() if p.is_floating_point())]
    if torch.is_autocast_enabled(x.device.type):
        dtypes.append(torch.get_autocast_dtype(x.device.type))
    float32 = 2**-10 if x.is_cuda else 2**-18  # a GPU may use TF32
    return max(float32, *(min(torch.finfo(dtype).eps, 2**-7) for dtype in set(dtypes)))


def _compare_folded(
    model: Model, rows: Tensor, unfolded: Tensor, read: _Read
) -> tuple[Obstacle | None, tuple[str, ...]]:
    """What keeps the model from folding, if anything; and its idle towers."""
    packed = pack(rows)
    index = packed._index.view_as(rows)
    poisoned = torch.ones(len(packed.input_ids), dtype=torch.bool)
    poisoned[index[1:]] = False
    audit = Audit(model, packed.forest, poisoned)
    modules = dict(model.causal_lm.named_modules())
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(hooked(model.embedding, lambda _, __, x: audit.poison(x)))
        for name, module in modules.items():
            enter(hooked(module, functools.partial(audit.watch, name)))
        try:
            with IndexWatch(audit).watching():
                reading = read(model, lambda: call_folded(model, packed, audit))
            audit.check_no_leak(folded := reading.values["hidden"])
        except MACHINE_FAULTS:
            raise
        except CannotFold as error:
            return error.args[0], ()
        except Exception as error:  # it has just run unfolded, so folding is what it rejects
            audit.obstacles.append(
                Obstacle(f"it fails on a folded batch ({type(error).__name__}: {error})")
            )

    if not audit.was_reached:
        return Obstacle("it does not leave attention to Transformers' attention interface"), ()
    if audit.obstacles:
        return audit.obstacles[0], ()

    obstacle = _compare_states(folded[0, index[1:]], unfolded, audit.dtype)
    if obstacle is None and audit.recurs:
        obstacle = _compare_in_pieces(model, rows[:_BRANCHES], audit.dtype, read)
    if obstacle is not None:
        return obstacle, ()
    # Whole towers only: a single module may well run in training mode and not in the probe.
    towers = [
        f"{name}." for name, module in modules.items() if name and hasattr(module, "post_init")
    ]
    return None, tuple(t for t in towers if not any(name.startswith(t) for name in audit.ran))


def _compare_in_pieces(
    model: Model, forks: Tensor, dtype: torch.dtype, read: _Read
) -> Obstacle | None:
    """One row leaves a held stem early, and the others at its end. Their last tokens count."""
    stem = forks[0, :_PREFIX].repeat(_STEM)[:_STEM]
    rows = torch.cat([stem.expand(len(forks), -1), forks], dim=1)
    rows[0, 2] = forks[1, -1]
    plan = folded_plan(read_rows(model, rows, None, None, 1.0), _STEM + _LENGTH)
    with Walk(model, plan) as walk:
        readings = [walk.forward(p, functools.partial(read, model)) for p in plan.pieces]
    folded = torch.cat([reading.values["hidden"][0] for reading in readings])
    unfolded = _run_unfolded(model, rows, read).values["hidden"]
    index = plan.states.view_as(rows)[:, _STEM:]
    return _compare_states(folded[index], unfolded[:, _STEM:], dtype, " after a held prefix")


def _compare_states(
    folded: Tensor, unfolded: Tensor, dtype: torch.dtype, where: str = ""
) -> Obstacle | None:
    plain, jittered = unfolded.chunk(2)
    gap, noise = _gap(folded, plain), _gap(jittered, plain)
    if gap <= _TOLERANCE * max(noise, torch.finfo(dtype).eps):
        return None
    return Obstacle(f"its folded states differ from its unfolded ones by {gap:.1e}{where}")


def _gap(x: Tensor, reference: Tensor) -> float:
    """The median over the tokens after the prefix, since rounding can reroute a few of them."""
    x, reference = x[:, _PREFIX:].float(), reference[:, _PREFIX:].float()
    return float(((x - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-30)).median())

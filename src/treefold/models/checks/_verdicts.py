"""Probes a model again whenever it has changed, and remembers the verdicts."""

import weakref
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from torch import nn

from treefold.models._model import Model
from treefold.models._undo import restoring
from treefold.models.checks._fingerprint import Place, settings
from treefold.models.checks._probe import CHUNK, Verdict, probe
from treefold.models.checks._undisturbed import undisturbed
from treefold.models.run import overriding

_REMEMBERED = 8  # enough for a model that alternates, as between policy and reference


@dataclass
class History:
    verdicts: dict[Hashable, Verdict] = field(default_factory=dict)
    written: set[Place] = field(default_factory=set)  # by the forward pass itself, as a counter is
    warned: set[object] = field(default_factory=set)


_histories: weakref.WeakKeyDictionary[nn.Module, History] = weakref.WeakKeyDictionary()


def history(model: Model) -> History:
    return _histories.setdefault(model.causal_lm, History())


def fingerprint(model: Model) -> Hashable:
    """Changes with all that a forward pass depends on, but for the values of the weights."""
    return _key(model), tuple(module.training for module in model.modules)


def needs_probe(model: Model) -> bool:
    return _key(model.without_ddp_or_compile()) not in history(model).verdicts


@restoring
def verdict(model: Model, again: bool = False) -> Verdict:
    """`again` is for a rank that must keep another company, as a sharded model runs on all."""
    local, known = model.without_ddp_or_compile(), history(model)
    if not again and (found := known.verdicts.get(_key(local))) is not None:
        return found

    # Not eval(), in which some adapters merge their weights.
    evaluating = overriding([(module, "training", False) for module in local.modules])
    with undisturbed(local), evaluating, _with_short_chunks(local):
        before = settings(local)
        found = probe(local)
        after = settings(local)
    changed = {place for place, _ in before.items() ^ after.items()}
    known.written |= {place for place in changed if place[0] or isinstance(place[1], tuple)}
    known.verdicts[_key(local)] = found
    if len(known.verdicts) > _REMEMBERED:
        del known.verdicts[next(iter(known.verdicts))]
    return found


def _key(model: Model) -> Hashable:
    return frozenset(settings(model, history(model).written).items())


def _with_short_chunks(model: Model) -> AbstractContextManager[None]:
    """The probe's rows then cross an edge in Mamba-2's own scan too.

    Without its kernels, that scan would also take tens of GiB for one chunk of the usual length.
    """
    scans = (m for m in model.modules if vars(m).get("chunk_size") and hasattr(m, "A_log"))
    return overriding([(m, "chunk_size", min(vars(m)["chunk_size"], CHUNK)) for m in scans])

"""Probes a model once, without disturbing it, and remembers the verdict."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from treefold.models._model import Model
from treefold.models._obstacle import Obstacle
from treefold.models.checks._probe import CHUNK, Verdict, probe
from treefold.models.run import overriding


@dataclass
class History:
    verdicts: dict[object, Verdict] = field(default_factory=dict)
    warned: set[Obstacle] = field(default_factory=set)


_histories: weakref.WeakKeyDictionary[nn.Module, History] = weakref.WeakKeyDictionary()


def history(model: Model) -> History:
    return _histories.setdefault(model.causal_lm, History())


def verdict(model: Model) -> Verdict:
    """Probes again only if modules, settings or the dtype have changed."""
    local = _without_ddp_or_compile(model)
    verdicts, key = history(model).verdicts, _fingerprint(local)
    if key not in verdicts:
        with _undisturbed(local), _with_short_chunks(local):
            verdicts[key] = probe(local)
    return verdicts[key]


def _without_ddp_or_compile(model: Model) -> Model:
    """Calling DDP would change its state, and wait for ranks that may not be probing."""
    local = copy.copy(model)
    while True:
        if isinstance(local.outermost, torch._dynamo.OptimizedModule):
            local.outermost = local.outermost._orig_mod
        elif isinstance(local.outermost, nn.parallel.DistributedDataParallel):
            local.outermost = local.outermost.module
        else:
            local.modules = local.modules[local.modules.index(local.outermost) :]
            return local


def _fingerprint(model: Model) -> object:
    settings = tuple(
        (name, value)
        for owner in (model.causal_lm, model.causal_lm.config, model.config)
        for name, value in vars(owner).items()
        if isinstance(value, int | float | str)
        and name not in ("training", "use_cache", "gradient_checkpointing")
        and not name.startswith("_")
    )
    # These can change the logits on their way out.
    hooks = [len(m._forward_hooks) for m in (model.outermost, model.causal_lm)]
    return (
        tuple(map(type, model.modules)),
        tuple("forward" in vars(m) for m in model.modules),  # as Liger and its like replace it
        *hooks,
        settings,
        model.config._attn_implementation,
        model.device,
        model.first_weight.dtype,
        torch.is_autocast_enabled(model.device.type),
    )


@contextmanager
def _undisturbed(model: Model) -> Iterator[None]:
    gpus = {p.device for p in model.outermost.parameters() if p.is_cuda}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules:  # not eval(), in which some adapters merge their weights
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        # Autocast would otherwise go on using the casts made here, which have no graph.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


def _with_short_chunks(model: Model) -> AbstractContextManager[None]:
    """The probe's rows then cross an edge in Mamba-2's own scan too.

    Without its kernels, that scan would also take tens of GiB for one chunk of the usual length.
    """
    scans = (m for m in model.modules if vars(m).get("chunk_size") and hasattr(m, "A_log"))
    return overriding([(m, "chunk_size", min(vars(m)["chunk_size"], CHUNK)) for m in scans])

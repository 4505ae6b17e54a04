"""`treefold.fold` and `treefold.unfold`."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from treefold.forest._inputs import check_flags
from treefold.models._model import FOLDING
from treefold.models.calls import (
    CACHES,
    Folding,
    find_parts,
    has_content,
    parameters_of,
    serve,
    serve_head,
)
from treefold.models.run import replaced

_Module = TypeVar("_Module", bound=nn.Module)
_Forward = Callable[..., Any]

# A module's list of the `forward` attributes that ours have covered; None stands for its class's.
_COVERED = "_treefold_covered"
_NUMBER = "_treefold_number"  # a function's index in that list


def fold(model: _Module, *, strict: bool = False, share_dropout: bool = True) -> _Module:
    """From now on the model's own forward computes each prefix that rows share once.

    It returns what it did before at every unmasked token. The model is changed in place.

    Args:
        model: a Transformers model with a causal backbone and any head or none, in any wrapper.
        strict: raise ValueError for a call that cannot be folded, rather than warn once and run it
            as before.
        share_dropout: fold a model that has dropout outside attention; rows that share a token
            then share its masks. If false, such a model runs as before.
    """
    check_flags(strict=strict, share_dropout=share_dropout)
    head, backbone = find_parts(model)
    folding = vars(backbone).get(FOLDING) or Folding(head)
    folding.strict, folding.share_dropout, folding.is_on = strict, share_dropout, True
    _cover(backbone, folding, serve)
    if head is not backbone:
        folding.head = head
        _cover(head, folding, serve_head)
    return model


def unfold(model: _Module) -> _Module:
    """Undoes `fold`, in place. A model that is not folded stays as it is."""
    for module in find_parts(model):
        own = vars(module)
        if FOLDING in own:
            own[FOLDING].is_on = False
        # If something else has covered ours since, ours stays, and passes every call on.
        if FOLDING in own and _number(own.get("forward")) == len(own[_COVERED]) - 1:
            if (covered := own[_COVERED].pop()) is None:
                del own["forward"]
            else:
                own["forward"] = covered
            if not own[_COVERED]:
                del own[_COVERED], own[FOLDING]
    return model


def folding_of(model: nn.Module) -> Folding | None:
    found = (vars(module).get(FOLDING) for module in model.modules())
    return next((folding for folding in found if folding is not None and folding.is_on), None)


@contextmanager
def folded(candidates: Iterable[Any], share_dropout: bool) -> Iterator[None]:
    """Folds for a while, as a by-product of a trainer, those that are models and not yet folded."""
    with ExitStack() as stack:
        for model in candidates:
            try:
                _, backbone = find_parts(model)
            except TypeError:
                continue
            if folding_of(model) is None:
                stack.callback(unfold, fold(model, share_dropout=share_dropout))
                stack.enter_context(replaced(vars(backbone)[FOLDING], is_asked_for=False))
        yield


def _cover(module: nn.Module, folding: Folding, handle: _Forward) -> None:
    """With a bound method that holds no module, which is what deepcopy and Accelerate expect."""
    own, names = vars(module), parameters_of(module)
    own[FOLDING] = folding
    if _number(own.get("forward")) is not None:
        return
    number = len(own.setdefault(_COVERED, []))

    def forward(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        covered = getattr(self, _COVERED)[number] or functools.partial(type(self).forward, self)
        folding = getattr(self, FOLDING)
        given = dict(zip(names, args, strict=False))
        if not folding.is_on or len(args) > len(names) or any(name in keywords for name in given):
            return covered(*args, **keywords)
        given.update(keywords)
        if not torch.compiler.is_compiling():
            with folding.turn:
                if not folding.paused and not _decodes(given):
                    return handle(folding, self, covered, given)
                return covered(*args, **keywords)
        if folding.paused or _decodes(given):
            return covered(*args, **keywords)
        return handle(folding, self, covered, given)

    vars(forward).update(
        {"__signature__": inspect.signature(type(module).forward), _NUMBER: number}
    )
    own[_COVERED].append(own.get("forward"))
    own["forward"] = MethodType(forward, module)


def _number(forward: Any) -> int | None:
    """None unless it is ours. A wrapper may have copied its attributes."""
    function = getattr(forward, "__func__", None)
    return getattr(function, _NUMBER) if getattr(function, "__globals__", 0) is globals() else None


def _decodes(given: dict[str, Any]) -> bool:
    """torch.compile can trace this, so a compiled decoding step stays one graph."""
    for name in CACHES:
        if (cache := given.get(name)) is not None:
            is_static = torch.compiler.is_compiling() and getattr(cache, "is_compileable", False)
            return is_static or has_content(cache)
    return False

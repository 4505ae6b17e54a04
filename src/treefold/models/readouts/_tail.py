"""Records what a model does to the result of its output layer, in every call.

The layer sees one position, and the model finishes that position's logits. The steps that it takes
are then known to be a scale and a cap, which the head applies, or are repeated on each chunk.
"""

import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from treefold.head._chunk import Transform
from treefold.models._model import WRAPPERS

_COPIES = {"to", "float", "double", "type", "type_as", "contiguous", "clone"}
_TIMES = {"mul", "multiply", "rmul", "imul"}
_OVER = {"div", "divide", "true_divide", "truediv", "itruediv"}


class _Slot(NamedTuple):
    """Stands for a tensor that was made from the logits. Slot 0 is the logits themselves."""

    number: int


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    reads: list[int]
    makes: list[int | None]  # for each leaf of its result
    in_place: bool
    differentiable: bool

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "").strip("_")


class Tail:
    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._slots, self._result = 1, 0
        self._hidden = False  # whether some step cannot be repeated
        self.closed = False  # then the tensors that the model has kept behave as plain ones

    def start(self, logits: Tensor) -> Tensor:
        """The logits, as a tensor that reports what is done to it."""
        self._differentiable, self._shape = torch.is_grad_enabled(), logits.shape
        self._outside_functions = torch._C._is_fwd_grad_enabled()
        return self._traced(logits.clone(), 0, [])

    def finish(self, logits: Tensor) -> bool:
        """Whether the steps that led to the model's own logits are known."""
        self.closed = True
        if not self._owns(logits) or self._hidden or logits.shape[:-1] != self._shape[:-1]:
            return False
        self._result = vars(logits)["slot"]
        needed, steps = {self._result}, []
        for step in reversed(self._steps):  # without those that only log, or make a loss
            if step.in_place or not needed.isdisjoint(step.makes):
                needed.update(step.reads)
                steps.append(step)
        self._steps = steps[::-1]
        return True

    def __call__(self, logits: Tensor) -> Tensor:
        """Repeats the steps on other logits."""
        values: dict[int | None, Any] = {0: logits}
        last_read = {slot: step for step in self._steps for slot in step.reads}
        for step in self._steps:
            args, keywords = tree_map(
                lambda x: values[x.number] if _is_slot(x) else x, step.arguments, is_leaf=_is_slot
            )
            with torch.set_grad_enabled(step.differentiable and torch.is_grad_enabled()):
                result = step.function(*args, **keywords)
            values.update(zip(step.makes, tree_leaves(result), strict=True))
            for slot in set(step.reads) - {self._result}:
                if last_read[slot] is step:
                    del values[slot]
        finished: Tensor = values[self._result]
        return finished

    def transform(self) -> Transform | None:
        """The same, if the steps are only a scale and a cap by positive Python numbers."""
        factors, slot = [1.0], 0  # before the tanh, and after it
        for step in self._steps:
            args, keywords = step.arguments
            if step.reads != [slot] or not args or not _is_slot(args[0]):
                return None
            number: Any = args[1] if len(args) == 2 and not keywords else None
            positive = isinstance(number, int | float) and 0 < number < math.inf
            if positive and step.name in _TIMES | _OVER:
                factors[-1] *= number if step.name in _TIMES else 1 / number
            elif step.name == "tanh" and len(factors) == 1:
                factors.append(1.0)
            elif step.name not in _COPIES:
                return None
            if step.differentiable != self._differentiable or step.makes[0] is None:
                return None
            slot = step.makes[0]
        if slot != self._result:
            return None
        return Transform(math.prod(factors), factors[1] if len(factors) > 1 else None)

    def record(self, function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
        given = tree_leaves((args, keywords))
        reads = [vars(x)["slot"] for x in given if self._owns(x)]
        arguments = tree_map(
            lambda x: _Slot(vars(x)["slot"]) if self._owns(x) else x, (args, keywords)
        )
        result = function(*args, **keywords)
        name = getattr(function, "__name__", "")
        if _by_wrapper():  # which only hooks, copies or casts them
            return self._traced(result, reads[0], given) if isinstance(result, Tensor) else result

        # A user's hook on their gradient, or own backward pass, would never see the chunks.
        self._hidden |= name == "register_hook"
        in_place = name == "__setitem__" or name.endswith("_") != name.endswith("__")
        in_place |= bool(keywords.get("inplace")) or (name[:3] == "__i" and result is args[0])
        if in_place and not (args and self._owns(args[0])):
            return result  # such as a running mean
        if not in_place and not any(isinstance(x, Tensor) for x in tree_leaves(result)):
            return result
        in_function = torch._C._is_fwd_grad_enabled() != self._outside_functions
        self._hidden |= in_function or "out" in keywords

        def trace(x: object) -> object:
            if not isinstance(x, Tensor):
                makes.append(None)
                return x
            makes.append(self._slots)
            self._slots += 1
            return self._traced(x, self._slots - 1, given)

        makes: list[int | None] = []
        result = tree_map(trace, result)
        step = _Step(function, arguments, reads, makes, in_place, torch.is_grad_enabled())
        self._steps.append(step)
        return result

    def _traced(self, x: Tensor, slot: int, given: list[object]) -> Tensor:
        if type(x) is Tensor and not any(x is other for other in given):
            x.__class__ = _Traced  # as_subclass makes a view, of which FSDP2 warns
        elif not isinstance(x, _Traced):
            x = x.as_subclass(_Traced)
        vars(x).update(tail=self, slot=slot)
        return x

    def _owns(self, x: object) -> bool:
        return isinstance(x, _Traced) and vars(x).get("tail") is self


class _Traced(Tensor):
    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        tails = (vars(x).get("tail") for x in tree_leaves((args, keywords)) if isinstance(x, cls))
        tail = next((tail for tail in tails if tail is not None and not tail.closed), None)
        with torch._C.DisableTorchFunctionSubclass():
            if tail is None:
                return function(*args, **keywords or {})
            return tail.record(function, args, keywords or {})


torch._dynamo.config.nontraceable_tensor_subclasses.add(_Traced)  # its steps must really run


def _by_wrapper() -> bool:
    """Whether DDP, FSDP or DeepSpeed made the call that is being recorded."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith((__name__, "torch._", "torch.overrides")):
            return module.startswith(WRAPPERS)
        frame = frame.f_back
    return False


def _is_slot(x: object) -> bool:
    return isinstance(x, _Slot)

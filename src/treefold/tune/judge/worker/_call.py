"""One call of a model, made alike for the reference and its rivals, and the names of its parts."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from treefold.tune.judge._verdict import Failure, Outcome
from treefold.tune.judge.worker._trees import leaves

Tensors = dict[str, torch.Tensor]


def named_arguments(arguments: list[Any]) -> Tensors:
    return {name: x for name, x in leaves(arguments, "arguments") if torch.is_tensor(x)}


def held_by(model: nn.Module) -> Tensors:
    """Its parameters, its buffers and its other tensors."""
    plain = (
        (f"{path}.{name}", value)
        for path, part in model.named_modules(prefix="self")
        for name, value in vars(part).items()
        if torch.is_tensor(value)
    )
    return dict(itertools.chain(model.named_parameters("self"), model.named_buffers("self"), plain))


def needing_gradients(model: nn.Module, arguments: list[Any]) -> list[str]:
    named = named_arguments(arguments) | dict(model.named_parameters("self"))
    return [name for name, tensor in named.items() if tensor.requires_grad]


class Holder:
    """A model, whose tensors can be given their values before a call."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # A call may bind a name to another tensor, such as an argument, which must not be written.
        self._homes = held_by(model)

    def own(self, name: str) -> torch.Tensor:
        if name not in self._homes:
            raise Failure(Outcome.wrong, f"It lacks {name}. Keep all of Model's tensors.")
        return self._homes[name]

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        for name, value in state.items():
            home = self.own(name)
            fits = (home.shape, home.dtype) == (value.shape, value.dtype)
            _, *path, attribute = name.split(".")
            part = self.model.get_submodule(".".join(path))
            setattr(part, attribute, home.copy_(value) if fits else value.clone())


class Call:
    """The forward pass and, if `differentiated` names any arguments or parameters, the backward."""

    def __init__(
        self,
        holder: Holder,
        arguments: list[Any],
        differentiated: Sequence[str] = (),
        upstream: Tensors | None = None,
        forward: Callable[..., Any] | None = None,
    ) -> None:
        self.model = holder.model
        self.arguments = arguments
        self.upstream = upstream or {}
        """The outputs' gradients. If none are given, the first call draws them."""
        self._forward = holder.model if forward is None else forward
        given = named_arguments(arguments)
        self._sources = {
            name: (given[name] if name in given else holder.own(name)).requires_grad_()
            for name in differentiated
        }

    def __call__(self) -> tuple[Any, Sequence[torch.Tensor | None]]:
        if not self._sources:
            return self._forward(*self.arguments), ()
        with torch.enable_grad():
            result = self._forward(*self.arguments)
        ends = {n: x for n, x in leaves(result, "output") if torch.is_tensor(x) and x.requires_grad}
        if not self.upstream:
            self.upstream = {name: torch.randn_like(x.contiguous()) for name, x in ends.items()}
        for name in self.upstream or ["output"]:
            if name not in ends or ends[name].shape != self.upstream[name].shape:
                raise Failure(
                    Outcome.wrong,
                    f"The task asks for gradients, and {name} has no backward pass or has another "
                    "shape than the reference's. A kernel needs a torch.autograd.Function.",
                )
        # What torch.autograd.grad calls, after it has spent seconds on importing SymPy.
        return result, torch.autograd.graph._engine_run_backward(
            tuple(ends[name] for name in self.upstream),
            grad_tensors=tuple(self.upstream.values()),
            keep_graph=False,
            create_graph=False,
            inputs=tuple(self._sources.values()),
            allow_unreachable=True,
            accumulate_grad=False,
        )

    def results(self, returned: tuple[Any, Sequence[torch.Tensor | None]]) -> dict[str, Any]:
        """The outputs and the gradients, by name."""
        outputs, gradients = returned
        return dict(leaves(outputs, "output")) | {
            f"the gradient of {name}": gradient
            for name, gradient in zip(self._sources, gradients, strict=True)
            if gradient is not None
        }

    def writable(self) -> Tensors:
        """All that a call could have written, as it is now."""
        return named_arguments(self.arguments) | held_by(self.model)

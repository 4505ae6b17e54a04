"""How an op is registered with PyTorch, and how it finds its back end."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import torch

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef

# A graph that torch.compile captured by itself would replay one forest's plan for all others.
TAGS = (torch.Tag.cudagraph_unsafe,)


@cache
def back_end(prefix: str, name: str, device: torch.device) -> ModuleType:
    """The module `prefix` + "cpu" or "cuda". Errors blame the argument `name`."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"{name}: is on {device}, but treefold runs on the CPU and on CUDA devices"
        )
    if device.type == "cuda" and find_spec("treefold._cuda") is None:
        raise RuntimeError(
            f"{name}: is on a GPU, but treefold was built for the CPU only. "
            "Put nvcc on PATH and install it again."
        )
    return import_module(prefix + device.type)


def differentiable(
    public_name: str,
    forward: "CustomOpDef",
    backward: "CustomOpDef",
    save: Callable[..., None],
    differentiate: Callable[..., Any],
) -> Callable[..., Any]:
    """Gives `forward` its derivative and `backward` none.

    Returns a function that does what `forward` does, in half the time that PyTorch's generated
    autograd wrapper takes.
    """

    def refuse(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(f"{public_name} has no second derivative (double backward)")

    forward.register_autograd(differentiate, setup_context=save)
    backward.register_autograd(refuse)

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = forward(*inputs)
            save(ctx, inputs, output)
            return output

        backward = staticmethod(differentiate)

    def call(*inputs: Any) -> Any:
        eager = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        run: Callable[..., Any] = Eager.apply if eager else forward
        return run(*inputs)

    return call

"""How an op is registered with PyTorch, and how it finds its back end."""

from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from treefold._operators import machine

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef

# A graph that torch.compile captured by itself would replay one forest's plan for all others.
TAGS = (torch.Tag.cudagraph_unsafe,)

_bodies: dict["CustomOpDef", Callable[..., Any]] = {}


def operator(
    name: str, check: Callable[..., None] | None = None
) -> Callable[[Callable[..., Any]], "CustomOpDef"]:
    """Registers the decorated function as the op treefold::`name`.

    `check` sees the arguments first, unless autograd passes on those of a checked forward pass.
    """

    def register(body: Callable[..., Any]) -> "CustomOpDef":
        body = machine.explaining_faults(body)

        @wraps(body)
        def checked(*inputs: Any) -> Any:
            if check is not None:
                check(*inputs)
            return body(*inputs)

        op = torch.library.custom_op(f"treefold::{name}", mutates_args=(), tags=TAGS)(checked)
        _bodies[op] = body
        return op

    return register


@cache
def back_end(prefix: str, name: str, device: torch.device) -> ModuleType:
    """The module `prefix` + "cpu" or "cuda". Errors blame the argument `name`."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"{name}: is on {device}, but treefold runs on the CPU and on CUDA devices"
        )
    if device.type == "cuda":
        machine.check_gpu(name, device)
    return import_module(prefix + device.type)


def differentiable(
    public_name: str,
    forward: "CustomOpDef",
    backward: "CustomOpDef",
    save: Callable[..., None],
    differentiate: Callable[..., Any],
) -> Callable[..., Any]:
    """Gives `forward` its derivative and `backward` none.

    `differentiate` takes a function that stands for `backward`, then what autograd passes. Returns
    a function that does what `forward` does, in a fraction of the time on the host.
    """

    def refuse(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(f"{public_name} has no second derivative (double backward)")

    forward.register_autograd(partial(differentiate, backward), setup_context=save)
    backward.register_autograd(refuse)

    run_backward = partial(_run, backward)

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = _run(forward, *inputs)
            save(ctx, inputs, output)
            return output

        backward = staticmethod(partial(differentiate, run_backward))

    def call(*inputs: Any) -> Any:
        eager = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        run: Callable[..., Any] = Eager.apply if eager else forward
        return run(*inputs)

    return call


def _run(op: "CustomOpDef", *inputs: Any) -> Any:
    """Skips the dispatcher, and so a quarter of the host's time, unless it has something to do."""
    traced = torch.is_grad_enabled() or torch.compiler.is_compiling() or is_in_torch_dispatch_mode()
    unusual = any(isinstance(x, torch.Tensor) and not _is_plain(x) for x in inputs)
    if traced or unusual or torch._C._autograd._profiler_enabled():
        return op(*inputs)
    return _bodies[op](*inputs)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return ordinary and not (tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor())

"""What a public function does to its arguments before PyTorch's dispatcher sees them."""

from numbers import Integral, Real

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from treefold.forest import Forest


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: must be a tensor, not {type(value).__name__}")
    # PyTorch would let a custom op drop the tangent without a word.
    if unpack_dual(value).tangent is not None:
        raise NotImplementedError(f"{name}: treefold's operators have no forward-mode derivative")


def autocast(name: str, tensor: Tensor) -> Tensor:
    """The tensor as autocast, if it is on, would hand it to one of PyTorch's own products."""
    check_tensor(name, tensor)
    device = "cuda" if tensor.is_cuda else "cpu"
    if (
        torch.is_autocast_enabled(device)
        and tensor.is_floating_point()
        and tensor.dtype != torch.float64
    ):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def table_of(forest: Forest, name: str, tensor: Tensor) -> Tensor:
    """What an op takes in place of `forest`, which must be for the device of `tensor`."""
    if not isinstance(forest, Forest):
        raise TypeError(f"forest: must be a treefold.Forest, not {type(forest).__name__}")
    if tensor.device != forest.device:
        raise ValueError(
            f"forest: is for {forest.device}, but {name} is on {tensor.device}; use forest.to()"
        )
    return forest._table


def as_bool(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}: must be True or False, not {value!r}")
    return value


def as_int(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name}: must be an integer, not {type(value).__name__}")
    return int(value)


def as_float(name: str, value: float | None) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (float, Real)):
        raise TypeError(f"{name}: must be a number or None, not {type(value).__name__}")
    return float(value)

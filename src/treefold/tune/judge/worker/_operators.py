"""Watches, or changes, the PyTorch operators that a model calls."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from treefold.tune.judge.worker._trees import mapped, tensors

_PRODUCT = re.compile(
    r"_?(add|baddb|addb|b|scaled_|grouped_)?mm(_activation|_)?|(add)?mv|linear|_trilinear"
    r"|.*convolution.*|.*attention.*|.*rnn.*"
)
_TF32_DROPPED_BITS = 13


def _is_product(operator: Any) -> bool:
    return operator.namespace == "aten" and bool(_PRODUCT.fullmatch(operator._opname))


class Mode(TorchDispatchMode):
    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports Dynamo, which takes seconds


class TruncatedProducts(Mode):
    """TF32 at its coarsest, on any device: tensor cores that are fed float32 cut it short."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def cut(x: torch.Tensor) -> torch.Tensor:
            if x.dtype != torch.float32:
                return x
            return (x.view(torch.int32) & -(1 << _TF32_DROPPED_BITS)).view(torch.float32)

        if _is_product(func) and not func._schema.is_mutable:
            args = mapped(args, torch.Tensor, cut)
        return func(*args, **(kwargs or {}))


class ExactProducts(Mode):
    """Shows how a sum that starts from a large bias rounds, which moved inputs do not."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_plain = func._opname in ("addmm", "baddbmm", "convolution") and not kwargs
        if is_plain and {x.dtype for x in tensors(args)} == {torch.float32}:
            with contextlib.suppress(torch.OutOfMemoryError):  # the limits then stay narrower
                return func(*mapped(args, torch.Tensor, torch.Tensor.double)).float()
        return func(*args, **(kwargs or {}))


class Flops(Mode):
    """Counts by PyTorch's formulas. Its own counter imports Dynamo."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry

        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


class Census(Mode):
    """Counts matrix products, and finds the narrowest type that goes into one."""

    def __init__(self) -> None:
        super().__init__()
        self.products = 0
        self.narrowest: torch.dtype | None = None
        self._names: set[str] = set()

    @property
    def has_attention(self) -> bool:
        names = " ".join(self._names)
        return "attention" in names or ("softmax" in names and self.products > 1)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._names.add(func._opname)
        if _is_product(func):
            self.products += 1
            dtypes = [x.dtype for x in tensors(args) if x.is_floating_point()]
            dtypes += [self.narrowest] if self.narrowest else []
            self.narrowest = min(dtypes, key=lambda dtype: dtype.itemsize, default=None)
        return func(*args, **(kwargs or {}))


class Authorship(Census):
    """Finds out whether anything but PyTorch's operators wrote to a tensor that is then used.

    It compares each storage's checksum with the one that the last operator left. That sees a
    kernel however it is launched, and is not misled by one that is compiled and never called.
    """

    def __init__(self, given: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.only_pytorch = True
        self._sums = dict(self._checksums(list(given)))

    @staticmethod
    def _checksums(tree: Any) -> Iterable[tuple[int, int]]:
        for tensor in tensors(tree):
            plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
            if plain and tensor.layout == torch.strided and tensor.numel():
                storage = tensor.untyped_storage()
                word = torch.int32 if storage.nbytes() % 4 == 0 else torch.int8
                words = torch.empty(0, dtype=word, device=tensor.device).set_(storage)
                yield storage.data_ptr(), int(words.sum(dtype=word))

    def use(self, tree: Any) -> None:
        # Numbers reach operators as 0-d tensors that no operator has made.
        used = [x for x in tensors(tree) if x.dim() or x.is_cuda or x.data_ptr() in self._sums]
        if self.only_pytorch:
            self.only_pytorch = all(self._sums.get(at) == s for at, s in self._checksums(used))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in ("aten", "prim", "prims", "profiler"):
            self.only_pytorch = False
        if self.only_pytorch and not (func._opname == "lift_fresh" and args[0].numel() <= 16):
            self.use((args, kwargs))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.only_pytorch:  # batch norm writes to its statistics, and its schema does not say so
            written = func._schema.is_mutable or "batch_norm" in func._opname
            self._sums.update(self._checksums((result, (args, kwargs) if written else ())))
        return result

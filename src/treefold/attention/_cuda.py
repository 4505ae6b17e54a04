"""The GPU back end. PyTorch owns all memory, and nothing here waits for the device."""

import os
from dataclasses import replace
from functools import cache
from typing import Generic, TypeVar

import torch

from treefold.attention._call import Call, Gradients, aligned

try:
    from treefold._cuda import BackwardPass, Family, ForwardPass
except ModuleNotFoundError as error:
    raise RuntimeError(
        "q: is on a GPU, but treefold was built for the CPU only. "
        "Put nvcc on PATH and install it again."
    ) from error

FAMILY_VARIABLE = "TREEFOLD_KERNELS"
_AMPERE, _HOPPER = (8, 0), (9, 0)

_Pass = TypeVar("_Pass", ForwardPass, BackwardPass)


def forward(call: Call) -> None:
    call = _with_aligned_inputs(call)
    with torch.cuda.device(call.q.device):
        plan = _planned(ForwardPass, call)
        scratch = plan.allocate_scratch()
        plan.native.run(call.native(), *plan.addresses(scratch))


def backward(call: Call, gradients: Gradients) -> None:
    call = _with_aligned_inputs(call)
    with torch.cuda.device(call.q.device):
        plan = _planned(BackwardPass, call, call.deterministic)
        scratch = plan.allocate_scratch()
        plan.native.run(call.native(), gradients.native(), *plan.addresses(scratch))


def family(device: torch.device, dtype: torch.dtype) -> Family:
    """Which kernels run."""
    return _family(device, dtype, os.environ.get(FAMILY_VARIABLE, ""))


@cache
def _family(device: torch.device, dtype: torch.dtype, forced: str) -> Family:
    capability = torch.cuda.get_device_capability(device)
    if capability < _AMPERE:
        name = torch.cuda.get_device_name(device)
        raise ValueError(f"q: is on a {name}, but treefold needs an Ampere GPU or a newer one")
    if forced not in ("", "sm80"):
        raise ValueError(f"{FAMILY_VARIABLE}: must be sm80 or unset, not {forced!r}")
    on_wgmma = capability == _HOPPER and dtype != torch.float32 and not forced
    return Family.sm90 if on_wgmma else Family.sm80


class _Plan(Generic[_Pass]):
    """A pass, with its tables on the current device."""

    def __init__(self, native: _Pass) -> None:
        self.native: _Pass = native
        on_host = torch.empty(native.table_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        native.write_tables(on_host.data_ptr())
        self._tables = on_host.cuda(non_blocking=True)
        stream = torch.cuda.current_stream()
        self._uploaded = stream.record_event()
        self._streams = {stream.cuda_stream}

    def allocate_scratch(self) -> torch.Tensor:
        return self._tables.new_empty(self.native.scratch_bytes)

    def addresses(self, scratch: torch.Tensor) -> tuple[int, int, int]:
        """Of the tables, the scratch and the current stream, for which the tables are made safe."""
        stream = torch.cuda.current_stream()
        # A capture may not wait for outside work, and starts only when all of that is done.
        if stream.cuda_stream not in self._streams and not torch.cuda.is_current_stream_capturing():
            stream.wait_event(self._uploaded)
            self._tables.record_stream(stream)
            self._streams.add(stream.cuda_stream)
        return self._tables.data_ptr(), scratch.data_ptr(), stream.cuda_stream


def _planned(kind: type[_Pass], call: Call, *options: bool) -> _Plan[_Pass]:
    q = call.q
    kernels = family(q.device, q.dtype)
    key = kind, kernels, q.device, q.dtype, q.shape[1:], call.v.shape[1:], call.window, *options
    if key not in call.plans:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "forest: has no plan for this call yet, and a CUDA graph cannot upload one. "
                "Run the same call, and its backward pass, once before the capture."
            )
        call.plans[key] = _Plan(kind(kernels, call.forest, call.native(), call.window, *options))
    plan: _Plan[_Pass] = call.plans[key]
    return plan


def _with_aligned_inputs(call: Call) -> Call:
    return replace(
        call,
        q=aligned(call.q),
        k=aligned(call.k),
        v=aligned(call.v),
        context_k=None if call.context_k is None else aligned(call.context_k),
        context_v=None if call.context_v is None else aligned(call.context_v),
    )

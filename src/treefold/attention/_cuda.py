"""The GPU back end. PyTorch owns all memory, and nothing here waits for the device."""

from typing import Any

import torch

from treefold._cuda import BackwardPass, ForwardPass, MaskTables
from treefold._operators.cuda import family, uploaded
from treefold._operators.tensors import aligned
from treefold.attention._call import Call, Gradients


def forward(call: Call) -> None:
    _run(ForwardPass, call, (), ())


def backward(call: Call, gradients: Gradients) -> None:
    _run(BackwardPass, call, (call.deterministic,), (gradients.native(),))


def _run(
    kind: type[ForwardPass | BackwardPass],
    call: Call,
    options: tuple[Any, ...],
    arguments: tuple[Any, ...],
) -> None:
    _align_inputs(call)
    q, attention = call.q, call.native()
    kernels = family(q.device, q.dtype)
    with torch.cuda.device(index := q.get_device()):
        stream = torch.cuda.current_stream(index)
        mask = uploaded(
            call.plans,
            (MaskTables, call.mask),
            stream,
            lambda: MaskTables(call.forest, *call.mask),
        )
        plan = uploaded(
            call.plans,
            (kind, call.mask, kernels, q.dtype, q.shape[1:], call.v.shape[1:], options),
            stream,
            lambda: kind(kernels, call.forest, mask.native, attention, *options),
        )
        scratch = q.new_empty(plan.native.scratch_bytes, dtype=torch.uint8)
        device = mask.address(stream), plan.address(stream), scratch.data_ptr(), stream.cuda_stream
        plan.native.run(attention, *arguments, device)


def _align_inputs(call: Call) -> None:
    call.q, call.k, call.v = aligned(call.q), aligned(call.k), aligned(call.v)
    if call.context_k is not None and call.context_v is not None:
        call.context_k, call.context_v = aligned(call.context_k), aligned(call.context_v)

"""The delta rule's back end on a GPU. PyTorch owns all memory, and nothing here waits."""

from typing import Any

import torch

from treefold._cuda import DeltaPass
from treefold._operators import cuda
from treefold.recurrence._delta_call import Call, Gradients


def forward(call: Call) -> None:
    _run(call, backward=False)


def backward(call: Call, gradients: Gradients) -> None:
    _run(call, gradients.native(), call.deterministic, backward=True)


def _run(call: Call, *arguments: Any, backward: bool) -> None:
    q, rule = call.q, call.native(reads_gates=not backward)  # which finds them in `saved`
    family = cuda.family(q.device, q.dtype)
    with torch.cuda.device(index := q.get_device()):
        stream = torch.cuda.current_stream(index)
        plan = cuda.uploaded(
            call.plans,
            (DeltaPass, family, q.dtype, q.shape[1:], call.v.shape[1:], backward),
            stream,
            lambda: DeltaPass(family, call.stretches, rule, backward),
        )
        scratch = q.new_empty(plan.native.scratch_bytes, dtype=torch.uint8)
        run = plan.native.backward if backward else plan.native.forward
        run(rule, *arguments, (plan.address(stream), scratch.data_ptr(), stream.cuda_stream))

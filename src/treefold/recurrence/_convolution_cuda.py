"""The convolution's back end on a GPU. PyTorch owns all memory, and nothing here waits."""

import torch

from treefold import _core
from treefold._cuda import ConvolutionPass
from treefold._operators import cuda
from treefold.recurrence._convolution_call import Call


def forward(call: Call, results: _core.ConvolutionResults) -> None:
    with torch.cuda.device(call.x.device):
        stream = torch.cuda.current_stream()
        plan = _planned(call, stream, backward=False)
        plan.native.forward(call.native(), results, plan.address(stream), stream.cuda_stream)


def backward(call: Call, gradients: _core.ConvolutionGradients) -> None:
    with torch.cuda.device(call.x.device):
        stream = torch.cuda.current_stream()
        plan = _planned(call, stream, backward=True)
        scratch = call.x.new_empty(plan.native.scratch_bytes, dtype=torch.uint8)
        plan.native.backward(
            call.native(), gradients, plan.address(stream), scratch.data_ptr(), stream.cuda_stream
        )


def _planned(call: Call, stream: torch.cuda.Stream, backward: bool) -> cuda.Uploaded:
    cuda.family(call.x.device, call.x.dtype)  # one kernel serves both, but this refuses older cards
    return cuda.uploaded(
        call.planned.plans,
        (ConvolutionPass, call.x.dtype, call.taps.shape, backward),
        stream,
        lambda: ConvolutionPass(call.planned.stretches, call.native(), backward),
    )

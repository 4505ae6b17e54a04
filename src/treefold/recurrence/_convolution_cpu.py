"""The convolution's back end on the CPU."""

from treefold import _core
from treefold._operators import cpu
from treefold.recurrence._convolution_call import Call


def forward(call: Call, results: _core.ConvolutionResults) -> None:
    _kernel(call).forward(call.native(), results, *cpu.resources())


def backward(call: Call, gradients: _core.ConvolutionGradients) -> None:
    _kernel(call).backward(call.native(), gradients, *cpu.resources())


def _kernel(call: Call) -> _core.CpuConvolution:
    plans, key = call.planned.plans, (_core.CpuConvolution, call.width)
    if key not in plans:
        plans[key] = _core.CpuConvolution(call.planned.stretches, call.width)
    kernel: _core.CpuConvolution = plans[key]
    return kernel

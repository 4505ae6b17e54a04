"""The CPU back end. It is always deterministic."""

from typing import TypeVar

from treefold import _core
from treefold._operators import cpu
from treefold.attention._call import Call, Gradients

_Kernel = TypeVar("_Kernel", _core.CpuForward, _core.CpuBackward)


def forward(call: Call) -> None:
    _planned(_core.CpuForward, call).run(call.native(), *cpu.resources())


def backward(call: Call, gradients: Gradients) -> None:
    _planned(_core.CpuBackward, call).run(call.native(), gradients.native(), *cpu.resources())


def _planned(kind: type[_Kernel], call: Call) -> _Kernel:
    key = kind, call.mask
    if key not in call.plans:
        call.plans[key] = kind(call.forest, *call.mask)
    kernel: _Kernel = call.plans[key]
    return kernel

"""The CPU back end. It is always deterministic."""

from typing import TypeVar

import torch

from treefold import _core
from treefold.attention._call import Call, Gradients

INSTRUCTION_SET = _core.instruction_sets()[-1]

_Kernel = TypeVar("_Kernel", _core.CpuForward, _core.CpuBackward)


def forward(call: Call) -> None:
    _planned(_core.CpuForward, call).run(call.native(), INSTRUCTION_SET, torch.get_num_threads())


def backward(call: Call, gradients: Gradients) -> None:
    _planned(_core.CpuBackward, call).run(
        call.native(), gradients.native(), INSTRUCTION_SET, torch.get_num_threads()
    )


def _planned(kind: type[_Kernel], call: Call) -> _Kernel:
    key = kind, call.window
    if key not in call.plans:
        call.plans[key] = kind(call.forest, call.window)
    kernel: _Kernel = call.plans[key]
    return kernel

"""The delta rule's CPU back end. It is always deterministic."""

from treefold import _core
from treefold._operators import cpu
from treefold.recurrence._delta_call import Call, Gradients


def forward(call: Call) -> None:
    _core.delta_forward(call.stretches, call.native(), *cpu.resources())


def backward(call: Call, gradients: Gradients) -> None:
    _core.delta_backward(call.stretches, call.native(), gradients.native(), *cpu.resources())

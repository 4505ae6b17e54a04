"""What every CPU kernel runs with."""

import torch

from treefold import _core

INSTRUCTION_SET = _core.instruction_sets()[-1]


def resources() -> tuple[_core.InstructionSet, int]:
    """The last two arguments of a CPU kernel: its instruction set and its threads."""
    return INSTRUCTION_SET, torch.get_num_threads()

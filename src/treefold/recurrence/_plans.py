"""A forest's stretches (csrc/recurrence/stretches.h), and the states that cross its edges.

A table may have a context. The caller then gives the states `entering`, one for each of `entries`.
It may also name `exits`, the tokens after which it wants the states `leaving`.
"""

import ctypes
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from treefold import _core
from treefold._operators import checks, plans


@dataclass(slots=True)
class Planned:
    stretches: _core.Stretches
    tokens: int  # after the context
    entries: int  # the first forks
    exits: int  # the next forks
    forks: int
    plans: dict[Any, Any] = field(default_factory=dict)  # the back ends' own


def entries(table: Tensor) -> list[int]:
    """The context's tokens that have a child outside it, ascending."""
    check_lists(table, None)
    return look_up(table, None).stretches.entries


def look_up(table: Tensor, exits: Tensor | None) -> Planned:
    """Lives as long as the table. The arguments must have passed `check_lists`."""
    of_table = plans.look_up(table)
    key = Planned, b"" if exits is None else ctypes.string_at(exits.data_ptr(), exits.nbytes)
    if key not in of_table.plans:
        forest = of_table.forest
        stretches = _core.Stretches(forest, [] if exits is None else exits.tolist())
        tokens = forest.tokens - forest.context
        of_table.plans[key] = Planned(
            stretches, tokens, len(stretches.entries), stretches.exits, stretches.forks
        )
    planned: Planned = of_table.plans[key]
    return planned


def count(exits: Tensor | None) -> int:
    """The length of `leaving`, which tracing knows too."""
    return 0 if exits is None else exits.shape[0]


def check_lists(table: Tensor, exits: Tensor | None) -> None:
    checks.check_integers("table", table)
    if exits is not None:
        checks.check_integers("exits", exits)


def check_entering(
    entering: Tensor | None, planned: Planned, state: tuple[int, ...], dtype: torch.dtype
) -> None:
    """`state` is the shape of one state."""
    if entering is not None:
        checks.check_exactly("entering", entering, (planned.entries, *state), dtype)
    elif planned.entries > 0:
        raise ValueError(f"entering: is missing, but the forest has {planned.entries} entries")


def check_d_leaving(
    d_leaving: Tensor | None, planned: Planned, state: tuple[int, ...], dtype: torch.dtype
) -> None:
    """None stands for zeros."""
    if d_leaving is not None:
        checks.check_exactly("d_leaving", d_leaving, (planned.exits, *state), dtype)

"""Backward passes under DeepSpeed, whose engine scales them and reduces their gradients."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from treefold.models._undo import Change

_COUNT = "ds_grads_remaining"  # a module's inputs whose gradients are still to come

Pending = list[tuple[Any, int]]


class Engine:
    """Each piece is one of the engine's backward passes, as a micro-batch would be."""

    def __init__(self, engine: Any) -> None:
        self.own = engine
        self.group = engine.data_parallel_group

    def check(self) -> None:
        engine = self.own
        if engine.pipeline_parallelism or engine.mpu is not None or engine.has_moe_layers:
            raise ValueError("model: backward takes DeepSpeed with ZeRO and no other parallelism")

    def accumulating(self) -> AbstractContextManager[None]:
        """Where no pass is the last before the optimizer's step."""
        engine, name = self.own, "_is_gradient_accumulation_boundary"
        before = getattr(engine, name)  # None if the engine counts micro-batches itself
        return Change(lambda: setattr(engine, name, False), lambda: setattr(engine, name, before))

    def pending(self) -> Pending:
        """After a forward pass. ZeRO-3 lets a weight go when this count falls to 0."""
        return [(own, own[_COUNT]) for own in map(vars, self.own.modules()) if _COUNT in own]

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], pending: Pending) -> None:
        for own, count in pending:  # the pieces below have run since, and reset it
            own[_COUNT] = count
        self.own.backward(sum((x * dx).sum() for x, dx in zip(outputs, gradients, strict=True)))

    def loss_scale(self) -> Tensor:
        """By which the engine multiplies a loss in fp16."""
        scale: Tensor = self.own.scale(torch.ones((), requires_grad=True) + 0).detach()
        return scale

    def is_reached_by(self, loss: Tensor) -> bool:
        """Whether a backward pass from `loss` would get to the engine's parameters."""
        leaves, waiting, seen = set(), [loss.grad_fn], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [parent for parent, _ in node.next_functions]
                if isinstance(leaf := getattr(node, "variable", None), torch.nn.Parameter):
                    leaves.add(id(leaf))
        return bool(leaves) and not leaves.isdisjoint(map(id, self.own.parameters()))

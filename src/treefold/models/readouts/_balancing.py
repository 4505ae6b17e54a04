"""The balancing loss of a mixture of experts, as sums to which pieces and shared tokens add."""

from typing import Any

import torch
from torch import Tensor

from treefold.models._model import Model


class BalancingLoss:
    """experts * sum over experts of (share of choices) * (mean probability), over all layers."""

    def __init__(self, model: Model) -> None:
        self.top_k = getattr(model.causal_lm, "num_experts_per_tok", None) or getattr(
            model.config, "num_experts_per_tok", None
        )
        self.choices = self.probability = self.tokens = torch.zeros(())

    def add(self, outputs: Any, counts: Tensor) -> None:
        """Adds one forward pass, in which each token stands for `counts` of the batch's."""
        assert self.top_k is not None
        weight = counts.flatten().to(outputs.router_logits[0].device, torch.float32)
        for logits in outputs.router_logits:
            probability = logits.to(weight.device).flatten(0, -2).softmax(-1)
            chosen = probability.topk(self.top_k).indices.flatten()
            choices = weight.new_zeros(logits.shape[-1])
            choices.index_add_(0, chosen, weight.repeat_interleave(self.top_k))
            self.choices = self.choices + choices
            self.probability = self.probability + (probability.float() * weight[:, None]).sum(0)
            self.tokens = self.tokens + weight.sum()

    def shares(self, outputs: Any) -> Tensor:
        """Each token's part of `loss` for every row that holds it, once all have been added."""
        weight = len(self.choices) * self.choices / self.tokens.clamp(min=1) ** 2
        layers = (x.to(weight.device).flatten(0, -2).softmax(-1) for x in outputs.router_logits)
        return torch.stack([(x.float() * weight).sum(-1) for x in layers]).sum(0)

    def loss(self) -> Tensor:
        tokens = self.tokens.clamp(min=1)
        return len(self.choices) * (self.choices / tokens * (self.probability / tokens)).sum()


def is_usual_balancing(model: Model, outputs: Any, counts: Tensor) -> bool:
    """Whether `BalancingLoss` gives the loss that the model itself put in `outputs`."""
    balancing = BalancingLoss(model)
    routers = getattr(outputs, "router_logits", None)
    if not isinstance(balancing.top_k, int) or not isinstance(routers, tuple) or not routers:
        return False
    if not all(isinstance(x, Tensor) and x.shape[:-1].numel() == counts.numel() for x in routers):
        return False
    balancing.add(outputs, counts)
    return torch.allclose(balancing.loss().cpu(), outputs.aux_loss.float().cpu(), rtol=1e-5)

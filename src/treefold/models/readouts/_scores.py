"""Scores in the caller's layout."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Scores:
    """What `treefold.score` returns, on the model's device.

    Attributes:
        logprobs: [B, L] float32. Slot t is log p(token t | tokens before t); it is 0 at a row's
            first token, at padding and where `loss_mask` is false.
        entropy: of the same distributions, with the same zeros; None unless asked for.
        aux_loss: a mixture of experts' balancing loss, if its config sets `output_router_logits`.
        saving: the tokens in the batch's rows over the tokens computed; 1.0 if it ran unfolded.
    """

    logprobs: Tensor
    entropy: Tensor | None = None
    aux_loss: Tensor | None = None
    saving: float = 1.0


def scatter(values: Tensor, targets: Tensor, slots: Tensor, shape: tuple[int, int]) -> Tensor:
    """Zeros, but for the values of `targets` at the flat indices `slots`."""
    zeros = values.new_zeros(shape[0] * shape[1])
    picked = values.index_select(0, targets.to(values.device))
    return zeros.index_copy(0, slots.to(values.device), picked).view(shape)

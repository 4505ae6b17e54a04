"""Log-probs as a careful trainer computes them without treefold. Nothing here uses treefold."""

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

_LOGITS_PER_CHUNK = 2**27  # half a GiB in float32
_HEAD_TOLERANCE = 0.02  # of the largest logit; above bfloat16's rounding


def unfolded_logprobs(
    model: Any, ids: torch.Tensor, scored: torch.Tensor, images: dict[str, torch.Tensor]
) -> torch.Tensor:
    """The scored tokens' log-probs, row after row. Rows are padded on the right."""
    # No real token sees padding that follows it, and without a mask the fastest kernel runs.
    hidden = model.base_model(input_ids=ids, use_cache=False, **images)[0]
    if hasattr(model.base_model, "rope_deltas"):  # Qwen would add them to the next call's positions
        model.base_model.rope_deltas = None
    states, targets = hidden[:, :-1][scored[:, 1:]], ids[scored]

    def chunk(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return _logprobs(_logits(model, states).float(), targets)

    rows = max(1, _LOGITS_PER_CHUNK // model.config.get_text_config().vocab_size)
    chunks = zip(torch.split(states, rows), torch.split(targets, rows), strict=True)
    return torch.cat([checkpoint(chunk, *pair, use_reentrant=False) for pair in chunks])


@torch.no_grad()
def head_matches(model: Any, ids: torch.Tensor) -> bool:
    """Whether the chunked head gives the model's own logits."""
    expected = model(input_ids=ids, use_cache=False).logits
    found = _logits(model, model.base_model(input_ids=ids, use_cache=False)[0])
    return found.shape == expected.shape and not bool(
        (found - expected).abs().max() > _HEAD_TOLERANCE * expected.abs().max()
    )


def _logprobs(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if not logits.is_cpu:
        return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    # On a CPU, cross_entropy loses a peaked distribution's smallest terms. With a trained model
    # that moves gradients by 1e-4, which would be blamed on folding.
    return logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1)


def _logits(model: Any, states: torch.Tensor) -> torch.Tensor:
    config = model.config.get_text_config()
    logits: torch.Tensor = model.get_output_embeddings()(states)
    if scale := getattr(config, "logit_scale", None):  # Cohere
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):  # Granite
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
        logits = torch.tanh(logits / cap) * cap
    return logits

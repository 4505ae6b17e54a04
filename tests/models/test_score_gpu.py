import copy

import pytest
import torch
from tiny_models import build, gradients, pad, rollouts, row_by_row, weighted

import treefold


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "head_size", "reentrant"),
    [("qwen3", 128, False), ("qwen3", 64, True), ("gemma2", 64, False), ("gpt_oss", 64, False)],
)
def test_bf16_is_as_close_to_float32_as_the_unfolded_model(family, head_size, reentrant):
    settings = {"head_dim": head_size, "hidden_size": 64, "initializer_range": 0.1}
    if family == "gpt_oss":  # every expert is chosen, so that rounding cannot reroute a token
        settings |= {"num_experts_per_tok": 4, "experts_implementation": "eager"}
    model = build(family, torch.bfloat16, **settings).cuda().train()
    exact = copy.deepcopy(model).float()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ids, mask = (x.cuda() for x in pad(rollouts(unit=25), "left"))
    options = {"loss_mask": ids % 4 > 0, "temperature": torch.linspace(0.7, 1.3, len(ids))}

    def flatten(model, outputs):
        grads = gradients(model, weighted(*outputs)).values()
        return [*outputs, torch.cat([grad.float().flatten() for grad in grads])]

    scores = treefold.score(model, ids, mask, entropy=True, strict=True, **options)
    for ours, unfolded, right in zip(
        flatten(model, (scores.logprobs, scores.entropy)),
        flatten(model, row_by_row(model, ids, mask, **options)),
        flatten(exact, row_by_row(exact, ids, mask, **options)),
        strict=True,
    ):
        assert (ours - right).norm() < 1.5 * (unfolded - right).norm()

import copy

import pytest
import torch
from tiny_models import build, gradients, pad, rollouts, row_by_row
from updates import Loss, accumulated, group

import treefold

pytestmark = pytest.mark.gpu

SETTINGS = {"hidden_size": 64, "initializer_range": 0.1}


def flatten(grads):
    return torch.cat([grad.float().flatten() for grad in grads.values()])


@pytest.mark.parametrize(
    ("family", "head_size", "reentrant"), [("qwen3", 128, False), ("gemma2", 64, True)]
)
def test_bf16_is_as_close_to_float32_as_the_unfolded_model(family, head_size, reentrant):
    model = build(family, torch.bfloat16, head_dim=head_size, **SETTINGS).cuda().train()
    exact = copy.deepcopy(model).float()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    # Nested prefixes, and two short forks that are held together.
    forks = [[9] * 20 + row for first in (3, 4) for row in group(5, 4, 70, first)]
    ids, mask = (x.cuda() for x in pad([*rollouts(unit=50), *forks], "left"))
    loss, temperature = Loss(ids.shape, "cuda"), torch.linspace(0.7, 1.3, len(ids))

    options = {"entropy": True, "temperature": temperature, "strict": True}
    treefold.backward(model, loss, ids, mask, max_tokens=150, **options)
    ours = flatten(accumulated(model))
    unfolded, right = (
        flatten(gradients(m, loss.of(*row_by_row(m, ids, mask, temperature=temperature))))
        for m in (model, exact)
    )
    assert (ours - right).norm() < 1.5 * (unfolded - right).norm()


def test_peak_memory_does_not_grow_with_the_responses():
    model = build("qwen3", torch.bfloat16, head_dim=128, **SETTINGS).cuda().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    peaks = []
    for responses in (8, 8, 64):  # the first also allocates what libraries keep
        model.zero_grad()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        rows = group(1024, responses, 256)
        treefold.backward(model, lambda s, _: s.logprobs.sum(), rows, max_tokens=1024, strict=True)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[2] < 1.1 * peaks[1]

"""The head in float64, on whole logits; and what its tests share."""

import pytest
import torch

from treefold.head import _head
from treefold.head._chunk import Transform
from treefold.head._head import Targets, score_targets

PLAIN, CAPPED = Transform(), Transform(0.8, 5.0)

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def exact(logits, targets, transform=PLAIN):
    states, ids, temperature = (x.to(logits.device) for x in vars(targets).values())
    z = logits.double() * transform.scale
    if transform.cap is not None:
        z = transform.cap * (z / transform.cap).tanh()
    logprobs = (z[states] / temperature[:, None]).log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs.masked_fill(logprobs.isinf(), 0)).sum(-1)
    return logprobs.gather(1, ids[:, None])[:, 0], entropy


def ours(project, hidden, targets, vocabulary, transform=PLAIN, rows=3):
    """In chunks of `rows`, which is rounded down to a multiple of 128 if it is larger."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_head, "CPU_CHUNK_LOGITS", rows * vocabulary)
        patch.setattr(_head, "GPU_CHUNK_LOGITS", rows * vocabulary)
        patch.setattr(_head, "GPU_LINEAR_ROWS", 0)
        return score_targets(
            project, hidden, targets, vocabulary=vocabulary, transform=transform, entropy=True
        )


def random_targets(count, states, vocabulary, temperatures=(0.5, 1.0, 1.5)):
    return Targets(
        torch.randint(states, (count,)),
        torch.randint(vocabulary, (count,)),
        torch.tensor(temperatures)[torch.randint(len(temperatures), (count,))],
    )


def with_gradients(outputs, inputs, used=(0, 1)):
    """The outputs, and the gradients of a fixed random sum of them."""
    weights = torch.randn(2, len(outputs[0]), generator=torch.Generator().manual_seed(1))
    loss = sum((outputs[i] * weights[i].to(outputs[i].device)).sum() for i in used)
    return [*(x.detach() for x in outputs), *torch.autograd.grad(loss, inputs)]


def assert_close(actual, expected, rtol=1e-5, atol=3e-5):
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, check_dtype=False)

"""The chunked head against float64 maths on whole logits."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treefold.head import _head
from treefold.head._chunk import Transform
from treefold.head._head import Targets, score_targets

STATES, SIZE, VOCABULARY = 11, 8, 13


def run(layer, hidden, targets, transform=None, chunk=3):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_head, "CPU_CHUNK_LOGITS", chunk * VOCABULARY)
        transform = transform or Transform()
        return score_targets(
            layer, hidden, targets, vocabulary=VOCABULARY, transform=transform, entropy=True
        )


def problem(seed=0, count=30):
    torch.manual_seed(seed)
    targets = Targets(
        torch.randint(STATES, (count,)),
        torch.randint(1, VOCABULARY, (count,)),
        torch.randint(1, 4, (count,)) / 2,
    )
    return (
        torch.nn.Linear(SIZE, VOCABULARY),
        (3 * torch.randn(STATES, SIZE)).requires_grad_(),
        targets,
    )


def exact(logits, targets, transform):
    z = logits.double() * transform.scale
    if transform.cap is not None:
        z = transform.cap * (z / transform.cap).tanh()
    logprobs = (z[targets.states] / targets.temperature[:, None]).log_softmax(-1)
    return logprobs.gather(1, targets.ids[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


@settings(max_examples=60)
@given(
    st.integers(0, 999),
    st.integers(0, 40),
    st.integers(1, 40),
    st.builds(Transform, st.sampled_from([1, 0.3, 2.5]), st.sampled_from([None, 1.5])),
    st.sampled_from([[0], [1], [0, 1]]),
)
def test_values_and_gradients(seed, count, chunk, transform, used):
    layer, hidden, targets = problem(seed, count)
    weights = torch.randn(2, count)
    results = []
    for outputs in (
        run(layer, hidden, targets, transform, chunk),
        exact(layer(hidden), targets, transform),
    ):
        loss = sum((outputs[i] * weights[i]).sum() for i in used)
        grads = torch.autograd.grad(loss, [hidden, *layer.parameters()])
        results.append([x.float() for x in (*outputs, *grads)])
    torch.testing.assert_close(*results, rtol=1e-5, atol=3e-5)


def test_bf16_logits_are_reduced_in_float32():
    layer, hidden, targets = problem()
    logits = layer(hidden).detach().bfloat16()
    actual = run(lambda x: x, logits, targets)
    torch.testing.assert_close(actual, [x.float() for x in exact(logits, targets, Transform())])


def test_a_banned_token_gives_no_nan():
    layer, hidden, targets = problem()
    results = []
    for bias in (-torch.inf, -1e4):
        layer.bias.data[0] = bias
        outputs = run(layer, hidden, targets)
        results.append([*outputs, *torch.autograd.grad(sum(outputs).sum(), hidden)])
    torch.testing.assert_close(*results)


def test_only_needed_states_and_one_chunk_at_a_time():
    layer, hidden, _ = problem()
    states = torch.tensor([9, 1, 1, 4, 9, 2, 7, 0, 1])
    targets = Targets(states, torch.arange(9), torch.ones(9))
    seen = []

    def project(x):
        assert all(storage() is None for _, storage in seen)
        logits = layer(x)
        seen.append((x.shape[1], weakref.ref(logits.untyped_storage())))
        return logits

    outputs = run(project, hidden, targets, chunk=4)
    assert [count for count, _ in seen] == [4, 2]
    sum(outputs).sum().backward()
    assert [count for count, _ in seen] == [4, 2, 2, 4]
    assert all(storage() is None for _, storage in seen)

"""The passes over given logits, against float64."""

import pytest
import torch
from head_reference import (
    CAPPED,
    PLAIN,
    assert_close,
    exact,
    on_each_device,
    ours,
    random_targets,
    with_gradients,
)

from treefold import _core
from treefold._operators import cpu
from treefold.head._head import Targets

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
each_transform = pytest.mark.parametrize("transform", [PLAIN, CAPPED], ids=["plain", "capped"])


@pytest.fixture(params=[*_core.instruction_sets(), pytest.param("cuda", marks=pytest.mark.gpu)])
def processor(request, monkeypatch):
    """A device; the CPU comes once for each of its instruction sets."""
    torch.manual_seed(0)
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setattr(cpu, "INSTRUCTION_SET", request.param)
    return "cpu"


def scored(logits, targets, transform=PLAIN):
    logits = logits.detach().requires_grad_()
    outputs = ours(lambda x: x, logits, targets, logits.shape[1], transform, rows=128)
    return with_gradients(outputs, logits)


def check(logits, targets, transform=PLAIN, atol=1e-5):
    """Scores are as good as float32 allows, and the gradient is rounded once."""
    wide = logits.double().requires_grad_()
    *right_scores, right_gradient = with_gradients(exact(wide, targets, transform), wide)
    *scores, gradient = scored(logits, targets, transform)
    assert_close(scores, right_scores, rtol=2e-6, atol=1e-5)
    assert_close(gradient, right_gradient, torch.finfo(logits.dtype).eps / 2 + 1e-5, atol)
    # Most of a large vocabulary's gradient is far below any absolute tolerance.
    assert_close(gradient.double().abs().sum(1), right_gradient.abs().sum(1), 1e-2, 1e-4)


def one_temperature_a_state(count, states, vocabulary):
    targets = random_targets(count, states, vocabulary)
    return Targets(targets.states, targets.ids, 0.7 + targets.states % 3 * 0.3)


@each_dtype
@each_transform
def test_any_vocabulary_and_alignment(processor, dtype, transform):
    # With an odd vocabulary, 9 rows start at every offset from 16 bytes.
    for vocabulary in (1, 2, 7, 8, 9, 127, 511, 512, 513, 8191, 8192, 8201, 50257):
        logits = (3 * torch.randn(9, vocabulary)).to(processor, dtype)
        states = torch.arange(9).repeat(3)
        ids = torch.randint(vocabulary, (27,))
        ids[:9], ids[9:18] = 0, vocabulary - 1
        check(logits, Targets(states, ids, 0.7 + states % 3 * 0.3), transform)


@each_transform
def test_more_targets_than_threads_with_repeated_ids(processor, transform):
    logits = torch.randn(2, 300).to(processor)
    check(logits, one_temperature_a_state(1500, 2, 300), transform, atol=1e-4)


@each_dtype
@each_transform
def test_banned_tokens(processor, dtype, transform):
    logits = torch.randn(4, 9001).to(processor, dtype)
    logits[0, :-1] = logits[1, 1:] = logits[2, ::2] = -torch.inf
    logits[3, :8500] = torch.finfo(dtype).min
    check(
        logits, Targets(torch.arange(4), torch.tensor([9000, 0, 1, 8999]), torch.ones(4)), transform
    )


def test_a_banned_target_is_impossible(processor):
    logits = torch.tensor([[0.0, -torch.inf, 0.0]], device=processor)
    logprobs, entropy, gradient = scored(logits, Targets(*torch.tensor([[0], [1]]), torch.ones(1)))
    assert logprobs.item() == -torch.inf
    assert_close(entropy.cpu(), torch.tensor([2.0]).log())
    assert gradient.isfinite().all()


@pytest.mark.parametrize(("offset", "temperature"), [(1e5, 1.0), (-1e5, 1.0), (0, 0.05), (0, 1e4)])
def test_large_logits_and_extreme_temperatures(processor, offset, temperature):
    logits = (torch.randn(8, 3001) + offset).to(processor)
    check(logits, random_targets(8, 8, 3001, [temperature]), atol=1e-4)


def test_a_long_tail_beside_a_sure_token_is_not_lost(processor):
    logits = torch.full((1, 151936), -17.0, device=processor)  # each too small to change 1.0
    logits[0, 0] = 0
    check(logits, Targets(*torch.tensor([[0], [0]]), torch.ones(1)))


@each_transform
@pytest.mark.parametrize("column", [0, 700, 1000])
def test_nan_spoils_its_own_row_and_no_other(processor, transform, column):
    logits = torch.randn(3, 1001).to(processor)
    logits[1, column] = torch.nan
    targets = Targets(torch.arange(3), torch.tensor([5, 5, 5]), torch.ones(3))
    for result in scored(logits, targets, transform):
        assert result[1].isnan().all()
        assert result[::2].isfinite().all()


@on_each_device
def test_the_same_bits_on_every_run_and_with_any_threads(device):
    torch.manual_seed(0)
    logits, targets = torch.randn(16, 20001).to(device), random_targets(200, 16, 20001)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3, 4):
            torch.set_num_threads(count)
            results.append(scored(logits, targets))
    finally:
        torch.set_num_threads(threads)
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_chunk_of_more_than_2_to_the_31_logits():
    torch.manual_seed(0)
    rows, vocabulary = 16512, 131072
    layer = torch.nn.Linear(8, vocabulary, bias=False, device="cuda", dtype=torch.bfloat16)
    hidden = torch.randn(rows, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    targets = Targets(torch.arange(rows), torch.randint(vocabulary, (rows,)), torch.ones(rows))
    last = Targets(torch.arange(4), targets.ids[-4:], torch.ones(4))
    outputs = ours(layer.requires_grad_(False), hidden, targets, vocabulary, rows=rows)
    expected = with_gradients(exact(layer(hidden[-4:]), last), hidden)
    assert_close(with_gradients([x[-4:] for x in outputs], hidden), expected, 2e-2, 1e-2)

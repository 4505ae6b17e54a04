import torch

from treefold.cli._unfolded import _logprobs


def test_the_baseline_keeps_the_small_terms_of_a_peaked_distribution():
    logits = torch.full((1, 49152), -17.0)
    logits[0, 0] = 0
    expected = logits.double().log_softmax(1)[0, 0]
    assert abs(_logprobs(logits, torch.tensor([0])) - expected) < 1e-6

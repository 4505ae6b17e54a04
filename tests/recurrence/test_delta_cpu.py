"""What is particular to the delta rule's CPU kernel: instruction sets, threads, tiny gradients."""

from functools import partial

import pytest
import torch
from delta_reference import Batch, differentiate, in_pieces
from forests import assert_same_bits, random_runs, star

from treefold import _core
from treefold._operators import cpu
from treefold.recurrence import _delta_cpu, _delta_ops


@pytest.mark.parametrize("chosen", _core.instruction_sets(), ids=lambda chosen: chosen.name)
def test_each_instruction_set(chosen, monkeypatch):
    monkeypatch.setattr(cpu, "INSTRUCTION_SET", chosen)
    batch = Batch(star(70, [33, 2]), "cpu")
    batch.check(batch.inputs(sizes=(33, 47), normalize=True), normalize=True)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    batch = Batch(random_runs(0), "cpu")
    inputs = batch.inputs(heads=(2, 6), sizes=(16, 70))
    results = []
    for threads in 1, 2, 7, 50:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(differentiate(batch.delta_rule, inputs))
        assert_same_bits(results[-1], results[0])


def test_the_gradient_of_a_fast_decay_is_accurate_though_tiny():
    batch = Batch(star(70, [33, 2]), "cpu")
    inputs = batch.inputs()
    inputs["g"] -= 30
    batch.check(inputs)


@pytest.mark.usefixtures("deterministic")
def test_padding_as_for_a_gpu(monkeypatch):
    monkeypatch.setitem(_delta_ops._SIZE_STEP, "cpu", 8)
    batch = Batch([(-1, 40), (0, 9), (1, 6), (1, 3), (0, 30)], "cpu")
    batch.check(batch.inputs(sizes=(20, 13)), partial(in_pieces, batch, [1, 3]), correct=True)


def test_views_into_a_fused_tensor_are_not_copied(monkeypatch):
    calls = []
    monkeypatch.setattr(_delta_cpu, "forward", calls.append)
    batch = Batch(star(4, [3, 2]), "cpu")
    q, k, v = torch.zeros(9, 8, 16).split([2, 2, 4], 1)
    batch.delta_rule(q, k, v, *torch.zeros(2, 9, 4))
    (call,) = calls
    assert [x.data_ptr() for x in (call.q, call.k, call.v)] == [x.data_ptr() for x in (q, k, v)]

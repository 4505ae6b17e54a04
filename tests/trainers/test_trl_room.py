"""How a step spends memory: as given, or by that of a GPU, real or simulated."""

import collections
import gc
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import trl
from trl_runs import LONG_PROMPTS, assert_same, create, fresh_accelerate, prompts, save_model, train

from treefold.trainers.trl import _room
from treefold.trl import GRPOTrainer

WEIGHTS, PER_TOKEN = 10**6, 1000  # bytes
OPTIONS = LONG_PROMPTS | {"data": prompts(6, 40)}


@pytest.fixture(scope="module")
def stock(model, tmp_path_factory):
    with fresh_accelerate():
        return train(trl.GRPOTrainer, model, tmp_path_factory.mktemp("stock"), **OPTIONS)


def counting(steps):
    def setup(trainer):
        def count(_, args):
            if torch.is_grad_enabled():
                steps.setdefault(trainer.state.global_step, []).append(args[0].numel())

        trainer.model.get_input_embeddings().register_forward_pre_hook(count)

    return setup


def pieces_by_step(model, folder, stock, steps, **options):
    folded = train(GRPOTrainer, model, folder, setup=counting(steps), **OPTIONS, **options)
    assert_same(stock, folded)
    assert folded.trained == folded.distinct_tokens()
    return list(steps.values())


@pytest.mark.parametrize(("max_tokens", "largest"), [(1, 52), (60, 60), (1000, None)])
def test_max_tokens_sets_them(model, stock, tmp_path, max_tokens, largest):
    steps = pieces_by_step(model, tmp_path, stock, {}, arguments={"max_tokens": max_tokens})
    for sizes in steps:
        assert len(sizes) == 1 if largest is None else max(sizes) <= largest


def test_max_tokens_is_checked(model, tmp_path):
    with pytest.raises(ValueError, match=r"^max_tokens: must be at least 1"):
        create(GRPOTrainer, model, tmp_path, arguments={"max_tokens": 0})


def simulate(monkeypatch, steps, limit):
    """A card on which this process may take `limit(steps so far)` bytes. Returns its peak."""

    def peak(_=None):
        held = (sizes[0] + max(sizes[1:] or [0]) for sizes in steps.values())
        return WEIGHTS + PER_TOKEN * max(held, default=0)

    total = 10 * WEIGHTS
    card = {
        "mem_get_info": lambda _: (total - WEIGHTS, total),
        "get_per_process_memory_fraction": lambda _: limit(len(steps)) / total,
        "max_memory_allocated": peak,
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda _: WEIGHTS),
    }
    for name, function in card.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(_room, "_is_measurable", lambda _: True)
    return peak


@pytest.mark.parametrize(("limit", "grows"), [(10 * WEIGHTS, True), (1.11 * WEIGHTS, False)])
def test_they_grow_into_the_memory_that_this_process_may_take(
    model, stock, tmp_path, monkeypatch, limit, grows
):
    steps = {}
    peak = simulate(monkeypatch, steps, lambda _: limit)
    first, *later = pieces_by_step(model, tmp_path, stock, steps)
    assert len(first) > 1
    assert all((len(sizes) == 1) == grows for sizes in later)
    assert peak() <= limit


def test_steps_that_would_not_fit_run_unfolded(model, stock, tmp_path, monkeypatch):
    """As when the optimizer's state has taken what the first step had."""
    steps = {}
    simulate(monkeypatch, steps, lambda done: WEIGHTS + PER_TOKEN * (10 if done else 1000))
    folded = train(GRPOTrainer, model, tmp_path, setup=counting(steps), **OPTIONS)
    assert_same(stock, folded)
    assert [saving > 1 for saving in folded.logged("treefold/saving")] == [True, False, False]
    assert folded.warnings == [f"treefold runs GRPOTrainer unfolded: {_room.SHORTAGE}"]


def test_a_step_that_runs_out_of_memory_starts_again_unfolded(model, stock, tmp_path):
    def setup(trainer):
        def fail(*_):
            if trainer.model.lm_head.weight.grad is not None and not failures:
                failures.append(trainer.state.global_step)
                raise torch.OutOfMemoryError

        trainer.model.get_input_embeddings().register_forward_pre_hook(fail)

    failures = []
    folded = train(GRPOTrainer, model, tmp_path, setup=setup, **OPTIONS)
    assert_same(stock, folded)
    assert [saving > 1 for saving in folded.logged("treefold/saving")] == [False, True, True]
    assert folded.warnings == [f"treefold runs GRPOTrainer unfolded: {_room.SHORTAGE}"]


def test_the_failed_attempt_holds_no_memory_when_a_step_starts_again(model, tmp_path):
    def setup(trainer):
        def fail(_, args):
            if inputs:
                held.append(inputs[0]() is not None)
            else:
                inputs.append(weakref.ref(args[0]))
                raise torch.OutOfMemoryError

        def arm(*arguments, **options):
            trainer.model.model.norm.register_forward_pre_hook(fail)
            return fits(*arguments, **options)

        fits, trainer._fits = trainer._fits, arm

    inputs, held = [], []
    gc.disable()
    try:
        train(GRPOTrainer, model, tmp_path, setup=setup, **OPTIONS | {"max_steps": 1})
    finally:
        gc.enable()
    assert held == [False] * OPTIONS["gradient_accumulation_steps"]


@pytest.mark.gpu
@pytest.mark.parametrize(("room", "folds"), [(1.1, False), (5, True)])
def test_a_real_limit_that_stock_fits(tmp_path, room, folds):
    """Here a held prompt's keys and values take more than all of a stock row."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}
    sizes = {"hidden_size": 256, "num_hidden_layers": 24, "initializer_range": 0.02}
    model = save_model(tmp_path / "model", **heads, **sizes)
    options = {"data": prompts(2, 3000), "per_device_train_batch_size": 1, "use_cpu": False}
    options["learning_rate"] = 0.03
    gc.unfreeze()  # or what earlier tests left would count as stock's
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    stock = train(trl.GRPOTrainer, model, tmp_path, **options)
    stock.trainer.model.cpu()
    share = torch.cuda.max_memory_reserved() / torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(room * share, 1.0))
    try:
        folded = train(GRPOTrainer, model, tmp_path, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same(stock, folded)
    assert [saving > 1 for saving in folded.logged("treefold/saving")] == [folds] * 2
    assert (f"treefold runs GRPOTrainer unfolded: {_room.SHORTAGE}" in folded.warnings) != folds


@pytest.mark.parametrize(
    ("spare_layers", "arguments", "recomputed"),
    [(0.5, {}, 3), (2.5, {}, 2), (9, {}, 0), (9, {"max_tokens": 1000}, 4)],
)
def test_what_is_left_spares_layers_their_recomputation(
    tmp_path, monkeypatch, spare_layers, arguments, recomputed
):
    layer_bytes, passes = 10**9, collections.Counter()

    def setup(trainer):
        def count(*_):
            passes[trainer.state.global_step] += torch.is_grad_enabled()

        def allocated(_):
            is_forward = trainer.model.lm_head.weight.grad is None
            return is_forward * passes[trainer.state.global_step] * layer_bytes

        monkeypatch.setattr(torch.cuda, "memory_allocated", allocated)
        for layer in trainer.model.model.layers:
            layer.input_layernorm.register_forward_pre_hook(count)

    monkeypatch.setattr(_room, "_is_measurable", lambda _: True)
    monkeypatch.setattr(_room, "_free", lambda _: 2 * spare_layers * layer_bytes)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: PER_TOKEN)
    model = save_model(tmp_path / "model", num_hidden_layers=4)
    stock = train(trl.GRPOTrainer, model, tmp_path, **OPTIONS)
    folded = train(GRPOTrainer, model, tmp_path, setup=setup, arguments=arguments, **OPTIONS)
    assert_same(stock, folded)
    assert passes[1] == passes[2] == 4 + recomputed


def measured(monkeypatch, free, peak, gradients, tokens):
    """A room that has seen one step, and a function that makes jobs for it."""

    def job(tokens):
        model = SimpleNamespace(device=None, causal_lm=None)
        return SimpleNamespace(model=model, plan=SimpleNamespace(open_tokens=tokens))

    monkeypatch.setattr(_room, "_is_measurable", lambda _: True)
    monkeypatch.setattr(_room, "_free", lambda _: free)
    monkeypatch.setattr(torch.cuda, "memory_allocated", Mock(side_effect=[0, gradients]))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", Mock(side_effect=[0, peak]))
    room = _room.Room(None)
    with room.measuring(job(tokens), images=False):
        pass
    return room, job


def test_a_tiny_first_step_foretells_no_shortage(monkeypatch):
    room, job = measured(monkeypatch, free=70e9, peak=4e9, gradients=2e9, tokens=2)
    assert not room.lacks(job(5000), images=False)


def test_pieces_shrink_before_a_step_runs_unfolded(monkeypatch):
    room, job = measured(monkeypatch, free=20e9, peak=20e9, gradients=17.5e9, tokens=10_000)
    size = room.max_tokens(None, images=False, usual=9500, width=500)
    assert not room.lacks(job(size + 500), images=False)
    assert room.lacks(job(10_000), images=False)

"""Mistakes and failures in treefold.backward: the message, the gradients, and the model after."""

import copy

import pytest
import torch
from tiny_models import build, pad, rollouts
from updates import accumulated, assert_same_update, embedded_tokens

import treefold
from treefold.models.run._ledger import ledgers


def total(scores, rows):
    return scores.logprobs.sum()


def snapshot(model):
    return [
        {key: copy.copy(value) if isinstance(value, dict) else value for key, value in state}
        for state in (vars(owner).items() for owner in (model.config, *model.modules()))
    ]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("max_tokens", 8, "is 8, but row 3 has 9 tokens that it shares with no other row"),
        ("max_tokens", 0, "at least 1"),
        ("max_tokens", None, "integer"),
        ("loss_fn", None, "function"),
        ("entropy", 1, "True or False"),
        ("group", 2, "process group"),
        ("temperature", 0, "positive"),
    ],
)
def test_bad_input_is_named_and_never_reaches_the_model(name, value, message):
    model = build("qwen3")
    embedded = embedded_tokens(model)
    arguments = {"loss_fn": total, "input_ids": [[], *rollouts()], "max_tokens": 9, name: value}
    with pytest.raises((TypeError, ValueError), match=f"^{name}: .*{message}"):
        treefold.backward(model, **arguments)
    assert not embedded


def test_no_gradient_to_get():
    model = build("qwen3")
    with torch.no_grad(), pytest.raises(ValueError, match=r"^model: has no gradient"):
        treefold.backward(model, total, rollouts(), max_tokens=9)
    with pytest.raises(ValueError, match=r"^model: has no gradient"):
        treefold.backward(model.requires_grad_(False), total, rollouts(), max_tokens=9)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda scores, _: scores.logprobs.sum(1), "scalar, not a tensor of shape"),
        (lambda scores, _: scores.logprobs.sum().item(), "scalar tensor, not float"),
        (lambda scores, _: None, "scalar tensor, not NoneType"),
        (lambda scores, _: scores.logprobs.sum().detach(), "without a gradient"),
    ],
)
def test_loss_that_is_no_scalar_leaves_the_gradients_alone(loss_fn, message):
    model = build("qwen3")
    with pytest.raises((TypeError, ValueError), match=f"^loss_fn: .*{message}") as raised:
        treefold.backward(model, loss_fn, rollouts(), max_tokens=9)
    assert not accumulated(model)
    assert not hasattr(raised.value, "__notes__")
    assert_same_update(model, *pad(rollouts()), max_tokens=9)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["loss_fn", "forward", "backward"])
def test_failure_in_the_middle_says_so_and_leaves_the_model_usable(where, error):
    model, losses = build("qwen3").train(), []
    model.gradient_checkpointing_enable()

    def fail(here):
        if here == where and len(losses) == 2:
            losses.append(None)
            raise error("planted")

    def loss_fn(scores, rows):
        fail("loss_fn")
        losses.append(None)
        return total(scores, rows)

    model.model.layers[1].register_forward_hook(lambda *_: fail("forward"))
    model.model.layers[1].mlp.up_proj.weight.register_hook(lambda _: fail("backward"))
    treefold.score(model, [[1]])
    before = snapshot(model)
    with pytest.raises(error, match="planted") as raised:
        treefold.backward(model, loss_fn, rollouts(), max_tokens=9)
    assert "zero_grad()" in raised.value.__notes__[0]
    assert snapshot(model) == before
    assert_same_update(model, *pad(rollouts()), max_tokens=9)
    assert snapshot(model) == before


def test_nothing_stays_held():
    held_before = set(ledgers)
    treefold.backward(build("qwen3"), total, rollouts(), max_tokens=9)
    assert set(ledgers) <= held_before

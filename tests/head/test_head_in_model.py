"""The head as `treefold.score` reaches it."""

import pytest
import torch
import transformers
from head_reference import assert_close, on_each_device

import treefold
from treefold.head import _any_layer

ROWS = [[1, 2, 3, 4], [1, 2, 5, 6]]


def build(device="cpu"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    config = transformers.Qwen3Config(
        num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(device).train()


def gradients(model, logprobs):
    return torch.autograd.grad(logprobs.sum(), list(model.parameters()))


def unfolded(model):
    ids = torch.tensor(ROWS, device=model.device)
    return model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])


@on_each_device
def test_an_ordinary_model_has_a_plain_layer(device, monkeypatch):
    monkeypatch.delattr(_any_layer, "score_chunks")
    model = build(device)
    logprobs = treefold.score(model, ROWS, strict=True).logprobs
    assert_close(gradients(model, logprobs), gradients(model, unfolded(model)), atol=1e-4)


def test_the_model_is_usable_while_an_error_from_a_checkpointed_layer_is_held():
    model = build()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = gradients(model, treefold.score(model, ROWS).logprobs)

    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    hook = model.model.layers[0].mlp.register_forward_hook(fail)
    with hook, pytest.raises(torch.OutOfMemoryError) as held:
        treefold.score(model, ROWS)
    assert_close(gradients(model, treefold.score(model, ROWS).logprobs), expected)
    held.match("no room")

"""Whatever is done to a model between calls, a result is exact or its refusal names a cause."""

import copy
import random
import re
import warnings

import peft
import pytest
import torch
from test_spot import ScaledByIndex
from tiny_models import assert_same_gradients, build, gradients, pad, row_by_row
from torch import nn
from updates import Loss, accumulated, group

import treefold


class BatchStatistics(nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True) if self.training else x


class Gain(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(value))

    def forward(self, x):
        return x * self.gain


def after_a_layer(hook):
    return lambda model, draw: draw.choice(model.model.layers).register_forward_hook(hook)


def after_an_mlp(make):
    def change(model, draw):
        layer = draw.choice(model.model.layers)
        layer.mlp = nn.Sequential(layer.mlp, make(draw)).train(model.training)

    return change


def move_weights(model, draw):
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)


def add_adapter(model, draw):
    if not hasattr(model, "peft_config"):
        targets = ["q_proj", draw.choice(["o_proj", "lm_head"])]
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, r=2)
        peft.inject_adapter_in_model(config, model).train(model.training)


def scale_logits(model, draw):
    factor, always = draw.uniform(1.2, 2), draw.random() < 0.5

    def scale(module, _, outputs):
        outputs.logits = outputs.logits * (factor if always or module.training else 1)

    model.register_forward_hook(scale)


def scale_attention(model, draw):
    model.model.layers[-1].self_attn.scaling *= draw.uniform(0.5, 2)


def remove_hooks(model, draw):
    for module in (model, model.lm_head, *model.model.layers):
        module._forward_hooks.clear()


# A model with only these must go on folding.
HARMLESS = {
    "mode": lambda model, _: model.train(not model.training),
    "weights": move_weights,
    "adapter": add_adapter,
    "attention scale": scale_attention,
    "eager attention": lambda model, _: model.set_attn_implementation("eager"),
    "checkpointing": lambda model, _: model.gradient_checkpointing_enable(),
    "steering": after_a_layer(lambda _, __, x: x + 0.1),
    "gain": after_an_mlp(lambda draw: Gain(draw.uniform(0.5, 2))),
    "head hook": lambda model, _: model.lm_head.register_forward_hook(lambda _, __, x: x.sin()),
    "logit scale": scale_logits,
    "no hooks": remove_hooks,
}
HARMFUL = {
    "token shift": after_a_layer(lambda _, __, x: x + 0.3 * nn.functional.pad(x, (0, 0, 1, -1))),
    "statistics": after_an_mlp(lambda _: BatchStatistics()),
    "index": after_an_mlp(lambda draw: ScaledByIndex(nn.Identity(), draw.randrange(24, 60))),
}


def update(model, draw, ids, mask, strict):
    loss = Loss(ids.shape)
    model.zero_grad()
    if draw.random() < 0.5:
        return treefold.backward(model, loss, ids, mask, max_tokens=110, strict=strict)
    total = loss.of(treefold.score(model, ids, mask, strict=strict).logprobs, None)
    total.backward()
    return total.detach()


@pytest.mark.parametrize("seed", range(12))
def test_exact_or_refused_with_a_cause(seed):
    draw, harmed = random.Random(seed), False
    model = build(draw.choice(["llama", "qwen3_moe", "qwen3_5_text"])).train(seed % 2 == 0)
    for name in draw.choices([*HARMLESS, *HARMFUL], k=6):
        (HARMLESS | HARMFUL)[name](model, draw)
        harmed |= name in HARMFUL
        ids, mask = pad(group(draw.randrange(30, 45), 3, 20, first=draw.randrange(3, 90)))
        reference, refusal = copy.deepcopy(model), None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "treefold runs .* unfolded")
            try:
                total = update(model, draw, ids, mask, strict=not harmed or draw.random() < 0.3)
            except ValueError as error:
                refusal = str(error)
        if refusal is not None:
            assert harmed, refusal
            assert re.search(r"cannot be folded: .*model\.layers\.\d", refusal), refusal
            continue
        reference.zero_grad()
        expected = Loss(ids.shape).of(row_by_row(reference, ids, mask)[0], None)
        torch.testing.assert_close(total, expected.detach(), rtol=1e-4, atol=1e-3)
        assert_same_gradients(accumulated(model), gradients(reference, expected))

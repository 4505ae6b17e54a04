"""Hybrids in the Transformers that veRL pins, whose layers reach their mixers in other ways."""

import functools

import peft
import pytest
import torch
from tiny_models import HYBRIDS, assert_matches, build, pad, rollouts
from updates import assert_same_update

import treefold


def assert_folds(family):
    model, (ids, mask) = build(family), pad(rollouts())
    assert_matches(model, treefold.score(model, ids, mask, entropy=True, strict=True), ids, mask)
    model.train().gradient_checkpointing_enable()
    assert_same_update(model, ids, mask, 9, build(family))


@pytest.mark.parametrize("family", sorted(HYBRIDS.keys() - {"nemotron_h"}))
def test_score_and_backward(family):
    assert_folds(family)


def test_nemotron_h_folds_only_where_its_own_scan_is_right(monkeypatch):
    """Without mamba-ssm, this release's results change with the size of a chunk."""
    model = build("nemotron_h", chunk_size=128)
    with pytest.raises(ValueError, match="differ from its unfolded"):
        treefold.score(model, rollouts(), strict=True)

    kind = type(model.model.layers[0].mixer)

    @functools.wraps(kind.torch_forward)
    def in_one_chunk(layer, *args):
        layer.chunk_size = 128
        return in_one_chunk.__wrapped__(layer, *args)

    monkeypatch.setattr(kind, "torch_forward", in_one_chunk)
    assert_folds("nemotron_h")


def test_adapter_on_a_convolution_is_not_skipped():
    model = build("qwen3_5_text")
    config = peft.LoraConfig(
        target_modules=["conv1d"], r=model.model.layers[0].linear_attn.conv_dim
    )
    with torch.no_grad(), pytest.raises(ValueError, match="mixes tokens"):
        treefold.score(peft.get_peft_model(model, config), rollouts(), strict=True)

"""Liger's patches: its forward, and its Triton kernels for norms, rotation and activation."""

import importlib.util
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from tiny_models import assert_same_gradients, build, gradients, pad, rollouts, row_by_row, weighted

import treefold

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("liger_kernel") is None, reason="needs liger-kernel"
)
ONLY_THE_FORWARD = {"rope": False, "rms_norm": False, "swiglu": False}


def check(family, device, patches, **settings):
    """Against the same model before it was patched."""
    import liger_kernel.transformers as liger

    model = build(family, **settings).to(device).train()
    ids, mask = (x.to(device) for x in pad(rollouts(unit=1), "left"))
    expected = row_by_row(model, ids, mask)
    expected_gradients = gradients(model, weighted(*expected))
    treefold.score(model, ids, mask)  # a verdict from before the patches must do no harm
    model.gradient_checkpointing_enable()
    with mock.patch.dict(vars(sys.modules[type(model).__module__])):  # Liger writes to it
        getattr(liger, f"apply_liger_kernel_to_{family.removesuffix('_text')}")(
            model=model, **patches
        )
        assert "liger" in model.forward.__module__
        for keep in (False, True):
            options = {"entropy": True, "strict": True, "keep_attention": keep}
            scores = treefold.score(model, ids, mask, **options)
            actual = scores.logprobs, scores.entropy
            torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5)
            assert_same_gradients(gradients(model, weighted(*actual)), expected_gradients)
    return scores


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama", "mistral", "qwen3_moe"])
def test_replaced_forward(family):
    check(family, "cpu", ONLY_THE_FORWARD)


def test_replaced_forward_of_a_hybrid():
    check("qwen3_5_text", "cpu", ONLY_THE_FORWARD)


def test_replaced_forward_keeps_the_cap():
    check("gemma2", "cpu", {"rope": False, "rms_norm": False, "geglu": False})


def test_replaced_forward_keeps_the_balancing_loss():
    actual = check("qwen3_moe", "cpu", ONLY_THE_FORWARD, output_router_logits=True).aux_loss
    ids, mask = pad(rollouts(unit=1))
    expected = build("qwen3_moe", output_router_logits=True)(ids, mask).aux_loss
    torch.testing.assert_close(actual, expected)


def test_rotation_in_tritons_interpreter():
    # Triton reads the variable when a kernel is defined, so this takes a process of its own.
    subprocess.run(
        [sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


@pytest.mark.gpu
def test_kernels_on_the_gpu():
    check("qwen3", "cuda", {}, head_dim=64)


if __name__ == "__main__":
    # The interpreter cannot run the other kernels; this is the one that depends on positions.
    check("qwen3", "cpu", ONLY_THE_FORWARD | {"rope": True}, num_hidden_layers=1)

"""A fault of the machine is never blamed on the model, nor remembered against it."""

import importlib

import pytest
from tiny_models import assert_matches, build, pad, rollouts

import treefold


@pytest.mark.filterwarnings("error:treefold")
@pytest.mark.parametrize(
    ("family", "kernel"),
    [
        ("qwen3", "attention._cpu.forward"),
        ("qwen3", "_core.head_forward"),
        ("qwen3_5_text", "recurrence._delta_cpu.forward"),
        ("lfm2", "recurrence._convolution_cpu.forward"),
    ],
)
def test_an_old_driver(monkeypatch, family, kernel):
    def fail(*_):
        raise RuntimeError("CUDA: CUDA driver version is insufficient for CUDA runtime version")

    model, batch = build(family), pad(rollouts())
    module, name = kernel.rsplit(".", 1)
    with monkeypatch.context() as patch:
        patch.setattr(importlib.import_module(f"treefold.{module}"), name, fail)
        with pytest.raises(RuntimeError, match=r"^treefold's GPU kernels .* driver .* Update it"):
            treefold.score(model, *batch)
    assert_matches(model, treefold.score(model, *batch, entropy=True, strict=True), *batch)

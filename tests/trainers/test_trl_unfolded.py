"""What cannot be folded runs as in TRL, after one message that names it."""

import inspect
import re
import subprocess
import sys

import peft
import pytest
import torch
import trl
from trl_runs import (
    assert_folds_alike,
    assert_same,
    both,
    create,
    save_model,
    train,
)

from treefold.models import TOKEN_TYPES
from treefold.trainers.trl import _obstacles, _rows
from treefold.trl import GRPOTrainer


def assert_unfolded(cause, model, folder, **options):
    stock, folded = both(model, folder, **options)
    assert_same(stock, folded)
    [warning] = folded.warnings
    assert cause in warning
    assert folded.logged("treefold/saving") == [1, 1]


def test_dropout_that_is_not_to_be_shared(tmp_path):
    arguments = {"peft_config": peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1)}
    model, options = save_model(tmp_path / "model"), {"num_iterations": 2}
    stock = train(trl.GRPOTrainer, model, tmp_path, arguments=arguments, **options)
    arguments["share_dropout"] = False
    unfolded = train(GRPOTrainer, model, tmp_path, arguments=arguments, **options)
    assert_same(stock, unfolded)
    [warning] = unfolded.warnings
    assert "disable_dropout=True" in warning


def test_neftune(tmp_path):
    model = save_model(tmp_path / "model")
    assert_unfolded("neftune_noise_alpha", model, tmp_path, neftune_noise_alpha=5.0)


def test_a_model_that_has_an_unknown_mixer(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = save_model(tmp_path / "model", "minimax", **layers)
    assert_unfolded("mixes tokens", model, tmp_path, beta=0.1)


def test_an_optimizer_that_steps_in_the_backward_pass_is_named(tmp_path):
    with pytest.warns(UserWarning, match="treefold.*LOMO"):
        create(GRPOTrainer, save_model(tmp_path / "model"), tmp_path, optim="lomo")


def test_ligers_loss_is_named(tmp_path):
    """scripts/test also runs this with the oldest TRL, which has such a loss of its own."""
    kind = GRPOTrainer
    if not hasattr(kind, "compute_liger_loss"):
        kind = type("Older", (kind,), {"compute_liger_loss": None})
    with pytest.warns(UserWarning, match="treefold.*use_liger_kernel replaces the loss"):
        create(kind, save_model(tmp_path / "model"), tmp_path, use_liger_kernel=True)


@pytest.mark.skipif(hasattr(GRPOTrainer, "compute_liger_loss"), reason="Liger replaces the loss")
def test_liger_folds_where_it_leaves_the_loss_alone(tmp_path):
    kernels = dict.fromkeys(("rope", "rms_norm", "swiglu"), False)  # which need a GPU
    options = {"use_liger_kernel": True, "liger_kernel_config": kernels}
    assert_folds_alike(save_model(tmp_path / "model"), tmp_path, **options)


def test_candidate_sets_from_vllm_are_named():
    assert "top_p" in _obstacles.in_batch({"sampling_mask": torch.zeros(2, 3, 4)})


def test_every_input_that_trl_hands_the_model_is_looked_for():
    source = inspect.getsource(trl.GRPOTrainer._compute_loss)
    call = source.split("self._get_per_token_logps_and_entropies(")[1].split("\n\n")[0]
    names = re.findall(r'inputs\.get\("(\w+)"\)', call)
    assert "pixel_values" in names
    read = {*_rows.IMAGE_INPUTS, *_rows.IMAGE_COUNTS, *TOKEN_TYPES}
    assert all(name in read or _obstacles.in_batch({name: torch.zeros(1)}) for name in names)


def test_versions_outside_the_tested_range(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.9.2")
    with pytest.raises(ImportError, match=r"tested with TRL 1\.10 to 1\.20, not 1\.9\.2"):
        _obstacles.check_version()
    monkeypatch.setattr(trl, "__version__", "2.0.0.dev0")
    with pytest.warns(UserWarning, match=r"not 2\.0\.0"):
        _obstacles.check_version()


def test_without_trl_the_import_says_how_to_get_it():
    code = "import sys; sys.modules['trl'] = None; import treefold; treefold.trl"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'treefold[trl]'" in result.stderr

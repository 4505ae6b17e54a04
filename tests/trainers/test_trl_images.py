"""TRL's trainer with images, and real generation."""

import os
import runpy
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from PIL import Image
from trl_runs import assert_folds_alike, assert_same, both, train

from treefold.trl import GRPOTrainer

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "trl_grpo_images.py"))
QUESTION = [{"role": "user", "content": "which colour " * 4}]


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    EXAMPLE["build_model"]().save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def pictures(*colours):
    return [Image.new("RGB", (32, 32), colour) for colour in colours]


def options(prompt=QUESTION, **columns):
    return {
        "data": datasets.Dataset.from_dict({"prompt": [prompt] * 4, **columns}),
        "arguments": {"processing_class": EXAMPLE["build_processor"](), "rollout_func": None},
        "generation_kwargs": {"suppress_tokens": [EXAMPLE["WORDS"].index("<image>")]},
        **{"beta": 0.1, "max_completion_length": 4},
    }


@pytest.mark.usefixtures("on_each_device")
def test_rows_with_the_same_ids_and_different_images(model, tmp_path):
    images = [pictures("red"), pictures("blue"), pictures("red", "white"), pictures("red")]
    _, folded = assert_folds_alike(model, tmp_path, num_iterations=2, **options(images=images))
    assert min(folded.logged("treefold/saving")) > 3


@pytest.mark.usefixtures("on_each_device")
def test_whole_groups_keep_their_images(model, tmp_path):
    """With one step for each generation, the order of the rows changes nothing."""
    settings = options(images=[pictures("red"), pictures("blue", "lime")] * 2)
    shuffled = train(GRPOTrainer, model, tmp_path, **settings, max_steps=1)
    settings["arguments"]["keep_groups"] = True
    kept = train(GRPOTrainer, model, tmp_path, **settings, max_steps=1)
    assert_same(shuffled, kept, ignoring=("entropy", "kl"))


def test_the_same_model_folds_on_text(model, tmp_path):
    prompt = [{"role": "user", "content": [{"type": "text", "text": "which colour " * 12}]}]
    stock, folded = assert_folds_alike(model, tmp_path, **options(prompt))
    assert folded.trained < stock.trained / 2


def test_the_example_learns_from_the_pixels(tmp_path):
    *steps, _ = EXAMPLE["train"](str(tmp_path), steps=25).state.log_history
    assert steps[0]["reward"] < 0.4
    assert steps[-1]["reward"] > 0.8  # a model that did not look would get a third
    assert min(step["treefold/saving"] for step in steps) > 10


@pytest.mark.skipif(
    not os.environ.get("TREEFOLD_TEST_PRETRAINED"), reason="downloads a model; needs torchvision"
)
def test_pretrained_smolvlm_takes_stock_s_step(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    images = [Image.radial_gradient("L").convert("RGB"), *pictures("red")]
    prompt = [{"role": "user", "content": "Describe the picture."}]
    stock, folded = both(
        name,
        tmp_path,
        data=datasets.Dataset.from_dict({"prompt": [prompt] * 2, "image": images}),
        arguments={"processing_class": processor, "rollout_func": None},
        model_init_kwargs={"dtype": torch.float32},
        **{"max_steps": 1, "max_completion_length": 8, "learning_rate": 0.01},
    )
    assert_same(stock, folded, tolerance=1e-4)
    assert folded.warnings == []
    assert folded.logged("treefold/saving")[0] > 3

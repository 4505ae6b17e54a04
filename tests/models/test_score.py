"""Layouts, masks, temperatures, pieces and bad input."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import (
    VOCABULARY,
    assert_matches,
    build,
    gradients,
    pad,
    record_calls,
    rollouts,
    row_by_row,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from updates import embedded_tokens

import treefold
from treefold.head import _head

FORESTS = st.lists(st.lists(st.integers(0, 2), max_size=7), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def shared_model():
    return build("qwen3")


@settings(max_examples=30)
@given(FORESTS, st.sampled_from(["left", "right"]), st.integers(0, 2**16))
def test_any_forest_mask_and_temperature(shared_model, rows, side, seed):
    ids, mask = pad([*rows, [0, 1, 2, 1]], side, value=-100)
    generator = torch.Generator().manual_seed(seed)
    options = {
        "loss_mask": torch.rand(ids.shape, generator=generator) < 0.7,
        "temperature": torch.randint(1, 4, (len(ids),), generator=generator) / 2,
    }
    scores = treefold.score(shared_model, ids, mask, entropy=True, strict=True, **options)
    assert_matches(shared_model, scores, ids, mask, **options)


def test_two_targets_are_scored_from_one_state():
    model, ids = build("qwen3"), torch.tensor([[1, 2, 3], [1, 2, 4]])
    treefold.score(model, ids)
    projected = record_calls(model.lm_head)
    scores = treefold.score(model, ids, loss_mask=[[0, 0, 1], [0, 0, 1]])
    assert projected[-1] == (1, 1, 32)
    after_two = model(ids[:1, :2]).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(scores.logprobs[:, 2], after_two[3:5])
    assert not scores.logprobs[:, :2].any()
    assert scores.entropy is None


def test_the_mask_decides_what_is_padding():
    model = build("qwen3", pad_token_id=2)
    ids = torch.tensor([[2, 2, 5, 6, 2, 2], [5, 6, 2, 7, 2, 2], [2, 5, 2, 6, 2, 2]])
    mask = torch.tensor([[0, 0, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0]])
    scores = treefold.score(model, ids, mask, entropy=True)
    assert scores.logprobs[0, 4] < 0
    assert scores.logprobs[0, 5] == 0
    assert_matches(model, scores, ids, mask)


def test_ragged_rows_are_scored_as_if_padded_on_the_right(shared_model):
    rows = [*rollouts(), []]
    keep = [[token % 2 for token in row] for row in rows]
    expected = treefold.score(shared_model, *pad(rows), loss_mask=pad(keep)[0]).logprobs
    for convert in (list, np.array, torch.tensor):
        for loss_mask in ([convert(row) for row in keep], pad(keep)[0]):
            actual = treefold.score(shared_model, map(convert, rows), loss_mask=loss_mask)
            assert torch.equal(actual.logprobs, expected)


@pytest.mark.filterwarnings("ignore:treefold runs")
@pytest.mark.parametrize("family", ["qwen3", "bloom"])
@pytest.mark.parametrize(
    ("rows", "options", "shape"),
    [
        ([[1, 2, 3], [1, 2, 4]], {"loss_mask": torch.zeros(2, 3)}, (2, 3)),
        ([[1, 2, 3]], {"attention_mask": torch.zeros(1, 3)}, (1, 3)),
        ([[1], [2]], {}, (2, 1)),
        ([[], []], {}, (2, 0)),
        ([], {}, (0, 0)),
    ],
)
def test_nothing_to_score_gives_zero_gradients(family, rows, options, shape):
    model = build(family)
    scores = treefold.score(model, rows, entropy=True, **options)
    assert scores.logprobs.shape == scores.entropy.shape == shape
    assert not scores.logprobs.any()
    grads = gradients(model, scores.logprobs.sum() + scores.entropy.sum())
    assert len(grads) == len(list(model.parameters()))
    assert not any(grad.any() for grad in grads.values())


def test_a_text_model_takes_no_images(shared_model):
    with pytest.raises(TypeError, match="pixel_values"):
        treefold.score(shared_model, [[1, 2]], pixel_values=torch.zeros(1, 3, 4, 4))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
@pytest.mark.usefixtures("without_spot_check")  # which runs a row with the model's own attention
def test_no_square_mask_and_no_batch_of_logits(family, monkeypatch):
    monkeypatch.setattr(_head, "CPU_CHUNK_LOGITS", 50 * 1000)
    model = build(family, vocab_size=1000, **{"n_positions": 700} if family == "gpt2" else {})
    rows = rollouts(unit=100)
    tokens = len(treefold.pack(rows).input_ids)
    with Largest() as largest:
        scores = treefold.score(model, rows, entropy=True, strict=True)
        (scores.logprobs + scores.entropy).sum().backward()
    assert tokens > 1000
    assert tokens < largest.elements <= tokens * 128


@pytest.mark.filterwarnings("ignore:treefold runs")
@pytest.mark.parametrize("family", ["qwen3", "bloom"])
@pytest.mark.parametrize("max_tokens", [21, 30, 45, 1000])
@torch.inference_mode()
def test_max_tokens_bounds_every_call(family, max_tokens):
    model, (ids, mask) = build(family), pad([*rollouts(), [], *rollouts(unit=2)], "left")
    embedded = embedded_tokens(model)
    temperature = torch.linspace(0.5, 2, len(ids))
    scores = treefold.score(
        model, ids, mask, entropy=True, temperature=temperature, max_tokens=max_tokens
    )
    assert max(embedded) <= max_tokens
    assert_matches(model, scores, ids, mask, temperature=temperature)


def test_max_tokens_keeps_scattered_groups_together():
    model = build("qwen3").requires_grad_(False)
    embedded = embedded_tokens(model)
    rows = [[prompt] * 10 + [response] * 2 for response in range(4) for prompt in (5, 6, 7)]
    treefold.score(model, rows, max_tokens=31)
    assert embedded == [18] * 3


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_balancing_loss_counts_a_shared_token_once_a_row(family):
    model, (ids, mask) = build(family, output_router_logits=True), pad(rollouts())
    expected = model(input_ids=ids, attention_mask=mask).aux_loss
    actual = treefold.score(model, ids, mask, loss_mask=ids % 2, strict=True).aux_loss
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradients(model, actual), gradients(model, expected))
    with torch.no_grad():
        torch.testing.assert_close(treefold.score(model, ids, mask, max_tokens=21).aux_loss, actual)
    assert treefold.score(model, [[]]).aux_loss == 0


def test_balancing_loss_of_an_unfolded_model():
    ids, mask = pad(rollouts())
    model = build("qwen3_moe", output_router_logits=True, head_dim=520)
    with pytest.warns(UserWarning, match="unfolded"):
        actual = treefold.score(model, ids, mask).aux_loss
    torch.testing.assert_close(actual, model(input_ids=ids, attention_mask=mask).aux_loss)


IDS = torch.tensor([[1, 2, 3], [1, 2, 4]])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input_ids", [[1], [2, VOCABULARY]], "row 1 holds 97 at column 1"),
        ("input_ids", -IDS, "row 0 holds -1"),
        ("input_ids", IDS.float(), "integers"),
        ("input_ids", [[1, 2.5]], "2.5"),
        ("input_ids", IDS[0], "shape"),
        ("input_ids", [1, 2, 3], "row 0"),
        ("input_ids", "text", "str"),
        ("input_ids", [[1], [1] * 33], "row 1 has 33 tokens"),
        ("attention_mask", torch.ones(2, 4), "shape"),
        ("attention_mask", IDS, "not 0 or 1"),
        ("loss_mask", torch.ones(2, 2), "shape"),
        ("loss_mask", [[1, 1, 1], [1]], "shape"),
        ("loss_mask", IDS / 4, "not 0 or 1"),
        ("loss_mask", True, "bool"),
        ("temperature", 0, "positive"),
        ("temperature", 1e-60, "positive"),
        ("temperature", [1, float("nan")], "nan"),
        ("temperature", torch.ones(3), "2 rows"),
        ("temperature", torch.ones(2, requires_grad=True), "gradient"),
        ("temperature", "1", "number"),
        ("temperature", None, "number"),
        ("entropy", "no", "True or False"),
        ("max_tokens", 0, "at least 1"),
        ("max_tokens", 8.5, "integer"),
        ("max_tokens", 100, "no_grad"),
        ("model", "gpt2", "str"),
        ("model", torch.nn.Linear(1, 1), "Linear"),
    ],
)
def test_bad_input_is_named_and_never_reaches_the_model(name, value, message):
    model = build("gpt2")
    embedded = record_calls(model.get_input_embeddings())
    with pytest.raises((TypeError, ValueError), match=f"^{name}: .*{message}"):
        treefold.score(**{"model": model, "input_ids": IDS, name: value})
    assert not embedded


def test_model_without_a_head(shared_model):
    with pytest.raises(TypeError, match=r"^model: .*not Qwen3Model"):
        treefold.score(shared_model.model, IDS)


@torch.no_grad()
def test_unshared_stretch_longer_than_max_tokens(shared_model):
    with pytest.raises(ValueError, match=r"^max_tokens: is 2, but row 2 has 3 tokens that it"):
        treefold.score(shared_model, [[1], [], [1, 2, 3, 4]], max_tokens=2)


def test_vocabulary_of_two():
    model = build("qwen3", vocab_size=2, eos_token_id=1)
    ids, mask = pad([[0, 1, 1, 0], [0, 1, 0]])
    scores = treefold.score(model, ids, mask, strict=True)
    torch.testing.assert_close(scores.logprobs, row_by_row(model, ids, mask)[0])


def test_import_does_not_load_transformers():
    code = "import sys, treefold; treefold.score; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

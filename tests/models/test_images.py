"""Rows with images fold to what the model gives each of them alone."""

import random
import warnings

import peft
import pytest
import torch
import transformers
from tiny_models import assert_same_gradients, gradients, weighted
from tiny_vision import FAMILIES, IMAGE, RELATIVES, build, count_encoded, process, row_by_row
from updates import Loss, accumulated, embedded_tokens

import treefold
from treefold.models.plan import _pieces

# Equal ids with other pixels, and equal pixels in another grid; several images; none; a later turn;
# an image behind different text; an image twice in a row; an empty row.
ROWS = [
    *("12A345678", "12A346789", "12B345678", "12a345678", "12A34B5C678", "12A34B5C679"),
    *("1234567", "9A345", "12A345678B12", "A1A2", ""),
]
DISTINCT = 4


def assert_exact(model, family, rows, logprobs, side="left"):
    expected = row_by_row(model, family, rows, side)
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=1e-4)
    if logprobs.requires_grad:
        ours = gradients(model, weighted(logprobs))
        assert_same_gradients(ours, gradients(model, weighted(expected)))
        return ours


def assert_same_update(model, family, rows, max_tokens, strict=True, **options):
    batch = process(family, rows)
    loss = Loss(batch["input_ids"].shape)
    model.zero_grad(set_to_none=True)
    total = treefold.backward(model, loss, **batch, max_tokens=max_tokens, strict=strict, **options)
    ours = accumulated(model)
    expected = loss.of(row_by_row(model, family, rows), None)
    torch.testing.assert_close(total, expected.detach(), rtol=1e-5, atol=1e-4)
    assert_same_gradients(ours, gradients(model, expected))


def distinct_tokens(family, rows):
    """Counted on the rows' symbols: a letter is an image of its own."""
    size = process(family, ["A"])["input_ids"].numel()
    prefixes = {row[: n + 1] for row in rows for n in range(len(row))}
    marks = {prefix[:-1] for prefix in prefixes if prefix[-1].isalpha()}
    return len(marks) + sum(size - 1 if prefix[-1].isalpha() else 1 for prefix in prefixes)


@pytest.mark.parametrize("family", FAMILIES | RELATIVES)
def test_folds_exactly_and_encodes_each_image_once(family):
    model, batch = build(family), process(family, ROWS)
    encoded, embedded = count_encoded(model, family), embedded_tokens(model)
    scores = treefold.score(model, **batch, strict=True)
    assert encoded == [DISTINCT]
    assert embedded == [distinct_tokens(family, ROWS)]
    assert scores.saving == pytest.approx(int(batch["attention_mask"].sum()) / embedded[0])
    reached = assert_exact(model, family, ROWS, scores.logprobs)
    assert any("vis" in name and grad.norm() > 0 for name, grad in reached.items())


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_share_their_images(family):
    model, batch = build(family).train(), process(family, ROWS)
    model.gradient_checkpointing_enable()
    encoded, embedded = count_encoded(model, family), embedded_tokens(model)
    with torch.no_grad():
        logprobs = treefold.score(model, **batch, max_tokens=18, strict=True).logprobs
        assert sum(encoded) == DISTINCT
        assert len(embedded) > 5
        assert max(embedded) <= 18
        assert_exact(model, family, ROWS, logprobs)
    assert_same_update(model, family, ROWS, max_tokens=18, keep_attention=True)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_random_batches(family, monkeypatch):
    monkeypatch.setattr(_pieces, "_HELD_IMAGE_TOKENS", 0)  # so that not all images are held
    model, rng = build(family), random.Random(0)
    for _ in range(6):
        rows = ["A1"]
        for _ in range(5):
            stem = rng.choice(rows)[: rng.randrange(6)]
            rows.append(stem + "".join(rng.choices("1212ABCa", k=rng.randrange(1, 4))))
        # Twice each, so that no row has tokens of its own, and any budget will do.
        assert_same_update(model, family, rows * 2, max_tokens=rng.randrange(2, 16))


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_adjacent_images(family):
    """Gemma sees from the first into the second, so rows that differ there share neither."""
    rows = ["1<AB>23456", "1<AC>23456", "1<AB>24567", "1<A>234567"]
    model = build(family)
    scores = treefold.score(model, **process(family, rows, "right"), strict=True)
    assert_exact(model, family, rows, scores.logprobs, "right")


def test_an_image_longer_than_the_window():
    model = build("gemma4", text={"sliding_window": 3})
    scores = treefold.score(model, **process("gemma4", ROWS), strict=True)
    assert_exact(model, "gemma4", ROWS, scores.logprobs)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_without_token_types_it_does_as_the_model_does(family):
    model, batch = build(family), process(family, ["12A345678", "12A346789"])
    batch = {name: x for name, x in batch.items() if "token_type" not in name}
    logits = model(**batch).logits[:, :-1].log_softmax(-1)
    expected = logits.gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    logprobs = treefold.score(model, **batch, strict=True).logprobs[:, 1:]
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_folds_in_bfloat16(family):
    model = build(family, torch.bfloat16)
    with torch.no_grad():
        logprobs = treefold.score(model, **process(family, ROWS), strict=True).logprobs
        exact = row_by_row(model.float(), family, ROWS)
    assert (logprobs - exact).abs().mean() < 8 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("targets", ["q_proj", "qkv"], ids=["text", "tower"])
def test_lora(targets):
    adapter = peft.LoraConfig(target_modules=[targets], init_lora_weights=False)
    model = peft.get_peft_model(build("qwen3_vl"), adapter)
    assert_same_update(model, "qwen3_vl", ROWS, max_tokens=18)


def test_compiled_layers():
    model = build("gemma3")
    for layer in model.model.language_model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    scores = treefold.score(model, **process("gemma3", ROWS), strict=True)
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        assert_exact(model, "gemma3", ROWS, scores.logprobs.detach())


def test_the_model_is_left_as_found():
    model = build("qwen3_vl")
    model.model.rope_deltas = deltas = torch.tensor([[5]])
    treefold.score(model, **process("qwen3_vl", ROWS), strict=True)
    assert model.model.rope_deltas is deltas
    assert "forward" not in vars(model.model.visual)


def assert_unfolded(model, family, cause, rows=ROWS, **changes):
    batch = process(family, rows) | changes
    with pytest.raises(ValueError, match=f"cannot be folded: .*{cause}"):
        treefold.score(model, **batch, strict=True)
    with pytest.warns(UserWarning, match=f"unfolded: .*{cause}"):
        scores = treefold.score(model, **batch)
    assert scores.saving == 1
    return scores.logprobs


def test_the_probe_finds_a_tower_that_mixes_images():
    model = build("llava")
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, x: x * len(x))
    assert_unfolded(model, "llava", "a probe with images")
    treefold.score(model, **process("llava", ["1234", "1235"]), strict=True)


@pytest.mark.parametrize("placeholder", range(3, 9))
def test_the_probe_takes_no_placeholder_for_a_word(placeholder):
    model = build("llava", text={"vocab_size": 9}, image_token_id=placeholder)
    ids, pixels = torch.tensor([[1, *[placeholder] * 4, 2]] * 2), torch.ones(2, 3, 8, 8)
    assert treefold.score(model, ids, pixel_values=pixels, strict=True).saving == 2


def test_the_probe_finds_another_mask_in_any_dtype(monkeypatch):
    home = transformers.models.gemma3.modeling_gemma3
    monkeypatch.setattr(home, "get_block_sequence_ids_for_mask", lambda x, device: x * 0 - 1)
    assert_unfolded(build("gemma3", torch.bfloat16), "gemma3", "with images, its attention mask")
    model = build("gemma3")
    assert_exact(model, "gemma3", ROWS, assert_unfolded(model, "gemma3", "mask"))
    assert_same_update(model, "gemma3", ROWS, max_tokens=64, strict=False)


@pytest.mark.parametrize("max_tokens", [None, 40])
def test_the_spot_check_covers_images(max_tokens):
    """The fault shows only in training mode, and `max_tokens` cuts the row far from its fork."""
    model, rows = build("llava").train(), [f"1A{'12345' * 12}{n}" for n in "12"]

    def fault(projector, _, x):
        is_folded = model.config._attn_implementation == "treefold"
        return x * 3 if projector.training and is_folded else x

    model.model.multi_modal_projector.register_forward_hook(fault)
    options = {"max_tokens": max_tokens, "strict": True}
    with torch.no_grad():
        treefold.score(model, **process("llava", ["12345" * 40] * 2), **options)
        with pytest.raises(ValueError, match="a spot check of row 0"):
            treefold.score(model, **process("llava", rows), **options)


def test_video_runs_unfolded_as_the_model_runs_it():
    model, batch = build("qwen2_5_vl"), process("qwen2_5_vl", ["12A345", "12A3467"])
    batch["input_ids"][batch["input_ids"] == IMAGE] = model.config.video_token_id
    batch["mm_token_type_ids"] *= 2
    batch["pixel_values_videos"] = batch.pop("pixel_values")
    batch["video_grid_thw"] = batch.pop("image_grid_thw")
    with pytest.warns(UserWarning, match="unfolded: .*pixel_values_videos"):
        logprobs = treefold.score(model, **batch).logprobs
    logits = model(**batch).logits[:, :-1].log_softmax(-1)
    expected = logits.gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    expected = expected * batch["attention_mask"][:, :-1]
    torch.testing.assert_close(logprobs[:, 1:], expected, rtol=0, atol=1e-4)

    loss = Loss(logprobs.shape)
    treefold.backward(model, loss, **batch, max_tokens=16)
    ours = accumulated(model)
    assert_same_gradients(ours, gradients(model, loss.of(logprobs, None)))


def test_inputs_that_differ_by_row_run_unfolded():
    model, rows = build("gemma3"), ROWS[:4]
    batch = process("gemma3", rows)
    types = batch["token_type_ids"].roll(1, 1)
    assert_unfolded(model, "gemma3", "not 1 at just the image", rows, token_type_ids=types)
    pixels = batch["pixel_values"].requires_grad_()
    assert_unfolded(model, "gemma3", "gradient", rows, pixel_values=pixels).sum().backward()
    assert pixels.grad.flatten(1).any(1).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_placeholders_must_match_the_pixels(family):
    model, batch = build(family), process(family, ["1A23", "1B23"])
    more, torn = batch["input_ids"].clone(), batch["input_ids"].clone()
    more[1, -1] = IMAGE
    torn[0, -1], torn[1, 2] = IMAGE, 5
    for ids, message in (more, "placeholders where the images"), (torn, "of row 0 are not whole"):
        with pytest.raises(ValueError, match=f"^input_ids: .*{message}"):
            treefold.score(model, **batch | {"input_ids": ids})


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"image_grid_thw": None}, ValueError),
        ({"image_grid_thw": torch.tensor([[1, 4, 4]])}, ValueError),
        ({"pixel_values": torch.zeros(1, 3, 8, 8)}, ValueError),
        ({"pixel_values": [[0.0] * 24] * 24}, TypeError),
        ({"mm_token_type_ids": torch.zeros(1, 3)}, ValueError),
        ({"temprature": 2.0}, TypeError),
        ({"labels": torch.zeros(1, 11)}, TypeError),
    ],
)
def test_bad_input_is_named(changes, error):
    with pytest.raises(error, match=f"^{next(iter(changes))}: "):
        treefold.score(build("qwen3_vl"), **process("qwen3_vl", ["1A23"]) | changes)


def test_a_placeholder_without_pixels_is_a_token_after_one_warning():
    model, ids = build("qwen3_vl"), torch.tensor([[5, IMAGE, 6, 7], [5, IMAGE, 6, 8]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        treefold.score(model, ids, strict=True)
        logprobs = treefold.score(model, ids, strict=True).logprobs
    (warning,) = [w for w in caught if "treefold" in str(w.message)]
    assert "without pixel_values" in str(warning.message)
    assert warning.filename == __file__
    expected = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    torch.testing.assert_close(logprobs[:, 1:], expected, rtol=0, atol=1e-4)

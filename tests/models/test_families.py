"""Which models fold, and that those which do not are caught and still right."""

import warnings

import peft
import pytest
import torch
import transformers
from tiny_models import EXACT, assert_matches, build, pad, record_calls, rollouts, row_by_row

import treefold

CAUSES = {
    "bloom": "attention interface",
    "mpt": "attention interface",
    "jamba": "mixes tokens",
    "llama4_text": "chunked",
    "minimax": "mixes tokens",
    "roberta": "differ from its unfolded",  # its positions start at 2
}
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def assert_unfolded(model, cause, rows=None):
    ids, mask = pad(rows or rollouts(), "left")
    with pytest.raises(ValueError, match=f"^model: .*{cause}"):
        treefold.score(model, ids, mask, strict=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        treefold.score(model, ids, mask)
        scores = treefold.score(model, ids, mask, entropy=True)
    (warning,) = [w for w in caught if "treefold" in str(w.message)]
    assert cause in str(warning.message)
    assert warning.filename == __file__
    if model.dtype == torch.float32 and not model.training:
        assert_matches(model, scores, ids, mask)


@pytest.mark.parametrize("family", EXACT)
def test_folds_exactly(family):
    model, (ids, mask) = build(family), pad(rollouts(), "left")
    embedded = record_calls(model.get_input_embeddings())
    scores = treefold.score(model, ids, mask, entropy=True, strict=True)
    assert embedded[-1] == (1, len(treefold.pack(ids, mask).input_ids))
    assert scores.aux_loss is None
    assert_matches(model, scores, ids, mask)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", EXACT)
def test_folds_in_half_precision(family, dtype):
    model = build(family, dtype)
    logprobs = treefold.score(model, rollouts(), strict=True).logprobs
    assert logprobs.dtype == torch.float32
    with torch.no_grad():
        exact, _ = row_by_row(model.float(), *pad(rollouts()))
    assert (logprobs - exact).abs().mean() < 8 * torch.finfo(dtype).eps


@DTYPES
@pytest.mark.parametrize("family", CAUSES)
def test_inexact_family_is_caught(family, dtype):
    assert_unfolded(build(family, dtype), CAUSES[family])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_follows_the_models_own_attention_on_capping(attention):
    if attention == "sdpa" and not transformers.Gemma2ForCausalLM._supports_sdpa:
        pytest.skip("this Transformers refuses sdpa for a model with a cap")
    model, (ids, mask) = build("gemma2", attention=attention), pad(rollouts())
    assert_matches(model, treefold.score(model, ids, mask, entropy=True, strict=True), ids, mask)


@pytest.mark.parametrize("family", ["mistral", "phimoe"])
def test_window_longer_than_the_probe(family):
    model, (ids, mask) = build(family, sliding_window=40), pad(rollouts(unit=12))
    assert_matches(model, treefold.score(model, ids, mask, entropy=True, strict=True), ids, mask)


class Shift(torch.nn.Module):
    def __init__(self, inner, weight):
        super().__init__()
        self.inner, self.weight = inner, weight

    def forward(self, x):
        return self.inner(x) + self.weight * torch.nn.functional.pad(x, (0, 0, 1, -1))


@DTYPES
@pytest.mark.parametrize("weight", [0.0, 1e-4, 1.0])
@pytest.mark.parametrize("layer", [0, 1])
def test_unknown_token_mixing_is_caught_however_weak(layer, weight, dtype):
    model = build("qwen3", dtype)
    treefold.score(model, rollouts(), strict=True)
    model.model.layers[layer].mlp = Shift(model.model.layers[layer].mlp, weight)
    assert_unfolded(model, f"model.layers.{layer}.mlp")


@DTYPES
def test_scaling_by_index_is_caught_before_it_has_any_effect(dtype):
    model = build("llama4_text", dtype, no_rope_layers=[0, 0])
    assert model.config.floor_scale > 1000
    assert_unfolded(model, "index")


def test_forward_replaced_after_the_probe_is_caught():
    model = build("qwen3")
    treefold.score(model, rollouts(), strict=True)
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: type(mlp).forward(mlp, x.cumsum(1))
    with pytest.raises(ValueError, match="cannot be folded"):
        treefold.score(model, rollouts(), strict=True)


def test_bidirectional_model_is_caught():
    assert_unfolded(build("qwen3", is_causal=False), "neither causal")


def test_unfolded_rows_share_a_call_unless_padding_would_change_them():
    model, (ids, mask) = build("bloom"), pad(rollouts())
    embedded = record_calls(model.get_input_embeddings())
    with pytest.warns(UserWarning, match="unfolded"):
        treefold.score(model, ids, mask)
    assert embedded[-1] == ids.shape

    model = build("qwen3")
    model.model.norm.register_forward_hook(lambda _, args, x: x + x.mean(1, keepdim=True))
    assert_unfolded(model, "mixes tokens")


def test_head_size_that_attention_refuses():
    assert_unfolded(build("qwen3", head_dim=520), "treefold.attention")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"attention_dropout": 0.1}),
        ("gpt2", {}),
        ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0}),
        ("opt", {"attention_dropout": 0.1}),
        ("opt", {"layerdrop": 0.1}),
        ("mixtral", {"router_jitter_noise": 0.1}),
    ],
)
def test_noise_unfolds_in_training_mode_only(family, settings):
    model = build(family, **settings)
    treefold.score(model, rollouts(), strict=True)
    assert_unfolded(model.train(), "dropout or noise")
    treefold.score(model.eval(), rollouts(), strict=True)


def test_dropout_turned_off_as_trainers_do():
    model, (ids, mask) = build("gpt2").train(), pad(rollouts())
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    assert_matches(model, treefold.score(model, ids, mask, entropy=True, strict=True), ids, mask)


def test_dropout_in_a_tower_that_text_skips():
    model = build("qwen3")
    model.tower = build("gpt2")
    treefold.score(model.train(), rollouts(), strict=True)


def test_prompt_tuning_is_caught():
    adapter = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert_unfolded(peft.get_peft_model(build("qwen3"), adapter).eval(), "virtual tokens")


def test_longrope_folds_unless_rows_lie_on_both_sides_of_its_switch():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = build("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    rows = rollouts()
    for side in ([r for r in rows if len(r) <= 16], [r for r in rows if len(r) > 16]):
        ids, mask = pad(side)
        scores = treefold.score(model, ids, mask, entropy=True, strict=True)
        assert_matches(model, scores, ids, mask)
    assert_unfolded(model, "rotary scaling")


def test_dynamic_rope_gives_each_row_its_own_scaling():
    rope = {"rope_type": "dynamic", "factor": 4.0}
    model = build("llama", rope_parameters=rope, max_position_embeddings=12)
    treefold.score(model, [row[:12] for row in rollouts()], strict=True)
    assert_unfolded(model, "rotary scaling", sorted(rollouts(), key=len))

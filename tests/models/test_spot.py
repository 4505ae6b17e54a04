"""The spot check finds what the probe cannot, blames no sound model, and costs little."""

import copy

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from tiny_models import HYBRIDS, assert_matches, build, pad, row_by_row
from torch import nn
from updates import assert_same_update, distinct_tokens, group, is_checking

import treefold

ROWS = group(40, 4, 25)
BATCH = pad(ROWS)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class ScaledByIndex(nn.Module):
    """From a token's `first` index on, which is beyond the probe's rows."""

    def __init__(self, inner, first=32, strength=1.0):
        super().__init__()
        self.inner, self.strength = inner, nn.Parameter(torch.full((2,), strength))
        self.register_buffer("table", (torch.arange(8192.0) - first).clamp(min=0).sqrt()[:, None])

    def forward(self, x):
        return self.inner(x) * (1 + self.table[: x.shape[1]] * self.strength.mean()).to(x)


def faulty(family="qwen3", dtype=torch.float32, **fault):
    model = build(family, dtype)
    attention = model.model.layers[1].self_attn
    attention.v_proj = ScaledByIndex(attention.v_proj, **fault).to(model.device).eval()
    return model


def checked_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: counts.append(args[0].numel()) if is_checking() else None
    )
    return counts


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("qwen3", torch.float32),
        ("qwen3", torch.bfloat16),
        ("qwen3_moe", torch.float32),
        ("qwen3_5_text", torch.float32),
    ],
    ids=str,
)
def test_a_mismatch_names_row_token_and_module(family, dtype):
    rows = group(80, 4, 25)
    rows[2].append(5)
    # The fault begins at index 81, and the sample moves the row by 16.
    named = (
        r"row 2 .* from token (6[5-9]|7\d) on.* model.layers.1.self_attn.v_proj \(ScaledByIndex\)"
    )
    model = faulty(family, dtype, first=80)
    for _ in range(2):  # no check is due in the second call
        with pytest.raises(ValueError, match=f"^model: .* spot check of {named}"):
            treefold.score(model, rows, strict=True)


def test_an_index_that_only_the_packed_batch_reaches():
    with pytest.raises(ValueError, match="spot check"):
        treefold.score(faulty(first=120), *BATCH, strict=True)


def test_after_a_mismatch_the_model_runs_unfolded_and_exactly():
    model = faulty()
    with pytest.warns(UserWarning, match="unfolded: a spot check") as warned:
        scores = treefold.score(model, *BATCH, entropy=True)
    assert_matches(model, scores, *BATCH)
    assert_same_update(model, *BATCH, max_tokens=70, strict=False)
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore:treefold runs")
@pytest.mark.parametrize("strict", [True, False])
def test_it_comes_before_the_loss_and_raises_where_rows_do_not_fit_unfolded(strict):
    model = faulty()
    with pytest.raises(ValueError, match="spot check"):
        treefold.backward(model, lambda *_: 1 / 0, *BATCH, max_tokens=60, strict=strict)
    assert all(p.grad is None for p in model.parameters())


def test_logits_that_depend_on_the_index_only_in_training_mode():
    def sharpen(module, _, outputs):
        if module.training:
            outputs.logits = outputs.logits * (1 + table[: outputs.logits.shape[1], None])

    model, table = build("qwen3"), torch.linspace(0, 9, 999)
    model.register_forward_hook(sharpen)
    treefold.score(model, *BATCH, strict=True)
    with pytest.warns(UserWarning, match="log-probs differ"):
        scores = treefold.score(model.train(), *BATCH, entropy=True)
    assert_matches(model, scores, *BATCH)


def test_a_fault_that_appears_once_the_weights_have_moved():
    model = faulty(strength=0.0)
    for _ in range(2):
        treefold.score(model, *BATCH, strict=True)
    model.model.layers[1].self_attn.v_proj.strength.data += 0.1
    with pytest.raises(ValueError, match="spot check"):
        treefold.score(model, *BATCH, strict=True)


def test_a_much_larger_batch_is_checked_at_once():
    model = faulty(first=200)
    treefold.score(model, *BATCH, strict=True)
    with pytest.raises(ValueError, match="spot check"):
        treefold.score(model, group(150, 4, 40), strict=True)


def test_the_switch(monkeypatch):
    monkeypatch.setenv("TREEFOLD_SPOT_CHECK", "0")
    scores = treefold.score(model := faulty(), *BATCH, strict=True)
    assert (scores.logprobs - row_by_row(model, *BATCH)[0]).abs().max() > 0.1
    monkeypatch.setenv("TREEFOLD_SPOT_CHECK", "no")
    with pytest.raises(ValueError, match=r"^TREEFOLD_SPOT_CHECK: must be 0 or 1"):
        treefold.score(model, *BATCH)


def test_it_leaves_buffers_and_the_random_state_alone():
    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.mT).mT + 1e-9 * torch.rand(())

    model = build("qwen3")
    model.model.norm = Norm(32)
    weights, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(ValueError, match=r"model.norm \(Norm\)"):
        treefold.score(model.train(), *BATCH, strict=True)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


@torch.no_grad()
def test_a_long_row_is_cut_to_max_tokens_and_gets_few_logits():
    model, logits = build("qwen3"), []
    model.lm_head.register_forward_hook(lambda _, __, x: logits.append(x.shape[:-1].numel()))
    counts = checked_tokens(model)
    treefold.score(model, [[1]])
    del counts[:], logits[:]
    treefold.score(model, group(190, 3, 180), loss_mask=torch.zeros(3, 370), max_tokens=200)
    assert 160 <= min(counts) <= max(counts) <= 200
    assert max(logits) <= 64


@torch.no_grad()
def test_a_hundred_calls_check_under_one_token_in_a_hundred():
    model = build("qwen3", torch.bfloat16, num_hidden_layers=1, sliding_window=None)
    rows = [row for first in range(3, 11) for row in group(128, 8, 64, first)]
    counts, (ids, mask), checked_in = checked_tokens(model), pad(rows), []
    for call in range(1, 101):
        before = len(counts)
        treefold.score(model, ids, mask, loss_mask=0 * mask, strict=True)
        checked_in += [call] * (len(counts) > before)
    assert checked_in == [1, 3, 9, 27, 81]
    assert sum(counts) < distinct_tokens(rows)  # the probe's included


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v3", *HYBRIDS])
def test_no_false_alarm_in_bfloat16(family):
    model = build(family, torch.bfloat16)
    treefold.score(model, [[1]])
    with torch.no_grad():
        assert treefold.score(model, *BATCH, strict=True).logprobs.isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"num_hidden_layers": 36}),
        ("qwen3_moe", {"num_hidden_layers": 12, "num_experts": 32, "num_experts_per_tok": 4}),
    ],
    ids=["36 layers", "experts"],
)
@torch.no_grad()
def test_a_deep_model_in_bfloat16_is_blamed_only_once_it_is_faulty(device, family, settings):
    width, unit = (1024, 256) if device == "cuda" else (64, 12)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 8}
    sizes |= {"moe_intermediate_size": width // 4, "initializer_range": 0.64 / width**0.5}
    with torch.device(device):
        model = build(family, torch.bfloat16, num_attention_heads=8, **sizes, **settings).train()
    counts = checked_tokens(model)
    for call in range(9 if device == "cuda" else 1):
        treefold.score(model, group(4 * unit, 8, unit, first=3 + call), strict=True)
    assert 5 * unit in counts  # a whole row ran unfolded

    model.model.norm = ScaledByIndex(model.model.norm, first=2 * unit).to(device)
    with pytest.raises(ValueError, match=r"spot check .* model.norm \(ScaledByIndex\)"):
        treefold.score(model, group(4 * unit, 8, unit), strict=True)


@pytest.mark.gpu
def test_scores_come_back_on_the_device_of_the_input():
    """As under a `device_map` whose first device is not its last."""
    model, reference = build("qwen3"), build("qwen3")
    for module in (*model.model.layers, model.model.norm, model.lm_head):
        add_hook_to_module(module, AlignDevicesHook("cuda:0", place_submodules=True))
    scores = treefold.score(model, *BATCH, entropy=True, strict=True)
    assert model.lm_head.weight.is_cuda
    expected = row_by_row(reference, *BATCH)
    torch.testing.assert_close((scores.logprobs, scores.entropy), expected, rtol=0, atol=1e-3)

    def loss(scores, _):
        assert scores.logprobs.is_cpu
        return scores.logprobs.sum()

    total = treefold.backward(model, loss, *BATCH, max_tokens=60, strict=True)
    torch.testing.assert_close(total, expected[0].sum().detach(), rtol=1e-4, atol=0)

"""Models with convolutions, delta nets or Mamba-2, against the same models run row by row."""

import inspect
import threading

import peft
import pytest
import torch
from tiny_models import (
    HYBRIDS,
    assert_matches,
    assert_same_gradients,
    build,
    build_with_vision,
    gradients,
    pad,
    rollouts,
    row_by_row,
    weighted,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from updates import assert_same_update, distinct_tokens, embedded_tokens, group, is_checking

import treefold
from treefold.models.mixers import _delta_rule

every_family = pytest.mark.parametrize("family", HYBRIDS)
every_mixer = pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1", "lfm2"])


def checkpointed(family, reentrant=False, **settings):
    model = build(family, **settings).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def assert_scores(model, rows):
    ids, mask = pad(rows, "left")
    embedded = embedded_tokens(model)
    scores = treefold.score(model, ids, mask, entropy=True, strict=True)
    assert embedded == [distinct_tokens(rows)]
    assert_matches(model, scores, ids, mask)


@every_family
def test_score(family):
    assert_scores(build(family), rollouts(unit=12))  # up to 72 tokens


@every_family
def test_backward_through_held_prefixes(family):
    model, rows = checkpointed(family), rollouts()
    embedded = embedded_tokens(model)
    assert_same_update(model, *pad(rows), 9, build(family), keep_attention=True)
    assert len(embedded) > 3
    assert sum(embedded) == distinct_tokens(rows)


@every_family
def test_half_precision(family):
    model = build(family, torch.bfloat16)
    with torch.no_grad():
        logprobs = treefold.score(model, rollouts(), strict=True).logprobs
        exact = row_by_row(model.float(), *pad(rollouts()))[0]
    assert (logprobs - exact).abs().mean() < 8 * torch.finfo(torch.bfloat16).eps


@every_mixer
@pytest.mark.parametrize("max_tokens", [2, 5])
def test_pieces_that_fork_from_several_pieces_shorter_than_the_convolution(family, max_tokens):
    stem = list(range(3, 14))
    rows = [[*stem[:length], 20 + length] for length in range(len(stem) + 1)]
    assert_same_update(checkpointed(family, reentrant=True), *pad(rows), max_tokens, build(family))


@every_mixer
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_after_other_calls(family, reentrant):
    model, reference = checkpointed(family, reentrant), build(family)
    batches = [pad(rollouts()), pad(rollouts()[::-1])]  # as many tokens, so a mix-up raises nothing
    loss = weighted(*(treefold.score(model, *batch, strict=True).logprobs for batch in batches))
    expected = weighted(*(row_by_row(reference, *batch)[0] for batch in batches))
    assert_same_gradients(gradients(model, loss), gradients(reference, expected))


def test_torchs_checkpoint_wrapper():
    model = build("qwen3_5_text")
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    assert_same_update(model, *pad(rollouts()), 9, build("qwen3_5_text"))


def test_unknown_reentrant_checkpointing_is_refused():
    model = build("lfm2")
    layer = model.model.layers[0]
    own = layer.forward
    layer.forward = lambda x, **kw: checkpoint(lambda x: own(x, **kw), x, use_reentrant=True)
    with pytest.raises(RuntimeError, match=r"^model: .*checkpointing other than"):
        treefold.score(model, rollouts(), strict=True)


@pytest.mark.parametrize("targets", ["all-linear", ["in_proj_b"], ["up_proj"]], ids=str)
def test_lora(targets):
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(checkpointed("qwen3_5_text"), config)
    assert_same_update(model, *pad(rollouts()), max_tokens=9)


def test_text_in_a_model_with_a_vision_tower():
    model = build_with_vision().train()
    assert_scores(model, rollouts())
    assert_same_update(model, *pad(rollouts()), max_tokens=9)


@every_mixer
def test_autocast_is_as_near_to_float32_as_the_models_own(family):
    rows = [row for first in range(3, 11) for row in group(20, 4, 8, first)]  # one is too noisy
    model, (ids, mask) = checkpointed(family), pad(rows)
    exact = gradients(model, row_by_row(model, ids, mask)[0].sum())
    with torch.autocast("cpu", torch.bfloat16):
        loss = row_by_row(model, ids, mask)[0].sum()
    theirs = gradients(model, loss)
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        treefold.backward(model, lambda s, _: s.logprobs.sum(), ids, max_tokens=20, strict=True)
    ours = {name: p.grad for name, p in model.named_parameters()}
    errors = [sum((g[name] - exact[name]).norm() for name in exact) for g in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1]


@every_mixer
def test_other_callers_pass_through_and_all_is_put_back(family):
    model, other, ids = build(family), build(family), torch.tensor(rollouts()[:1])
    expected, seen = other(ids, use_cache=False).logits, []
    treefold.score(model, rollouts(), strict=True)

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: seen.append(other(ids, use_cache=False).logits))
        thread.start()
        thread.join()

    home = inspect.getmodule(model)
    before = [dict(vars(owner)) for owner in (home, *model.modules())]
    with model.model.layers[0].register_forward_pre_hook(meanwhile):
        treefold.score(model, rollouts(), strict=True)
    assert {torch.equal(logits, expected) for logits in seen} == {True}
    assert [vars(owner) for owner in (home, *model.modules())] == before


def test_installed_kernels_are_never_called(monkeypatch):
    """In training mode, mamba-ssm's fused kernel would run the whole layer."""
    model, reference = build("nemotron_h").train(), build("nemotron_h")
    ids, mask = pad(rollouts())
    expected = row_by_row(reference, ids, mask)[0]
    home = inspect.getmodule(model)

    def only_in_checks(stock):  # which run the model unfolded too
        return lambda *args, **keywords: stock(*args, **keywords) if is_checking() else 1 / 0

    for name in ("mamba2_split_conv1d_scan_combined", "mamba2_chunk_scan", "causal_conv1d_fn"):
        monkeypatch.setattr(home, name, only_in_checks(getattr(home, name)))
    torch.testing.assert_close(treefold.score(model, ids, mask, strict=True).logprobs, expected)


@pytest.mark.parametrize("after", [0, 64])
def test_probe_sees_a_function_that_is_not_what_its_name_says(after, monkeypatch):
    model = build("qwen3_5_text")
    home = inspect.getmodule(model)
    stock = home.torch_chunk_gated_delta_rule

    def forgetful(q, k, v, g, **keywords):
        late = torch.arange(g.shape[1])[:, None] >= after
        return stock(q, k, v, g=g - late.float(), **keywords)

    monkeypatch.setattr(home, "torch_chunk_gated_delta_rule", forgetful)
    with pytest.raises(ValueError, match="held prefix" if after else r"differ .* by \S+$"):
        treefold.score(model, rollouts(), strict=True)


def test_probe_sees_a_state_that_is_not_handed_on(monkeypatch):
    model = build("qwen3_5_text", torch.bfloat16)

    monkeypatch.setattr(_delta_rule, "only", lambda states: states[0] * 0 if states else None)
    with pytest.raises(ValueError, match="held prefix"):
        treefold.score(model, rollouts(), strict=True)


def test_convolution_with_another_activation_is_named():
    with pytest.raises(ValueError, match="activation is gelu"):
        treefold.score(build("qwen3_5_text", hidden_act="gelu"), rollouts(), strict=True)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.seen[operator.name()] = args, result
        return result


def test_key_heads_are_not_repeated_where_another_method_counts_them():
    model = build("qwen3_next")
    treefold.score(model, [[1]])
    with Calls() as calls:
        treefold.score(model, rollouts(), strict=True)
    assert calls.seen["treefold::delta_rule"][0][0].shape[1] == model.config.linear_num_key_heads


def test_layer_whose_forward_needs_its_true_number_of_key_heads():
    model = build("qwen3_5_text")
    layer = model.model.layers[0].linear_attn

    class Scaled(type(layer)):
        def forward(self, *args, **keywords):
            return super().forward(*args, **keywords) / self.num_k_heads

    layer.__class__ = Scaled
    assert_scores(model, rollouts())


def test_delta_rule_reads_the_convolutions_output_in_place():
    model = build("qwen3_5_text")
    treefold.score(model, [[1]])
    with Calls() as calls:
        treefold.score(model, rollouts(), strict=True)
    convolved = calls.seen["treefold::convolution"][1][0].untyped_storage().data_ptr()
    q, k, v, *_ = calls.seen["treefold::delta_rule"][0]
    assert q.shape[1] == model.config.linear_num_key_heads < v.shape[1]
    assert {x.untyped_storage().data_ptr() for x in (q, k, v)} == {convolved}


@pytest.mark.parametrize(
    ("family", "how", "max_tokens"),
    [
        ("qwen3_5_text", "forward", None),
        ("qwen3_5_text", "with its checkpoint", 11),
        ("falcon_h1", "forward", 11),
    ],
)
@pytest.mark.usefixtures("compilable_checkpoints")
def test_one_compiled_graph_serves_every_layer_and_forest(family, how, max_tokens):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # may restart tracing
        graphs.append(graph)
        return compiled

    settings = {"layer_types": ["linear_attention"] * 2} if family == "qwen3_5_text" else {}
    model, reference = checkpointed(family, **settings), build(family, **settings)
    options = {"fullgraph": True, "dynamic": max_tokens is not None, "backend": backend}
    for number, layer in enumerate(model.model.layers):
        if how == "forward":
            layer.forward = torch.compile(layer.forward, **options)
        else:
            model.model.layers[number] = torch.compile(layer, **options)
    for rows in (rollouts(), rollouts()[::-1]):
        assert_same_update(model, *pad(rows), max_tokens or 1000, reference)
    assert len(graphs) == 1

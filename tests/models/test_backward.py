"""treefold.backward against one big unfolded batch."""

import gc
import inspect
import weakref

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import (
    EXACT,
    assert_matches,
    assert_same_gradients,
    build,
    gradients,
    pad,
    rollouts,
    row_by_row,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from updates import (
    Loss,
    accumulated,
    assert_same_update,
    distinct_tokens,
    embedded_tokens,
    group,
    is_checking,
)

import treefold
from treefold.attention import _cpu
from treefold.models.plan import Piece
from treefold.models.run._ledger import Ledger

CHECKPOINTING = pytest.mark.parametrize("reentrant", [None, False, True])


def training(family, reentrant, **settings):
    model = build(family, **settings).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def total(scores, rows):
    return scores.logprobs.sum()


@pytest.fixture(scope="module")
def counted_model():
    model = build("qwen2")  # one layer has a window
    return model, embedded_tokens(model)


@settings(max_examples=40)
@given(
    # Not the padding id, whose zero embedding makes every norm magnify rounding 1,000 times.
    st.lists(st.lists(st.integers(3, 4), max_size=9), min_size=1, max_size=10),
    st.integers(0, 3),
    st.sampled_from(["left", "right"]),
    st.integers(0, 2**16),
)
def test_any_forest_mask_and_temperature(counted_model, rows, slack, side, seed):
    model, embedded = counted_model
    rows = [*rows, [3, 4]]
    unshared = [
        distinct_tokens(rows) - distinct_tokens(rows[:n] + rows[n + 1 :]) for n in range(len(rows))
    ]
    max_tokens = max(1, *unshared) + slack
    ids, mask = pad(rows, side)
    generator = torch.Generator().manual_seed(seed)
    options = {
        "loss_mask": torch.rand(ids.shape, generator=generator) < 0.8,
        "temperature": torch.randint(1, 4, (len(rows),), generator=generator) / 2,
    }
    options["loss_mask"][-1] = True
    assert_same_update(model, ids, mask, max_tokens, **options)

    embedded.clear()
    treefold.backward(model, total, ids, mask, max_tokens=max_tokens)
    with torch.no_grad():
        scores = treefold.score(model, ids, mask, entropy=True, max_tokens=max_tokens, **options)
        assert sum(embedded) == 2 * distinct_tokens(rows)
        assert max(embedded) <= max_tokens
        assert_matches(model, scores, ids, mask, **options)


@pytest.mark.parametrize("family", EXACT)
def test_every_family_that_folds(family):
    assert_same_update(build(family), *pad(rollouts(), "left"), max_tokens=9)


@CHECKPOINTING
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
def test_checkpointing(family, reentrant):
    ids, mask = pad(rollouts())
    temperature = torch.linspace(0.5, 2, len(ids))
    assert_same_update(training(family, reentrant), ids, mask, 9, temperature=temperature)


@pytest.mark.parametrize("reentrant", [False, True])
def test_keep_attention_runs_the_kernel_once_a_layer_and_piece(reentrant, monkeypatch):
    model, (ids, mask) = training("qwen3", reentrant), pad(rollouts())
    loss, embedded = Loss(ids.shape), embedded_tokens(model)
    launches, forward = [], _cpu.forward
    monkeypatch.setattr(
        _cpu, "forward", lambda call: (forward(call), is_checking() or launches.append(None))
    )
    treefold.backward(model, loss, ids, mask, max_tokens=9, entropy=True, keep_attention=True)
    assert len(launches) == 2 * len(embedded) > 2
    ours = accumulated(model)
    assert_same_gradients(ours, gradients(model, loss.of(*row_by_row(model, ids, mask))))


def test_torchs_checkpoint_wrapper():
    model = build("qwen3").train()
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    assert_same_update(model, *pad(rollouts()), 9, reference=build("qwen3"))


@CHECKPOINTING
@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["down_proj"]},
        {"target_modules": ["k_proj"], "layers_to_transform": [1]},
        {"target_modules": ["lm_head"]},
    ],
)
def test_lora(adapter, reentrant):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **adapter)
    model = peft.get_peft_model(training("qwen3", reentrant), config).train()
    assert_same_update(model, *pad(rollouts()), max_tokens=9)


@CHECKPOINTING
def test_prompt_with_nothing_to_score_still_gets_its_gradient(reentrant):
    ids, mask = pad(group(prompt=20, responses=4, length=5))
    loss_mask = (torch.arange(25) > 21).expand_as(ids)
    assert_same_update(training("qwen3", reentrant), ids, mask, 10, loss_mask=loss_mask)


def test_scattered_groups_under_a_system_prompt():
    groups = [group(prompt=140, responses=4, length=60, first=first) for first in (3, 4)]
    rows = [[5] * 130 + rows[n] for n in range(4) for rows in groups]
    model = build("qwen3", num_hidden_layers=1)
    embedded = embedded_tokens(model)
    assert_same_update(model, *pad(rows), max_tokens=180)
    assert embedded[:7] == [130, 140, 180, 60, 140, 180, 60]


def test_first_words_shared_by_chance_take_no_call_of_their_own():
    rows = [[7] * 10 + [word] + row for word in (3, 4, 5) for row in group(1, 8, 4)]
    model = build("qwen3")
    embedded = embedded_tokens(model)
    assert_same_update(model, *pad(rows), max_tokens=16)
    assert embedded[:7] == [16] * 7


def test_nested_prefixes_do_not_deepen_the_call_stack():
    model, row = build("qwen3", num_hidden_layers=1), list(range(3, 83))
    embedded = embedded_tokens(model)
    depths = []
    model.model.register_forward_pre_hook(
        lambda *_: None if is_checking() else depths.append(len(inspect.stack(0)))
    )
    treefold.backward(model, total, [row, row], max_tokens=1)
    assert embedded == [1] * 80
    assert len(set(depths)) == 1
    ours = accumulated(model)
    assert_same_gradients(ours, gradients(model, row_by_row(model, *pad([row, row]))[0].sum()))


def test_gradients_accumulate_and_reach_the_losses_own_parameters():
    model, (ids, mask) = build("qwen3"), pad(rollouts())
    factor = torch.tensor(2.0, requires_grad=True)
    for _ in range(2):
        treefold.backward(model, lambda s, _: factor * s.logprobs.sum(), ids, mask, max_tokens=9)
    ours, expected = accumulated(model), row_by_row(model, ids, mask)[0].sum()
    torch.testing.assert_close(factor.grad, 2 * expected)
    assert_same_gradients(ours, gradients(model, 4 * expected))


@pytest.mark.parametrize("rows", [[], [[]], [[], [5], []]])
def test_nothing_to_score_gives_zero_gradients(rows):
    model, loss = build("qwen3"), Loss((len(rows), max(map(len, rows), default=0)))
    assert treefold.backward(model, loss, rows, max_tokens=1) == 0
    assert sorted(loss.seen) == list(range(len(rows)))
    assert all(not p.grad.any() for p in model.parameters())


def test_prefix_gradients_are_summed_in_float32():
    """In bf16, a sum of like terms stops growing at about 256 of them."""
    tokens, slot = treefold.pack([[1, 2, 3, 4]]), ("attention", 0, 0)
    above = Ledger(Piece(tokens, torch.zeros(0), held=True), None)
    below = Ledger(
        Piece(tokens, torch.zeros(0), 1, torch.arange(4), entries=(torch.zeros(0),)), above
    )
    above.leaving[slot] = [torch.ones(4, 1, 8, dtype=torch.bfloat16)]
    for _ in range(1001):
        below.hand_back(slot, [torch.ones(4, 1, 8)])
    assert (above.d_leaving[slot][0] == 1001).all()


def test_autocast():
    model, (ids, mask) = training("qwen3", reentrant=True), pad(rollouts())
    loss = Loss(ids.shape)
    with torch.autocast("cpu", torch.bfloat16):
        unfolded = loss.of(*row_by_row(model, ids, mask))
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            treefold.score(model, ids, mask, max_tokens=9)
        treefold.backward(model, loss, ids, mask, max_tokens=9, entropy=True, strict=True)
    ours, theirs = accumulated(model), gradients(model, unfolded)
    exact = gradients(model, loss.of(*row_by_row(model, ids, mask)))
    errors = [sum((g[name] - exact[name]).norm() for name in exact) for g in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.filterwarnings("ignore:treefold runs")
@pytest.mark.parametrize(
    ("family", "settings", "max_tokens"),
    [
        ("qwen3_moe", {}, 9),
        ("qwen3_moe", {}, 1000),
        ("mixtral", {}, 9),
        ("gpt_oss", {}, 9),
        ("qwen3_moe", {"head_dim": 520}, 40),
    ],
)
def test_shares_of_the_balancing_loss_add_up_to_the_batchs(family, settings, max_tokens):
    model = training(family, reentrant=False, output_router_logits=True, **settings)
    ids, mask = pad(rollouts())
    actual = treefold.backward(model, lambda s, _: s.aux_loss, ids, mask, max_tokens=max_tokens)
    ours, expected = accumulated(model), model(input_ids=ids, attention_mask=mask).aux_loss
    torch.testing.assert_close(actual, expected.detach())
    theirs = gradients(model, expected)
    assert not any(ours.pop(name).any() for name in ours.keys() - theirs.keys())
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("family", ["bloom", "jamba"])
def test_model_that_cannot_be_folded_runs_in_micro_batches(family):
    model, (ids, mask) = build(family), pad([*rollouts(), []], "left")
    with pytest.raises(ValueError, match="cannot be folded"):
        treefold.backward(model, total, ids, mask, max_tokens=40, strict=True)
    with pytest.warns(UserWarning, match="unfolded") as warned:
        assert_same_update(model, ids, mask, 40, strict=False)
    assert warned[0].filename.endswith("updates.py")
    embedded = embedded_tokens(model)
    treefold.backward(model, total, ids, mask, max_tokens=40)
    assert max(embedded) <= 40
    with pytest.raises(ValueError, match=r"^max_tokens: is 9, but row 0 has 18 .* unfolded"):
        treefold.backward(model, total, ids, mask, max_tokens=9)


def test_prefix_is_not_cut_off_where_it_would_get_another_rotary_scaling():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = build("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    assert_same_update(model, *pad(group(prompt=17, responses=4, length=8)), 20)
    with pytest.warns(UserWarning, match="rotary scaling"):
        assert_same_update(model, *pad(group(prompt=12, responses=4, length=8)), 20, strict=False)


def test_module_that_attends_twice():
    model = build("qwen3").train()
    model.model.layers[1] = model.model.layers[0]
    assert_same_update(model, *pad(rollouts()), max_tokens=9)
    model.gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="several times"):
        treefold.backward(model, total, rollouts(), max_tokens=9)


@pytest.mark.parametrize(
    ("how", "reentrant"),
    [("forward", None), ("in place", True), ("wrapped", False)],
)
@pytest.mark.usefixtures("compilable_checkpoints")
def test_one_compiled_graph_serves_every_layer_and_piece(how, reentrant):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # may restart tracing
        graphs.append(graph)
        return compiled

    model = training("qwen3", reentrant)
    options = {"fullgraph": True, "dynamic": True, "backend": backend}
    for number, layer in enumerate(model.model.layers):
        if how == "forward":
            layer.forward = torch.compile(layer.forward, **options)
        elif how == "in place":
            layer.compile(**options)
        else:
            model.model.layers[number] = torch.compile(layer, **options)
    reference = build("qwen3")
    for seed in range(2):
        assert_same_update(model, *pad(rollouts(seed)), 11, reference)
    # Outside the graph, a reentrant checkpoint's first pass has no gradients.
    assert len(graphs) == (2 if reentrant and "checkpoint" not in graphs[0].code else 1)


class PeakMemory(TorchDispatchMode):
    """Of the floating-point tensors that operators make."""

    def __init__(self):
        super().__init__()
        self.live = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                self.live.add(x.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize("reentrant", [None, False])
def test_peak_memory_does_not_grow_with_the_responses(reentrant):
    model, peaks = training("qwen3", reentrant, num_hidden_layers=1), []
    treefold.score(model, [[1]])
    gc.disable()  # memory must not wait for the collector either
    try:
        for responses in (4, 24):
            model.zero_grad()
            with PeakMemory() as memory:
                treefold.backward(model, total, group(64, responses, 16), max_tokens=32)
            peaks.append(memory.peak)
    finally:
        gc.enable()
    assert peaks[1] < 1.1 * peaks[0]

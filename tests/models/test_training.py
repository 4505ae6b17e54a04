"""Checkpointing, wrappers and compilation; and that the model is left as it was."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from tiny_models import (
    assert_matches,
    assert_same_gradients,
    build,
    gradients,
    pad,
    rollouts,
    row_by_row,
    weighted,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import treefold
from treefold.head import _head


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(_head, "CPU_CHUNK_LOGITS", 1500)


def check(wrapper, reference=None, seed=0):
    ids, mask = pad(rollouts(seed), "left")
    scores = treefold.score(wrapper, ids, mask, entropy=True, strict=True)
    assert_matches(reference or wrapper, scores, ids, mask)


def check_two_forwards(model, reference):
    # The second has as many tokens as the first, so that only its forest tells them apart.
    batches = [pad(rollouts()), pad(rollouts()[::-1]), pad(rollouts(seed=1))]
    actual = weighted(*(treefold.score(model, *b, strict=True).logprobs for b in batches))
    expected = weighted(*(row_by_row(reference, *b)[0] for b in batches))
    ours = gradients(model, actual + weighted(row_by_row(model, *batches[0])[0]))
    theirs = gradients(reference, expected + weighted(row_by_row(reference, *batches[0])[0]))
    assert_same_gradients(dict(zip(theirs, ours.values(), strict=True)), theirs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
def test_each_recomputation_uses_its_own_forest(family, reentrant):
    model = build(family).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_two_forwards(model, build(family))


def test_torchs_checkpoint_wrapper():
    model = build("qwen3").train()
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    check_two_forwards(model, build("qwen3"))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_unknown_checkpointing_is_loud(attention):
    model = build("qwen3", attention=attention)
    layer = model.model.layers[0]
    forward = layer.forward
    layer.forward = lambda *args, **keywords: torch.utils.checkpoint.checkpoint(
        forward, *args, use_reentrant=False, **keywords
    )
    scores = treefold.score(model, rollouts(), strict=True)
    with pytest.raises(RuntimeError, match="gradient_checkpointing_enable"):
        scores.logprobs.sum().backward()


def test_sinks_get_their_gradient():
    model = build("gpt_oss")
    check(model)
    assert model.model.layers[0].self_attn.sinks.grad.abs().min() > 1e-4


@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": ["q_proj", "v_proj", "lm_head"]},
        {"target_modules": ["k_proj", "lm_head"], "use_dora": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
    ],
)
@pytest.mark.filterwarnings("ignore:Model .*tie")
def test_peft(adapter):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **adapter)
    model = peft.get_peft_model(build("qwen3"), config).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    check(model)
    with torch.no_grad(), model.disable_adapter():
        check(model, build("qwen3"))


def with_bias(model):
    model.lm_head = torch.nn.Linear(32, 97)


def with_wrapper(model):
    model.lm_head = torch.nn.Sequential(torch.nn.Tanh(), model.lm_head, torch.nn.Softsign())


def with_hooks(model):
    model.lm_head.register_forward_pre_hook(lambda _, args: args[0] * 2)
    model.lm_head.register_forward_hook(lambda _, args, logits: logits + args[0][..., :1] * logits)


@pytest.mark.parametrize("change", [with_bias, with_wrapper, with_hooks])
def test_output_layer_is_honoured(change):
    model = build("granite")
    check(model)
    change(model)
    check(model)


class Around(torch.nn.Module):
    def __init__(self, model, finish):
        super().__init__()
        self.model, self.finish = model, finish

    def forward(self, **keywords):
        outputs = self.model(**keywords)
        outputs.logits = self.finish(outputs.logits)
        return outputs


def test_outer_wrapper_may_scale_and_cap():
    check(Around(build("cohere"), lambda logits: 3 * (logits / 2).tanh()))


def test_outer_wrapper_may_change_the_logits_otherwise():
    check(Around(build("qwen3"), lambda x: x.clamp(max=1)))


def test_changed_settings_are_noticed():
    model = build("gemma2")
    check(model)
    model.config.final_logit_softcapping = 0.7
    check(model)
    model.register_forward_hook(lambda _, args, out: setattr(out, "logits", out.logits * 2))
    check(model)


def test_autocast():
    model, (ids, mask) = build("qwen3"), pad(rollouts())
    with torch.autocast("cpu", torch.bfloat16):
        logprobs = treefold.score(model, ids, mask, strict=True).logprobs
        unfolded = row_by_row(model, ids, mask)[0]
    exact = gradients(model, weighted(row_by_row(model, ids, mask)[0]))
    ours, theirs = (gradients(model, weighted(x)) for x in (logprobs, unfolded))
    errors = [sum((g[name] - exact[name]).norm() for name in exact) for g in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1]


def snapshot(model):
    return [
        {key: copy.copy(value) if isinstance(value, dict) else value for key, value in state}
        for state in (vars(owner).items() for owner in (model.config, *model.modules()))
    ]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_model_is_left_as_it_was(attention):
    model = build("qwen3", attention=attention).train()
    model.gradient_checkpointing_enable()
    model.model.layers[1].eval()
    before, random_state = snapshot(model), torch.get_rng_state()
    scores = treefold.score(model, rollouts())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(p.grad is None for p in model.parameters())
    assert snapshot(model) == before
    scores.logprobs.sum().backward()
    assert snapshot(model) == before
    ids, mask = pad(rollouts(), "left")
    texts = [
        m.eval().generate(ids, attention_mask=mask, max_new_tokens=4, do_sample=False)
        for m in (model, build("qwen3", attention=attention))
    ]
    assert torch.equal(*texts)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["probe", "forward", "backward"])
def test_model_is_left_as_it_was_after_an_exception(when, error):
    model = build("qwen3").train()
    model.gradient_checkpointing_enable()
    armed = []

    def fail(*_):
        if armed:
            raise error("planted")

    model.model.layers[1].mlp.register_forward_pre_hook(fail)
    before = snapshot(model)
    scores = None if when == "probe" else treefold.score(model, rollouts())
    armed.append(True)
    with pytest.raises(error, match="planted"):
        scores.logprobs.sum().backward() if when == "backward" else treefold.score(model, [[1, 2]])
    assert snapshot(model) == before
    armed.clear()
    check(model)


def test_probe_runs_once_and_keeps_no_model_alive(monkeypatch):
    monkeypatch.setenv("TREEFOLD_SPOT_CHECK", "0")
    model, embedded = build("qwen3"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: embedded.append(1))
    treefold.score(model, rollouts())
    embedded.clear()
    treefold.score(model.train(), rollouts(seed=1))
    model.gradient_checkpointing_enable()
    with torch.no_grad():
        treefold.score(model.eval(), rollouts(seed=2))
    assert len(embedded) == 2
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.fixture
def graphs():
    """A back end for torch.compile that lists what it is given."""
    torch.compiler.reset()

    def backend(graph, inputs):
        backend.seen.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    backend.seen = []
    return backend


@pytest.mark.parametrize("how", ["forward", "in place", "wrapped"])
@pytest.mark.usefixtures("compilable_checkpoints")
def test_compiled_layers_have_no_graph_break(how, graphs):
    model = build("qwen3", num_hidden_layers=1).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layer, options = model.model.layers[0], {"fullgraph": True, "dynamic": True, "backend": graphs}
    if how == "forward":
        layer.forward = torch.compile(layer.forward, **options)
    elif how == "in place":
        layer.compile(**options)
    else:
        model.model.layers[0] = torch.compile(layer, **options)
    reference = build("qwen3", num_hidden_layers=1)
    counts = set()
    for seed in range(3):
        ids, mask = pad(rollouts(seed))
        ours = gradients(model, weighted(treefold.score(model, ids, mask, strict=True).logprobs))
        theirs = gradients(reference, weighted(row_by_row(reference, ids, mask)[0]))
        assert_same_gradients(dict(zip(theirs, ours.values(), strict=True)), theirs)
        counts.add(len(graphs.seen))
    assert len(counts) == 1  # a new forest compiles nothing
    assert counts != {0}


def test_compiled_model(graphs):
    model = build("granite", num_hidden_layers=1)
    compiled = torch.compile(model, backend=graphs, dynamic=True)
    check(compiled, model)
    count = len(graphs.seen)
    assert any("treefold" in graph.code for graph in graphs.seen)
    check(compiled, model, seed=1)
    assert len(graphs.seen) == count
    ids = torch.tensor(rollouts()[:1])
    with torch.no_grad():
        torch.testing.assert_close(compiled(ids).logits, model(ids).logits)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_a_graph_break_in_a_checkpointed_layer(family, keep, graphs):
    model, reference, (ids, mask) = build(family).train(), build(family), pad(rollouts())
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in model.model.layers:
        layer.mlp.forward = torch.compiler.disable(layer.mlp.forward)
    compiled = torch.compile(model, backend=graphs)
    scores = treefold.score(compiled, ids, mask, strict=True, keep_attention=keep)
    theirs = gradients(reference, weighted(row_by_row(reference, ids, mask)[0]))
    assert_same_gradients(gradients(model, weighted(scores.logprobs)), theirs)

"""`keep_attention`: the same gradients from half as many runs of the forward kernel."""

import gc
import weakref

import peft
import pytest
import torch
from tiny_models import (
    assert_same_gradients,
    build,
    gradients,
    pad,
    rollouts,
    row_by_row,
    weighted,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from updates import is_checking

import treefold
from treefold.attention import _cpu, _kept

LAYERS = 3
either_checkpointing = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture
def launches(monkeypatch):
    """One entry for each run of the forward kernel."""
    return count_launches(_cpu, monkeypatch)


def count_launches(back_end, monkeypatch):
    seen, forward = [], back_end.forward

    def counted(call):
        if not is_checking():
            seen.append(None)
        return forward(call)

    monkeypatch.setattr(back_end, "forward", counted)
    return seen


@pytest.fixture
def held(monkeypatch):
    """Counts the layers whose kept output is still in memory."""
    storages, results = [], _kept.KeepingLayer.results

    def watched(layer, compute):
        result = results(layer, compute)
        if layer._results:
            storages.append(weakref.ref(layer._results[0].untyped_storage()))
        return result

    monkeypatch.setattr(_kept.KeepingLayer, "results", watched)
    gc.disable()  # it has to be freed at once, not by some later collection
    yield lambda: sum(storage() is not None for storage in storages)
    gc.enable()


def plain(family="qwen3", **settings):
    if family == "qwen3":
        settings.setdefault("num_hidden_layers", LAYERS)
    return build(family, **settings)


def checkpointed(family="qwen3", reentrant=False, **settings):
    model = plain(family, **settings).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def loss_of(model, batches, keep=True):
    options = {"strict": True, "keep_attention": keep}
    return weighted(*(treefold.score(model, *batch, **options).logprobs for batch in batches))


def assert_right(actual, reference, batches):
    expected = gradients(reference, weighted(*(row_by_row(reference, *b)[0] for b in batches)))
    assert_same_gradients(dict(zip(expected, actual.values(), strict=True)), expected)


def launches_of_an_exact_update(model, reference, launches, batches=None, keep=True):
    batches = batches or [pad(rollouts())]
    launches.clear()
    assert_right(gradients(model, loss_of(model, batches, keep)), reference, batches)
    return len(launches)


@either_checkpointing
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
def test_three_forwards_before_the_backward(family, reentrant, launches):
    model = checkpointed(family, reentrant)
    # The second has as many tokens as the first, so that a mix-up would raise no error.
    batches = [pad(rollouts()), pad(rollouts()[::-1]), pad(rollouts(seed=1))]
    once = len(batches) * model.config.num_hidden_layers
    for keep, expected in (True, once), (False, 2 * once):
        count = launches_of_an_exact_update(model, plain(family), launches, batches, keep)
        assert count == expected


@either_checkpointing
def test_second_backward_runs_attention_again(reentrant, launches):
    model, batches = checkpointed(reentrant=reentrant), [pad(rollouts())]
    loss = loss_of(model, batches)
    launches.clear()
    for expected in (0, LAYERS):
        model.zero_grad()
        loss.backward(retain_graph=True)
        assert len(launches) == expected
        assert_right({name: p.grad for name, p in model.named_parameters()}, plain(), batches)


@either_checkpointing
@pytest.mark.parametrize("retain_graph", [False, True])
def test_memory_is_freed_layer_by_layer(reentrant, retain_graph, held):
    model, counts = checkpointed(reentrant=reentrant), []
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.register_hook(lambda _: counts.append(held()))
    loss = loss_of(model, [pad(rollouts())])
    assert held() == LAYERS
    loss.backward(retain_graph=retain_graph)
    assert counts == [3, 2, 1]
    assert held() == 0


@either_checkpointing
def test_nothing_outlives_its_graph(reentrant, held):
    model = checkpointed(reentrant=reentrant)
    loss = loss_of(model, [pad(rollouts())])
    assert held() == LAYERS
    del loss
    assert held() == 0


def test_nothing_is_kept_without_a_recomputation_to_come(held, launches):
    model, counts = checkpointed(), []
    model.model.layers[-1].register_forward_hook(lambda *_: counts.append(held()))
    with torch.no_grad():
        loss_of(model, [pad(rollouts())])
    model.gradient_checkpointing_disable()
    assert launches_of_an_exact_update(model, plain(), launches) == LAYERS
    assert set(counts) == {0}


@either_checkpointing
def test_output_may_be_overwritten_where_autograd_allows_it(reentrant, launches):
    """As a compiled graph does when it reuses a buffer."""
    model = checkpointed(reentrant=reentrant)

    def overwrite(_, args, output):
        if not torch.is_grad_enabled():
            args[0].zero_()

    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_hook(overwrite)
    assert launches_of_an_exact_update(model, plain(), launches) == LAYERS


@pytest.mark.parametrize(("nested", "expected"), [(False, LAYERS), (True, 2 * LAYERS)])
def test_torchs_checkpoint_wrapper(nested, expected, launches):
    model = checkpointed() if nested else plain().train()
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    assert launches_of_an_exact_update(model, plain(), launches) <= expected


class Twice(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden, **keywords):
        return self.layer(self.layer(hidden, **keywords), **keywords)


def test_layer_that_attends_twice_keeps_nothing(launches):
    model, reference = plain().train(), plain()
    for each in (model, reference):
        each.model.layers[1] = Twice(each.model.layers[1])
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    assert launches_of_an_exact_update(model, reference, launches) == 1 + 4 + 1


def test_lora_outside_attention(launches):
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(checkpointed(), config).train()
    reference = peft.get_peft_model(plain(), config)
    assert launches_of_an_exact_update(model, reference, launches) == LAYERS


def test_failure_in_a_recomputation_leaves_nothing_behind(launches):
    model = checkpointed()
    loss = loss_of(model, [pad(rollouts()[::-1])])
    hook = model.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: 1 / 0)
    with hook, pytest.raises(ZeroDivisionError):
        loss.backward()
    assert launches_of_an_exact_update(model, plain(), launches, keep=False) == 2 * LAYERS


@pytest.mark.parametrize("how", ["forward", "with its checkpoint"])
@pytest.mark.usefixtures("compilable_checkpoints")
def test_one_graph_serves_every_layer_and_batch(how, launches):
    torch.compiler.reset()
    model, graphs = checkpointed(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    options = {"fullgraph": True, "dynamic": False, "backend": backend}
    for number, layer in enumerate(model.model.layers):
        if how == "forward":
            layer.forward = torch.compile(layer.forward, **options)
        else:
            model.model.layers[number] = torch.compile(layer, **options)
    batches = [pad(rollouts()), pad(rollouts()[::-1])]
    assert launches_of_an_exact_update(model, plain(), launches, batches) == 2 * LAYERS
    assert len(graphs) == 1
    assert launches_of_an_exact_update(model, plain(), launches, keep=False) == 2 * LAYERS
    # Later versions of Transformers checkpoint inside `forward`.
    assert len(graphs) == (2 if "checkpoint" in graphs[0].code else 1)


@pytest.mark.usefixtures("compilable_checkpoints")
def test_compiled_model(launches):
    torch.compiler.reset()
    model = torch.compile(checkpointed(num_hidden_layers=1), backend="aot_eager")
    assert launches_of_an_exact_update(model, plain(num_hidden_layers=1), launches) == 1


@either_checkpointing
def test_backward_in_pieces(reentrant, launches):
    model, (ids, mask) = checkpointed(reentrant=reentrant), pad(rollouts())
    reference, counts = plain(), []
    expected = gradients(reference, row_by_row(reference, ids, mask)[0].square().sum())
    treefold.score(model, ids, mask)
    for keep in (False, True):
        model.zero_grad()
        launches.clear()
        options = {"max_tokens": 16, "strict": True, "keep_attention": keep}
        treefold.backward(model, lambda s, _: s.logprobs.square().sum(), ids, mask, **options)
        assert_same_gradients({name: p.grad for name, p in model.named_parameters()}, expected)
        counts.append(len(launches))
    assert counts[0] == 2 * counts[1] > 2 * LAYERS


@either_checkpointing
@pytest.mark.parametrize("keep", [False, True])
def test_nothing_to_score_gives_zero_gradients(reentrant, keep):
    model, (ids, mask) = checkpointed(reentrant=reentrant), pad(rollouts())
    scores = treefold.score(model, ids, mask, loss_mask=mask * 0, keep_attention=keep)
    grads = gradients(model, scores.logprobs.sum())
    assert len(grads) == len(list(model.parameters()))
    assert not any(grad.any() for grad in grads.values())


def test_option_must_be_a_bool():
    with pytest.raises(TypeError, match=r"^keep_attention: must be True or False"):
        treefold.score(plain(), rollouts(), keep_attention="no")


@pytest.mark.gpu
@either_checkpointing
def test_on_the_gpu_whose_backward_pass_has_its_own_thread(reentrant, monkeypatch):
    from treefold.attention import _cuda

    launches = count_launches(_cuda, monkeypatch)
    model = checkpointed(reentrant=reentrant, head_dim=64).cuda()
    batches = [[x.cuda() for x in pad(rows)] for rows in (rollouts(), rollouts()[::-1])]
    expected = gradients(model, loss_of(model, batches, keep=False))
    launches.clear()
    assert_same_gradients(gradients(model, loss_of(model, batches)), expected)
    assert len(launches) == 2 * LAYERS

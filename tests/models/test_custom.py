"""Customised models give the results that they give row by row, or a message with the cause."""

import contextlib
import types

import peft
import pytest
import torch
from tiny_models import (
    VOCABULARY,
    assert_matches,
    assert_same_gradients,
    build,
    gradients,
    pad,
    record_calls,
    rollouts,
    row_by_row,
    weighted,
)
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import treefold
from treefold.head import _head
from treefold.models import Model, checks

CHUNK_ROWS = 15


@pytest.fixture(autouse=True)
def only_these_checks(monkeypatch):
    monkeypatch.setattr(_head, "CPU_CHUNK_LOGITS", CHUNK_ROWS * VOCABULARY)
    monkeypatch.setenv("TREEFOLD_SPOT_CHECK", "0")  # which would hide what the others miss


def check(model):
    ids, mask = pad(rollouts(), "left")
    assert_matches(model, treefold.score(model, ids, mask, entropy=True, strict=True), ids, mask)


def shifted(x):
    return x + nn.functional.pad(x, (0, 0, 1, -1))


class Switched(nn.Module):
    by_class = False

    def __init__(self):
        super().__init__()
        self.plain, self.table, self.options = False, {"on": False}, types.SimpleNamespace(on=False)
        self.register_buffer("buffer", torch.tensor(False))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        switches = self.plain, self.table["on"], self.options.on, self.buffer, self.by_class, GLOBAL
        return shifted(x) if any(switches) else x


GLOBAL = False
CHANGES = {
    "attribute": lambda m, patch: patch.setattr(m, "plain", True),
    "dictionary": lambda m, patch: m.table.update(on=True),
    "object": lambda m, patch: patch.setattr(m.options, "on", True),
    "buffer": lambda m, patch: m.buffer.fill_(True),
    "class attribute": lambda m, patch: patch.setattr(Switched, "by_class", True),
    "global": lambda m, patch: patch.setitem(globals(), "GLOBAL", True),
    "class forward": lambda m, patch: patch.setattr(Switched, "forward", lambda _, x: shifted(x)),
    "hook": lambda m, patch: m.register_forward_hook(lambda _, __, x: shifted(x)),
    "pre-hook": lambda m, patch: m.register_forward_pre_hook(lambda _, args: shifted(args[0])),
    "library function": lambda m, patch: patch.setattr(
        modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, shifted(k))
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_after_the_first_call_is_noticed(change, monkeypatch):
    model, switched = build("llama"), Switched()
    model.model.layers[0].mlp = nn.Sequential(switched, model.model.layers[0].mlp)
    treefold.score(model, rollouts(), strict=True)
    assert not checks.needs_probe(Model(model))  # though it counts its calls
    CHANGES[change](switched, monkeypatch)
    with pytest.raises(ValueError, match="mixes tokens"):
        treefold.score(model, rollouts(), strict=True)


def test_switch_that_a_hook_holds_is_noticed():
    model, state, log = build("llama"), {"on": False}, []
    model.model.norm.register_forward_hook(
        lambda _, __, x: log.append(x.shape) or (shifted(x) if state["on"] else x)
    )
    treefold.score(model, rollouts(), strict=True)
    state["on"] = True
    with pytest.raises(ValueError, match="mixes tokens"):
        treefold.score(model, rollouts(), strict=True)


class Finished(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.model, self.finish = build("llama"), finish
        self.scale = nn.Parameter(torch.ones(()))
        self.bias = nn.Parameter(torch.zeros(VOCABULARY))
        self.gate = nn.Linear(32, 1)

    def forward(self, **keywords):
        outputs = self.model(**keywords, output_hidden_states=True)
        outputs.logits = self.finish(self, outputs.logits, outputs.hidden_states[-1])
        return outputs


class HalfGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, d: d / 2)


def banning(model, x, hidden):
    x[..., 0] = -1e4
    x[..., 50:] *= 0.5
    return x


IN_CHUNKS = {
    "scale": lambda m, x, _: x * m.scale,
    "log scale and bias": lambda m, x, _: m.scale.exp() * x + m.bias,
    "in place": banning,
    "negative": lambda m, x, _: -2 * x,
    "detached": lambda m, x, _: x / x.detach().std(-1, keepdim=True),
    "in training mode": lambda m, x, _: x * m.scale * 2 if m.training else x,
}
ALL_AT_ONCE = {
    "a temperature a token": lambda m, x, hidden: x * m.gate(hidden).sigmoid(),
    "own backward": lambda m, x, _: HalfGradient.apply(x),
}


@pytest.mark.parametrize("finish", IN_CHUNKS | ALL_AT_ONCE)
def test_what_follows_the_output_layer_is_exact(finish):
    model = Finished((IN_CHUNKS | ALL_AT_ONCE)[finish]).train()
    projected = record_calls(model.model.lm_head)
    treefold.score(model, rollouts(), strict=True)
    assert (max(shape[1] for shape in projected) <= CHUNK_ROWS) == (finish in IN_CHUNKS)
    model.scale.data.fill_(1.5)
    model.bias.data.normal_()
    check(model)


def test_logits_that_mix_tokens_are_refused():
    model = Finished(lambda m, x, _: x + 0 * shifted(x))
    with pytest.raises(ValueError, match="mixes tokens"):
        treefold.score(model, rollouts(), strict=True)


def test_steps_that_only_training_takes_and_that_cannot_be_repeated():
    model = Finished(lambda m, x, _: HalfGradient.apply(x) if m.training else x).train()
    with pytest.raises(ValueError, match="what it does to its logits"):
        treefold.score(model, rollouts())


class Soft(nn.Module):
    """Only the last id has an embedding that trains."""

    def __init__(self, table):
        super().__init__()
        self.table, self.soft = table, nn.Parameter(torch.linspace(-0.3, 0.3, 32))

    def forward(self, ids):
        x, at = self.table(ids), ids == VOCABULARY - 1
        return torch.where(at[..., None], self.soft, x) if at.any() else x


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("column", [2, 22], ids=["prompt", "response"])
def test_trainable_tokens_in_some_pieces_only(family, column):
    model = build(family).requires_grad_(False)
    model.set_input_embeddings(Soft(model.get_input_embeddings()))
    ids = torch.randint(3, VOCABULARY - 1, (4, 32))
    ids[:, :20] = ids[0, :20]
    ids[: 4 if column < 20 else 1, column] = VOCABULARY - 1
    weights = torch.randn(ids.shape)
    expected = gradients(model, (row_by_row(model, ids, torch.ones_like(ids))[0] * weights).sum())
    model.zero_grad()
    treefold.backward(
        model, lambda s, rows: (s.logprobs * weights[rows]).sum(), ids, max_tokens=24, strict=True
    )
    assert_same_gradients({name: model.get_parameter(name).grad for name in expected}, expected)


@contextlib.contextmanager
def forward_replaced(model):
    head = model.get_output_embeddings()
    head.forward = lambda x: type(head).forward(head, x.tanh())
    yield
    del head.forward


@pytest.mark.parametrize(
    "during",
    [
        lambda model: peft.helpers.rescale_adapter_scale(model, 0.5),
        lambda model: model.lm_head.register_forward_hook(lambda _, __, x: x * 2),
        forward_replaced,
    ],
    ids=["adapter's scale", "hook", "forward"],
)
def test_head_is_recomputed_as_it_ran(during):
    adapter = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    model, (ids, mask) = peft.get_peft_model(build("llama"), adapter).eval(), pad(rollouts())
    with during(model):
        ours = treefold.score(model, ids, mask, strict=True).logprobs
        theirs = row_by_row(model, ids, mask)[0]
    assert_same_gradients(*(gradients(model, weighted(x)) for x in (ours, theirs)))
    check(model)


def test_head_whose_state_cannot_be_kept_is_loud():
    model, state = build("llama"), {"scale": 2.0}
    model.lm_head.register_forward_hook(lambda _, __, x: x * state["scale"])
    loss = treefold.score(model, rollouts(), strict=True).logprobs.sum()
    state["scale"] = 1.0
    with pytest.raises(RuntimeError, match="output layer gives other logits"):
        loss.backward()


@pytest.mark.parametrize("name", ["mine", "sdpa", "eager"])
def test_own_attention_function_is_never_replaced(name, monkeypatch):
    stock = modeling_llama.eager_attention_forward

    def recent(module, q, k, v, mask, **keywords):  # the same as the stock one on short rows
        back = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        return stock(module, q, k, v, torch.where((back < 0) | (back > 11), -1e9, 0), **keywords)

    model, (ids, mask) = build("llama", attention="eager"), pad(rollouts())
    if name == "eager":
        treefold.score(model, ids, mask, strict=True)
        monkeypatch.setattr(modeling_llama, "eager_attention_forward", recent)
    else:
        monkeypatch.setitem(type(ALL_ATTENTION_FUNCTIONS)._global_mapping, name, recent)
        model.config._attn_implementation = name
    with pytest.warns(UserWarning, match="function of its own"):
        scores = treefold.score(model, ids, mask, entropy=True)
    assert_matches(model, scores, ids, mask)


def test_layer_drop_is_named():
    model = build("opt", layerdrop=0.5, dropout=0.0).train()
    with pytest.raises(ValueError, match="layerdrop"):
        treefold.score(model, rollouts(), strict=True)


def test_layer_that_only_a_prefix_skips_is_named():
    model = build("llama").train()
    layer = model.model.layers[1]
    own = layer.forward
    layer.forward = lambda x, **kw: x if layer.training and x.shape[1] == 20 else own(x, **kw)
    rows = [[5] * 20 + [n] * 12 for n in (6, 7, 8)]
    with pytest.raises(ValueError, match="skipped a layer"):
        treefold.backward(model, lambda scores, _: scores.logprobs.sum(), rows, max_tokens=20)


def test_wrapper_that_returns_a_tuple_is_named():
    model = build("llama")
    model.register_forward_hook(lambda _, __, outputs: (outputs.logits, None))
    with pytest.raises(ValueError, match=r"^model: .*returns a tuple"):
        treefold.score(model, rollouts())

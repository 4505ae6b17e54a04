"""DualKV's function, and with it the keys without queries that the ops take."""

from itertools import accumulate

import pytest
import torch
from attention_reference import (
    Batch,
    assert_same_bits,
    check,
    differentiate,
    group,
    in_each_dtype,
    on_each_device,
    plain_attention,
    random_sequences,
)

from treefold import _core
from treefold.attention import _ops
from treefold.dualkv import flash_attn_dualkv_varlen_func

pytestmark = on_each_device


def split_context(inputs, context):
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    return {
        "q": q[context:].clone(),
        "k_context": k[:context].clone(),
        "v_context": v[:context].clone(),
        "k_decoded": k[context:].clone(),
        "v_decoded": v[context:].clone(),
    }


def plain_with_context(visible, scale=None):
    def function(q, k_context, v_context, k_decoded, v_decoded):
        k, v = torch.cat([k_context, k_decoded]), torch.cat([v_context, v_decoded])
        return plain_attention(q, k, v, visible[len(k_context) :], scale)

    return function


def make_call(device, context, lengths, dtype=torch.bfloat16, **shape):
    """The batch, the five tensors, and the other arguments."""
    batch = Batch(group(context, lengths), device)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    arguments = {
        "cu_seqlens_q": offsets,
        "cu_seqlens_k_decoded": offsets.clone(),
        "max_seqlen_q": max(lengths, default=0),
        "context_seqlen": context,
        "max_seqlen_k_decoded": max(lengths, default=0),
        "causal": True,
    }
    return batch, split_context(batch.inputs(dtype, **shape), context), arguments


def dualkv(arguments):
    return lambda **tensors: flash_attn_dualkv_varlen_func(**tensors, **arguments)


@in_each_dtype
@pytest.mark.parametrize(
    ("context", "lengths", "size", "scale"),
    [
        (200, [70, 1, 130], 128, None),
        (128, [64, 64], 64, 0.07),
        (1, [3, 150], 64, None),
        (129, [0, 40, 0, 0, 9, 0], 96, None),
        (0, [30, 0, 100], 64, None),
    ],
)
def test_against_float64(device, dtype, context, lengths, size, scale):
    batch, tensors, arguments = make_call(device, context, lengths, dtype, size=size)
    function = dualkv(arguments | {"softmax_scale": scale})
    check(function, plain_with_context(batch.visible(), scale), tensors)


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_response_tokens(device, lengths):
    _, tensors, arguments = make_call(device, 20, lengths)
    results = differentiate(dualkv(arguments), tensors)
    assert results.pop("out").shape == (0, 4, 64)
    assert_same_bits(results, {name: torch.zeros_like(x) for name, x in tensors.items()})


@pytest.mark.parametrize("window", [None, 30])
@pytest.mark.parametrize("seed", range(4))
def test_a_context_with_branches(device, seed, window):
    """No query sees some of its keys; these get a gradient of zero."""
    batch = Batch(random_sequences(seed, tokens=500), device)
    table = batch.forest._table.clone()
    lengths = table[3::2]
    table[1] = context = int(lengths[: len(lengths) // 2].sum())

    def function(q, k_context, v_context, k_decoded, v_decoded):
        tensors = q, k_decoded, v_decoded, k_context, v_context, None
        return torch.ops.treefold.attention(*tensors, table, None, window, None, False)[0]

    tensors = split_context(batch.inputs(torch.bfloat16), context)
    check(function, plain_with_context(batch.visible(window)), tensors)


def test_the_backward_op_gives_the_contexts_gradients_in_float32(device):
    batch, tensors, _ = make_call(device, 70, [20, 30])
    q, k_context, v_context, k, v = tensors.values()
    table = batch.forest._table.clone()
    table[1] = 70
    inputs = q, k, v, k_context, v_context, None, table, None, None, None, False
    out, lse = _ops.forward(*inputs)
    *_, dk_context, dv_context = _ops.backward(out, out, lse, *inputs)
    for gradient in dk_context, dv_context:
        assert gradient.dtype == torch.float32
        assert (gradient != gradient.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize("inference", [False, True])
def test_layers_share_a_forest_until_the_offsets_change(device, inference, monkeypatch):
    forests = []
    native = _core.Forest
    monkeypatch.setattr(_core, "Forest", lambda *table: forests.append(table) or native(*table))
    with torch.inference_mode(inference):
        _, tensors, arguments = make_call(device, 20, [10, 30])
        for _ in range(3):
            dualkv(arguments)(**tensors)
        assert len(forests) == 1

        arguments["cu_seqlens_q"][1] = arguments["cu_seqlens_k_decoded"][1] = 30
        _, _, afresh = make_call(device, 20, [30, 10])
        assert torch.equal(dualkv(arguments)(**tensors), dualkv(afresh)(**tensors))


def test_autocast(device):
    _, tensors, arguments = make_call(device, 20, [10, 30])
    with torch.autocast(device, torch.bfloat16):
        out = dualkv(arguments)(**{name: tensor.float() for name, tensor in tensors.items()})
    assert torch.equal(out, dualkv(arguments)(**tensors))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("causal", lambda _: False, "must be True"),
        ("cu_seqlens_q", lambda x: x.tolist(), "must be a tensor"),
        ("cu_seqlens_q", lambda x: x.float(), "int32"),
        ("cu_seqlens_q", lambda x: x[None], "shape"),
        ("cu_seqlens_q", lambda x: x[:0], "shape"),
        ("cu_seqlens_q", lambda x: x + 1, "start at 0"),
        ("cu_seqlens_q", lambda x: x[[0, 2, 1, 2]], "never decrease"),
        ("cu_seqlens_q", lambda x: x[:-1], "ends at 10, but q has 40"),
        ("cu_seqlens_k_decoded", lambda x: x[[0, 2]], "must equal cu_seqlens_q"),
        ("max_seqlen_q", lambda _: 29, "a response has 30"),
        ("max_seqlen_k_decoded", lambda _: 29, "a response has 30"),
        ("context_seqlen", lambda _: 19, "k_context has 20"),
        ("context_seqlen", lambda _: 20.0, "integer"),
        ("softmax_scale", lambda _: 0.0, "positive"),
        ("k_context", lambda x: x[None], "shape"),
        ("v_context", lambda x: x[1:], "shape"),
        ("v_context", lambda x: x.float(), "bfloat16"),
        ("k_decoded", lambda x: x[1:], "39 tokens"),
        ("v_decoded", lambda x: x[:, :1], "1 heads"),
    ],
)
def test_bad_arguments(device, name, spoil, message):
    _, tensors, arguments = make_call(device, 20, [10, 30])
    arguments |= tensors
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises((TypeError, ValueError), match=f"^{name}: .*{message}"):
        flash_attn_dualkv_varlen_func(**arguments)

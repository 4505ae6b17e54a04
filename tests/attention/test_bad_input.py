"""Nothing reaches a kernel unchecked, and each refusal starts with the argument's name."""

import math

import pytest
import torch
from attention_reference import Batch, group

import treefold


@pytest.fixture
def batch():
    return Batch(group(4, [3, 3]), "cpu")


def spread(tensor):
    return tensor.repeat(1, 1, 2)[..., ::2]


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("q", lambda x: x.numpy(), TypeError, "must be a tensor"),
        ("q", lambda x: x.double(), TypeError, "float32, bfloat16 or float16, not torch.float64"),
        ("q", lambda x: x.int(), TypeError, "not torch.int32"),
        ("q", lambda x: x[None], ValueError, "tokens, heads, head size"),
        ("q", lambda x: x[1:], ValueError, "has 9 tokens, but the forest has 10"),
        ("q", lambda x: x[:, :0], ValueError, "at least one head"),
        ("q", lambda x: x[..., :0], ValueError, "from 1 to 512"),
        ("q", lambda x: x.repeat(1, 1, 9), ValueError, "from 1 to 512, not 576"),
        ("q", spread, ValueError, "last axis"),
        ("k", lambda x: None, TypeError, "must be a tensor"),
        ("k", lambda x: x.half(), TypeError, "must be torch.float32"),
        ("k", lambda x: x.to("meta"), ValueError, "is on meta"),
        ("k", lambda x: x[0], ValueError, "tokens, heads, head size"),
        ("k", lambda x: x[1:], ValueError, "has 9 tokens"),
        ("k", lambda x: x[:, [0, 1, 0]], ValueError, "3 heads, which do not divide"),
        ("k", lambda x: x[:, :0], ValueError, "0 heads"),
        ("k", lambda x: x[..., :32], ValueError, "head size 32"),
        ("k", spread, ValueError, "last axis"),
        ("v", lambda x: x.bfloat16(), TypeError, "must be torch.float32"),
        ("v", lambda x: x[1:], ValueError, "has 9 tokens"),
        ("v", lambda x: x[:, :1], ValueError, "1 heads"),
        ("v", lambda x: x.repeat(1, 1, 2), ValueError, "not 128"),
        ("v", lambda x: x[..., :0], ValueError, "not 0"),
        ("v", spread, ValueError, "last axis"),
        ("sinks", lambda x: x.tolist(), TypeError, "must be a tensor"),
        ("sinks", lambda x: x.int(), TypeError, "floating point"),
        ("sinks", lambda x: x[:2], ValueError, r"shape \[4\]"),
        ("sinks", lambda x: x[None], ValueError, r"shape \[4\]"),
        ("sinks", lambda x: x.to("meta"), ValueError, "is on meta"),
        ("forest", lambda _: treefold.pack([[1]]), TypeError, "not Packed"),
        ("forest", lambda forest: forest.to("meta"), ValueError, "is for meta"),
    ],
)
def test_bad_tensors(batch, name, spoil, error, message):
    arguments = batch.inputs(torch.float32, sinks=True) | {"forest": batch.forest}
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        treefold.attention(**arguments)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *[("window", value, ValueError) for value in (0, -1, -(2**70))],
        *[("window", value, TypeError) for value in (2.0, True, (3, 0))],
        *[("scale", value, ValueError) for value in (0, -1.0, math.nan, math.inf, 1e-60, 1e60)],
        *[("softcap", value, ValueError) for value in (0.0, -2, math.nan, math.inf)],
        *[("scale", value, TypeError) for value in ("1", True, torch.ones(()))],
        ("deterministic", "no", TypeError),
    ],
    ids=str,
)
def test_bad_options(batch, name, value, error):
    with pytest.raises(error, match=f"^{name}: "):
        batch.attention(**{name: value})(**batch.inputs(torch.float32))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("table", lambda x: x.long(), "table: "),
        ("table", lambda x: x.to("meta"), "table: "),
        ("lse", lambda x: x.to("meta"), "lse: is on meta"),
        ("context_v", lambda x: x.to("meta"), "context_v: is on meta"),
        ("table", lambda x: x[None], "table: "),
        ("table", lambda x: x.repeat(2)[::2], "table: "),
        ("table", lambda x: x[:0], "(table|forest): "),
        ("table", lambda x: x[:-1], "(table|forest): "),
        ("table", lambda x: x[:-2], "(table|forest): "),
        ("table", lambda x: x.flip(0), "(table|forest): "),
        ("context_k", lambda x: None, "context_k: is missing"),
        ("context_k", lambda x: x[1:], "context_k: must have shape"),
        ("context_k", spread, "context_k: the last axis"),
        ("context_v", lambda x: x.half(), "context_v: must be torch.float32"),
        ("context_v", lambda x: x[..., :8], "context_v: must have shape"),
        ("q", lambda x: x[1:], "q: has 5 tokens, but the forest has 6"),
        ("window", lambda _: 0, "window: "),
        ("d_out", lambda x: x[1:], "d_out: must have shape"),
        ("d_out", lambda x: x.half(), "d_out: must be torch.float32"),
        ("out", lambda x: x[..., :8], "out: must have shape"),
        ("lse", lambda x: x.T, "lse: must have shape"),
        ("lse", lambda x: x.half(), "lse: must be torch.float32"),
    ],
)
def test_the_ops_check_for_themselves(batch, name, spoil, message):
    q, k, v = batch.inputs(torch.float32).values()
    table = batch.forest._table.clone()
    table[1] = 4
    inputs = {"q": q[4:], "k": k[4:], "v": v[4:], "context_k": k[:4], "context_v": v[:4]}
    inputs |= {"table": table, "deterministic": False}
    inputs |= dict.fromkeys(["sinks", "scale", "window", "softcap"])
    out, lse = torch.ops.treefold.attention(**inputs)
    arguments = inputs | {"d_out": out, "out": out, "lse": lse}
    spoiled = {name: spoil(arguments[name])}
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        torch.ops.treefold.attention_backward(**arguments | spoiled)
    if name in inputs:
        with pytest.raises((TypeError, ValueError), match=f"^{message}"):
            torch.ops.treefold.attention(**inputs | spoiled)

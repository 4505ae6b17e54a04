"""Every mistake gets an error that starts with the argument's name."""

import math

import pytest
import torch
from delta_reference import Batch
from forests import star

import treefold
from treefold.recurrence import _delta_ops

BATCH = Batch(star(4, [3, 2]), "cpu")


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("q", [1.0], TypeError, "must be a tensor"),
        ("q", torch.zeros(9, 2, 16).double(), TypeError, "float64"),
        ("q", torch.zeros(1, 9, 2, 16), ValueError, r"\[tokens, heads, head size\]"),
        ("q", torch.zeros(8, 2, 16), ValueError, "8 tokens, but the forest has 9"),
        ("q", torch.zeros(9, 0, 16), ValueError, "at least one head"),
        ("q", torch.zeros(9, 2, 0), ValueError, "from 1 to 256"),
        ("q", torch.zeros(9, 2, 257), ValueError, "from 1 to 256"),
        ("k", torch.zeros(9, 4, 16), ValueError, r"shape \[9, 2, 16\]"),
        ("k", torch.zeros(9, 2, 16).half(), TypeError, "float32"),
        ("k", torch.zeros(9, 2, 16, device="meta"), ValueError, "is on meta"),
        ("v", torch.zeros(9, 96), ValueError, r"\[tokens, heads, head size\]"),
        ("v", torch.zeros(10, 4, 24), ValueError, "10 tokens"),
        ("v", torch.zeros(9, 3, 24), ValueError, "3 heads"),
        ("v", torch.zeros(9, 4, 257), ValueError, "from 1 to 256"),
        ("v", torch.zeros(9, 4, 24).half(), TypeError, "float32"),
        ("g", None, TypeError, "must be a tensor"),
        ("g", torch.zeros(9, 4, 16), ValueError, r"shape \[9, 4\]"),
        ("g", torch.zeros(9, 4).long(), TypeError, "floating point"),
        ("beta", 1.0, TypeError, "must be a tensor"),
        ("beta", torch.zeros(9, 2), ValueError, r"shape \[9, 4\]"),
        ("beta", torch.zeros(9, 4, device="meta"), ValueError, "is on meta"),
        ("forest", treefold.pack([[1] * 9]), TypeError, "not Packed"),
        ("forest", BATCH.forest.to("meta"), ValueError, "is for meta"),
        ("scale", "1", TypeError, "a number"),
        ("scale", 0, ValueError, "positive"),
        ("scale", math.nan, ValueError, "finite"),
        ("normalize", 1, TypeError, "True or False"),
    ],
)
def test_the_function(name, value, error, message):
    arguments = BATCH.inputs(heads=(2, 4)) | {"forest": BATCH.forest, name: value}
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        treefold.delta_rule(**arguments)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("entering", None, ValueError, "is missing"),
        ("entering", torch.zeros(1, 2, 16, 24), ValueError, r"shape \[1, 2, 24, 16\]"),
        ("entering", torch.zeros(1, 2, 24, 16).half(), TypeError, "float32"),
        ("table", BATCH.table(4).long(), TypeError, "int32"),
        ("exits", torch.tensor([1, 2]), TypeError, "int32"),
        ("exits", integers(1, 1), ValueError, "ascending"),
        ("exits", integers(-1, 2), ValueError, "tokens of the forest"),
        ("exits", integers(1, 5), ValueError, "tokens of the forest"),
        ("d_out", torch.zeros(5, 2, 16), ValueError, r"shape \[5, 2, 24\]"),
        ("d_leaving", torch.zeros(1, 2, 24, 16), ValueError, r"shape \[2, 2, 24, 16\]"),
        ("d_leaving", torch.zeros(2, 2, 24, 16, device="meta"), ValueError, "is on meta"),
        ("saved", torch.zeros(5, 2, 1).byte(), ValueError, r"shape \[5, 2, 0\]"),
    ],
)
def test_the_backward_op(name, value, error, message):
    arguments = {name: tensor[4:] for name, tensor in BATCH.inputs().items()} | {
        "entering": torch.zeros(1, 2, 24, 16),
        "table": BATCH.table(context=4),
        "exits": integers(1, 2),
        "scale": None,
        "normalize": False,
        "correct": True,
    }
    out, leaving, saved = _delta_ops.forward(**arguments)
    arguments |= {"d_out": out, "d_leaving": leaving, "saved": saved, name: value}
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        _delta_ops.backward(**arguments)

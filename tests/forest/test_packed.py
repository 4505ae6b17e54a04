import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import treefold
from treefold import _core

BATCH = [[1, 2, 3], [], [1, 2, 4], [5]]


def test_unpack_has_exact_gradients():
    packed = treefold.pack(BATCH)
    x = torch.randn(5, 2, 3, dtype=torch.float64, requires_grad=True)
    assert [row.shape for row in packed.unpack(x)] == [(n, 2, 3) for n in (3, 0, 3, 1)]
    assert torch.autograd.gradcheck(lambda x: tuple(packed.unpack(x)), x)


def test_unpack_is_one_gather_however_many_rows():
    packed = treefold.pack([[0, row] for row in range(50)])
    rows = packed.unpack(torch.zeros(51, requires_grad=True))
    assert len({row.grad_fn for row in rows}) == 1


def test_unpack_sums_bf16_gradients_in_float32():
    x = torch.zeros(1, 4, dtype=torch.bfloat16, requires_grad=True)
    rows = treefold.pack([[7]] * 1024).unpack(x)
    assert rows[0].dtype == torch.bfloat16
    torch.cat(rows).sum().backward()
    assert x.grad.tolist() == [[1024] * 4]


def test_a_batch_packed_for_inference_can_be_trained_on():
    with torch.inference_mode():
        packed = treefold.pack(BATCH)
        packed.unpack(packed.input_ids)
    weight = torch.ones(6, 1, requires_grad=True)
    torch.cat(packed.unpack(torch.embedding(weight, packed.input_ids))).sum().backward()
    assert weight.grad.flatten().tolist() == [0, 2, 2, 1, 1, 1]


@pytest.mark.parametrize(
    ("x", "error"),
    [
        (torch.zeros(7), ValueError),
        (torch.zeros(1, 5), ValueError),
        (torch.zeros(()), ValueError),
        (torch.zeros(5, device="meta"), ValueError),
        ([0] * 5, TypeError),
    ],
)
def test_unpack_refuses_what_disagrees_with_the_forest(x, error):
    with pytest.raises(error, match=r"^x: "):
        treefold.pack(BATCH).unpack(x)


def test_to_moves_the_tensors_and_shares_the_structure():
    packed = treefold.pack(BATCH)
    moved = packed.to("meta")
    assert moved.input_ids.is_meta
    assert moved.position_ids.is_meta
    assert moved.forest.device == torch.device("meta")
    assert moved.forest._table is packed.forest._table
    assert [len(row) for row in moved.unpack(moved.input_ids)] == [3, 0, 3, 1]
    assert packed.forest.device == torch.device("cpu")


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])
def test_copies_work_after_attention_has_planned(duplicate):
    packed = treefold.pack(BATCH)
    q = torch.randn(5, 1, 8)
    out = treefold.attention(q, q, q, packed.forest)
    twin = duplicate(packed)
    assert [row.tolist() for row in twin.unpack(twin.input_ids)] == BATCH
    assert torch.equal(treefold.attention(q, q, q, twin.forest), out)


def test_repr():
    assert repr(treefold.pack(BATCH)) == (
        "Packed(sequences=4, ratio=1.40, forest=Forest(tokens=5, runs=4, trees=2, device='cpu'))"
    )


def test_a_new_forest_is_not_compiled_again():
    counter = CompileCounter()
    total = torch.compile(lambda forest: forest._table.sum(), backend=counter, fullgraph=True)
    for runs in (2, 3, 4):
        forest = treefold.pack([[run] for run in range(runs)]).forest
        assert total(forest) == total(pickled(forest)) == runs
    assert counter.frame_count == 1


def test_a_damaged_table_is_refused():
    with pytest.raises(TypeError, match=r"^table: "):
        treefold.Forest(torch.tensor([1, 0, -1, 1]), "cpu")
    table = torch.tensor([2, 0, -1, 1, 1, 1], dtype=torch.int32)
    with pytest.raises(ValueError, match=r"^forest: run 1"):
        _core.Forest(table.data_ptr(), len(table))


def test_importing_and_packing_load_nothing_heavy():
    script = "import sys, treefold; treefold.pack([[1]]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert not {"transformers", "torch._dynamo"} & set(output.split())

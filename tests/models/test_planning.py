"""Planning takes memory for a batch's tokens, not for its rows times the longest."""

import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import build, pad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from treefold.models import Model
from treefold.models.plan import folded_plan, padded_plan, read_rows


@pytest.fixture(scope="module")
def model():
    return Model(build("qwen3"))


class LargestTensor(TorchDispatchMode):
    """tracemalloc sees NumPy's memory, but not PyTorch's."""

    nbytes = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.nbytes = max([self.nbytes, *(x.nbytes for x in tensors)])
        return result


@pytest.mark.parametrize("max_tokens", [None, 4000])
@pytest.mark.parametrize("folded", [True, False])
def test_one_long_row_beside_many_short_ones(model, folded, max_tokens):
    generator = torch.Generator().manual_seed(0)
    batch = [[5] * 4000, *torch.randint(97, (4000, 4), generator=generator).tolist()]
    loss_mask, tokens = [[1] * len(row) for row in batch], sum(map(len, batch))
    with LargestTensor() as largest:
        torch.zeros(1)  # the mode's first use imports much
        tracemalloc.start()
        try:
            rows = read_rows(model, batch, None, loss_mask, 1.0)
            kinds = [None] * len(batch)
            plan = folded_plan(rows, max_tokens) if folded else padded_plan(rows, kinds, max_tokens)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert len(plan.states) == tokens
    assert peak < 400 * tokens < len(batch) * 4000  # under a byte a slot
    assert largest.nbytes < 400 * tokens


@given(st.lists(st.lists(st.tuples(st.integers(0, 96), st.booleans()), max_size=5), min_size=1))
def test_ragged_rows_read_as_if_padded(model, batch):
    ids, keep = ([[token[part] for token in row] for row in batch] for part in range(2))
    (padded, real), (loss_mask, _) = pad(ids), pad(keep)
    temperature = torch.arange(1.0, len(batch) + 1)
    for arguments in ((ids, None, keep), (ids, None, loss_mask), (padded, real, loss_mask)):
        rows = read_rows(model, *arguments, temperature)
        assert (rows.shape, rows.lengths) == (padded.shape, list(map(len, ids)))
        assert rows.slots.tolist() == real.flatten().nonzero()[:, 0].tolist()
        assert rows.ids.tolist() == padded[real.bool()].tolist()
        assert rows.scored.tolist() == [x and n > 0 for row in keep for n, x in enumerate(row)]
        assert rows.temperature.tolist() == [n for n, row in enumerate(ids, 1) for _ in row]


def test_a_bad_flag_in_a_ragged_mask_names_its_row(model):
    with pytest.raises(ValueError, match=r"^loss_mask: row 2 holds 3(\.0)?, not 0 or 1"):
        read_rows(model, [[1, 2, 3], [], [4, 5]], None, [[1, 1, 1], [], [3, 1]], 1.0)

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treefold

BATCH = [[1, 2, 3], [1, 2, 4, 5], [], [6], [1, 2], [1, 2, 3, 7]]
INTEGER_DTYPES = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]

batches = st.lists(st.lists(st.sampled_from([0, 1, 2, 2**32, 2**63 - 1]), max_size=8), max_size=12)


def prefixes_depth_first(sequences):
    """A packed token is a distinct prefix. This is the order of a naive trie's nodes."""
    trie = {}
    for sequence in sequences:
        node = trie
        for token in sequence:
            node = node.setdefault(token, {})

    def visit(node, prefix):
        for token, child in node.items():
            yield (*prefix, token)
            yield from visit(child, (*prefix, token))

    return list(visit(trie, ()))


def check(packed, sequences):
    prefixes = prefixes_depth_first(sequences)
    assert packed.input_ids.dtype == packed.position_ids.dtype == torch.int64
    assert packed.input_ids.tolist() == [prefix[-1] for prefix in prefixes]
    assert packed.position_ids.tolist() == [len(prefix) - 1 for prefix in prefixes]
    assert len(packed.forest) == len(prefixes)
    assert packed.ratio == (sum(map(len, sequences)) / len(prefixes) if prefixes else 1)

    paths = packed.unpack(torch.arange(len(prefixes), device=packed.forest.device))
    assert [[prefixes[token] for token in path] for path in paths] == [
        [tuple(sequence[: end + 1]) for end in range(len(sequence))] for sequence in sequences
    ]


def test_layout_is_depth_first_with_maximal_runs():
    packed = treefold.pack(BATCH)
    assert packed.input_ids.tolist() == [1, 2, 3, 7, 4, 5, 6]
    assert packed.position_ids.tolist() == [0, 1, 2, 3, 2, 3, 0]
    assert packed.forest._table.tolist() == [7, 0, -1, 2, 0, 2, 0, 2, -1, 1]
    assert packed.ratio == 2


@given(batches)
def test_sequences_agree_with_a_trie(sequences):
    check(treefold.pack(sequences), sequences)
    check(treefold.pack([torch.tensor(sequence) for sequence in sequences]), sequences)


@given(st.data(), st.integers(0, 6), st.integers(0, 6))
def test_the_mask_alone_says_what_is_padding(data, rows, width):
    def draw(values):
        flat = data.draw(st.lists(values, min_size=rows * width, max_size=rows * width))
        return torch.tensor(flat, dtype=torch.int64).view(rows, width)

    ids, mask = draw(st.integers(0, 2)), draw(st.integers(0, 1))
    sequences = [row[keep == 1].tolist() for row, keep in zip(ids, mask, strict=True)]
    check(treefold.pack(ids, mask), sequences)
    check(treefold.pack(ids.masked_fill(mask == 0, -100), mask), sequences)
    check(treefold.pack(ids.tolist(), mask.tolist()), sequences)
    check(treefold.pack(ids), ids.tolist())


ROW_FORMS = {
    "tuple": tuple,
    "bytes": bytes,
    "iterator": iter,
    "numpy scalars": lambda row: list(np.array(row, dtype=np.int16)),
    "tensor scalars": lambda row: list(torch.tensor(row)),
    "object array": lambda row: np.array(row, dtype=object),
    "big-endian array": lambda row: np.array(row, dtype=">i8"),
    "reversed array": lambda row: np.array(row[::-1])[::-1],
    "strided int64": lambda row: torch.tensor(row).repeat_interleave(2)[::2],
    "strided int32": lambda row: torch.tensor(row).int().repeat_interleave(2)[::2],
    "offset tensor": lambda row: torch.tensor([9, *row])[1:],
    "parameter": lambda row: torch.nn.Parameter(torch.tensor(row), requires_grad=False),
}


@pytest.mark.parametrize("form", ROW_FORMS)
def test_forms_of_a_row(form):
    check(treefold.pack([ROW_FORMS[form](row) for row in BATCH]), BATCH)


def test_forms_of_a_batch():
    tensors = [torch.tensor(row, dtype=torch.int64) for row in BATCH]
    mixed = [form(row) for form, row in zip(itertools.cycle([list, np.array, torch.tensor]), BATCH)]
    nested = torch.nested.nested_tensor(tensors, layout=torch.jagged)
    for batch in [tuple(BATCH), iter(BATCH), np.array(BATCH, dtype=object), mixed, nested]:
        check(treefold.pack(batch), BATCH)


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("name", INTEGER_DTYPES)
def test_integer_dtypes(library, name):
    dtype = getattr(library, name)
    check(treefold.pack([library.asarray(row, dtype=dtype) for row in BATCH]), BATCH)
    square = [[1, 127], [1, 3]]
    check(treefold.pack(library.asarray(square, dtype=dtype)), square)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.bfloat16])
def test_masks_of_any_dtype_and_strides(dtype):
    ids = torch.tensor([[0, 1, 2, 3], [1, 2, 4, 0], [0, 1, 2, 0]]).T.contiguous().T
    mask = torch.tensor([[0, 1, 1, 1], [1, 1, 1, 0], [0, 1, 1, 0]], dtype=dtype).T.contiguous().T
    check(treefold.pack(input_ids=ids, attention_mask=mask), [[1, 2, 3], [1, 2, 4], [1, 2]])


def test_long_rows_that_must_be_copied():
    rows = [torch.arange(start, start + 1_500_000, dtype=torch.int32) for start in (0, 1, 2)]
    rows.append(torch.arange(3_000_000, dtype=torch.int32) + 3)
    assert torch.equal(treefold.pack(rows).input_ids, torch.cat(rows).long())


def test_the_result_does_not_alias_the_input():
    ids = torch.tensor([[1, 2, 3]])
    packed = treefold.pack(ids)
    ids.zero_()
    check(packed, [[1, 2, 3]])


IDS = torch.tensor([[1, 2], [3, 4]])
ONES = torch.ones_like(IDS)
TOO_LARGE = np.array([[1, 2], [3, 2**63]], dtype=np.uint64)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[1], [1, -5]],), ValueError, "sequences: row 1 holds the negative id -5"),
        ((IDS * torch.tensor([[1], [-1]]),), ValueError, "input_ids: row 1 holds the negative"),
        (([[1], [1.5]],), TypeError, "sequences: row 1 holds 1.5"),
        (([[1], [2, True]],), TypeError, "sequences: row 1 holds True"),
        (([list(torch.tensor([True]))],), TypeError, "sequences: row 0 holds True"),
        (([[1, None]],), TypeError, "sequences: row 0 holds None"),
        (([[[1, 2]]],), TypeError, r"sequences: row 0 holds \[1, 2\]"),
        (([[1], [2**63]],), ValueError, "sequences: row 1 .* does not fit"),
        (([[-(10**5000)]],), ValueError, "sequences: row 0 .* does not fit"),
        ((list(TOO_LARGE),), ValueError, "sequences: row 1 .* does not fit"),
        ((TOO_LARGE,), ValueError, "input_ids: row 1 .* does not fit"),
        (([IDS[0], IDS[1] / 2],), TypeError, "sequences: row 1 must hold integers"),
        ((IDS.bfloat16(),), TypeError, "input_ids: must hold integers, not torch.bfloat16"),
        ((IDS.bool(),), TypeError, "input_ids: must hold integers"),
        (([1, 2, 3],), TypeError, "sequences: row 0 must be a sequence of ids, not int"),
        ((["text"],), TypeError, "sequences: row 0 must be a sequence of ids, not str"),
        (([{1, 2}],), TypeError, "sequences: row 0 must be a sequence of ids, not set"),
        (([IDS],), ValueError, r"sequences: row 0 .* shape \[2, 2\]"),
        (([IDS[0].to("meta")],), TypeError, "sequences: row 0 cannot be read"),
        (([IDS[0].to_sparse()],), TypeError, "sequences: row 0 cannot be read"),
        ((None,), TypeError, "sequences: must be"),
        (({"input_ids": IDS},), TypeError, "sequences: must be .* not dict"),
        ((IDS[0],), ValueError, r"input_ids: must have shape \[rows, length\], not \[2\]"),
        (([[1, 2], [3]], ONES), ValueError, "input_ids: row 1 has 1 ids"),
        (([IDS[0], IDS[1].to("meta")], ONES), ValueError, "input_ids: rows lie on cpu and meta"),
        ((IDS, ONES[:1]), ValueError, "attention_mask: must have the shape"),
        ((IDS, [[1, 1], [1]]), ValueError, "attention_mask: must have the shape"),
        ((IDS, torch.tensor([[1, 1], [1, 2]])), ValueError, "attention_mask: row 1 holds 2"),
        ((IDS, ONES / 2), ValueError, "attention_mask: row 0 holds 0.5"),
        ((IDS, ONES * torch.nan), ValueError, "attention_mask: row 0 holds nan"),
        ((IDS, [["1", "1"], ["1", "1"]]), TypeError, "attention_mask: must hold 0 and 1"),
        ((IDS, True), TypeError, "attention_mask: must be"),
    ],
)
def test_mistakes_are_named(arguments, error, message):
    with pytest.raises(error, match=f"^{message}"):
        treefold.pack(*arguments)


def test_too_many_tokens_are_refused():
    never_touched = np.zeros((1, 2**27 + 1), dtype=np.int64)
    with pytest.raises(ValueError, match=r"^input_ids: row 0 .* 134217728 tokens"):
        treefold.pack(never_touched)


@pytest.mark.gpu
def test_results_stay_on_the_gpu():
    ids = IDS.cuda()
    for packed in [
        treefold.pack(ids, ONES.cuda()),
        treefold.pack(list(ids)),
        treefold.pack(IDS).to("cuda"),
    ]:
        assert packed.input_ids.device == packed.position_ids.device == ids.device
        assert packed.forest.device == ids.device
        check(packed, IDS.tolist())
    with pytest.raises(ValueError, match=r"^sequences: rows lie on cpu and cuda"):
        treefold.pack([IDS[0], ids[1]])

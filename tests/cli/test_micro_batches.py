import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from treefold.cli._micro_batches import folded_micro_batches, unfolded_micro_batches
from treefold.cli.rollouts._sequences import Sequence

ROWS = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=8), min_size=1)


def sequences(rows):
    return [Sequence(np.array(row), np.ones(len(row), bool), 0, 0, np.array(row)) for row in rows]


@given(ROWS, st.integers(1, 40))
def test_folded_micro_batches_keep_the_budget(rows, budget):
    plan = folded_micro_batches(sequences(rows), budget)
    assert sorted(member for part in plan for member in part.members) == list(range(len(rows)))
    for part in plan:
        prefixes = {tuple(rows[m][: end + 1]) for m in part.members for end in range(len(rows[m]))}
        assert part.tokens == len(prefixes)
        assert part.tokens <= budget or len(part.members) == 1


@given(ROWS, st.integers(1, 40))
def test_unfolded_micro_batches_keep_the_budget_and_pad_little(rows, budget):
    plan = unfolded_micro_batches(sequences(rows), budget)
    assert sorted(member for part in plan for member in part.members) == list(range(len(rows)))
    for part in plan:
        lengths = [len(rows[member]) for member in part.members]
        assert 0.95 * part.tokens <= sum(lengths) <= part.tokens == max(lengths) * len(lengths)
        assert part.tokens <= budget or len(part.members) == 1


def test_scattered_groups_stay_whole():
    rows = [[group] * 20 + [answer] * 5 for answer in range(4) for group in range(3)]
    plan = folded_micro_batches(sequences(rows), 70)
    assert [part.members for part in plan] == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]

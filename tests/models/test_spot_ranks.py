"""The spot check on two ranks, of which only one has a batch that shows the fault."""

import pytest
import torch
import torch.distributed as dist
from test_backward_ranks import NONE, shard, whole
from test_spot import BATCH, faulty
from test_ulysses import through_score
from tiny_models import assert_same_gradients, gradients, pad, row_by_row
from torch.nn.parallel import DistributedDataParallel
from two_ranks import on_two_ranks
from updates import Loss, group

import treefold

SHORT = pad(group(6, 2, 5))


def in_pieces(wrapper, loss, ids, mask, **options):
    treefold.backward(wrapper, loss, ids, mask, max_tokens=140, **options)


def check_ranks(wrap):
    for update, other in (through_score, SHORT), (in_pieces, NONE):
        model, reference, pair = faulty(), faulty(), (other, BATCH)
        wrapper, own = wrap(model), pair[dist.get_rank()]
        update(wrapper, Loss(SHORT[0].shape), *SHORT, strict=True)  # so that one rank alone is due
        with pytest.raises(ValueError, match=r"spot check of row 0 on rank 1 .*ScaledByIndex"):
            update(wrapper, Loss(own[0].shape), *own, strict=True)

        model.zero_grad()
        with pytest.warns(UserWarning, match="unfolded"):
            update(wrapper, Loss(own[0].shape), *own, entropy=True)
        loss = sum(Loss(ids.shape).of(*row_by_row(reference, ids, mask)) for ids, mask in pair)
        assert_same_gradients(whole(model), gradients(reference, loss / 2))

    with pytest.raises(ValueError, match="spot check"), torch.no_grad():
        treefold.score(wrap(faulty()), *BATCH, strict=True, sequence_group=dist.group.WORLD)


def run_rank():
    check_ranks(shard)
    check_ranks(DistributedDataParallel)


def test_a_mismatch_on_one_rank_is_one_on_all(tmp_path):
    on_two_ranks(run_rank, "cpu", tmp_path)

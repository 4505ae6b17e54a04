"""The checks of the CPU's ranks, on a GPU. NCCL hangs where gloo forgives, and takes no CPU tensor.

Two processes take turns on one card, which makes collectives slow, so this is a selection.
"""

import pytest
import test_backward_ranks as data_parallel
import test_spot_ranks as spot
import test_ulysses as ulysses
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from two_ranks import on_two_ranks
from updates import Loss

pytestmark = pytest.mark.gpu

WRAPPERS = pytest.mark.parametrize(
    "wrap", [DistributedDataParallel, ulysses.shard], ids=["ddp", "fsdp2"]
)
FAMILIES = ("qwen3", "qwen3_5_text")


def check_data_parallel(wrap):
    for family in FAMILIES:
        model = data_parallel.training(False, family)
        wrapped = wrap(model)
        for pair in data_parallel.PAIRS[::2]:  # forests that differ; a rank with none
            ids, mask = pair[dist.get_rank()]
            ulysses.through_score(wrapped, Loss(ids.shape), ids, mask, entropy=True, strict=True)
            data_parallel.assert_averaged(model, pair)
            data_parallel.update(wrapped, pair)
            data_parallel.assert_averaged(model, pair)
    data_parallel.check_failures(wrapped, model)


def check_ulysses(wrap):
    for family in FAMILIES:
        ulysses.check_updates(wrap, family)


def check_faults(wrap):
    ulysses.check_bad_batches(wrap)
    ulysses.check_refusals()
    spot.check_ranks(wrap)


@WRAPPERS
def test_score_and_backward_average_the_ranks_gradients(wrap, tmp_path):
    on_two_ranks(check_data_parallel, "cuda", tmp_path, wrap)


@WRAPPERS
def test_ulysses_gives_one_process_s_gradients(wrap, tmp_path):
    on_two_ranks(check_ulysses, "cuda", tmp_path, wrap)


@WRAPPERS
def test_a_fault_on_one_rank_raises_on_all(wrap, tmp_path):
    on_two_ranks(check_faults, "cuda", tmp_path, wrap)

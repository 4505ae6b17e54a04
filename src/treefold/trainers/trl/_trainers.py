"""The classes of `treefold.trl`."""

import trl

from treefold.trainers.trl import _obstacles
from treefold.trainers.trl._deferring import Deferring
from treefold.trainers.trl._each_call import FoldingEachCall

_obstacles.check_version()


class GRPOTrainer(Deferring, trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's `GRPOTrainer`, with each prefix that rows share computed once an optimizer step.

    It takes the same arguments, and three more.

    Args:
        keep_groups: where one generation feeds several optimizer steps, give each step whole
            groups, not the shuffled rows that TRL would. That saves more, and changes the result.
        share_dropout: fold a model that has dropout outside attention, such as LoRA's; rows that
            share a token then share its masks. If false, such a model runs unfolded.
        max_tokens: the most tokens in one call of the model, not counting the prefix they follow.
            By default, as many as the GPU has room for.
    """

    _stock = trl.GRPOTrainer


class RLOOTrainer(Deferring, trl.RLOOTrainer):  # type: ignore[misc]
    """TRL's `RLOOTrainer`, folded as `GRPOTrainer` is, and with the same three more arguments."""

    _stock = trl.RLOOTrainer


class DPOTrainer(FoldingEachCall, trl.DPOTrainer):  # type: ignore[misc]
    """TRL's `DPOTrainer`, with its models folded. It also takes `share_dropout`."""


class KTOTrainer(FoldingEachCall, trl.KTOTrainer):  # type: ignore[misc]
    """TRL's `KTOTrainer`, with its models folded. It also takes `share_dropout`."""


class SFTTrainer(FoldingEachCall, trl.SFTTrainer):  # type: ignore[misc]
    """TRL's `SFTTrainer`, with its model folded. It also takes `share_dropout`."""


class RewardTrainer(FoldingEachCall, trl.RewardTrainer):  # type: ignore[misc]
    """TRL's `RewardTrainer`, with its model folded. It also takes `share_dropout`."""


class DistillationTrainer(FoldingEachCall, trl.DistillationTrainer):  # type: ignore[misc]
    """TRL's `DistillationTrainer`, with its models folded. It also takes `share_dropout`."""

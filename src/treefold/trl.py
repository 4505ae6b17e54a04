"""TRL's trainers, computing each distinct token once. See docs/trl.md."""

from treefold._errors import needs_extra

with needs_extra("trl"):
    from treefold.trainers.trl._trainers import (
        DistillationTrainer,
        DPOTrainer,
        GRPOTrainer,
        KTOTrainer,
        RewardTrainer,
        RLOOTrainer,
        SFTTrainer,
    )

__all__ = [
    "DPOTrainer",
    "DistillationTrainer",
    "GRPOTrainer",
    "KTOTrainer",
    "RLOOTrainer",
    "RewardTrainer",
    "SFTTrainer",
]

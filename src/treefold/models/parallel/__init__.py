"""Several ranks: with copies or shards of a model (DDP, FSDP), or slices of a batch (Ulysses)."""

from treefold.models.parallel._deepspeed import Pending
from treefold.models.parallel._ranks import Ranks
from treefold.models.parallel._ulysses import Slice, SlicedFold, check_sequence_group

__all__ = ["Pending", "Ranks", "Slice", "SlicedFold", "check_sequence_group"]

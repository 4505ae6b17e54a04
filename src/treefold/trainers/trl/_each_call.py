"""For trainers whose rows share prefixes within a micro-batch, as the two of a pair do."""

from typing import Any

import torch

from treefold.models import fold, folding_of
from treefold.trainers.trl import _obstacles
from treefold.trainers.trl._base import SAVING, Base


class FoldingEachCall(Base):
    """Folds the trainer's models in place, and logs the saving. All else is TRL's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._counts: dict[str, torch.Tensor] = {}  # tokens and those computed, since the last log
        super().__init__(*args, **kwargs)
        self._fold_models()

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        mode = "train" if self.model.training else "eval"
        before = self._count()
        result = super().compute_loss(*args, **kwargs)
        counts = (self._count() - before).to(self.accelerator.device, non_blocking=True)
        self._counts[mode] = self._counts.get(mode, 0) + self.accelerator.reduce(counts, "sum")
        return result

    def log(self, *args: Any, **kwargs: Any) -> None:
        mode = "train" if self.model.training else "eval"
        if mode in self._counts:
            tokens, computed = self._counts.pop(mode).tolist()
            self._metrics[mode][SAVING] = [tokens / computed if computed else 1.0]
        super().log(*args, **kwargs)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        self._fold_models()  # DPO and KTO call this before their __init__ ends
        return super()._precompute_ref_logps(*args, **kwargs)

    def _fold_models(self) -> None:
        if cause := _obstacles.in_parallelism(self):
            self._warn_unfolded(cause)
            return
        others = (getattr(self, name, None) for name in ("ref_model", "teacher_model"))
        for model in self.model, *others, *getattr(self, "teacher_models", {}).values():
            if isinstance(model, torch.nn.Module) and folding_of(model) is None:
                fold(model, share_dropout=self._share_dropout)

    def _count(self) -> torch.Tensor:
        folding = folding_of(self.model)
        return torch.tensor([0, 0] if folding is None else [folding.tokens, folding.computed])

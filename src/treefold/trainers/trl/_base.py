"""What all of treefold's TRL trainers have."""

import warnings
from typing import TYPE_CHECKING, Any

from treefold.forest._inputs import check_flags

SAVING = "treefold/saving"

if TYPE_CHECKING:
    from trl.trainer.base_trainer import _BaseTrainer as _Trainer
else:
    _Trainer = object


class Base(_Trainer):  # type: ignore[misc]
    """Comes before one of TRL's trainers among a class's bases."""

    def __init__(self, *args: Any, share_dropout: bool = True, **kwargs: Any) -> None:
        check_flags(share_dropout=share_dropout)
        self._share_dropout = share_dropout
        self._warned: set[str] = set()
        super().__init__(*args, **kwargs)

    def _warn_unfolded(self, cause: str) -> None:
        self._warn(f"treefold runs {self._name}Trainer unfolded: {cause}")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)

"""The forward passes of a plan's pieces, depth first."""

import functools
from contextlib import ExitStack

from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from treefold.forest import Packed
from treefold.models._model import Model
from treefold.models.mixers import Fold
from treefold.models.parallel import Slice, SlicedFold
from treefold.models.plan import Piece, Plan
from treefold.models.readouts import Reading, Readout
from treefold.models.run._call import call_folded
from treefold.models.run._draws import Draws
from treefold.models.run._encoder import Encoder, two_way_of
from treefold.models.run._held import HeldFold, numbered_layers
from treefold.models.run._ledger import Ledger


class Walk(ExitStack):
    """A context, which must enclose the forward and backward passes of held pieces."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        keep_attention: bool = False,
        sequence_group: ProcessGroup | None = None,
        draws: Draws | None = None,
    ) -> None:
        super().__init__()
        self.model, self.plan = model, plan
        self._keep_attention, self._sequence_group = keep_attention, sequence_group
        self._holds = any(piece.held for piece in plan.pieces)
        self._ledgers: list[Ledger] = []  # of the latest piece and those above it, by depth
        self._draws = draws or Draws(model)
        has_company = plan.rows.images is not None and (
            sequence_group is not None
            or model.is_sharded
            or any(isinstance(module, DistributedDataParallel) for module in model.modules)
        )
        self._encoder = Encoder(model, plan.rows, always=has_company)

    def __enter__(self) -> "Walk":
        self.callback(self._ledgers.clear)
        if self._holds:
            self.enter_context(numbered_layers(self.model))
        return self

    def forward(self, piece: Piece, readout: Readout) -> Reading:
        """The latest piece that is one less deep must be this one's parent."""
        del self._ledgers[piece.depth :]
        ledger = Ledger(piece, self._ledgers[-1] if self._ledgers else None)
        self._ledgers.append(ledger)
        with self._draws.of(piece):
            reading = self._read(piece, ledger, readout)
        ledger.forward_is_over = True
        return reading

    def leave(self) -> None:
        """After the backward pass of the deepest piece that is still open."""
        if self._ledgers.pop().d_leaving:
            raise RuntimeError("model: a shared prefix's backward pass skipped one of its mixers")

    def _read(self, piece: Piece, ledger: Ledger, readout: Readout) -> Reading:
        model, tokens, width = self.model, piece.tokens, piece.shape[1]
        if not isinstance(tokens, Packed):
            with self._encoder.showing(piece) as model:
                return readout(functools.partial(model, *tokens), width, piece.targets)

        where = tokens.forest.to(model.device), str(model.config._attn_implementation)
        fold = HeldFold(*where, ledger) if self._holds else Fold(*where)
        fold.two_way = two_way_of(self.plan.rows.images, piece)
        call = functools.partial(call_folded, keep_attention=self._keep_attention)
        if (group := self._sequence_group) is None:
            with self._encoder.showing(piece) as model:
                return readout(functools.partial(call, model, tokens, fold), width, piece.targets)
        own, fold = Slice(piece, group), SlicedFold(fold, width, group)
        with self._encoder.showing(piece, own.sources) as model:
            run = functools.partial(call, model, own, fold)
            outputs, values = readout(run, own.width, own.targets)
        return Reading(outputs, own.joined(values))

"""What the recurrent mixers share. Each hands on one state at each fork."""

import torch
from torch import Tensor, nn

from treefold.models._obstacle import Obstacle
from treefold.models.mixers._mixer import Fold, Inputs, Mixer, Options


class Site:
    """A layer in one folded call. The stand-ins for its functions take this first."""

    def __init__(self, fold: Fold, layer: nn.Module) -> None:
        self.fold, self.layer = fold, layer

    def mix(self, mixer: Mixer, inputs: Inputs, options: Options) -> Tensor:
        # A reentrant checkpoint runs a layer inside an autograd function, where this flag is off.
        # It would recompute the layer with the stock functions, and never notice.
        eager = not torch.compiler.is_compiling()
        if eager and self.fold.expects_graph and not torch._C._is_fwd_grad_enabled():
            raise RuntimeError(
                f"model: treefold.{mixer.name} runs under checkpointing other than "
                "gradient_checkpointing_enable() and checkpoint_wrapper()"
            )
        return self.fold.mix(mixer, self.layer, inputs, options)

    def refuse_given(self, mixer: Mixer, **arguments: object) -> None:
        for name, value in arguments.items():
            if value is not None:
                self.fold.refuse(Obstacle(f"it needs {name}, which treefold.{mixer.name} lacks"))


def only(states: list[Tensor]) -> Tensor | None:
    """A recurrence's `entering` or `d_leaving`, as its operator takes it."""
    return states[0] if states else None

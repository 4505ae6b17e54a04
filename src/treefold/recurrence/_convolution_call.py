"""A checked call of the convolution, as a back end receives it."""

from dataclasses import dataclass

from torch import Tensor

from treefold import _core
from treefold._operators.tensors import DTYPES, address
from treefold.recurrence._plans import Planned


@dataclass(slots=True)
class Call:
    """See csrc/recurrence/convolution/convolution.h."""

    planned: Planned
    x: Tensor
    taps: Tensor
    entering: Tensor | None
    silu: bool

    @property
    def width(self) -> int:
        return self.taps.shape[0] - 1

    def native(self) -> _core.ConvolutionInputs:
        x = self.x
        return _core.ConvolutionInputs(
            dtype=DTYPES[x.dtype],
            channels=x.shape[1],
            width=self.width,
            silu=self.silu,
            x=x.data_ptr(),
            x_stride=x.stride(0),
            taps=self.taps.data_ptr(),
            entering=address(self.entering),
        )

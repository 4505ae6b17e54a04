"""The short causal convolution. Its state is the last few inputs, and its heads are channels."""

from torch import Tensor

from treefold.forest import Forest
from treefold.models._obstacle import Obstacle
from treefold.models.mixers._mixer import Context, Inputs, Mixer, Options, in_one_dtype
from treefold.models.mixers._site import Site, only
from treefold.recurrence import _convolution_ops as _ops


class _Convolution(Mixer):
    name = "convolve"
    recurrent = True
    token_inputs, parameters = 1, 2  # x; weight, bias
    options = "str? activation"

    def mix(self, inputs: Inputs, forest: Forest, options: Options) -> Tensor:
        out: Tensor = _ops.run(*inputs, None, forest._table, None, *options)[0]
        return out

    def allocate(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return inputs[0].new_empty(inputs[0].shape), inputs[0].new_empty(0)

    def forward(
        self, inputs: Inputs, context: Context, options: Options
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        table, entering, exits = context
        out, leaving = _ops.forward(*inputs, only(entering), table, exits, *options)
        return out, out.new_empty(0), [leaving]

    def backward(
        self,
        d_out: Tensor,
        d_leaving: list[Tensor],
        results: tuple[Tensor, Tensor],
        inputs: Inputs,
        context: Context,
        options: Options,
    ) -> list[Tensor]:
        table, entering, exits = context
        gradients: list[Tensor] = _ops.backward(
            d_out, only(d_leaving), *inputs, only(entering), table, exits, *options
        )
        return gradients


CONVOLUTION = _Convolution()


def causal_conv1d(
    site: Site,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    initial_states: Tensor | None = None,
    dilation: int = 1,
    **_: object,
) -> Tensor:
    """Takes and returns [1, channels, T]."""
    gaps = None if dilation == 1 else dilation
    site.refuse_given(CONVOLUTION, initial_states=initial_states, dilation=gaps)
    if activation not in (None, "silu", "swish"):
        site.fold.refuse(Obstacle(f"its convolution's activation is {activation}, not silu"))
    (rows,) = in_one_dtype(x.squeeze(0).transpose(0, 1))
    out = site.mix(CONVOLUTION, (rows, weight, bias), (None if activation is None else "silu",))
    return out.to(x.dtype)[None].transpose(1, 2)

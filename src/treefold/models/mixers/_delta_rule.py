"""The gated delta rule, and Mamba-2, which is the same recurrence without its correction."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from treefold.forest import Forest
from treefold.models.mixers._mixer import Context, Inputs, Mixer, Options, in_one_dtype
from treefold.models.mixers._site import Site, only
from treefold.recurrence import _delta_ops as _ops


class _DeltaRule(Mixer):
    name = "delta_rule"
    recurrent = True
    token_inputs, parameters = 5, 0  # q, k, v, g, beta
    options = "float? scale, bool normalize, bool correct"

    def mix(self, inputs: Inputs, forest: Forest, options: Options) -> Tensor:
        out: Tensor = _ops.run(*inputs, None, forest._table, None, *options)[0]
        return out

    def allocate(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        v = inputs[2]
        return v.new_empty(v.shape), v.new_empty(_ops._saved_shape(v), dtype=torch.uint8)

    def forward(
        self, inputs: Inputs, context: Context, options: Options
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        table, entering, exits = context
        out, leaving, saved = _ops.forward(*inputs, only(entering), table, exits, *options)
        return out, saved, [leaving]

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
            d_out, only(d_leaving), results[1], *inputs, only(entering), table, exits, *options
        )
        return gradients


DELTA_RULE = _DeltaRule()


def gated_delta_rule(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, None]:
    """Takes and returns [1, T, heads, ...], and no final state."""
    site.refuse_given(DELTA_RULE, scale=scale, initial_state=initial_state)
    q, k, v = in_one_dtype(query.squeeze(0), key.squeeze(0), value.squeeze(0))
    inputs = q, k, v, g.squeeze(0), beta.squeeze(0)
    out = site.mix(DELTA_RULE, inputs, (None, use_qk_l2norm_in_kernel, True))
    return out.to(query.dtype)[None], None


def mamba2_scan(
    site: Site,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: object,
) -> Tensor | tuple[Tensor, None]:
    """Takes and returns [1, T, heads, ...], and no final state."""
    site.refuse_given(DELTA_RULE, z=z, initial_states=initial_states)
    step = dt.squeeze(0).float()
    step = step if dt_bias is None else step + dt_bias
    step = (softplus(step) if dt_softplus else step).clamp(*dt_limit)
    q, k, v = in_one_dtype(C.squeeze(0), B.squeeze(0), x.squeeze(0))
    out = site.mix(DELTA_RULE, (q, k, v, A * step, step), (1.0, False, False))[None]
    if D is not None:
        out = torch.addcmul(out, x, D.view(len(D), -1).to(x.dtype))
    out = out.to(x.dtype)
    return (out, None) if return_final_states else out

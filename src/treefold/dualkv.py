"""DualKV's attention function (arXiv 2605.15422), on treefold's kernels."""

from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treefold._operators import arguments, checks
from treefold.attention import _checks, _ops

__all__ = ["flash_attn_dualkv_varlen_func"]


def flash_attn_dualkv_varlen_func(
    q: Tensor,
    k_context: Tensor,
    v_context: Tensor,
    k_decoded: Tensor,
    v_decoded: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k_decoded: Tensor,
    max_seqlen_q: int,
    context_seqlen: int,
    max_seqlen_k_decoded: int,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Attention of responses to one prompt: a query sees the prompt, and its response up to itself.

    `q`, `k_decoded` and `v_decoded` hold the responses, [tokens, heads, size], packed by their
    offsets. `k_context` and `v_context` hold the prompt once. All five get gradients. `causal` must
    be True; its default is DualKV's.
    """
    if not causal:
        raise ValueError("causal: must be True; a response's tokens never see later ones")
    q = arguments.autocast("q", q)
    k_context = arguments.autocast("k_context", k_context)
    v_context = arguments.autocast("v_context", v_context)
    k_decoded = arguments.autocast("k_decoded", k_decoded)
    v_decoded = arguments.autocast("v_decoded", v_decoded)
    scale = arguments.as_float("softmax_scale", softmax_scale)
    context = arguments.as_int("context_seqlen", context_seqlen)

    # The op checks these too, but under its own names.
    checks.check_devices(
        "q", q, k_context=k_context, v_context=v_context, k_decoded=k_decoded, v_decoded=v_decoded
    )
    _checks.check_queries(q)
    _checks.check_keys_values(q, k_decoded, v_decoded, ("k_decoded", "v_decoded"))
    if k_context.ndim == 3 and k_context.shape[0] != context:
        raise ValueError(f"context_seqlen: is {context}, but k_context has {len(k_context)} tokens")
    _checks.check_context("k_context", k_context, context, like=k_decoded)
    _checks.check_context("v_context", v_context, context, like=v_decoded)
    checks.check_factor("softmax_scale", scale)

    # Offsets are data, which a compiled graph cannot branch on.
    find_table = torch.compiler.disable(_table) if torch.compiler.is_compiling() else _table
    table = find_table(
        q, cu_seqlens_q, cu_seqlens_k_decoded, max_seqlen_q, context, max_seqlen_k_decoded
    )
    return _ops.attend(
        q, k_decoded, v_decoded, k_context, v_context, None, table, scale, None, None, False
    )


@dataclass
class _Responses:
    """What an offsets tensor said, at `version`."""

    lengths: list[int]
    version: int | None = None
    tables: dict[int, Tensor] = field(default_factory=dict)  # by the context's length


_responses = WeakIdKeyDictionary()


def _table(
    q: Tensor, q_offsets: Tensor, k_offsets: Tensor, max_q: int, context: int, max_k: int
) -> Tensor:
    """The forest's table. Every layer gets the same tensor, and with it the same plans."""
    responses = _read("cu_seqlens_q", q_offsets)
    lengths = responses.lengths
    if sum(lengths) != len(q):
        raise ValueError(f"cu_seqlens_q: ends at {sum(lengths)}, but q has {len(q)} tokens")
    if k_offsets is not q_offsets and _read("cu_seqlens_k_decoded", k_offsets).lengths != lengths:
        raise ValueError("cu_seqlens_k_decoded: must equal cu_seqlens_q: each key has its query")
    longest = max(lengths, default=0)
    for name, bound in ("max_seqlen_q", max_q), ("max_seqlen_k_decoded", max_k):
        if arguments.as_int(name, bound) < longest:
            raise ValueError(f"{name}: is {bound}, but a response has {longest} tokens")

    if context not in responses.tables:
        runs = [(-1, context)] if context > 0 else []
        parent = len(runs) - 1
        runs += [(parent, length) for length in lengths if length > 0]
        rows = [(context + len(q), context), *runs]
        responses.tables[context] = torch.tensor(rows, dtype=torch.int32, device="cpu").flatten()
    return responses.tables[context]


def _read(name: str, offsets: Tensor) -> _Responses:
    arguments.check_tensor(name, offsets)
    known: _Responses | None = _responses.get(offsets)
    # Reading from a GPU waits for it, so there we trust the version, if PyTorch keeps one.
    version = None if offsets.is_cpu or offsets.is_inference() else offsets._version
    if known is not None and version is not None and known.version == version:
        return known

    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}: must be int32 or int64, not {offsets.dtype}")
    if offsets.ndim != 1 or len(offsets) == 0:
        raise ValueError(f"{name}: must have shape [responses + 1], not {list(offsets.shape)}")
    values = offsets.tolist()
    lengths = [end - begin for begin, end in pairwise(values)]
    if values[0] != 0 or min(lengths, default=0) < 0:
        raise ValueError(f"{name}: must start at 0 and never decrease")
    if known is None or known.lengths != lengths:
        known = _responses[offsets] = _Responses(lengths)
    known.version = version
    return known

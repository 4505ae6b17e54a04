"""What a user can do today without treefold. Each peer is built from a workload and maps
q [T, H, D] and k, v [T, Hkv, D] to out [T, H, D], differentiably."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

aten = torch.ops.aten


def flex(workload):
    """FlexAttention with the forest as a block mask: the one peer that takes any forest."""
    end = workload.layout()[1].cuda()
    tokens = len(end)
    padded = torch.cat([end, end.new_zeros(-tokens % 128)])
    mask = torch.compile(create_block_mask, dynamic=False)(
        lambda b, h, i, j: (j <= i) & (i < padded[j]), None, None, tokens, tokens
    )
    kernel = torch.compile(flex_attention, dynamic=False)

    def attend(q, k, v):
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        options = {"fwd_num_stages": 2} if q.shape[-1] > 256 else None  # three would not fit
        out = kernel(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options)
        return out[0].transpose(0, 1)

    return attend


class Cudnn:
    """Dense attention on [B, S, H, D], with the log-sum-exp as [B, H, S]."""

    @staticmethod
    def forward(q, k, v, causal):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)
        return out.transpose(1, 2), lse.reshape(q.shape[:3])

    @staticmethod
    def backward(grad, q, k, v, out, lse, causal):
        seed = torch.zeros((), dtype=torch.int64, device=q.device)
        views = (x.transpose(1, 2) for x in (grad, q, k, v, out))
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *views, lse[..., None], seed, seed, None, None, None,
            q.shape[1], k.shape[1], 0.0, causal,
        )  # fmt: skip
        return [x.transpose(1, 2) for x in grads]


class Efficient:
    """The same through PyTorch's memory-efficient kernel, on lengths that 32 divides."""

    @staticmethod
    def forward(q, k, v, causal):
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *_ungrouped(q, k, v), None, True, 0.0, causal
        )
        return out.transpose(1, 2), lse

    @staticmethod
    def backward(grad, q, k, v, out, lse, causal):
        seed = torch.zeros((), dtype=torch.int64)
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            grad.transpose(1, 2), *_ungrouped(q, k, v), None, out.transpose(1, 2), lse.contiguous(),
            seed, seed, 0.0, [True, True, True, False], causal,
        )  # fmt: skip
        dk, dv = (x.unflatten(1, (k.shape[2], -1)).sum(2) for x in (dk, dv))
        return [x.transpose(1, 2) for x in (dq, dk, dv)]


def _ungrouped(q, k, v):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    return [x.transpose(1, 2) for x in (q, k, v)]


class Flash3:
    """The same through FlashAttention-3, where its operators are loaded."""

    @staticmethod
    def forward(q, k, v, causal):
        return torch.ops.flash_attn_3.fwd(q, k, v, is_causal=causal, num_splits=1)[:2]

    @staticmethod
    def backward(grad, q, k, v, out, lse, causal):
        grads = [torch.empty_like(x) for x in (q, k, v)]
        torch.ops.flash_attn_3.bwd(grad, q, k, v, out, lse, *grads, is_causal=causal)
        return grads


@torch.compile(dynamic=False)
def _merge(out_a, lse_a, out_b, lse_b):
    lse = torch.logaddexp(lse_a, lse_b)
    weight = torch.exp(lse_a - lse).transpose(1, 2)[..., None]
    return (out_a * weight + out_b * (1 - weight)).to(out_a.dtype), lse


class _Cascade(torch.autograd.Function):
    """Three dense calls (prompt, responses, responses on prompt), merged by log-sum-exp."""

    @staticmethod
    def forward(ctx, q, k, v, dense, n, p):
        heads = q.shape[1]
        prompt = [x[None, :p] for x in (q, k, v)]
        own = [x[p:].unflatten(0, (n, -1)) for x in (q, k, v)]
        out_p, lse_p = dense.forward(*prompt, True)
        out_own, lse_own = dense.forward(*own, True)
        out_x, lse_x = dense.forward(q[None, p:], *prompt[1:], False)
        lse_own = lse_own.transpose(0, 1).reshape(1, heads, -1)
        out_r, lse_r = _merge(out_x, lse_x, out_own.flatten(0, 1)[None], lse_own)
        out = torch.cat([out_p[0], out_r[0]])
        ctx.save_for_backward(q, k, v, out, lse_p, lse_r)
        ctx.shape = dense, n, p
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, out, lse_p, lse_r = ctx.saved_tensors
        dense, n, p = ctx.shape
        grad = grad.contiguous()
        tensors = grad, q, k, v, out
        lse_own = lse_r[0].unflatten(1, (n, -1)).transpose(0, 1).contiguous()
        prompt = dense.backward(*(x[None, :p] for x in tensors), lse_p, True)
        own = dense.backward(*(x[p:].unflatten(0, (n, -1)) for x in tensors), lse_own, True)
        cross = dense.backward(
            grad[None, p:], q[None, p:], k[None, :p], v[None, :p], out[None, p:], lse_r, False
        )
        dq, dk, dv = (torch.cat([a[0], b.flatten(0, 1)]) for a, b in zip(prompt, own, strict=True))
        dq[p:] += cross[0][0]
        dk[:p] += cross[1][0]
        dv[:p] += cross[2][0]
        return dq, dk, dv, None, None, None


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, dense):
        out, lse = dense.forward(q, k, v, True)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.dense = dense
        return out

    @staticmethod
    def backward(ctx, grad):
        return *ctx.dense.backward(grad.contiguous(), *ctx.saved_tensors, True), None


def composed(dense):
    """The fastest dense kernels, put together by hand. None where the shape is not regular."""

    def build(workload):
        if star := workload.as_star():
            return lambda q, k, v: _Cascade.apply(q, k, v, dense, *star[:2])
        if set(workload.runs) == {(-1, workload.runs[0][1])}:
            batch = len(workload.runs), -1
            return lambda *qkv: _Dense.apply(*(x.unflatten(0, batch) for x in qkv), dense).flatten(
                0, 1
            )
        return None

    return build


def replicated(workload):
    """PyTorch's FlashAttention-2 on every sequence in full, as trainers do by default."""
    from torch.nn.attention.varlen import varlen_attn

    paths = workload.paths()
    index = torch.cat(paths).cuda()
    lengths = torch.tensor([0] + [len(path) for path in paths])
    offsets, longest = lengths.cumsum(0).int().cuda(), int(lengths.max())
    one_copy = torch.empty(int(index.max()) + 1, dtype=torch.long)
    one_copy[index.cpu()] = torch.arange(len(index))
    one_copy = one_copy.cuda()

    def attend(q, k, v):
        out = varlen_attn(
            q[index], k[index], v[index], offsets, offsets, longest, longest, window_size=(-1, 0)
        )
        return out[one_copy]

    return attend


def available(head_size):
    if head_size > 256:
        return {"flex": flex, "torch-composed": composed(Efficient)}
    found = {"fa2-replicated": replicated, "flex": flex, "cudnn-composed": composed(Cudnn)}
    if hasattr(torch.ops.flash_attn_3, "fwd"):
        found["fa3-composed"] = composed(Flash3)
    return found

"""One loss, through treefold.backward and through the unfolded model."""

import torch
from tiny_models import assert_same_gradients, gradients, row_by_row

import treefold


class Loss:
    """Adds over rows, and weighs every slot differently. Not linear, so it needs whole rows."""

    def __init__(self, shape, device="cpu"):
        self.weights = torch.randn(2, *shape, generator=torch.Generator().manual_seed(1)).to(device)
        self.seen = []

    def __call__(self, scores, rows):
        assert scores.logprobs.shape == (len(rows), self.weights.shape[2])
        self.seen += rows.tolist()
        return self.of(scores.logprobs, scores.entropy, rows)

    def of(self, logprobs, entropy, rows=slice(None)):
        weights = self.weights.to(logprobs.device)[:, rows]
        loss = (weights[0] * logprobs).sum() + (logprobs.sum(1) / 30).square().sum()
        return loss if entropy is None else loss + (weights[1] * entropy).sum()


def accumulated(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_update(
    model, ids, mask, max_tokens, reference=None, strict=True, keep_attention=False, **options
):
    loss = Loss(ids.shape)
    model.zero_grad(set_to_none=True)
    total = treefold.backward(
        model,
        loss,
        ids,
        mask,
        max_tokens=max_tokens,
        entropy=True,
        strict=strict,
        keep_attention=keep_attention,
        **options,
    )
    ours = accumulated(model)
    assert sorted(loss.seen) == list(range(len(ids)))

    reference = reference or model
    expected = loss.of(*row_by_row(reference, ids, mask, **options))
    assert not total.requires_grad
    torch.testing.assert_close(total, expected.detach(), rtol=1e-5, atol=1e-4)
    theirs = gradients(reference, expected)
    assert_same_gradients(dict(zip(theirs, ours.values(), strict=True)), theirs)


def is_checking():
    """Whether the probe or the spot check is what runs a model now."""
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


def embedded_tokens(model):
    """The tokens in each later call of the model, but for those of the checks."""
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: None if is_checking() else counts.append(args[0].numel())
    )
    return counts


def distinct_tokens(rows):
    return len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})


def group(prompt, responses, length, first=3):
    """One prompt, and responses that differ from their first token on."""
    generator = torch.Generator().manual_seed(first)
    shared = [first, *torch.randint(3, 97, (prompt - 1,), generator=generator).tolist()]
    tails = torch.randint(3, 97, (responses, length - 1), generator=generator).tolist()
    return [[*shared, number, *tail] for number, tail in enumerate(tails)]

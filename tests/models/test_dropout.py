"""Rows that share a token share its dropout masks."""

import warnings

import peft
import pytest
import torch
from tiny_models import (
    assert_same_gradients,
    build,
    gradients,
    pad,
    rollouts,
    weighted,
)
from updates import Loss, accumulated, distinct_tokens, embedded_tokens

import treefold
from treefold.models import Model, Ranks, backward_job, prepare, read_rows, score_job

pytestmark = pytest.mark.filterwarnings("ignore:treefold shares dropout")


def with_lora(family="qwen3", targets=("q_proj", "down_proj", "lm_head"), **settings):
    adapter = peft.LoraConfig(
        r=4, target_modules=list(targets), lora_dropout=0.5, init_lora_weights=False
    )
    return peft.get_peft_model(build(family, **settings), adapter).train()


@pytest.mark.parametrize(
    "make",
    [with_lora, lambda: build("gpt2", attn_pdrop=0.0).train(), lambda: build("opt").train()],
    ids=["lora", "layers", "attribute"],
)
def test_folds_after_one_notice(make):
    model, rows = make(), rollouts()
    embedded = embedded_tokens(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first, second = (treefold.score(model, rows, strict=True).logprobs for _ in range(2))
    (notice,) = [w for w in caught if "treefold" in str(w.message)]
    assert "share_dropout=False" in str(notice.message)
    assert notice.filename == __file__
    assert embedded == [distinct_tokens(rows)] * 2
    assert torch.equal(first[0], first[-1])  # the same row twice
    assert not torch.allclose(first, second)

    with pytest.raises(ValueError, match="dropout or noise"):
        treefold.score(model, rows, strict=True, share_dropout=False)
    with pytest.warns(UserWarning, match="unfolded: it is in training mode with dropout"):
        apart = treefold.score(model, rows, share_dropout=False).logprobs
    assert not torch.allclose(apart[0], apart[-1])


def test_the_mean_gradient_is_the_unfolded_one():
    """Within the error of the means; and the gradient without dropout lies far outside that."""
    model = with_lora(targets=["v_proj", "down_proj"], num_hidden_layers=1)
    ids = torch.tensor([[5, 6, 7, 8, 9, 10], [5, 6, 7, 8, 11, 12], [5, 6, 7, 13, 14, 15]])

    def folded():
        return treefold.score(model, ids, strict=True).logprobs[:, 1:]

    def unfolded():
        logits = model(ids).logits[:, :-1]
        return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]

    def gradient(logprobs, seed):
        torch.manual_seed(seed)
        found = gradients(model, weighted(logprobs()))
        return torch.cat([x.flatten() for x in found.values()])

    count = 500
    ours = torch.stack([gradient(folded, seed) for seed in range(count)])
    theirs = torch.stack([gradient(unfolded, count + seed) for seed in range(count)])
    error = ((ours.var(0) + theirs.var(0)).sum() / count).sqrt()
    assert (ours.mean(0) - theirs.mean(0)).norm() < 1.5 * error
    model.eval()
    assert (gradient(unfolded, 0) - theirs.mean(0)).norm() > 3 * error


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_masks(reentrant):
    model, (ids, mask), found = with_lora(), pad(rollouts()), []
    for checkpointing in False, True:
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        model.zero_grad(set_to_none=True)
        torch.manual_seed(0)
        treefold.backward(model, Loss(ids.shape), ids, mask, max_tokens=16, strict=True)
        found.append(accumulated(model))
    assert_same_gradients(*found)


def test_every_pass_of_a_job_draws_the_same_masks():
    """As TRL's trainer runs one, and with the pass that counts the choices of experts."""
    model = Model(with_lora("mixtral", ["q_proj", "lm_head"], output_router_logits=True))
    rows, ranks = read_rows(model, rollouts(), None, None, 1.0), Ranks(model)
    job = prepare(model, ranks, rows, 16, strict=True)
    with torch.no_grad():
        first = score_job(job, entropy=False)
    second, balancing = torch.zeros(rows.shape), []

    def loss_fn(scores, ending):
        torch.rand(3)
        second[ending] = scores.logprobs.detach()
        balancing.append(scores.aux_loss.detach())
        return scores.logprobs.sum()

    backward_job(job, ranks, loss_fn, entropy=True)
    torch.testing.assert_close(second, first.logprobs, rtol=0, atol=1e-5)
    torch.testing.assert_close(sum(balancing), first.aux_loss)
    with torch.no_grad():
        other = score_job(prepare(model, ranks, rows, 16, strict=True), entropy=False)
    assert not torch.allclose(other.logprobs, first.logprobs)


def test_dropout_of_whole_tokens_or_channels_is_not_shared():
    model = build("qwen3")
    layer = model.model.layers[0]
    layer.mlp = torch.nn.Sequential(layer.mlp, torch.nn.Dropout1d(0.1))
    with pytest.raises(ValueError, match="dropout or noise"):
        treefold.score(model.train(), rollouts(), strict=True)


def test_share_dropout_must_be_a_flag():
    with pytest.raises(TypeError, match=r"^share_dropout: "):
        treefold.score(build("qwen3"), rollouts(), share_dropout="no")

"""Each example reaches its result, from a model that starts without it."""

import copy
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import treefold

EXAMPLES = Path(__file__).parents[2] / "examples"

# An example that ran unfolded would show nothing.
pytestmark = pytest.mark.filterwarnings("error:treefold runs")


def load(name):
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))
    random.seed(0)
    torch.manual_seed(0)
    return example, example.build_model()


@torch.no_grad()
def unfolded_logprob(model, prompt, answer):
    ids = torch.tensor(list((prompt + answer).encode()))
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return logprobs[-len(answer) :].sum()


def test_grpo_learns_to_add():
    grpo, model = load("grpo")
    assert grpo.accuracy(model) <= 0.2  # what the best constant answer gets
    grpo.train(model, steps=200)
    assert grpo.accuracy(model) >= 0.7


def test_dpo_ranks_pairs_with_new_names():
    dpo, model = load("dpo")
    reference = copy.deepcopy(model)
    dpo.train(model, reference, steps=40)
    assert dpo.accuracy(model, reference) >= 0.9
    pairs = dpo.draw_pairs(dpo.NAMES, 4)
    expected = [unfolded_logprob(model, p, a) - unfolded_logprob(model, p, b) for p, a, b in pairs]
    torch.testing.assert_close(dpo.log_odds(model, pairs), torch.stack(expected), atol=1e-4, rtol=0)


def test_multiple_choice_picks_what_the_model_was_taught():
    quiz, model = load("multiple_choice")
    right = torch.arange(len(quiz.OPTIONS))
    assert (quiz.option_logprobs(model, quiz.QUESTIONS, quiz.OPTIONS).argmax(1) == right).sum() < 4
    quiz.teach(model, steps=120)
    logprobs = quiz.option_logprobs(model, quiz.QUESTIONS, quiz.OPTIONS)
    assert torch.equal(logprobs.argmax(1), right)
    expected = [unfolded_logprob(model, quiz.QUESTIONS[3], f"{o}\n") for o in quiz.OPTIONS]
    torch.testing.assert_close(logprobs[3], torch.stack(expected), atol=1e-4, rtol=0)


def test_the_reranker_learns_to_rank_and_matches_its_unfolded_self():
    reranker, model = load("reranker")
    right = torch.arange(len(reranker.PASSAGES))
    assert not torch.equal(reranker.relevance(model).argmax(1), right)
    reranker.teach(treefold.fold(model), steps=100)
    scores = reranker.relevance(model)
    assert torch.equal(scores.argmax(1), right)
    torch.testing.assert_close(
        scores, reranker.relevance(treefold.unfold(model)), atol=1e-4, rtol=0
    )

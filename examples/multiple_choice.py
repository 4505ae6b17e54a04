"""Multiple choice on a CPU: pick the option to which a model gives the highest log-prob.

    python examples/multiple_choice.py

Every option is a row. One call of `treefold.score` computes the instruction once, and each question
once. So that nothing is downloaded, a small random model first learns the facts.
"""

import torch
import transformers

import treefold

INSTRUCTION = "Name the capital city of each country.\n"
CAPITALS = {
    **{"Austria": "Vienna", "Egypt": "Cairo", "France": "Paris", "Ghana": "Accra"},
    **{"Japan": "Tokyo", "Kenya": "Nairobi", "Norway": "Oslo", "Peru": "Lima"},
}
QUESTIONS = [f"{INSTRUCTION}{country}: " for country in CAPITALS]
OPTIONS = list(CAPITALS.values())


def build_model():
    config = transformers.Qwen3Config(
        vocab_size=256,  # a token is a byte
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
    )
    return transformers.Qwen3ForCausalLM(config)


def answer_logprobs(model, pairs):
    """log p(answer | question) for each pair."""
    pairs = [(question.encode(), f"{answer}\n".encode()) for question, answer in pairs]
    rows = [list(question + answer) for question, answer in pairs]
    is_answer = [[False] * len(question) + [True] * len(answer) for question, answer in pairs]
    return treefold.score(model, rows, loss_mask=is_answer).logprobs.sum(1)


@torch.no_grad()
def option_logprobs(model, questions, options):
    """[questions, options]"""
    pairs = [(question, option) for question in questions for option in options]
    return answer_logprobs(model, pairs).view(len(questions), len(options))


def teach(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        loss = -answer_logprobs(model, zip(QUESTIONS, OPTIONS, strict=True)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = build_model()
    teach(model, steps=120)
    confidence, picked = option_logprobs(model, QUESTIONS, OPTIONS).softmax(1).max(1)
    for country, option, share in zip(CAPITALS, picked, confidence, strict=True):
        print(f"{country:8} {OPTIONS[option]:8} {share:4.0%}")

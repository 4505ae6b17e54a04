"""DPO on a CPU: a small random model learns to prefer the answer that matches its prompt.

    python examples/dpo.py

The chosen and the rejected answer of a pair are two rows of one batch, so `treefold.score` computes
their prompt once, for the policy and for the reference.
"""

import copy
import random

import torch
import transformers

import treefold

BETA = 0.1
NAMES = ["Ada", "Bo", "Cleo", "Dmitri", "Eve", "Femi", "Gus", "Hana"]
COLOURS = ["red", "green", "blue", "yellow"]


def draw_pairs(names, count):
    """Triples of a prompt, the chosen answer and the rejected one."""
    pairs = []
    for _ in range(count):
        right, wrong = random.sample(COLOURS, 2)
        pairs.append((f"{random.choice(names)}'s hat is {right}. Colour? ", right, wrong))
    return pairs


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


def log_odds(model, pairs):
    """For each pair, log p(chosen | prompt) - log p(rejected | prompt)."""
    rows, is_answer = [], []
    for prompt, *answers in ([text.encode() for text in pair] for pair in pairs):
        for answer in answers:
            rows.append(list(prompt + answer))
            is_answer.append([False] * len(prompt) + [True] * len(answer))
    logprobs = treefold.score(model, rows, loss_mask=is_answer).logprobs.sum(1)
    return logprobs[0::2] - logprobs[1::2]


def margins(model, reference, pairs):
    with torch.no_grad():
        before = log_odds(reference, pairs)
    return BETA * (log_odds(model, pairs) - before)


def train(model, reference, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for step in range(1, steps + 1):
        pairs = draw_pairs(NAMES[:-2], 16)
        loss = -torch.nn.functional.logsigmoid(margins(model, reference, pairs)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step:3}  loss {loss:.3f}  new names {accuracy(model, reference):4.0%}")


@torch.no_grad()
def accuracy(model, reference):
    """The share of pairs ranked right, with names that training leaves out."""
    return (margins(model, reference, draw_pairs(NAMES[-2:], 100)) > 0).float().mean().item()


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    policy = build_model()
    train(policy, copy.deepcopy(policy), steps=100)

"""GRPO from scratch on a CPU: a small random model learns to add two digits, from rewards alone.

    python examples/grpo.py

Each prompt is an instruction that all share, then a sum such as "3+4=". A group of answers is
sampled for it, and one call of `treefold.score` gives the log-probs of all groups.
"""

import itertools

import torch
import transformers

import treefold

ALPHABET = "0123456789+=:. adehmrstubn"
SUMS = list(itertools.product(range(5), repeat=2))
GROUP, UPDATES_A_BATCH, CLIP, ENTROPY_BONUS = 16, 2, 0.2, 0.2


def encode(texts):
    return torch.tensor([[ALPHABET.index(letter) for letter in text] for text in texts])


PROMPTS = encode(f"add the numbers: {a}+{b}=" for a, b in SUMS)
ANSWERS = encode(f"{a + b}." for a, b in SUMS)


def build_model():
    config = transformers.Qwen3Config(
        vocab_size=len(ALPHABET),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        initializer_range=0.1,
    )
    return transformers.Qwen3ForCausalLM(config)


def generate(model, prompts, **options):
    mask = torch.ones_like(prompts)
    return model.generate(prompts, attention_mask=mask, max_new_tokens=ANSWERS.shape[1], **options)


def accuracy(model):
    answers = generate(model, PROMPTS, do_sample=False)[:, PROMPTS.shape[1] :]
    return (answers == ANSWERS).all(1).float().mean().item()


def train(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for step in range(1, steps + 1):
        chosen = torch.randperm(len(SUMS))[:8].repeat_interleave(GROUP)
        rows = generate(model, PROMPTS[chosen], do_sample=True, top_k=0)
        is_answer = (torch.arange(rows.shape[1]) >= PROMPTS.shape[1]).expand_as(rows)

        # A point for each right token, compared within the group.
        rewards = (rows[:, PROMPTS.shape[1] :] == ANSWERS[chosen]).sum(1).float().view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
        advantages = advantages.view(-1, 1)

        old = None
        for _ in range(UPDATES_A_BATCH):
            scores = treefold.score(model, rows, loss_mask=is_answer, entropy=True)
            old = scores.logprobs.detach() if old is None else old
            ratio = (scores.logprobs - old).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            loss = -(gain + ENTROPY_BONUS * scores.entropy)[is_answer].mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        if step % 20 == 0:
            print(
                f"step {step:3}  reward {rewards.mean():.2f}  accuracy {accuracy(model):4.0%}"
                f"  {treefold.pack(rows).ratio:.0f} times fewer tokens"
            )


if __name__ == "__main__":
    torch.manual_seed(0)
    train(build_model(), steps=300)

"""Creates the trainers that take a data set, on rows that share long prompts."""

import random

import datasets
import torch
import trl
from trl_runs import WORDS, both, common_options, distinct_tokens, prompts, tokenizer

from treefold import models


def _rows(name):
    rng = random.Random(1)

    def answer():
        return "".join(f" w{rng.randrange(3, WORDS)}" for _ in range(rng.randint(2, 6)))

    for number, prompt in enumerate(list(prompts(2, 60)["prompt"]) * 8):
        yield {"prompt": prompt} | {
            "DPOTrainer": {"chosen": answer(), "rejected": answer()},
            "RewardTrainer": {"chosen": answer(), "rejected": answer()},
            "KTOTrainer": {"completion": answer(), "label": number % 3 > 0},
            "SFTTrainer": {"completion": answer()},
            "DistillationTrainer": {},
        }[name]


def create(kind, model, folder, *, arguments=(), **options):
    name = f"{kind._name}Trainer"
    defaults = {"max_steps": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.1}
    defaults = common_options() | defaults | {"per_device_train_batch_size": 4}
    data = datasets.Dataset.from_list(list(_rows(name)))
    arguments = dict(arguments) | ({"eval_dataset": data} if "eval_strategy" in options else {})
    config = getattr(trl, f"{kind._name}Config")(str(folder), **defaults | options)
    torch.manual_seed(0)
    return kind(model, args=config, train_dataset=data, processing_class=tokenizer(), **arguments)


def both_watched(name, model, folder, **options):
    """The two runs. Each has the `batches` that its backbone got, when gradients were recorded."""

    def record(_, args, keywords):
        if torch.is_grad_enabled():
            ids = args[0] if args else keywords["input_ids"]
            if (mask := keywords.get("attention_mask")) is None:
                begins = (keywords["position_ids"][0] == 0).nonzero()[1:, 0].cpu()
                seen[-1].append([row.tolist() for row in ids[0].tensor_split(begins)])
            else:
                seen[-1].append([x[m == 1].tolist() for x, m in zip(ids, mask, strict=True)])

    def setup(trainer):
        seen.append([])
        _, backbone = models.calls.find_parts(trainer.model)
        backbone.register_forward_pre_hook(record, with_kwargs=True)

    seen = []
    runs = both(model, folder, name=name, create=create, setup=setup, **options)
    for run, batches in zip(runs, seen, strict=True):
        run.batches = batches
    return runs


def ideal_saving(batches):
    tokens = sum(len(row) for rows in batches for row in rows)
    return tokens / sum(map(distinct_tokens, batches))

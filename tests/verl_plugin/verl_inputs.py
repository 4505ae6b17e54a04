"""The settings, rollouts and tiny models of the tests' jobs."""

import hydra
import numpy as np
import tokenizers
import torch
import transformers

ON = "actor_rollout_ref.model.external_lib=treefold.verl"
VOCABULARY, PROMPTS, RESPONSES, BUDGET = 97, 4, 4, 100

_FLOAT32 = "{param_dtype:fp32,reduce_dtype:fp32,buffer_dtype:fp32}"
_COMMON = [
    "algorithm.adv_estimator=grpo",
    "transfer_queue.enable=true",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    f"data.train_batch_size={PROMPTS}",
    "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
    "+actor_rollout_ref.actor.fsdp_config.mixed_precision=" + _FLOAT32,
    "+actor_rollout_ref.ref.fsdp_config.mixed_precision=" + _FLOAT32,
    *(
        f"actor_rollout_ref.{setting}"
        for setting in (
            "actor.strategy=fsdp2",
            "actor.optim.lr=1e-3",
            f"actor.ppo_mini_batch_size={PROMPTS}",
            "actor.use_dynamic_bsz=true",
            f"actor.ppo_max_token_len_per_gpu={BUDGET}",
            "actor.fsdp_config.use_torch_compile=false",
            "ref.fsdp_config.use_torch_compile=false",
            f"rollout.n={RESPONSES}",
            "rollout.temperature=0.8",
            "rollout.calculate_log_probs=false",
        )
    ),
]


def settings(*names):
    return tuple(f"actor_rollout_ref.{name}" for name in names)


def rollouts(seed, prompts=PROMPTS):
    """Ragged groups, in the scattered order in which they might finish."""
    generator = np.random.default_rng(seed)
    rows = []
    for uid in range(prompts):
        prompt = torch.tensor(generator.integers(3, VOCABULARY, generator.integers(40, 60)))
        for number in range(RESPONSES):
            response = torch.tensor(generator.integers(3, VOCABULARY, generator.integers(3, 12)))
            ids, mask = torch.cat([prompt, response]), torch.ones_like(response)
            mask[1] = number % 2  # as where a tool answers
            rewards = torch.zeros(len(response))
            rewards[-1] = generator.random()
            rows.append(
                {
                    **{"uid": f"p{uid}", "session_id": number, "multi_modal_inputs": {}},
                    **{"prompts": prompt, "responses": response, "rm_scores": rewards},
                    **{"input_ids": ids, "position_ids": torch.arange(len(ids))},
                    **{"response_mask": mask, "loss_mask": mask},
                }
            )
    return [rows[number] for number in generator.permutation(len(rows))]


def tokens(rows):
    """Before folding, and after."""
    rows = [row["input_ids"].tolist() for row in rows]
    distinct = {tuple(row[: n + 1]) for row in rows for n in range(len(row))}
    return sum(map(len, rows)), len(distinct)


def configure(model, *settings):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        path = f"actor_rollout_ref.model.path={model}"
        return hydra.compose("ppo_trainer", [*_COMMON, path, *settings])


def save_models(folder):
    """Qwen3, and in a folder inside it Qwen3.5, in the class of its real checkpoints."""
    sizes = {
        **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8},
        **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1},
        "initializer_range": 0.2,
    }
    delta_net = {
        **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=sizes | delta_net, vision_config=vision)
    torch.manual_seed(0)
    save_model(transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes)), folder)
    hybrid = transformers.Qwen3_5ForConditionalGeneration(config)
    hybrid.model.language_model.layers[0].linear_attn.A_log.data = torch.linspace(-5, 0, 4)
    save_model(hybrid, folder / "qwen3_5")


def save_model(model, folder):
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({"pad": 0, "unknown": 1, "end": 2}, "unknown")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="pad", eos_token="end"
    ).save_pretrained(folder)

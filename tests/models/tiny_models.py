"""Tiny random models, a batch that shares prefixes, and the unfolded model as the reference."""

import torch
import torch.distributed as dist
import transformers

VOCABULARY = 97

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,  # so that attention is far from uniform
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ALTERNATE = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

EXACT = {
    "qwen3": _LLAMA,
    "qwen3_moe": _LLAMA | _QWEN_EXPERTS,
    "qwen2": _LLAMA | _ALTERNATE | {"use_sliding_window": True},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 5},
    "mixtral": _LLAMA | _EXPERTS,
    "gemma2": _LLAMA
    | _ALTERNATE
    | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 5},
    "gemma3_text": _LLAMA | _ALTERNATE,
    "gpt_oss": _LLAMA | _ALTERNATE | _EXPERTS,
    "phi3": _LLAMA | {"sliding_window": 5},
    "olmo2": _LLAMA,
    "granite": _LLAMA | {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "cohere": _LLAMA | {"logit_scale": 0.3},
    "glm4": _LLAMA,
    "smollm3": _LLAMA | {"no_rope_layer_interval": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "n_positions": 32},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "gpt_neox": {"intermediate_size": 48},
    "deepseek_v3": {
        **{"intermediate_size": 48, "moe_intermediate_size": 16, "num_key_value_heads": 4},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
        **{"q_lora_rank": 16, "kv_lora_rank": 8, "first_k_dense_replace": 1},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    },
    "gemma4_text": _LLAMA  # with its real heads, of size 512, in the layers without a window
    | _ALTERNATE
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
    # Their layers pass no keywords on to attention.
    "stablelm": _LLAMA,
    "nemotron": _LLAMA,
    # Its window reaches attention only through the mask.
    "phimoe": _LLAMA | _EXPERTS | {"sliding_window": 5},
}
_DELTA_NET = _LLAMA | {
    **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 12},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_SHARED_EXPERT = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}
_MAMBA2 = _LLAMA | {
    **{"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 12, "mamba_n_groups": 2},
    "mamba_chunk_size": 16,
}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT,
    "nemotron_h": _LLAMA
    | {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "chunk_size": 16}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 12, "n_groups": 2}
    | {"time_step_min": 0.02},
    "granitemoehybrid": _MAMBA2
    | _EXPERTS
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 64},  # attention and Mamba-2 side by side
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"], "conv_bias": True},
}
INEXACT = {
    "bloom": {},
    "mpt": {},
    "llama4_text": _LLAMA | _EXPERTS | {"intermediate_size_mlp": 48},
    "jamba": _LLAMA | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},  # Mamba-1
    "minimax": _LLAMA | _EXPERTS | {"layer_types": ["linear_attention", "full_attention"]},
}
_OTHERS = {"roberta": {"intermediate_size": 48, "is_decoder": True}}


def build(family, dtype=torch.float32, attention=None, **settings):
    settings = _COMMON | (EXACT | HYBRIDS | INEXACT | _OTHERS)[family] | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    attention = attention or ("eager" if family == "gemma2" else None)  # sdpa has no cap
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    model = remembering(auto.from_config(config, dtype=dtype, attn_implementation=attention)).eval()
    return model.cuda() if dist.is_initialized() and dist.get_backend() == "nccl" else model


def build_with_vision(**settings):
    """Qwen3.5 in the class of its real checkpoints."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=_COMMON | _DELTA_NET | settings,
        vision_config=vision | {"out_hidden_size": 32, "patch_size": 2},
    )
    torch.manual_seed(0)
    return remembering(transformers.Qwen3_5ForConditionalGeneration(config)).eval()


def remembering(model):
    """As initialised, most heads of a recurrence forget within a token or two."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.copy_(torch.linspace(-5, 0, parameter.shape[-1]))
    return model


def rollouts(seed=0, unit=3):
    """Nested forks, a repeated row, a row that is a prefix of others, and a second tree."""
    generator = torch.Generator().manual_seed(seed)
    system, a, b, *tails = (
        torch.randint(3, VOCABULARY, (n * unit + seed,), generator=generator).tolist()
        for n in (2, 1, 2, 3, 1, 2, 3)
    )
    first = system + a + tails[0]
    return [first, tails[3], system + b + tails[1], system + a + tails[2], system + a, first]


def pad(rows, side="right", value=0):
    width = max(map(len, rows))
    ids = torch.full((len(rows), width), value)
    mask = torch.zeros_like(ids)
    for number, row in enumerate(rows):
        place = slice(len(row)) if side == "right" else slice(width - len(row), width)
        ids[number, place] = torch.tensor(row, dtype=torch.int64)
        mask[number, place] = 1
    return ids, mask


def row_by_row(model, ids, mask, loss_mask=None, temperature=1.0):
    """Log-probs and entropies from the model's own logits, one unpadded row at a time."""
    if next(model.parameters()).is_cuda:
        ids, mask = ids.cuda(), mask.cuda()
    logprobs, entropy = torch.zeros(2, *ids.shape, device=ids.device).unbind()
    logprobs, entropy = logprobs.clone(), entropy.clone()
    temperature = torch.as_tensor(temperature).expand(len(ids))
    for number, (row, real) in enumerate(zip(ids, mask.bool(), strict=True)):
        tokens, columns = row[real], real.nonzero()[1:, 0]
        if len(tokens) > 1:
            logits = model(input_ids=tokens[None], use_cache=False).logits[0, -len(tokens) : -1]
            distribution = torch.distributions.Categorical(
                logits=logits.double() / temperature[number].item()
            )
            logprobs[number, columns] = distribution.log_prob(tokens[1:]).float()
            entropy[number, columns] = distribution.entropy().float()
    keep = 1 if loss_mask is None else loss_mask
    return logprobs * keep, entropy * keep


def weighted(*tensors):
    """A loss in which every slot has its own weight."""
    generator = torch.Generator().manual_seed(1)
    return sum((x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in tensors)


def gradients(model, loss):
    model.zero_grad(set_to_none=True)
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(actual, expected):
    assert expected
    assert actual.keys() == expected.keys()
    floor = 1e-6 * max(g.norm() for g in expected.values())  # some are zero but for rounding
    for name, grad in expected.items():
        assert (actual[name] - grad).norm() <= 1e-4 * grad.norm() + floor, name


def assert_matches(model, scores, ids, mask, **options):
    """In log-probs and entropy, and in the gradients of both."""
    expected = row_by_row(model, ids, mask, **options)
    actual = (scores.logprobs, scores.entropy)
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5)
    if torch.is_grad_enabled():
        ours = gradients(model, weighted(*actual))
        assert_same_gradients(ours, gradients(model, weighted(*expected)))


def record_calls(module):
    """The shape of the first input of each later call, but for those of the checks."""
    shapes = []

    def record(_, args):
        if torch._dynamo.eval_frame._stance.stance != "force_eager":
            shapes.append(tuple(args[0].shape))

    module.register_forward_pre_hook(record)
    return shapes

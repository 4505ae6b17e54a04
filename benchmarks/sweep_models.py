"""Builds every causal-LM type of the installed Transformers small, and checks `treefold.score`.

    python benchmarks/sweep_models.py [--dtype bfloat16] [--markdown] [TYPE ...]

Each type runs in a process of its own, under a time and a memory limit. Log-probs and gradients
are compared with those of the model's own logits, one unpadded row at a time, whether or not the
model folds. The status is 1 if `score` gave a wrong number, failed on a model that runs, or raised
an alarm in its spot check.
"""

import argparse
import collections
import contextlib
import multiprocessing
import re
import resource
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import treefold

VOCABULARY = 128
FOLDED, UNFOLDED, UNBUILT, WRONG = "folded", "not folded", "could not be built", "WRONG"

# Settings by the names under which families know them. Rows are longer than the windows.
SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    64: """hidden_size d_model n_embd n_embed emb_dim embedding_size embedding_dim lru_width
        word_embed_proj_dim input_embedding_size output_embedding_size attention_hidden_size""",
    48: """intermediate_size ffn_dim n_inner d_inner d_ff dff decoder_ffn_dim encoder_ffn_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size dim_ff
        intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size
        moe_shared_expert_intermediate_size prefix_dense_intermediate_size""",
    16: """head_dim d_head dim_head kv_channels v_head_dim q_lora_rank kv_lora_rank global_head_dim
        hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim index_head_dim
        swa_head_dim o_lora_rank mamba_d_state ssm_state_size state_size mamba_chunk_size
        chunk_size qk_head_dim""",
    9: "sliding_window sliding_window_size window_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads",
    4: """num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_key_heads linear_num_value_heads zero_expert_num""",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace depth n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
SETTINGS = {name: value for value, names in SMALL.items() for name in names.split()}
SETTINGS |= {"initializer_range": 0.1, "init_std": 0.1, "is_decoder": True}
REQUIRED = "expert|^head_dim|^num_key_value_heads"  # set even where the default is None

# What a family needs besides, for its settings to agree with each other.
EXTRA = {
    "bamba": {"mamba_d_head": 16},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 2]],
        "attention_layers": ["global", "local"] * 2,
    },
    "kimi_linear": {"num_experts_per_token": 2, "linear_head_dim": 16, "linear_num_heads": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {
        **{"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16},
        "hybrid_layer_ids": [3],
    },
    "granitemoehybrid": {"mamba_d_head": 16, "layer_types": ["mamba", "attention"] * 2},
    "mamba2": {"num_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def shrink(settings):
    """The settings of a config, and of those inside it, made small."""
    layers = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        if name in ("per_layer_config", "_name_or_path", "output_attentions"):
            continue
        if isinstance(value, dict):
            value = shrink(value)
        elif name in SETTINGS and (isinstance(value, int | float) or re.search(REQUIRED, name)):
            value = SETTINGS[name]
        elif re.search("token_(id|index)$", str(name)) and value is not None:
            value = value if isinstance(value, int) and value < 3 else 2
        elif isinstance(value, list | tuple) and len(value) == layers:
            rare = [x for x in value if x not in value[:3]]  # keeps two kinds of layer
            value = [*value[:3], (rare or value[3:] or value)[0]]
            value = [SETTINGS[name]] * 4 if name in SETTINGS else value
        small[name] = value
    if settings.get("kv_lora_rank"):  # latent attention
        small["num_key_value_heads"] = 4
        small.pop("head_dim", None)
    return small


def build(model_type, dtype):
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class.from_dict(shrink(config_class().to_dict()) | EXTRA.get(model_type, {}))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():  # a gate or bias that starts at zero would hide what it controls
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.1)
    return model


def batch():
    generator = torch.Generator().manual_seed(0)
    system, a, b, *tails = (
        torch.randint(3, VOCABULARY, (n,), generator=generator) for n in (11, 6, 9, 14, 5, 10, 17)
    )
    parts = ([system, a, tails[0]], [tails[3]], [system, b, tails[1]], [system, a, tails[2]])
    return [torch.cat(row) for row in parts]


def row_by_row(model, rows):
    logits = (model(input_ids=row[None], use_cache=False).logits[0, :-1] for row in rows)
    pairs = zip(logits, rows, strict=True)
    return [x.float().log_softmax(-1).gather(1, row[1:, None])[:, 0] for x, row in pairs]


def with_gradients(model, rows):
    logprobs = torch.cat(rows)
    weights = torch.randn(len(logprobs), generator=torch.Generator().manual_seed(1))
    parameters = [p for p in model.parameters() if p.requires_grad]
    grads = torch.autograd.grad(logprobs @ weights, parameters, materialize_grads=True)
    return logprobs.detach(), torch.cat([grad.float().flatten() for grad in grads])


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


def check(model_type, dtype):
    """The outcome, its cause, and the gaps in log-probs (largest) and gradients (relative)."""
    rows = batch()
    try:
        model = build(model_type, dtype)
        expected = with_gradients(model, row_by_row(model, rows))
        if not all(x.isfinite().all() for x in expected):
            return UNBUILT, "its own results are not finite", None
    except Exception as error:
        return UNBUILT, describe(error), None
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            logprobs = treefold.score(model, rows).logprobs
        actual = with_gradients(model, [logprobs[n, 1 : len(row)] for n, row in enumerate(rows)])
    except Exception as error:
        return WRONG, describe(error), None

    causes = [str(w.message).partition("unfolded: ")[2] for w in caught]
    cause = "".join(causes)
    gaps = (
        float((actual[0] - expected[0]).abs().max()),
        float((actual[1] - expected[1]).norm() / expected[1].norm()),
    )
    if "spot check" in cause:  # no stock model has a fault that only it can see
        return WRONG, cause, gaps
    # In half precision the gaps are mostly rounding; that sweep shows whether the verdicts hold.
    if dtype == torch.float32 and not all(gap < 1e-4 for gap in gaps):
        return WRONG, cause or FOLDED, gaps
    return UNFOLDED if cause else FOLDED, cause, gaps


def run_limited(model_type, args):
    def work():
        resource.setrlimit(resource.RLIMIT_DATA, (args.gib << 30,) * 2)
        sender.send(check(model_type, getattr(torch, args.dtype)))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=work)
    process.start()
    sender.close()
    result = UNBUILT, "over the time or memory limit", None
    with contextlib.suppress(EOFError):
        if receiver.poll(args.seconds):
            result = receiver.recv()
    process.kill()
    process.join()
    return result


def print_table(results):
    groups = collections.defaultdict(list)
    for model_type, (outcome, cause, _) in results.items():
        cause = re.sub(r"^\S+ \(\w+\)| by \d.*| \(.*", "", cause) if outcome == UNFOLDED else ""
        groups[outcome, cause.strip()].append(model_type)
    print("\n| Outcome | Cause | Types |\n|---|---|---|")
    order = [WRONG, FOLDED, UNFOLDED, UNBUILT]
    for (outcome, cause), types in sorted(groups.items(), key=lambda g: order.index(g[0][0])):
        print(f"| {outcome} ({len(types)}) | {cause} | {', '.join(types)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", metavar="TYPE", help="default: all")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--seconds", type=float, default=60, help="time limit for each type")
    parser.add_argument("--gib", type=int, default=4, help="memory limit for each type")
    parser.add_argument("--markdown", action="store_true", help="end with a table")
    args = parser.parse_args()
    if unknown := set(args.types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"not a causal-LM type: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    treefold.score(build("llama", torch.float32), batch())  # so that no child repeats the imports

    results = {}
    for model_type in args.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        outcome, cause, gaps = results[model_type] = run_limited(model_type, args)
        figures = "{:.0e} {:.0e}".format(*gaps) if gaps else ""
        print(f"{model_type:26} {outcome:18} {figures:11} {cause}", flush=True)
    counts = collections.Counter(outcome for outcome, _, _ in results.values())
    print(f"transformers {transformers.__version__}, {args.dtype}: {dict(counts)}")
    if args.markdown:
        print_table(results)
    return int(WRONG in counts)


if __name__ == "__main__":
    sys.exit(main())

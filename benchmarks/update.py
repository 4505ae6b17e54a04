"""Time one policy update (log-probs, loss, backward) of a Qwen-shaped model on one GPU.

    python benchmarks/update.py [WORKLOAD] [--only replicated,treefold] [--keep-attention] ...

Random bf16 weights, activation checkpointing on, no optimizer step. Utilisation counts the
FLOPs of the packed batch alone, without recomputation and with active experts only, against the
H100's 989 TFLOP/s. `--tiny` tries the same code on a CPU, where its figures mean nothing.

With Qwen3.5, the packed peers skip its convolutions and delta rules, so their times are a floor and
their results are wrong. `replicated` is slow there unless flash-linear-attention is installed.
"""

import argparse
import contextlib
import functools
import inspect
import statistics
import time
from unittest import mock

import peers
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from workloads import WORKLOADS, star

import treefold

QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
MODELS = {
    "qwen3-8b": {
        **{"model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096},
        **{"num_key_value_heads": 8, "intermediate_size": 12288},
    },
    "qwen3-30b-a3b": {  # 12 of its 48 layers, whose weights and gradients would take 114 GiB
        **{"model_type": "qwen3_moe", "num_hidden_layers": 12, "hidden_size": 2048},
        **{"num_key_value_heads": 4, "moe_intermediate_size": 768},
        **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    },
    "qwen3.5-9b": {
        **{"model_type": "qwen3_5_text", "num_hidden_layers": 32, "hidden_size": 4096},
        **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256},
        **{"vocab_size": 248320, "intermediate_size": 12288},
    },
}
TINY = {
    **{"vocab_size": 512, "num_hidden_layers": 4, "hidden_size": 64, "head_dim": 8},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{"intermediate_size": 96, "moe_intermediate_size": 16},
}
PEAK_FLOPS = 989e12


def build_model(args, device):
    settings = QWEN3 | MODELS[args.model] | (TINY if args.tiny else {})
    settings["num_hidden_layers"] = args.layers or settings["num_hidden_layers"]
    config = transformers.AutoConfig.for_model(
        **settings, max_position_embeddings=40960, use_cache=False
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in model.model.layers[::-1][: args.plain_layers]:
        layer.gradient_checkpointing = False
    return model.train()


def fuse(model, args):
    if args.liger:
        import liger_kernel.transformers as liger

        if model.config.model_type == "qwen3":
            liger.apply_liger_kernel_to_qwen3(model=model)
        elif model.config.model_type == "qwen3_5_text":
            liger.apply_liger_kernel_to_qwen3_5(model=model)
        else:  # Liger's experts tune themselves on the first batch, which differs between rows
            liger.apply_liger_kernel_to_qwen3_moe(model=model, swiglu=False)
    torch._dynamo.config.recompile_limit = 64
    layers = model.model.layers
    for number, layer in enumerate(layers):
        if args.compile:
            layer.forward = torch.compile(layer.forward, dynamic=False)
        if args.compile_checkpoints:
            layers[number] = torch.compile(layer, dynamic=False)


def attention_layers(model):
    return [layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn")]


def without_recurrences(model):
    if model.config.model_type != "qwen3_5_text":
        return contextlib.nullcontext()
    return mock.patch.multiple(
        inspect.getmodule(model),
        causal_conv1d_fn=torch.compiler.disable(lambda x, *_, **__: x),
        torch_chunk_gated_delta_rule=torch.compiler.disable(lambda q, k, v, **_: (v, None)),
    )


def needed_flops(model, workload):
    config, (n, prompt, response) = model.config, workload.as_star()
    active = sum(
        p.numel() * (config.num_experts_per_tok / len(p) if ".experts." in name else 1)
        for name, p in model.model.layers.named_parameters()
    )
    width = config.num_attention_heads * config.head_dim
    return (
        6 * (prompt + n * response) * active
        + 6 * n * response * model.lm_head.weight.numel()
        + 12 * workload.visible_pairs() * width * len(attention_layers(model))
    )


def head(model, hidden, targets):
    def chunk(hidden, targets):
        logits = model.lm_head(hidden).float()
        return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")

    pieces = zip(hidden.split(4096), targets.split(4096), strict=True)
    return torch.cat([checkpoint(chunk, *piece, use_reentrant=False) for piece in pieces])


def replicated(model, workload, ids, paths, prompt):
    """Every sequence in full, four to a micro-batch, through PyTorch's own attention."""
    model.set_attn_implementation("sdpa")

    def logprobs():
        for batch in ids[paths].split(4):
            hidden = model.model(input_ids=batch).last_hidden_state[:, prompt - 1 : -1]
            yield head(model, hidden.flatten(0, 1), batch[:, prompt:].flatten())

    return logprobs


def packed_with(peer, model, workload, ids, paths, prompt):
    attend, positions = peer(workload), workload.layout()[0].to(ids.device)

    @torch.compiler.disable
    def attention(module, q, k, v, *args, **kwargs):
        return attend(*(x[0].transpose(0, 1) for x in (q, k, v)))[None], None

    transformers.AttentionInterface.register("peer", attention)
    model.set_attn_implementation("peer")

    def logprobs():
        with without_recurrences(model):  # until the backward pass has recomputed the layers
            hidden = model.model(input_ids=ids[None], position_ids=positions[None])[0][0]
            sources, targets = paths[:, prompt - 1 : -1].flatten(), paths[:, prompt:].flatten()
            yield head(model, hidden[sources], ids[targets])

    return logprobs


def ours(model, workload, ids, paths, prompt, **options):
    model.set_attn_implementation("sdpa")
    batch = ids[paths]
    loss_mask = (torch.arange(batch.shape[1], device=ids.device) >= prompt).expand_as(batch)

    def logprobs():
        scores = treefold.score(model, batch, loss_mask=loss_mask, strict=True, **options)
        yield scores.logprobs[:, prompt:].flatten()

    return logprobs


ROWS = {
    "replicated": replicated,
    "flex": functools.partial(packed_with, peers.flex),
    "cudnn-composed": functools.partial(packed_with, peers.composed(peers.Cudnn)),
    "treefold": ours,
    "treefold-keep": functools.partial(ours, keep_attention=True),
}


def update(model, logprobs, weights):
    model.zero_grad(set_to_none=True)
    synchronize = torch.get_device_module(weights.device).synchronize
    synchronize()
    start, pieces, done = time.perf_counter(), [], 0
    for piece in logprobs():
        (piece * weights[done : done + len(piece)]).sum().backward()
        pieces.append(piece.detach())
        done += len(piece)
    synchronize()
    return time.perf_counter() - start, torch.cat(pieces)


def profile(run, on_gpu):
    activity = torch.profiler.ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[activity] if on_gpu else None) as profiler:
        run()
    column = "device_time_total" if on_gpu else "self_cpu_time_total"
    for row in sorted(profiler.key_averages(), key=lambda row: -getattr(row, column))[:24]:
        print(f"    {getattr(row, column) / 1e3:8.1f} ms {row.count:5} {row.key[:110]}")


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    stars = [name for name, workload in WORKLOADS.items() if workload.as_star()]
    add("workload", nargs="?", default="n16-p8k", choices=stars)
    add("--model", default="qwen3-8b", choices=MODELS)
    add("--layers", type=int, help="by default all, or 12 with experts")
    add("--only", type=lambda names: names.split(","), help=f"some of {','.join(ROWS)}")
    add("--runs", type=int, default=3)
    add("--keep-attention", action="store_true", help="add the row treefold-keep")
    add("--plain-layers", type=int, default=0, help="leave this many last layers uncheckpointed")
    add("--liger", action="store_true", help="Liger's norms, rotary embedding and activation")
    add("--profile", action="store_true")
    add("--tiny", action="store_true", help="a tiny model and workload, on the CPU")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--compile", action="store_true", help="torch.compile each layer, inside its checkpoint")
    add("--compile-checkpoints", action="store_true", help="torch.compile each layer with it")
    args = parser.parse_args()

    peer_rows = [] if args.tiny or args.compile_checkpoints else ["flex", "cudnn-composed"]
    args.only = args.only or ["replicated", *peer_rows, "treefold"]
    if args.keep_attention and "treefold-keep" not in args.only:
        args.only.append("treefold-keep")
    if unknown := set(args.only) - set(ROWS):
        parser.error(f"--only: has no row {', '.join(sorted(unknown))}")
    if not args.tiny and not torch.cuda.is_available():
        parser.error("needs a GPU, or --tiny")
    return args


def main():
    args = parse_arguments()
    on_gpu = not args.tiny
    device = "cuda" if on_gpu else "cpu"
    workload = WORKLOADS[args.workload] if on_gpu else star(4, 24, 8)
    model = build_model(args, device)
    flops = needed_flops(model, workload)
    watched = attention_layers(model)[0].k_proj.weight
    fuse(model, args)
    n, prompt, response = workload.as_star()
    ids = workload.token_ids(model.config.vocab_size).to(device)
    paths = torch.stack(workload.paths()).to(device)
    weights = torch.randn(n, device=device).repeat_interleave(response) / (n * response)
    title = f"{torch.cuda.get_device_name()} {args.workload}" if on_gpu else "CPU tiny"
    print(title, args.model, model.config.num_hidden_layers, "layers; gaps are to row 1")
    first = None
    for name in args.only:
        logprobs = ROWS[name](model, workload, ids, paths, prompt)
        run = functools.partial(update, model, logprobs, weights)
        run()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        runs = [run() for _ in range(args.runs)]
        seconds, values = statistics.median(run[0] for run in runs), runs[-1][1]
        grad = watched.grad.float()
        first = first or (values, grad)
        memory = f"{torch.cuda.max_memory_allocated() / 2**30:6.2f} GiB" if on_gpu else ""
        print(
            f"{name:15} {seconds:6.2f} s {memory}",
            f" utilisation {flops / seconds / PEAK_FLOPS:5.1%}",
            f" log-prob gap {(values - first[0]).abs().mean():.1e}",
            f" gradient gap {(grad - first[1]).norm() / first[1].norm():.1e}",
            flush=True,
        )
        if args.profile:
            profile(run, on_gpu)


if __name__ == "__main__":
    main()

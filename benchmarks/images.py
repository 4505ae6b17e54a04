"""Time one policy update on a prompt with four images, folded and replicated, on one GPU.

    python benchmarks/images.py [--only qwen3-vl-8b,gemma4] [--runs 3] [--tiny]

Random bf16 weights, activation checkpointing on, the vision tower trained, no optimizer step. Both
ways get every row's pixels, as a processor gives them, and make logits only for the 16 responses of
512 tokens. `replicated` runs two rows at a time through PyTorch's attention, and is timed once. The
FLOPs are those of the products and of the visible pairs of attention, in tower, layers and head.
`--tiny` tries the same code on a CPU, where its times mean nothing.
"""

import argparse
import functools
import statistics
import time
from dataclasses import dataclass

import torch
import transformers
from update import head, profile, update

import treefold

IMAGES, ROWS_AT_ONCE = 4, 2
PLACEHOLDER, FIRST_WORD = 3, 10
TINY_TEXT = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
TINY_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 2}


@dataclass
class Case:
    config: transformers.PreTrainedConfig
    image: dict  # one image's inputs; its pixels are drawn anew for each
    image_tokens: int
    patches: int  # that the tower computes for one image
    words: int  # in the prompt, after its images


def qwen3_vl(tiny):
    """Qwen3-VL-8B, on images of 1,024 by 1,024 pixels."""
    text = {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8}
    tower = {"out_hidden_size": 4096}
    if tiny:
        text |= TINY_TEXT | {"num_hidden_layers": 3}
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [4, 2, 2]}
        tower = TINY_TOWER | {"out_hidden_size": 64, "depth": 3, "num_heads": 2}
        tower["deepstack_visual_indexes"] = [0, 1]
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=tower, image_token_id=PLACEHOLDER
    )
    side = 8 if tiny else 64
    image = {
        "pixel_values": torch.empty(side**2, 3 * 2 * config.vision_config.patch_size**2),
        "image_grid_thw": torch.tensor([[1, side, side]]),
    }
    return Case(config, image, side**2 // 4, side**2, words=8 if tiny else 64)


def gemma4(tiny):
    """12 of the 30 layers of Transformers' default Gemma 4, on images of 256 tokens.

    Ten have a window and look both ways inside an image, and two have heads of size 512.
    """
    text = {"num_hidden_layers": 12, "use_bidirectional_attention": "vision"}
    tower = {}
    if tiny:
        text |= TINY_TEXT | {"num_hidden_layers": 6, "sliding_window": 16, "global_head_dim": 32}
        text |= {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
        tower = TINY_TOWER | {"num_hidden_layers": 2, "head_dim": 8}
    config = transformers.Gemma4Config(
        text_config=text, vision_config=tower, image_token_id=PLACEHOLDER
    )
    side = torch.arange(6 if tiny else 48)
    image = {
        "pixel_values": torch.empty(1, len(side) ** 2, 3 * config.vision_config.patch_size**2),
        "image_position_ids": torch.cartesian_prod(side, side)[None],
    }
    return Case(config, image, len(side) ** 2 // 9, len(side) ** 2, words=24 if tiny else 3072)


CASES = {"qwen3-vl-8b": qwen3_vl, "gemma4": gemma4}


def build_batch(case, responses, length, device):
    """The processor's output for all rows, and the length of their prompt."""
    words = functools.partial(torch.randint, FIRST_WORD, case.config.text_config.vocab_size)
    placeholders = torch.full((IMAGES, case.image_tokens), PLACEHOLDER)
    images = torch.cat([words((IMAGES, 1)), placeholders, words((IMAGES, 1))], dim=1)
    prompt = torch.cat([images.flatten(), words((case.words,))])
    ids = torch.cat([prompt.expand(responses, -1), words((responses, length))], dim=1).to(device)
    batch = {"input_ids": ids, "mm_token_type_ids": (ids == PLACEHOLDER).long()}
    for name, x in case.image.items():
        own = torch.cat([x.to(device)] * IMAGES)
        batch[name] = torch.cat([own.uniform_() if name == "pixel_values" else own] * responses)
    return batch, len(prompt)


def weights_in(module):
    """Those that enter a product."""
    layers = (m for m in module.modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv3d))
    return sum(layer.weight.numel() for layer in layers)


def flops(model, case, prompt, responses, length, prompt_copies):
    """Of the forward pass."""
    text, base = model.model.language_model, model.model
    tower = base.visual if hasattr(base, "visual") else base.vision_tower
    blocks = tower.blocks if hasattr(tower, "blocks") else tower.encoder.layers
    per_patch = weights_in(blocks)
    per_image_token = weights_in(base) - weights_in(text) - per_patch
    image = 2 * (case.patches * per_patch + case.image_tokens * per_image_token)
    image += 4 * case.patches**2 * case.config.vision_config.hidden_size * len(blocks)

    per_token = torch.full((prompt + length,), 2.0 * weights_in(text), dtype=torch.float64)
    for layer in text.layers:
        window = getattr(layer.self_attn, "sliding_window", None)
        seen = torch.arange(1, prompt + length + 1).clamp(max=window or prompt + length)
        per_token += 4 * layer.self_attn.q_proj.out_features * seen
    response = per_token[prompt:].sum() + 2 * length * model.lm_head.weight.numel()
    return float(prompt_copies * (IMAGES * image + per_token[:prompt].sum()) + responses * response)


def replicated(model, batch, prompt, micro_batches=None):
    count = len(batch["input_ids"]) // ROWS_AT_ONCE
    for number in range(micro_batches or count):
        inputs = {name: x.chunk(count)[number] for name, x in batch.items()}
        hidden = model.model(**inputs, use_cache=False).last_hidden_state[:, prompt - 1 : -1]
        yield head(model, hidden.flatten(0, 1), inputs["input_ids"][:, prompt:].flatten())


def folded(model, batch, prompt):
    ids = batch["input_ids"]
    loss_mask = (torch.arange(ids.shape[1]) >= prompt).expand_as(ids)
    scores = treefold.score(model, **batch, loss_mask=loss_mask, strict=True)
    yield scores.logprobs[:, prompt:].flatten()


def measure(name, args):
    device, (responses, length) = ("cpu", (4, 8)) if args.tiny else ("cuda", (16, 512))
    case, start = CASES[name](args.tiny), time.perf_counter()
    torch.manual_seed(0)
    with torch.device(device):
        auto = transformers.AutoModelForImageTextToText
        model = auto.from_config(case.config, dtype=torch.bfloat16).train()
    for module in model.modules():
        # Gemma 4 leaves the scale of its logits to q_norm. At 1, attention would amplify rounding.
        if getattr(module, "scaling", None) == 1:
            module.q_norm.weight.data.fill_(module.head_dim**-0.5)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    batch, prompt = build_batch(case, responses, length, device)
    weights = torch.randn(responses, device=device).repeat_interleave(length) / (responses * length)
    watched = model.model.language_model.layers[0].self_attn.k_proj.weight
    print(
        f"{name}: a prompt of {prompt} tokens, {IMAGES * case.image_tokens} in images", flush=True
    )

    def run(way, **options):
        return update(model, functools.partial(way, model, batch, prompt, **options), weights)

    def timed(way, runs):
        if not args.tiny:
            torch.cuda.reset_peak_memory_stats()
        results = [run(way) for _ in range(runs)]
        seconds = statistics.median(result[0] for result in results)
        memory = "" if args.tiny else f"{torch.cuda.max_memory_allocated() / 2**30:6.2f} GiB"
        print(f"  {way.__name__:10} {seconds:7.3f} s {memory}", flush=True)
        return seconds, results[-1][1], watched.grad.float()

    run(folded)  # with the probes and the spot check
    ours, our_values, our_grad = timed(folded, args.runs)
    if args.profile:
        profile(functools.partial(run, folded), not args.tiny)
    run(replicated, micro_batches=1)
    theirs, values, grad = timed(replicated, 1)
    many, one = (flops(model, case, prompt, responses, length, n) for n in (responses, 1))
    print(
        f"  FLOPs allow {many / one:.2f}x; reached {theirs / ours:.2f}x,",
        f"{theirs / ours / (many / one):.0%} of that\n",
        f" log-prob gap {(our_values - values).abs().mean():.1e}",
        f" gradient gap {(our_grad - grad).norm() / grad.norm():.1e}",
        f" {time.perf_counter() - start:.0f} s in all",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", type=lambda names: names.split(","), default=list(CASES), help=",".join(CASES))
    add("--runs", type=int, default=3, help="of the folded update")
    add("--profile", action="store_true", help="of the folded update")
    add("--tiny", action="store_true", help="tiny models and images, on the CPU")
    args = parser.parse_args()
    if unknown := set(args.only) - set(CASES):
        parser.error(f"--only: has no case {', '.join(sorted(unknown))}")
    if not args.tiny and not torch.cuda.is_available():
        parser.error("needs a GPU, or --tiny")
    print("CPU tiny" if args.tiny else torch.cuda.get_device_name())
    for name in args.only:
        measure(name, args)


if __name__ == "__main__":
    main()

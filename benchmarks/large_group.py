"""Time and peak GPU memory of `treefold.backward` as a group grows, for a Qwen3-8B-shaped model.

    python benchmarks/large_group.py [--layers 4] [--responses 16,128] [--compile] [--tiny]

Random bf16 weights, activation checkpointing on, no optimizer step. Fails if the largest peak
exceeds the first by more than 10%. `--tiny` tries the same code on a CPU, without memory figures.
"""

import argparse
import sys
import time

import torch
import transformers

import treefold

QWEN3_8B = {
    **{"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
}
TINY = QWEN3_8B | {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "head_dim": 8}
PROMPT, RESPONSE, MAX_TOKENS = 16384, 2048, 16384
TINY_DIVISOR = 128
BAR = 1.1


def build_model(shape, layers, device):
    config = transformers.Qwen3Config(**shape, num_hidden_layers=layers, use_cache=False)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def make_group(vocabulary, responses, prompt, response):
    """On the CPU, so that the GPU holds only what `backward` puts there."""
    ids = torch.randint(vocabulary, (responses, prompt + response))
    ids[:, :prompt] = ids[0, :prompt]
    ids[:, prompt] = torch.arange(responses) % vocabulary
    return ids, (torch.arange(prompt + response) >= prompt).expand_as(ids)


def update(model, ids, loss_mask, max_tokens):
    """Returns the seconds, and the tokens of each call of the model."""
    weights = torch.randn(len(ids), 1, device=model.device) / int(loss_mask.sum())
    calls = []
    embedding = model.get_input_embeddings()
    model.zero_grad(set_to_none=True)
    start = time.perf_counter()

    def count(_, args):
        if torch.is_grad_enabled():  # which it is not in treefold's checks
            calls.append(args[0].numel())

    with embedding.register_forward_pre_hook(count):
        loss = treefold.backward(
            model,
            lambda scores, rows: -(weights[rows] * scores.logprobs).sum(),
            ids,
            loss_mask=loss_mask,
            max_tokens=max_tokens,
            strict=True,
        )
    if model.device.type == "cuda":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if not all(x.isfinite().all() for x in (loss, *(p.grad.norm() for p in model.parameters()))):
        sys.exit("the loss or a gradient is not finite")
    return seconds, calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--responses", default="16,128", help="the sizes of the groups")
    parser.add_argument("--compile", action="store_true", help="torch.compile each layer")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        parser.error("needs a GPU, or --tiny")
    shape, device, divisor = (TINY, "cpu", TINY_DIVISOR) if args.tiny else (QWEN3_8B, "cuda", 1)
    prompt, response, max_tokens = (n // divisor for n in (PROMPT, RESPONSE, MAX_TOKENS))
    model = build_model(shape, args.layers, device)
    if args.compile:
        for layer in model.model.layers:
            layer.forward = torch.compile(layer.forward)

    print(
        f"{'CPU' if args.tiny else torch.cuda.get_device_name()}; {args.layers} layers; a prompt "
        f"of {prompt} tokens, responses of {response}, max_tokens {max_tokens}"
    )
    warm_up = make_group(shape["vocab_size"], max_tokens // response, prompt, response)
    update(model, *warm_up, max_tokens)
    peaks = []
    for responses in map(int, args.responses.split(",")):
        batch = make_group(shape["vocab_size"], responses, prompt, response)
        if not args.tiny:
            model.zero_grad(set_to_none=True)
            torch.cuda.reset_peak_memory_stats()
        seconds, calls = update(model, *batch, max_tokens)
        line = f"{responses:4} responses  {sum(calls):7} tokens in {len(calls):3} calls"
        line += f"  {seconds:6.2f} s"
        if not args.tiny:
            peaks.append(torch.cuda.max_memory_allocated())
            line += f"  peak {peaks[-1] / 2**30:6.2f} GiB  ({peaks[-1] / peaks[0]:.3f}x the first)"
        print(line, flush=True)
    if peaks and max(peaks) > BAR * peaks[0]:
        sys.exit("peak memory grew by more than 10%")


if __name__ == "__main__":
    main()

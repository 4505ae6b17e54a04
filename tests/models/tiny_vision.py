"""Tiny vision-language models, batches as their processors lay them out, and the reference."""

import itertools

import torch
import transformers
from tiny_models import _ALTERNATE, _COMMON, _DELTA_NET, _LLAMA, _QWEN_EXPERTS, pad, remembering

IMAGE, BEGIN, END = 96, 95, 94  # ids

_TEXT = _COMMON | _LLAMA
_TOWER = {
    **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "image_size": 8, "patch_size": 2},
}
_QWEN_TOWER = {
    **{"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "patch_size": 2},
    **{"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
}
_QWEN_IDS = {"video_token_id": 93, "vision_start_token_id": BEGIN, "vision_end_token_id": END}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1]}}
_GEMMA4 = {
    **{"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 97},
    **{"num_hidden_layers": 4, "layer_types": _ALTERNATE["layer_types"] * 2},
    **{"num_kv_shared_layers": 2, "use_bidirectional_attention": "vision"},
}
_WINDOW = {"sliding_window": 7}  # past the largest image, and short of the rows


def _qwen(text, **tower):
    return _QWEN_IDS | {"text_config": _TEXT | text, "vision_config": _QWEN_TOWER | tower}


_IDEFICS = {
    "text_config": _TEXT | {"model_type": "llama"},
    **{"vision_config": _TOWER, "scale_factor": 2, "pad_token_id": 0},
}
FAMILIES = {
    "qwen2_5_vl": _qwen(_AXES, window_size=8, fullatt_block_indexes=[1]),
    "qwen3_vl": _qwen(_AXES),
    "qwen3_5": _qwen(_DELTA_NET | _AXES | {"head_dim": 32}),
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model", "patch_size": 4},
    },
    "internvl": {
        "text_config": _TEXT | {"model_type": "qwen2"},
        "vision_config": _TOWER | {"image_size": [8, 8], "patch_size": [2, 2]},
    },
    "idefics3": _IDEFICS,
    "gemma3": {
        "text_config": _TEXT | _ALTERNATE | _WINDOW,
        **{"vision_config": _TOWER | {"vision_use_head": False}, "mm_tokens_per_image": 4},
    },
    "gemma4": {
        "text_config": _TEXT | _GEMMA4 | _WINDOW,
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2}
        | {"position_embedding_size": 8},
    },
}
RELATIVES = {
    "qwen2_vl": _qwen(_AXES, embed_dim=16, hidden_size=32),
    "qwen3_vl_moe": _qwen(_AXES | _QWEN_EXPERTS),
    "qwen3_5_moe": _qwen(
        _DELTA_NET | _AXES | _QWEN_EXPERTS | {"head_dim": 32, "shared_expert_intermediate_size": 16}
    ),
    "smolvlm": _IDEFICS,
}


def build(family, dtype=torch.float32, text=(), **settings):
    settings = (FAMILIES | RELATIVES)[family] | {"image_token_id": IMAGE} | settings
    settings["text_config"] = settings["text_config"] | dict(text)
    settings["vision_config"] = dict(settings["vision_config"])
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():  # some start at zero, or next to it
        if parameter.ndim > 1 and not any(x in name for x in ("language_model", "text_model")):
            parameter.data.normal_(std=0.2)
    return remembering(model).eval()


def picture(family, name):
    """A letter's inputs and tokens. A small letter has its capital's pixels in another grid."""
    generator = torch.Generator().manual_seed(ord(name.upper()))
    if family.startswith("qwen"):
        grid = [1, 4, 6] if name.isupper() else [1, 6, 4]
        pixels = torch.randn(24, 24, generator=generator)
        return {"pixel_values": pixels, "image_grid_thw": torch.tensor([grid])}, 6
    if family == "gemma4":
        sides = (4, 6) if name.isupper() else (6, 4)
        places = torch.cartesian_prod(*map(torch.arange, sides))
        places = torch.cat([places, torch.full((8, 2), -1)])
        pixels = torch.rand(1, 32, 12, generator=generator)
        return {"pixel_values": pixels, "image_position_ids": places[None]}, 6
    pixels = torch.randn(1, 3, 8, 8, generator=generator)
    if family in ("idefics3", "smolvlm"):
        mask = torch.ones(1, 8, 8, dtype=torch.int64)
        mask[:, :, 4:] = name.isupper()
        return {"pixel_values": pixels, "pixel_attention_mask": mask}, 4
    return {"pixel_values": pixels if name.isupper() else pixels.mT}, 4


def process(family, texts, side="left"):
    """Digits are words and letters images, each between two marks; those in <...> share theirs."""
    rows, pictures = [], []
    for text in texts:
        row, own, joined = [], [], False
        for symbol in text:
            if symbol in "<>":
                joined = symbol == "<"
                row.append(BEGIN if joined else END)
            elif symbol.isdigit():
                row.append(10 + int(symbol))
            else:
                inputs, tokens = picture(family, symbol)
                own.append(inputs)
                row += [IMAGE] * tokens if joined else [BEGIN, *[IMAGE] * tokens, END]
        rows.append(row)
        pictures.append(own)
    ids, mask = pad(rows, side)
    batch = {"input_ids": ids, "attention_mask": mask}
    if family.startswith(("qwen", "gemma")):
        batch["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE) * 1
    every = list(itertools.chain.from_iterable(pictures))
    for name, first in every[0].items() if every else ():
        if family in ("idefics3", "smolvlm"):
            most, blank = max(map(len, pictures)), {name: torch.zeros_like(first)}
            padded = (own + [blank] * (most - len(own)) for own in pictures)
            batch[name] = torch.stack([torch.cat([x[name] for x in own]) for own in padded])
        else:
            batch[name] = torch.cat([inputs[name] for inputs in every])
    return batch


def row_by_row(model, family, texts, side="left"):
    """Log-probs from the model's own logits, one unpadded row at a time."""
    mask = process(family, texts, side)["attention_mask"]
    logprobs = torch.zeros(mask.shape)
    for number, text in enumerate(texts):
        row = process(family, [text])
        if row["input_ids"].numel() > 1:
            logits = model(**row, use_cache=False).logits[0, :-1].double().log_softmax(-1)
            values = logits.gather(1, row["input_ids"][0, 1:, None])[:, 0]
            logprobs[number, mask[number].nonzero()[1:, 0]] = values.float()
    return logprobs


def count_encoded(model, family):
    """The images in each later call of the tower, but for those of the checks."""
    base, counts = model.model, []
    if family.startswith("qwen"):
        layer, size = base.visual.patch_embed, 24
    else:
        layer, size = getattr(base, "vision_tower", None) or base.vision_model, 1

    def count(_, args, keywords):
        if torch._dynamo.eval_frame._stance.stance != "force_eager":
            counts.append(len(args[0] if args else keywords["pixel_values"]) / size)

    layer.register_forward_pre_hook(count, with_kwargs=True)
    return counts

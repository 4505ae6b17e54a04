"""GRPO with images through TRL on a CPU: a small random model learns to name a picture's colour.

    python examples/trl_grpo_images.py

Only the import of GRPOTrainer differs from a script for TRL itself. All prompts have the same ids,
and differ only in their pixels. Each step encodes its three pictures once, and not 16 times each.
For a real model, pass its name, such as "HuggingFaceTB/SmolVLM-256M-Instruct", and no processor.
"""

import tempfile

import datasets
import tokenizers
import transformers
from PIL import Image
from trl import GRPOConfig

from treefold.trl import GRPOTrainer

COLOURS = ["red", "lime", "blue"]
WORDS = ["<pad>", "<end>", "<image>", "which", "colour", *COLOURS]
SIDE, PATCH = 32, 4
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
)


def build_processor():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<end>",
        extra_special_tokens={"image_token": "<image>"},
    )
    square = {"height": SIDE, "width": SIDE}
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size=square, crop_size=square),
        tokenizer,
        patch_size=PATCH,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    )


def build_model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.1}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**sizes, vocab_size=len(WORDS)),
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=SIDE, patch_size=PATCH),
        image_token_index=WORDS.index("<image>"),
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def is_right(completions, colour, **_):
    answers = (completion[0]["content"].strip() for completion in completions)
    return [float(answer == right) for answer, right in zip(answers, colour, strict=True)]


def train(folder, steps):
    transformers.set_seed(0)
    pictures = {
        "prompt": [[{"role": "user", "content": "which colour"}]] * len(COLOURS),
        "image": [Image.new("RGB", (SIDE, SIDE), colour) for colour in COLOURS],
        "colour": COLOURS,
    }
    config = GRPOConfig(
        folder,
        per_device_train_batch_size=12,
        gradient_accumulation_steps=4,
        num_generations=16,
        max_completion_length=1,
        # A sampled placeholder would have no pixels, which is an error with or without treefold.
        generation_kwargs={"suppress_tokens": [WORDS.index("<image>")]},
        learning_rate=0.003,
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
    )
    trainer = GRPOTrainer(
        build_model(),
        is_right,
        config,
        train_dataset=datasets.Dataset.from_dict(pictures),
        processing_class=build_processor(),
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        *steps, _ = train(folder, steps=25).state.log_history
    for step in steps:
        print(f"step {step['step']}: reward {step['reward']:.2f}", end=", ")
        print(f"{step['treefold/saving']:.1f} times fewer tokens")

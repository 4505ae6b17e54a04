"""`treefold compare`: the same update, unfolded and folded."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treefold._errors import UserError
from treefold.cli._advantages import advantages
from treefold.cli._comparison import Comparison, Model, Way
from treefold.cli._devices import (
    check_memory,
    choose_device,
    device_name,
    explaining_out_of_memory,
    return_freed_memory,
)
from treefold.cli._gaps import measure_gaps, take_gradients
from treefold.cli._hub import has_weights
from treefold.cli._meter import metered, operators
from treefold.cli._micro_batches import MicroBatch, folded_micro_batches, unfolded_micro_batches
from treefold.cli._models import built_in_recipe, named_recipe
from treefold.cli._terminal import Status
from treefold.cli._unfolded import head_matches
from treefold.cli._update import Scorer, score_folded, score_unfolded, update, without_spot_check
from treefold.cli.rollouts._processor import count_images
from treefold.cli.rollouts._sequences import Batch, Sequence, tokenize
from treefold.cli.rollouts._source import Reading
from treefold.cli.rollouts._tokenizers import Bytes, Pretrained

_MIN_BUDGET = 16_384
_SEQUENCES_IN_BUDGET = 4
_TRIAL_TOKENS = 64


@dataclass(frozen=True)
class Settings:
    model: str | None = None
    tokenizer: str | None = None
    device: str | None = None
    dtype: str | None = None
    max_tokens: int | None = None
    image_tokens: int | None = None


@without_spot_check()
def compare(reading: Reading, settings: Settings, status: Status) -> Comparison:
    device = choose_device(settings.device)
    if device.type == "cpu":
        return_freed_memory()
    dtype_name = settings.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    dtype = getattr(torch, dtype_name)
    with status.doing("Loading the tokenizer"):
        recipe = named_recipe(settings.model) if settings.model else None
        source = settings.tokenizer or (settings.model if has_weights(settings.model) else None)
        tokenizer = Pretrained(source) if source and reading.has_text else Bytes()
    images = count_images(reading, source, settings.image_tokens, status, pixels=True)
    batch = tokenize(reading, tokenizer, images, status)
    if not batch.scored_tokens():
        raise UserError(f"{reading.name} has no token to score: its completions or masks are empty")

    longest = max(path.end.length for path in batch.paths)
    max_tokens = settings.max_tokens or max(_MIN_BUDGET, _SEQUENCES_IN_BUDGET * longest)
    with status.doing("Loading the model"):
        least_vocabulary = max(batch.largest_id + 1, tokenizer.size) + len(images.distinct)
        recipe = recipe or built_in_recipe(least_vocabulary, longest)
        placeholder = getattr(recipe.config, "image_token_id", None)
        encoded = placeholder is not None and placeholder == images.placeholder
        if images.distinct and not encoded:
            batch.notes.append("Ids stand in for the images' tokens, so no vision tower runs.")
        skeleton = recipe.build(torch.device("meta"), dtype, encoded)
        vocabulary = len(skeleton.get_input_embeddings().weight)
        _check_fit(batch, skeleton.config, vocabulary)
        sequences = batch.sequences(vocabulary, encoded=encoded)
        unfolded_plan = unfolded_micro_batches(sequences, max_tokens)
        folded_plan = folded_micro_batches(sequences, max_tokens)
        check_memory(skeleton, max(part.tokens for part in unfolded_plan + folded_plan), device)
        model = recipe.build(device, dtype, encoded)

    values, advantages_text = advantages(batch.rollouts, sequences)
    runner = _Runner(model, sequences, values, status)
    model.get_input_embeddings().register_forward_pre_hook(runner.count)  # before the probe
    with status.doing("Trying the model"):
        folded_kernel, unfolded_kernel = _try_model(model, sequences)
    unfolded, expected = runner.run("unfolded", score_unfolded, unfolded_plan, unfolded_kernel)
    expected_gradients = take_gradients(model, torch.device("cpu"))  # out of the next peak
    folded, found = runner.run("folded", score_folded, folded_plan, folded_kernel)
    padding = unfolded.tokens - sum(len(sequence.ids) for sequence in sequences)
    return Comparison(
        batch=batch,
        advantages=advantages_text,
        model=Model(
            recipe.name, model.config.model_type, model.num_parameters(), recipe.pretrained
        ),
        device=device_name(device),
        dtype=dtype_name,
        max_tokens=max_tokens,
        unfolded=replace(unfolded, tokens=unfolded.tokens - padding, padding=padding),
        folded=folded,
        gaps=measure_gaps(expected, found, expected_gradients, take_gradients(model, device)),
    )


def _check_fit(batch: Batch, config: Any, vocabulary: int) -> None:
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    for path in batch.paths:
        where, length = batch.rollouts[path.rollout].where, path.end.length
        if batch.largest_id >= vocabulary and (
            (largest := batch.tree.read(path.end.branch, 0, length).max()) >= vocabulary
        ):
            raise UserError(
                f"{where}: id {largest} is beyond the model's vocabulary of "
                f"{vocabulary:,}. The ids, or --tokenizer, must be this model's."
            )
        if context and length > context:
            in_bytes = "count fewer tokens with --tokenizer, " * (batch.tokenizer == Bytes.name)
            raise UserError(
                f"{where}: {length:,} tokens are more than the model's context of "
                f"{context:,}. Take other rollouts with --skip and --limit, {in_bytes}"
                "or use another model."
            )


def _try_model(model: Any, sequences: list[Sequence]) -> tuple[str, str]:
    """Runs both ways on a few tokens, which warms them up, and names their attention kernels."""
    longest = max(sequences, key=lambda sequence: len(sequence.ids))
    ids = longest.ids[longest.ids == longest.keys][:_TRIAL_TOKENS]  # without placeholders
    trial = [Sequence(ids, np.arange(len(ids)) > 0, 0, 1, ids)]
    with_images = [sequence for sequence in sequences if sequence.images]
    trial += sorted(with_images, key=lambda sequence: len(sequence.ids))[:1]

    def kernel_of(scorer: Scorer) -> str:
        torch.autograd.backward(scorer(model, trial).sum())  # `score` probes a new model first
        with operators() as names:
            scorer(model, trial)
        return _kernel(names, model.device, model.dtype)

    folded = kernel_of(score_folded)
    if not head_matches(model, torch.from_numpy(ids)[None].to(model.device)):
        raise UserError(f"compare does not know how {model.config.model_type} makes its logits")
    return folded, kernel_of(score_unfolded)


def _kernel(operator_names: set[str], device: torch.device, dtype: torch.dtype) -> str:
    text = " ".join(sorted(operator_names))
    if "treefold::attention" in text:
        if device.type == "cpu":
            return "treefold's CPU kernel"
        from treefold._operators.cuda import family  # only a build with nvcc can import it

        name = family(device, dtype).name
        return f"treefold's {'Hopper' if name == 'sm90' else 'GPU'} kernel ({name})"
    if backends := re.findall(r"_scaled_dot_product_(?:attention_)?([a-z]+)", text):
        return f"PyTorch's SDPA ({', '.join(sorted(set(backends)))})"
    return "the model's own attention code"


@dataclass(frozen=True)
class _Runner:
    model: Any
    sequences: list[Sequence]
    advantages: NDArray[np.float64]
    status: Status
    tokens: list[int] = field(default_factory=list)  # in each call of the model

    def count(self, _: object, inputs: tuple[torch.Tensor, ...]) -> None:
        self.tokens.append(inputs[0].numel())

    def run(
        self, name: str, scorer: Scorer, plan: list[MicroBatch], kernel: str
    ) -> tuple[Way, torch.Tensor]:
        """Leaves the update's gradients in the model."""
        with explaining_out_of_memory(name, max(part.tokens for part in plan)):
            if self.model.device.type == "cuda":  # where every new shape has a first-time cost
                self._update(f"Warming up, {name}", scorer, plan)
            self.model.zero_grad(set_to_none=True)
            self.tokens.clear()
            with metered(self.model) as usage:
                logprobs = self._update(f"Updating, {name}", scorer, plan)
        way = Way(kernel, len(plan), sum(self.tokens), 0, usage.seconds, usage.peak_bytes)
        return way, logprobs.cpu()

    def _update(self, label: str, scorer: Scorer, plan: list[MicroBatch]) -> torch.Tensor:
        micro_batches = self.status.track(label, plan)
        return update(self.model, scorer, self.sequences, self.advantages, micro_batches)

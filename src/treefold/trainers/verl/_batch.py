"""Translates between one rank's batch in veRL and the arguments and results of `score`."""

from typing import Any

import torch
from tensordict import NonTensorData
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from verl.utils import tensordict_utils as tu

from treefold.models import TOKEN_TYPES, Model, Rows, Scores, read_rows

# What a job may ask of the engine that folding does not give, by the setting that asks for it.
_REFUSED = {
    "calculate_sum_pi_squared": "actor.calculate_sum_pi_squared, which needs all logits",
    "distillation_use_topk": "a top-k distillation loss, which needs all logits",
}
_LEAST_TEMPERATURE = 1e-8  # as in veRL
_FOR_METRICS = "images_seqlens"  # the model never reads this of multi_modal_inputs


class Batch:
    """Ids are jagged, and slot t of a result scores token t + 1."""

    def __init__(self, data: Any, sequence_ranks: int) -> None:
        self.data = data
        for key, cause in _REFUSED.items():
            if self.option(key, False):
                raise ValueError(f"treefold cannot fold with {cause}")
        if self.option("force_group_size", 1) != 1:
            raise ValueError("treefold cannot fold with force_group_size, as it regroups rows")
        self.sequences: list[Tensor] = list(data["input_ids"].cpu().unbind())
        self.lengths = torch.tensor([len(row) for row in self.sequences])
        self.max_tokens = self._budget(sequence_ranks)
        self.entropy = bool(self.option("calculate_entropy", False))
        self._unscored = self._prompt_lengths()
        temperature = torch.as_tensor(data["temperature"], dtype=torch.float32).cpu()
        self._temperature = temperature.clamp(min=_LEAST_TEMPERATURE).expand(len(self.lengths))
        media = list(tu.get(data, "multi_modal_inputs", ())) or [None] * len(self.lengths)
        self._media = list(map(_unwrapped, media))

    def option(self, key: str, default: Any) -> Any:
        return tu.get_non_tensor_data(self.data, key, default)

    def obstacle(self, rows: Rows) -> str | None:
        """Whether veRL would give the model other positions or token types than `rows` has."""
        for media, row in zip(self._media, self.sequences, strict=True):
            for name in media.keys() & TOKEN_TYPES:
                if media[name].numel() != len(row):
                    return f"its {name} do not have one entry for each token"
        given = self.data["position_ids"].values().cpu()  # Qwen's have four axes
        usual = torch.cat([torch.arange(len(row)) for row in self.sequences])
        if rows.images is not None and rows.images.positions is not None:
            usual = rows.images.positions[:, :-1]
        if given.shape[-usual.ndim :] != usual.shape or (given != usual).any():
            return "its position_ids are not those that the model gives each row"
        return None

    def read(self, model: Model, rows: list[int]) -> Rows:
        width = max(self.lengths[rows].tolist(), default=0)
        loss_mask = torch.arange(width) >= self._unscored[rows, None]
        sequences = [self.sequences[row] for row in rows]
        media = [self._media[row] for row in rows]
        skipped = _FOR_METRICS, *TOKEN_TYPES
        images = ({name: x for name, x in own.items() if name not in skipped} for own in media)
        types = _token_types(model, sequences, media)
        return read_rows(model, sequences, None, loss_mask, self._temperature[rows], *images, types)

    def model_output(self, scores: Scores, rows: list[int]) -> dict[str, Tensor]:
        lengths = self.lengths[rows]
        real = torch.arange(scores.logprobs.shape[1]) < lengths[:, None]
        slots = real.flatten().nonzero()[:, 0].to(scores.logprobs.device)
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(slots.device)
        columns = {"log_probs": scores.logprobs, "entropy": scores.entropy}
        # The shift brings each row the zero at the start of the next as its last slot.
        return {
            name: torch.nested.nested_tensor_from_jagged(x.flatten()[slots].roll(-1), offsets)
            for name, x in columns.items()
            if x is not None
        }

    def _budget(self, sequence_ranks: int) -> int:
        """The most tokens that veRL's settings allow in one call of the model."""
        longest = int(self.lengths.max())
        if not self.option("use_dynamic_bsz", True):
            return int(self.data["micro_batch_size_per_gpu"]) * longest
        budget = int(self.data["max_token_len_per_gpu"]) * sequence_ranks
        if longest > budget:
            raise ValueError(
                f"a row has {longest} tokens, but ppo_max_token_len_per_gpu or "
                f"log_prob_max_token_len_per_gpu allows only {budget}"
            )
        return budget

    def _prompt_lengths(self) -> Tensor:
        """veRL reads no score of a prompt's token. Supervised batches name no prompts."""
        if "prompts" not in self.data:
            return torch.zeros_like(self.lengths)
        prompts = self.data["prompts"]
        if prompts.is_nested:
            lengths: Tensor = prompts.offsets().diff()
        else:
            lengths = self.data["attention_mask"][:, : prompts.shape[1]].sum(1)
        return lengths.cpu()


def _unwrapped(media: Any) -> dict[str, Any]:
    inputs = media.data if isinstance(media, NonTensorData) else media
    return {name: x for name, x in (inputs or {}).items() if x is not None}


def _token_types(
    model: Model, sequences: list[Tensor], media: list[dict[str, Any]]
) -> dict[str, Tensor]:
    """Of all rows, padded on the right."""
    if any("image_grid_thw" in own for own in media):  # veRL drops Qwen's once it has the positions
        rows: list[Any] = [ids == model.placeholder for ids in sequences]
        return {"mm_token_type_ids": pad_sequence(rows, batch_first=True).long()}
    types: dict[str, Tensor] = {}
    shape = len(sequences), max(map(len, sequences), default=0)
    for row, (ids, own) in enumerate(zip(sequences, media, strict=True)):
        for name in own.keys() & TOKEN_TYPES:
            values = own[name].flatten()[: len(ids)]
            types.setdefault(name, ids.new_zeros(shape))[row, : len(values)] = values
    return types

"""Translates between one rank's batch in veRL and the arguments and results of `score`."""

from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils as tu

from treefold.models import Model, Rows, Scores, read_rows

# What a job may ask of the engine that folding does not give, by the setting that asks for it.
_REFUSED = {
    "calculate_sum_pi_squared": "actor.calculate_sum_pi_squared, which needs all logits",
    "distillation_use_topk": "a top-k distillation loss, which needs all logits",
}
_LEAST_TEMPERATURE = 1e-8  # as in veRL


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

    def option(self, key: str, default: Any) -> Any:
        return tu.get_non_tensor_data(self.data, key, default)

    def obstacle(self) -> str | None:
        """What in these rows, other than their ids, decides the model's results."""
        if any(tu.get(self.data, "multi_modal_inputs", ())):
            return "it has images or other multi_modal_inputs"
        positions = self.data["position_ids"].values().cpu()  # Qwen3.5's have four axes
        usual = torch.cat([torch.arange(len(row)) for row in self.sequences])
        if positions.shape[-1] != len(usual) or (positions != usual).any():
            return "its position_ids are not 0, 1, 2, ... along each row"
        return None

    def read(self, model: Model, rows: list[int]) -> Rows:
        width = max(self.lengths[rows].tolist(), default=0)
        loss_mask = torch.arange(width) >= self._unscored[rows, None]
        sequences = [self.sequences[row] for row in rows]
        return read_rows(model, sequences, None, loss_mask, self._temperature[rows])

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

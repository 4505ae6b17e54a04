"""Whether a model folds, from its config alone.

The model's own code is built with random weights, a small vocabulary, narrow feed-forward layers
and only the layers up to the last new kind. Attention and the other mixers keep their sizes. That
stand-in gets the probe that `score` runs.
"""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from treefold._errors import UserError, summary
from treefold.cli._hub import loading, model_class
from treefold.cli._update import without_spot_check
from treefold.cli.rollouts._sequences import Batch
from treefold.models import (
    TOKEN_TYPES,
    Model,
    Obstacle,
    Ranks,
    find_obstacle,
    read_rows,
    try_folding,
)

_VOCABULARY = 512
_SMALL = 16
# Widths of feed-forward layers; and Mamba-2's chunks, for which its own code takes gigabytes.
_SMALL_SETTING = re.compile(r"intermediate_size|ffn_(dim|hidden_size)$|^(mamba_)?chunk_size$")
_MOST_WEIGHTS = 1_500_000_000  # 6 GB


@dataclass(frozen=True)
class Verdict:
    name: str
    type: str | None = None
    folds: bool | None = None  # None if that could not be found out
    cause: str | None = None  # of not folding or not knowing; if it folds, what training changes

    def __str__(self) -> str:
        if self.folds is None:
            return f"{self.name}: not known whether it folds: {self.cause}"
        if not self.folds:
            return f"{self.name}: {self.type} does not fold: {self.cause}"
        return f"{self.name}: {self.type} folds" + f", but not while {self.cause}" * bool(
            self.cause
        )


def judge(name: str, batch: Batch) -> Verdict:
    try:
        with loading("a config", name) as transformers:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except UserError as error:
        return Verdict(name, cause=str(error))
    kind = config.model_type
    builder = model_class(config, with_images=bool(batch.images.distinct))
    if builder is None or config.is_encoder_decoder:
        return Verdict(name, kind, False, "it is not a causal language model")
    verbosity = transformers.logging.get_verbosity()
    try:
        transformers.logging.set_verbosity_error()  # its advice would be about the stand-in
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = _build(builder, config).eval()
            if obstacle := _obstacle(Model(module), batch):
                return Verdict(name, kind, False, str(obstacle))
            in_training = find_obstacle(Model(module.train()), share_dropout=True)
    except Exception as error:  # a model's code can raise anything
        return Verdict(name, kind, None, f"its stand-in fails ({summary(error)}); try `compare`")
    finally:
        transformers.logging.set_verbosity(verbosity)
    return Verdict(name, kind, True, str(in_training) if in_training else None)


@without_spot_check()
def _obstacle(model: Model, batch: Batch) -> Obstacle | None:
    images = batch.images
    if images.placeholder is not None and model.placeholder is not None:
        first = images.distinct[0]
        inputs = {name: x for name, x in first.inputs.items() if name not in TOKEN_TYPES}
        row = [model.placeholder] * first.placeholders
        if opaque := read_rows(model, [row], None, None, 1.0, inputs).opaque:
            return opaque.obstacle
    # Some models scale their rotary positions by a row's length.
    lengths = [min(path.end.length, model.longest_row() or path.end.length) for path in batch.paths]
    rows = read_rows(model, [[0] * min(lengths), [0] * max(lengths)], None, None, 1.0)
    outcome = try_folding(model, Ranks(model), rows, None, share_dropout=True)
    return outcome if isinstance(outcome, Obstacle) else None


def _build(builder: Any, config: Any) -> Any:
    text_config = config.get_text_config(decoder=True)
    for part in (config, text_config):
        for setting, value in list(vars(part).items()):
            if type(value) is not int:
                continue
            if setting.startswith("vocab_size"):
                setattr(part, setting, min(value, _VOCABULARY))
            elif setting in ("pad_token_id", "image_token_id", "image_token_index"):
                setattr(part, setting, min(value, _VOCABULARY - 1))
            elif _SMALL_SETTING.search(setting):
                setattr(part, setting, min(value, _SMALL))
    with torch.device("meta"):
        model = builder.from_config(config, dtype=torch.float32, trust_remote_code=False)
    for name, layers in list(model.named_modules()):
        if isinstance(layers, nn.ModuleList) and re.search(r"(layers?|blocks|\bh)$", name):
            _drop_repeats(layers, getattr(text_config, "layer_types", None) or [])
    if (weights := model.num_parameters()) > _MOST_WEIGHTS:
        raise MemoryError(f"it would have {weights / 1e9:.1f} billion weights")
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().zero_()
    torch.manual_seed(0)
    model.init_weights()
    return model


def _drop_repeats(layers: nn.ModuleList, types: list[str]) -> None:
    firsts: dict[object, int] = {}
    for number, layer in enumerate(layers):
        shapes = tuple((name, weight.shape) for name, weight in layer.named_parameters())
        firsts.setdefault((type(layer), shapes, *types[number : number + 1]), number)
    del layers[max([1, *firsts.values()]) + 1 :]

"""Runs a sample of a batch folded or unfolded, and leaves no trace of it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from treefold.head._chunk import Transform
from treefold.models._model import Model
from treefold.models._undo import hooked
from treefold.models.checks._noise import without_dropout
from treefold.models.checks._probe import _rounding
from treefold.models.checks._spot_sample import Sample
from treefold.models.checks._undisturbed import undisturbed
from treefold.models.checks._verdicts import _with_short_chunks
from treefold.models.mixers import Fold
from treefold.models.plan import Piece
from treefold.models.readouts import LogProbs
from treefold.models.run import Encoder, call_folded, two_way_of


@dataclass
class Trace:
    """What one pass made of the sample's row."""

    hidden: Tensor = field(init=False)  # at the output layer, for every token
    logprobs: Tensor = field(init=False)  # of the scored tokens
    top_logit: float = 0.0  # its usual size; unfolded only
    rounding: float = 0.0  # the relative precision of the arithmetic; unfolded only
    modules: dict[str, Tensor] = field(default_factory=dict)  # outputs, in the order made


class Passes:
    """Each is one call of the model. `watched` are tokens whose every output is kept."""

    def __init__(self, logprobs: LogProbs, sample: Sample) -> None:
        self._model, self._logprobs, self._sample = logprobs.model, logprobs, sample
        self._rounding = 0.0

    def folded(self, watched: Tensor | None = None, fold: Fold | None = None) -> Trace:
        model, sample, trace = self._model, self._sample, Trace()
        piece, forest = sample.piece, sample.piece.packed.forest.to(model.device)
        fold = fold or Fold(forest, str(model.config._attn_implementation))
        fold.two_way = two_way_of(sample.rows.images, piece)

        def call() -> Any:  # the readout's own hooks are in place by now, and ours go first
            with self._tracing(trace, piece.size, sample.states, watched, None):
                return call_folded(shown, piece.packed, fold)

        with as_it_is(model), Encoder(model, sample.rows, model.is_sharded).showing(piece) as shown:
            trace.logprobs = self._logprobs(call, piece.size, piece.targets).values["logprobs"]
        return trace

    def unfolded(self, jitter: int = 0, watched: Tensor | None = None) -> Trace:
        """A `jitter` other than 0 seeds an error of one rounding in the embeddings and pixels."""
        model, rows, trace = self._model, self._sample.rows, Trace()
        tokens = self._sample.tokens[None]
        ids, sources = rows.ids[tokens], self._sample.scored - 1
        cut = None if makes_all_logits(self._logprobs) else sources

        def jittered(x: Tensor) -> Tensor:
            if not jitter or not x.is_floating_point():
                return x
            generator = torch.Generator(x.device).manual_seed(abs(jitter))
            noise = torch.empty_like(x).normal_(generator=generator)
            return x.addcmul(x, noise, value=self._rounding if jitter > 0 else -self._rounding)

        def perturb(_: nn.Module, args: Any, x: Tensor) -> Tensor:
            trace.rounding = self._rounding = _rounding(model, x)
            return jittered(x)

        piece = Piece((ids, torch.ones_like(ids)), ids[:0], sources=tokens)
        with (
            as_it_is(model),
            Encoder(model, rows, model.is_sharded).showing(piece) as shown,
            hooked(model.embedding, _in_this_thread(perturb)),
            self._tracing(trace, ids.shape[1], torch.arange(ids.shape[1]), watched, cut),
        ):
            shown = shown.given({name: jittered(x) for name, x in shown.inputs.items()})
            logits = shown(ids, torch.ones_like(ids)).logits[0]
        logits = (logits if len(logits) == len(sources) else logits[sources]).float()
        targets = ids[0, sources + 1, None].to(logits.device)
        trace.logprobs = logits.gather(1, targets)[:, 0] - logits.logsumexp(1)
        trace.top_logit = float(logits.amax(1).abs().median())
        return trace

    @contextmanager
    def _tracing(
        self, trace: Trace, width: int, row: Tensor, watched: Tensor | None, cut: Tensor | None
    ) -> Iterator[None]:
        """`row` is where the row's tokens are among `width`. Only those at `cut` get logits."""

        def at_the_head(_: nn.Module, args: tuple[Any, ...]) -> Any:
            head.__exit__()
            trace.hidden = args[0].flatten(0, -2)[row]
            return None if cut is None else (args[0][:, cut], *args[1:])

        def keep(name: str, at: Tensor, module: nn.Module, args: Any, output: Any) -> None:
            x = output[0] if isinstance(output, tuple) and output else output
            if isinstance(x, Tensor) and x.is_floating_point() and x.shape[:2] == (1, width):
                label = f"{name} ({type(module).__name__})"
                trace.modules.setdefault(label, x[0, at].reshape(len(at), -1).cpu())

        layer = self._model.output_layer
        assert layer is not None
        with ExitStack() as stack:
            head = hooked(layer, _in_this_thread(at_the_head), before=True, prepend=True)
            stack.enter_context(head)
            if watched is not None:
                for name, module in self._model.causal_lm.named_modules():
                    hook = _in_this_thread(functools.partial(keep, name, row[watched]))
                    stack.enter_context(hooked(module, hook))
            yield


def makes_all_logits(logprobs: LogProbs) -> bool:
    """Whether the unfolded pass does, as it must unless they are only scaled or capped."""
    return not isinstance(logprobs.expected, Transform)


@contextmanager
def as_it_is(model: Model) -> Iterator[None]:
    """As for the probe, but in the user's mode, less its dropout."""
    with undisturbed(model), _with_short_chunks(model), without_dropout(model):
        yield


def _in_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda *arguments: hook(*arguments) if threading.get_ident() == thread else None

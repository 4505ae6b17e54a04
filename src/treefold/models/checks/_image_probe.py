"""Decides whether a model's images fold. It runs when a model first gets any."""

import itertools
from dataclasses import replace

import torch

from treefold.models._model import Model
from treefold.models._obstacle import MACHINE_FAULTS, CannotFold, Obstacle
from treefold.models._undo import restoring
from treefold.models.checks._audit import Audit
from treefold.models.checks._probe import Verdict, _rows
from treefold.models.checks._spot import Comparison, compare_in_step
from treefold.models.checks._spot_passes import Passes
from treefold.models.checks._spot_sample import Sample, last_row_of
from treefold.models.parallel import Ranks
from treefold.models.plan import Family, example_image, place, read_rows
from treefold.models.readouts import LogProbs
from treefold.models.run import overriding

# Digits are ordinary tokens, and letters are images. The last row is the one that is compared. It
# forks from the second after an image, and has another image of the first's at another position.
_ROWS = "90B8C7", "01A2345", "01A236B7890123456789"


@restoring
def image_obstacle(model: Model, verdict: Verdict, family: Family, ranks: Ranks) -> Obstacle | None:
    """All `ranks` call this together."""
    if any(ranks.gather(verdict.obstacle is None and not verdict.images_are_probed)):
        local = model.without_ddp_or_compile()
        with overriding([(module, "training", False) for module in local.modules]):
            verdict.image_obstacle = _probe(local, verdict, family, ranks)
        verdict.images_are_probed = True
    return verdict.image_obstacle


def _probe(model: Model, verdict: Verdict, family: Family, ranks: Ranks) -> Obstacle | None:
    try:
        sample = _sample(model, family)
        passes = Passes(LogProbs(model, verdict.transform, False), sample)
        clean = torch.zeros(sample.piece.size, dtype=torch.bool)
        audit = Audit(model, sample.piece.packed.forest, clean)
        passes.folded(fold=audit)
        obstacle = next(iter(audit.obstacles), None)
    except MACHINE_FAULTS:
        raise
    except CannotFold as error:
        obstacle = error.args[0]
    except Exception as error:
        obstacle = Obstacle(f"it fails on a folded batch ({type(error).__name__}: {error})")
    if obstacle := next(filter(None, ranks.gather(obstacle)), None):
        return replace(obstacle, cause=f"with images, {obstacle.cause}")
    comparison = Comparison(passes, sample, "a probe with images")
    return compare_in_step(model, comparison, ranks, sample.rows)


def _sample(model: Model, family: Family) -> Sample:
    images = [example_image(family, seed) for seed in range(3)]
    words = {str(n): [word] for n, word in enumerate(_rows(model)[[0, -1]].flatten().tolist())}
    for letter, image in zip("ABC", images, strict=True):
        words[letter] = [family.config.image_token_id] * image.tokens
    batch = [list(itertools.chain.from_iterable(map(words.__getitem__, row))) for row in _ROWS]
    order = ["ABC".index(letter) for letter in "".join(_ROWS) if letter in "ABC"]
    rows = read_rows(model, batch, None, None, 1.0)
    placed = place(family, rows.ids, rows.lengths, images, order, typed=True)
    return last_row_of(replace(rows, images=placed), 0, 0)

"""Which image stands at each placeholder of a batch, with equal images counted once."""

import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from treefold.models.plan._families import Family, Image

_FIRST_KEY = 2**40  # past every id
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Images:
    """Of a batch. Each column has an entry for every token, then one for index -1, the padding.

    A *feature* is what the tower makes for one placeholder. They are numbered through all of
    `distinct`. A *span* is an image's adjacent placeholders or, where attention looks both ways,
    all adjacent placeholders. Rows never fork inside one, and pieces never end there.
    """

    family: Family
    distinct: list[Image]
    typed: bool  # whether the caller gave token types
    keys: Tensor  # see `Rows.keys`
    features: Tensor  # -1 for text
    spans: Tensor  # a span's length at its first token; otherwise 0
    positions: Tensor | None  # [axes, tokens + 1]; None where a token's position is its depth

    @property
    def two_way(self) -> bool:
        return self.typed and self.family.two_way

    @cached_property
    def first_features(self) -> Tensor:
        """Of each of `distinct`, and then the number of all."""
        return torch.tensor([0, *(image.tokens for image in self.distinct)]).cumsum(0)

    def owners(self, tokens: Tensor) -> Tensor:
        """For each token, the number of its image in `distinct`, or -1."""
        return torch.searchsorted(self.first_features, self.features[tokens], right=True) - 1

    def among(self, tokens: Tensor) -> list[int]:
        return [number for number in self.owners(tokens).unique().tolist() if number >= 0]

    def in_order(self, tokens: Tensor) -> list[int]:
        """The images that begin at these tokens, as often as they do."""
        owners = self.owners(tokens)
        begins = self.features[tokens] == self.first_features[owners]
        numbers: list[int] = owners[begins & (owners >= 0)].tolist()
        return numbers

    def spans_in(self, tokens: Tensor) -> Tensor:
        """[n, 2] int32: the begin and the end of each span, as indices of `tokens`."""
        lengths = self.spans[tokens]
        begins = lengths.nonzero()[:, 0]
        return torch.stack([begins, begins + lengths[begins]], dim=1).int()

    def checksums(self) -> list[int]:
        return [_checksum(image) for image in self.distinct]


def find_distinct(images: Sequence[Image]) -> tuple[list[Image], list[int]]:
    """The distinct ones, and for each of `images` its number among those."""
    distinct: list[Image] = []
    by_checksum: dict[int, list[int]] = {}
    order = []
    for image in images:
        alike = by_checksum.setdefault(_checksum(image), [])
        number = next((n for n in alike if _same(image, distinct[n])), len(distinct))
        if number == len(distinct):
            alike.append(number)
            distinct.append(image)
        order.append(number)
    return distinct, order


def place(
    family: Family,
    ids: Tensor,
    lengths: list[int],
    distinct: list[Image],
    order: list[int],
    *,
    typed: bool,
) -> Images:
    """Deals the images that `order` names out to the placeholders of the rows, as a model does."""
    at = (ids == family.config.image_token_id).nonzero()[:, 0]
    sizes = torch.tensor([image.tokens for image in distinct], dtype=torch.int64)
    numbers = torch.tensor(order, dtype=torch.int64)
    bounds = pad(sizes[numbers].cumsum(0), (1, 0))  # of the images, among the placeholders
    row_bounds = torch.tensor([0, *lengths]).cumsum(0)
    placeholders_before = torch.searchsorted(at, row_bounds)
    _check_counts(placeholders_before, bounds)

    features = torch.full((len(ids) + 1,), -1)
    shifts = (sizes.cumsum(0) - sizes)[numbers] - bounds[:-1]
    features[at] = torch.arange(len(at)) + shifts.repeat_interleave(sizes[numbers])

    begins = (at.diff(prepend=at[:1]) != 1) | torch.isin(at, row_bounds)
    if not (typed and family.two_way):
        begins |= torch.isin(torch.arange(len(at)), bounds)
    keys, spans = pad(ids, (0, 1)), torch.zeros_like(features)
    contents: dict[bytes, int] = {}
    for begin, end in itertools.pairwise([*begins.nonzero()[:, 0].tolist(), len(at)]):
        content = features[at[begin:end]].numpy().tobytes()
        keys[at[begin]] = _FIRST_KEY + contents.setdefault(content, len(contents))
        spans[at[begin]] = end - begin

    images_before = torch.searchsorted(bounds, placeholders_before).tolist()
    rows = zip(ids.split(lengths), itertools.pairwise(images_before), strict=True)
    found = (
        family.positions(row, [distinct[n] for n in order[first:end]], typed)
        for row, (first, end) in rows
    )
    axes = [x for x in (*found, family.positions(ids.new_zeros(1), [], typed)) if x is not None]
    positions = torch.cat(axes, dim=1) if axes else None
    return Images(family, distinct, typed, keys, features, spans, positions)


def _check_counts(placeholders_before: Tensor, bounds: Tensor) -> None:
    """Every row must end where an image does, and the last row where the last image does."""
    torn = (~torch.isin(placeholders_before[1:], bounds)).nonzero()[:, 0].tolist()
    total, needed = int(placeholders_before[-1]), int(bounds[-1])
    if not torn and total == needed:
        return
    counts = placeholders_before.diff()
    where = f", and the {counts[torn[0]]} of row {torn[0]} are not whole images" if torn else ""
    raise ValueError(
        f"input_ids: holds {total} image placeholders where the images of pixel_values need "
        f"{needed}{where}; truncation or a sampled placeholder can cause this"
    )


def _checksum(image: Image) -> int:
    """Sums of integers, which are the same in any order and need little sent from a device."""
    checksum = 0
    for x in map(_bits, image.inputs.values()):
        checksum = zlib.crc32(x.sum(-1, dtype=x.dtype).cpu().numpy().tobytes(), checksum)
    return checksum


def _same(a: Image, b: Image) -> bool:
    pairs = zip(a.inputs.values(), b.inputs.values(), strict=True)
    return all(x.dtype == y.dtype and torch.equal(_bits(x), _bits(y)) for x, y in pairs)


def _bits(x: Tensor) -> Tensor:
    return x.view(_INTEGERS[x.itemsize])

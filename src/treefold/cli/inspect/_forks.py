"""The forks that cost most: where rows part, and then go on alike."""

import bisect
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from treefold._inspect import Gap, Parting
from treefold.cli.inspect._causes import ROLE, Cause, Scene, Side, cause_of
from treefold.cli.inspect._text import Decoder
from treefold.cli.rollouts._sequences import Path
from treefold.cli.rollouts._tokenizers import Bytes, Pretrained

_LEAST_ALIKE = 16  # tokens. Fewer are alike by chance
_BYTES_PER_TOKEN = 4
_UNEXPLAINED = 4  # with no known cause, sides must go on alike for this many times as long
_CONTEXT = 48  # characters on each side of a gap
_SHOWN = 200  # characters of a gap
_PLACES = {
    **dict.fromkeys(["system", "developer"], "the system prompt"),
    **dict.fromkeys(["user", "human"], "a user's message"),
    **dict.fromkeys(["assistant", "model"], "an assistant's turn"),
    "tool": "a tool's result",
    "tools": "the list of tools",
}


@dataclass(frozen=True)
class Excerpt:
    row: int
    where: str
    text: str
    tokens: int
    ids: list[int]  # the first few


@dataclass(frozen=True)
class Fork:
    """Partings at one place for one cause, such as a timestamp's in every row."""

    cause: Cause
    lost_tokens: int
    rows: list[int]
    position: int  # this and the rest are of its costliest parting
    place: str | None
    before: str
    sides: list[Excerpt]
    after: str


@dataclass(frozen=True)
class Loss:
    """All that one cause costs."""

    cause: Cause
    lost_tokens: int
    count: int  # of forks
    costliest: list[Fork]
    repeats: list[Gap]  # the tokens that are lost


class ForkFinder:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._batch = decoder, decoder.batch
        self._branches = self._batch.tree.branches()
        self._least = _LEAST_ALIKE * (
            _BYTES_PER_TOKEN if isinstance(decoder.tokenizer, Bytes) else 1
        )
        # By branch, the sequences that added to it. Each is longer than the one before.
        self._authors: dict[int, list[Path]] = defaultdict(list)
        for path in self._batch.paths:
            authors = self._authors[path.end.branch]
            if not authors or path.end.length > authors[-1].end.length:
                authors.append(path)

    def losses(self, shown: int) -> list[Loss]:
        """Costliest first, each with its `shown` costliest forks."""
        losses = []
        for cause, forks in self._forks().items():
            forks.sort(key=lambda partings: -self._lost(*partings))
            partings = list(itertools.chain(*forks))
            costliest = [self._describe(cause, fork) for fork in forks[:shown]]
            repeats = list(map(self._repeat, partings))
            losses.append(Loss(cause, self._lost(*partings), len(forks), costliest, repeats))
        return sorted(losses, key=lambda loss: -loss.lost_tokens)

    def _forks(self) -> dict[Cause, list[list[Parting]]]:
        forks: dict[Cause, list[list[Parting]]] = defaultdict(list)
        known: dict[tuple[Cause, int, int], list[Parting]] = {}  # by branch, and roughly where
        for cause, parting in self._partings():
            own, other = parting.own, parting.other
            near = other.begin // self._least
            keys = ((cause, other.branch, near + step) for step in (0, -1, 1))
            fork = next((known[key] for key in keys if key in known), None)
            if fork is None:
                forks[cause].append(fork := [])
            fork.append(parting)
            for gap in (own, other):
                known.setdefault((cause, gap.branch, gap.begin // self._least), fork)
        return forks

    def _partings(self) -> Iterator[tuple[Cause, Parting]]:
        """Of each branch, the account that has a known cause, and else explains most."""
        accounts = defaultdict(list)
        for partings in [*self._batch.tree.partings(self._least), *self._same_texts()]:
            if explained := list(self._explained(partings)):
                accounts[partings[0].own.branch].append(explained)
        for branch in sorted(accounts):
            yield from max(
                accounts[branch],
                key=lambda found: (found[0][0] != Cause.other, self._lost(*(p for _, p in found))),
            )

    def _explained(self, partings: list[Parting]) -> Iterator[tuple[Cause, Parting]]:
        for parting in partings:
            cause = cause_of(self._scene(parting))
            gap = min(parting.own.size, parting.other.size)
            is_slight = parting.alike < _UNEXPLAINED * max(self._least, gap)
            if cause is None or (is_slight and cause in (Cause.other, Cause.identifier)):
                return
            yield cause, parting

    def _same_texts(self) -> Iterator[list[Parting]]:
        """Branches that spell out what their parent does. Their ids may never agree again."""
        if not isinstance(self._decoder.tokenizer, Pretrained):
            return

        def text(branch: int, begin: int, tokens: int) -> str:
            end = min(begin + tokens, self._branches[branch][2])
            return self._decoder.decode(self._decoder.ids(branch, begin - 1, end))

        def covering(branch: int, begin: int, same: str) -> int:
            """How many tokens spell out no more than `same`."""
            counts = range(1, min(self._branches[branch][2] - begin, 4 * len(same)) + 1)
            return bisect.bisect(counts, len(same), key=lambda n: len(text(branch, begin, n)))

        for branch, (parent, begin, end) in enumerate(self._branches):
            if parent < 0:
                continue
            for tokens in (_CONTEXT, 8 * (end - begin) + _CONTEXT):  # most differ at once
                same = os.path.commonprefix([text(b, begin, tokens) for b in (branch, parent)])
                if len(same) - len(text(branch, begin, 0)) < _CONTEXT // 2:
                    break
            else:
                # No gap, as the text is the same. What is lost is counted in the branch's own ids.
                own, other = (Gap(b, begin, begin) for b in (branch, parent))
                yield [Parting(own, other, covering(branch, begin, same))]

    def _scene(self, parting: Parting) -> Scene:
        own, text = parting.own, self._decoder.text
        gaps = sorted((own, parting.other), key=lambda gap: gap.size)
        reach = min(_CONTEXT, parting.alike)
        lead = min(_CONTEXT, own.begin, parting.other.begin)
        same_text = not gaps[1].size or (
            isinstance(self._decoder.tokenizer, Pretrained)
            and len({text(gap.branch, gap.begin - lead, gap.end + reach) for gap in gaps}) == 1
        )
        short, long = map(self._side, gaps)
        return Scene(
            before=text(own.branch, own.begin - lead, own.begin)[-_CONTEXT:],
            short=short,
            long=long,
            after=text(own.branch, own.end, own.end + reach)[:_CONTEXT],
            same_text=same_text,
            at_start=own.begin <= self._least // 8,
            many_tokens=self._least,
            readable=self._decoder.tokenizer is not None,
        )

    def _side(self, gap: Gap) -> Side:
        author = self._author(gap)
        edges = author.edges
        has_mask = edges != [0, author.end.length]
        crosses = bisect.bisect(edges, gap.begin) != bisect.bisect_left(edges, gap.end)
        sampled = gap.size > 0 and (author.is_scored(gap.begin) or crosses)
        text = self._decoder.text(gap.branch, gap.begin, gap.end)
        return Side(text, gap.size, has_mask and sampled, has_mask and author.is_scored(gap.end))

    def _author(self, gap: Gap) -> Path:
        """The first sequence that has the gap and goes on."""
        authors = self._authors[gap.branch]
        first = bisect.bisect(authors, gap.end, key=lambda path: path.end.length)
        return authors[min(first, len(authors) - 1)]

    def _repeat(self, parting: Parting) -> Gap:
        own = parting.own
        return Gap(own.branch, max(own.end, self._branches[own.branch][1]), own.end + parting.alike)

    def _lost(self, *partings: Parting) -> int:
        return sum(self._repeat(parting).size for parting in partings)

    def _describe(self, cause: Cause, partings: list[Parting]) -> Fork:
        worst = max(partings, key=self._lost)
        scene, own = self._scene(worst), worst.own
        roles = ROLE.findall(self._decoder.decode(self._decoder.ids(own.branch, 0, own.begin)))
        return Fork(
            cause=cause,
            lost_tokens=self._lost(*partings),
            rows=self._rows([gap for parting in partings for gap in (parting.own, parting.other)]),
            position=own.begin,
            place=_PLACES[roles[-1].lower()] if roles else None,
            before=scene.before,
            sides=[self._excerpt(gap, cause) for gap in (worst.other, own)],
            after="" if cause == Cause.retokenized else scene.after,
        )

    def _excerpt(self, gap: Gap, cause: Cause) -> Excerpt:
        rollout = self._batch.rollouts[self._author(gap).rollout]
        ids = self._decoder.ids(gap.branch, gap.begin, min(gap.end, gap.begin + _LEAST_ALIKE))
        text = self._decoder.text(gap.branch, gap.begin, gap.end)
        if cause == Cause.retokenized:  # show where each token ends
            end = min(gap.begin + _LEAST_ALIKE // 2, self._branches[gap.branch][2])
            ids = self._decoder.ids(gap.branch, gap.begin, end)
            text = "|".join(self._decoder.decode([token]) for token in ids)
        if len(text) > _SHOWN:
            text = f"{text[: _SHOWN // 2]} [...] {text[-_SHOWN // 2 :]}"
        return Excerpt(rollout.row, rollout.where, text, gap.size, ids)

    def _rows(self, gaps: list[Gap]) -> list[int]:
        """Those with a sequence that goes on after one of the gaps."""
        beyond: dict[int, int] = {}  # by branch, the position past which its sequences do
        for gap in gaps:
            branch = gap.branch
            while self._branches[branch][1] > gap.end:
                branch = self._branches[branch][0]
            beyond[branch] = min(gap.end, beyond.get(branch, gap.end))
        for branch, (parent, begin, _) in enumerate(self._branches):
            if begin > beyond.get(parent, begin):
                beyond[branch] = 0
        paths = (
            p for p in self._batch.paths if p.end.length > beyond.get(p.end.branch, p.end.length)
        )
        return sorted({self._batch.rollouts[path.rollout].row for path in paths})

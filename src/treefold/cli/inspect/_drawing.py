"""A forest of any size, drawn in a few lines."""

import bisect
import heapq
import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from rich.text import Text
from rich.tree import Tree

from treefold.cli._terminal import counted, printable
from treefold.cli.inspect._text import Decoder
from treefold.cli.rollouts._sequences import Batch

_MAX_DEPTH = 8  # leaves half of an 80-column line for the label
# Texts often begin alike by chance. A fork is not drawn if the stretch before it is both short and
# a small share of what follows: that stretch is drawn again in each of its branches.
_CHANCE_TOKENS = 32
_CHANCE_SHARE = 0.1


@dataclass
class Run:
    parent: int | None
    branch: int
    position: int
    tokens: int
    sequences: int = 0  # that enter this run
    tokens_below: int = 0


@dataclass
class _Node:
    runs: list[Run]  # a stretch, drawn as one line
    children: list["_Node"] = field(default_factory=list)
    shown: bool = False

    def subtree_tokens(self) -> int:
        return self.runs[-1].tokens + self.runs[-1].tokens_below


@dataclass(frozen=True)
class Line:
    """A stretch, or a sum of the branches that are not drawn."""

    size: str
    sequences: int = 0
    below: int = 0  # tokens that follow it and are not drawn
    text: str | None = None
    children: list["Line"] = field(default_factory=list)


def list_runs(batch: Batch) -> list[Run]:
    """Depth first, as `treefold.pack` has them."""
    runs = [Run(parent if parent >= 0 else None, *rest) for parent, *rest in batch.tree.runs()]
    by_branch = defaultdict(list)
    for run in runs:
        by_branch[run.branch].append(run)
    for path in batch.paths:
        own = by_branch[path.end.branch]
        own[bisect.bisect_left(own, path.end.length, key=lambda r: r.position) - 1].sequences += 1
    for run in reversed(runs):
        if run.parent is not None:
            runs[run.parent].sequences += run.sequences
            runs[run.parent].tokens_below += run.tokens + run.tokens_below
    return runs


def outline(runs: list[Run], decoder: Decoder, lines: int, preview: int) -> list[Line]:
    """The roots of at most `lines` lines, each with the text of its first `preview` tokens."""
    top = _nodes(runs)
    _choose(top, lines)
    return _lines(top, decoder, preview)


def draw(roots: list[Line], tree: Tree | None = None) -> Tree:
    tree = tree or Tree("", hide_root=True, guide_style="dim")
    for line in roots:
        label = Text(line.size, "italic" * (line.text is None), no_wrap=True, overflow="ellipsis")
        if line.sequences > 1:
            label.append(f" x{line.sequences:,}", "bold cyan")
        if line.below:
            label.append(f" (+{line.below:,} below)", "italic")
        if line.text is not None:
            label.append(f"  {printable(line.text)}", "dim")
        draw(line.children, tree.add(label))
    return tree


def _nodes(runs: list[Run]) -> _Node:
    top = _Node([])
    places: list[tuple[_Node, list[Run]]] = []  # for a run's children: under what, and after what
    for run in runs:
        parent, lead = (top, []) if run.parent is None else places[run.parent]
        stretch = [*lead, run]
        tokens = sum(part.tokens for part in stretch)
        if tokens < min(_CHANCE_TOKENS, _CHANCE_SHARE * run.tokens_below / run.sequences):
            places.append((parent, stretch))
        else:
            parent.children.append(_Node(stretch))
            places.append((parent.children[-1], []))
    return top


def _choose(top: _Node, lines: int) -> None:
    """Marks the nodes to show: those that most sequences pass through, as far as lines last."""
    waiting: list[tuple[int, int, int, _Node, _Node]] = []
    hidden = {}
    order = itertools.count()

    def offer_children(parent: _Node, depth: int) -> None:
        hidden[id(parent)] = len(parent.children)
        for child in parent.children:
            heapq.heappush(waiting, (-child.runs[-1].sequences, next(order), depth, child, parent))

    offer_children(top, 1)
    used = 1  # a node with some children shown and some hidden takes a line for the latter
    while waiting:
        *_, depth, node, parent = heapq.heappop(waiting)
        left = hidden[id(parent)]
        has_summary = parent is top or left < len(parent.children)
        cost = 1 + (left > 1) - has_summary
        if used + cost <= lines:
            used += cost
            hidden[id(parent)] -= 1
            node.shown = True
            if depth < _MAX_DEPTH:
                offer_children(node, depth + 1)


def _lines(parent: _Node, decoder: Decoder, preview: int) -> list[Line]:
    lines = []
    for node in (child for child in parent.children if child.shown):
        last, is_open = node.runs[-1], any(child.shown for child in node.children)
        begin, tokens = node.runs[0].position, sum(run.tokens for run in node.runs)
        text = decoder.text(last.branch, begin, begin + min(tokens, preview))
        lines.append(
            Line(
                counted(tokens, "token"),
                last.sequences,
                0 if is_open else last.tokens_below,
                text + "..." * (tokens > preview),
                _lines(node, decoder, preview) if is_open else [],
            )
        )
    if hidden := [child for child in parent.children if not child.shown]:
        noun = ("more branch", "more branches") if parent.runs else ("more tree", "more trees")
        size = counted(sum(child.subtree_tokens() for child in hidden), "token")
        lines.append(Line(f"{counted(len(hidden), *noun)}, {size}"))
    return lines

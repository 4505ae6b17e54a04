"""A forest of any size, drawn in a few lines."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from rich.text import Text
from rich.tree import Tree

from treefold.cli._terminal import counted, printable
from treefold.forest import Packed

_MAX_DEPTH = 8  # leaves half of an 80-column line for the label
_PREVIEW_TOKENS = 120
# Texts often begin alike by chance. A fork is not drawn if the stretch before it is both short and
# a small share of what follows: that stretch is drawn again in each of its branches.
_CHANCE_TOKENS = 32
_CHANCE_SHARE = 0.1


@dataclass
class Run:
    parent: int | None
    begin: int
    tokens: int
    position: int
    sequences: int = 0  # that enter this run
    tokens_below: int = 0


@dataclass
class _Node:
    runs: list[Run]  # a stretch, drawn as one line
    children: list["_Node"] = field(default_factory=list)
    shown: bool = False

    def subtree_tokens(self) -> int:
        return self.runs[-1].tokens + self.runs[-1].tokens_below


def list_runs(packed: Packed) -> list[Run]:
    runs: list[Run] = []
    begin = 0
    for parent, tokens in packed.forest._table[2:].view(-1, 2).tolist():
        position = runs[parent].position + runs[parent].tokens if parent >= 0 else 0
        runs.append(Run(parent if parent >= 0 else None, begin, tokens, position))
        begin += tokens
    last_tokens = packed._index.numpy()[np.cumsum(packed._lengths) - 1]
    for after in np.searchsorted([run.begin for run in runs], last_tokens, "right"):
        runs[after - 1].sequences += 1
    for run in reversed(runs):
        if run.parent is not None:
            runs[run.parent].sequences += run.sequences
            runs[run.parent].tokens_below += run.tokens + run.tokens_below
    return runs


def draw(runs: list[Run], text_of: Callable[[list[int]], str], lines: int) -> Tree:
    """`text_of` gives the text of the tokens at some packed indices."""
    top = _nodes(runs)
    _choose(top, lines)
    tree = Tree("", hide_root=True, guide_style="dim")
    _add_children(tree, top, text_of)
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

    def offer_children(parent: _Node, depth: int) -> None:
        hidden[id(parent)] = len(parent.children)
        for child in parent.children:
            last = child.runs[-1]
            heapq.heappush(waiting, (-last.sequences, last.begin, depth, child, parent))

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


def _add_children(tree: Tree, parent: _Node, text_of: Callable[[list[int]], str]) -> None:
    for node in (child for child in parent.children if child.shown):
        last, is_open = node.runs[-1], any(child.shown for child in node.children)
        tokens = sum(run.tokens for run in node.runs)
        label = _line(counted(tokens, "token"))
        if last.sequences > 1:
            label.append(f" x{last.sequences:,}", "bold cyan")
        if node.children and not is_open:
            label.append(f" (+{last.tokens_below:,} below)", "italic")
        starts = (range(run.begin, run.begin + run.tokens)[:_PREVIEW_TOKENS] for run in node.runs)
        indices = [index for start in starts for index in start]
        label.append(f"  {printable(text_of(indices))}{'...' * (len(indices) < tokens)}", "dim")
        branch = tree.add(label)
        if is_open:
            _add_children(branch, node, text_of)
    if hidden := [child for child in parent.children if not child.shown]:
        noun = ("more branch", "more branches") if parent.runs else ("more tree", "more trees")
        size = counted(sum(child.subtree_tokens() for child in hidden), "token")
        tree.add(_line(f"{counted(len(hidden), *noun)}, {size}", "italic"))


def _line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")

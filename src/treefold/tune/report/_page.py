"""The report as one HTML page, which loads nothing and runs no script."""

import itertools
from pathlib import Path

from treefold import _pages
from treefold.tune.report import _words
from treefold.tune.report._summary import Summary


def write_page(summary: Summary, path: Path) -> None:
    template = Path(__file__).with_name("page.html.jinja")
    nodes = {node["candidate"]: node for node in summary["tree"]}
    _pages.write_page(template, path, run=summary, nodes=nodes, chart=_chart(nodes), words=_words)


def _chart(nodes: dict[int, Summary]) -> Summary | None:
    """Each candidate's speed-up and the best so far, in fractions of the chart's size."""
    speedups = {n: nodes[n]["speedup"] for n in sorted(nodes) if nodes[n]["speedup"]}
    if not speedups:
        return None
    top = max(1, *speedups.values())
    records = itertools.accumulate(speedups.values(), max)
    return {
        "top": top,
        "last": max(nodes),
        "points": [
            {"node": nodes[n], "x": n / max(nodes), "y": speedup / top, "record": record / top}
            for (n, speedup), record in zip(speedups.items(), records, strict=True)
        ],
    }

"""Draw the table that attention.py prints.

python benchmarks/attention.py | python benchmarks/plot.py docs/attention.svg
"""

import sys

import matplotlib.pyplot as plt
from workloads import WORKLOADS

COLOURS = {
    "fa2-replicated": "#bbbbbb",
    "flex": "#e69f00",
    "cudnn-composed": "#009e73",
    "treefold": "#0b4f9e",
}
BAR = 0.2


def main():
    header, *lines = sys.stdin.read().splitlines()
    rates = {
        (row[0], row[1]): float(row[6])
        for row in map(str.split, lines)
        if len(row) == 8 and row[0] in WORKLOADS
    }
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(10, 3.8), layout="constrained")
    for slot, (kernel, colour) in enumerate(COLOURS.items()):
        bars = [(x, rates[w, kernel]) for x, w in enumerate(WORKLOADS) if (w, kernel) in rates]
        places = [x + (slot - 1.5) * BAR for x, _ in bars]
        drawn = axes.bar(places, [rate for _, rate in bars], BAR, color=colour, label=kernel)
        axes.bar_label(drawn, fontsize=7)
    axes.set_xticks(range(len(WORKLOADS)), WORKLOADS)
    axes.set(ylabel="TFLOP/s, forward plus backward", title=header)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()

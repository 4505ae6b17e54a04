"""The built-in batch: generated questions on a stock list, each with right and wrong answers."""

import itertools
import random
from collections.abc import Iterator

from treefold.cli.rollouts._files import Located

_COLOURS = ("red", "green", "blue", "black")
_PARTS = ("bolts", "nuts", "washers", "springs", "hinges")
_QUESTIONS = 3
_ANSWERS = 8


def sample_rows() -> Iterator[Located]:
    rng = random.Random(0)
    stock = {f"{c} {p}": rng.randrange(10, 500) for c, p in itertools.product(_COLOURS, _PARTS)}
    listing = "".join(f"The store has {count} {item}.\n" for item, count in stock.items())
    for number in range(1, _QUESTIONS + 1):
        first, second = rng.sample(list(stock), 2)
        a, b = stock[first], stock[second]
        totals = [a + b + rng.choice((0, 0, 0, -10, 1, 100)) for _ in range(_ANSWERS)]
        wordings = (
            f"There are {a} {first} and {b} {second}, which makes {{}}.",
            f"There are {b} {second}. Adding the {a} {first} gives {{}}.",
            f"{a} + {b} = {{}}.",
            f"The list has {a} of one and {b} of the other: {{}} in all.",
        )
        row = {
            "prompt": f"{listing}\nHow many {first} and {second} are there together?\n",
            "completions": [rng.choice(wordings).format(total) for total in totals],
            "rewards": [total == a + b for total in totals],
        }
        yield f"built-in batch, row {number}", row

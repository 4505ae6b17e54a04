"""Arithmetic on the sizes of axes, some of which have symbols.

A symbol's name says how it was computed, so that equal names are equal sizes.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

_Terms = dict[tuple[str, ...], int]  # the factor of each product of symbols


@dataclass(frozen=True)
class Product:
    """A whole number times at least one symbol. Any other expression is a symbol of its own."""

    factor: int
    symbols: tuple[str, ...]  # sorted

    def __str__(self) -> str:
        return "*".join(self.symbols if self.factor == 1 else (str(self.factor), *self.symbols))


Size = int | Product


class _Sum(str):
    """A symbol that remembers its terms, so that (n + 2) - 2 is n."""

    terms: _Terms


class Strided(str):
    """A symbol for how many of `whole` indices are `start` more than a multiple of `step`."""

    whole: Size
    start: int
    step: int


def symbol(name: str) -> Product:
    return Product(1, (name,))


def parts(size: Size) -> tuple[int, tuple[str, ...]]:
    return (size.factor, size.symbols) if isinstance(size, Product) else (int(size), ())


def _size(factor: int, symbols: Iterable[str]) -> Size:
    ordered = tuple(sorted(symbols))
    return Product(factor, ordered) if ordered and factor else factor


def multiply(*sizes: Size) -> Size:
    split = [parts(size) for size in sizes]
    return _size(math.prod(f for f, _ in split), (name for _, names in split for name in names))


def divide(a: Size, b: Size) -> Size:
    """Rounds towards zero."""
    (top, above), (bottom, below) = parts(a), parts(b)
    if not (above or below):
        return abs(top) // abs(bottom) * (1 if top * bottom >= 0 else -1)
    if top % bottom or Counter(below) - Counter(above):
        return formula(f"({a})//({b})", may_be_negative=not (is_size(a) and is_size(b)))
    return _size(top // bottom, (Counter(above) - Counter(below)).elements())


def add(a: Size, b: Size) -> Size:
    if not isinstance(a, Product) and not isinstance(b, Product):
        return int(a) + int(b)
    total = Counter(_terms(a))
    total.update(_terms(b))
    terms = {symbols: factor for symbols, factor in sorted(total.items()) if factor}
    sizes = [_size(factor, symbols) for symbols, factor in terms.items()]
    if len(sizes) < 2:
        return sizes[0] if sizes else 0
    name = _Sum(formula("+".join(map(str, sizes)), may_be_negative=not all(map(is_size, sizes))))
    name.terms = terms
    return symbol(name)


def subtract(a: Size, b: Size) -> Size:
    return add(a, multiply(-1, b))


def strided(whole: Size, start: int, step: int) -> Size:
    if parts(whole)[0] % step == 0:
        return divide(whole, step)
    name = Strided(formula(f"strided {whole},{start},{step}"))
    name.whole, name.start, name.step = whole, start, step
    return symbol(name)


def is_size(size: Size) -> bool:
    """Whether it cannot be negative, whatever its symbols stand for."""
    factor, symbols = parts(size)
    return factor >= 0 and not any(name.startswith("(±") for name in symbols)


def may_be_empty_without(size: Size, other: Size) -> bool:
    """Whether `size` may be 0 while `other` is not."""

    def is_positive(name: str) -> bool:
        return isinstance(name, _Sum) and is_size(symbol(name)) and name.terms.get((), 0) > 0

    return not all(name in parts(other)[1] or is_positive(name) for name in parts(size)[1])


def formula(text: str, may_be_negative: bool = False) -> Product:
    if len(text) > 400:  # nested expressions would double in length at each step
        raise OverflowError(text)
    return symbol(f"(±{text})" if may_be_negative else f"({text})")


def _terms(size: Size) -> _Terms:
    factor, symbols = parts(size)
    terms: _Terms = {(): factor}
    for name in symbols:
        grown: Counter[tuple[str, ...]] = Counter()
        for own, weight in (name.terms if isinstance(name, _Sum) else {(name,): 1}).items():
            for others, other_weight in terms.items():
                grown[tuple(sorted(own + others))] += weight * other_weight
        terms = dict(grown)
        if len(terms) > 64:
            raise OverflowError(size)
    return terms

"""What tracing takes for granted about symbolic sizes. With plain ints, these are plain comparisons."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping

from plait.base.sizes import Shape, Size, Symbol, at_most, evaluate, substitute, symbols, terms

_TYPICAL = 720720  # large, and divisible by everything up to 16


def typical(size: Size) -> int:
    """The value that settles a question which the symbols leave open."""
    return size if isinstance(size, int) else evaluate(size, dict.fromkeys(size.symbols, _TYPICAL))


class Assumptions:
    def __init__(self) -> None:
        self.replaced: dict[Symbol, Size] = {}
        self.facts: dict[tuple[Callable[[int, int], bool], Size], None] = {}  # each compares a size with 0

    def resolve(self, size: Size) -> Size:
        """`size` without the symbols that were assumed equal to something else."""
        return substitute(size, self.replaced)

    def resolve_all(self, sizes: Iterable[Size]) -> Shape:
        return tuple([substitute(size, self.replaced) for size in sizes])

    def at_most(self, a: Size, b: Size) -> bool:
        """Whether `a <= b`. If that is open, the answer for typical sizes is assumed."""
        slack = self.resolve(b - a)
        if isinstance(slack, int):
            return slack >= 0
        answer = typical(slack) >= 0
        if not at_most(0, fact := slack if answer else -slack - 1):
            self.facts[operator.ge, fact] = None
        return answer

    def equate(self, a: Size, b: Size) -> bool:
        """Assume `a == b`, unless it is known to be false."""
        gap = self.resolve(a - b)
        if isinstance(gap, int):
            return gap == 0
        if at_most(1, gap) or at_most(gap, -1) or (operator.ne, gap) in self.facts:
            return False
        self.facts[operator.eq, gap] = None
        for symbol in sorted(gap.symbols, key=lambda s: (len(s.name), s.name), reverse=True):
            if (c := terms(gap).get((symbol,))) is None:
                continue
            rest = symbol.size * c - gap
            if symbol not in symbols(rest) and all(d % c == 0 for d in terms(rest).values()):
                found = {symbol: rest // c if c > 0 else -rest // -c}
                self.replaced = {old: substitute(new, found) for old, new in self.replaced.items()} | found
                break
        return True

    def distinguish(self, a: Size, b: Size) -> bool:
        """Assume `a != b`, unless it is known to be false."""
        gap = self.resolve(a - b)
        if isinstance(gap, int):
            return gap != 0
        if (operator.eq, gap) in self.facts:
            return False
        self.facts[operator.ne, gap] = None
        return True

    def hold(self, sizes: Mapping[Symbol, int]) -> bool:
        return all(compare(evaluate(size, sizes), 0) for compare, size in self.facts)

"""How many trips of a loop show every way in which its operations can meet."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING

from plait.base.dtypes import BOOL
from plait.base.sizes import Size, applications, linear, symbols, terms
from plait.loops.expr import Buffer, Const, Holds, Prim, subexpressions
from plait.loops.ir import Allocate, Bind, Statement, Wait, expressions

if TYPE_CHECKING:
    from plait.pipeline.verifier.outline import Outline

_FEWEST_TRIPS, _MOST_TRIPS = 6, 256
_FURTHEST = 64  # trips. What takes longer to happen is left to "sim" and "eager"


def horizon(outline: Outline, statements: Sequence[Statement]) -> int:
    """Enough to get past every constant, go through every slot, and come back to it."""
    indices = [access.index for each in outline.accesses.values() for access in each]
    counters = {loop.var for loop in outline.loops}
    divisors: dict[str, set[int]] = defaultdict(set)
    for size in (*indices, *outline.control()):
        for part in applications(size):
            if isinstance(part.right, int) and symbols(part.left) & counters:
                divisors[part.op].add(part.right)
    moduli = divisors["%"]
    # A slot that is computed as a scalar shows no modulus, but it cannot have more values than the ring.
    if any(isinstance(s, Bind) for s in outline.followed):
        rings = [b for s in statements if isinstance(s, Allocate) for b in s.buffers if b in outline.watched]
        slots = [b.layout[0][0] for b in rings if b.layout and len(b.layout[0]) > 1]
        moduli |= {min(n, 16) for n in slots if isinstance(n, int)}
    lags = [s.in_flight for s in statements if isinstance(s, Wait)]
    if outline.by_hand:
        lags += [trips for trips in (*divisors["//"], *_thresholds(outline)) if trips <= _FURTHEST]
        lags += [min(trips, _FURTHEST) for trips in _distances(outline)]
    return min(max(math.lcm(*moduli) + max([0, *lags, *moduli]) + 1, _FEWEST_TRIPS), _MOST_TRIPS)


def _distances(outline: Outline) -> Iterator[int]:
    """The trips that an address takes to cross all the places where those of its buffer start."""
    indices: dict[Buffer, set[Size]] = defaultdict(set)
    for access in (access for each in outline.accesses.values() for access in each):
        indices[access.buffer].add(access.index)
    loops = [loop for loop in outline.loops if id(loop) in outline.asynchronous]
    for loop, alike in product(loops, indices.values()):
        for slope in {line[0] for index in alike if (line := linear(index, loop.var))}:
            for stride, step in terms(slope).items():
                starts = [terms(index).get(stride, 0) for index in alike]
                trips = (max(starts) - min(starts)) // abs(step) if step else 0
                yield min(trips, loop.stop) if isinstance(loop.stop, int) else trips


def _thresholds(outline: Outline) -> Iterator[int]:
    """The trips after which a test against a constant may change its answer."""
    for statement in outline.deciding():
        for expr in subexpressions(*expressions(statement)):
            match expr:
                case Holds(base=base):
                    steps = [abs(step) for factors, step in terms(base).items() if factors]
                    yield abs(terms(base).get((), 0)) // max(steps, default=1)
                case Prim(args=args) if expr.dtype == BOOL:
                    numbers = [a.value if isinstance(a, Const) else getattr(a, "base", None) for a in args]
                    yield from (abs(number) for number in numbers if isinstance(number, int))

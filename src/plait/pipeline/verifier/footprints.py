"""Which elements a synchronous statement touches. Where that is not sure, it touches none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from plait.base.sizes import Poly, Size, Symbol, minimum, symbols, terms
from plait.base.source import Line
from plait.loops.evaluate import Names, size_function
from plait.loops.expr import Buffer, Const, Expr, Holds, Index, Load, Prim, subexpressions
from plait.loops.ir import (
    Accumulate,
    Allocate,
    AtomicAdd,
    Copy,
    Dot,
    For,
    If,
    Nested,
    Statement,
    Store,
    While,
    Window,
    expressions,
)
from plait.pipeline.races import Verb

_Loops: TypeAlias = tuple[tuple[Symbol, Size], ...]
_Guards: TypeAlias = tuple[Size, ...]
_Elements: TypeAlias = np.ndarray[Any, Any]

_MOST_POINTS = 1 << 14  # of a larger nest, the two ends of each loop stand for all of it
_LANE = Symbol("<lane>")


@dataclass(frozen=True, eq=False)
class Access:
    """Touches `index` at each point of `loops` where no guard is negative."""

    buffer: Buffer
    verb: Verb
    line: Line | None
    index: Size
    loops: _Loops
    guards: _Guards
    _reaches: dict[tuple[int, ...], tuple[int, int] | None] = field(default_factory=dict)

    @cached_property
    def free(self) -> frozenset[Symbol]:
        return symbols(self.index, *self.guards, *[stop for _, stop in self.loops]) - dict(self.loops).keys()

    @cached_property
    def _parts(self) -> tuple[Size, Size, tuple[str, ...]]:
        """The terms of the index that its loops do not move, the others, and what those depend on."""
        own = dict(self.loops).keys()
        moving = {m: c for m, c in terms(self.index).items() if m and Poly({m: c}).symbols & own}
        inner = Poly(moving) if moving else 0
        outside = symbols(inner, *[stop for _, stop in self.loops]) - own
        return self.index - inner, inner, tuple(symbol.key for symbol in outside)

    def footprint(self, names: Names) -> Footprint | None:
        if any(symbol.key not in names for symbol in self.free):
            return None
        outer, inner, keys = self._parts
        if (key := tuple([names[name] for name in keys])) not in self._reaches:
            found = _points(inner, self.loops, (), dict(names))
            self._reaches[key] = (int(found.min()), int(found.max())) if found.size else None
        if (reach := self._reaches[key]) is None:
            return None
        base = size_function(outer)(names)
        return Footprint(self, base + reach[0], base + reach[1], dict(names))


@dataclass(frozen=True, eq=False)
class Footprint:
    """An access as it runs once. Its elements lie from `low` to `high`, which mostly settles a question."""

    access: Access
    low: int
    high: int
    names: Names

    @cached_property
    def elements(self) -> _Elements:
        return _points(self.access.index, self.access.loops, self.access.guards, dict(self.names))

    def shared(self, other: Footprint) -> int | None:
        """An element that both touch."""
        if self.high < other.low or other.high < self.low:
            return None
        both = np.intersect1d(self.elements, other.elements)
        return int(both[0]) if both.size else None


def _points(index: Size, loops: _Loops, guards: _Guards, names: Names) -> _Elements:
    """Each loop gets an axis of its own, and the inner ones are served first."""
    trips = []
    for var, stop in loops:
        names[var.key] = 0  # a loop that ends early in some outer trips is longest in the first
        trips.append(max(size_function(stop)(names), 0))
    room = _MOST_POINTS
    for axis, ((var, _), count) in enumerate(zip(loops[::-1], trips[::-1], strict=True)):
        values = np.arange(min(count, max(room, 2)))
        values[len(values) // 2 :] += count - len(values)
        names[var.key], room = values.reshape(-1, *[1] * axis), room // max(len(values), 1)
    wanted = np.ones((), bool)
    for var, stop in loops:
        wanted = wanted & (names[var.key] < size_function(stop)(names))
    for guard in guards:
        wanted = wanted & (size_function(guard)(names) >= 0)
    found: _Elements = np.broadcast_to(size_function(index)(names), wanted.shape)[wanted]
    return found


def accesses(statement: Statement, loops: _Loops = (), guards: _Guards = ()) -> Iterator[Access]:
    """Those of a statement and of all inside it, apart from memory that nothing else can see."""
    yield from own_accesses(statement, loops, guards)
    blocks: list[tuple[tuple[Statement, ...], _Guards | None]] = []
    match statement:
        case For(var, stop, _, body):
            loops, blocks = (*loops, (var, stop)), [(body, ())]
        case If(condition, body, otherwise):
            taken = _conditions(condition)
            blocks = [(body, taken), (otherwise, (-1 - taken[0],) if taken and len(taken) == 1 else None)]
        case _ if isinstance(statement, Nested) and not isinstance(statement, While):
            blocks = [(statement.body, ())]
    own = statement.buffers if isinstance(statement, Allocate) else ()
    for block, more in blocks:
        for inner in block if more is not None else ():
            yield from (a for a in accesses(inner, loops, (*guards, *(more or ()))) if a.buffer not in own)


def own_accesses(statement: Statement, loops: _Loops = (), guards: _Guards = ()) -> Iterator[Access]:
    """Reads come before writes."""
    line = statement.line

    def lanes(buffer: Buffer, verb: Verb, at: Expr, mask: Expr | None = None) -> Iterator[Access]:
        if isinstance(at, Index) and (active := _conditions(mask)) is not None:
            index = at.base + at.stride * _LANE.size
            yield Access(buffer, verb, line, index, (*loops, (_LANE, at.lanes)), (*guards, *active))

    def tile(window: Window, verb: Verb, others: list[Window], *used: Size | None) -> Access:
        """The part that is within its own array and those of the `others`, and within the `used` extents."""
        axes = [Symbol(f"<axis{k}>") for k in range(len(window.shape))]
        stops = [
            n if most is None else minimum(n, most)
            for n, most in zip(window.shape, (*used, *[None] * len(axes)), strict=False)
        ]
        index = window.offset + sum([a.size * step for a, step in zip(axes, window.strides, strict=True)])
        edges = [edge for each in (window, *others) for edge in _edges(each, axes)]
        return Access(
            window.array.buffer,
            verb,
            line,
            index,
            (*loops, *zip(axes, stops, strict=True)),
            (*guards, *edges),
        )

    for expr in subexpressions(*expressions(statement)):
        if isinstance(expr, Load):
            yield from lanes(expr.buffer, "read", *expr.args)
    match statement:
        case Store(buffer, at, _, mask):
            yield from lanes(buffer, "written", at, mask)
        case AtomicAdd(buffer, at):
            yield from lanes(buffer, "added to", at)
        case Accumulate(_, buffers, at, _, mask):
            for buffer in buffers:
                yield from lanes(buffer, "written", at, mask)
        case Copy(source, target, fill, mask):
            yield tile(source if mask is None else mask, "read", [target])
            if fill is not None or mask is None:
                yield tile(target, "written", [source] if fill is None else [])
        case Dot(a, b, c, _, rows, columns):
            yield from (tile(a, "read", [], rows), tile(b, "read", [], None, columns), tile(c, "written", []))


def _edges(window: Window, axes: list[Symbol]) -> Iterator[Size]:
    steps = [0] * (len(window.starts) - len(axes)) + [axis.size for axis in axes]
    for start, step, extent in zip(window.starts, steps, window.array.shape, strict=True):
        yield from (start + step, extent - 1 - start - step)


def _conditions(mask: Expr | None) -> _Guards | None:
    """A mask as sizes that must not be negative, if it can be put so."""
    match mask:
        case None:
            return ()
        case Const(value=active):
            return () if active else (-1,)
        case Holds(base=base, stride=stride):
            return (base + stride * _LANE.size if mask.lanes > 1 else base,)
        case Prim(name="and", args=(a, b)):
            left, right = _conditions(a), _conditions(b)
            return None if left is None or right is None else left + right
    return None

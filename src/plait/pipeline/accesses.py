"""What a statement reads and writes, and how many iterations apart two statements can meet in memory.

What cannot be proved disjoint is taken to overlap.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from plait.base import sizes
from plait.base.sizes import Size, Symbol, at_most
from plait.base.source import Line
from plait.loops.expr import Buffer, Expr, Index, Load, subexpressions
from plait.loops.ir import (
    Accumulate,
    Allocate,
    AtomicAdd,
    Bind,
    Block,
    Dot,
    For,
    Redirect,
    Statement,
    Store,
    Window,
    expressions,
    walk,
    windows,
)

HORIZON = 64
"""Iterations that are further apart are taken to be this far apart."""
_LONGEST_PERIOD = 64
_FURTHER = Symbol("<further>").size
_TURN = Symbol("<turn>").size

Span: TypeAlias = tuple[Size, Size]
"""The least and the greatest index."""


class Access(NamedTuple):
    """Elements of a buffer. A symbol whose name starts with "~" stands for any value in its range."""

    buffer: Buffer
    writes: bool
    line: Line | None = None
    flat: Span | None = None  # None: anywhere
    frame: tuple[Size, ...] = ()  # the offset and strides of the array that `axes` index
    axes: tuple[Span, ...] = ()


def accesses(block: Block) -> list[Access]:
    statements = list(walk(block))
    bound = [s.var if isinstance(s, For) else s.symbol for s in statements if isinstance(s, For | Bind)]
    free = {symbol: _any(symbol) for symbol in bound}

    def opened(span: Span) -> Span:
        return sizes.substitute(span[0], free), sizes.substitute(span[1], free)

    found = (access for statement in statements for access in _own(statement))
    return [
        Access(a.buffer, False, a.line)  # nothing writes it, so it does not matter where it is read
        if a.buffer.memory == "input"
        else a._replace(flat=a.flat and opened(a.flat), axes=tuple(map(opened, a.axes)))
        for a in dict.fromkeys(found)
    ]


def buffers_used(block: Block) -> Iterator[Buffer]:
    return (access.buffer for statement in walk(block) for access in _own(statement))


def allocations(block: Block) -> set[Buffer]:
    return {buffer for s in walk(block) if isinstance(s, Allocate) for buffer in s.buffers}


def _any(symbol: Symbol) -> Size:
    highest = sizes.bounds(symbol.size)[1]
    return Symbol(f"~{symbol.key}", symbol.low, None if math.isinf(highest) else int(highest) + 1).size


def _own(statement: Statement) -> Iterator[Access]:
    line = statement.line
    for expr in subexpressions(*expressions(statement)):
        if isinstance(expr, Load):
            yield Access(expr.buffer, False, line, _lanes(expr.args[0]))
    if used := windows(statement):
        read = used if isinstance(statement, Dot) and statement.accumulates else used[:-1]
        yield from (_window(window, False, line) for window in read)
        yield _window(used[-1], True, line)
    match statement:
        case Store(buffer, at):
            yield Access(buffer, True, line, _lanes(at))
        case AtomicAdd(buffer, at):
            yield from (Access(buffer, writes, line, _lanes(at)) for writes in (False, True))
        case Accumulate(_, buffers, at):
            yield from (Access(b, writes, line, _lanes(at)) for b in buffers for writes in (False, True))
        case Redirect(source=source, otherwise=otherwise):
            yield from (Access(buffer, False, line) for buffer in (source, otherwise))


def _reach(first: Size, steps: list[Size]) -> Span | None:
    if not all(at_most(0, step) or at_most(step, 0) for step in steps):
        return None
    forward = sum(step for step in steps if at_most(0, step))
    return first + sum(steps) - forward, first + forward


def _lanes(at: Expr) -> Span | None:
    return _reach(at.base, [at.stride * (at.lanes - 1)]) if isinstance(at, Index) else None


def _window(window: Window, writes: bool, line: Line | None) -> Access:
    array = window.array
    extents = (1,) * (len(window.starts) - len(window.shape)) + window.shape
    flat = _reach(window.offset, [stride * (n - 1) for stride, n in zip(array.strides, extents, strict=True)])
    axes = tuple((start, start + n - 1) for start, n in zip(window.starts, extents, strict=True))
    return Access(array.buffer, writes, line, flat, (array.offset, *array.strides), axes)


def nearest(first: Access, second: Access, var: Symbol, least: int) -> int | None:
    """The fewest iterations, from `least` on, that `second` can come after `first` and touch its elements."""
    for distance in range(least, HORIZON):
        if overlap(first, second, var, distance):
            return distance
        if not overlap(first, second, var, distance + _FURTHER):
            return None
    return HORIZON


def overlap(first: Access, second: Access, var: Symbol, distance: Size) -> bool:
    pairs = [(first.flat, second.flat)] if first.flat and second.flat else []
    moving = any(symbol == var or symbol.name[0] == "~" for symbol in sizes.symbols(*first.frame))
    if first.frame == second.frame and not moving:
        pairs += zip(first.axes, second.axes, strict=True)
    return not _apart(tuple(pairs), var, distance)


@lru_cache(maxsize=1 << 12)
def _apart(pairs: tuple[tuple[Span, Span], ...], var: Symbol, distance: Size) -> bool:
    """Whether in every iteration the spans of some pair are disjoint, the second taken `distance` later."""
    ends = [end for pair in pairs for span in pair for end in span]
    others = {s: Symbol(f"{s.name}'", s.low, s.limit).size for s in sizes.symbols(*ends) if s.name[0] == "~"}

    def apart_at(iteration: Size) -> bool:
        for ours, theirs in pairs:
            a, b = (sizes.substitute(end, {var: iteration}) for end in ours)
            c, d = (sizes.substitute(end, {**others, var: iteration + distance}) for end in theirs)
            if at_most(b + 1, c) or at_most(d + 1, a):
                return True
        return False

    # Both iterations are below the loop's limit, but a proof can use that for only one at a time.
    if apart_at(var.size) or apart_at(var.size - distance):
        return True
    divisors = [
        atom.right
        for end in ends
        for atom in sizes.applications(end)
        if atom.op in ("%", "//") and isinstance(atom.right, int) and var in sizes.symbols(atom.left)
    ]
    period = math.lcm(*divisors)
    # In a loop of few trips, `i % n` has become `i` on one side, and then has no period.
    if isinstance(var.limit, int) and var.limit <= _LONGEST_PERIOD and period > 1:
        trips = var.limit - int(sizes.bounds(distance)[0])
        if all(apart_at(k) for k in range(trips)):
            return True
    return 1 < period <= _LONGEST_PERIOD and all(apart_at(_TURN * period + k) for k in range(period))

"""The work of a tile kernel as sweeps: one statement at every point of a small, constant shape."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from plait.base.sizes import Shape, Size, Symbol, evaluate, linear
from plait.cuda.tiles.layouts import Extents
from plait.loops.expr import (
    Buffer,
    Expr,
    Index,
    Load,
    Var,
    index,
    load,
    rewrite,
    select,
    subexpressions,
)
from plait.loops.ir import (
    Accumulate,
    Allocate,
    AtomicAdd,
    Block,
    Copy,
    Dot,
    For,
    If,
    Let,
    Statement,
    Store,
    Window,
    expressions,
    map_expressions,
)
from plait.loops.substitute import all_hold, all_of, both, fold

_ALWAYS = all_of(())


@dataclass(frozen=True, eq=False)
class Sweep:
    """The points are independent, unless it is `ordered`. One without loops may be a test or a binding."""

    loops: tuple[Symbol, ...]
    condition: Expr
    statement: Statement

    @cached_property
    def shape(self) -> Extents:
        return tuple(evaluate(loop.limit or 0, {}) for loop in self.loops)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def reads(self) -> list[Load]:
        found = subexpressions(self.condition, *expressions(self.statement))
        return [expr for expr in found if isinstance(expr, Load)]

    @cached_property
    def writes(self) -> list[tuple[Buffer, Expr]]:
        match self.statement:
            case Store(buffer, at) | AtomicAdd(buffer, at):
                return [(buffer, at)]
            case Accumulate(_, buffers, at):
                return [(buffer, at) for buffer in buffers]
        return []

    @property
    def ordered(self) -> bool:
        """A scatter: of the elements that go to one place, the last stays."""
        return isinstance(self.statement, Store) and not isinstance(self.statement.index, Index)

    def strides(self, at: Expr) -> list[Size | None]:
        lines = [linear(at.base, loop) if isinstance(at, Index) else None for loop in self.loops]
        return [line and line[0] for line in lines]


def loops_over(shape: Extents) -> tuple[tuple[Symbol, ...], Shape]:
    """The loops for the axes that need one, and the point."""
    symbols = [Symbol(f"e{k}", 0, extent) for k, extent in enumerate(shape)]
    loops = tuple(symbol for symbol in symbols if symbol.limit != 1)
    return loops, tuple(symbol.size if symbol in loops else 0 for symbol in symbols)


def is_spread(statement: Statement) -> bool:
    """Whether it is work on tiles, rather than control."""
    threaded = isinstance(statement, For) and statement.kind == "thread.x"
    return threaded or isinstance(statement, Store | AtomicAdd | Accumulate | Copy)


def sweeps_of(statement: Statement) -> list[Sweep]:
    if isinstance(statement, Copy):
        return [] if 0 in statement.source.shape else [copy_sweep(statement)]
    return list(_leaves((statement,), (), _ALWAYS, {}))


def _leaves(
    block: Block, loops: tuple[Symbol, ...], condition: Expr, named: dict[Expr, Expr]
) -> Iterator[Sweep]:
    """A nest with several statements becomes one sweep for each."""

    def spelled(expr: Expr) -> Expr:
        return rewrite(expr, lambda e: named.get(e, e) if isinstance(e, Var) else e, {}) if named else expr

    for statement in block:
        match statement:
            case For(var, _, _, body):
                yield from _leaves(body, (*loops, var), condition, named)
            case If(test, body, ()):
                yield from _leaves(body, loops, both(condition, spelled(test)), named)
            case Allocate((), body):
                yield from _leaves(body, loops, condition, named)
            case Let(var, value):
                named = {**named, var: spelled(value)}
            case _:
                assert isinstance(statement, Store | AtomicAdd | Accumulate), statement
                yield Sweep(loops, condition, map_expressions(statement, spelled))


def copy_sweep(copy: Copy) -> Sweep:
    loops, point = loops_over(copy.source.shape)

    def exists(window: Window) -> Expr:
        return all_hold(window.part(point, ()).margins)

    def element(window: Window, mask: Expr) -> Expr:
        return fold(load(window.array.buffer, index(window.at(point)), mask))

    taken, condition = exists(copy.source), exists(copy.target)
    if copy.mask is not None:
        taken = both(taken, element(copy.mask, _ALWAYS))
    if copy.fill is None:
        value, condition = element(copy.source, _ALWAYS), both(condition, taken)
    elif copy.fills_with_zeros:
        value = element(copy.source, taken)  # as a bare load it can be an asynchronous copy
    else:
        value = fold(select(taken, element(copy.source, taken), copy.fill))
    target = copy.target
    return Sweep(
        loops, condition, Store(target.array.buffer, index(target.at(point)), value, None, copy.line)
    )


@dataclass(frozen=True, eq=False)
class Product:
    dot: Dot

    @property
    def shape(self) -> Extents:
        return self.dot.c.shape

    def place(self, window: Window) -> tuple[tuple[Symbol, Symbol], Size]:
        """Loops over a factor or the result, and the index of their element."""
        rows, columns = (Symbol(f"e{k}", 0, extent) for k, extent in enumerate(window.shape))
        point = tuple(0 if loop.limit == 1 else loop.size for loop in (rows, columns))
        return (rows, columns), window.at(point)

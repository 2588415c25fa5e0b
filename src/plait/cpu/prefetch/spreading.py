"""Deals a loop's prefetches out among its inner loops, in step with their work.

A burst would stall on the few misses that a core can have outstanding. At an even pace they cost almost
nothing, and the memory is busy for as long as the core is.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from plait.base.sizes import Size, Symbol, bounds, cdiv, product, substitute, symbols
from plait.base.source import Line
from plait.cpu.prefetch.footprints import LINE, Footprint, footprints
from plait.cpu.target import Target
from plait.loops.expr import Call, Const, Expr, Function, index, subexpressions
from plait.loops.ir import (
    Allocate,
    Bind,
    Block,
    For,
    If,
    Issue,
    Kernel,
    Prefetch,
    Statement,
    expressions,
    is_block,
    map_blocks,
    walk,
)

_TYPICAL = 1 << 12  # for a size that is not known yet
_FINEST = 0.3  # lines for each iteration, below which a short loop is left alone
_WRITTEN_OUT = 8  # prefetches in a row
_LONGEST_BURST = 64
_FIRST_LEVEL_BYTES = 16 << 10


def spread_prefetches(kernel: Kernel, target: Target) -> Kernel:
    def visit(block: Block) -> Block:
        result: Block = ()
        covered: Block = ()  # what lies between a hint and the next
        for statement in reversed(block):
            if isinstance(statement, Issue):
                wanted = list(footprints(statement.body))
                level = 1 if sum(map(typical_bytes, wanted)) <= _FIRST_LEVEL_BYTES else 2
                work = _Work(target.vector_bytes)
                for footprint in wanted:
                    covered = _Stream(footprint, level, statement.line, work).through(covered)
                result, covered = (*covered, *result), ()
            else:
                covered = (map_blocks(statement, visit), *covered)
        return (*covered, *result)

    return (
        replace(kernel, body=visit(kernel.body))
        if any(isinstance(s, Issue) for s in walk(kernel.body))
        else kernel
    )


def at_once(wanted: Iterable[Footprint], line: Line | None) -> Block:
    """Prefetches where there is nothing to overlap. Only a few lines are worth that."""
    return tuple(s for footprint in wanted for s in _Stream(footprint, 1, line, _Work(LINE)).through(()))


def _typical(size: Size) -> int:
    guesses = {symbol: int(min(bounds(symbol.size)[1], _TYPICAL)) for symbol in symbols(size)}
    # An index is taken at its start, where a tile is full.
    value = substitute(
        size, {s: guess if s.limit is None or guess == _TYPICAL else 0 for s, guess in guesses.items()}
    )
    assert isinstance(value, int)
    return max(value, 0)


def typical_bytes(footprint: Footprint) -> int:
    elements = footprint.length * product(extent for extent, _ in footprint.axes)
    return _typical(elements) * footprint.buffer.dtype.itemsize


@cache
def _instructions(function: Function) -> int:
    return 1 if function.cold else sum(map(_cost, subexpressions(function.definition[1])))


def _cost(expr: Expr) -> int:
    return _instructions(expr.function) if isinstance(expr, Call) else not isinstance(expr, Const)


class _Work:
    """Estimates instructions. Where a block has loops, only these count: the prefetches go into them."""

    def __init__(self, register: int) -> None:
        self.register = register  # its bytes

    def of_loops(self, block: Block) -> Size:
        total: Size = sum(map(self.of_statement, block))
        return substitute(total, {s.symbol: _typical(s.symbol.size) for s in block if isinstance(s, Bind)})

    def of_statement(self, statement: Statement) -> Size:
        match statement:
            case For(var, stop, kind, body) if not is_block(kind) and (each := self.of_iteration(body)) != 0:
                return (stop - 1) * substitute(each, {var: 0}) + substitute(each, {var: stop - 1})
            case Allocate(_, body) | If(_, body, (_, *_)):
                return self.of_loops(body)
            case If(_, body):  # it may be for rare edges only, and then what it prefetches is lost
                return self.of_loops(body) // 4
        return 0

    def of_iteration(self, body: Block) -> Size:
        return self.of_loops(body) or self.straight(body)

    def straight(self, block: Block) -> int:
        total = 0
        for statement in block:
            if not isinstance(statement, Prefetch):
                nodes = subexpressions(*expressions(statement))
                total += sum(
                    _cost(e) * -(-e.lanes * min(e.dtype.itemsize, 4) // self.register) for e in nodes
                )
                total += self.straight(statement.body) if isinstance(statement, Allocate | If) else 1
        return total


class _Stream:
    """One footprint. A position counts its elements, with each row padded to whole lines."""

    def __init__(self, footprint: Footprint, level: int, line: Line | None, work: _Work) -> None:
        self.footprint, self.level, self.line, self.work = footprint, level, line, work
        self.per_line = max(LINE // footprint.buffer.dtype.itemsize, 1)
        self.row = footprint.length
        if footprint.axes:  # a row that does not begin a line ends in one more
            self.row = cdiv(footprint.length + self.per_line - 1, self.per_line) * self.per_line

    def through(self, block: Block) -> Block:
        total = _typical(self.row * product(extent for extent, _ in self.footprint.axes))
        return self.spread(block, 0, total)

    def spread(self, block: Block, start: Size, amount: float) -> Block:
        """`block`, with prefetches for about `amount` positions from `start` on."""
        whole = _typical(self.work.of_loops(block))
        if not whole:
            return (*self.burst(start, amount), *block)
        pace = amount / whole
        result: list[Statement] = []
        for position, statement in enumerate(block):
            work = self.work.of_loops((*[s for s in block[:position] if isinstance(s, Bind)], statement))
            if share := _typical(work) * pace:
                result += self.enter(statement, start, share)
                start += _scaled(work, pace)
            else:
                result.append(statement)
        return tuple(result)

    def enter(self, statement: Statement, start: Size, amount: float) -> Block:
        if not isinstance(statement, For):
            assert isinstance(statement, Allocate | If)
            return (replace(statement, body=self.spread(statement.body, start, amount)),)
        each = substitute(self.work.of_iteration(statement.body), {statement.var: 0})
        pace = amount / _typical(self.work.of_statement(statement))
        step = _typical(each) * pace
        if step < _FINEST * self.per_line and amount <= _WRITTEN_OUT * self.per_line:
            return (*self.burst(start, amount), statement)
        var = statement.var.size
        # Whole steps keep the addresses affine. Where rounding them would add up, the pace is exact.
        exact = abs(round(step) - step) * _typical(statement.stop) > self.per_line or not isinstance(
            each, int
        )
        here = start + (_scaled(var * each, pace) if exact else var * round(step))
        return (replace(statement, body=self.spread(statement.body, here, step)),)

    def burst(self, start: Size, amount: float) -> Block:
        lines = math.ceil(amount / self.per_line - 1e-3)
        if lines <= _WRITTEN_OUT:
            return tuple(self.prefetch(start + k * self.per_line) for k in range(lines))
        var = Symbol("line", 0, lines)
        loop = For(var, lines, "serial", (self.prefetch(start + var.size * self.per_line),))
        return (loop,) if lines <= _LONGEST_BURST else ()

    def prefetch(self, position: Size) -> Prefetch:
        footprint = self.footprint
        at, radix = footprint.base, self.row
        stride: Size = 1
        for extent, next_stride in reversed(footprint.axes):
            at, position = at + position % radix * stride, position // radix
            radix, stride = extent, next_stride
        return Prefetch(
            footprint.buffer, index(at + position * stride), footprint.write, self.level, self.line
        )


def _scaled(work: Size, pace: float) -> Size:
    if isinstance(work, int):
        return round(work * pace)
    unit = 1 << max(0, 16 - math.frexp(pace)[1])
    return work * round(pace * unit) // unit

"""Deals a loop's prefetches out among its inner loops, in step with their work.

A burst would stall on the few misses that a core can have outstanding. At an even pace they cost almost
nothing, and the memory is busy for as long as the core is.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from plait.base.sizes import Size, Symbol, cdiv, product, substitute, symbols
from plait.base.source import Line
from plait.cpu.prefetch.footprints import Footprint, footprints
from plait.cpu.prefetch.work import Work
from plait.cpu.target import LINE, Target
from plait.loops.expr import index
from plait.loops.ir import Allocate, Block, For, If, Issue, Kernel, Prefetch, Statement, map_blocks, walk

_FINEST = 0.3  # lines for each iteration, below which a short loop is left alone
_PIECE = 4  # lines
_WRITTEN_OUT = 10  # prefetches in a row
_LONGEST_BURST = 64
_UNCOVERED_BYTES = 1 << 10
_LEAST_SHARE = 1 / 16  # of the work, below which a loop is not worth slowing down
_FIRST_LEVEL_BYTES = 2 << 10  # more would push out what the loop is working on


def spread_prefetches(kernel: Kernel, target: Target) -> Kernel:
    if not any(isinstance(statement, Issue) for statement in walk(kernel.body)):
        return kernel
    work = Work.of(kernel, target.vector_bytes)

    def visit(block: Block) -> Block:
        result: Block = ()
        covered: Block = ()  # what lies between one issue and the next
        for statement in reversed(block):
            if isinstance(statement, Issue):
                result, covered = (*_overlapped(statement, covered, work), *result), ()
            else:
                covered = (map_blocks(statement, visit), *covered)
        return (*covered, *result)

    return replace(kernel, body=visit(kernel.body))


def _overlapped(issue: Issue, block: Block, work: Work) -> Block:
    wanted = list(footprints(issue.body))
    level = 1 if work.typical(sum(footprint.bytes for footprint in wanted)) <= _FIRST_LEVEL_BYTES else 2
    inner = {s.var for s in walk(block) if isinstance(s, For)}
    for footprint in reversed(wanted):
        # Loops that may be as long as the footprint keep their true lengths.
        exact = work.keeping(symbols(footprint.bytes) - work.counters | (set() if footprint.axes else inner))
        block = _Stream(footprint, level, issue.line, exact).through(block)
    return block


def at_once(wanted: Iterable[Footprint], line: Line | None, work: Work) -> Block:
    """Prefetches where there is nothing to overlap. Only a few lines are worth that."""
    small = [footprint for footprint in wanted if work.typical(footprint.bytes) <= _UNCOVERED_BYTES]
    return tuple(s for footprint in small for s in _Stream(footprint, 1, line, work).through(()))


class _Stream:
    """One footprint. A position counts its elements, or if it has several rows, the pieces of these.

    Finding a piece takes a division, so it has several lines.
    """

    def __init__(self, footprint: Footprint, level: int, line: Line | None, work: Work) -> None:
        self.footprint, self.level, self.line, self.work = footprint, level, line, work
        self.per_line = max(LINE // footprint.buffer.dtype.itemsize, 1)
        self.row, self.piece = footprint.length, [0]  # the offsets of a piece's prefetches
        self.grain, self.finest = self.per_line, _FINEST * self.per_line
        if footprint.axes:
            self.row = cdiv(footprint.length, _PIECE * self.per_line)
            self.grain, self.finest = 1, 1
            length = cdiv(work.typical(footprint.length), work.typical(self.row))
            assert isinstance(length, int)
            self.piece = sorted({*range(0, length, self.per_line), length - 1})  # it may not begin a line

    def through(self, block: Block) -> Block:
        total = self.work.typical(self.row * product(extent for extent, _ in self.footprint.axes))
        return self.spread(block, 0, total)

    def spread(self, block: Block, start: Size, amount: float) -> Block:
        """`block`, with prefetches for about `amount` positions from `start` on."""
        works = [self.work.of_statement(statement) for statement in block]
        least = _LEAST_SHARE * max(map(self.work.typical, works), default=0)
        works = [work if self.work.typical(work) >= least else 0 for work in works]
        if not (whole := sum(map(self.work.typical, works))):
            return (*self.burst(start, amount), *block)
        pace = amount / whole
        result: list[Statement] = []
        for statement, work in zip(block, works, strict=True):
            if self.work.typical(work):
                result += self.enter(statement, start, work, pace)
                start += _scaled(work, pace)
            else:
                result.append(statement)
        return tuple(result)

    def enter(self, statement: Statement, start: Size, work: Size, pace: float) -> Block:
        amount = self.work.typical(work) * pace
        if not isinstance(statement, For):
            assert isinstance(statement, Allocate | If)
            return (replace(statement, body=self.spread(statement.body, start, amount)),)
        each = substitute(self.work.of_iteration(statement.body), {statement.var: 0})
        step = self.work.typical(each) * pace
        if step < self.finest and amount <= _WRITTEN_OUT * self.grain:
            return (*self.burst(start, amount), statement)
        var = statement.var.size
        # Whole steps keep the addresses affine, if rounding them does not add up to a line.
        drift = abs(round(step) - step) * self.work.typical(statement.stop)
        whole = isinstance(each, int) and drift <= self.grain
        here = start + (var * round(step) if whole else _scaled(var * each, pace))
        return (replace(statement, body=self.spread(statement.body, here, step)),)

    def burst(self, start: Size, amount: float) -> Block:
        count = math.ceil(amount / self.grain - 1e-3)
        if count * len(self.piece) <= _WRITTEN_OUT:
            return tuple(s for k in range(count) for s in self.prefetches(start + k * self.grain))
        var = Symbol("line", 0, count)
        loop = For(var, count, "serial", self.prefetches(start + var.size * self.grain))
        return (loop,) if count * len(self.piece) <= _LONGEST_BURST else ()

    def prefetches(self, position: Size) -> Block:
        footprint = self.footprint
        at, radix = footprint.base, self.row
        stride: Size = self.piece[-1] + 1
        for extent, next_stride in reversed(footprint.axes):
            at, position = at + position % radix * stride, position // radix
            radix, stride = extent, next_stride
        places = [index(at + position * stride + offset) for offset in self.piece]
        return tuple(
            Prefetch(footprint.buffer, place, footprint.write, self.level, self.line) for place in places
        )


def _scaled(work: Size, pace: float) -> Size:
    if isinstance(work, int):
        return round(work * pace)
    unit = 1 << max(0, 16 - math.frexp(pace)[1])
    return work * round(pace * unit) // unit

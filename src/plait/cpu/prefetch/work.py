"""Rough counts of the instructions that loops run, as expressions of their sizes."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cache

from plait.base.sizes import Size, Symbol, bounds, evaluate, substitute, symbols
from plait.loops.expr import Call, Const, Expr, Function, subexpressions
from plait.loops.ir import Allocate, Block, For, If, Kernel, Prefetch, Statement, expressions, is_block, walk

_HEAVY = 128
_TYPICAL = 1 << 12  # for a size that is not known yet


@dataclass(frozen=True)
class Work:
    """Where a block has loops, only these count: the prefetches go into them.

    `counters` are the kernel's loop variables. Symbols other than the `exact` ones get their typical values.
    """

    register: int  # its bytes
    counters: Set[Symbol]
    exact: Set[Symbol] = frozenset()

    @staticmethod
    def of(kernel: Kernel, register: int) -> Work:
        return Work(register, {s.var for s in walk(kernel.body) if isinstance(s, For)})

    def keeping(self, exact: Set[Symbol]) -> Work:
        return replace(self, exact=exact)

    def guesses(self, unknown: Set[Symbol]) -> dict[Symbol, int]:
        """Sizes are large, and loops at their start, where tiles are full."""
        return {s: 0 if s in self.counters else int(min(bounds(s.size)[1], _TYPICAL)) for s in unknown}

    def typical(self, size: Size) -> int:
        return max(evaluate(size, self.guesses(symbols(size))), 0)

    def of_loops(self, block: Block) -> Size:
        return sum(map(self.of_statement, block))

    def of_statement(self, statement: Statement) -> Size:
        match statement:
            case For(var, stop, kind, body) if not is_block(kind) and (each := self.of_iteration(body)) != 0:
                last = substitute(stop, self.guesses(symbols(stop) - self.exact)) - 1
                return last * substitute(each, {var: 0}) + substitute(each, {var: last})
            case Allocate(_, body) | If(_, body, (_, *_)):
                return self.of_loops(body)
            case If(_, body):  # it may be for rare edges only, and then what it prefetches is lost
                return self.of_loops(body) // 4
        return 0

    def of_iteration(self, body: Block) -> Size:
        """A heavy body counts more than in proportion: a prefetch costs it next to nothing."""
        return self.of_loops(body) or (count := self.straight(body)) * min(count, _HEAVY)

    def straight(self, block: Block) -> int:
        total = 0
        for statement in block:
            if not isinstance(statement, Prefetch):
                for expr in subexpressions(*expressions(statement)):
                    total += _cost(expr) * -(-expr.lanes * min(expr.dtype.itemsize, 4) // self.register)
                total += self.straight(statement.body) if isinstance(statement, Allocate | If) else 1
        return total


def _cost(expr: Expr) -> int:
    return _instructions(expr.function) if isinstance(expr, Call) else not isinstance(expr, Const)


@cache
def _instructions(function: Function) -> int:
    return 1 if function.cold else sum(map(_cost, subexpressions(function.definition[1])))

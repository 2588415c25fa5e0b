"""Swizzles the shared buffers that threads read in another order than they wrote them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from plait.base.sizes import Size, Symbol, evaluate, symbols
from plait.cuda.ir import Swizzle
from plait.cuda.target import WARP, WIDEST_ACCESS
from plait.loops.expr import Buffer, Index, Load, subexpressions
from plait.loops.ir import Block, expressions, walk

_BANKS, _WORD = 32, 4
_CHUNKS = _BANKS * _WORD // WIDEST_ACCESS  # in one row of banks
_SHIFTS = 6


def choose_swizzles(body: Block, buffers: Collection[Buffer], thread: Symbol) -> dict[Buffer, Swizzle]:
    """Each permutes the chunks within a row of banks, so a warp's stores stay free of conflicts."""
    reads: dict[Buffer, set[Size]] = {
        b: set()
        for b in buffers
        if isinstance(b.size, int) and b.size * b.dtype.itemsize % (_BANKS * _WORD) == 0
    }
    for statement in walk(body) if reads else ():
        for expr in subexpressions(*expressions(statement)):
            if isinstance(expr, Load) and expr.buffer in reads and isinstance(expr.args[0], Index):
                reads[expr.buffer].add(expr.args[0].base)
    found = {}
    for buffer, indices in reads.items():
        itemsize, warps = buffer.dtype.itemsize, [_first_warp(at, thread) for at in indices]
        least = (_BANKS * _WORD // itemsize).bit_length() - 1
        choices = [Swizzle(0, 0)] + [Swizzle(least + k, _CHUNKS - 1) for k in range(_SHIFTS)]
        passes = [sum(_passes(warp, swizzle, itemsize) for warp in warps) for swizzle in choices]
        if best := passes.index(min(passes)):
            found[buffer] = choices[best]
    return found


def _first_warp(at: Size, thread: Symbol) -> list[int]:
    others = dict.fromkeys(symbols(at), 0)
    return [evaluate(at, others | {thread: lane}) for lane in range(WARP)]


def _passes(indices: list[int], swizzle: Swizzle, itemsize: int) -> int:
    """The most words that one bank must deliver."""
    chunk = WIDEST_ACCESS // itemsize
    words = {(i ^ (i >> swizzle.shift & swizzle.mask) * chunk) * itemsize // _WORD for i in indices}
    return max(Counter(word % _BANKS for word in words).values())

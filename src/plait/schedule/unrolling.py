"""Readies the unrolled loops of a thread program that have predicates for the passes."""

from __future__ import annotations

from dataclasses import replace

from plait.base.sizes import Symbol, at_most, symbols
from plait.loops.expr import Holds
from plait.loops.ir import Accumulate, Block, For, If, Statement, Store, map_blocks, walk
from plait.loops.passes.unroll import MAX_TRIPS, iterations
from plait.pipeline.accesses import accesses

_UNROLLED_ELEMENTS = 256  # a larger local buffer cannot be in registers


def prepare_unrolling(block: Block, depth: int = 0) -> Block:
    """`depth` counts the loops around `block` that are tested as a whole.

    The passes would roll up a tile that is not full. That would take a buffer out of the registers, so a
    loop over one is written out here. Any other is tested as a whole, and then no branch parts its loads.
    """
    result: list[Statement] = []
    for s in block:
        if not (isinstance(s, For) and s.kind == "unroll" and isinstance(s.stop, int) and _is_tested(s)):
            result.append(map_blocks(s, lambda body: prepare_unrolling(body, depth)))
        elif _indexes_registers(s) and s.stop <= MAX_TRIPS:
            result += iterations(s.var, s.stop, prepare_unrolling(s.body, depth))
        else:
            loop = replace(s, body=prepare_unrolling(s.body, depth + 1))
            result.append(loop if depth else For(Symbol(f"{s.var}u", 0, 1), 1, "unswitch", (loop,)))
    return tuple(result)


def _is_tested(loop: For) -> bool:
    tests = [s.condition for s in walk(loop.body) if isinstance(s, If)]
    return any(isinstance(test, Holds) and loop.var in symbols(test.base) for test in tests)


def _indexes_registers(loop: For) -> bool:
    local = [
        access.flat[0]
        for s in walk(loop.body)
        if isinstance(s, Store | Accumulate)
        for access in accesses((s,))
        if access.buffer.memory == "local" and access.flat
        if at_most(access.buffer.size or 0, _UNROLLED_ELEMENTS)
    ]
    return loop.var in symbols(*local)

"""Tests once whether a tile is full, so that only the last tile pays for masks and trip counts."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from plait.base.sizes import Apply, Size, as_atom, symbols
from plait.loops.expr import holds
from plait.loops.ir import Block, For, If, is_block, map_blocks, walk
from plait.loops.substitute import both, live


def unswitch(block: Block) -> Block:
    loops = [s for s in walk(block) if isinstance(s, For)]
    # A test around a block loop would keep it from running in parallel with those outside.
    if not any(is_block(loop.kind) for loop in loops):
        inner = {loop.var for loop in loops}
        tests = [t for t in dict.fromkeys(map(_fullness, loops)) if t is not None and not symbols(t) & inner]
        if tests:
            return live(If(reduce(both, map(holds, tests)), unswitch(_fill(block, tests)), _roll(block)))
    return tuple(map_blocks(statement, unswitch) for statement in block)


def _fullness(loop: For) -> Size | None:
    """What is not negative when a vector or unrolled loop makes all its trips, if it may not."""
    if loop.kind not in ("vector", "unroll") or not isinstance(loop.var.limit, int):
        return None
    if isinstance(loop.stop, int):
        return None
    match as_atom(loop.stop):
        case Apply("min", a, b) if loop.var.limit in (a, b):
            return (b if a == loop.var.limit else a) - loop.var.limit
    return loop.stop - loop.var.limit


def _fill(block: Block, tests: list[Size]) -> Block:
    filled = (map_blocks(s, lambda body: _fill(body, tests)) for s in block)
    return tuple(
        replace(s, stop=s.var.limit or 0) if isinstance(s, For) and _fullness(s) in tests else s
        for s in filled
    )


def _roll(block: Block) -> Block:
    """Partial tiles are rare: keep their code small."""
    rolled = (map_blocks(s, _roll) for s in block)
    return tuple(
        replace(s, kind="serial") if isinstance(s, For) and s.kind == "unroll" else s for s in rolled
    )

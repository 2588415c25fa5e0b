"""Tests once whether a tile is full, so that only the last tile pays for masks and trip counts."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import reduce

from plait.base.sizes import Apply, Size, Symbol, as_atom, at_most, linear, substitute, symbols
from plait.loops.expr import holds
from plait.loops.ir import Allocate, Block, For, If, is_block, map_blocks, walk
from plait.loops.substitute import both, live


def unswitch(block: Block) -> Block:
    loops = [s for s in walk(block) if isinstance(s, For)]
    # A test around a block loop would keep it from running in parallel with those outside.
    if not any(is_block(loop.kind) for loop in loops):
        inner = {loop.var for loop in loops}
        tests = {full: test for full, test in _tests(block, ()) if not symbols(test) & inner}
        if tests:
            condition = reduce(both, map(holds, dict.fromkeys(tests.values())))
            return live(If(condition, unswitch(_fill(block, tests)), _roll(block)))
    return tuple(map_blocks(statement, unswitch) for statement in block)


def _tests(block: Block, tile: tuple[Symbol, ...]) -> Iterator[tuple[Size, Size]]:
    """Each loop's fullness, and a test that implies it for the whole of an "unswitch" loop around it."""
    for statement in block:
        if isinstance(statement, For):
            opens = bool(tile) or statement.kind == "unswitch"
            if (opens or statement.kind in ("vector", "unroll")) and (
                full := _fullness(statement)
            ) is not None:
                last = {var: var.limit - 1 for var in tile if var.limit is not None and _falls(full, var)}
                yield full, substitute(full, last)
            yield from _tests(statement.body, (*tile, statement.var) if opens else ())
        elif isinstance(statement, Allocate | If):
            yield from _tests(statement.body, tile)


def _falls(size: Size, var: Symbol) -> bool:
    """Whether `size` never rises with `var`."""
    line = linear(size, var)
    return line is not None and at_most(line[0], 0)


def _fullness(loop: For) -> Size | None:
    """What is not negative when a loop of constant extent makes all its trips, if it may not."""
    if isinstance(loop.stop, int) or not isinstance(loop.var.limit, int):
        return None
    match as_atom(loop.stop):
        case Apply("min", a, b) if loop.var.limit in (a, b):
            return (b if a == loop.var.limit else a) - loop.var.limit
    return loop.stop - loop.var.limit


def _fill(block: Block, tests: Container[Size | None]) -> Block:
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

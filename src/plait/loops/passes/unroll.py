"""Writes out the iterations of unrolled loops, and makes every other loop serial or a block loop."""

from __future__ import annotations

from dataclasses import replace

from plait.base.sizes import Symbol
from plait.loops.ir import Block, For, Statement, allocate, allocated, is_block, map_blocks
from plait.loops.substitute import substitute

MAX_TRIPS = 256
"""A longer loop stays rolled: compiling it would take long, and its code would not fit a cache."""


def unroll(block: Block) -> Block:
    result: list[Statement] = []
    for statement in block:
        match statement:
            case For(var, int(stop), kind, body) if stop == 1 or (kind == "unroll" and stop <= MAX_TRIPS):
                result += iterations(var, stop, unroll(body))
            case For(kind=kind, body=body):
                result.append(
                    replace(statement, kind=kind if is_block(kind) else "serial", body=unroll(body))
                )
            case _:
                result.append(map_blocks(statement, unroll))
    return tuple(result)


def iterations(var: Symbol, trips: int, body: Block) -> Block:
    """`body` for one value of `var` after another. They share the buffers that span it."""
    buffers, body = allocated(body)
    return allocate(buffers, tuple(s for i in range(trips) for s in substitute(body, {var: i})))

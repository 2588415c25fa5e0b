"""Reductions across blocks: each block folds into its own copy, and the copies are folded in order."""

from __future__ import annotations

import math
from dataclasses import replace

from plait.base.sizes import Symbol, symbols
from plait.loops.expr import Buffer, Index, index, load
from plait.loops.ir import (
    Accumulate,
    Allocate,
    Block,
    For,
    Statement,
    Store,
    allocate,
    is_block,
    map_blocks,
    walk,
)

_LANES = 16


def privatize_accumulators(block: Block) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, For) and is_block(statement.kind) and (shared := _contended(statement)):
            result += _privatize(statement, shared)
        else:
            result.append(map_blocks(statement, privatize_accumulators))
    return tuple(result)


def _contended(loop: For) -> list[Accumulate]:
    inside = {buffer for s in walk(loop.body) if isinstance(s, Allocate) for buffer in s.buffers}
    return [
        s
        for s in walk(loop.body)
        if isinstance(s, Accumulate)
        and s.buffers[0] not in inside
        and isinstance(s.index, Index)
        and loop.var not in symbols(s.index.base)
    ]


def _privatize(loop: For, shared: list[Accumulate]) -> Block:
    assert loop.var.limit is not None
    own: dict[Buffer, Buffer] = {}
    copies: list[Buffer] = []
    before: list[Statement] = []
    after: list[Statement] = []
    merges: list[Statement] = []
    for statement in shared:
        size, line = statement.buffers[0].size or 0, statement.line
        lanes = math.gcd(size, _LANES) if isinstance(size, int) else 1
        run, lane = Symbol(f"{loop.var}r", 0, size // lanes), Symbol(f"{loop.var}l", 0, lanes)
        element = run.size * lanes + lane.size
        here, there = index(element), index(loop.var.size * size + element)
        pairs = [
            (
                replace(b, name=f"{b.name}_own"),
                Buffer(f"{b.name}_all", b.dtype, "global", size * loop.var.limit),
            )
            for b in statement.buffers
        ]
        own.update((b, mine) for b, (mine, _) in zip(statement.buffers, pairs, strict=True))
        copies += [every for _, every in pairs]
        for (mine, every), neutral in zip(pairs, statement.fold.neutral, strict=True):
            before.append(_each(run, lane, Store(mine, here, neutral, None, line)))
            after.append(_each(run, lane, Store(every, there, load(mine, here), None, line)))
        values = tuple(load(every, there) for _, every in pairs)
        merges.append(_each(run, lane, replace(statement, index=here, values=values)))

    def redirect(block: Block) -> Block:
        return tuple(
            replace(s, buffers=tuple(own.get(b, b) for b in s.buffers))
            if isinstance(s, Accumulate)
            else map_blocks(s, redirect)
            for s in block
        )

    body = allocate(own.values(), (*before, *privatize_accumulators(redirect(loop.body)), *after))
    return allocate(copies, (replace(loop, body=body), replace(loop, kind="serial", body=tuple(merges))))


def _each(run: Symbol, lane: Symbol, statement: Statement) -> For:
    return For(run, run.limit or 0, "serial", (For(lane, lane.limit or 0, "vector", (statement,)),))

"""Spells each `Accumulate` as loads, arithmetic and stores."""

from __future__ import annotations

from plait.loops.expr import Var, load, select
from plait.loops.ir import Accumulate, Block, Let, Statement, Store, map_blocks


def expand_folds(block: Block) -> Block:
    result: list[Statement] = []
    for statement in block:
        if not isinstance(statement, Accumulate):
            result.append(map_blocks(statement, expand_folds))
            continue
        buffers, at, mask, line = statement.buffers, statement.index, statement.mask, statement.line
        old = tuple(load(buffer, at) for buffer in buffers)  # accumulators have room for every lane
        new = statement.fold.combine(old, statement.values)
        if mask is not None:
            new = tuple(select(mask, a, b) for a, b in zip(new, old, strict=True))
        if len(buffers) > 1:  # each part of the new state reads all of the old one
            lets = [Let(Var(v.dtype, v.lanes, (), "next"), v, line) for v in new]
            result += lets
            new = tuple(let.var for let in lets)
        result += [Store(buffer, at, value, None, line) for buffer, value in zip(buffers, new, strict=True)]
    return tuple(result)

"""Lets products read a user's scratch where it lies, as in a pipeline that is written by hand."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from plait.loops.expr import Buffer
from plait.loops.ir import (
    Block,
    Copy,
    Dot,
    Statement,
    Window,
    map_blocks,
    walk,
    written,
)
from plait.loops.lifetimes import count_uses


def forward_copies(body: Block) -> Block:
    return _forward(body, count_uses(body))


def _forward(block: Block, uses: Counter[Buffer]) -> Block:
    statements: list[Statement] = [map_blocks(s, lambda inner: _forward(inner, uses)) for s in block]
    for place in reversed(range(len(statements))):
        copy = statements[place]
        if not isinstance(copy, Copy) or copy.source.array.buffer.memory != "shared" or copy.mask:
            continue
        source, tile = copy.source, copy.target
        if len(tile.shape) != 2 or source.margins or tile.margins or tile.array.buffer.memory != "local":
            continue
        new: dict[Window, Window] = {tile: source, tile.transposed((1, 0)): source.transposed((1, 0))}
        # Up to the first statement that could change the scratch, or let a copy into it begin.
        later = statements[place + 1 :]
        end = next((k for k, s in enumerate(later) if not _only_writes_tiles(s)), len(later))
        factors = [w for s in later[:end] if isinstance(s, Dot) for w in (s.a, s.b) if w in new]
        if len(new) == 2 and uses[tile.array.buffer] == len(factors) + 1 > 1:
            statements[place:] = [
                replace(s, a=new.get(s.a, s.a), b=new.get(s.b, s.b)) if isinstance(s, Dot) else s
                for s in later
            ]
    return tuple(statements)


def _only_writes_tiles(statement: Statement) -> bool:
    return all(buffer.memory == "local" for s in walk((statement,)) for buffer in written(s))

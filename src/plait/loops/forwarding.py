"""Does without the copy of a tile that only products read: they read its source instead."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from plait.loops.expr import Buffer, Load, subexpressions
from plait.loops.ir import (
    Block,
    Copy,
    Dot,
    Redirect,
    Statement,
    expressions,
    map_blocks,
    walk,
    windows,
    written,
)


def forward_copies(body: Block, is_wanted: Callable[[Copy], bool]) -> Block:
    """`is_wanted` says whether the target's products can read a copy's source, and gain by it."""
    uses = _count_uses(body)

    def visit(block: Block) -> Block:
        statements = [map_blocks(statement, visit) for statement in block]
        for place in reversed(range(len(statements))):
            if isinstance(copy := statements[place], Copy) and _only_moves(copy) and is_wanted(copy):
                statements[place:] = _without(copy, statements[place + 1 :], uses) or statements[place:]
        return tuple(statements)

    return visit(body)


def _only_moves(copy: Copy) -> bool:
    """Whether it leaves what a product would find in its source, where no caller will look."""
    tile = copy.target
    if len(tile.shape) != 2 or tile.array.buffer.memory == "output" or tile.margins or copy.mask:
        return False
    return copy.fills_with_zeros or not copy.source.margins


def _without(copy: Copy, later: list[Statement], uses: Counter[Buffer]) -> list[Statement] | None:
    """The later statements of its block, if products among them are the tile's only readers."""
    source, tile = copy.source, copy.target
    new = {tile: source, tile.transposed((1, 0)): source.transposed((1, 0))}
    # Up to the first statement that could change the source, or let a copy into it begin.
    end = len(later)
    if source.array.buffer.memory != "input":
        end = next((k for k, s in enumerate(later) if not _only_writes_tiles(s)), end)
    factors = [w for s in later[:end] if isinstance(s, Dot) for w in (s.a, s.b) if w in new]
    if len(new) < 2 or not factors or uses[tile.array.buffer] != len(factors) + 1:
        return None
    return [replace(s, a=new.get(s.a, s.a), b=new.get(s.b, s.b)) if isinstance(s, Dot) else s for s in later]


def _only_writes_tiles(statement: Statement) -> bool:
    return all(buffer.memory == "local" for s in walk((statement,)) for buffer in written(s))


def _count_uses(block: Block) -> Counter[Buffer]:
    """How often the statements name each buffer."""
    uses: Counter[Buffer] = Counter()
    for statement in walk(block):
        uses.update([window.array.buffer for window in windows(statement)] or written(statement))
        uses.update(e.buffer for e in subexpressions(*expressions(statement)) if isinstance(e, Load))
        if isinstance(statement, Redirect):
            uses.update((statement.source, statement.otherwise))
    return uses

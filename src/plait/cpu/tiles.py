"""Turns the whole-tile statements of a kernel into vector loops."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from plait.cpu.copies import expand_copy
from plait.cpu.products import expand_dot
from plait.cpu.target import Target
from plait.loops.expr import Buffer, Const
from plait.loops.ir import (
    Allocate,
    Block,
    Copy,
    Dot,
    Kernel,
    Statement,
    Window,
    map_blocks,
)
from plait.loops.lifetimes import count_uses


def expand_tiles(kernel: Kernel, target: Target) -> Kernel:
    uses = count_uses(kernel.body)

    def expand(block: Block) -> Block:
        result: list[Statement] = []
        for statement in _forwarded(block, uses):
            if isinstance(statement, Copy):
                result += expand_copy(statement, target)
            elif isinstance(statement, Dot):
                result.append(Allocate((), expand_dot(statement, target), statement.line))
            else:
                result.append(map_blocks(statement, expand))
        return tuple(result)

    return replace(kernel, body=expand(kernel.body))


def _forwarded(block: Block, uses: Counter[Buffer]) -> Block:
    """Drops each copy of an input that only products read, as in a pipelined loop: they pack it anyway."""
    statements = list(block)
    for copy in block:
        match copy:
            case Copy(source, tile, Const(value=fill), None) if source.array.buffer.memory == "input":
                if len(tile.shape) != 2 or fill != 0 or math.copysign(1, fill) < 0 or tile.margins:
                    continue
                place = next(k for k, statement in enumerate(statements) if statement is copy)
                new: dict[Window, Window] = {tile: source, tile.transposed((1, 0)): source.transposed((1, 0))}
                later = statements[place + 1 :]
                factors = [w for s in later if isinstance(s, Dot) for w in (s.a, s.b) if w in new]
                if len(new) == 2 and uses[tile.array.buffer] == len(factors) + 1 > 1:
                    statements[place:] = [
                        replace(s, a=new.get(s.a, s.a), b=new.get(s.b, s.b)) if isinstance(s, Dot) else s
                        for s in later
                    ]
    return tuple(statements)

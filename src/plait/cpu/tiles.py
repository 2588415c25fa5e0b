"""Turns the whole-tile statements of a kernel into vector loops."""

from __future__ import annotations

from dataclasses import replace

from plait.cpu.copies import expand_copy
from plait.cpu.products import expand_dot
from plait.cpu.target import Target
from plait.loops.forwarding import forward_copies
from plait.loops.ir import Allocate, Block, Copy, Dot, Kernel, Statement, map_blocks


def expand_tiles(kernel: Kernel, target: Target) -> Kernel:
    def expand(block: Block) -> Block:
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Copy):
                result += expand_copy(statement, target)
            elif isinstance(statement, Dot):
                result.append(Allocate((), expand_dot(statement, target), statement.line))
            else:
                result.append(map_blocks(statement, expand))
        return tuple(result)

    return replace(kernel, body=expand(forward_copies(kernel.body, _loads_an_input)))


def _loads_an_input(copy: Copy) -> bool:
    """A pipelined loop makes such copies of factors, which a product packs anyway."""
    return copy.source.array.buffer.memory == "input" and copy.fills_with_zeros

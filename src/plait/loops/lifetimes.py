"""When buffers are used, so that those that are never needed at the same time can share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from itertools import count

from plait.loops.expr import Buffer, Load, subexpressions
from plait.loops.ir import Allocate, Block, For, If, Nested, Redirect, While, expressions, written


def share_memory(body: Block, sizes: Mapping[Buffer, int]) -> dict[Buffer, Buffer]:
    """For those of the buffers that need no memory of their own, another that is no smaller."""
    lives, hosts = lifetimes(body), {}
    tenants: dict[Buffer, list[range]] = {}
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        life = lives.get(buffer, range(0))
        for host, others in tenants.items():
            if all(life.stop <= other.start or other.stop <= life.start for other in others):
                hosts[buffer] = host
                others.append(life)
                break
        else:
            tenants[buffer] = [life]
    return hosts


def lifetimes(body: Block) -> dict[Buffer, range]:
    """From the first statement that uses a buffer to the last, in the order of the text.

    A use in a loop that lies within the buffer's allocation counts for all of that loop.
    """
    clock = count()
    uses: defaultdict[Buffer, list[list[int]]] = defaultdict(list)  # the first and the last time of each
    outer_loops: dict[Buffer, int] = {}
    meanings: dict[Buffer, set[Buffer]] = {}

    def behind(*buffers: Buffer) -> set[Buffer]:
        return {real for buffer in buffers for real in meanings.get(buffer, (buffer,))}

    def visit(block: Block, loops: tuple[list[int], ...]) -> None:
        for statement in block:
            span = [next(clock)] * 2
            inner = (*loops, span) if isinstance(statement, For | While) else loops
            if isinstance(statement, Allocate):
                outer_loops.update(dict.fromkeys(statement.buffers, len(loops)))
            elif isinstance(statement, Redirect):
                meanings[statement.buffer] = behind(statement.source, statement.otherwise)
            loads = [e.buffer for e in subexpressions(*expressions(statement)) if isinstance(e, Load)]
            for buffer in behind(*loads, *written(statement)) & outer_loops.keys():
                uses[buffer].append((*inner, span)[outer_loops[buffer]])
            if isinstance(statement, Nested):
                visit(statement.body, inner)
            if isinstance(statement, If):
                visit(statement.otherwise, inner)
            span[1] = next(clock)

    visit(body, ())
    return {buffer: range(min(map(min, spans)), max(map(max, spans))) for buffer, spans in uses.items()}

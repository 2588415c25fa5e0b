"""Does without a copy, by letting its readers load from its source."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from plait.base.sizes import Size, Symbol, applications, dot, linear, symbols
from plait.loops.expr import (
    Buffer,
    Expr,
    Holds,
    Index,
    Load,
    const,
    index,
    load,
    rewrite,
    select,
    subexpressions,
)
from plait.loops.ir import (
    Allocate,
    Block,
    For,
    If,
    Store,
    expressions,
    map_blocks,
    map_expressions,
    walk,
    windows,
)


def in_place(copy: Block, tile: Buffer, readers: Block) -> Block | None:
    """`readers` without `tile`, if `copy` is one nest of loops whose source is as cheap to index."""
    nest = list(walk(copy))
    match [s for s in nest if not isinstance(s, For | If | Allocate)]:
        case [Store(_, Index(lanes=1, base=target), value, None)]:
            counters = [s.var for s in nest if isinstance(s, For)]
        case _:
            return None
    leaves = [expr for expr in subexpressions(value) if isinstance(expr, Index | Holds)]
    if len(leaves) != 1 or any(isinstance(e, Load) and len(e.args) > 1 for e in subexpressions(value)):
        return None
    if not isinstance(source := leaves[0], Index) or not (address := _mapping(target, source.base, counters)):
        return None
    done: dict[Expr, Expr] = {}
    for statement in walk(readers):
        if any(window.array.buffer is tile for window in windows(statement)):
            return None
        for expr in subexpressions(*expressions(statement)):
            if isinstance(expr, Load) and expr.buffer is tile:
                at, *mask = expr.args
                if not isinstance(at, Index) or at.lanes > 1:
                    return None
                there = address(at.base)
                if not {*applications(there)} <= {*applications(at.base), *applications(source.base)}:
                    return None
                done[expr] = _moved(value, source, index(there), *mask)

    def redirect(block: Block) -> Block:
        return tuple(
            map_blocks(map_expressions(s, lambda root: rewrite(root, lambda expr: expr, done)), redirect)
            for s in block
        )

    return redirect(readers)


def _moved(value: Expr, old: Expr, new: Expr, mask: Expr | None = None) -> Expr:
    """`value` with its loads at another index."""

    def rule(expr: Expr) -> Expr:
        return load(expr.buffer, expr.args[0], mask) if isinstance(expr, Load) else expr

    value = rewrite(value, rule, {old: new})
    return value if mask is None or isinstance(value, Load) else select(mask, value, const(0, value.dtype))


def _mapping(target: Size, source: Size, counters: Sequence[Symbol]) -> Callable[[Size], Size] | None:
    """From an index into a packed tile to that of the element which was copied there."""
    steps: list[tuple[Size, Size]] = []  # in the tile and in the source, outermost first
    for var in counters:
        ours, theirs = linear(target, var), linear(source, var)
        if ours is None or theirs is None or not symbols(ours[0], theirs[0]).isdisjoint(counters):
            return None
        target, source = ours[1], theirs[1]
        if steps and steps[-1][0] * theirs[0] == steps[-1][1] * ours[0]:
            steps.pop()
        steps.append((ours[0], theirs[0]))

    def address(at: Size) -> Size:
        digits, rest = [], at - target
        for step, _ in steps:
            digits.append(rest // step)
            rest -= digits[-1] * step
        return source + dot(digits, [step for _, step in steps])

    return address

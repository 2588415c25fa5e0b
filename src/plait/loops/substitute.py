"""Putting sizes in the place of symbols, and folding the conditions that this decides."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from plait.base import sizes
from plait.base.sizes import Size, Symbol
from plait.loops.expr import Const, Expr, Holds, Index, Load, Prim, const, holds, index, load, rewrite
from plait.loops.ir import Accumulate, Block, For, If, Statement, Store, map_blocks, map_expressions


def fold(expr: Expr) -> Expr:
    """Resolve a node whose condition or mask is a constant."""
    match expr:
        case Prim(name="select" | "choose", args=(Const(value=taken), a, b)):
            return a if taken else b
        case Prim(name="and", args=(Const(value=bool(known)) as constant, other)):
            return other if known else constant
        case Prim(name="and", args=(other, Const(value=bool(known)) as constant)):
            return other if known else constant
        case Load(args=(at, Const(value=active))):
            return load(expr.buffer, at) if active else const(0, expr.dtype)
    return expr


def both(mask: Expr | None, condition: Expr) -> Expr:
    return condition if mask is None else fold(mask & condition)


def live(statement: Statement) -> Block:
    """What is left of a statement whose condition, mask or trip count may be a constant."""
    match statement:
        case If(Const(value=taken), body, otherwise):
            return body if taken else otherwise
        case Store(mask=Const(value=active)) | Accumulate(mask=Const(value=active)):
            return (replace(statement, mask=None),) if active else ()
        case For(stop=stop, body=body) if not body or sizes.at_most(stop, 0):
            return ()
    return (statement,)


def substitute(block: Block, values: Mapping[Symbol, Size]) -> Block:
    done: dict[Expr, Expr] = {}

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Index | Holds) and not sizes.symbols(expr.base, expr.stride).isdisjoint(values):
            build = index if isinstance(expr, Index) else holds
            return build(
                sizes.substitute(expr.base, values), sizes.substitute(expr.stride, values), expr.lanes
            )
        return fold(expr)

    def visit(statements: Block) -> Block:
        result: list[Statement] = []
        for old in statements:
            new = map_blocks(map_expressions(old, lambda expr: rewrite(expr, rule, done)), visit)
            if isinstance(new, For):
                new = replace(new, stop=sizes.substitute(new.stop, values))
            result += live(new)
        return tuple(result)

    return visit(block)

"""Putting sizes in the place of symbols and buffers in that of others, and folding what this decides."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import reduce

from plait.base import sizes
from plait.base.dtypes import BOOL, I32, I64
from plait.base.sizes import Apply, Atom, Size, Symbol
from plait.loops.expr import (
    Buffer,
    Const,
    Expr,
    Holds,
    Index,
    Load,
    Prim,
    const,
    holds,
    index,
    load,
    prim,
    rewrite,
    select,
)
from plait.loops.ir import (
    Accumulate,
    Allocate,
    AtomicAdd,
    Block,
    Commit,
    For,
    If,
    Prefetch,
    Redirect,
    Statement,
    Store,
    Window,
    map_blocks,
    map_expressions,
    map_sizes,
    map_windows,
)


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


def all_of(conditions: Iterable[Expr]) -> Expr:
    always: Expr = const(True, BOOL)
    return reduce(both, conditions, always)


def all_hold(margins: Iterable[Size]) -> Expr:
    """Whether none of them is negative."""
    return all_of(map(holds, dict.fromkeys(margins)))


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
            result += live(map_sizes(new, lambda size: sizes.substitute(size, values)))
        return tuple(result)

    return visit(block)


def written_out(size: Size, direct: Callable[[Size], Expr | None]) -> Expr:
    """A size in int64 arithmetic, down to the parts that `direct` has an expression for, such as symbols."""

    def factor(atom: Atom) -> Expr:
        if not isinstance(atom, Apply):
            return written_out(atom.size, direct)
        left, right = written_out(atom.left, direct), written_out(atom.right, direct)
        if atom.op in ("min", "max"):
            return prim(atom.op, left, right)
        if isinstance(left, Index) and (short := _short_division(left, atom)) is not None:
            return short
        right = prim("max", right, 1)
        quotient = (left if sizes.at_most(0, atom.left) else select(left < 0, left - right + 1, left)) / right
        return quotient if atom.op == "//" else left - quotient * right

    if (found := direct(size)) is not None:
        return found
    total: Expr = const(0, I64)
    for monomial, coefficient in sizes.terms(size).items():
        term: Expr = const(coefficient, I64)
        for atom in monomial:
            term = term * factor(atom)
        total = total + term
    return total


def _short_division(ramp: Index, atom: Apply) -> Expr | None:
    """The ramp's start is divided once, and its lanes in 32 bits: no vector unit divides 64 by a constant."""
    step, divisor = ramp.stride, atom.right
    if not (isinstance(step, int) and isinstance(divisor, int)) or ramp.lanes == 1:
        return None
    if not (0 < divisor < 2**30 and 0 < step * ramp.lanes < 2**30):
        return None
    lanes = index(ramp.base % divisor).cast(I32) + index(0, step, ramp.lanes).cast(I32)
    if atom.op == "%":
        return (lanes - lanes / divisor * divisor).cast(I64)
    return (lanes / divisor).cast(I64) + index(ramp.base // divisor)


def with_values(root: Expr, values: Mapping[Symbol, Expr]) -> Expr:
    """A one-lane expression with int64 values in the place of symbols. `displacements` knows its indices."""

    def direct(size: Size) -> Expr | None:
        present = [symbol for symbol in values if symbol in sizes.symbols(size)]
        if not present:
            return index(size)
        if (line := sizes.linear(size, present[0])) is None:
            return None
        return written_out(line[1], direct) + values[present[0]] * written_out(line[0], direct)

    def rule(expr: Expr) -> Expr:
        if not isinstance(expr, Index | Holds) or sizes.symbols(expr.base).isdisjoint(values):
            return expr
        number = written_out(expr.base, direct)
        return number if isinstance(expr, Index) else number >= 0

    return rewrite(root, rule, {})


def relocate(block: Block, places: Mapping[Buffer, tuple[Buffer, Size]]) -> Block:
    """The block with each of these buffers moved into another, from an offset on."""
    done: dict[Expr, Expr] = {}

    def name(buffer: Buffer) -> Buffer:
        return places[buffer][0] if buffer in places else buffer

    def shift(buffer: Buffer) -> Size:
        return places[buffer][1] if buffer in places else 0

    def shifted(buffer: Buffer, at: Expr) -> Expr:
        if shift(buffer) == 0:
            return at
        if isinstance(at, Index):
            return index(at.base + shift(buffer), at.stride, at.lanes)
        return at + index(shift(buffer))

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer in places:
            return load(name(expr.buffer), shifted(expr.buffer, expr.args[0]), *expr.args[1:])
        return expr

    def moved(window: Window) -> Window:
        old = window.array
        return replace(
            window, array=replace(old, buffer=name(old.buffer), offset=old.offset + shift(old.buffer))
        )

    def own(s: Statement) -> Statement:
        match s:
            case Store() | AtomicAdd() | Prefetch():
                return replace(s, buffer=name(s.buffer), index=shifted(s.buffer, s.index))
            case Accumulate(buffers=buffers):
                assert len(set(map(shift, buffers))) == 1
                return replace(s, buffers=tuple(map(name, buffers)), index=shifted(buffers[0], s.index))
            case Allocate(buffers):
                return replace(s, buffers=tuple(buffer for buffer in buffers if buffer not in places))
            case Redirect(source=source, otherwise=otherwise):
                assert shift(otherwise) == 0
                return replace(
                    s, source=name(source), offset=s.offset + shift(source), otherwise=name(otherwise)
                )
            case Commit(slots=slots):
                return replace(s, slots=tuple((name(ring), version) for ring, version in slots))
        return map_windows(s, moved)

    def visit(statements: Block) -> Block:
        return tuple(
            own(map_blocks(map_expressions(s, lambda expr: rewrite(expr, rule, done)), visit))
            for s in statements
        )

    return visit(block)

"""Replaces each vector loop by its body, run once with a lane for every iteration."""

from __future__ import annotations

from dataclasses import replace

from plait.base.dtypes import BOOL, I64
from plait.base.sizes import Size, Symbol, at_most, linear, symbols
from plait.loops.expr import (
    Buffer,
    Const,
    Expr,
    Holds,
    Index,
    Load,
    const,
    holds,
    index,
    load,
    rewrite,
    select,
    shuffle,
)
from plait.loops.ir import Accumulate, Allocate, Block, Fold, For, If, State, Statement, Store, map_blocks
from plait.loops.substitute import both, fold, live, written_out


def vectorize(block: Block) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, For) and statement.kind == "vector":
            lanes, stop = statement.var.limit, statement.stop
            assert isinstance(lanes, int)
            if isinstance(stop, int):
                lanes = min(lanes, 1 << (stop - 1).bit_length())
            mask = holds(stop - 1, -1, lanes)
            result += live(
                If(holds(stop - 1), _Lanes(statement.var, lanes, mask).block(statement.body, mask))
            )
        else:
            result.append(map_blocks(statement, vectorize))
    return tuple(result)


def widened(store: Store, var: Symbol) -> Store:
    """The store with a lane for each value of `var`."""
    assert isinstance(var.limit, int)
    always = const(True, BOOL)
    lanes = _Lanes(var, var.limit, always)
    at, value = lanes.expr(store.index, always), lanes.expr(store.value, always)
    return replace(
        store, index=at, value=value, mask=None if store.mask is None else lanes.expr(store.mask, always)
    )


class _Lanes:
    """Widens the statements of one vector loop."""

    def __init__(self, var: Symbol, lanes: int, tail: Expr) -> None:
        self.var, self.lanes = var, lanes
        self.tail = tail  # the loop's own mask, whose first lane is always on
        self.widened: dict[Buffer, Buffer] = {}  # allocated in the loop, so one copy for each lane
        self.done: dict[Expr, dict[Expr, Expr]] = {}  # for each mask

    def block(self, block: Block, mask: Expr) -> Block:
        return tuple(new for old in block for wide in self.statement(old, mask) for new in live(wide))

    def statement(self, statement: Statement, mask: Expr) -> Block:
        match statement:
            case For(var, stop, _, body) if self.var in symbols(stop):
                return self.statement(
                    replace(statement, stop=var.limit or 0, body=live(If(holds(stop - 1 - var.size), body))),
                    mask,
                )
            case If(condition, body, otherwise):
                taken = self.expr(condition, mask)
                if taken.lanes > 1:
                    return self.block(body, both(mask, taken)) + self.block(otherwise, both(mask, ~taken))
                return (If(taken, self.block(body, mask), self.block(otherwise, mask), statement.line),)
            case Allocate(buffers, body):
                wide = tuple(replace(buffer, size=(buffer.size or 0) * self.lanes) for buffer in buffers)
                self.widened.update(zip(buffers, wide, strict=True))
                return (replace(statement, buffers=wide, body=self.block(body, mask)),)
            case Store(buffer, at, value, None, line):
                buffer, at = self.address(buffer, self.expr(at, mask))
                needed = None if _within(buffer, at) else mask
                return (Store(buffer, at, self.expr(value, mask), needed, line),)
            case Accumulate(combine, buffers, at, values, None, line):
                at = self.address(buffers[0], self.expr(at, mask))[1]
                buffers = tuple(self.widened.get(buffer, buffer) for buffer in buffers)
                values = tuple(self.expr(value, mask) for value in values)
                if at.lanes == self.lanes:
                    return (Accumulate(combine, buffers, at, values, mask, line),)
                return (Accumulate(combine, buffers, at, self.across(combine, values, mask), None, line),)
        assert isinstance(statement, For), statement
        return (replace(statement, body=self.block(statement.body, mask)),)

    def across(self, combine: Fold, values: State, mask: Expr) -> State:
        """Fold the lanes into one, the upper half onto the lower, so that idle upper lanes change nothing."""
        width = 1 << (self.lanes - 1).bit_length()
        if combine.settles and isinstance(values[-1], Const):
            values = combine.combine(combine.neutral, values)
        padded = []
        for value, neutral in zip(values, combine.neutral, strict=True):
            value = fold(select(mask, value, neutral))
            if value.lanes < self.lanes:
                value = shuffle([0] * self.lanes, value)
            if width > self.lanes:
                value = shuffle(range(width), value, replace(neutral, lanes=self.lanes))
            padded.append(value)
        values = tuple(padded)
        while width := width // 2:
            low, high = (tuple(shuffle(range(at, at + width), v) for v in values) for at in (0, width))
            values = combine.combine(low, high)
        return values

    def address(self, buffer: Buffer, at: Expr) -> tuple[Buffer, Expr]:
        if buffer not in self.widened:
            return buffer, at
        if isinstance(at, Index):
            return self.widened[buffer], index(at.base * self.lanes, at.stride * self.lanes + 1, self.lanes)
        return self.widened[buffer], at * self.lanes + index(0, 1, self.lanes)

    def expr(self, root: Expr, mask: Expr) -> Expr:
        def rule(expr: Expr) -> Expr:
            match expr:
                case Index(base=base) if self.var in symbols(base):
                    return self.integer(base)
                case Holds(base=base) if self.var in symbols(base):
                    at = self.integer(base)
                    return holds(at.base, at.stride, at.lanes) if isinstance(at, Index) else at >= 0
                case Load(args=(at, *own)):
                    return self.load(*self.address(expr.buffer, at), own[0] if own else None, mask)
            return fold(expr)

        return rewrite(root, rule, self.done.setdefault(mask, {}))

    def load(self, buffer: Buffer, at: Expr, own: Expr | None, mask: Expr) -> Expr:
        if at.lanes == 1 and own is None and mask is self.tail:
            return load(buffer, at)
        mask = both(own, mask)
        if _within(buffer, at):  # a select keeps the buffer in registers, where a masked load would not
            return fold(select(mask, load(buffer, at), const(0, buffer.dtype)))
        if at.lanes == 1 and mask.lanes > 1:
            at = at + const(0, I64, self.lanes)
        return fold(load(buffer, at, mask))

    def integer(self, size: Size) -> Expr:
        def ramp(part: Size) -> Expr | None:
            line = linear(part, self.var)
            return None if line is None else index(line[1], line[0], self.lanes)

        return written_out(size, ramp)


def _within(buffer: Buffer, at: Expr) -> bool:
    """Whether every lane, masked or not, is inside a padded buffer."""
    if not buffer.padded or buffer.size is None or not isinstance(at, Index):
        return False
    ends = (at.base, at.base + at.stride * (at.lanes - 1))
    return all(at_most(0, end) and at_most(end + 1, buffer.size) for end in ends)

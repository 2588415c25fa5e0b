"""Products by plain multiply-adds, in the result's own dtype: nothing is rounded to TF32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from plait.base.dtypes import FLOATS, I32
from plait.base.sizes import Shape, Size, Symbol
from plait.cuda.target import WIDEST_ACCESS
from plait.cuda.tiles.factors import COLUMNS, DEPTH, ROWS, Shared
from plait.cuda.tiles.layouts import LANE_BITS, Builder, Digit, Extents, Layout, Step
from plait.loops.expr import Buffer, Expr, Intrinsic, fma, index, load
from plait.loops.ir import Bind, Block, Dot, Store, allocate
from plait.loops.nests import repeat
from plait.loops.passes.vectorize import widened

_MOST_UNROLLED = 1024  # multiply-adds


def result_layout(shape: Extents, threads: int, itemsize: int, by_rows: bool) -> Layout:
    """A thread has small squares, whose sides it reads as vectors. A warp has 4 by 8 of them."""
    builder, each = Builder(shape, threads), max(math.prod(shape) // threads, 1)
    for axis in (COLUMNS, ROWS):
        side = math.gcd(shape[axis], min(WIDEST_ACCESS // itemsize, 4, 1 << each.bit_length() - 1))
        builder.digit(axis, side)
        each //= side
    builder.take(COLUMNS, 3)
    builder.take(ROWS, threads if by_rows else 2)
    return builder.finish((COLUMNS, ROWS))


class Held(NamedTuple):
    """A left factor whose rows are spread over the lanes that need them."""

    buffer: Buffer
    layout: Layout  # over its rows and the summed axis
    register: Callable[[Shape], Size]


def can_exchange(a: Layout, depth: int, result: Layout) -> bool:
    def rows(step: Step | None) -> Step | None:
        return step if step and step.axis == ROWS else None

    summed = [k for k, step in enumerate(a.bits) if step and step.axis == DEPTH]
    covered = math.prod(extent for extent, step in a.digits if step.axis == DEPTH) << len(summed)
    same_rows = [d for d in a.digits if rows(d.step)] == [d for d in result.digits if rows(d.step)]
    same_rows &= list(map(rows, a.bits)) == list(map(rows, result.bits))
    return same_rows and covered == depth and all(k < LANE_BITS for k in summed)


class _Side:
    """The part of a factor that a thread needs for a few terms of the sum, in registers."""

    def __init__(self, factor: Shared, result: Layout, axis: int, terms: int, name: str) -> None:
        self.factor, self.axis, self.result = factor, axis, result
        self.own = [k for k, digit in enumerate(result.digits) if digit.step.axis == axis]
        bits = tuple(Step(0, step.length) if step and step.axis == axis else None for step in result.bits)
        digits = [Digit(result.digits[k].extent, Step(0, result.digits[k].step.length)) for k in self.own]
        self.layout = Layout(bits, (*digits, *[Digit(terms, Step(DEPTH, 1))] * (terms > 1)))
        self.buffer = Buffer(name, factor.buffer.dtype, "local", self.layout.registers)

    def fetch(self, first: Size, thread: Size) -> Block:
        layout = self.layout
        unit = [
            k for k, (_, step) in enumerate(layout.digits) if self.factor.stride(step.axis) * step.length == 1
        ]
        vector = next((k for k in unit if layout.digits[k].extent <= WIDEST_ACCESS), None)

        def one(coordinates: Shape) -> Block:
            row, term = layout.point(2, thread, coordinates)
            store = Store(
                self.buffer, index(layout.register(coordinates)), self.factor.element((row, first + term))
            )
            return (store if vector is None else widened(store, layout.variable(vector)),)

        return layout.each(one, vector)

    def value(self, coordinates: Shape, term: Size) -> Expr:
        """For one register of the result."""
        own = [coordinates[k] for k in self.own] + [term]
        return load(self.buffer, index(self.layout.register(tuple(own[: len(self.layout.digits)]))))


def multiply(dot: Dot, a: Shared | Held, b: Shared, c: Buffer, layout: Layout, thread: Size) -> Block:
    def update(left: Callable[[Shape], Expr], right: Callable[[Shape], Expr]) -> Block:
        def one(coordinates: Shape) -> Block:
            at = index(layout.register(coordinates))
            x, y, total = left(coordinates).cast(c.dtype), right(coordinates).cast(c.dtype), load(c, at)
            return (Store(c, at, fma(x, y, total) if c.dtype in FLOATS else x * y + total, None, dot.line),)

        return layout.each(one)

    if isinstance(a, Held):
        return _by_exchange(a, b, layout, thread, update)
    depth = dot.a.shape[1]
    along = any(factor.stride(DEPTH) == 1 for factor in (a, b))
    terms = math.gcd(depth, min(WIDEST_ACCESS // a.buffer.dtype.itemsize, 4)) if along else 1
    left, right = _Side(a, layout, ROWS, terms, "a_parts"), _Side(b, layout, COLUMNS, terms, "b_parts")

    def step(number: Size) -> Block:
        def term(k: Size) -> Block:
            return update(lambda at: left.value(at, k), lambda at: right.value(at, k))

        fetched = left.fetch(number * terms, thread) + right.fetch(number * terms, thread)
        return fetched + repeat("term", terms, term, "unroll")

    steps = depth // terms
    inner = math.gcd(steps, 1 << max(_MOST_UNROLLED // (layout.registers * terms), 1).bit_length() - 1)
    loop = repeat(
        "part", steps // inner, lambda k: repeat("step", inner, lambda j: step(k * inner + j), "unroll")
    )
    return allocate((left.buffer, right.buffer), loop)


def _by_exchange(
    a: Held,
    b: Shared,
    layout: Layout,
    thread: Size,
    update: Callable[[Callable[[Shape], Expr], Callable[[Shape], Expr]], Block],
) -> Block:
    """Each lane takes its turn with the terms of every lane that has the same rows."""
    lanes = [(k, step.length) for k, step in enumerate(a.layout.bits) if step and step.axis == DEPTH]
    rows, terms = (
        Layout((), tuple(digit for digit in a.layout.digits if digit.step.axis == axis))
        for axis in (ROWS, DEPTH)
    )
    own = [k for k, digit in enumerate(layout.digits) if digit.step.axis == ROWS]
    column = Buffer("a_parts", a.buffer.dtype, "local", rows.registers)
    right = _Side(b, layout, COLUMNS, 1, "b_parts")
    first = Symbol("first_term", 0, sum(length for _, length in lanes) + 1)

    def turn(number: Size) -> Block:
        flips = [number // (1 << k) % 2 for k in range(len(lanes))]
        mask = sum((flip * (1 << bit) for flip, (bit, _) in zip(flips, lanes, strict=True)), 0)
        start = sum(
            ((thread // (1 << bit) + flip) % 2 * n for flip, (bit, n) in zip(flips, lanes, strict=True)), 0
        )

        def term(along: Shape) -> Block:
            def fetch(down: Shape) -> Block:
                sources = {ROWS: iter(down), DEPTH: iter(along)}
                coordinates = tuple(next(sources[digit.step.axis]) for digit in a.layout.digits)
                value: Expr = load(a.buffer, index(a.register(coordinates)))
                if lanes:
                    value = Intrinsic(value.dtype, 1, (value, index(mask).cast(I32)), "exchange")
                return (Store(column, index(rows.register(down)), value),)

            def left(coordinates: Shape) -> Expr:
                return load(column, index(rows.register(tuple(coordinates[k] for k in own))))

            fetched = rows.each(fetch) + right.fetch(
                first.size + terms.point(2, thread, along)[DEPTH], thread
            )
            return fetched + update(left, lambda at: right.value(at, 0))

        return (Bind(first, index(start)), *terms.each(term, name="term"))

    return allocate((column, right.buffer), repeat("turn", 1 << len(lanes), turn))

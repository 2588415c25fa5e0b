"""Products of half-precision tiles, by `ldmatrix` and `mma.sync`.

Everything is cut into squares of 16 by 16. Of a square, a lane holds eight elements: in its row `lane // 4`
the two from column `lane % 4 * 2` on, then those 8 rows down, and then all four 8 columns further. For the
result that is two accumulators of m16n8k16, and it is also that instruction's `a`. So the result of one
product is a factor of the next just where it is.
"""

from __future__ import annotations

from collections.abc import Callable

from plait.base.dtypes import F32, HALVES, SHORT_NAMES, U32
from plait.base.sizes import Shape, Size, exact_quotient, minimum
from plait.cuda.target import WARP
from plait.cuda.tiles.factors import COLUMNS, DEPTH, ROWS, Shared
from plait.cuda.tiles.layouts import LANE_BITS, Builder, Digit, Extents, Layout, Step
from plait.loops.expr import Buffer, Expr, Intrinsic, const, holds, index, load, select
from plait.loops.ir import Block, Dot, Store, allocate
from plait.loops.nests import repeat
from plait.loops.substitute import fold

SIDE = 16
_HALF = 8
_MOST_UNROLLED = 8  # steps along the sum
_WITHIN = (Digit(2, Step(COLUMNS, _HALF)), Digit(2, Step(ROWS, _HALF)), Digit(2, Step(COLUMNS, 1)))


def fits(dot: Dot) -> bool:
    return dot.a.array.buffer.dtype in HALVES and min(dot.c.shape) > 1


def result_layout(shape: Extents, threads: int, by_rows: bool) -> Layout:
    """Warps are arranged so that each reads little, or else `by_rows`, so that each has whole rows."""
    builder = Builder(shape, threads)
    builder.digit(COLUMNS, 2)
    for axis in (COLUMNS, COLUMNS, ROWS, ROWS, ROWS):
        builder.bit(axis)
    builder.digit(ROWS, 2)
    builder.digit(COLUMNS, 2)
    if by_rows:
        builder.take(ROWS, threads)
    layout = builder.finish((COLUMNS, ROWS))
    assert layout.digits[-3:] == _WITHIN
    return layout


def _squares(layout: Layout, axis: int) -> tuple[int, int]:
    """How many squares a warp has along an axis, and how far apart."""
    return next(((n, step.length) for n, step in layout.digits[:-3] if step.axis == axis), (1, 0))


def left_layout(result: Layout, depth: int) -> Layout:
    """The layout in which `a` needs no shared memory."""
    warps = [step if step and step.axis == ROWS else None for step in result.bits[LANE_BITS:]]
    count, gap = _squares(result, ROWS)
    outer = Digit(count, Step(ROWS, gap)), Digit(-(-depth // SIDE), Step(DEPTH, SIDE))
    return Layout((*result.bits[:LANE_BITS], *warps), (*[d for d in outer if d.extent > 1], *_WITHIN))


def multiply(
    dot: Dot, a: Shared | Callable[[Shape], Expr], b: Shared, c: Buffer, layout: Layout, thread: Size
) -> Block:
    """`a` in registers is a function from the coordinates of its `left_layout`."""
    (rows, row_gap), (columns, column_gap) = _squares(layout, ROWS), _squares(layout, COLUMNS)
    corner = Layout((None,) * LANE_BITS + layout.bits[LANE_BITS:], ()).point(2, thread, ())
    depth, lane = dot.a.shape[1], thread % WARP
    steps = -(-depth // SIDE)
    ours, theirs = Buffer("a_parts", U32, "local", 4), Buffer("b_parts", U32, "local", 4 * columns)
    name = f"mma_{SHORT_NAMES[b.buffer.dtype]}"

    def from_registers(square: Size, step: Size, part: int, k: int) -> Expr:
        assert callable(a)
        outer = [square] * (rows > 1) + [step] * (steps > 1)
        value = a((*outer, part // 2, part % 2, k))
        left = depth - 1 - (step * SIDE + part // 2 * _HALF + lane % 4 * 2 + k)
        return fold(select(holds(left), value, const(0, value.dtype)))

    def one_step(step: Size) -> Block:
        def fetch(square: Size) -> Block:
            start = corner[COLUMNS] + square * column_gap, step * SIDE
            return _fetch(b, start, lane, theirs, square * 4, rows_first=False)

        def row(square: Size) -> Block:
            def column(k: Size) -> Block:
                at = index((square * columns * 2 + k) * 4, 1, 4)
                parts = load(ours, index(0, 1, 4)), load(theirs, index(k * 2, 1, 2)), load(c, at)
                return (Store(c, at, Intrinsic(F32, 4, parts, name), None, dot.line),)

            if isinstance(a, Shared):
                start = corner[ROWS] + square * row_gap, step * SIDE
                fetched = _fetch(a, start, lane, ours, 0, rows_first=True)
            else:
                fetched = _pack(lambda part, k: from_registers(square, step, part, k), ours, 0)
            return fetched + repeat("column", columns * 2, column, "unroll")

        return repeat("square", columns, fetch, "unroll") + repeat("row", rows, row, "unroll")

    loop = repeat("step", steps, one_step, "unroll" if steps <= _MOST_UNROLLED else "serial")
    return allocate((ours, theirs), loop)


def _fetch(factor: Shared, start: Shape, lane: Size, into: Buffer, first: Size, *, rows_first: bool) -> Block:
    """One square, as four matrices of 8 by 8. `b`'s come in the other order, two for each instruction."""
    extent, depth = factor.window.shape

    def corner(part: Size) -> Shape:
        down, along = (part % 2, part // 2) if rows_first else (part // 2, part % 2)
        return start[0] + down * _HALF, start[1] + along * _HALF

    for contiguous, name in ((DEPTH, "load_matrices"), (ROWS, "load_matrices_transposed")):
        run = _HALF if contiguous == ROWS else 1
        others = factor.window.offset, factor.stride(1 - contiguous)
        aligned = all(exact_quotient(size, _HALF) is not None for size in others)
        if factor.stride(contiguous) == 1 and aligned and depth % SIDE == 0 and extent % run == 0:
            point = list(corner(lane // _HALF))
            point[1 - contiguous] += lane % _HALF
            point[ROWS] = minimum(point[ROWS], extent - run)  # what lies beyond reaches no result
            row = load(factor.buffer, index(factor.window.at(tuple(point))))
            return (Store(into, index(first, 1, 4), Intrinsic(U32, 4, (row,), name)),)

    def element(part: int, k: int) -> Expr:
        down, along = corner(part)
        return factor.element((down + lane // 4, along + lane % 4 * 2 + k))

    return _pack(element, into, first)


def _pack(element: Callable[[int, int], Expr], into: Buffer, first: Size) -> Block:
    def word(part: int) -> Expr:
        low, high = (element(part, k) for k in range(2))
        return Intrinsic(U32, 1, (low, high), "pair")

    return tuple(Store(into, index(first + part), word(part)) for part in range(4))

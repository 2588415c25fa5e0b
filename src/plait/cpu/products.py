"""Spells a `Dot` as loops around a microkernel, which keeps a small block of the result in registers.

The usual form multiplies a number of `a` by vectors along a row of `b`. Where one factor is thin and the
other lies along the summed axis, vectors run along that axis instead, so the large one is read only once.

The order of the sums depends on the tiles' shapes and on which strides are 1, never on an edge.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence

from plait.base.dtypes import BOOL, FLOATS, DType
from plait.base.sizes import Shape, Size, cdiv, maximum, minimum
from plait.cpu.copies import expand_copy
from plait.cpu.target import Target
from plait.loops.expr import Buffer, Expr, const, fma, holds, index, load, shuffle
from plait.loops.ir import Allocate, Array, Block, Copy, Dot, Prefetch, Statement, Store, Window, allocate
from plait.loops.nests import redirect, repeat, when
from plait.loops.substitute import fold


def K(name, default):
    return int(os.environ.get(name, default))


THIN = 12  # rows of `a`. Up to here, packing `b` costs more than it saves
_DEPTH = K("KC", 256)  # of a block. A panel of `b` and some rows of `a` then fit the first-level cache
_THIN_DEPTH = K("TD", 16)  # rows of `b` that are read side by side where it lies
_LONG_DEPTH = 2048
_PACKED_BYTES = K("PB", 256) << 10  # half of a small second-level cache
_STRIP = 8  # rows of `b` that are packed side by side
_GROUPS = 8  # of rows, that are tested for edges and copied together
_LINE = 64


def expand_dot(dot: Dot, target: Target) -> Block:
    product = _Product(dot, target)
    if product.k == 0:
        return () if dot.accumulates else product.clear()
    thin = (product.m <= THIN and dot.b.strides[0] == 1) or 2 * product.n <= product.lanes
    return product.inner() if thin and product.k >= 2 * product.lanes else product.outer()


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _even(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks of at most about `most` that cover `total`."""
    return _rounded(-(-total // -(-total // most)), multiple)


def _blocks(name: str, total: Size, size: int, body: Callable[[Size, Size], Sequence[Statement]]) -> Block:
    """`body(first, count)` for blocks of `size`, the last of which may be short."""
    return repeat(name, cdiv(total, size), lambda i: body(i * size, minimum(size, total - i * size)))


class _Product:
    def __init__(self, dot: Dot, target: Target) -> None:
        self.dot, self.target, self.dtype = dot, target, dot.c.array.buffer.dtype
        self.lanes = min(target.vector_bytes // self.dtype.itemsize, 16)
        (self.m, self.k), self.n = dot.a.shape, dot.b.shape[1]
        self.rows = self.m if dot.rows is None else minimum(self.m, dot.rows)
        self.columns = self.n if dot.columns is None else minimum(self.n, dot.columns)
        ends = dot.a.array.shape[-1] - dot.a.starts[-1], dot.b.array.shape[-2] - dot.b.starts[-2]
        self.depth = minimum(self.k, maximum(*ends))  # beyond both edges there are only zeros

    # What both forms use

    def multiply_add(self, x: Expr, y: Expr, total: Expr) -> Expr:
        if self.dtype == BOOL:
            return (x & y) | total
        fused = self.dtype in FLOATS and (self.target.has("fma") or not self.target.is_x86)
        return fma(x, y, total) if fused else x * y + total

    def add(self, x: Expr, y: Expr) -> Expr:
        return x | y if self.dtype == BOOL else x + y

    def clear(self) -> Block:
        zero = Buffer("zero", self.dtype, "local", 1)
        zeros = Array(zero, self.dot.c.shape, (0, 0)).whole
        fill = expand_copy(Copy(zeros, self.dot.c, line=self.dot.line), self.target)
        return allocate([zero], (Store(zero, index(0), const(0, self.dtype)), *fill))

    def over_depth(self, size: int, body: Callable[[Size, Size], Block]) -> Block:
        """At least one block, even an empty one, if the result must be cleared."""
        trips = 1 if self.k <= size else maximum(cdiv(self.depth, size), 1)
        return repeat("depth", trips, lambda i: body(i * size, minimum(size, self.depth - i * size)))

    def write(self, first_k: Size, stores: Callable[[Callable[[Size, Expr], Statement]], Block]) -> Block:
        """`stores(put)`, where `put(at, x)` adds to the result, or sets it if nothing came before."""
        buffer, line = self.dot.c.array.buffer, self.dot.line

        def assign(at: Size, x: Expr) -> Statement:
            return Store(buffer, index(at, 1, x.lanes), x, None, line)

        def increase(at: Size, x: Expr) -> Statement:
            return assign(at, self.add(load(buffer, index(at, 1, x.lanes)), x))

        later = [] if self.dot.accumulates else [first_k - 1]
        return when(later, lambda: stores(increase), lambda: stores(assign))

    def copy(self, source: Window, target: Window) -> Block:
        zero = const(0, source.array.buffer.dtype)
        return expand_copy(Copy(source, target, zero, None, self.dot.line), self.target)

    def placed(
        self,
        name: str,
        window: Window,
        needed: Shape,
        dtype: DType,
        axis: int,
        body: Callable[[Array], Block],
    ) -> Block:
        """`body` with the `needed` corner of a window as an array whose `axis` is contiguous.

        That is the window itself if it can be, and otherwise a copy.
        """
        pitch = _rounded(window.shape[axis], self.lanes)
        buffer = Buffer(name, dtype, "local", pitch * window.shape[1 - axis])
        spare = Array(buffer, window.shape, (pitch, 1) if axis else (1, pitch))
        if (
            window.array.buffer.dtype != dtype
            or (window.strides[axis] != 1 and window.shape[axis] > 1)
            or (axis == 0 and name == "rows")
        ):
            return allocate([buffer], (*self.copy(window, spare.whole), *body(spare)))
        if not (margins := window.margins_of(needed)):
            return body(Array(window.array.buffer, window.shape, window.strides, window.offset))
        choice, array = redirect(window, margins, spare, self.dot.line)
        return allocate(
            [buffer], (*when(margins, tuple, lambda: self.copy(window, spare.whole)), *choice, *body(array))
        )

    def registers(self, rows: int, columns: int, lanes: int) -> tuple[list[list[Expr]], list[Buffer], Block]:
        """Sums, the buffers that hold them, and the statements that start them at zero."""
        buffers = [Buffer(f"sum{k}", self.dtype, "local", lanes) for k in range(rows * columns)]
        sums: list[Expr] = [load(buffer, index(0, 1, lanes)) for buffer in buffers]
        start = tuple(Store(buffer, index(0, 1, lanes), const(0, self.dtype)) for buffer in buffers)
        return [sums[row * columns : (row + 1) * columns] for row in range(rows)], buffers, start

    def step(self, buffers: list[Buffer], xs: Sequence[Expr], ys: Sequence[Expr]) -> Block:
        at = index(0, 1, ys[0].lanes)
        pairs = [(x.cast(self.dtype), y.cast(self.dtype)) for x in xs for y in ys]
        return tuple(
            Store(buffer, at, self.multiply_add(x, y, load(buffer, at)), None, self.dot.line)
            for buffer, (x, y) in zip(buffers, pairs, strict=True)
        )

    # Vectors along the rows of `b`

    def outer(self) -> Block:
        a, b, lanes, itemsize = self.dot.a, self.dot.b, self.lanes, self.dtype.itemsize
        room = self.target.registers - 2
        vectors = min(max(self.target.registers // 8, 8 // self.m), -(-self.n // lanes))
        most = max(min(room // vectors - 1, 8), 1)
        height, width = _even(self.m, most), vectors * lanes
        small = b.array.buffer.memory == "local" and self.k * self.n * itemsize <= 32 << 10
        packs = b.strides[1] != 1 or not (self.m <= THIN or small)
        depth = _even(self.k, _DEPTH, 4 * _STRIP) if self.k > 4 * _STRIP else _rounded(self.k, 4)
        if not packs:
            depth = min(self.k, _DEPTH if small else _THIN_DEPTH)
        span = _even(self.n, max(_PACKED_BYTES // (depth * itemsize), width), width)
        chunk = min(_rounded(self.m, height), _GROUPS * height)
        a_axis = 0 if a.strides[0] == 1 and a.strides[1] != 1 and self.m > 1 else 1

        def block(k: Size, ks: Size, j: Size, js: Size, panels: Array) -> Block:
            def rows(i: Size, count: Size) -> Block:
                def groups(left: Array) -> Block:
                    return repeat(
                        "group",
                        cdiv(count, height),
                        lambda g: repeat("panel", cdiv(js, width), lambda p: tile(left, g * height, p)),
                    )

                def tile(left: Array, row: Size, p: Size) -> Block:
                    # Rows past the last repeat it: one microkernel serves all, and reads nothing beyond.
                    starts = [left.whole.at((minimum(row + r, count - 1), 0)) for r in range(height)]
                    right = Array(
                        panels.buffer,
                        (depth, width),
                        panels.strides[1:],
                        panels.offset + p * panels.strides[0],
                    )
                    hints = self.hints(i + row, height, k, depth, j + p * width, width, p, span // width)
                    ahead = None if packs or small else b.at((k + depth, j + p * width))
                    return (
                        *hints,
                        *self.microkernel(left, starts, right, ks, k, (i + row, j + p * width), ahead),
                    )

                return self.placed(
                    "rows", a.part((i, k), (chunk, depth)), (count, ks), self.dtype, a_axis, groups
                )

            return _blocks("chunk", self.rows, chunk, rows)

        def columns(k: Size, ks: Size, j: Size, js: Size) -> Block:
            window = b.part((k, j), (depth, span))
            if packs:
                return self.packed(window, ks, js, width, lambda panels: block(k, ks, j, js, panels))

            def in_place(right: Array) -> Block:
                panels = Array(
                    right.buffer, (span // width, depth, width), (width, right.strides[0], 1), right.offset
                )
                return block(k, ks, j, js, panels)

            return self.placed(
                "columns", window, (ks, cdiv(js, width) * width), b.array.buffer.dtype, 1, in_place
            )

        return _blocks(
            "span",
            self.columns,
            span,
            lambda j, js: self.over_depth(depth, lambda k, ks: columns(k, ks, j, js)),
        )

    def hints(self, i, height, k, depth, j, width, p, panels) -> Block:
        a, c = self.dot.a, self.dot.c
        hints = []
        if K("PC", 1) and self.m * self.n * self.dtype.itemsize > 64 << 10:
            per = _LINE // self.dtype.itemsize
            hints += [
                Prefetch(c.array.buffer, index(c.at((i + r, j + at))), True)
                for r in range(height)
                for at in range(0, width, per)
            ]
        if K("PA", 1) and a.array.buffer.memory != "local" and a.strides[1] == 1 and self.m > height:
            per = _LINE // a.array.buffer.dtype.itemsize
            each = min(-(-depth // (per * panels)), 2)
            hints += [
                Prefetch(a.array.buffer, index(a.at((i + height + r, k + (p * each + at) * per))))
                for r in range(height)
                for at in range(each)
            ]
        return tuple(hints)

    def packed(self, window: Window, ks: Size, js: Size, width: int, body: Callable[[Array], Block]) -> Block:
        """`body` with the window copied into panels, in which each row of `width` follows the one before."""
        depth, count = window.shape[0], window.shape[1] // width
        pitch = depth * width + _LINE // self.dtype.itemsize  # or all panels would share the same cache sets
        buffer = Buffer("panels", self.dtype, "local", count * pitch)
        by_rows = window.strides[0] != 1
        strip = math.gcd(depth, _STRIP if by_rows else 4 * _STRIP)

        def piece(s: Size, p: Size) -> Block:
            panel = Array(buffer, (strip, width), (width, 1), p * pitch + s * strip * width)
            return self.copy(window.part((s * strip, p * width), (strip, width)), panel.whole)

        strips, panels = cdiv(ks, strip), cdiv(js, width)
        if by_rows:
            fill = repeat("strip", strips, lambda s: repeat("panel", panels, lambda p: piece(s, p)))
        else:
            fill = repeat("panel", panels, lambda p: repeat("strip", strips, lambda s: piece(s, p)))
        return allocate([buffer], (*fill, *body(Array(buffer, (count, depth, width), (pitch, width, 1)))))

    def microkernel(
        self,
        left: Array,
        starts: list[Size],
        right: Array,
        ks: Size,
        first_k: Size,
        corner: tuple[Size, Size],
        ahead: Size | None,
    ) -> Block:
        lanes, c = self.lanes, self.dot.c
        width = right.whole.shape[1]
        sums, buffers, start = self.registers(len(starts), width // lanes, lanes)

        def step(k: Size) -> Block:
            xs = [load(left.buffer, index(at + k * left.strides[1])) for at in starts]
            ys = [load(right.buffer, index(right.whole.at((k, j)), 1, lanes)) for j in range(0, width, lanes)]
            b = self.dot.b
            per = _LINE // b.array.buffer.dtype.itemsize
            hints = (
                []
                if ahead is None
                else [
                    Prefetch(b.array.buffer, index(ahead + k * b.strides[0] + j), level=K("PL", 2))
                    for j in range(0, width, per)
                ]
            )
            return (*hints, *self.step(buffers, xs, ys))

        def stores(put: Callable[[Size, Expr], Statement], count: int) -> Block:
            def row(r: int) -> Block:
                parts = [
                    (j, shuffle(range(min(lanes, count - j)), sums[r][j // lanes]))
                    for j in range(0, count, lanes)
                ]
                return tuple(put(c.at((corner[0] + r, corner[1] + j)), x) for j, x in parts)

            spare = self.m % len(starts)  # the last group has only this many rows
            rest = range(spare, len(starts)) if spare else ()
            first = tuple(s for r in range(spare or len(starts)) for s in row(r))
            return first + when(
                [self.m - corner[0] - len(starts)] * bool(spare),
                lambda: tuple(s for r in rest for s in row(r)),
            )

        def results(put: Callable[[Size, Expr], Statement]) -> Block:
            whole = [self.n - corner[1] - width] if self.n % width else []
            return when(whole, lambda: stores(put, width), lambda: stores(put, self.n % width))

        return (Allocate(tuple(buffers), (*start, *repeat("k", ks, step), *self.write(first_k, results))),)

    # Vectors along the summed axis

    def inner(self) -> Block:
        a, b = self.dot.a, self.dot.b.transposed((1, 0))
        flipped = self.m > self.n  # the large factor is in the outer loop
        large, thin = (a, b) if flipped else (b, a)
        many, few = (self.rows, self.columns) if flipped else (self.columns, self.rows)
        extents = large.shape[0], thin.shape[0]
        across = _even(extents[1], 4)
        down = min((self.target.registers - 4) // 4 if across > 2 else 4, extents[0])
        lanes = self.lanes * max(min(8 // (across * down), 4, self.k // self.lanes), 1).bit_length()
        lanes = 1 << lanes.bit_length() - 1
        depth = min(self.k, _LONG_DEPTH)
        chunk = min(_rounded(extents[0], down), down * self.lanes)

        def block(k: Size, ks: Size, thins: Array) -> Block:
            def rows(i: Size, count: Size) -> Block:
                def tile(larges: Array, p: Size, q: Size) -> Block:
                    ps = [larges.whole.at((minimum(p * down + r, count - 1), 0)) for r in range(down)]
                    qs = [thins.whole.at((minimum(q * across + r, few - 1), 0)) for r in range(across)]
                    sums, buffers, start = self.registers(down, across, lanes)

                    def step(at: Size, mask: Expr | None) -> Block:
                        xs, ys = (
                            [fold(load(array.buffer, index(row + at, 1, lanes), mask)) for row in starts]
                            for array, starts in ((larges, ps), (thins, qs))
                        )
                        return self.step(buffers, xs, ys)

                    whole = repeat("k", ks // lanes, lambda s: step(s * lanes, None))
                    tail = when(
                        [ks - 1, ks % lanes - 1],
                        lambda: step(ks // lanes * lanes, holds(ks % lanes - 1, -1, lanes)),
                    )

                    def results(put: Callable[[Size, Expr], Statement]) -> Block:
                        found: list[Statement] = []
                        for r in range(down):
                            for s in range(across):
                                point = i + p * down + r, q * across + s
                                at = self.dot.c.at(point if flipped else point[::-1])
                                tests = [
                                    n - 1 - x
                                    for x, n, step in zip(point, extents, (down, across), strict=True)
                                    if n % step
                                ]
                                found += when(tests, lambda: (put(at, self.total(sums[r][s])),))
                        return tuple(found)

                    return (Allocate(tuple(buffers), (*start, *whole, *tail, *self.write(k, results))),)

                def groups(larges: Array) -> Block:
                    return repeat(
                        "group",
                        cdiv(count, down),
                        lambda p: repeat("panel", cdiv(few, across), lambda q: tile(larges, p, q)),
                    )

                return self.placed(
                    "large",
                    large.part((i, k), (chunk, depth)),
                    (count, ks),
                    large.array.buffer.dtype,
                    1,
                    groups,
                )

            return _blocks("chunk", many, chunk, rows)

        return self.over_depth(
            depth,
            lambda k, ks: self.placed(
                "thin",
                thin.part((0, k), (extents[1], depth)),
                (few, ks),
                self.dtype,
                1,
                lambda thins: block(k, ks, thins),
            ),
        )

    def total(self, x: Expr) -> Expr:
        while half := x.lanes // 2:
            x = self.add(shuffle(range(half), x), shuffle(range(half, 2 * half), x))
        return x

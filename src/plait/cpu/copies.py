"""Spells a `Copy` in vector loads and stores. A tile that touches no edge runs code without any test."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import cast

from plait.base.dtypes import BOOL
from plait.base.sizes import Shape, Size
from plait.cpu.target import Target
from plait.loops.expr import Expr, const, holds, index, load, select, shuffle
from plait.loops.ir import Array, Block, Copy, If, Store, Window, map_windows
from plait.loops.nests import nest, repeat, when
from plait.loops.substitute import all_hold, both, fold, live

_ALWAYS: Expr = const(True, BOOL)
_HALF_BYTES = 16  # shuffles are fastest within the parts of a register that are this wide


def expand_copy(copy: Copy, target: Target) -> Block:
    """It also converts, should the windows differ in dtype."""
    if 0 in copy.source.shape:
        return ()
    margins = [*copy.source.margins, *copy.target.margins]
    return when(margins, lambda: _interior(copy, target), lambda: _by_vectors(copy, target, edges=True))


def _interior(copy: Copy, target: Target) -> Block:
    source, dest = copy.source, copy.target
    if copy.mask is None:
        source, dest = _merged(source, dest)
        copy, itemsize = replace(copy, source=source, target=dest), dest.array.buffer.dtype.itemsize
        lanes, depth = target.vector_bytes // itemsize, _HALF_BYTES // itemsize
        if 1 in source.strides and 1 in dest.strides:
            across, along = source.strides.index(1), dest.strides.index(1)
            if across != along and dest.shape[along] % lanes == 0 and dest.shape[across] % depth == 0:
                return _transposing(copy, along, across, lanes, depth)
    return _by_vectors(copy, target, edges=False)


def _merged(source: Window, dest: Window) -> tuple[Window, Window]:
    """The same elements of two interior windows, with as few axes as will do."""
    axes: list[tuple[int, Size, Size]] = []
    for extent, first, second in zip(source.shape, source.strides, dest.strides, strict=True):
        if axes and axes[-1][1:] == (first * extent, second * extent):
            axes[-1] = axes[-1][0] * extent, first, second
        elif extent != 1:
            axes.append((extent, first, second))
    shape = tuple(extent for extent, _, _ in axes)
    return (
        Array(source.array.buffer, shape, tuple(axis[1] for axis in axes), source.offset).whole,
        Array(dest.array.buffer, shape, tuple(axis[2] for axis in axes), dest.offset).whole,
    )


def _moved(point: Shape, steps: dict[int, int]) -> Shape:
    return tuple(at + steps.get(axis, 0) for axis, at in enumerate(point))


def _transposing(copy: Copy, along: int, across: int, lanes: int, depth: int) -> Block:
    """Each part of a register is loaded from a row of its own, so no shuffle need cross between the parts."""
    source, dest = copy.source, copy.target
    side = math.gcd(dest.shape[across], lanes)
    steps = [{along: lanes, across: side}.get(axis, 1) for axis in range(len(dest.shape))]

    def square(counts: Shape) -> Block:
        corner = tuple(count * step for count, step in zip(counts, steps, strict=True))
        return tuple(store for k in range(0, side, depth) for store in strip(_moved(corner, {across: k})))

    def strip(corner: Shape) -> Block:
        vectors = []
        for first in range(depth):
            rows = [source.at(_moved(corner, {along: row})) for row in range(first, lanes, depth)]
            parts: list[Expr] = [load(source.array.buffer, index(row, 1, depth)) for row in rows]
            while len(parts) > 1:
                parts = [
                    shuffle(range(2 * a.lanes), a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)
                ]
            vectors.append(parts[0].cast(dest.array.buffer.dtype))
        half = depth // 2
        low = [lane // depth * depth + lane % depth // 2 + lane % 2 * lanes for lane in range(lanes)]
        for _ in range(depth.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [shuffle([pick + skip for pick in low], a, b) for a, b in pairs for skip in (0, half)]
        places = [index(dest.at(_moved(corner, {across: k})), 1, lanes) for k in range(depth)]
        return tuple(
            Store(dest.array.buffer, at, x, None, copy.line) for at, x in zip(places, vectors, strict=True)
        )

    return nest("copy", tuple(extent // step for extent, step in zip(dest.shape, steps, strict=True)), square)


def _by_vectors(copy: Copy, target: Target, edges: bool) -> Block:
    """Moves one vector at a time, along the axis that is contiguous if any is."""
    if not copy.source.shape:
        copy = cast(Copy, map_windows(copy, _with_an_axis))
    shape, source, dest = copy.source.shape, copy.source, copy.target
    axis = max(
        range(len(shape)), key=lambda k: (shape[k] > 1, dest.strides[k] == 1, source.strides[k] == 1, k)
    )
    lanes = min(2 * target.vector_bytes // dest.array.buffer.dtype.itemsize, 32)
    if dest.strides[axis] == 0:  # an extent of 1 may have that stride, and only one lane is then stored
        lanes = 1
    full, rest = divmod(shape[axis], lanes)

    def row(point: Shape) -> Block:
        def vector(first: Size, count: int) -> Block:
            return _vector(copy, (*point[:axis], first, *point[axis + 1 :]), axis, count, edges)

        body = repeat("vector", full, lambda step: vector(step * lanes, lanes))
        return body + (vector(full * lanes, rest) if rest else ())

    return nest("copy", (*shape[:axis], 1, *shape[axis + 1 :]), row)


def _with_an_axis(scalar: Window) -> Window:
    old = scalar.array
    array = Array(old.buffer, (*old.shape, 1), (*old.strides, 1), old.offset)
    return Window(array, (*scalar.starts, 0), (1,))


def _vector(copy: Copy, point: Shape, axis: int, lanes: int, edges: bool) -> Block:
    source, dest = (_Run(window, point, axis, lanes, edges) for window in (copy.source, copy.target))
    chosen = _ALWAYS if copy.mask is None else _Run(copy.mask, point, axis, lanes, False).plain()
    if copy.fill is None:
        value, mask = source.read(const(0, source.buffer.dtype)), both(chosen, source.exists)
    else:
        value, mask = fold(select(chosen, source.read(copy.fill), copy.fill)), _ALWAYS
    store = Store(dest.buffer, dest.index, value.cast(dest.buffer.dtype), mask, copy.line)
    partly = live(If(dest.touched, live(replace(store, mask=both(mask, dest.exists)))))
    return live(If(dest.whole, live(store), partly))


class _Run:
    """One vector of a window: whether it is `whole`, or `touched` at all, and in which lanes it `exists`."""

    def __init__(self, window: Window, point: Shape, axis: int, lanes: int, edges: bool) -> None:
        self.buffer, self.lanes = window.array.buffer, lanes
        self.index = index(window.at(point), window.strides[axis], lanes)
        self.whole = self.touched = self.within = self.exists = _ALWAYS
        if edges and window.margins:
            part = window.part(point, tuple(lanes if k == axis else 1 for k in range(len(point))))
            axes = list(zip(part.starts, window.array.shape, strict=True))
            start, limit = axes.pop(axis - len(point))
            others = [side for at, extent in axes for side in (at, extent - 1 - at)]
            self.whole = all_hold(part.margins)
            self.touched = all_hold([*others, start + lanes - 1, limit - 1 - start, limit - 1])
            self.within = both(holds(start, 1, lanes), holds(limit - 1 - start, -1, lanes))
            self.exists = both(all_hold(others), self.within)

    def plain(self) -> Expr:
        """A new node each time: one that two sides of a choice shared would be read before the choice."""
        return load(self.buffer, self.index)

    def read(self, fill: Expr) -> Expr:
        partly = fill
        if self.lanes > 1:  # With a stride of 0, all lanes share the element of one that exists.
            some = self.plain() if self.index.lanes == 1 else fold(load(self.buffer, self.index, self.within))
            partly = fold(select(self.touched, fold(select(self.within, some, fill)), fill, lazy=True))
        return fold(select(self.whole, self.plain(), partly, lazy=True))

"""A product of small tiles. Nothing is packed, and masks cut the vectors off at the last column."""

from __future__ import annotations

from functools import partial

from plait.base.sizes import Size
from plait.cpu.products.common import Product, Sums, blocks, evenly, row_starts
from plait.cpu.target import Target
from plait.loops.expr import holds, index, load
from plait.loops.ir import Array, Block, Dot
from plait.loops.nests import repeat, when
from plait.loops.substitute import fold


class SmallProduct(Product):
    """The microkernel computes `height` whole rows, each of which has a vector at every one of `starts`."""

    def __init__(self, dot: Dot, target: Target) -> None:
        super().__init__(dot, target)
        self.lanes = min(self.lanes, 1 << (self.n - 1).bit_length())
        rows, columns = (
            max(part, 1) if isinstance(part, int) else whole
            for part, whole in ((self.rows, self.m), (self.columns, self.n))
        )
        self.starts = range(0, columns, self.lanes)
        self.height = evenly(rows, self.tallest(len(self.starts)))

    def loops(self) -> Block:
        def with_left(left: Array) -> Block:
            def with_right(right: Array) -> Block:
                return blocks("tile", self.rows, self.height, lambda i, _: self.microkernel(left, right, i))

            return self.placed("right", self.dot.b, (self.depth, self.columns), self.dtype, with_right)

        return self.placed("left", self.dot.a, (self.rows, self.depth), self.dtype, with_left)

    def microkernel(self, left: Array, right: Array, i: Size) -> Block:
        lanes, starts = self.lanes, row_starts(left, i, self.height, self.rows)
        sums = Sums(self, self.height, len(self.starts), lanes)
        masks = {j: holds(self.columns - 1 - j, -1, lanes) for j in self.starts}

        def step(k: Size) -> Block:
            xs = [load(left.buffer, index(start + k * left.strides[1])) for start in starts]
            ys = [load(right.buffer, index(right.whole.at((k, j)), 1, lanes), masks[j]) for j in self.starts]
            return sums.step(xs, [fold(y) for y in ys])

        steps = repeat("k", self.depth, step)
        for row, vector, x in sums.values():
            j = self.starts[vector]
            steps += when([self.rows - 1 - i - row], partial(self.put, 0, [((i + row, j), x)], masks[j]))
        return sums.around(steps)

"""A product with a thin factor. Vectors run along the summed axis, so the other is read once, in place."""

from __future__ import annotations

from plait.base.sizes import Size, cdiv
from plait.cpu.products.common import Product, Sums, blocks, evenly, rounded, row_starts
from plait.cpu.target import LINE, PAGE, Target
from plait.loops.expr import Expr, holds, index, load, shuffle
from plait.loops.ir import Array, Block, Dot, Prefetch
from plait.loops.nests import nest, repeat, when
from plait.loops.substitute import fold

_DEEP = 2048
_CHAINS = 8  # independent sums that keep the arithmetic units busy


class InnerProduct(Product):
    """The microkernel takes `down` rows of the large factor and `across` of the thin, `wide` at a time."""

    def __init__(self, dot: Dot, target: Target) -> None:
        super().__init__(dot, target)
        sides = [(dot.a, self.rows), (dot.b.transposed((1, 0)), self.columns)]
        self.tall = self.m > self.n
        (self.large, self.many), (self.thin, self.few) = sides if self.tall else sides[::-1]
        self.across = evenly(self.thin.shape[0], 4)
        self.down = min(
            (target.registers - 4) // 4 if self.across > 2 else _CHAINS // self.across, self.large.shape[0]
        )
        registers = max(min(_CHAINS // (self.across * self.down), 4, self.k // self.lanes), 1)
        self.wide = self.lanes << registers.bit_length() - 1
        self.deep = min(self.k, _DEEP)
        self.chunk = min(rounded(self.large.shape[0], self.down), self.down * self.lanes)

    def loops(self) -> Block:
        return self.over_depth(self.deep, self.block)

    def block(self, k: Size, depth: Size) -> Block:
        def chunk(thin: Array, first: Size, count: Size) -> Block:
            def tiles(large: Array) -> Block:
                def tile(p: Size, q: Size) -> Block:
                    rows = (
                        (large, row_starts(large, p, self.down, count)),
                        (thin, row_starts(thin, q, self.across, self.few)),
                    )
                    return self.microkernel(rows, first + p, q, k, depth)

                counts = cdiv(count, self.down), cdiv(self.few, self.across)
                return nest("tile", counts, lambda at: tile(at[0] * self.down, at[1] * self.across))

            window = self.large.part((first, k), (self.chunk, self.deep))
            return self.placed("large", window, (count, depth), window.array.buffer.dtype, tiles)

        def chunks(thin: Array) -> Block:
            return blocks("chunk", self.many, self.chunk, lambda first, count: chunk(thin, first, count))

        window = self.thin.part((0, k), (self.thin.shape[0], self.deep))
        return self.placed("thin", window, (self.few, depth), self.dtype, chunks)

    def hints(self, large: Array, start: Size, at: Size) -> Block:
        """Fetches short rows in the order of memory, though they are read side by side."""
        if self.large.array.buffer.memory == "local" or self.large.strides != (self.large.array.shape[-1], 1):
            return ()
        ahead = start + self.down * (large.strides[0] + at)
        lines = range(0, self.down * self.wide, LINE // large.buffer.dtype.itemsize)
        hints = tuple(Prefetch(large.buffer, index(ahead + line)) for line in lines)
        return when([PAGE - 1 - self.large.strides[0] * large.buffer.dtype.itemsize], lambda: hints)

    def microkernel(
        self, rows: tuple[tuple[Array, list[Size]], ...], p: Size, q: Size, k: Size, depth: Size
    ) -> Block:
        wide = self.wide
        sums = Sums(self, self.down, self.across, wide)

        def step(at: Size, mask: Expr | None = None) -> Block:
            xs, ys = (
                [fold(load(of.buffer, index(start + at, 1, wide), mask)) for start in starts]
                for of, starts in rows
            )
            return self.hints(rows[0][0], rows[0][1][0], at) + sums.step(xs, ys)

        def result(row: Size, column: Size, x: Expr) -> Block:
            while half := x.lanes // 2:
                x = self.add(shuffle(range(half), x), shuffle(range(half, 2 * half), x))
            exists = [self.many - 1 - row, self.few - 1 - column]
            return when(exists, lambda: self.put(k, [((row, column) if self.tall else (column, row), x)]))

        rest = depth % wide
        steps = repeat("k", depth // wide, lambda t: step(t * wide))
        steps += when([depth - 1, rest - 1], lambda: step(depth - rest, holds(rest - 1, -1, wide)))
        return sums.around(steps + tuple(s for r, c, x in sums.values() for s in result(p + r, q + c, x)))

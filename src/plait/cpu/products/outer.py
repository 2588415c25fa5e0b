"""The usual form of a product: numbers from a few rows of `a`, times vectors along a row of `b`.

A block of `b` is packed into panels and stays in the second-level cache. Each group of rows of `a` is read
where it lies, and stays in the first while the panels stream past it. Meanwhile the next block
of `b` is prefetched, a few lines at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from plait.base.sizes import Size, Symbol, cdiv, minimum
from plait.cpu.products.common import LOW, THIN, Product, Sums, blocks, evenly, rounded, row_starts
from plait.cpu.target import LINE, Target
from plait.loops.expr import Buffer, Expr, holds, index, load, select
from plait.loops.ir import Array, Bind, Block, Dot, Prefetch, Store, Window, allocate
from plait.loops.nests import nest, repeat, when
from plait.loops.substitute import all_hold, fold

_PACKED_BYTES = 128 << 10  # more would often miss in a small second-level cache, whose pages lie anywhere
_SMALL_BYTES = 32 << 10  # a tile that is no larger is as good as packed
_UNCACHED_BYTES = 2 << 20
_STRIP = 8  # rows of `b` that are read side by side: the ways of a cache set, which they may all share
_GROUPS = 8  # of rows of `a`, that are tested for edges or copied together
_UNROLLED = 4
_BURST = 32  # terms between two bursts of prefetches
_FETCHING_ROWS = 128  # the next block arrives while these are multiplied: a taller tile may be half empty
_NEXT = Symbol("next_block", None)


class _Part(NamedTuple):
    first: Size
    length: Size


class OuterProduct(Product):
    """The microkernel computes `height` by `width`. A block of `b` is `deep` by `span`."""

    def __init__(self, dot: Dot, target: Target) -> None:
        super().__init__(dot, target)
        a, b, itemsize = dot.a, dot.b, self.dtype.itemsize
        small = b.array.buffer.memory == "local" and self.k * self.n * itemsize <= _SMALL_BYTES
        far_rows = b.strides[1] == 1 and not small
        wide = far_rows and self.m <= LOW and self.n >= 256
        vectors = min(max(target.registers // 8, 8 // self.m), -(-self.n // self.lanes))
        if wide and self.m >= _STRIP:  # narrow microkernels are tall, and so go over `b` less often
            vectors = min(vectors, 2 * LINE // target.vector_bytes)
        self.width = vectors * self.lanes
        self.height = evenly(self.m, self.tallest(vectors))
        # Where the tile has few groups, a short last one is worth a microkernel of its own.
        self.last = (self.m % self.height if THIN < self.m <= 128 else 0) or self.height
        self.chunk = min(rounded(self.m, self.height), _GROUPS * self.height)
        self.by_columns = a.strides[0] == 1 and a.strides[1] != 1 and self.m > 1
        # Rows of the result compete with those of `b` for the ways of a cache set.
        self.streams = far_rows and self.m <= THIN and not (wide and 4 < self.height < self.m)
        self.packs = b.strides[1] != 1 or not (self.streams or small)

        # Deep blocks update the result less often, but are narrow, and each takes another pass over `a`.
        copies_a = a.strides[1] != 1 or a.array.buffer.dtype != self.dtype
        most = 256 if copies_a or self.m <= 256 else 1024 if target.vector_bytes >= LINE else 512
        if wide:  # reading `b` is most of the work, and goes fastest along whole rows
            most = 32 if self.m <= LOW // 2 else 64
        if not self.packs:
            self.deep = min(self.k, _STRIP if self.streams else most)
        else:
            self.deep = evenly(self.k, most, 4 * _STRIP if self.k > 4 * _STRIP else 4)
        room = _PACKED_BYTES * (2 if copies_a else 1) // (self.deep * itemsize)
        self.span = evenly(self.n, max(room, self.width), self.width)
        distant = b.array.buffer.memory != "local" and 1 in b.strides
        self.fetches = distant and (wide or (self.packs and self.deep >= 2 * _BURST))
        # Beside so little arithmetic, prefetches slow down a product whose `b` is in the cache.
        self.worth = [b.array.shape[-2] * b.array.shape[-1] * itemsize - _UNCACHED_BYTES] * wide

    def loops(self) -> Block:
        def span(j: Size, columns: Size) -> Block:
            return self.over_depth(self.deep, lambda k, depth: self.block(_Part(k, depth), _Part(j, columns)))

        return blocks("span", self.columns, self.span, span)

    def block(self, k: _Part, j: _Part) -> Block:
        window = self.dot.b.part((k.first, j.first), (self.deep, self.span))

        def with_panels(panels: Array) -> Block:
            return self.bind_next(k, j) + blocks(
                "chunk", self.rows, self.chunk, lambda *i: self.chunk_of_rows(_Part(*i), k, j, panels)
            )

        def with_rows(rows: Array) -> Block:
            shape, strides = (
                (self.span // self.width, self.deep, self.width),
                (self.width, rows.strides[0], 1),
            )
            return with_panels(Array(rows.buffer, shape, strides, rows.offset))

        if self.packs:
            return self.packed(window, k, j, with_panels)
        needed = k.length, cdiv(j.length, self.width) * self.width
        return self.placed("right", window, needed, window.array.buffer.dtype, with_rows)

    def packed(self, window: Window, k: _Part, j: _Part, body: Callable[[Array], Block]) -> Block:
        """`body` with the window copied into panels, in which each row of `width` follows the one before."""
        width, count = self.width, self.span // self.width
        pitch = self.deep * width + LINE // self.dtype.itemsize  # or all panels would share their cache sets
        buffer = Buffer("panels", self.dtype, "local", count * pitch)
        transposes = window.strides[0] == 1
        strip = math.gcd(self.deep, 4 * _STRIP if transposes else _STRIP)

        # Columns are read one vector's worth at a time, each to its end: more would evict each other's lines.
        side = self.lanes if transposes else width

        def piece(s: Size, p: Size, part: Size) -> Block:
            panel = Array(buffer, (strip, side), (width, 1), p * pitch + s * strip * width + part * side)
            return self.copy(window.part((s * strip, p * width + part * side), (strip, side)), panel.whole)

        strips, panels = cdiv(k.length, strip), cdiv(j.length, width)
        if transposes:  # in the order of the source's memory
            fill = nest("pack", (panels, width // side, strips), lambda at: piece(at[2], at[0], at[1]))
        else:
            fill = nest("pack", (strips, panels), lambda at: piece(at[0], at[1], 0))
        return allocate([buffer], (*fill, *body(Array(buffer, (count, self.deep, width), (pitch, width, 1)))))

    def bind_next(self, k: _Part, j: _Part) -> Block:
        """Where the next block of `b` begins. After this tile, kernels go down the array and then across."""
        if not self.fetches:
            return ()
        b = self.dot.b
        place: Expr = index(b.at((-b.starts[-2], self.n)))
        for beyond, point in (
            (b.array.shape[-2] - b.starts[-2] - self.k, (self.k, 0)),
            (self.columns - j.first - self.span, (0, j.first + self.span)),
            (self.depth - k.first - self.deep, (k.first + self.deep, j.first)),
        ):
            place = fold(select(all_hold([beyond - 1]), index(b.at(point)), place))
        return (Bind(_NEXT, place, self.dot.line),)

    def fetch_next(self, tile: Size, burst: Size) -> Block:
        """The share of the next block's lines that falls to this burst of a block's `tile`th microkernel."""
        b, bursts = self.dot.b, -(-self.deep // _BURST)
        per_line, axis = LINE // b.array.buffer.dtype.itemsize, b.strides.index(1)
        runs, length = (self.deep, self.span) if axis else (self.span, self.deep)
        run = -(-length // per_line) + 1  # it may not begin a line
        tiles = -(-min(self.m, _FETCHING_ROWS) // self.height) * self.span // self.width
        share = -(-runs * run // (tiles * bursts))
        first = (tile * bursts + burst) * share

        def line(number: Size) -> Block:
            at = _NEXT.size + number // run * b.strides[1 - axis] + number % run * per_line
            return (Prefetch(b.array.buffer, index(at), level=1 if self.streams else 2),)

        count = minimum(share, runs * run - first)
        return when(self.worth, lambda: repeat("line", count, lambda u: line(first + u)))

    def chunk_of_rows(self, i: _Part, k: _Part, j: _Part, panels: Array) -> Block:
        def tiles(left: Array) -> Block:
            def tile(group: Size, panel: Size) -> Block:
                row = group * self.height
                corner = i.first + row, j.first + panel * self.width
                right = panels.whole.part((panel, 0, 0), (self.deep, self.width))
                number = (i.first // self.height + group) * (self.span // self.width) + panel

                def rows(count: int) -> Block:
                    starts = row_starts(left, row, count, i.length)
                    return self.microkernel(left, starts, right, k, corner, number)

                def vector(v: Size) -> Block:
                    part = right.part((0, v * self.lanes), (self.deep, self.lanes))
                    starts = row_starts(left, row, self.height, i.length)
                    return self.microkernel(
                        left, starts, part, k, (corner[0], corner[1] + v * self.lanes), None
                    )

                many = [i.length - row - self.last - 1] * (self.last < self.height)
                vectors = cdiv(j.length - panel * self.width, self.lanes)

                return self.hints(corner, k, panel) + when(
                    [vectors - self.width // self.lanes] * (self.width > self.lanes),
                    lambda: when(many, lambda: rows(self.height), lambda: rows(self.last)),
                    lambda: repeat("vector", vectors, vector),
                )

            counts = cdiv(i.length, self.height), cdiv(j.length, self.width)
            return nest("tile", counts, lambda at: tile(*at))

        window = self.dot.a.part((i.first, k.first), (self.chunk, self.deep))
        return self.placed("left", window, (i.length, k.length), self.dtype, tiles, int(not self.by_columns))

    def hints(self, corner: tuple[Size, Size], k: _Part, panel: Size) -> Block:
        """Fetches this block of the result, and the beginning of the next rows of `a`."""
        (i, j), a, c = corner, self.dot.a, self.dot.c
        hints = []
        if self.packs and self.m * self.n * self.dtype.itemsize > 2 * _SMALL_BYTES:
            lines = range(0, self.width, LINE // self.dtype.itemsize)
            places = [c.at((i + row, j + line)) for row in range(self.height) for line in lines]
            hints += [Prefetch(c.array.buffer, index(at), write=True) for at in places]
        if a.array.buffer.memory != "local" and a.strides[1] == 1 and self.m > THIN:
            first = k.first + panel * (LINE // a.array.buffer.dtype.itemsize)
            places = [a.at((i + self.height + row, first)) for row in range(self.height)]
            hints += [Prefetch(a.array.buffer, index(at)) for at in places]
        return tuple(hints)

    def microkernel(
        self,
        left: Array,
        starts: list[Size],
        right: Window,
        k: _Part,
        corner: tuple[Size, Size],
        number: Size | None,
    ) -> Block:
        """One without a `number` takes a vector of a panel that is not full. Its code is kept short."""
        (i, j), lanes, height, width = corner, self.lanes, len(starts), right.shape[1]
        sums = Sums(self, height, width // lanes, lanes)

        def step(at: Size) -> Block:
            xs = [load(left.buffer, index(start + at * left.strides[1])) for start in starts]
            places = [right.at((at, column)) for column in range(0, width, lanes)]
            return sums.step(xs, [load(right.array.buffer, index(place, 1, lanes)) for place in places])

        def edge() -> Block:
            """Through memory, so that this rare code stays short."""
            spare = Buffer("edge", self.dtype, "local", height * width)
            spill = [Store(spare, index(r * width + v * lanes, 1, lanes), x) for r, v, x in sums.values()]

            def vector(row: Size, column: Size) -> Block:
                part = (i + row, j + column), load(spare, index(row * width + column, 1, lanes))
                left_over = self.columns - j - column
                masked = self.put(k.first, [part], holds(left_over - 1, -1, lanes))
                return when([left_over - lanes], lambda: self.put(k.first, [part]), lambda: masked)

            counts = minimum(height, self.rows - i), cdiv(minimum(width, self.columns - j), lanes)
            return allocate([spare], (*spill, *nest("edge", counts, lambda at: vector(at[0], at[1] * lanes))))

        if number is None:
            return sums.around(repeat("k", k.length, step) + edge())
        many = _STRIP if self.streams else _UNROLLED
        trips = k.length // many

        def unrolled(first: Size, count: Size) -> Block:
            return repeat(
                "k", count, lambda t: [s for u in range(many) for s in step((first + t) * many + u)]
            )

        def burst(first: Size, count: Size) -> Block:
            return self.fetch_next(number, first * many // _BURST) + unrolled(first, count)

        steps = blocks("burst", trips, _BURST // many, burst) if self.fetches else unrolled(0, trips)
        steps += when([k.length], lambda: repeat("k", k.length % many, lambda t: step(trips * many + t)))
        parts = [((i + row, j + vector * lanes), x) for row, vector, x in sums.values()]
        whole = [self.rows - i - height, self.columns - j - width]
        return sums.around(steps + when(whole, lambda: self.put(k.first, parts), edge))

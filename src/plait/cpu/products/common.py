"""What the forms of a product share: extents, blocks, operands at edges, and sums in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from plait.base.dtypes import BOOL, FLOATS, DType
from plait.base.sizes import Shape, Size, cdiv, maximum, minimum
from plait.cpu.copies import expand_copy
from plait.cpu.target import LINE, Target
from plait.loops.expr import Buffer, Expr, const, fma, index, load
from plait.loops.ir import Array, Block, Copy, Dot, Store, Window, allocate
from plait.loops.nests import redirect, repeat, when
from plait.loops.substitute import fold, live

THIN = 12  # rows of `a`. Up to here, packing `b` costs more than it saves
LOW = 48  # and up to here, it takes a good part of the time
_NEAR_BYTES = 512


def lanes_of(dot: Dot, target: Target) -> int:
    return min(target.vector_bytes // dot.c.array.buffer.dtype.itemsize, 16)


def reads_columns(target: Target) -> bool:
    """Whether a microkernel does enough with each column of `a` to wait for one that lies far off."""
    return target.vector_bytes >= LINE


def rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def evenly(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks, of about `most` at most, that cover `total`."""
    return rounded(-(-total // -(-total // most)), multiple)


def blocks(name: str, total: Size, size: int, body: Callable[[Size, Size], Block]) -> Block:
    """`body(first, count)` for blocks of `size`, of which the last may be short."""
    exact = isinstance(total, int) and total % size == 0
    return repeat(
        name, cdiv(total, size), lambda i: body(i * size, size if exact else minimum(size, total - i * size))
    )


def row_starts(array: Array, first: Size, rows: int, count: Size) -> list[Size]:
    """Rows past the last repeat it, so that one microkernel serves all and reads nothing beyond."""
    return [array.whole.at((minimum(first + row, count - 1), 0)) for row in range(rows)]


class Product:
    """`m`, `n` and `k` are the tiles' extents; `rows`, `columns` and `depth` the parts that are computed."""

    def __init__(self, dot: Dot, target: Target) -> None:
        self.dot, self.target = dot, target
        self.dtype, self.lanes = dot.c.array.buffer.dtype, lanes_of(dot, target)
        (self.m, self.k), self.n = dot.a.shape, dot.b.shape[1]
        self.rows = self.m if dot.rows is None else minimum(self.m, dot.rows)
        self.columns = self.n if dot.columns is None else minimum(self.n, dot.columns)
        ends = dot.a.array.shape[-1] - dot.a.starts[-1], dot.b.array.shape[-2] - dot.b.starts[-2]
        self.depth = minimum(self.k, maximum(*ends))  # beyond both edges there are only zeros

    def tallest(self, vectors: int) -> int:
        """The most rows of so many vectors whose sums fit in the registers."""
        # For NEON, LLVM loads the numbers of all rows before it uses one.
        spare = 2 if self.target.is_x86 else 8
        return max(min((self.target.registers - spare) // vectors - 1, 8), 1)

    def over_depth(self, size: int, body: Callable[[Size, Size], Block]) -> Block:
        """Like `blocks`, but with at least one, even an empty one: it may have to clear the result."""
        trips = 1 if self.k <= size else maximum(cdiv(self.depth, size), 1)
        exact = isinstance(self.depth, int) and self.depth > 0 and self.depth % size == 0
        return repeat(
            "depth", trips, lambda i: body(i * size, size if exact else minimum(size, self.depth - i * size))
        )

    def copy(self, source: Window, target: Window) -> Block:
        zero = const(0, source.array.buffer.dtype)
        return expand_copy(Copy(source, target, zero, None, self.dot.line), self.target)

    def placed(
        self,
        name: str,
        window: Window,
        needed: Shape,
        dtype: DType,
        body: Callable[[Array], Block],
        axis: int = 1,
    ) -> Block:
        """`body` with the `needed` corner of a window, contiguous along `axis`: in place, if it can be.

        Columns that lie far apart are mostly copied, since a walk across them keeps missing the caches.
        """
        pitch = rounded(window.shape[axis], self.lanes)
        buffer = Buffer(name, dtype, "local", pitch * window.shape[1 - axis])
        spare = Array(buffer, window.shape, (pitch, 1) if axis else (1, pitch))
        contiguous = window.strides[axis] == 1 or window.shape[axis] == 1
        step = window.strides[1]
        near = axis == 1 or (isinstance(step, int) and abs(step) * dtype.itemsize <= _NEAR_BYTES)
        if window.array.buffer.dtype != dtype or not (contiguous and (near or reads_columns(self.target))):
            return allocate([buffer], (*self.copy(window, spare.whole), *body(spare)))
        if not (margins := window.margins_of(needed)):
            return body(window.as_array())
        choice, array = redirect(window, margins, spare, self.dot.line)
        fill = when(margins, tuple, lambda: self.copy(window, spare.whole))
        return allocate([buffer], (*fill, *choice, *body(array)))

    def add(self, x: Expr, y: Expr) -> Expr:
        return x | y if self.dtype == BOOL else x + y

    def multiply_add(self, x: Expr, y: Expr, total: Expr) -> Expr:
        if self.dtype in FLOATS and (self.target.has("fma") or not self.target.is_x86):
            return fma(x, y, total)
        return self.add(x & y if self.dtype == BOOL else x * y, total)

    def put(self, first_k: Size, parts: Sequence[tuple[Shape, Expr]], mask: Expr | None = None) -> Block:
        """Adds vectors to the result at their points, or sets them if no block came before."""
        c = self.dot.c

        def stores(adding: bool) -> Block:
            found: Block = ()
            for point, x in parts:
                at = index(c.at(point), 1, x.lanes)
                value = self.add(fold(load(c.array.buffer, at, mask)), x) if adding else x
                found += live(Store(c.array.buffer, at, value, mask, self.dot.line))
            return found

        return when(
            [] if self.dot.accumulates else [first_k - 1], lambda: stores(True), lambda: stores(False)
        )


class Sums:
    """A block of vectors that stay in registers. Each block of the summed axis starts them from zero."""

    def __init__(self, product: Product, rows: int, columns: int, lanes: int) -> None:
        self.product, self.at = product, index(0, 1, lanes)
        places = [(row, column) for row in range(rows) for column in range(columns)]
        self.buffers = {
            place: Buffer(f"sum{k}", product.dtype, "local", lanes) for k, place in enumerate(places)
        }

    def values(self) -> list[tuple[int, int, Expr]]:
        return [(row, column, load(buffer, self.at)) for (row, column), buffer in self.buffers.items()]

    def step(self, xs: Sequence[Expr], ys: Sequence[Expr]) -> Block:
        product = self.product
        xs, ys = ([x.cast(product.dtype) for x in each] for each in (xs, ys))
        return tuple(
            Store(self.buffers[row, column], self.at, product.multiply_add(xs[row], ys[column], old))
            for row, column, old in self.values()
        )

    def around(self, body: Block) -> Block:
        zeros = [Store(buffer, self.at, const(0, buffer.dtype)) for buffer in self.buffers.values()]
        return allocate(self.buffers.values(), (*zeros, *body))

"""The matrix product. `pl.dot` packs and tiles for the registers, so this only cuts the result into blocks.

The factors and the result pass through hooks, which is how neighbouring operations are fused into it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import plait.lang as pl
from plait.auto.anchors import guess
from plait.base.dtypes import HALVES, DType, wide
from plait.base.sizes import Shape, Size, cdiv, product
from plait.cpu.products.common import LOW, THIN, reads_columns
from plait.cpu.target import Target
from plait.lang.vector import size_vector
from plait.library.batches import Index, Tile, unravel

Loader: TypeAlias = Callable[[Index, Any, Any, Tile], pl.Vector]
"""Gives the tile of a factor at a batch index, a row and a column. Beyond the summed axis it is zero."""

_ENOUGH_PROGRAMS = 16
_SMALLEST_PROGRAM = 1 << 19  # multiply-adds
_HEIGHTS = (1, 2, 4, 8, THIN, 24, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_DEPTHS, _TURN = (8, 16, 32, 64, 128, 256), 16  # a turn along the sum costs as much as this many terms
_NARROWED = 256  # rows up to which a narrower block is cheaper than a lower one, which packs `b` once more
_PACKING_ROWS = 24  # packing a block of `b` takes as long as multiplying this many rows by it


@dataclass(frozen=True, slots=True)
class GemmShape:
    """A `plain` factor is a load that `pl.dot` can do itself, in tiles of any size."""

    batch: Shape
    m: Size
    n: Size
    k: Size
    dtype: DType  # of the factors
    plain: bool
    a_by_rows: bool  # whether the rows of `a` are contiguous
    b_by_rows: bool
    a_by_columns: bool


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int
    once: bool  # whether one tile covers the summed axis
    stages: int = 1


def blocking(shape: GemmShape, target: Target) -> Blocks:
    """Few different answers, since each is a kernel. A block that is larger than the matrix costs little.

    Blocks are tall, since each packs its columns of `b`, and wide only if that is true of `a` too, or if
    they are so low that their time goes into streaming the rows of `b`.
    """
    batch, m, n, k = (guess(size) for size in (product(shape.batch), shape.m, shape.n, shape.k))
    lanes = target.vector_bytes // max(shape.dtype.itemsize, 4)
    contiguous = shape.a_by_rows or (shape.a_by_columns and reads_columns(target))
    in_place = shape.plain and contiguous and shape.dtype not in HALVES
    tallest = 1024 if in_place else 96 if n <= 64 and not shape.plain else 512
    heights = [height for height in _HEIGHTS if height <= tallest]
    rows = min(heights, key=lambda height: -(-m // height) * (height + _PACKING_ROWS * (m > THIN) + 1))
    streams = rows <= THIN or (rows <= LOW and shape.plain and shape.b_by_rows and n * k >= 1 << 20)
    # A thin product reads columns of `b` where they lie, so narrow blocks cost nothing, and share out evenly.
    by_columns = rows <= THIN and in_place and not shape.b_by_rows
    widest = 32 if by_columns else 1024 if streams else 64 if in_place else 256
    columns = next(
        (width for width in (lanes // 2, lanes, 2 * lanes, 32, 64, 128, 256) if n <= width), widest
    )
    columns = min(columns, widest)
    enough = _ENOUGH_PROGRAMS // (4 if streams else 1 if in_place else 2)
    while (programs := batch * -(-m // rows) * -(-n // columns)) < enough:
        if rows * columns * k < 2 * _SMALLEST_PROGRAM:
            break
        if (columns > 64 and (columns >= rows or rows < 128)) or (by_columns and columns > 4):
            columns //= 2
        elif in_place and not streams and columns > 32 and rows <= _NARROWED:
            columns -= 16
        elif rows >= 128 and (columns > 32 or 2 * programs < enough):
            rows //= 2
        else:
            break
    # A computed factor costs its whole tile, beyond the edge too.
    depth = (64 if k <= 64 else 2048) if shape.plain else min(_DEPTHS, key=lambda d: -(-k // d) * (d + _TURN))
    return Blocks(rows, columns, depth, isinstance(shape.k, int) and k <= depth)


def grid(shape: GemmShape, blocks: Blocks) -> Shape:
    return product(shape.batch), cdiv(shape.m, blocks.rows), cdiv(shape.n, blocks.columns)


def gemm(
    shape: GemmShape,
    blocks: Blocks,
    load_a: Loader,
    load_b: Loader,
    finish: Callable[[Index, Any, Any, pl.Vector], None],
) -> None:
    """The body of a kernel with that `grid`. `finish` gets each block of the result, and where it lies."""
    rows, columns, depth, once, stages = blocks
    batch = unravel(pl.program_id(0), shape.batch)
    i, j = pl.program_id(1) * rows, pl.program_id(2) * columns
    zeros = pl.constant((rows, columns), wide(shape.dtype), 0)

    def step(k: Any, acc: pl.Vector) -> pl.Vector:
        return pl.dot(load_a(batch, i, k, (rows, depth)), load_b(batch, k, j, (depth, columns)), acc)

    if once:
        finish(batch, i, j, step(0, zeros))
    else:
        finish(batch, i, j, pl.for_loop(0, size_vector(shape.k), depth, [zeros], stages)(step)[0])

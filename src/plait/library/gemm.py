"""The matrix product. `pl.dot` packs and tiles for the registers, so this only cuts the result into blocks.

The factors and the result pass through hooks, which is how neighbouring operations are fused into it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import plait.lang as pl
from plait.auto.anchors import guess
from plait.base.dtypes import F32, HALVES, DType
from plait.base.sizes import Shape, Size, cdiv, product
from plait.cpu.target import Target
from plait.lang.vector import size_vector
from plait.library.batches import Index, Tile, unravel

Loader: TypeAlias = Callable[[Index, Any, Any, Tile], pl.Vector]
"""Gives the tile of a factor at a batch index, a row and a column. Beyond the summed axis it is zero."""

_ENOUGH_PROGRAMS = 8
_HEIGHTS = (1, 2, 4, 8, 12, 24, 64, 128, 256, 512)


@dataclass(frozen=True, slots=True)
class GemmShape:
    batch: Shape
    m: Size
    n: Size
    k: Size
    dtype: DType  # of the factors


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int


def blocking(shape: GemmShape, target: Target) -> Blocks:
    """Few different answers, since each is a kernel. A block that is larger than the matrix costs little."""
    batch, m, n, k = (guess(size) for size in (product(shape.batch), shape.m, shape.n, shape.k))
    rows = next((height for height in _HEIGHTS if m <= height), _HEIGHTS[-1])
    widest = 1024 // max(shape.dtype.itemsize, 4) * (2 if rows <= 12 else 1)
    columns = next((width for width in (4, 16, 32, 64, 128) if n <= width), widest)
    while batch * -(-m // rows) * -(-n // columns) < _ENOUGH_PROGRAMS and rows * columns * k > 1 << 19:
        if columns > 64 and (columns >= rows or rows <= 64):
            columns //= 2
        elif rows > 64:
            rows //= 2
        else:
            break
    return Blocks(rows, columns, 64 if k <= 64 else 2048 if min(rows, columns) <= 4 or rows <= 12 else 256)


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
    rows, columns, depth = blocks
    batch = unravel(pl.program_id(0), shape.batch)
    i, j = pl.program_id(1) * rows, pl.program_id(2) * columns
    zeros = pl.constant((rows, columns), F32 if shape.dtype in HALVES else shape.dtype, 0)

    def step(k: Any, acc: pl.Vector) -> pl.Vector:
        return pl.dot(load_a(batch, i, k, (rows, depth)), load_b(batch, k, j, (depth, columns)), acc)

    if isinstance(shape.k, int) and shape.k <= depth:
        finish(batch, i, j, step(0, zeros))
    else:
        finish(batch, i, j, pl.for_loop(0, size_vector(shape.k), depth, [zeros])(step)[0])

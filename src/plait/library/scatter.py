"""Stores at indices that are data. Each program has columns of its own, and takes the indices in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import plait.lang as pl
from plait.auto.anchors import guess
from plait.auto.tiling import covering
from plait.base.dtypes import I64
from plait.base.sizes import Size, Symbol, cdiv, product
from plait.base.source import without_lines
from plait.graph.ir import Node, Scatter, strides_of
from plait.lang.arguments import Argument
from plait.lang.recording import trace_kernel
from plait.lang.tracer import SIZE_LIMIT
from plait.library.batches import unravel
from plait.tiles.ir import TileKernel

_WIDEST = 256


def _position(index: Any, extent: Any) -> Any:
    """No valid one has the top bits set, and without them the store need not clamp its offset."""
    index = index.astype(I64)
    return np.where(index < 0, index + extent, index) & ((1 << 62) - 1)


def scatter_kernel(routine: Scatter, arrays: Sequence[Node]) -> tuple[TileKernel, tuple[Size, ...]]:
    """The kernel for the indices, the values and the target, whatever their sizes are, and those sizes."""
    sizes: dict[Symbol, Size] = {}

    def general(value: Size, low: int) -> Size:
        sizes[symbol := Symbol(f"n{len(sizes)}", low, SIZE_LIMIT)] = value
        return symbol.size

    def argument(node: Node, shape: Sequence[Size], order: Sequence[int]) -> Argument:
        *outer, last = (strides_of(node)[axis] for axis in order)
        strides = (
            *[general(s, -SIZE_LIMIT) for s in outer],
            last if last == 1 else general(last, -SIZE_LIMIT),
        )
        return Argument(next(names), node.dtype, tuple(shape), strides, writable=node is target)

    names = (f"array{k}" for k in range(len(arrays)))
    indices, (values, *flags, target) = arrays[: len(routine.axes)], arrays[len(routine.axes) :]
    order = [*routine.axes, *[axis for axis in range(len(target.shape)) if axis not in routine.axes]]
    count, extents = general(values.shape[0], 0), [general(target.shape[axis], 1) for axis in order]
    row = extents[len(indices) :]
    arguments = [
        *[argument(index, [count], [0]) for index in indices],
        argument(values, [count, *row], range(len(values.shape))),
        *[Argument(next(names), flag.dtype, (), ()) for flag in flags],
        argument(target, extents, order),
    ]
    tile = tuple(min(covering(guess(n)), _WIDEST) for n in values.shape[1:][-1:])
    grid = (product(row[:-1]), cdiv(row[-1], tile[0])) if row else (1,)

    def body(*buffers: pl.Buffer) -> None:
        picks, (source, *stops, out) = buffers[: len(indices)], buffers[len(indices) :]
        place = (*unravel(pl.program_id(0), tuple(row[:-1])), pl.program_id(1) * tile[0]) if row else ()

        def step(k: Any) -> None:
            at = (*map(_position, [pl.load(pick, (k,), ()) for pick in picks], out.shape), *place)
            value = pl.load(source, (k, *place), tile)
            if routine.ufunc is not None:
                value = getattr(np, routine.ufunc)(pl.load(out, at, tile), value).astype(out.dtype)
            pl.store(out, at, value)

        def run() -> None:
            pl.for_loop(0, source.shape[0])(step)

        if stops:
            pl.cond(~pl.load(stops[0], (), ()), run)
        else:
            run()

    with without_lines():
        return trace_kernel(body, arguments, grid, sizes=tuple(sizes)), tuple(sizes.values())

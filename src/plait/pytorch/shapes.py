"""Rows for views, copies, joins, new tensors and indexing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from plait.base.dtypes import F64, FLOATS, I32, I64
from plait.base.sizes import Size
from plait.graph import ir
from plait.pytorch.metadata import Unsupported
from plait.pytorch.table import TABLE, Op, axis_of, known, row
from plait.trace import Traced


@row("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims alias detach")
def reshape(op: Op, x: Any, *how: Any) -> Any:
    return op.reshaped(x, op.shape)


@row("clone lift_fresh_copy expand")
def same(op: Op, x: Any, *how: Any, **options: Any) -> Any:
    return x


@row("_to_copy")
def to_copy(op: Op, x: Any, **options: Any) -> Any:
    _not_pinned(options)
    if x.dtype in FLOATS and op.dtype.kind in "iu" and op.dtype.itemsize < 4:
        return op.cast(x, I64)  # so that negative numbers wrap, as they do in PyTorch
    return x


TABLE[torch.ops.prims.convert_element_type.default] = lambda op, x, dtype: to_copy(op, x)
row("copy")(lambda op, x, source, non_blocking=False: to_copy(op, source))


@row("permute")
def permute(op: Op, x: Any, dims: Sequence[int]) -> Any:
    order = tuple(axis_of(x, dim) for dim in dims)
    return op.emit(ir.Transpose(order), x, [x.extents[axis] for axis in order])


@row("transpose.int t")
def transpose(op: Op, x: Any, first: int = 0, second: int = -1) -> Any:
    i, j = axis_of(x, first), axis_of(x, second)
    return permute(op, x, [j if axis == i else i if axis == j else axis for axis in range(x.ndim)])


def _position(op: Op, index: Any, extent: Size) -> Any:
    """An index that may count from the end."""
    if isinstance(index, Traced):
        raise Unsupported("it has an index that depends on the data")
    return index if op.at_most(0, index) else index + extent


def _start(op: Op, start: Any, extent: Size) -> Size:
    start = 0 if start is None else _position(op, start, extent)
    return 0 if not op.at_most(0, start) else start if op.at_most(start, extent) else extent


@row("slice.Tensor")
def slice_(op: Op, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    axis = axis_of(x, dim)
    return op.sliced(x, axis, _start(op, start, x.extents[axis]), op.shape[axis], known(step))


@row("select.int")
def select(op: Op, x: Any, dim: int, index: Any) -> Any:
    axis = axis_of(x, dim)
    return op.reshaped(op.sliced(x, axis, _position(op, index, x.extents[axis]), 1), op.shape)


@row("split.Tensor split_with_sizes")
def split(op: Op, x: Any, sizes: Any, dim: int = 0) -> Any:
    axis = axis_of(x, dim)
    starts = accumulate(sizes if isinstance(sizes, list) else [sizes] * len(op.results), initial=0)
    return [
        part and op.sliced(x, axis, at, part.shape[axis])
        for part, at in zip(op.results, starts, strict=False)
    ]


@row("unbind.int")
def unbind(op: Op, x: Any, dim: int = 0) -> Any:
    return [part and select(op, x, dim, index) for index, part in enumerate(op.results)]


@row("flip")
def flip(op: Op, x: Any, dims: Sequence[int]) -> Any:
    for axis in [axis_of(x, dim) for dim in dims] if x.ndim else ():
        x = op.sliced(x, axis, x.extents[axis] - 1, x.extents[axis], -1)
    return x


@row("repeat")
def repeat(op: Op, x: Any, counts: Sequence[Size]) -> Any:
    extents = (1,) * (len(counts) - x.ndim) + x.extents
    x = op.reshaped(x, [n for extent in extents for n in (1, extent)])
    return op.reshaped(
        op.stretched(x, [n for pair in zip(counts, extents, strict=True) for n in pair]), op.shape
    )


@row("cat")
def cat(op: Op, pieces: Sequence[Any], dim: int = 0) -> Any:
    """An empty vector may stand among pieces of any shape."""
    return np.concatenate([op.cast(x, op.dtype) for x in pieces if 0 not in x.extents], known(dim))


@row("stack")
def stack(op: Op, pieces: Sequence[Any], dim: int = 0) -> Any:
    return np.stack([op.cast(x, op.dtype) for x in pieces], known(dim))


def _spliced(op: Op, x: Any, axis: int, start: Size, part: Any) -> Any:
    end = start + part.extents[axis]

    def kept(first: Size, last: Size) -> list[Any]:
        if op.at_most(first + 1, last):
            return [op.sliced(x, axis, first, last - first)]
        op.equate(first, last)
        return []

    return cat(op, [*kept(0, start), part, *kept(end, x.extents[axis])], axis)


@row("slice_scatter")
def slice_scatter(
    op: Op, x: Any, part: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    axis = axis_of(x, dim)
    start, count = _start(op, start, x.extents[axis]), part.extents[axis]
    if known(step) != 1 and count not in (0, 1):
        length = (count - 1) * step + 1
        hit = op.along(op.positions(length) % step == 0, axis, x.ndim)
        spread = op.sliced(np.repeat(op.cast(part, x.dtype), step, axis), axis, 0, length)
        part = np.where(hit, spread, op.sliced(x, axis, start, length))
    return _spliced(op, x, axis, start, part)


@row("select_scatter")
def select_scatter(op: Op, x: Any, part: Any, dim: int, index: Any) -> Any:
    axis = axis_of(x, dim)
    part = op.reshaped(part, (*part.extents[:axis], 1, *part.extents[axis:]))
    return _spliced(op, x, axis, _position(op, index, x.extents[axis]), part)


@row("constant_pad_nd")
def pad(op: Op, x: Any, widths: Sequence[Any], value: Any = 0) -> Any:
    """A negative width cuts."""
    if 0 in x.extents:
        return op.cast(value, x.dtype)
    for k in range(len(widths) // 2):
        axis, before, after = x.ndim - 1 - k, known(widths[2 * k]), known(widths[2 * k + 1])
        x = op.sliced(x, axis, max(-before, 0), x.extents[axis] + min(before, 0) + min(after, 0))
        shapes = [(*x.extents[:axis], max(n, 0), *x.extents[axis + 1 :]) for n in (before, after)]
        first, last = (op.stretched(op.cast(value, x.dtype), shape) for shape in shapes)
        x = cat(op, [first, x, last], axis)
    return x


def _not_pinned(options: dict[str, Any]) -> None:
    if options.get("pin_memory"):
        raise Unsupported("its result is pinned")


def _filled(value: Any, op: Op, *args: Any, **options: Any) -> Any:
    """Without a `value` of the operation's own, that is its last argument."""
    _not_pinned(options)
    return op.cast(args[-1] if value is None else value, op.dtype)


row("zeros zeros_like new_zeros")(partial(_filled, 0))
row("ones ones_like new_ones")(partial(_filled, 1))
row("full full_like new_full scalar_tensor fill.Scalar fill.Tensor")(partial(_filled, None))


@row("arange arange.start arange.start_step")
def arange(op: Op, *bounds: Any, **options: Any) -> Any:
    _not_pinned(options)
    dtype = F64 if op.dtype in FLOATS else I64
    positions = op.cast(op.positions(op.shape[0]), dtype)
    positions = positions * op.cast(bounds[2], dtype) if len(bounds) == 3 else positions
    return positions + op.cast(bounds[0], dtype) if len(bounds) > 1 else positions


def _triangle(keeps: np.ufunc, op: Op, x: Any, diagonal: Any = 0) -> Any:
    rows, columns = (op.positions(extent) for extent in x.extents[-2:])
    return np.where(keeps(columns - rows[:, None], op.cast(diagonal, I64)), x, op.cast(0, x.dtype))


row("tril")(partial(_triangle, np.less_equal))
row("triu")(partial(_triangle, np.greater_equal))


def _from_the_start(op: Op, index: Any) -> Any:
    """For an operation to which a negative index is out of range."""
    op.leave_if(index < 0)
    return index


@row("embedding")
def embedding(op: Op, weight: Any, index: Any, *for_gradients: Any) -> Any:
    return np.take(weight, _from_the_start(op, index), 0)


@row("index_select")
def index_select(op: Op, x: Any, dim: int, index: Any) -> Any:
    taken = np.take(op.reshaped(x, x.extents or (1,)), _from_the_start(op, index), axis_of(x, dim))
    return op.reshaped(taken, op.shape)


@row("gather")
def gather(op: Op, x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    """Along the other axes, the index may be shorter than the tensor."""
    x, index = (op.reshaped(each, each.extents or (1,)) for each in (x, index))
    for axis, extent in enumerate(index.extents):
        x = x if axis == axis_of(x, dim) else op.sliced(x, axis, 0, extent)
    return op.reshaped(np.take_along_axis(x, _from_the_start(op, index), axis_of(x, dim)), op.shape)


@row("index.Tensor")
def index_(op: Op, x: Any, indices: Sequence[Any]) -> Any:
    if any(index is not None and index.dtype not in (I32, I64) for index in indices):
        raise Unsupported("it has a mask")
    return x[tuple(slice(None) if index is None else index for index in indices)]

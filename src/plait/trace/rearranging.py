"""Functions that copy elements to other places: padding, rolling, tiling, triangles and diagonals."""

from __future__ import annotations

import operator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from plait.base.dtypes import I32, I64
from plait.base.sizes import Size, dense_strides
from plait.graph import ir
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.assumptions import typical
from plait.trace.dispatch import RULES, map_nested, nested, rule, unfused
from plait.trace.number import as_size, is_traced, pinned
from plait.trace.views import view_of
from plait.trace.writes import assigned

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean}
_MODES = ("constant", "empty", "edge", "reflect", "symmetric", "wrap", *_STATISTICS)


def fresh(result: Any, order: layout.Order | None = None) -> Traced:
    """The same values in memory of their own."""
    return Traced(result.tracer, result.node, dense_strides(result.extents, order))


def along(array: Any, axis: int, *bounds: Any) -> Any:
    return array[(*[slice(None)] * axis, slice(*bounds))]


def _stretched(array: Any, axis: int, count: Any) -> Any:
    return np.broadcast_to(array, (*array.shape[:axis], count, *array.shape[axis + 1 :]))


@rule(np.roll)
def roll(tracer: Tracer, a: Any, shift: Any, axis: Any = None) -> Traced:
    array: Any = tracer.lift(a)
    shift, axis = pinned(shift), pinned(axis)
    if axis is None:
        return fresh(roll(tracer, array.ravel(), shift, 0).reshape(array.shape))
    np.roll(array.dummy(), shift, axis)
    rolled, shifts = array, [0] * array.ndim
    for step, at in np.broadcast(shift, normalize_axis_tuple(axis, array.ndim, allow_duplicate=True)):
        shifts[at] += int(step)
    for at, (step, extent) in enumerate(zip(shifts, array.extents, strict=True)):
        if not tracer.assume.at_most(abs(step), extent):
            step %= operator.index(array.shape[at]) or 1
        if step:
            rolled = np.concatenate([along(rolled, at, -step, None), along(rolled, at, -step)], at)
    return fresh(rolled, layout.named_order("K", array.layout))


@rule(np.tile)
def tile(tracer: Tracer, A: Any, reps: Any) -> Traced:
    counts = tuple(reps) if np.iterable(reps) else (reps,)
    array: Any = tracer.lift(A)
    array = array[(None,) * (len(counts) - array.ndim) + (...,)]
    if all(as_size(count) == 1 for count in counts):
        return fresh(array, layout.named_order("K", array.layout))
    if not all(tracer.assume.at_most(0, as_size(count)) for count in counts):
        raise ValueError("negative dimensions are not allowed")
    pairs = list(zip((1,) * (array.ndim - len(counts)) + counts, array.shape, strict=True))
    copies = np.broadcast_to(array[(None, slice(None)) * array.ndim], [n for pair in pairs for n in pair])
    return fresh(copies.reshape([count * extent for count, extent in pairs]))


def _pairs(tracer: Tracer, values: Any, ndim: int) -> list[Any]:
    """A value for each end of each axis."""
    table = RULES[np.array](tracer, values) if any(map(is_traced, nested(values))) else values
    return [tuple(row) for row in np.broadcast_to(table, (ndim, 2))]


def _continuation(array: Any, axis: int, count: int, mode: str, odd: bool) -> Any:
    """The `count` elements that follow the end of an axis."""
    tracer, extent = array.tracer, array.extents[axis]
    if mode == "edge" or extent == 1:
        return _stretched(along(array, axis, -1, None), axis, count)
    skip = int(mode == "reflect")
    period = array if mode == "wrap" else along(array, axis, -1 - skip, None, -1)
    if odd:
        period = (2 * along(array, axis, -1, None) - period).astype(array.dtype)
    if not tracer.assume.at_most(count, period.extents[axis]):
        if mode != "wrap":
            period = np.concatenate([period, along(array, axis, skip, None)], axis)
        times = -(-count // operator.index(period.shape[axis]))
        period = tile(tracer, period, [times if at == axis else 1 for at in range(array.ndim)])
    return along(period, axis, count)


def _margin(array: Any, axis: int, count: int, mode: str, option: Any) -> Any:
    """The padding at the end of an axis. `option` is that end's part of the mode's keyword."""
    tracer = array.tracer
    if mode == "constant":
        value = Traced(tracer, assigned(tracer, option, array.dtype, ()), ())
        return np.broadcast_to(value, (*array.shape[:axis], count, *array.shape[axis + 1 :]))
    if mode not in _STATISTICS:
        return _continuation(array, axis, count, mode, bool(option))
    sample = array if option is None else along(array, axis, -round(option) or array.shape[axis], None)
    value = _STATISTICS[mode](sample, axis, keepdims=True)
    return _stretched((value.round() if array.dtype.kind in "iu" else value).astype(array.dtype), axis, count)


def _widths(pad_width: Any, ndim: int) -> list[tuple[int, int]]:
    if isinstance(pad_width, dict):
        by_axis = {axis % ndim: width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(ndim)]
    return [(int(before), int(after)) for before, after in np.broadcast_to(pad_width, (ndim, 2))]


@rule(np.pad)
def pad(tracer: Tracer, array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    unusual = partial(RULES["library"], tracer, np.pad, array, pad_width, mode, **options)
    if callable(mode):
        raise unfused("np.pad with a function for its mode")
    if mode not in _MODES:
        return unusual()
    x: Any = tracer.lift(array)
    constant = options.pop("constant_values", 0) if mode == "constant" else 0
    pad_width, options = pinned(pad_width), pinned(options)
    np.pad(x.dummy(tuple(int(n != 0) for n in x.extents)), map_nested(_narrow, pad_width), mode, **options)
    widths, odd = _widths(pad_width, x.ndim), options.get("reflect_type") == "odd"
    for pair, extent in zip(widths, x.extents, strict=True):
        if odd and extent != 1 and not tracer.assume.at_most(max(pair), extent - (mode == "reflect")):
            return unusual()
    mode = "constant" if mode == "empty" or 0 in x.extents else mode
    ends = _pairs(tracer, options.get("stat_length") if mode in _STATISTICS else odd or constant, x.ndim)
    padded = x
    for axis, ((before, after), (first, last)) in enumerate(zip(widths, ends, strict=True)):
        left = [np.flip(_margin(np.flip(padded, axis), axis, before, mode, first), axis)] if before else []
        right = [_margin(padded, axis, after, mode, last)] if after else []
        padded = np.concatenate([*left, padded, *right], axis)
    return fresh(padded, layout.named_order("A", x.layout))


def _narrow(width: Any) -> Any:
    """A width that NumPy takes or rejects as it does this one."""
    return np.minimum(width, 1) if type(width) is np.ndarray else min(width, type(width)(1))


def _count_up(tracer: Tracer, extent: Size) -> Any:
    """0, 1, 2 and so on."""
    if not isinstance(extent, int):
        return tracer.host_array(np.arange, (extent,), I64, (1,))
    return tracer.lift(np.arange(extent, dtype=I32 if extent < 2**30 else I64))


def _offsets(tracer: Tracer, rows: Size, columns: Size) -> Any:
    """The number of each element's diagonal."""
    return _count_up(tracer, columns) - _count_up(tracer, rows)[:, None]


def _triangle(compare: Any, function: Any, tracer: Tracer, m: Any, k: Any = 0) -> Any:
    array, k = tracer.lift(m), pinned(k)
    function(array.dummy(), k)
    rows, columns = (array.extents * 2)[-2:]
    return np.where(
        compare(_offsets(tracer, rows, columns), operator.index(k)), array, np.zeros((), array.dtype)
    )


rule(np.tril)(partial(_triangle, operator.le, np.tril))
rule(np.triu)(partial(_triangle, operator.ge, np.triu))


@rule(np.diagonal, "ndarray.diagonal")
def diagonal(tracer: Tracer, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    array: Any = tracer.lift(a)
    array.dummy().diagonal(*pinned((offset, axis1, axis2)))
    offset = operator.index(offset)
    corner: Any = np.moveaxis(array, pinned((axis1, axis2)), (-2, -1))[
        ..., max(-offset, 0) :, max(offset, 0) :
    ]
    side = corner.shape[-2 if tracer.assume.at_most(*corner.extents[-2:]) else -1]
    view = np.einsum("...ii->...i", corner[..., :side, :side])
    return np.broadcast_to(view, view.shape)  # read-only, as NumPy's is


@rule(np.trace, "ndarray.trace")
def trace(
    tracer: Tracer,
    a: Any,
    offset: Any = 0,
    axis1: Any = 0,
    axis2: Any = 1,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    return diagonal(tracer, a, offset, axis1, axis2).sum(-1, dtype, out)


rule(np.linalg.diagonal)(lambda tracer, x, *, offset=0: diagonal(tracer, x, offset, -2, -1))
rule(np.linalg.trace)(lambda tracer, x, *, offset=0, dtype=None: trace(tracer, x, offset, -2, -1, dtype))


@rule(np.diag)
def diag(tracer: Tracer, v: Any, k: Any = 0) -> Any:
    array, k = tracer.lift(v), operator.index(k)
    if array.ndim != 1:
        np.diag(array.dummy())
        return diagonal(tracer, array, k)
    row = pad(tracer, array, (max(k, 0), max(-k, 0)))
    return np.where(_offsets(tracer, *row.extents * 2) == k, row, np.zeros((), array.dtype))


@rule(np.diagflat)
def diagflat(tracer: Tracer, v: Any, k: Any = 0) -> Any:
    return diag(tracer, tracer.lift(v).ravel(), k)


def _windows(array: Any, how: tuple[Any, Any]) -> Any:
    return sliding_window_view(array, *how)


@rule(sliding_window_view)
def windows(
    tracer: Tracer,
    x: Any,
    window_shape: Any,
    axis: Any = None,
    *,
    subok: bool = False,
    writeable: bool = False,
) -> Traced:
    """Rows of n + 1, cut from n elements that repeat without end, each start one element later."""
    array, window_shape, axis = tracer.shared(x), pinned(window_shape), pinned(axis)
    if writeable:
        raise unfused("a writeable sliding_window_view")
    sliding_window_view(np.broadcast_to(0, [*map(typical, array.extents)]), window_shape, axis)
    axes = range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim, allow_duplicate=True)
    view: Any = Traced(tracer, array.first, dense_strides(array.extents))
    for at, width in zip(axes, np.ravel(window_shape).tolist(), strict=True):
        *rest, n = (view := np.moveaxis(view, at, -1)).shape
        if not width or not tracer.assume.at_most(width, as_size(n)):
            raise unfused("an empty sliding window")
        endless = np.broadcast_to(view[..., None, :], (*rest, width + 1, n)).reshape(*rest, (width + 1) * n)
        rows = endless[..., : width * (n + 1)].reshape(*rest, width, n + 1)
        view = np.moveaxis(rows[..., : n - width + 1], -1, at)
    strides = (*array.element_strides, *[array.element_strides[at] for at in axes])
    node = tracer.emit(ir.Broadcast(), (view.node,), view.extents, view.dtype)  # its elements share memory
    view = view_of(array, node, strides, _windows, (window_shape, axis))
    view.writeable = False
    result: Traced = view
    return result

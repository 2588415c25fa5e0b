"""`searchsorted`, `digitize` and `interp`, as comparisons, or as a binary search over gathers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from plait.auto.anchors import SMALL, elements
from plait.base.dtypes import F64, FLOATS, I64
from plait.base.sizes import dense_strides
from plait.trace.array import Traced
from plait.trace.dispatch import RULES, rule
from plait.trace.elementwise import example, fill
from plait.trace.gathers import forbid, gathered, require_whole_graph
from plait.trace.number import pinned

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_COMPARED = 24  # up to here, comparing with every entry costs less than the gathers of a search


def _is_searchable(table: Traced) -> bool:
    """The steps of a search are written out, so their number must be known."""
    return table.ndim == 1 and isinstance(table.extents[0], int) and table.extents[0] > 0


def _is_unsorted(table: Any) -> bool:
    """What NumPy finds in a constant table that is out of order depends on its own way of searching."""
    return type(table) is np.ndarray and table.ndim == 1 and not np.array_equal(table, np.sort(table), True)


def _require_sorted(given: Any, table: Any, values: Traced) -> None:
    """The same for a traced table, unless going through it would take much longer than the search."""
    if (
        type(given) is Traced
        and table.tracer.whole_graph
        and len(table) <= max(elements(values.extents), SMALL)
    ):
        disorder: Any = ~(table[:-1] <= table[1:]) & ~np.isnan(table[1:])
        forbid(table.tracer, disorder.node, "a table that is searched is not sorted", ValueError)


def _entry(table: Traced, at: Any) -> Any:
    """`table[at]`, for positions that are within it."""
    if not isinstance(at, Traced):
        return table[at]
    node = gathered(table.tracer, table.node, [at.node], at.extents)
    return Traced(table.tracer, node, at.element_strides, not at.ndim)


def _packed(tracer: Tracer, value: Any, like: Traced) -> Traced:
    """In C order, and a scalar if it has no axes."""
    node = fill(tracer, tracer.lift(value).node, like.extents)
    return Traced(tracer, node, dense_strides(like.extents), not like.ndim)


def _count(table: Traced, x: Any, *, equal: bool, nan: bool = True) -> Any:
    """How many entries of a sorted table are less than `x`, or also `equal`. With `nan`, NaN is last."""
    nan = nan and table.dtype in FLOATS

    def counts(entry: Any) -> Any:
        if equal:
            return (entry <= x) | np.isnan(x) if nan else entry <= x
        return ~(entry >= x) & ~np.isnan(entry) if nan else entry < x

    if (length := len(table)) <= _COMPARED:
        whole = np.dtype(f"i{max(table.dtype.itemsize, 4)}")  # as wide as the comparisons
        total: Any = sum(counts(table[k]).astype(whole) for k in range(length))
        return total.astype(I64)
    first: Any = 0
    while length > 1:
        middle = first + length // 2
        first = np.where(counts(_entry(table, middle)), middle, first)
        length -= length // 2
    return first + counts(_entry(table, first))


@rule(np.searchsorted, "ndarray.searchsorted")
def searchsorted(tracer: Tracer, a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    table, values = tracer.lift(a), tracer.lift(v)
    np.searchsorted(table.dummy(), values.dummy(), side)
    if sorter is not None or not _is_searchable(table) or _is_unsorted(a):
        return RULES["library"](tracer, np.searchsorted, a, v, side, sorter)
    dtype = tracer.supported(np.promote_types(table.dtype, values.dtype))
    _require_sorted(a, table, values)
    right = np.searchsorted([0], 0, side) == 1
    return _packed(tracer, _count(table.astype(dtype), values.astype(dtype), equal=bool(right)), values)


@rule(np.digitize)
def digitize(tracer: Tracer, x: Any, bins: Any, right: Any = False) -> Any:
    values, edges = tracer.lift(x), tracer.lift(bins)
    if not _is_searchable(edges):
        return RULES["library"](tracer, np.digitize, x, bins, right)
    side = "left" if pinned(right) else "right"
    if type(bins) is np.ndarray:
        np.digitize(0, bins)  # raises unless they are monotonic
        if not np.isnan(bins).any() and bins[0] <= bins[-1]:
            return searchsorted(tracer, bins, values, side)
    require_whole_graph(tracer, "np.digitize with bins that are not constant and rising")
    # The first edge that differs from the very first tells the direction.
    wide: Any = edges.astype(F64)
    differs = (wide != wide[0]) & (len(edges) > 1)
    falls = differs.any() & ~(wide[0] < _entry(wide, differs.argmax()))
    disorder = np.where(falls, wide[:-1] < wide[1:], wide[:-1] > wide[1:])
    forbid(
        tracer, tracer.lift(disorder).node, "bins must be monotonically increasing or decreasing", ValueError
    )
    found = searchsorted(tracer, np.where(falls, edges[::-1], edges), values, side)
    return _packed(tracer, np.where(falls, len(edges) - found, found), values)


@rule(np.interp)
def interp(
    tracer: Tracer, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    values, xs, ys = (tracer.lift(each) for each in (x, xp, fp))
    ends = [None if end is None else tracer.lift(end) for end in (left, right)]
    usual = period is None and all(end is None or not end.ndim for end in ends)
    if not (usual and _is_searchable(xs) and xs.extents == ys.extents) or _is_unsorted(xp):
        return RULES["library"](tracer, np.interp, x, xp, fp, left, right, period)
    np.interp(*map(example, (values, xs, ys)))
    _require_sorted(xp, xs, values)
    at: Any = values.astype(F64)
    xs, ys = xs.astype(F64), ys.astype(F64)
    low, high = (ys[k] if end is None else end.astype(F64) for k, end in zip((0, -1), ends, strict=True))
    inside = ys[0] if len(xs) == 1 else np.where(np.isnan(at), at, _between(at, xs, ys))
    return _packed(tracer, np.where(at < xs[0], low, np.where(at > xs[-1], high, inside)), values)


def _between(x: Any, xs: Traced, ys: Traced) -> Any:
    """NumPy's formula, with its second and third try where an infinity makes the first give NaN."""
    k = _count(xs[1:-1], x, equal=True, nan=False) if len(xs) > 2 else 0
    x0, x1, y0, y1 = (_entry(table, k) for table in (xs[:-1], xs[1:], ys[:-1], ys[1:]))
    slope = (y1 - y0) / (x1 - x0)
    first, second = slope * (x - x0) + y0, slope * (x - x1) + y1
    y = np.where(np.isnan(first), np.where(np.isnan(second) & (y0 == y1), y0, second), first)
    return np.where(x == xs[-1], ys[-1], np.where(x == x0, y0, y))

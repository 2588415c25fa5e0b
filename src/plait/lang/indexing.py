"""Indexing a tile with run-time scalars, as in `tile[i]` and `tile[:, k : k + 4]`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from plait.base.dtypes import I64
from plait.base.errors import ShapeError, TraceError
from plait.base.sizes import Size, Symbol, at_most
from plait.graph.ir import Constant, Map, Node, SizeValue
from plait.lang.memory import scalar_integer
from plait.lang.tracer import InspectionError, KernelTracer, active
from plait.lang.values import constant, constant_int
from plait.lang.vector import FUNCTIONS, Vector, node_of, size_of, slice_bounds, wrap
from plait.tiles import ir

_RING: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}
_DEEPEST = 6


class RangeError(ShapeError, IndexError):
    """A run-time index that is outside its tile."""


def _require_order(tracer: KernelTracer, values: Sequence[Any], problem: str) -> None:
    """That none of the values is greater than the next."""
    failed = None
    for low, high in pairwise(values):
        first, second = size_of(low), size_of(high)
        if first is None or second is None or not at_most(first, second):
            failed = low > high if failed is None else failed | (low > high)
    if failed is not None:
        remedy = "Keep it within the tile, as with np.clip. Only a buffer has a `fill` beyond its edges."
        tracer.require(node_of(failed), RangeError(problem, tracer.line, remedy))


def _polynomial(node: Node, unknowns: dict[Node, Size], depth: int = _DEEPEST) -> Size:
    """An integer scalar, in terms of the values that it is a sum or a product of."""
    match node.op:
        case Constant():
            return int(node.op.value(node.dtype))
        case SizeValue(size):
            return size
        case Map(name) if name in _RING and depth:
            return _RING[name](*[_polynomial(arg, unknowns, depth - 1) for arg in node.args])
    return unknowns.setdefault(node, Symbol(f"unknown{len(unknowns)}", None).size)


def _length(start: Vector, stop: Vector) -> int | None:
    """`stop - start`, if it is constant. Eager cannot tell, and relies on the trace that it makes first."""
    try:
        return int(stop) - int(start)
    except InspectionError:
        unknowns: dict[Node, Size] = {}
        length = _polynomial(node_of(stop), unknowns) - _polynomial(node_of(start), unknowns)
        return length if isinstance(length, int) else None


def _span(tracer: KernelTracer, part: slice, extent: int, where: str) -> tuple[Vector, int, slice]:
    """A slice's start and length, and how to step through that much."""
    step = 1 if part.step is None else constant_int(tracer, part.step, "the step of a slice")
    length = None
    if step > 0 and isinstance(part.start, Vector) and isinstance(part.stop, Vector):
        start, stop = (scalar_integer(tracer, x, "a bound of a slice") for x in (part.start, part.stop))
        length = _length(start, stop)
    if length is None:
        raise TraceError(
            "a tile's shape must be constant, but the length of this slice is known only at run time",
            tracer.line,
            "Write tile[i : i + 4], with a constant length and a positive step, or mask with np.where.",
        )
    _require_order(tracer, (0, start, stop, extent), f"a slice reaches outside {where}")
    return start, max(0, min(length, extent)), slice(None, None, step)


def _getitem(tile: Vector, parts: tuple[Any, ...]) -> Vector:
    """Picks a window along the axes that have run-time indices, and leaves the rest to the usual rule."""
    tracer = active("a tile")
    late = [any(isinstance(bound, Vector) for bound in slice_bounds(part)) for part in parts]
    rest = [
        (slice(None) if isinstance(p, slice) else 0) if k else p for p, k in zip(parts, late, strict=True)
    ]
    np.broadcast_to(0, [n or 1 for n in tile.shape])[tuple(rest)]  # for NumPy's own errors
    covered = [int(part is not None and part is not Ellipsis) for part in parts]
    covered = [tile.ndim - sum(covered) if p is Ellipsis else n for p, n in zip(parts, covered, strict=True)]
    starts: list[Node] = [tracer.size_node(0)] * tile.ndim
    shape = list(tile.shape)
    for k in np.flatnonzero(late):
        extent = shape[axis := sum(covered[:k])]
        where = f"axis {axis} of a tile, whose extent is {extent}"
        if isinstance(parts[k], slice):
            start, shape[axis], rest[k] = _span(tracer, parts[k], extent, where)
        else:
            index = scalar_integer(tracer, parts[k], "an index")
            _require_order(tracer, (-extent, index, extent - 1), f"an index is outside {where}")
            start, shape[axis] = (index if index.dtype == I64 else index.astype(I64)) % (extent or 1), 1
        starts[axis] = tracer.cast(node_of(start), I64)
    if 0 in tile.shape or 0 in shape:
        return constant(shape, tile.dtype, 0)[tuple(rest)]
    result = tracer.leaf(tuple(shape), tile.dtype)
    tracer.add(ir.Pick(result, node_of(tile), tuple(starts), tracer.line))
    return wrap(tracer, result)[tuple(rest)]


FUNCTIONS[operator.getitem] = _getitem

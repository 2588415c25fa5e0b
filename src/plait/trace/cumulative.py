"""Running sums and products, and the other ufuncs' `accumulate`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.dtypes import FLOATS
from plait.base.sizes import dense_strides
from plait.graph import ir
from plait.graph.reductions import SCANS
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.dispatch import RULES
from plait.trace.elementwise import fill, where
from plait.trace.gathers import require_whole_graph
from plait.trace.joins import concatenate
from plait.trace.number import pinned
from plait.trace.reductions import working_dtype
from plait.trace.views import ravel
from plait.trace.writes import deliver

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


def accumulate(
    ufunc: np.ufunc, tracer: Tracer, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Traced:
    require_whole_graph(tracer, "a cumulative operation")
    array, axis = tracer.lift(array), pinned(axis)
    dtype = working_dtype(ufunc, dtype, array, out)
    given = tracer.supported(ufunc.accumulate(array.dummy(), axis, dtype).dtype)
    axis = int(np.ravel(0 if axis is None else axis)[0]) % array.ndim
    node, shape = tracer.cast(array.node, given), array.extents
    if shape[axis] != 1 and 0 not in shape:
        node = tracer.emit(ir.Scan(ufunc.__name__, axis), (node,), shape, given)
    return deliver(tracer, out, Traced(tracer, node, layout.elementwise_strides(shape, (array.layout,))))


def _running(
    ufunc: np.ufunc, tracer: Tracer, a: Any, axis: Any = None, dtype: Any = None, out: Any = None
) -> Traced:
    array = tracer.lift(a)
    if axis is None or not array.ndim:
        array, axis = ravel(tracer, array), 0 if axis is None else axis
    array.dummy().cumsum(pinned(axis))
    return accumulate(ufunc, tracer, array, axis, dtype, out)


def _skipping_nan(ufunc: np.ufunc, tracer: Tracer, a: Any, *args: Any, **options: Any) -> Traced:
    array = tracer.lift(a)
    if array.dtype in FLOATS and issubclass(array.dtype.type, np.inexact):
        node = where(tracer, np.isnan(array), array.dtype.type(ufunc.identity), array).node
        array = Traced(tracer, node, dense_strides(array.extents, layout.named_order("K", array.layout)))
    return _running(ufunc, tracer, array, *args, **options)


def _cumulative(
    ufunc: np.ufunc,
    tracer: Tracer,
    x: Any,
    *,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: Any = False,
) -> Traced:
    array = tracer.lift(x)
    if axis is None and array.ndim > 1:
        raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
    if not include_initial:
        return _running(ufunc, tracer, array, axis, dtype, out)
    result = _running(ufunc, tracer, array, axis, working_dtype(ufunc, dtype, array, out))
    at = pinned(axis or 0) % result.ndim
    shape = (*result.extents[:at], 1, *result.extents[at + 1 :])
    first = fill(tracer, tracer.node(ufunc.identity, result.dtype), shape)
    strides = dense_strides(shape, layout.named_order("K", result.layout))
    return deliver(tracer, out, concatenate(tracer, [Traced(tracer, first, strides), result], at))


for _name in SCANS:
    RULES[getattr(np, _name), "accumulate"] = partial(accumulate, getattr(np, _name))
for _ufunc, _name in ((np.add, "sum"), (np.multiply, "prod")):
    RULES[getattr(np, f"cum{_name}")] = RULES[f"ndarray.cum{_name}"] = partial(_running, _ufunc)
    RULES[getattr(np, f"nancum{_name}")] = partial(_skipping_nan, _ufunc)
    RULES[getattr(np, f"cumulative_{_name}")] = partial(_cumulative, _ufunc)

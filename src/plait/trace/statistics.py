"""Reductions that are formulas over the plain ones: those that skip NaNs, averages and norms."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from plait.base.dtypes import BOOL, F64, wide
from plait.base.sizes import product
from plait.trace.array import Traced
from plait.trace.binding import Check
from plait.trace.dispatch import RULES, rule
from plait.trace.elementwise import same_shape
from plait.trace.number import pinned
from plait.trace.reductions import UNSET, Domain, given, into

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


def _check(tracer: Tracer, failed: Any, problem: str, kind: type[Exception]) -> None:
    tracer.checks.append(Check(tracer.lift(np.any(failed)).node, problem, tracer.line, kind))


def _skips_nans(array: Traced) -> bool:
    """To NumPy, bfloat16 is no inexact type."""
    return issubclass(array.dtype.type, np.inexact)


def _without_nans(array: Any, value: float) -> Any:
    return np.where(np.isnan(array), value, array) if _skips_nans(array) else array


def _nan_fold(function: Any, neutral: int, tracer: Tracer, a: Any, *args: Any, **options: Any) -> Any:
    return function(_without_nans(tracer.lift(a), neutral), *args, **options)


rule(np.nansum)(partial(_nan_fold, np.sum, 0))
rule(np.nanprod)(partial(_nan_fold, np.prod, 1))


def _nan_position(
    function: Any, worst: float, tracer: Tracer, a: Any, axis: Any = None, out: Any = None, **options: Any
) -> Any:
    array: Any = tracer.lift(a)
    result = function(_without_nans(array, worst), axis, out, **options)
    if _skips_nans(array) and tracer.assume.at_most(1, product(array.extents)):
        _check(tracer, np.isnan(array).all(axis), "All-NaN slice encountered", ValueError)
    return result


rule(np.nanargmin)(partial(_nan_position, np.argmin, math.inf))
rule(np.nanargmax)(partial(_nan_position, np.argmax, -math.inf))


def _nan_extreme(
    ufunc: np.ufunc, tracer: Tracer, a: Any, axis: Any = None, *args: Any, **options: Any
) -> Any:
    return RULES[ufunc, "reduce"](tracer, a, axis, None, *args, **options)


rule(np.nanmin)(partial(_nan_extreme, np.fmin))
rule(np.nanmax)(partial(_nan_extreme, np.fmax))


def _counted(tracer: Tracer, array: Any, axis: Any, where: Any) -> Any:
    """The elements that are wanted and are not NaN."""
    mask = Domain.of(tracer, array, axis, False, where).mask
    return ~np.isnan(array) if mask is None else ~np.isnan(array) & mask.astype(BOOL)


@rule(np.nanmean)
def nanmean(
    tracer: Tracer,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    array, axis = tracer.lift(a), pinned(axis)
    np.nanmean(array.dummy(), axis, dtype)
    where = _counted(tracer, array, axis, where) if _skips_nans(array) else where
    return RULES[np.mean](tracer, array, axis, dtype, out, keepdims, where=where)


def _nan_spread(
    function: Any,
    tracer: Tracer,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    **options: Any,
) -> Any:
    array, axis = tracer.lift(a), pinned(axis)
    dtype_of_result = np.nanvar(array.dummy(), axis, dtype).dtype
    if not _skips_nans(array):
        return RULES[function](tracer, array, axis, dtype, out, ddof, keepdims, where=where, **options)
    where = _counted(tracer, array, axis, where)
    spread = RULES[function](tracer, array, axis, dtype, None, ddof, keepdims, where=where, **options)
    ddof = given(options.get("correction", UNSET), ddof)
    enough = np.sum(where, axis, keepdims=given(keepdims, False)) > pinned(ddof)
    return into(tracer, out, _scalar_if_0d(np.where(enough, spread, np.nan).astype(dtype_of_result)))


rule(np.nanvar)(partial(_nan_spread, np.var))
rule(np.nanstd)(partial(_nan_spread, np.std))


def _scalar_if_0d(array: Any) -> Any:
    return array if array.ndim else array[()]


@rule(np.average)
def average(
    tracer: Tracer,
    a: Any,
    axis: Any = None,
    weights: Any = None,
    returned: Any = False,
    *,
    keepdims: Any = False,
) -> Any:
    array: Any = tracer.lift(a)
    axis = None if axis is None else normalize_axis_tuple(pinned(axis), array.ndim, "axis")
    keepdims = given(keepdims, False)
    if weights is None:
        mean = array.mean(axis, keepdims=keepdims)
        if 0 in mean.extents:
            raise ZeroDivisionError("division by zero")
        total = tracer.lift(tracer.extent(Domain.of(tracer, array, axis, False).count)).astype(mean.dtype)
    else:
        weights = _aligned(tracer, tracer.lift(weights), array, axis)
        dtype = np.result_type(array.dtype, weights.dtype, *[F64] * (array.dtype.kind in "biu"))
        total = weights.sum(axis, dtype, keepdims=keepdims)
        _check(tracer, total == 0, "Weights sum to zero, can't be normalized", ZeroDivisionError)
        mean = np.multiply(array, weights, dtype=dtype).sum(axis, keepdims=keepdims) / total
    if not returned:
        return mean
    return mean, total if total.extents == mean.extents else np.broadcast_to(total, mean.shape).copy()


def _aligned(tracer: Tracer, weights: Any, array: Any, axes: tuple[int, ...] | None) -> Any:
    """Weights that broadcast against the array."""
    if same_shape(tracer, weights.extents, array.extents):
        return weights
    if axes is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    if not same_shape(tracer, weights.extents, [array.extents[axis] for axis in axes]):
        raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
    others = tuple(axis for axis in range(array.ndim) if axis not in axes)
    return np.expand_dims(weights.transpose(np.argsort(axes)), others)


@rule(np.linalg.norm)
def norm(tracer: Tracer, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    array, ord, axis = tracer.lift(x), pinned(ord), pinned(axis)
    np.linalg.norm(np.ones((1,) * array.ndim), ord, axis)
    axes = axis if isinstance(axis, tuple) else tuple(range(array.ndim)) if axis is None else (int(axis),)
    if len(axes) == 2 and ord in (2, -2, "nuc"):  # these take singular values
        return RULES["library"](tracer, np.linalg.norm, x, ord, axis, keepdims)
    if len(axes) == 1 or ord in (None, "fro", "f"):
        return _vector_norm(array, 2 if ord in (None, "fro", "f") else ord, axes, keepdims)
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = _vector_norm(array, 1, (summed,), keepdims=True)
    result = _vector_norm(sums, math.copysign(math.inf, ord), (compared,), keepdims=True)
    return result if keepdims else _scalar_if_0d(result.squeeze(axes))


def _vector_norm(array: Any, ord: Any, axes: tuple[int, ...], keepdims: Any) -> Any:
    dtype = array.dtype if _skips_nans(array) else F64
    values = array.astype(wide(dtype))
    if ord == math.inf:
        result = abs(values).max(axes, keepdims=keepdims, initial=0)
    elif ord == -math.inf:
        result = abs(values).min(axes, keepdims=keepdims)
    elif ord == 0:
        result = (values != 0).sum(axes, values.dtype, keepdims=keepdims)
    elif ord == 1:
        result = abs(values).sum(axes, keepdims=keepdims)
    elif ord == 2:
        result = np.sqrt((values * values).sum(axes, keepdims=keepdims))
    else:
        result = (abs(values) ** float(ord)).sum(axes, keepdims=keepdims) ** np.reciprocal(ord, dtype=dtype)
    return result.astype(dtype)


@rule(np.linalg.vector_norm)
def vector_norm(tracer: Tracer, x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    array, ord, axis = tracer.lift(x), pinned(ord), pinned(axis)
    np.linalg.vector_norm(array.dummy(), axis=axis, ord=ord)
    axes = tuple(range(array.ndim)) if axis is None else normalize_axis_tuple(axis, array.ndim)
    result = _vector_norm(array, 2 if ord is None else ord, axes, keepdims)
    return result.copy() if isinstance(axis, tuple) else result  # NumPy has reshaped it, in C order


@rule(np.linalg.matrix_norm)
def matrix_norm(tracer: Tracer, x: Any, /, *, keepdims: Any = False, ord: Any = "fro") -> Any:
    return norm(tracer, x, ord, (-2, -1), keepdims)

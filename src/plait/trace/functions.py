"""Casts, copies, and the NumPy functions that are short formulas over other rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.dtypes import F64
from plait.base.sizes import dense_strides
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.dispatch import ABOUT_DTYPES, RULES, refuse, rule, unfused
from plait.trace.elementwise import CLIP, call_ufunc, example, fill, map_ufunc, order_letter
from plait.trace.number import Number, classify, pinned
from plait.trace.reductions import UNSET, into
from plait.trace.views import as_shape, broadcast_to

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


def _copied(array: Traced, dtype: Any, order: str) -> Traced:
    strides = dense_strides(array.extents, layout.named_order(order, array.layout))
    return Traced(array.tracer, array.tracer.cast(array.node, dtype), strides, array.scalar)


@rule(np.astype, "ndarray.astype")
def astype(
    tracer: Tracer,
    array: Traced,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
    *,
    device: Any = None,
) -> Traced:
    if casting == "same_value":
        raise unfused('casting="same_value"')
    dtype = tracer.supported(array.dummy().astype(dtype, order, casting).dtype)
    order = order_letter(order, "K")
    laid_out = order == "K" or any(layout.is_packed(array.layout, o) for o in order.replace("A", "CF"))
    return array if not copy and dtype == array.dtype and laid_out else _copied(array, dtype, order)


@rule("ndarray.copy")
def copy_method(tracer: Tracer, array: Traced, order: Any = "C") -> Traced:
    return _copied(array, array.dtype, order_letter(order, "C"))


@rule(np.copy)
def copy(tracer: Tracer, a: Traced, order: Any = "K", subok: bool = False) -> Traced:
    result = _copied(a, a.dtype, order_letter(order, "K"))
    result.scalar = False
    return result


def _as_full_does(value: Any, dtype: Any) -> Any:
    return np.full((), value, dtype)


@rule(np.full_like)
def full_like(
    tracer: Tracer,
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Traced:
    array, value = tracer.lift(a), tracer.operand(fill_value)
    dtype = tracer.supported(array.dtype if dtype is None else np.dtype(dtype))
    shape = array.extents if shape is None else as_shape(shape)
    if not all(tracer.assume.at_most(0, extent) for extent in shape):
        raise ValueError("negative dimensions are not allowed")
    if isinstance(value, Traced):
        while value.ndim > len(shape) and value.extents[0] == 1:
            value = value[0]
        value = broadcast_to(tracer, value, [tracer.extent(extent) for extent in shape])
    axes = layout.named_order(order := order_letter(order, "K"), array.layout)
    if len(shape) != array.ndim:
        fortran = order == "F" or (order == "A" and layout.is_fortran(array.layout))
        axes = tuple(range(len(shape)))[:: -1 if fortran else 1]
    return Traced(
        tracer, fill(tracer, tracer.node(value, dtype, _as_full_does), shape), dense_strides(shape, axes)
    )


def _filled_with(value: int, tracer: Tracer, a: Any, *args: Any, **options: Any) -> Traced:
    return full_like(tracer, a, value, *args, **options)


rule(np.zeros_like, np.empty_like)(partial(_filled_with, 0))
rule(np.ones_like)(partial(_filled_with, 1))


@rule(np.real, "ndarray.real")
def real(tracer: Tracer, val: Traced) -> Traced:
    return val


@rule("ndarray.conj", "ndarray.conjugate")
def conjugate(tracer: Tracer, array: Traced, out: Any = None) -> Traced:
    if out is not None:
        return into(tracer, out, array, exactly=True)
    return array if (dummy := array.dummy()).conj() is dummy else _copied(array, array.dtype, "K")


@rule(np.imag, "ndarray.imag")
def imag(tracer: Tracer, val: Traced) -> Traced:
    zeros = full_like(tracer, val, 0, order="A")
    if val.scalar:
        return Traced(tracer, zeros.node, (), scalar=True)
    return broadcast_to(tracer, zeros, val.shape)  # read-only, as NumPy's is


@rule("ndarray.clip")
def clip_method(
    tracer: Tracer, a: Any, min: Any = None, max: Any = None, out: Any = None, **options: Any
) -> Traced:
    array = tracer.lift(a)
    if array.dtype.kind in "iu":  # a Python int beyond the dtype's range is no bound
        limits = np.iinfo(array.dtype)
        if _is_int(min) and classify(lambda bound: bound <= limits.min, min):
            min = None
        if _is_int(max) and classify(lambda bound: bound >= limits.max, max):
            max = None
    bounds = [bound for bound in (min, max) if bound is not None]
    ufunc = (np.positive, np.minimum if min is None else np.maximum, CLIP)[len(bounds)]
    outputs = out if out is None or isinstance(out, tuple) else (out,)
    result: Traced = call_ufunc(tracer, ufunc, "__call__", array, *bounds, out=outputs, **options)
    return result


def _is_int(value: Any) -> bool:
    return type(value.example if isinstance(value, Number) else value) is int


@rule(np.clip)
def clip(
    tracer: Tracer, a: Any, a_min: Any = UNSET, a_max: Any = UNSET, out: Any = None, **options: Any
) -> Traced:
    if a_min is UNSET and a_max is UNSET:
        return clip_method(tracer, a, out=out, **options)
    if a_min is UNSET or a_max is UNSET:
        raise TypeError("clip() takes both of a_min and a_max, or neither")
    if "min" in options or "max" in options:
        raise ValueError("clip() takes a_min and a_max, or min and max, but not both pairs")
    return clip_method(tracer, a, a_min, a_max, out, **options)


def _power_of_ten(exponent: int) -> float:
    """By repeated multiplication, which beyond 1e22 is not the nearest float, but is NumPy's."""
    return math.prod([10.0] * min(exponent, 309))


@rule(np.round, np.around, "ndarray.round")
def round_(tracer: Tracer, a: Any, decimals: Any = 0, out: Any = None) -> Traced:
    if out is not None:
        return into(tracer, out, round_(tracer, a, decimals), exactly=True)
    array, decimals = tracer.lift(a), pinned(decimals)
    with np.errstate(all="ignore"):
        dtype = (probe := (dummy := array.dummy()).round(decimals)).dtype
    integers = array.dtype.kind in "iu"
    if integers and decimals >= 0:
        return array if probe is dummy else _copied(array, dtype, "K")
    if decimals == 0:
        return map_ufunc(tracer, np.rint, array)
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    scale, working = _power_of_ten(abs(int(decimals))), F64 if integers else dtype
    result = map_ufunc(tracer, there, array, scale).astype(working)
    result = map_ufunc(tracer, back, map_ufunc(tracer, np.rint, result), scale)
    result = _copied(result, dtype, "F" if layout.is_fortran(array.layout) else "C")
    result.scalar = not result.ndim and isinstance(probe, np.generic)
    return result


@rule(np.fix)
def fix(tracer: Tracer, x: Any, out: Any = None) -> Traced:
    result: Traced = call_ufunc(tracer, np.trunc, "__call__", x, out=None if out is None else (out,))
    return result


@rule(np.isclose)
def isclose(
    tracer: Tracer, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False
) -> Any:
    x: Any
    y: Any
    x, y, rtol, atol = map(tracer.operand, (a, b, rtol, atol))
    y = y * 1.0 if not hasattr(y, "dtype") else y.astype(np.result_type(y.dtype, 1.0))
    close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return (close | np.isnan(x) & np.isnan(y) if equal_nan else close)[()]


@rule("ndarray.view")
def view(tracer: Tracer, array: Traced, *args: Any, **options: Any) -> Any:
    seen = array.dummy().view(*args, **options)
    if array.scalar or type(seen) is not np.ndarray or seen.dtype != array.dtype:
        raise refuse("a view as another dtype or class has no fused form", "Use .astype(dtype) for a cast.")
    return array[...]


@rule("ndarray.to_device")
def to_device(tracer: Tracer, array: Traced, *args: Any, **options: Any) -> Traced:
    array.dummy().to_device(*args, **options)
    return array


def _about_dtypes(function: Callable[..., Any], tracer: Tracer, *args: Any, **options: Any) -> Any:
    return function(*[example(x) if isinstance(x, Traced | Number) else x for x in args], **options)


for _function in ABOUT_DTYPES:
    RULES[_function] = partial(_about_dtypes, _function)

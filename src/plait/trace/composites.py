"""Functions whose code in NumPy looks at values or at memory, written here as formulas over other rules."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from plait.base.dtypes import BOOL, F64, I32, wide
from plait.trace.array import Traced
from plait.trace.borrowed import copy_of
from plait.trace.dispatch import RULES, map_nested, nested, rule
from plait.trace.elementwise import example, map_ufunc, same_shape
from plait.trace.number import pinned
from plait.trace.rearranging import along, fresh
from plait.trace.reductions import UNSET, given

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


@rule(np.nan_to_num)
def nan_to_num(
    tracer: Tracer, x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    array: Any = RULES[np.array](tracer, tracer.lift(x) if copy else tracer.shared(x), copy=copy)
    if array.dtype.kind == "f":
        top = np.finfo(array.dtype).max
        values = nan, top if posinf is None else posinf, -top if neginf is None else neginf
        for mask, value in zip((np.isnan(array), array == np.inf, array == -np.inf), values, strict=True):
            np.copyto(array, value, where=mask)
    return array if array.ndim else array[()]


@rule(np.select)
def select(tracer: Tracer, condlist: Any, choicelist: Any, default: Any = 0) -> Traced:
    masks, choices = [*map(tracer.lift, condlist)], [*map(tracer.operand, (*choicelist, default))]
    *examples, last = [x.dummy(()) if type(x) is Traced else example(x) for x in choices]
    dtype = tracer.supported(np.select([mask.dummy(()) for mask in masks], examples, last).dtype)
    *others, result = [tracer.lift(choice).astype(dtype) for choice in choices]
    for mask, choice in reversed(list(zip(masks, others, strict=True))):
        result = np.where(mask, choice, result)
    return fresh(result)


@rule(np.diff)
def diff(
    tracer: Tracer, a: Any, n: Any = 1, axis: Any = -1, prepend: Any = UNSET, append: Any = UNSET
) -> Any:
    if (n := pinned(n)) == 0:
        return a
    array: Any = tracer.lift(a)
    np.diff(array.dummy(), n, axis := pinned(axis))
    axis = normalize_axis_index(axis, array.ndim)

    def edge(value: Any) -> list[Any]:
        if given(value, UNSET) is UNSET:
            return []
        flat = [1 if at == axis else extent for at, extent in enumerate(array.shape)]
        return [lifted if (lifted := tracer.lift(value)).ndim else np.broadcast_to(lifted, flat)]

    if len(pieces := [*edge(prepend), array, *edge(append)]) > 1:
        array = np.concatenate(pieces, axis)
    for _ in range(n):
        later, earlier = along(array, axis, 1, None), along(array, axis, -1)
        array = later != earlier if array.dtype == BOOL else later - earlier
    return array


@rule(np.ediff1d)
def ediff1d(tracer: Tracer, ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    array = tracer.lift(ary).ravel()
    ends = [None if end is None else tracer.lift(end).ravel() for end in (to_end, to_begin)]
    np.ediff1d(array.dummy(), *[None if end is None else end.dummy() for end in ends])
    pieces = [piece for piece in (ends[1], array[1:] - array[:-1], ends[0]) if piece is not None]
    return np.concatenate([piece.astype(array.dtype) for piece in pieces])


@rule(np.gradient)
def gradient(tracer: Tracer, f: Any, *spacings: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    """NumPy's code asks whether coordinates are evenly spaced. For traced ones that is a `where`."""
    array, axis, edge_order = tracer.lift(f), pinned(axis), pinned(edge_order)
    steps = [RULES[np.asarray](tracer, each) if isinstance(each, list | tuple) else each for each in spacings]
    axes = tuple(range(array.ndim)) if axis is None else normalize_axis_tuple(axis, array.ndim)
    if len(steps) != len(axes) or not any(type(each) is Traced and each.ndim for each in steps):
        return copy_of(np.gradient)(array, *steps, axis=axis, edge_order=edge_order)
    results = tuple(
        _gradient_along(tracer, array, *pair, edge_order) for pair in zip(axes, steps, strict=True)
    )
    return results[0] if len(results) == 1 else results


def _gradient_along(tracer: Tracer, array: Any, axis: int, step: Any, edge_order: int) -> Any:
    own = copy_of(np.gradient)
    if type(step) is not Traced or not same_shape(tracer, step.extents, [array.extents[axis]]):
        return own(array, step, axis=axis, edge_order=edge_order)  # it raises before it looks at a value
    gaps = diff(tracer, step.astype(F64) if step.dtype.kind in "iu" else step)
    result = own(array, gaps[0], axis=axis, edge_order=edge_order)
    values = np.moveaxis(array.astype(F64) if array.dtype.kind in "iu" else array, axis, -1)
    uneven = np.moveaxis(_uneven_gradient(values, gaps, edge_order), -1, axis)
    np.copyto(result, uneven, where=(gaps != gaps[0]).any())
    return result


def _uneven_gradient(f: Any, gaps: Any, edge_order: int) -> Any:
    """Along the last axis: the slope of the parabola through each three points, at one of them."""
    p, q = gaps[:-1], gaps[1:]
    left, middle, right = f[..., :-2], f[..., 1:-1], f[..., 2:]
    a, b, c = p * (p + q), p * q, q * (p + q)
    inner = -q / a * left + (q - p) / b * middle + p / c * right
    if edge_order == 1:
        first = last = (f[..., 1:] - f[..., :-1]) / gaps
    else:
        first = -(2.0 * p + q) / a * left + (p + q) / b * middle + -p / c * right
        last = q / a * left + -(q + p) / b * middle + (2.0 * q + p) / c * right
    return np.concatenate([first[..., :1], inner, last[..., -1:]], -1)


@rule(np.kron)
def kron(tracer: Tracer, a: Any, b: Any) -> Any:
    x: Any
    y: Any
    x, y = tracer.lift(a), tracer.lift(b)
    if not y.ndim:
        return x * y
    x, y = (each[(None,) * (max(x.ndim, y.ndim) - each.ndim)] for each in (x, y))
    blocks = x[(slice(None), None) * x.ndim] * y[(None, slice(None)) * y.ndim]
    return blocks.reshape([m * n for m, n in zip(x.shape, y.shape, strict=True)])


@rule(np.meshgrid)
def meshgrid(tracer: Tracer, *xi: Any, copy: Any = True, sparse: Any = False, indexing: Any = "xy") -> Any:
    np.meshgrid(indexing=indexing)
    axes = [*range(len(xi))]
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shapes = [[-1 if at == axis else 1 for at in range(len(xi))] for axis in axes]
    grids: Any = [tracer.shared(x).reshape(shape) for x, shape in zip(xi, shapes, strict=True)]
    grids = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(grid.copy() for grid in grids) if copy else grids


@rule(np.block)
def block(tracer: Tracer, arrays: Any) -> Any:
    def joined(item: Any, depth: int) -> Any:
        if not depth:
            return tracer.lift(item)[(None,) * (ndim - np.ndim(item)) + (...,)]
        return np.concatenate([joined(part, depth - 1) for part in item], -depth)

    depth, first = 0, arrays
    while isinstance(first, list) and first:
        depth, first = depth + 1, first[0]
    np.block(map_nested(lambda _: np.empty((0,) * depth), arrays))  # checks the nesting
    ndim = max(depth, *map(np.ndim, nested(arrays)))
    return joined(arrays, depth) if depth else tracer.lift(arrays)[...].copy()


def _in_loop(tracer: Tracer, ufunc: np.ufunc, x: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The operand in the dtype of the ufunc's loop, at least float32, and that loop's dtype."""
    array, order = tracer.lift(x), options.get("order", "K")
    dtype = tracer.supported(ufunc(array.dummy(), **options)[0].dtype)
    return map_ufunc(tracer, np.positive, array.astype(dtype), order=order).astype(wide(dtype)), dtype


@rule(np.modf)
def modf(tracer: Tracer, x: Any, **options: Any) -> tuple[Any, Any]:
    array, dtype = _in_loop(tracer, np.modf, x, options)
    whole = np.trunc(array)
    return np.copysign(np.where(np.isinf(array), 0, array - whole), array).astype(dtype), whole.astype(dtype)


@rule(np.frexp)
def frexp(tracer: Tracer, x: Any, **options: Any) -> tuple[Any, Any]:
    """log2 is exact at powers of two, but a float just beside one may round to the same."""
    array, dtype = _in_loop(tracer, np.frexp, x, options)
    size = np.where(np.isfinite(array) & (array != 0), abs(array), 0.5)
    guess = np.floor(np.log2(size)).astype(I32)
    exponent = guess + (np.ldexp(size, -guess) >= 1)
    return np.ldexp(array, -exponent).astype(dtype), exponent

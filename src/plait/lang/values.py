"""Making tiles and scalars: constants, ranges, the program's place in the grid, and products."""

from __future__ import annotations

import operator
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from plait.base import sizes
from plait.base.dtypes import BOOL, F32, HALVES, I64, DType, wide
from plait.base.errors import ShapeError, TraceError
from plait.base.sizes import Poly, at_most
from plait.graph.ir import Node
from plait.lang import promotion
from plait.lang.tracer import CONSTANT, KernelTracer, KindError, active
from plait.lang.vector import FUNCTIONS, Vector, as_vector, is_weak, node_of, size_of, type_name, wrap
from plait.tiles import ir
from plait.trace.dispatch import record
from plait.trace.elementwise import fill
from plait.trace.number import Number, as_size


def constant_int(tracer: KernelTracer, value: Any, what: str) -> int:
    if isinstance(value, Vector):
        raise TraceError(f"{what} must be constant, but is known only at run time", tracer.line, CONSTANT)
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise KindError(f"{what} must be an int, but is {value!r}", tracer.line, "Divide with //, not /.")
    return operator.index(value)


def tile_shape(tracer: KernelTracer, shape: Any, dtype: DType, what: str = "tile") -> tuple[int, ...]:
    given = shape if isinstance(shape, tuple | list) else (shape,)
    extents = tuple(constant_int(tracer, extent, f"each extent of a {what}'s shape") for extent in given)
    if any(extent < 0 for extent in extents):
        raise ShapeError(f"the shape {extents} has a negative extent", tracer.line, "Give every extent.")
    tracer.check_size(extents, dtype, what)
    return extents


def element_type(tracer: KernelTracer, dtype: Any) -> DType:
    try:
        found = None if dtype is None else np.dtype(dtype)
    except TypeError:
        found = None
    if found is None:
        raise KindError(f"{dtype!r} is not a dtype", tracer.line, 'Give one such as "float32" or x.dtype.')
    return tracer.supported(found.newbyteorder("="))


def stretched(tracer: KernelTracer, node: Node, shape: tuple[int, ...], what: str) -> Node:
    pairs = zip(reversed(node.shape), reversed(shape), strict=False)
    if len(node.shape) > len(shape) or any(old not in (1, new) for old, new in pairs):
        raise ShapeError(
            f"{what} has shape {node.shape}, which does not broadcast to {shape}",
            tracer.line,
            "Give it axes of 1 where it repeats, as in x[:, None].",
        )
    return fill(tracer, node, shape)


def constant(shape: Any, dtype: DTypeLike, value: Any) -> Vector:
    """A tile that is filled with `value`, cast as `np.full` would. The value may be a run-time one."""
    tracer = active("pl.constant")
    kind = element_type(tracer, dtype)
    extents = tile_shape(tracer, shape, kind)
    if type(value) in (int, float):
        node = record(tracer, KernelTracer.node, value, kind)
    else:
        node = tracer.cast(node_of(as_vector(tracer, value, "the value")), kind)
    return wrap(tracer, stretched(tracer, node, extents, "the value"))


def arange(n: int) -> Vector:
    """0, 1, ..., n - 1, as int64."""
    tracer = active("pl.arange")
    shape = tile_shape(tracer, (n,), I64)
    if not shape[0]:
        return constant(shape, I64, 0)
    tracer.add(ir.Arange(result := tracer.leaf(shape, I64)))
    return wrap(tracer, result)


def _grid_axis(tracer: KernelTracer, axis: int) -> int:
    if not 0 <= (axis := constant_int(tracer, axis, "the axis")) < len(tracer.grid):
        raise ShapeError(
            f"the grid has no axis {axis}: it has {len(tracer.grid)}",
            tracer.line,
            "Give the kernel a `grid` with an extent for that axis.",
        )
    return axis


def program_id(axis: int) -> Vector:
    """This program's index along an axis of the grid."""
    tracer = active("pl.program_id")
    return Vector(tracer.ids[_grid_axis(tracer, axis)], tracer.root, weak=True)


def num_programs(axis: int) -> Vector:
    """The extent of an axis of the grid."""
    tracer = active("pl.num_programs")
    return Vector(tracer.grid[_grid_axis(tracer, axis)], tracer.root, weak=True)


@overload
def cdiv(a: int, b: int) -> int: ...
@overload
def cdiv(a: Any, b: Any) -> Any: ...
def cdiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up. It works inside and outside kernels."""
    if isinstance(a, Poly) or isinstance(b, Poly):
        return sizes.cdiv(a, b)
    if numbers := [x for x in (a, b) if type(x) is Number and x.extent is not None]:  # in a fused function
        return numbers[0].tracer.extent(sizes.cdiv(as_size(a), as_size(b)))
    if isinstance(a, Vector) or isinstance(b, Vector):
        x, y = size_of(a), size_of(b)
        if x is not None and y is not None and at_most(1, y) and promotion.fits(x + y):
            return wrap(active("pl.cdiv"), sizes.cdiv(x, y), is_weak(a) and is_weak(b))
    return a // b + (a % b != 0)


def dot(a: Vector, b: Vector, acc: Vector | None = None) -> Vector:
    """`acc + a @ b` for 2-D tiles. Half precision accumulates in float32, and gives float32."""
    tracer = active("pl.dot")
    a, b = as_vector(tracer, a, "a factor"), as_vector(tracer, b, "a factor")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ShapeError(
            f"pl.dot takes tiles of shapes (m, k) and (k, n), but got {type_name(a)} and {type_name(b)}",
            tracer.line,
            "Transpose one with .T, or make a vector 2-D with x[:, None].",
        )
    dtype, shape = np.result_type(wide(a.dtype), wide(b.dtype)), (a.shape[0], b.shape[1])
    start = None
    if acc is not None:
        acc = as_vector(tracer, acc, "`acc`")
        dtype = np.result_type(dtype, np.ones((), acc.dtype).item() if is_weak(acc) else wide(acc.dtype))
        start = stretched(tracer, tracer.cast(node_of(acc), dtype), shape, "`acc`")
    if dtype == BOOL:
        raise KindError("pl.dot does not multiply bools", tracer.line, 'Cast them, as with .astype("int32").')
    tracer.check_size(shape, dtype)
    if 0 in (*a.shape, *b.shape):
        return constant(shape, dtype, 0) if start is None else wrap(tracer, start)
    narrow = dtype == F32 and a.dtype == b.dtype and a.dtype in HALVES
    x, y = (node_of(factor) if narrow else tracer.cast(node_of(factor), dtype) for factor in (a, b))
    tracer.add(ir.Dot(result := tracer.leaf(shape, dtype), x, y, start, tracer.line))
    return wrap(tracer, result)


def _matmul(a: Any, b: Any, *rest: Any, **options: Any) -> Any:
    """`a @ b` with NumPy's dtype, for matrices and vectors."""
    tracer = active("`@`")
    a, b = as_vector(tracer, a, "a factor"), as_vector(tracer, b, "a factor")
    if rest or options or {a.ndim, b.ndim} - {1, 2} or a.dtype == b.dtype == BOOL:
        return NotImplemented
    product = dot(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1]
    return product.reshape(a.shape[:-1] + b.shape[1:]).astype(dtype)


FUNCTIONS[np.matmul] = FUNCTIONS[np.dot] = _matmul

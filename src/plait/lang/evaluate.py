"""One graph operation on NumPy values, for the eager target."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait.base.dtypes import F64, FLOATS, DType
from plait.graph import ir
from plait.graph.ops import module_of
from plait.trace.elementwise import CLIP


def evaluate_operation(op: ir.Operation, args: Sequence[Any], shape: tuple[int, ...], dtype: DType) -> Any:
    """An array of this shape and dtype, which may share memory with the arguments."""
    with np.errstate(all="ignore"):
        return np.asarray(_value(op, args, shape, dtype), dtype)


def _value(op: Any, args: Sequence[Any], shape: tuple[int, ...], dtype: DType) -> Any:
    match op:
        case ir.Constant(bits):
            return np.asarray(bits, f"i{dtype.itemsize}").view(dtype)
        case ir.SizeValue(size):
            return size
        case ir.Map(name):
            return _map(name, args, shape)
        case ir.Cast():
            return args[0].astype(dtype)
        case ir.Reduce(name, axes):
            return _reduce(name, args[0], axes).reshape(shape)
        case ir.Broadcast():
            return np.broadcast_to(args[0], shape)
        case ir.Reshape():
            return args[0].reshape(shape)
        case ir.Transpose(order):
            return args[0].transpose(order)
        case ir.Slice(starts, steps):
            ranges: Any = zip(starts, steps, shape, strict=True)
            return args[0][np.ix_(*[start + step * np.arange(count) for start, step, count in ranges])]
        case ir.Concat(axis):
            return np.concatenate(args, axis)
    raise AssertionError(op)


def _map(name: str, args: Sequence[Any], shape: tuple[int, ...]) -> Any:
    match name:
        case "clip":
            return CLIP(*args)
        case "power":
            # The rules have dealt with special exponents, which NumPy looks for where a stride is 0.
            base, exponent = (np.broadcast_to(arg, shape).flatten() for arg in args)
            return np.power(base, np.maximum(exponent, 0) if base.dtype.kind == "i" else exponent).reshape(
                shape
            )
    return getattr(sys.modules[module_of(name)], name)(*args)  # only SciPy's ufuncs lead to its rows


def _reduce(name: str, array: Any, axes: tuple[int, ...]) -> Any:
    if name in ("argmin", "argmax"):
        moved = np.moveaxis(array, axes, range(-len(axes), 0))
        count = np.prod(moved.shape[-len(axes) :])
        return np.asarray(getattr(np, name)(moved.reshape(*moved.shape[: -len(axes)], count), -1))
    if name in ("sum", "prod"):  # NumPy's own sums drift along any axis but the last
        return np.asarray(
            getattr(np, name)(array, axes, F64 if name == "sum" and array.dtype in FLOATS else array.dtype)
        )
    function = getattr(np, name)
    return np.asarray(getattr(function, "reduce", function)(array, axes))

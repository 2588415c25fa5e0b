"""The primitives of the loop IR on NumPy values, bit for bit as `loops.expr.PRIMITIVES` defines them."""

from __future__ import annotations

import ctypes
import ctypes.util
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from plait.base.dtypes import F32, F64, I32, I64
from plait.loops.expr import Prim

Value: TypeAlias = Any
"""An array whose last axis is the lanes, or a NumPy scalar that stands for every lane."""

_WIDEST_EXPONENT = 1 << 13  # scaling by more gives the same zero or infinity


def _divide(a: Value, b: Value) -> Value:
    return np.divide(a, b) if a.dtype.kind == "f" else np.floor_divide(np.subtract(a, np.fmod(a, b)), b)


@cache
def _fma_of_doubles() -> Callable[..., Any]:
    function = ctypes.CDLL(ctypes.util.find_library("m")).fma
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * 3
    return np.frompyfunc(function, 3, 1)


def _fma(a: Value, b: Value, c: Value) -> Value:
    if a.dtype == F64:
        return np.asarray(_fma_of_doubles()(a, b, c), F64)
    # The product is exact in float64. The sum is rounded to odd, so that rounding again does no harm.
    product, addend = np.multiply(a, b, dtype=F64), c.astype(F64)
    total = np.asarray(product + addend)
    part = total - product
    lost = (product - (total - part)) + (addend - part)
    inexact = np.abs(lost) > 0
    towards_zero = total.view(I64) - (inexact & ((lost < 0) != (total < 0)))
    return np.asarray(towards_zero | inexact).view(F64).astype(F32)


def _scale(a: Value, b: Value) -> Value:
    return np.ldexp(a, np.fmax(np.fmin(b, _WIDEST_EXPONENT), -_WIDEST_EXPONENT).astype(I32))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.absolute,
    "min": lambda a, b: np.where(a < b, a, b),
    "max": lambda a, b: np.where(a > b, a, b),
    "fma": _fma,
    "sqrt": np.sqrt,
    "scale": _scale,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
    "choose": np.where,
}


def function_of(node: Prim) -> Callable[..., Value]:
    """It must be called with NumPy's floating-point warnings turned off."""
    dtype = node.dtype
    if node.name == "cast":
        return lambda x: x.astype(dtype)
    if node.name == "bitcast":
        return lambda x: np.asarray(x).view(dtype)
    return _FUNCTIONS[node.name]

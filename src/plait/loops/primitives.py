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

_TINY = 2.0**-900
_WIDEST_EXPONENT = 1 << 13  # scaling by more gives the same zero or infinity


def _divide(a: Value, b: Value) -> Value:
    return np.divide(a, b) if a.dtype.kind == "f" else np.floor_divide(np.subtract(a, np.fmod(a, b)), b)


@cache
def _fma_of_doubles() -> Callable[..., Any]:
    function = ctypes.CDLL(ctypes.util.find_library("m")).fma
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * 3
    return np.frompyfunc(function, 3, 1)


def _exact_sum(a: Value, b: Value) -> tuple[Value, Value]:
    total = np.asarray(a + b)
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _odd_sum(a: Value, b: Value) -> Value:
    """The float64 sum with its last bit set if it is inexact, so that rounding it again does no harm."""
    total, lost = _exact_sum(a, b)
    inexact = np.abs(lost) > 0
    towards_zero = total.view(I64) - (inexact & ((lost < 0) != (total < 0)))
    return np.asarray(towards_zero | inexact).view(F64)


def _halves(x: Value) -> tuple[Value, Value]:
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def _fma(a: Value, b: Value, c: Value) -> Value:
    if a.dtype == F32:  # the product is exact in float64
        return _odd_sum(np.multiply(a, b, dtype=F64), c.astype(F64)).astype(F32)
    a, b, c = np.broadcast_arrays(a, b, c)
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    rest = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, lost = _exact_sum(c, product)
    result = np.asarray(total + _odd_sum(lost, rest))
    # Near the ends of the range the parts are not exact, and a zero may have the wrong sign.
    doubtful = ~(np.isfinite(result) & (np.abs(product) > _TINY) & (np.abs(result) > _TINY))
    if doubtful.any():
        result[doubtful] = _fma_of_doubles()(a[doubtful], b[doubtful], c[doubtful])
    return result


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

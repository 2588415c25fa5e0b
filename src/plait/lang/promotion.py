"""Arithmetic on run-time scalars that promote like Python numbers: sizes, program ids and loop indices."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from plait.base import sizes
from plait.base.dtypes import I64, U64, DType
from plait.base.sizes import Size, Symbol, at_most, bounds
from plait.lang.tracer import SIZE_LIMIT
from plait.trace.array import COMPARISONS
from plait.trace.elementwise import loop_for

_SAFE = 1 << 62  # an edge test adds two such numbers

_FOLDS: dict[np.ufunc, Callable[..., Size | None]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.positive: lambda a: a,
    np.minimum: sizes.minimum,
    np.maximum: sizes.maximum,
    np.floor_divide: lambda a, b: a // b if at_most(1, b) else None,
    np.remainder: lambda a, b: a % b if at_most(1, b) else None,
    np.left_shift: lambda a, b: a * (1 << b) if b in range(62) else None,
    np.right_shift: lambda a, b: a // (1 << b) if b in range(62) else None,
}

LOGICAL = frozenset({np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert})

# Wrapping an operand first would change these by more than wrapping their result does.
_EXACT = {np.minimum, np.maximum, np.fmin, np.fmax, np.floor_divide, np.remainder, np.fmod, np.divmod}
_EXACT |= {np.left_shift, np.right_shift, np.power}


@lru_cache(maxsize=1 << 12)
def _bounded(size: Size) -> Size:
    """A symbol that has no limit is an extent or a stride, which no call lets pass `SIZE_LIMIT`."""
    open_ended = [s for s in sizes.symbols(size) if not all(map(math.isfinite, bounds(s.size)))]
    twins = {s: Symbol(s.name, -SIZE_LIMIT if s.low is None else s.low, SIZE_LIMIT).size for s in open_ended}
    return sizes.substitute(size, twins)


def fits(size: Size) -> bool:
    """Whether it provably cannot wrap, so that it may be reasoned about as a polynomial."""
    low, high = (size, size) if isinstance(size, int) else bounds(_bounded(size))
    return low > -_SAFE and high < _SAFE


def fold(ufunc: np.ufunc, operands: Sequence[Size | None]) -> Size | None:
    """The result as a size, if it is one. Lowering needs offsets in that form to find interior tiles."""
    if ufunc not in _FOLDS or any(size is None or not fits(size) for size in operands):
        return None
    result = _FOLDS[ufunc](*operands)
    return result if result is not None and fits(result) else None


def limits(dtype: DType) -> tuple[int, int]:
    """The range of an integer dtype, as far as an int64 reaches."""
    return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), int(np.iinfo(I64).max))


def loop(ufunc: np.ufunc, examples: Sequence[Any], dtype: Any) -> tuple[Sequence[DType], DType | None]:
    """The dtypes for weak operands to take, and the one that the result must then be cast to.

    NumPy raises for a Python int that the other operand's dtype cannot hold. Here the result is the exact
    one, wrapped to that dtype.
    """
    signature = None if dtype is None else (None,) * ufunc.nin + (np.dtype(dtype),)
    try:
        dtypes = loop_for(ufunc, examples, signature)
    except (TypeError, ValueError):
        return [np.asarray(example).dtype for example in examples], None  # the rule says what is wrong
    if dtypes[0].kind in "iu" and ufunc in COMPARISONS.values():
        return [I64] * ufunc.nin, None
    if dtypes[0].kind in "iu" and ufunc in _EXACT and dtypes[0] not in (I64, U64) and dtype is None:
        return [I64] * ufunc.nin, dtypes[-1]
    return dtypes, None

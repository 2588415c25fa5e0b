"""Keeps the arrays that become part of a trace in as little memory as their repetitions allow."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from plait.base.dtypes import DType

_SHORTEST = 64  # side of a matrix whose diagonals are worth a look


def is_uniform(array: Any) -> bool:
    """Whether all its elements, of which it has some, have the same bits."""
    bits = _distinct(array).view(f"u{array.itemsize}")
    first = bits[(0,) * array.ndim]
    return bool(bits[(-1,) * array.ndim] == first and bits.min() == first == bits.max())


def _distinct(array: Any) -> Any:
    return array[(*[slice(None) if stride else slice(1) for stride in array.strides], ...)]


def compact_copy(array: Any, dtype: DType) -> tuple[Any, Any]:
    """Its distinct elements, and a read-only view of them that equals the array.

    A matrix whose diagonals are constant, as a causal or a banded mask is, keeps one element of each.
    """
    distinct = _distinct(array)
    if distinct.ndim < 2 or min(distinct.shape[-2:]) < _SHORTEST or not _has_constant_diagonals(distinct):
        distinct = distinct.astype(dtype)
        return distinct, np.broadcast_to(distinct, array.shape)
    diagonals = np.concatenate([distinct[..., 0, :0:-1], distinct[..., 0]], -1).astype(dtype)
    matrices = sliding_window_view(diagonals, distinct.shape[-1], -1)[..., ::-1]
    return diagonals, np.broadcast_to(matrices, array.shape)


def _has_constant_diagonals(array: Any) -> bool:
    if array.strides[-2] == -array.strides[-1]:
        return True
    bits = array.view(f"u{array.itemsize}")  # to tell -0.0 from 0.0, and to match NaN
    return all(np.array_equal(bits[..., i - 1, :-1], bits[..., i, 1:]) for i in range(1, array.shape[-2]))

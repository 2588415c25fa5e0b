"""The mean and the squared deviations from it, in one pass."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait.base.dtypes import F32, HALVES
from plait.streams import operators
from plait.trace import Traced
from plait.trace.dispatch import RULES, record


def welford(x: Any, axis: int | tuple[int, ...] | None, keepdims: bool = False) -> tuple[Any, Any, Any]:
    """The siblings `(mean, m2, count)` over `axis`. The variance is `m2 / count`.

    `mean` and `m2` are float32 for float32 and half precision, and otherwise float64; `count` is int64.
    Outside a trace, NumPy computes them for an ndarray.
    """
    if isinstance(x, Traced):
        results: tuple[Any, Any, Any] = record(x.tracer, RULES["welford"], x, axis, keepdims)
        return results
    if isinstance(x, operators.Operators):
        mean, m2, size = operators.fused_form(welford)(x, axis, keepdims)
        return mean, m2, size
    x = np.asarray(x)
    dtype = F32 if x.dtype in HALVES or x.dtype == F32 else np.float64
    wide = x.astype(np.float64, casting="same_kind")
    with np.errstate(all="ignore"):
        count: Any = np.sum(np.broadcast_to(np.int64(1), x.shape), axis, keepdims=True)
        mean = np.sum(wide, axis, keepdims=True) / count
        m2 = np.sum(np.square(wide - mean), axis, keepdims=True)
        parts = [mean.astype(dtype), m2.astype(dtype), count]
    mean, m2, count = ((part if keepdims else part.squeeze(axis))[()] for part in parts)
    return mean, m2, count

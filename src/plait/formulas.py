"""Fused functions that come with Plait. They are NumPy code like anybody's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from plait.base.dtypes import BOOL, FLOATS, wide
from plait.base.errors import ShapeError
from plait.base.source import user_line
from plait.fuse import fuse
from plait.trace.number import Number, as_size


@fuse
def attention(
    q: Any, k: Any, v: Any, mask: Any = None, *, causal: bool = False, scale: float | None = None
) -> Any:
    """`softmax(q @ k.mT * scale) @ v`, without ever holding the matrix of scores.

    The arrays are `(..., heads, length, features)`, or matrices. `k` and `v` may have fewer heads than `q`:
    consecutive heads of `q` then share one of theirs. A bool `mask` says which keys each query may see, and
    any other is added to the scores. With `causal` the queries are the last positions, and see no later key.
    `scale` is `1 / sqrt(features)` by default. A query that sees no key gives NaN.
    """
    q, k, v, mask = (x if x is None or hasattr(x, "ndim") else np.asarray(x) for x in (q, k, v, mask))
    dtype = np.result_type(q, k, v)
    if dtype not in FLOATS or min(q.ndim, k.ndim, v.ndim) < 2:
        raise _misfit("floats with at least two axes", q, k, v)
    if _differ(q.shape[-1], k.shape[-1]) or _differ(k.shape[-2], v.shape[-2]):
        raise _misfit("q and k with as many features, and k and v with as many positions", q, k, v)
    q, k, v = (x.astype(wide(dtype), copy=False) for x in (q, k, v))
    if min(q.ndim, k.ndim) > 2 and k.shape[-3] not in (1, q.shape[-3]) and q.shape[-3] != 1:
        k, v = _shared(k, q.shape[-3]), _shared(v, q.shape[-3])
    scores = q @ k.mT * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    scores = scores.astype(q.dtype, copy=False)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == BOOL else scores + mask.astype(q.dtype)
    if causal and as_size(q.shape[-2]) != 1:
        scores = np.where(_causal(q.shape[-2], k.shape[-2]), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return (weights / weights.sum(-1, keepdims=True) @ v).astype(dtype, copy=False)


def _differ(a: Any, b: Any) -> bool:
    """Lengths that are known only at run time are checked by the products."""
    return type(a) is int and type(b) is int and a != b


def _misfit(wanted: str, *arrays: Any) -> ShapeError:
    found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
    return ShapeError(f"attention takes {wanted}, but got {found}", user_line())


def _causal(queries: Any, keys: Any) -> Any:
    """Which keys each query sees. Only one element of each diagonal is in memory."""
    for length in (queries, keys):
        if isinstance(length, Number):  # it is known only at run time
            return length.tracer.host_array(_causal, (as_size(queries), as_size(keys)), BOOL, (1, -1))
    diagonals = np.arange(queries + keys) >= queries - 1
    return np.ndarray((queries, keys), BOOL, diagonals, max(keys - 1, 0), (1, -1))


def _shared(x: Any, heads: int) -> Any:
    if not (own := x.shape[-3]) or heads % own:
        raise ShapeError(f"{heads} heads of queries cannot share {own} heads of keys or values", user_line())
    return x.repeat(heads // own, -3)

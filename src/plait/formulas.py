"""Fused functions that come with Plait. They are NumPy code like anybody's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from plait.base.dtypes import BOOL, F32, FLOATS, HALVES
from plait.base.errors import ShapeError
from plait.base.source import user_line
from plait.fuse import fuse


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
    dtype = np.result_type(q, k, v)
    if dtype not in FLOATS or min(q.ndim, k.ndim, v.ndim) < 2:
        found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in (q, k, v))
        raise ShapeError(f"attention takes floats with at least two axes, but got {found}", user_line())
    q, k, v = (x.astype(F32 if dtype in HALVES else dtype, copy=False) for x in (q, k, v))
    if min(q.ndim, k.ndim) > 2 and k.shape[-3] not in (1, q.shape[-3]) and q.shape[-3] != 1:
        k, v = _shared(k, q.shape[-3]), _shared(v, q.shape[-3])
    scores = q @ k.mT * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    scores = scores.astype(q.dtype, copy=False)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == BOOL else scores + mask.astype(q.dtype)
    if causal and scores.size:
        queries, keys = q.shape[-2], k.shape[-2]
        seen = sliding_window_view(np.arange(queries + keys - 1) >= queries - 1, keys)[:, ::-1]
        scores = np.where(seen, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return (weights / weights.sum(-1, keepdims=True) @ v).astype(dtype, copy=False)


def _shared(x: Any, heads: int) -> Any:
    *batch, own, length, features = x.shape
    if not own or heads % own:
        raise ShapeError(f"{heads} heads of queries cannot share {own} heads of keys or values", user_line())
    repeated = np.broadcast_to(x[..., None, :, :], (*batch, own, heads // own, length, features))
    return repeated.reshape(*batch, heads, length, features)

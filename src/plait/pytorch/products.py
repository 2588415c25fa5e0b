"""Rows for matrix products and attention. They are written so that `auto` finds its library kernels."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait.base.dtypes import BOOL, F64, I32
from plait.graph.ir import behind_reshapes
from plait.pytorch.metadata import Unsupported
from plait.pytorch.pointwise import scaled
from plait.pytorch.reductions import softmax
from plait.pytorch.table import Op, known, row


@row("mm bmm mv dot")
def matmul(op: Op, a: Any, b: Any) -> Any:
    if not a.dtype == b.dtype == op.dtype != BOOL:
        raise Unsupported("its factors have dtypes that PyTorch does not multiply")
    plain, mask = op.guarded.get(behind_reshapes(a.node), (None, None))
    if plain is None or plain.extents[-1:] != a.extents[-1:] or min(a.ndim, b.ndim) < 2:
        return op.widened(a) @ op.widened(b)
    # The guard for rows that see no key moves past the product, which leaves the pattern of attention.
    result = op.reshaped(plain, a.extents) @ b
    if mask is None:
        return result
    blind = op.stretched(_sees_nothing(mask), (*plain.extents[:-1], 1))
    return np.where(op.reshaped(blind, (*a.extents[:-1], 1)), 0, result)


def _sees_nothing(mask: Any) -> Any:
    return (mask.max(-1, keepdims=True) if mask.ndim else mask) == -np.inf


@row("addmm baddbmm addmv")
def addmm(op: Op, bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    product = scaled(op, matmul(op, a, b), alpha)
    return product if known(beta) == 0 else product + scaled(op, op.promoted(bias), beta)


def attention(op: Op, q: Any, k: Any, v: Any, mask: Any, dropout: Any, causal: bool, scale: Any) -> Any:
    """Heads of queries may share a head of keys and values. A query that sees no key gives zeros."""
    if known(dropout):
        raise Unsupported("it draws random numbers")
    if any(op.results[1:]):
        raise Unsupported("its backward pass, which is PyTorch's, needs what it saves")
    batch, heads, queries, features = q.extents
    groups = k.extents[1]

    def grouped(x: Any) -> Any:
        first, own, *rest = (1,) * (4 - x.ndim) + x.extents
        return op.reshaped(x, (first, *((groups, heads // groups) if own == heads else (own, 1)), *rest))

    q, k, v = (op.widened(grouped(x)) for x in (q, k, v))
    scale = 1 / np.sqrt(op.cast(features, F64)) if scale is None and not isinstance(features, int) else scale
    scores = q @ k.mT * op.cast(features**-0.5 if scale is None else scale, q.dtype)
    if mask is not None:
        mask = op.cast(grouped(mask), q.dtype)
        scores = scores + mask
    if causal:
        seen = op.positions(k.extents[-2], I32) <= op.positions(queries, I32)[:, None]
        scores = np.where(seen, scores, -np.inf)
        mask = None if mask is None else np.where(seen, mask, -np.inf)
    result = softmax(scores, (4,)) @ v
    if mask is not None:
        result = np.where(_sees_nothing(mask), 0, result)
    return op.reshaped(result, (batch, heads, queries, v.extents[-1])), *op.results[1:]


@row("_scaled_dot_product_flash_attention_for_cpu")
def _on_a_cpu(
    op: Op,
    q: Any,
    k: Any,
    v: Any,
    dropout: Any = 0,
    causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    return attention(op, q, k, v, attn_mask, dropout, causal, scale)


@row("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _with_a_bias(
    op: Op,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    saves: bool,
    dropout: Any = 0,
    causal: bool = False,
    debug: bool = False,
    scale: Any = None,
) -> Any:
    return attention(op, q, k, v, mask, dropout, causal, scale)


@row("_scaled_dot_product_flash_attention")
def _without_a_bias(
    op: Op,
    q: Any,
    k: Any,
    v: Any,
    dropout: Any = 0,
    causal: bool = False,
    debug: bool = False,
    scale: Any = None,
) -> Any:
    if causal and q.extents[2] != k.extents[2]:
        raise Unsupported("its causal mask is aligned with the last key")
    return attention(op, q, k, v, None, dropout, causal, scale)

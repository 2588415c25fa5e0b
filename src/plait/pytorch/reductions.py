"""Rows for reductions, softmax and normalisations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from plait.base.dtypes import BOOL, F64, I64
from plait.base.sizes import product
from plait.graph import ir
from plait.pytorch.metadata import Unsupported
from plait.pytorch.table import Op, axes_of, known, row

_MEAN = 1  # among ATen's reductions of a loss


def _reduced(op: Op, function: Callable[..., Any], x: Any, dim: Any) -> Any:
    """With the axes kept, as normalisations have them, so that equal reductions are one."""
    return op.reshaped(function(x, axes_of(x, dim), keepdims=True), op.shape)


def _total(
    function: Callable[..., Any], op: Op, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    x = op.widened(op.cast(x, op.dtype))
    return _reduced(op, partial(function, dtype=x.dtype), x, dim)


row("sum sum.dim_IntList")(partial(_total, np.sum))
row("prod prod.dim_int")(partial(_total, np.prod))
row("amax max")(lambda op, x, dim=None, keepdim=False: _reduced(op, np.max, x, dim))
row("amin min")(lambda op, x, dim=None, keepdim=False: _reduced(op, np.min, x, dim))


@row("mean mean.dim")
def mean(op: Op, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _reduced(op, np.mean, op.promoted(x), dim)


def _logical(function: Callable[..., Any], op: Op, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """Unlike other reductions, these take an empty list of dimensions for none."""
    x = op.cast(x, BOOL)
    return x if isinstance(dim, list) and not dim else _reduced(op, function, x, dim)


row("any any.dim any.dims")(partial(_logical, np.any))
row("all all.dim all.dims")(partial(_logical, np.all))


def _position(function: Callable[..., Any], op: Op, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return op.reshaped(function(x, None if dim is None or not x.ndim else known(dim)), op.shape)


row("argmax")(partial(_position, np.argmax))
row("argmin")(partial(_position, np.argmin))
row("max.dim")(
    lambda op, x, dim, keepdim=False: (_reduced(op, np.max, x, dim), _position(np.argmax, op, x, dim))
)
row("min.dim")(
    lambda op, x, dim, keepdim=False: (_reduced(op, np.min, x, dim), _position(np.argmin, op, x, dim))
)


@row("var_mean.correction")
def var_mean(op: Op, x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    x, correction = op.widened(x), 1 if correction is None else known(correction)
    return _reduced(op, partial(np.var, ddof=correction), x, dim), _reduced(op, np.mean, x, dim)


row("var.correction")(lambda *args, **options: var_mean(*args, **options)[0])
row("std.correction")(lambda *args, **options: np.sqrt(var_mean(*args, **options)[0]))


@row("linalg_vector_norm")
def vector_norm(
    op: Op, x: Any, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    x = op.promoted(x)
    if known(order) == 0:
        return _reduced(op, np.sum, op.cast(x != 0, x.dtype), dim)
    if np.isinf(order):
        return _reduced(op, np.max if order > 0 else np.min, abs(x), dim)
    return _reduced(op, np.sum, (x if order == 2 else abs(x)) ** order, dim) ** (1 / order)


@row("cumsum")
def cumsum(op: Op, x: Any, dim: Any, dtype: Any = None) -> Any:
    x = op.cast(x, op.dtype)
    x = op.cast(x, F64) if x.dtype == np.float32 else op.widened(x)  # PyTorch's accumulators
    return np.cumsum(x, known(dim), x.dtype) if x.ndim else x


def softmax(x: Any, axes: tuple[int, ...]) -> Any:
    e = np.exp(x - x.max(axes, keepdims=True))
    return e / e.sum(axes, keepdims=True)


row("_softmax")(lambda op, x, dim, half_to_float: softmax(op.promoted(x), axes_of(x, dim)))


@row("_safe_softmax")
def safe_softmax(op: Op, x: Any, dim: Any, dtype: Any = None) -> Any:
    """A row that is masked throughout gives zeros."""
    x, axes = op.promoted(x), axes_of(x, dim)
    plain = softmax(x, axes)
    result = np.where(x.max(axes, keepdims=True) == -np.inf, 0, plain)
    scores, mask = x.node.args if x.node.op == ir.Map("add") else (x.node, None)
    if axes == (x.ndim - 1,) and isinstance(ir.behind_reshapes(scores).op, ir.Contract):
        op.guarded[op.cast(result, x.dtype).node] = plain, mask and op.array(mask)
    return result


@row("_log_softmax")
def log_softmax(op: Op, x: Any, dim: Any, half_to_float: bool) -> Any:
    x, axes = op.promoted(x), axes_of(x, dim)
    shifted = x - x.max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


@row("nll_loss_backward")
def nll_loss_backward(
    op: Op, grad: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: Any, total_weight: Any
) -> Any:
    """PyTorch's decomposition scatters. The forward pass has checked the targets."""
    classes, target = x.extents[-1], op.along(op.cast(target, I64), 0, x.ndim)
    grad = -op.along(op.promoted(grad), 0, x.ndim)
    grad = grad / op.promoted(total_weight) if reduction == _MEAN else grad
    grad = grad if weight is None else grad * op.promoted(weight)
    return np.where((op.positions(classes) == target) & (target != op.cast(ignored, I64)), grad, 0)


def _normalised(op: Op, x: Any, axes: tuple[int, ...], eps: Any) -> tuple[Any, Any, Any]:
    """And the mean and the reciprocal of the standard deviation."""
    x = op.widened(x)
    centre = x.mean(axes, keepdims=True)
    scale = 1 / np.sqrt(x.var(axes, keepdims=True) + op.cast(eps, x.dtype))
    return (x - centre) * scale, centre, scale


def _affine(op: Op, x: Any, weight: Any, bias: Any, place: Callable[[Any], Any]) -> Any:
    x = x if weight is None else x * place(op.cast(weight, x.dtype))
    return x if bias is None else x + place(op.cast(bias, x.dtype))


@row("native_layer_norm")
def layer_norm(op: Op, x: Any, shape: Any, weight: Any, bias: Any, eps: Any) -> Any:
    result, *moments = _normalised(op, x, tuple(range(x.ndim - len(shape), x.ndim)), eps)
    return _affine(op, result, weight, bias, lambda each: each), *moments


@row("native_group_norm")
def group_norm(
    op: Op, x: Any, weight: Any, bias: Any, batch: Any, channels: Any, area: Any, groups: Any, eps: Any
) -> Any:
    grouped = op.reshaped(x, (batch, groups, channels // known(groups), *x.extents[2:]))
    result, *moments = _normalised(op, grouped, tuple(range(2, grouped.ndim)), eps)
    result = _affine(op, op.reshaped(result, x.extents), weight, bias, lambda each: op.along(each, 1, x.ndim))
    return result, *[op.reshaped(each, (batch, groups)) for each in moments]


@row("_native_batch_norm_legit_no_training")
def batch_norm(
    op: Op, x: Any, weight: Any, bias: Any, centre: Any, variance: Any, momentum: Any, eps: Any
) -> Any:
    if any(op.results[1:]):
        raise Unsupported("its saved statistics are needed, and differ from device to device")
    x = op.widened(x)
    scale = 1 / np.sqrt(op.cast(variance, x.dtype) + op.cast(eps, x.dtype))
    scale = scale if weight is None else scale * op.cast(weight, x.dtype)
    result = (x - op.along(op.cast(centre, x.dtype), 1, x.ndim)) * op.along(scale, 1, x.ndim)
    return _affine(op, result, None, bias, lambda each: op.along(each, 1, x.ndim)), None, None


@row("_native_batch_norm_legit.no_stats")
def batch_norm_of_batch(
    op: Op, x: Any, weight: Any, bias: Any, training: bool, momentum: Any, eps: Any
) -> Any:
    if not training:
        raise Unsupported("it has no statistics to use")
    result, *moments = _normalised(op, x, (0, *range(2, x.ndim)), eps)
    result = _affine(op, result, weight, bias, lambda each: op.along(each, 1, x.ndim))
    return result, *[op.along(each, 0, 1) for each in moments]


@row("_native_batch_norm_legit_functional")
def batch_norm_with_update(
    op: Op,
    x: Any,
    weight: Any,
    bias: Any,
    centre: Any,
    variance: Any,
    training: bool,
    momentum: Any,
    eps: Any,
) -> Any:
    """Its last results are the new running statistics."""
    if not training:
        return *batch_norm(op, x, weight, bias, centre, variance, momentum, eps), centre, variance
    result, own_centre, scale = batch_norm_of_batch(op, x, weight, bias, True, momentum, eps)
    count = op.cast(product((x.extents[0], *x.extents[2:])), scale.dtype)
    spread = op.along(op.widened(x).var((0, *range(2, x.ndim)), keepdims=True), 0, 1) * count / (count - 1)
    share = op.cast(momentum, scale.dtype)
    pairs = (own_centre, centre), (spread, variance)
    return (
        result,
        own_centre,
        scale,
        *[share * new + (1 - share) * op.cast(old, new.dtype) for new, old in pairs],
    )

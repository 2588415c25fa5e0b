"""`.reduce` of the binary ufuncs that have no function of their own, as np.add has np.sum.

A short axis is combined one element after another, as NumPy does it. A long one needs a formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.dtypes import BOOL, FLOATS, U8, wide
from plait.graph.ops import OPS
from plait.trace.array import Traced
from plait.trace.dispatch import RULES
from plait.trace.elementwise import example, fill
from plait.trace.number import pinned
from plait.trace.reductions import UNSET, Domain, given, into, working_dtype

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_MOST_UNROLLED = 16

# The formulas take the elements and the axes to reduce, and keep those axes.


def _by_row(name: str, x: Any, axes: tuple[int, ...]) -> Any:
    domain = Domain.of(x.tracer, x, axes, keepdims=True)
    return domain.result(domain.reduce(name, x.node, keepdims=True), x.dtype)


def _extreme_number(name: str, x: Any, axes: tuple[int, ...]) -> Any:
    return _by_row(f"f{name}" if x.dtype in FLOATS else name, x, axes)


def _log_of_sum(exp: np.ufunc, octave: float, x: Any, axes: tuple[int, ...]) -> Any:
    """The largest terms are counted and not added, so that small ones are not lost beside 1."""
    top = x.max(axes, keepdims=True)
    ties = (x == top).sum(axes, x.dtype, keepdims=True)
    return top + np.log1p(np.where(x == top, 0, exp(x - top)).sum(axes, keepdims=True) + (ties - 1)) / octave


def _length(x: Any, axes: tuple[int, ...]) -> Any:
    """Scaled by a power of two, so that the squares neither overflow nor vanish. Infinity beats NaN."""
    top = np.where(np.isnan(x), 0, abs(x)).max(axes, keepdims=True)
    info = np.finfo(x.dtype)
    unit = np.exp2(np.clip(np.floor(np.log2(top)), info.minexp, -info.minexp))
    return np.where(np.isinf(top), top, np.sqrt(np.square(x * (1 / unit)).sum(axes, keepdims=True)) * unit)


def _parity(x: Any, axes: tuple[int, ...]) -> Any:
    return x.astype(BOOL).sum(axes, U8, keepdims=True) & 1


def _bitwise(name: str, x: Any, axes: tuple[int, ...]) -> Any:
    if x.dtype == BOOL:
        return (
            _parity(x, axes)
            if name == "xor"
            else (np.all if name == "and" else np.any)(x, axes, keepdims=True)
        )
    return _by_row(f"bitwise_{name}", x, axes)


def _difference(x: Any, axes: tuple[int, ...]) -> Any:
    first, rest = np.split(x, [1], axes[0])
    return first - rest.sum(axes, x.dtype, keepdims=True)


_FORMULAS: dict[np.ufunc, Callable[[Any, tuple[int, ...]], Any]] = {
    np.fmax: partial(_extreme_number, "max"),
    np.fmin: partial(_extreme_number, "min"),
    np.logaddexp: partial(_log_of_sum, np.exp, 1.0),
    np.logaddexp2: partial(_log_of_sum, np.exp2, math.log(2)),
    np.hypot: _length,
    np.logical_xor: _parity,
    np.bitwise_and: partial(_bitwise, "and"),
    np.bitwise_or: partial(_bitwise, "or"),
    np.bitwise_xor: partial(_bitwise, "xor"),
    np.subtract: _difference,
}


def _all_at_once(ufunc: np.ufunc, domain: Domain, values: Any, first: Any) -> Any:
    if domain.mask is not None:  # NumPy has seen to it that there is a first value
        neutral = first if ufunc in (np.fmax, np.fmin) else np.array(ufunc.identity or 0).astype(values.dtype)
        values = np.where(domain.mask, values, neutral)
    values = values.astype(wide(values.dtype))
    if ufunc is np.subtract and first is not None:
        return first - values.sum(domain.axes, values.dtype, keepdims=True)
    result = _FORMULAS[ufunc](values, domain.axes).astype(values.dtype)
    return result if first is None else ufunc(first, result)


def _one_by_one(ufunc: np.ufunc, domain: Domain, values: Any, total: Any) -> Any:
    def pieces(array: Any) -> Any:
        return np.split(array, values.shape[domain.axes[0]], domain.axes[0]) if domain.axes else [array]

    masks = None if domain.mask is None else pieces(np.broadcast_to(domain.mask, values.shape))
    for k, piece in enumerate(pieces(values)):
        following = piece if total is None else ufunc(total, piece)
        total = following if masks is None else np.where(masks[k], following, total)
    return total


def _reduce(
    ufunc: np.ufunc,
    tracer: Tracer,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = UNSET,
    where: Any = True,
) -> Traced:
    array, axis, initial = tracer.lift(a), pinned(axis), given(initial, UNSET)
    dtype = working_dtype(ufunc, dtype, array, out)
    ufunc.reduce(array.dummy(), axis, dtype)
    domain = Domain.of(tracer, array, axis, keepdims, where)
    start = None if initial is UNSET or initial is None else tracer.operand(initial)
    options: dict[str, Any] = (
        {} if initial is UNSET else {"initial": None if start is None else example(start)}
    )
    if domain.mask is not None:
        options["where"] = [True]
    empty = not tracer.assume.at_most(1, domain.count)
    dtype = tracer.supported(ufunc.reduce(np.ones(int(not empty), array.dtype), 0, dtype, **options).dtype)
    if initial is UNSET and ufunc.identity is not None:
        start = ufunc.reduce(np.ones(0, dtype), 0, dtype)
    first: Any = None if start is None else Traced(tracer, tracer.node(start, dtype), ())
    short = len(domain.axes) <= 1 and isinstance(domain.count, int) and domain.count <= _MOST_UNROLLED
    if empty:
        result: Any = Traced(tracer, fill(tracer, first.node, domain.shape(keepdims=True)), ())
    elif short:
        result = _one_by_one(ufunc, domain, array.astype(dtype), first)
    elif ufunc in _FORMULAS:
        result = _all_at_once(ufunc, domain, array.astype(dtype), first)
    else:
        options |= {"initial": initial} if "initial" in options else {}
        options |= {"axis": axis, "dtype": dtype, "keepdims": domain.keepdims, "where": given(where, True)}
        return into(tracer, out, RULES["library"](tracer, ufunc.reduce, a, **options))
    return into(tracer, out, domain.result(result.node, dtype))


# With AVX-512, NumPy's loops for power and arctan2 do not reduce one element after another.
for _op in OPS.values():
    if _op.ufunc is not None and _op.ufunc.nin == 2 and _op.ufunc not in (np.ldexp, np.power, np.arctan2):
        RULES.setdefault((_op.ufunc, "reduce"), partial(_reduce, _op.ufunc))

"""Sums, extremes and moments. NumPy runs each on one element first, for its dtype and its errors."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.dtypes import BOOL, F32, F64, FLOATS, I64, DType, wide
from plait.base.sizes import Shape, Size, dense_strides, product
from plait.graph import ir
from plait.graph.ir import Node
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.dispatch import RULES, refuse, rule
from plait.trace.elementwise import apply, broadcast_shapes, example, fill, map_ufunc, same_shape
from plait.trace.number import pinned
from plait.trace.writes import apart, deliver, target

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

UNSET: Any = object()
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}
_ON_BOOL = {"sum": "any", "prod": "all"}


def given(value: Any, default: Any) -> Any:
    """Wrappers of NumPy's functions pass its marker for an argument that was left out."""
    return default if value is UNSET or type(value).__name__ == "_NoValueType" else value


@dataclass(frozen=True)
class Domain:
    """Which elements of `array` are reduced together."""

    tracer: Tracer
    array: Traced
    axes: tuple[int, ...]
    keepdims: bool
    mask: Traced | None

    @staticmethod
    def of(tracer: Tracer, array: Traced, axis: Any, keepdims: Any, where: Any = True) -> Domain:
        """`axis` is one that NumPy has accepted."""
        listed = range(array.ndim) if axis is None or not array.ndim else axis
        listed = listed if isinstance(listed, tuple | range) else (listed,)
        axes = tuple(sorted(operator.index(each) % array.ndim for each in listed))
        mask = None if given(where, True) is True else tracer.lift(where)
        if mask is not None:
            if isinstance(where, np.ndarray) and mask.dtype != BOOL:
                np.sum(mask.dummy(), where=mask.dummy())  # raises NumPy's error
            if not same_shape(tracer, broadcast_shapes(tracer, [array.extents, mask.extents]), array.extents):
                raise ValueError(f"`where` of shape {mask.extents} does not broadcast to {array.extents}")
        return Domain(tracer, array, axes, bool(given(keepdims, False)), mask)

    @property
    def count(self) -> Size:
        extents = self.array.extents
        return product(extents[axis] for axis in self.axes)

    def shape(self, keepdims: bool) -> Shape:
        extents = enumerate(self.array.extents)
        return tuple(1 if i in self.axes else n for i, n in extents if keepdims or i not in self.axes)

    def reduce(self, name: str, node: Node, keepdims: bool, neutral: Node | None = None) -> Node:
        """`neutral` stands for the elements that are masked off, and is the result if there are none."""
        tracer, shape = self.tracer, self.shape(keepdims)
        if neutral is None and (self.mask is not None or self.count == 0):
            neutral = tracer.node(_UFUNCS[name].identity, node.dtype)
        if neutral is not None and self.count == 0:
            return fill(tracer, neutral, shape)
        if neutral is not None and self.mask is not None:
            node = apply(tracer, "where", tracer.cast(self.mask.node, BOOL), node, neutral)
        if self.axes:
            return tracer.emit(ir.Reduce(name, self.axes), (node,), shape, node.dtype)
        if name == "sum" and node.dtype in FLOATS:
            return apply(tracer, "add", node, tracer.node(0, node.dtype))  # a sum is never -0.0
        return node

    def divide(self, total: Node, keepdims: bool, ddof: Any = 0) -> Node:
        """`total` over the number of elements. NumPy divides in float64, and rounds to the total's dtype."""
        tracer, count = self.tracer, self.count
        if self.mask is None and isinstance(count, int):
            divisor = max(count - ddof, 0)
            # A float64 quotient of two float32 numbers rounds to their float32 quotient.
            dtype = F32 if total.dtype == F32 and float(np.float32(divisor)) == divisor else F64
            node = tracer.node(divisor, dtype)
        else:
            if self.mask is None:
                node = tracer.emit(ir.SizeValue(count), (), (), I64)
            else:
                node = self.reduce("sum", fill(tracer, tracer.node(1, I64), self.array.extents), keepdims)
            node = tracer.cast(node, F64)
            if ddof != 0:
                node = apply(tracer, "subtract", node, tracer.node(ddof, F64))
                node = apply(tracer, "maximum", node, tracer.node(0, F64))
        return tracer.cast(apply(tracer, "divide", tracer.cast(total, node.dtype), node), total.dtype)

    def total(self, node: Node, dtype: DType, keepdims: bool) -> Node:
        return self.reduce("any" if dtype == BOOL else "sum", self.tracer.cast(node, wide(dtype)), keepdims)

    def result(self, node: Node, dtype: DType) -> Traced:
        """The value as NumPy returns it, with the axes that remain in the order that they had."""
        shape, ndim = self.shape(self.keepdims), self.array.ndim
        if len(node.shape) != len(shape):
            node = self.tracer.emit(ir.Reshape(), (node,), shape, node.dtype)
        layouts = tuple(each.layout for each in (self.array, self.mask) if each is not None)
        strides = dense_strides(self.shape(True), layout.iteration_order(ndim, layouts))
        strides = tuple(s for axis, s in enumerate(strides) if self.keepdims or axis not in self.axes)
        return Traced(self.tracer, self.tracer.cast(node, dtype), strides, not shape)


def into(tracer: Tracer, out: Any, result: Traced, exactly: bool = False) -> Traced:
    """The result of a call with `out=`. NumPy may keep a partial result there, so its dtype must hold one."""
    if out is not None:
        dtype = target(tracer, out[0] if isinstance(out, tuple) else out, "output array").dtype
        holds = np.can_cast(result.dtype, dtype) or (dtype in FLOATS and result.dtype in FLOATS)
        if dtype != result.dtype and (exactly or not holds):
            problem = f"`out=` of dtype {dtype} for a result of dtype {result.dtype} has no fused form"
            raise refuse(problem, "Assign the result to it, as in out[...] = result.")
    return deliver(tracer, out, result)


def working_dtype(ufunc: np.ufunc, dtype: Any, array: Traced, out: Any) -> Any:
    """Without a `dtype`, NumPy reduces in what the elements and an output promote to."""
    if dtype is not None or not isinstance(out, np.ndarray):
        return dtype
    return ufunc.resolve_dtypes((out.dtype, array.dtype, None), casting="unsafe", reduction=True)[0]


def _fold(
    name: str,
    tracer: Tracer,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = UNSET,
    where: Any = True,
) -> Traced:
    ufunc, array, axis = _UFUNCS[name], tracer.lift(a), pinned(axis)
    dtype = working_dtype(ufunc, dtype, array, out)
    dtype = tracer.supported(ufunc.reduce(array.dummy(), axis, dtype).dtype)
    domain = Domain.of(tracer, array, axis, keepdims, where)
    initial = given(initial, UNSET)
    if initial is UNSET and ufunc.identity is not None:
        start = None
    elif initial is UNSET or initial is None:
        start = None
        if domain.mask is not None:
            ufunc.reduce(array.dummy(), where=[True], initial=None)  # raises NumPy's error
        if not tracer.assume.at_most(1, domain.count):
            ufunc.reduce(np.empty(0), initial=None)
    else:
        first = tracer.operand(initial)
        if isinstance(first, Traced) and first.ndim:
            raise ValueError("setting an array element with a sequence.")
        ufunc.reduce(array.dummy(), axis, dtype, initial=example(first))
        start = tracer.node(first, dtype)
    working = wide(dtype) if name in _ON_BOOL else dtype
    node = tracer.cast(tracer.cast(array.node, dtype), working)
    name = _ON_BOOL.get(name, name) if dtype == BOOL else name
    if start is not None and ufunc.identity is None:
        tracer.assume.at_most(1, domain.count)
    node = domain.reduce(name, node, domain.keepdims, start if ufunc.identity is None else None)
    if start is not None:
        node = apply(tracer, _UFUNCS[name].__name__, tracer.cast(start, working), node)
    return into(tracer, out, domain.result(node, dtype))


def _extreme(name: str, tracer: Tracer, a: Any, axis: Any = None, *args: Any, **options: Any) -> Traced:
    return _fold(name, tracer, a, axis, None, *args, **options)


for _name, _ufunc in _UFUNCS.items():
    RULES[_ufunc, "reduce"] = partial(_fold, _name)
    _rule: Callable[..., Traced] = partial(_fold if _name in _ON_BOOL else _extreme, _name)
    rule(getattr(np, _name), f"ndarray.{_name}")(_rule)
RULES["ndarray.any"], RULES["ndarray.all"] = partial(_fold, "any"), partial(_fold, "all")  # they take a dtype
RULES[np.amin], RULES[np.amax] = RULES[np.min], RULES[np.max]


def _position(
    name: str, tracer: Tracer, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> Traced:
    array, axis, function = tracer.lift(a), pinned(axis), getattr(np, name)
    function(array.dummy(), axis)
    domain = Domain.of(tracer, array, axis, keepdims)
    if not tracer.assume.at_most(1, domain.count):
        function(np.empty(0))  # raises NumPy's error
    shape = domain.shape(domain.keepdims)
    node = tracer.emit(ir.Reduce(name, domain.axes), (array.node,), shape, I64) if array.ndim else None
    result = Traced(tracer, node or tracer.node(0, I64), dense_strides(shape), not shape)
    return into(tracer, out, result, exactly=True)


rule(np.argmin, "ndarray.argmin")(partial(_position, "argmin"))
rule(np.argmax, "ndarray.argmax")(partial(_position, "argmax"))


@rule(np.ptp)
def ptp(tracer: Tracer, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Traced:
    high, low = (_extreme(name, tracer, a, axis, None, keepdims) for name in ("max", "min"))
    with nullcontext() if out is None else apart(tracer, out, [a]):
        return into(tracer, out, map_ufunc(tracer, np.subtract, high, low), exactly=True)


@rule(np.count_nonzero)
def count_nonzero(tracer: Tracer, a: Any, axis: Any = None, *, keepdims: Any = False) -> Traced:
    return _fold("sum", tracer, tracer.lift(a).astype(BOOL), axis, I64, keepdims=keepdims)


def _mean(domain: Domain, dtype: DType, forced: bool) -> Node:
    """With the reduced axes kept, so that a mean and a variance share their nodes."""
    node = domain.tracer.cast(domain.array.node, dtype) if forced else domain.array.node
    return domain.divide(domain.total(node, dtype, keepdims=True), keepdims=True)


@rule(np.mean, "ndarray.mean")
def mean(
    tracer: Tracer,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Traced:
    array, axis = tracer.lift(a), pinned(axis)
    dtype = working_dtype(np.add, dtype, array, out) if array.dtype in FLOATS else dtype
    result = tracer.supported(np.mean(array.dummy(), axis, dtype).dtype)
    domain = Domain.of(tracer, array, axis, keepdims, where)
    return into(tracer, out, domain.result(_mean(domain, result, dtype is not None), result))


def _spread(
    function: Callable[..., Any],
    tracer: Tracer,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = UNSET,
) -> Traced:
    array, axis, ddof = tracer.lift(a), pinned(axis), pinned(ddof)
    if given(correction, UNSET) is not UNSET:
        if ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        ddof = pinned(correction)
    known = None if given(mean, None) is None else tracer.operand(mean)
    options = {} if known is None else {"mean": example(known)}
    result = tracer.supported(function(array.dummy(), axis, dtype, keepdims=keepdims, **options).dtype)
    domain = Domain.of(tracer, array, axis, keepdims, where)
    if known is None:
        centre = _mean(domain, result, dtype is not None)
        working = np.result_type(wide(array.dtype), centre.dtype)
        deviation = apply(tracer, "subtract", tracer.cast(array.node, working), tracer.cast(centre, working))
    else:
        difference = map_ufunc(tracer, np.subtract, array, known)
        if not same_shape(tracer, difference.extents, array.extents):
            raise ValueError(f"`mean` does not broadcast to {array.extents}")
        deviation = tracer.cast(difference.node, wide(difference.dtype))
    squares = apply(tracer, "multiply", deviation, deviation)
    node = domain.divide(domain.total(squares, result, domain.keepdims), domain.keepdims, float(ddof))
    if function is np.std:
        node = apply(tracer, "sqrt", tracer.cast(node, node.dtype if node.dtype in FLOATS else F64))
    return into(tracer, out, domain.result(node, result))


rule(np.var, "ndarray.var")(partial(_spread, np.var))
rule(np.std, "ndarray.std")(partial(_spread, np.std))


@rule("welford")
def welford(tracer: Tracer, x: Any, axis: Any, keepdims: Any) -> tuple[Traced, ...]:
    array, axis = tracer.lift(x), pinned(axis)
    dtype = tracer.supported(np.mean(array.dummy(), axis).dtype)
    domain = Domain.of(tracer, array, axis, keepdims)
    source, axes, shape = tracer.cast(array.node, wide(dtype)), domain.axes, domain.shape(domain.keepdims)
    if not axes:  # each element is a sample of its own
        source, axes = tracer.emit(ir.Reshape(), (source,), (*shape, 1), source.dtype), (len(shape),)
    kinds = (source.dtype, source.dtype, I64)
    nodes = [
        tracer.emit(ir.Reduce("welford", axes, k), (source,), shape, kind) for k, kind in enumerate(kinds)
    ]
    return tuple(domain.result(node, node.dtype) for node in nodes)

"""`np.array`, `np.full` and their like, on traced values."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.dtypes import DType
from plait.base.sizes import dense_strides
from plait.graph import ir
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.dispatch import RULES, nested, rule
from plait.trace.elementwise import example, order_letter, same_shape
from plait.trace.number import Number, is_traced
from plait.trace.patches import reshaped
from plait.trace.views import as_shape
from plait.trace.writes import require_fit

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


def _gathered(tracer: Tracer, items: Any, dtype: DType) -> ir.Node:
    """Nested sequences as one value."""
    if not isinstance(items, list | tuple):
        return tracer.node(tracer.operand(items), dtype)
    if not any(map(is_traced, nested(items))):
        return tracer.lift(np.array(items, dtype)).node
    for item in items:
        require_fit(tracer, item, dtype)
    nodes = [_gathered(tracer, item, dtype) for item in items]
    shapes = [tracer.assume.resolve_all(node.shape) for node in nodes]
    if not all(same_shape(tracer, shapes[0], shape) for shape in shapes):
        raise ValueError("setting an array element with a sequence. The sequence has an inhomogeneous shape.")
    shape = tracer.assume.resolve_all(shapes[0])
    rows = tuple(reshaped(tracer, node, (1, *shape)) for node in nodes)
    return tracer.emit(ir.Concat(0), rows, (len(rows), *shape), dtype)


@rule(np.array)
def array(
    tracer: Tracer,
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
    device: Any = None,
) -> Traced:
    copy = {"ALWAYS": True, "IF_NEEDED": None, "NEVER": False}.get(getattr(copy, "name", ""), copy)
    result: Traced
    if type(object) is Traced and not object.scalar:
        result = object.astype(object.dtype if dtype is None else dtype, order, copy=bool(copy))
    else:
        leaves = nested(object)
        tracer.holds_numbers |= any(type(leaf) is Number for leaf in leaves)
        if dtype is None:
            kinds = [np.asarray(example(x) if is_traced(x) else x).dtype for x in leaves]
            dtype = functools.reduce(np.promote_types, kinds)
        node = _gathered(tracer, object, tracer.supported(np.dtype(dtype)))
        axes = range(len(node.shape))[:: -1 if order_letter(order, "K") == "F" else 1]
        result = Traced(tracer, node, dense_strides(node.shape, axes))
    if copy is False and result is not object:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return result[(None,) * (ndmin - result.ndim)] if result.ndim < ndmin else result


@rule(np.asarray, np.asanyarray)
def asarray(
    tracer: Tracer, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None, **options: Any
) -> Traced:
    return array(tracer, a, dtype, copy=copy, order=order_letter(order, "K"), **options)


def _packed(order: str, tracer: Tracer, a: Any, dtype: Any = None, *, like: Any = None) -> Traced:
    return array(tracer, a, dtype, copy=None, order=order, ndmin=1)


rule(np.ascontiguousarray)(functools.partial(_packed, "C"))
rule(np.asfortranarray)(functools.partial(_packed, "F"))


@rule(np.full)
def full(
    tracer: Tracer, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", **options: Any
) -> Traced:
    np.empty(0, None, order, **options)
    tracer.holds_numbers |= type(fill_value) is Number
    extents = as_shape(shape)
    like = Traced(tracer, tracer.node(0, tracer.lift(fill_value).dtype), ())
    result: Traced = RULES[np.full_like](tracer, like, fill_value, dtype, shape=shape)
    result.element_strides = dense_strides(
        extents, layout.named_order(order_letter(order, "C"), result.layout)
    )
    return result


def _filled(value: int, tracer: Tracer, shape: Any, dtype: Any = None, *args: Any, **options: Any) -> Traced:
    return full(tracer, shape, value, np.dtype(dtype), *args, **options)


rule(np.zeros, np.empty)(functools.partial(_filled, 0))
rule(np.ones)(functools.partial(_filled, 1))

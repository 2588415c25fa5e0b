"""Assignments, `+=`, `out=` and `where=`, with NumPy's rules for casting and broadcasting."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from plait.base.dtypes import BOOL, F64, FLOATS, DType
from plait.base.sizes import Shape
from plait.base.strided import may_share
from plait.graph.ir import Node
from plait.graph.ranges import integer_range
from plait.trace.array import Traced
from plait.trace.dispatch import RULES, check_owner, refuse, rule
from plait.trace.elementwise import (
    apply,
    broadcast_shapes,
    call_ufunc,
    example,
    fill,
    power_operator,
    result_layout,
    same_shape,
    spell,
)
from plait.trace.gathers import forbid
from plait.trace.patches import reshaped
from plait.trace.views import index_kind, window

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


def target(tracer: Tracer, value: Any, what: str = "assignment destination") -> Traced:
    """The traced array through which `value` is written."""
    if not isinstance(value, np.ndarray):
        raise TypeError("return arrays must be of ArrayType")
    array = tracer.shared(value)
    check_owner(array.tracer)
    if not (array.permit is None or array.permit()) or not array.writeable:
        raise ValueError(f"{what} is read-only")
    return array


def store(array: Traced, node: Node, mask: Traced | None = None) -> Traced:
    """Give a target the values of a node that broadcasts to its shape, where the mask is true."""
    tracer = array.tracer
    node = tracer.cast(node, array.dtype)
    if mask is not None:
        node = apply(tracer, "where", mask.node, node, array.node)
    array.node = fill(tracer, node, array.extents)
    return array


def _as_assigned(value: Any, dtype: DType) -> Any:
    cell = np.empty((), dtype)
    cell[()] = value
    return cell


def _fitted(tracer: Tracer, node: Node, shape: Shape) -> Node:
    """Unlike a ufunc, an assignment drops leading axes of 1."""
    given = own = tracer.assume.resolve_all(node.shape)
    while len(own) > len(shape) and tracer.assume.equate(own[0], 1):
        own = own[1:]
    pairs = zip(reversed(own), reversed(shape), strict=False)
    if len(own) > len(shape) or not all(a == 1 or tracer.assume.equate(a, b) for a, b in pairs):
        raise ValueError(
            f"could not broadcast input array from shape {spell(given)} into shape {spell(shape)}"
        )
    return reshaped(tracer, node, own) if len(own) < len(given) else node


def assigned(tracer: Tracer, value: Any, dtype: DType, shape: Shape) -> Node:
    """What assigning `value` puts into elements of this dtype. It broadcasts to `shape`."""
    if isinstance(value, list | tuple):
        value = RULES[np.array](tracer, value, dtype)
        if value.ndim > len(shape):
            raise ValueError("setting an array element with a sequence.")
    elif value is None or isinstance(value, str | bytes):
        value = _as_assigned(value, dtype)
    return _fitted(tracer, tracer.node(tracer.operand(value), dtype, _as_assigned), shape)


def require_fit(tracer: Tracer, value: Any, dtype: DType) -> None:
    """NumPy raises if a scalar does not fit the signed element that it is put into, where an array wraps."""
    if type(value) is not Traced or not value.scalar or dtype.kind != "i" or not tracer.whole_graph:
        return
    limits, number = np.iinfo(dtype), cast(Any, value)
    if value.dtype in FLOATS:
        forbid(tracer, np.isnan(number).node, "cannot convert float NaN to integer", ValueError)
        number = np.trunc(number.astype(F64))
    elif limits.min <= (known := integer_range(value.node))[0] and known[1] <= limits.max:
        return
    beyond = (number < limits.min) | (number >= limits.max + 1)
    forbid(tracer, beyond.node, f"a number is out of bounds for {dtype}", OverflowError)


def assign(tracer: Tracer, array: Traced, value: Any) -> None:
    """`array[...] = value`, for a target."""
    require_fit(tracer, value, array.dtype)
    if type(value) is Traced and value.memory is not None and value.place == array.place:
        return  # the second half of `x[i] += v`
    store(array, assigned(tracer, value, array.dtype, array.extents))


@rule(operator.setitem)
def setitem(tracer: Tracer, array: Any, key: Any, value: Any) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"'numpy.{array.dtype.name}' object does not support item assignment")
    array, key = target(tracer, array), key if isinstance(key, tuple) else (key,)
    if (kind := index_kind(key)) != "basic":
        RULES["assign selected" if kind == "mask" else "scatter"](tracer, array, key, value)
        return
    view = window(tracer, array, key)
    if not view.ndim and not any(part is ... for part in key) and isinstance(value, np.ndarray):
        array.dummy()[(0,) * array.ndim] = np.ones((1,) * value.ndim)  # NumPy may take no array here
    assign(tracer, view, value)


def _mask(tracer: Tracer, where: Any) -> Traced | None:
    if where is True:
        return None
    mask = tracer.lift(where)
    if isinstance(where, np.ndarray):
        np.copyto(mask.dummy(), mask.dummy(), where=mask.dummy())  # raises unless it is bool
    return Traced(tracer, tracer.cast(mask.node, BOOL), mask.element_strides)


@rule(np.copyto)
def copyto(tracer: Tracer, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not isinstance(dst, np.ndarray):
        raise TypeError(f"copyto() argument 1 must be a numpy.ndarray, not {dst.__class__.__name__}")
    array, value, mask = target(tracer, dst), tracer.operand(src), _mask(tracer, where)
    with np.errstate(all="ignore"):
        np.copyto(array.dummy(), example(value), casting)
    if mask is not None:
        mask.node = _fitted(tracer, mask.node, array.extents)
    store(array, _fitted(tracer, tracer.node(value, array.dtype, _as_copied), array.extents), mask)


def _as_copied(value: Any, dtype: DType) -> Any:
    np.copyto(cell := np.empty((), dtype), value, "unsafe")
    return cell


@rule("ndarray.fill")
def fill_method(tracer: Tracer, array: Traced, value: Any) -> None:
    if isinstance(value, np.ndarray | list | tuple) and tracer.lift(value).ndim:
        raise ValueError("setting an array element with a sequence.")
    if not array.scalar:
        assign(tracer, target(tracer, array), value)


@contextmanager
def apart(tracer: Tracer, out: Any, operands: Sequence[Any]) -> Iterator[Traced]:
    """The target of a function that writes part of its result before it has read all its operands."""
    array = target(tracer, out, "output array")
    others = [x for x in map(tracer.present, operands) if type(x) is Traced and not x.scalar]
    for other in others:
        memory = array.memory if other.memory is array.memory else None
        if other is array or (memory and may_share(memory.place(array.step), memory.place(other.step))):
            problem = (
                "what is written shares memory with an operand, which NumPy would read after it has changed"
            )
            raise refuse(problem, "Copy the operand first.")
    yield array
    for other in others:
        _ = other.node  # a read after the write, in case they are two arguments that overlap


def deliver(tracer: Tracer, out: Any, result: Traced) -> Traced:
    """The result of a call with `out=`, which must have just its shape. The rule checks the cast."""
    if out is None:
        return result
    array = target(tracer, out[0] if isinstance(out, tuple) and len(out) == 1 else out, "output array")
    if not same_shape(tracer, array.extents, result.extents):
        shapes = spell(result.extents), spell(array.extents)
        raise ValueError("a result of shape {} does not fit an output of shape {}".format(*shapes))
    return store(array, result.node)


def _stretch(tracer: Tracer, array: Traced, result: Traced, mask: Traced | None) -> Traced:
    shape = broadcast_shapes(tracer, [x.extents for x in (result, mask, array) if x is not None])
    if not same_shape(tracer, array.extents, shape):
        raise ValueError(
            f"non-broadcastable output operand with shape {spell(array.extents)} "
            f"doesn't match the broadcast shape {spell(shape)}"
        )
    return store(array, result.node, mask)


@rule("out")
def into(
    tracer: Tracer, ufunc: np.ufunc, method: str, inputs: Sequence[Any], out: Sequence[Any], **options: Any
) -> Any:
    """A ufunc's call or `outer` with `out=`, or with `where=`, which without an output leaves zeros."""
    arrays = [None if each is None else target(tracer, each, "output array") for each in out]
    mask, checks = _mask(tracer, options.pop("where", True)), len(tracer.checks)
    found = call_ufunc(tracer, ufunc, method, *inputs, **options)
    results = found if isinstance(found, tuple) else (found,)
    if mask is not None and len(tracer.checks) > checks:
        # An element that is left out must not raise, as a negative power would.
        del tracer.checks[checks:]
        inputs = [np.where(mask, x, True) if isinstance(x, Traced) else x for x in inputs]
        results = (call_ufunc(tracer, ufunc, method, *inputs, **options),)
    operands = [tracer.operand(x) for x in inputs]
    with np.errstate(all="ignore"):  # NumPy raises if it would not cast a result
        dummies = [x if x is None else x.dummy((1,) * results[0].ndim) for x in arrays]
        getattr(ufunc, method)(*map(example, operands), out=tuple(dummies), **options)
    for k, (array, result) in enumerate(zip(arrays, results, strict=True)):
        if array is None:
            shape, strides = result_layout(tracer, [x for x in (*operands, *arrays, mask) if x is not None])
            zeros = fill(tracer, tracer.node(0, result.dtype), shape)
            arrays[k] = store(Traced(tracer, zeros, strides, not shape), result.node, mask)
        elif ufunc.signature:
            deliver(tracer, array, result)
        else:
            _stretch(tracer, array, result, mask)
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


@rule(operator.iadd)
def update(tracer: Tracer, ufunc: np.ufunc, array: Traced, other: Any) -> Any:
    """`array += other` and its like."""
    if ufunc is not np.power:
        return into(tracer, ufunc, "__call__", (array, other), (array,))
    array, result = target(tracer, array, "output array"), power_operator(tracer, array, other)
    if not np.can_cast(result.dtype, array.dtype, "same_kind"):
        ufunc(array.dummy(), example(tracer.operand(other)), out=array.dummy())  # raises NumPy's error
    return _stretch(tracer, array, result, None)

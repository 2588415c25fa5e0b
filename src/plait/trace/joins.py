"""Concatenation, and the functions that are built on it."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from plait.base.sizes import dense_strides
from plait.graph import ir
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.dispatch import refuse, rule
from plait.trace.elementwise import example, same_shape
from plait.trace.indexing import take
from plait.trace.number import as_size, pinned
from plait.trace.views import expand_dims, ravel
from plait.trace.writes import apart, deliver

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


def _pieces(arrays: Any) -> list[Any]:
    if not hasattr(arrays, "__getitem__"):
        raise TypeError("the arrays to join must be passed as a sequence, such as a list or a tuple")
    return list(arrays)


@rule(np.concatenate)
def concatenate(tracer: Tracer, arrays: Any, axis: Any = 0, out: Any = None, **options: Any) -> Traced:
    if out is not None:
        if options.get("dtype") is not None:
            raise TypeError("concatenate() only takes `out` or `dtype` as an argument, but both were given.")
        with apart(tracer, out, _pieces(arrays)) as array:
            options["dtype"] = array.dtype
            return deliver(tracer, out, concatenate(tracer, arrays, axis, **options))
    operands, axis = [tracer.operand(piece) for piece in _pieces(arrays)], pinned(axis)
    with np.errstate(all="ignore"):
        dtype = tracer.supported(np.concatenate([example(x) for x in operands], axis, **options).dtype)
    pieces = [tracer.lift(operand) for operand in operands]
    if axis is None:
        pieces, axis = [ravel(tracer, piece) for piece in pieces], 0
    axis = int(axis) % pieces[0].ndim
    for number, piece in enumerate(pieces):
        for i, (first, extent) in enumerate(zip(pieces[0].extents, piece.extents, strict=True)):
            if i != axis and not tracer.assume.equate(first, extent):
                raise ValueError(
                    "all the input array dimensions except for the concatenation axis must match exactly, "
                    f"but along dimension {i}, the array at index 0 has size {first} "
                    f"and the array at index {number} has size {extent}"
                )
    extents = pieces[0].extents
    shape = (*extents[:axis], sum(piece.extents[axis] for piece in pieces), *extents[axis + 1 :])
    node = tracer.emit(ir.Concat(axis), tuple(tracer.node(piece, dtype) for piece in pieces), shape, dtype)
    order = layout.concatenation_order([piece.layout for piece in pieces])
    return Traced(tracer, node, dense_strides(shape, order))


@rule(np.stack)
def stack(tracer: Tracer, arrays: Any, axis: Any = 0, out: Any = None, **options: Any) -> Traced:
    pieces = [tracer.lift(piece) for piece in _pieces(arrays)]
    if not all(same_shape(tracer, pieces[0].extents, piece.extents) for piece in pieces):
        raise ValueError("all input arrays must have the same shape")
    return concatenate(
        tracer, [expand_dims(tracer, piece, (axis,)) for piece in pieces], axis, out, **options
    )


@rule(np.repeat, "ndarray.repeat")
def repeat(tracer: Tracer, a: Any, repeats: Any, axis: Any = None) -> Traced:
    if isinstance(repeats, Traced):
        problem = "the shape of np.repeat depends on its counts, which are not known while tracing"
        raise refuse(problem, "Give constant counts.")
    array = tracer.lift(a)
    if axis is None or not array.ndim:
        array, axis = ravel(tracer, array), axis or 0
    at = normalize_axis_index(pinned(axis), array.ndim)
    if np.size(repeats) != 1:
        picks = np.repeat(np.arange(operator.index(array.shape[at])), pinned(repeats))
        return take(tracer, array, picks, at)
    if not tracer.assume.at_most(0, count := as_size(np.ravel(repeats)[0] if np.ndim(repeats) else repeats)):
        raise ValueError("negative dimensions are not allowed")
    before, extent, after = array.extents[:at], array.extents[at], array.extents[at + 1 :]
    node, shape = array.node, (*before, extent * count, *after)
    for op, middle in ((ir.Reshape(), 1), (ir.Broadcast(), count)):
        node = tracer.emit(op, (node,), (*before, extent, middle, *after), array.dtype)
    return Traced(tracer, tracer.emit(ir.Reshape(), (node,), shape, array.dtype), dense_strides(shape))


def _at_least(tracer: Tracer, ndim: int, value: Any) -> Traced:
    array = tracer.lift(value)
    return array if array.ndim >= ndim else expand_dims(tracer, array, tuple(range(ndim - array.ndim)))


@rule(np.atleast_1d)
def atleast_1d(tracer: Tracer, *values: Any) -> Any:
    arrays = tuple(_at_least(tracer, 1, tracer.shared(value)) for value in values)
    return arrays[0] if len(arrays) == 1 else arrays


@rule(np.atleast_2d)
def atleast_2d(tracer: Tracer, *values: Any) -> Any:
    arrays = tuple(_at_least(tracer, 2, tracer.shared(value)) for value in values)
    return arrays[0] if len(arrays) == 1 else arrays


@rule(np.hstack)
def hstack(tracer: Tracer, tup: Any, **options: Any) -> Traced:
    pieces = [_at_least(tracer, 1, piece) for piece in _pieces(tup)]
    return concatenate(tracer, pieces, 0 if pieces[0].ndim == 1 else 1, **options)


@rule(np.vstack)
def vstack(tracer: Tracer, tup: Any, **options: Any) -> Traced:
    return concatenate(tracer, [_at_least(tracer, 2, piece) for piece in _pieces(tup)], 0, **options)


@rule(np.column_stack)
def column_stack(tracer: Tracer, tup: Any) -> Traced:
    pieces = [tracer.lift(piece) for piece in _pieces(tup)]
    return concatenate(tracer, [x if x.ndim > 1 else _at_least(tracer, 2, x).T for x in pieces], 1)

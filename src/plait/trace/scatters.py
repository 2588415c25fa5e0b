"""Assigning at integer arrays, also by another name, such as `put`. Of equal indices the last wins."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from plait.base.sizes import Shape, dense_strides, product
from plait.graph import ir
from plait.graph.ir import Node
from plait.graph.reductions import SCANS
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.dispatch import RULES, rule
from plait.trace.elementwise import broadcast_shapes, fill, same_shape
from plait.trace.gathers import position, require_whole_graph
from plait.trace.indexing import along_axis, confined, integers, mode_name, take
from plait.trace.keys import Selection, index_layout, select
from plait.trace.memory import Scattered
from plait.trace.number import pinned
from plait.trace.patches import reshaped, transposed
from plait.trace.rows import Row
from plait.trace.views import ravel, window
from plait.trace.writes import apart, assigned, store, target

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_MOST_ELEMENTS = 8  # of constant indices that are assigned one by one


@rule("put selected")
def put_selected(selection: Selection, value: Node, ufunc: str | None = None, given: Any = None) -> None:
    """`value` broadcasts to the selection's shape. `given` is the array that it was made from, if any."""
    view, picked, place = selection.view, selection.picked, selection.place
    tracer, rank = view.tracer, len(picked)
    value = fill(tracer, value, selection.shape)
    walk = selection.order(given)
    rest = tuple(k for k in range(len(value.shape)) if not place <= k < place + rank)
    rows = transposed(tracer, value, (*[place + k for k in walk], *rest))
    rows = reshaped(tracer, rows, (product(picked), *rows.shape[rank:]))
    if ufunc is None and _as_slices(selection, rows, walk):
        return
    positions = selection.positions()
    if not all(tracer.assume.at_most(1, extent) for extent in (*rows.shape, *view.extents)):
        return
    require_whole_graph(tracer, "assigning at an array of indices")
    # The kernel wraps indices itself, so those that are in memory need no copy.
    positions |= {axis: at.node for axis, at in selection.indices.items() if isinstance(at, Traced)}
    flat = [
        reshaped(tracer, transposed(tracer, fill(tracer, at, picked), walk), rows.shape[:1])
        for at in positions.values()
    ]
    routine = ir.Scatter("scatter" if ufunc is None else f"{ufunc}.at", tuple(positions), ufunc)
    call = ir.Call(routine, ((view.extents, view.dtype),), 0, (0,))
    store(view, tracer.emit(call, (*flat, rows, view.node), view.extents, view.dtype))
    if view.memory is not None:
        view.memory.scattered.append(Scattered(view.step, routine, (*flat, rows)))


def _as_slices(selection: Selection, rows: Node, walk: tuple[int, ...]) -> bool:
    """Assign through basic indices, if a few of those say the same."""
    view, indices, count = selection.view, selection.indices, rows.shape[0]
    tracer, source = view.tracer, Traced(view.tracer, rows, dense_strides(rows.shape))
    keys: list[tuple[dict[int, Any], Any]] = []  # the parts of the view's index, and that of `rows`
    if (runs := selection.runs()) is not None:
        start = 0
        for run in runs[1]:
            length = window(tracer, view, (*[slice(None)] * runs[0], run)).extents[runs[0]]
            keys.append(({runs[0]: run}, slice(start, start := start + operator.index(length))))  # type: ignore[arg-type]
    elif not any(type(index) is Traced for index in indices.values()) and count in range(1, _MOST_ELEMENTS):
        each = [index.transpose(walk).ravel().tolist() for index in np.broadcast_arrays(*indices.values())]
        keys = [({axis: at[k] for axis, at in zip(indices, each, strict=True)}, k) for k in range(count)]  # type: ignore[arg-type]
    for parts, taken in keys:
        piece: Any = window(tracer, source, (taken,))
        piece = np.moveaxis(piece, 0, runs[0]) if runs else piece
        store(window(tracer, view, tuple(parts.get(k, slice(None)) for k in range(view.ndim))), piece.node)
    return bool(keys)


@rule("scatter")
def scatter(tracer: Tracer, array: Traced, key: tuple[Any, ...], value: Any) -> None:
    selection = select(tracer, array, key)
    if type(value) is Traced and type(row := value.memory) is Row and not value.step and row.is_at(selection):
        return  # the second half of `x[i] += v`
    masked = len(key) == 1 and type(key[0]) is np.ndarray and key[0].dtype == bool
    unbuffered = masked and key[0].ndim == array.ndim
    if unbuffered and np.ndim(value) > 1:
        raise TypeError("boolean array indexing assignment requires a 0 or 1-dimensional input")
    with apart(tracer, array, [value] if unbuffered and np.ndim(value) else []):
        put_selected(selection, assigned(tracer, value, array.dtype, selection.shape), given=value)


def at(ufunc: np.ufunc, tracer: Tracer, a: Any, indices: Any, b: Any) -> None:
    if not isinstance(a, np.ndarray):
        raise TypeError("first operand must be array")
    array, value = target(tracer, a, "output array"), tracer.lift(b)
    with np.errstate(all="ignore"):
        ufunc.at(np.ones(1, array.dtype), [0], np.ones(1, value.dtype))
    selection = select(tracer, array, indices if isinstance(indices, tuple) else (indices,))
    shape = selection.shape
    if value.ndim > len(shape) or not same_shape(
        tracer, broadcast_shapes(tracer, [value.extents, shape]), shape
    ):
        raise ValueError("array is not broadcastable to correct shape")
    if selection.indices:
        put_selected(selection, value.node, ufunc.__name__)
    else:
        store(selection.view, tracer.lift(ufunc(selection.view, value)).node)


def _put_flat(tracer: Tracer, array: Traced, index: Any, value: Node) -> None:
    """At a vector of positions in C order."""
    size = product(array.extents)
    if array.ndim == 1 or layout.is_packed(array.layout, "C"):
        flat = array if array.ndim == 1 else ravel(tracer, array)
        put_selected(select(tracer, flat, (index,)), value)
        return
    if type(index) is Traced or not isinstance(size, int):
        index = Traced(tracer, position(tracer, tracer.lift(index).node, size, 0), (1,))
    elif index.size:
        index = Selection(ravel(tracer, array), {0: index}, index.shape, 0).constant(0)
    key = []
    for extent in reversed(array.shape):
        index, last = divmod(index, extent or 1)
        key.append(last)
    put_selected(select(tracer, array, tuple(key[::-1])), value)


def _cycled(tracer: Tracer, values: Any, array: Traced, count: Any) -> Node | None:
    """The values in C order, repeated or cut to `count`. None if there are none."""
    shape: Shape = values.extents if type(values) is Traced else np.shape(values)
    node = reshaped(
        tracer, fill(tracer, assigned(tracer, values, array.dtype, shape), shape), (product(shape),)
    )
    if node.shape == (0,) or node.shape[0] in (1, count):
        return None if node.shape == (0,) else node
    picks = np.arange(operator.index(tracer.extent(count)))
    return take(tracer, Traced(tracer, node, (1,)), picks, mode="wrap").node


@rule(np.put, "ndarray.put")
def put(tracer: Tracer, a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    if not isinstance(a, np.ndarray):
        raise TypeError(f"argument 1 must be numpy.ndarray, not {a.__class__.__name__}")
    array = target(tracer, a, "put: output array")
    np.zeros(1).put(0, 0, pinned(mode))
    index = np.ravel(integers(tracer, ind, lambda dummy: np.zeros(1).put(dummy, 0)))
    (count,), size = index_layout(index)[0], product(array.extents)
    if not tracer.assume.at_most(1, count):
        return
    if not tracer.assume.at_most(1, size):
        raise IndexError("cannot replace elements of an empty array")
    if (value := _cycled(tracer, v, array, count)) is not None:
        index = index if mode_name(mode) == "raise" else confined(tracer, index, size, mode_name(mode))
        _put_flat(tracer, array, index, value)


@rule(np.put_along_axis)
def put_along_axis(tracer: Tracer, arr: Any, indices: Any, values: Any, axis: Any) -> None:
    array = target(tracer, arr)
    if axis is None:
        if not layout.is_packed(array.layout, "C"):
            raise ValueError("assignment destination is read-only")  # NumPy's flat copy is
        array = ravel(tracer, array)
    axis = normalize_axis_index(0 if axis is None else pinned(axis), array.ndim)
    index = along_axis(tracer, array, indices)
    key = [
        index if k == axis else np.arange(operator.index(n)).reshape(-1, *[1] * (array.ndim - 1 - k))
        for k, n in enumerate(array.shape)
    ]
    scatter(tracer, array, tuple(key), values)


@rule(np.fill_diagonal)
def fill_diagonal(tracer: Tracer, a: Any, val: Any, wrap: Any = False) -> None:
    array = target(tracer, a)
    if array.ndim < 2:
        raise ValueError("array must be at least 2-d")
    shape = tuple(map(operator.index, array.shape))
    if array.ndim > 2 and len(set(shape)) > 1:
        raise ValueError("All dimensions of input must be of equal length")
    step = 1 + sum(shape[-1] ** k for k in range(1, array.ndim))
    index = np.arange(math.prod(shape) if wrap or array.ndim > 2 else min(shape) * shape[1], step=step)
    if (value := _cycled(tracer, val, array, index.size)) is not None:
        with apart(tracer, array, [val]):
            put_selected(select(tracer, array, np.unravel_index(index, shape)), value)


for _name in (*SCANS, "subtract", "divide"):
    RULES[getattr(np, _name), "at"] = partial(at, getattr(np, _name))

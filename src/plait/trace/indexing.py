"""Indexing with integer arrays, and the functions that do it by another name."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from plait.base.dtypes import BOOL, I64
from plait.base.sizes import at_most, dense_strides
from plait.graph import ir
from plait.graph.ir import Node
from plait.graph.ranges import integer_range
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.dispatch import RULES, rule
from plait.trace.elementwise import apply, broadcast_shapes, example, fill, spell
from plait.trace.gathers import followed_by, forbid, gathered, outside, position, size_node
from plait.trace.keys import Selection, from_sequence, select
from plait.trace.number import pinned
from plait.trace.rows import Row
from plait.trace.views import ravel, window
from plait.trace.writes import deliver

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_MODES: dict[object, str] = {0: "clip", 1: "wrap", 2: "raise", None: "raise"}


def selected(tracer: Tracer, selection: Selection) -> Node:
    view, place, shape = selection.view, selection.place, selection.shape
    if not selection.indices:
        return view.node
    if (runs := selection.runs()) is not None:
        axis, slices = runs
        pieces = tuple(window(tracer, view, (*[slice(None)] * axis, run)).node for run in slices)
        extents = (*view.extents[:axis], *selection.picked, *view.extents[axis + 1 :])
        node = tracer.emit(ir.Concat(axis), pieces, extents, view.dtype)
        order = (*selection.others[:place], axis, *selection.others[place:])
        return tracer.emit(ir.Transpose(order), (node,), shape, view.dtype)
    rank, others = len(selection.picked), selection.others
    axes: dict[int, int | Node] = {axis: k + rank * (k >= place) for k, axis in enumerate(others)}
    axes |= {axis: followed_by(tracer, at, len(others) - place) for axis, at in selection.positions().items()}
    return gathered(tracer, view.node, [axes[axis] for axis in range(view.ndim)], shape)


@rule("gather")
def gather(tracer: Tracer, array: Traced, key: tuple[Any, ...]) -> Traced:
    selection = select(tracer, array, key)
    scalar = not selection.shape and all(part is not ... for part in key)
    arrays = [part for part in key if isinstance(part, np.ndarray | list | tuple | range | bool | np.bool_)]
    if scalar or arrays:
        return Traced(tracer, selected(tracer, selection), selection.strides, scalar)
    view = selection.view
    strides = tuple(view.layout[1][axis] for axis in selection.others)
    row = Row(selection, strides, partial(selected, tracer), RULES["put selected"])
    result = Traced(tracer, row.node, strides)
    result.memory, result.writeable, result.permit = row, view.writeable, view.permit
    return result


def mode_name(mode: Any) -> str:
    """`mode` is one that NumPy has accepted."""
    mode = pinned(mode)
    name = _MODES.get(mode) or (mode.decode() if isinstance(mode, bytes) else mode)
    return next(known for known in _MODES.values() if known[0] == name[0].lower())


def integers(tracer: Tracer, indices: Any, function: Any) -> Any:
    """Indices as int64, traced or not. `function` is tried on an array, since NumPy casts only some."""
    if type(indices) is not Traced and not isinstance(indices, np.ndarray):
        indices = from_sequence(tracer, indices, I64)
    function(np.zeros(1, indices.dtype))
    if type(indices) is Traced:
        return Traced(tracer, tracer.cast(indices.node, I64), indices.element_strides)
    return np.asarray(indices, I64)


def confined(tracer: Tracer, index: Any, extent: Any, mode: str) -> Any:
    """int64 indices under the mode "wrap" or "clip", for an axis that is not empty."""
    if type(index) is not Traced and isinstance(extent, int):
        return np.asarray(index % extent if mode == "wrap" else index.clip(0, extent - 1))
    array = tracer.lift(index)
    if mode == "wrap":
        node = apply(tracer, "remainder", array.node, size_node(tracer, extent))
    else:
        node = apply(tracer, "clip", array.node, tracer.node(0, I64), size_node(tracer, extent - 1))
    return Traced(tracer, node, array.element_strides)


@rule(np.take, "ndarray.take")
def take(
    tracer: Tracer, a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise"
) -> Traced:
    array, axis = tracer.lift(a), pinned(axis)
    array.dummy().take(0, axis, mode=pinned(mode))
    index = integers(tracer, indices, np.zeros(1).take)
    if axis is None or not array.ndim:
        array, axis = ravel(tracer, array), 0
    axis %= array.ndim
    extents, picked = array.extents, index.extents if type(index) is Traced else index.shape
    shape = (*extents[:axis], *picked, *extents[axis + 1 :])
    if isinstance(out, np.ndarray):
        array.dummy().take([0], out=np.zeros(1, out.dtype))
    if not all(tracer.assume.at_most(1, extent) for extent in shape[: axis + len(picked)]):
        node = fill(tracer, tracer.node(0, array.dtype), shape)
    elif not tracer.assume.at_most(1, extents[axis]) and (0 not in shape or mode_name(mode) == "raise"):
        raise IndexError("cannot do a non-empty take from an empty axes.")
    elif extents[axis] == 0:
        node = fill(tracer, tracer.node(0, array.dtype), shape)
    else:
        if mode_name(mode) != "raise":
            index = confined(tracer, index, extents[axis], mode_name(mode))
        node = selected(tracer, Selection(array, {axis: index}, picked, axis))
    return deliver(tracer, out, Traced(tracer, node, dense_strides(shape), not shape))


def along_axis(tracer: Tracer, array: Traced, indices: Any) -> Traced:
    """The indices of `np.take_along_axis` or `np.put_along_axis`, which NumPy would accept."""
    index = tracer.lift(indices)
    if index.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if index.ndim != array.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    return index


@rule(np.take_along_axis)
def take_along_axis(tracer: Tracer, arr: Any, indices: Any, axis: Any = -1) -> Traced:
    array = tracer.lift(arr) if axis is not None else ravel(tracer, arr)
    axis = normalize_axis_index(0 if axis is None else pinned(axis), array.ndim)
    index, extents = along_axis(tracer, array, indices), array.extents
    try:
        shape = broadcast_shapes(tracer, [(*extents[:axis], 1, *extents[axis + 1 :]), index.extents])
    except ValueError:
        problem = f"shape mismatch: indices of shape {spell(index.extents)} do not fit {spell(extents)}"
        raise IndexError(problem) from None
    table = fill(tracer, array.node, (*shape[:axis], extents[axis], *shape[axis + 1 :]))
    at = position(tracer, index.node, extents[axis], axis, checked=0 not in shape)
    node = gathered(tracer, table, [at if k == axis else k for k in range(array.ndim)], shape)
    return Traced(tracer, node, layout.elementwise_strides(shape, (index.layout,)))


@rule(np.choose)
def choose(tracer: Tracer, a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Traced:
    """A select for each choice, which costs less than storing them all as a table."""
    index, options = tracer.lift(a), [tracer.operand(choice) for choice in choices]
    stacked = isinstance(choices, np.ndarray)
    with np.errstate(all="ignore"):
        examples = np.ones(1, choices.dtype) if stacked else [example(option) for option in options]
        dtype = tracer.supported(np.choose(np.zeros(1, index.dtype), examples, mode=pinned(mode)).dtype)
    shape = broadcast_shapes(tracer, [x.extents for x in (index, *options) if isinstance(x, Traced)])
    at, count = tracer.cast(index.node, I64), len(options)
    if mode_name(mode) != "raise":
        at = confined(tracer, Traced(tracer, at, index.element_strides), count, mode_name(mode)).node
    elif 0 not in shape and not (integer_range(at)[0] >= 0 and at_most(integer_range(at)[1] + 1, count)):
        forbid(tracer, outside(tracer, at, count), "invalid entry in choice array", ValueError)
    node = tracer.node(options[0], dtype)
    for k, option in enumerate(options[1:], 1):
        chosen = apply(tracer, "equal", at, tracer.node(k, I64), dtype=BOOL)
        node = apply(tracer, "where", chosen, tracer.node(option, dtype), node)
    return deliver(tracer, out, Traced(tracer, fill(tracer, node, shape), dense_strides(shape), not shape))


@rule("ndarray.choose")
def choose_method(tracer: Tracer, array: Traced, first: Any, *rest: Any, **options: Any) -> Traced:
    return choose(tracer, array, (first, *rest) if rest else first, **options)

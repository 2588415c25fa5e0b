"""Operations that may share memory with their operand: reshapes, transposes, indexing and broadcasts."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from plait.base.dtypes import BOOL
from plait.base.sizes import Shape, Size, cdiv, dense_strides, exact_quotient, product
from plait.graph import ir
from plait.graph.ir import Node
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.dispatch import RULES, rule
from plait.trace.elementwise import broadcast_shapes, order_letter, spell
from plait.trace.memory import Memory, Step
from plait.trace.number import as_size, pinned

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


def view_of(
    of: Traced, node: Node, strides: Shape, take: Callable[[Any, Any], Any], how: Any, offset: Size = 0
) -> Traced:
    """`node` is made by view operations, from `of.first` or from `of.node`."""
    tracer = of.tracer
    path: list[Node] = []
    while node is not of.first and node is not of._node:
        path.insert(0, node)
        node = node.args[0] if node.args else of.first  # an eager kernel's nodes keep no arguments
    if node is not of.first:
        node = of.first
        path = [node := tracer.emit(each.op, (node,), each.shape, each.dtype) for each in path]
    view = Traced(tracer, path[-1] if path else node, strides)
    if of.scalar:  # NumPy makes a new 0-d array of it first
        of = Traced(tracer, of.node, ())
    if of.memory is None:
        of.memory = Memory(tracer, of.node, of.element_strides)
    offset += of.step.offset if of.step else 0
    view.step = Step(of.step, take, how, view.first, tuple(path), strides, offset)
    view.memory, view.writeable, view.permit = of.memory, of.writeable, of.permit
    return view


def _scalar_again(of: Traced, result: Traced) -> Traced:
    """A scalar's methods give a scalar where an array's give a 0-d array."""
    return Traced(of.tracer, result.node, (), scalar=True) if of.scalar and not result.ndim else result


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_size, shape if np.iterable(shape) else (shape,)))


def _permuted(array: Traced, order: tuple[int, ...]) -> Traced:
    shape, strides = (tuple(sizes[axis] for axis in order) for sizes in array.layout)
    node = array.tracer.emit(ir.Transpose(order), (array.first,), shape, array.dtype)
    return _scalar_again(array, view_of(array, node, strides, np.ndarray.transpose, order))


@rule(np.transpose, "ndarray.transpose", "ndarray.T")
def transpose(tracer: Tracer, a: Any, *args: Any, **options: Any) -> Traced:
    array = tracer.lift(a)
    # An array without bytes, whose extents name its axes, shows where NumPy sends each.
    marked = np.empty(range(array.ndim), np.dtype([]))
    return _permuted(array, marked.transpose(*pinned(args), *pinned(options).values()).shape)


@rule(np.swapaxes, "ndarray.swapaxes")
def swapaxes(tracer: Tracer, a: Any, axis1: Any, axis2: Any) -> Traced:
    array = tracer.lift(a)
    i, j = normalize_axis_index(axis1, array.ndim, "axis1"), normalize_axis_index(axis2, array.ndim, "axis2")
    return _permuted(array, tuple(j if axis == i else i if axis == j else axis for axis in range(array.ndim)))


@rule(np.matrix_transpose, np.linalg.matrix_transpose, "ndarray.mT")
def matrix_transpose(tracer: Tracer, x: Any) -> Traced:
    np.matrix_transpose(tracer.lift(x).dummy())
    return swapaxes(tracer, x, -1, -2)


def _inferred(tracer: Tracer, size: Size, shape: Shape) -> Shape:
    """`shape` with its -1 worked out."""
    unknown = [axis for axis, extent in enumerate(shape) if not tracer.assume.at_most(0, extent)]
    if len(unknown) > 1:
        raise ValueError("can only specify one unknown dimension")
    known = product(extent for axis, extent in enumerate(shape) if axis not in unknown)
    if not unknown and tracer.assume.equate(known, size):
        return tracer.assume.resolve_all(shape)
    if unknown and tracer.assume.at_most(1, known):
        extent = exact_quotient(size, known)
        if extent is not None or tracer.assume.equate(size % known, 0):
            return (
                *shape[: unknown[0]],
                size // known if extent is None else extent,
                *shape[unknown[0] + 1 :],
            )
    raise ValueError(f"cannot reshape array of size {size} into shape {spell(shape)}")


def _reshaped(array: Traced, shape: Shape, order: str = "C", copy: bool | None = None) -> Traced:
    tracer = array.tracer
    if order == "F" or (order == "A" and layout.is_fortran(array.layout)):
        flipped = _reshaped(_permuted(array, tuple(range(array.ndim))[::-1]), shape[::-1], "C", copy)
        return _permuted(flipped, tuple(range(len(shape)))[::-1])
    if not copy and (strides := layout.reshaped_strides(array.layout, shape)) is not None:
        node = tracer.emit(ir.Reshape(), (array.first,), shape, array.dtype)
        return view_of(array, node, strides, np.ndarray.reshape, shape)
    if not copy:
        for extent in array.extents:
            tracer.assume.at_most(2, extent)  # or else NumPy might do without the copy
    if copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return Traced(tracer, tracer.emit(ir.Reshape(), (array.node,), shape, array.dtype), dense_strides(shape))


@rule(np.reshape)
def reshape(
    tracer: Tracer, a: Any, shape: Any = None, order: Any = "C", *, copy: Any = None, newshape: Any = None
) -> Traced:
    array, shape = tracer.lift(a), newshape if shape is None else shape  # its old name, until NumPy 2.4
    if (order := order_letter(order, "C")) == "K":
        raise ValueError("order 'K' is not permitted for reshaping")
    shape = array.extents if shape is None else _inferred(tracer, product(array.extents), as_shape(shape))
    return _scalar_again(array, _reshaped(array, shape, order, None if copy is None else bool(copy)))


@rule("ndarray.reshape")
def reshape_method(tracer: Tracer, array: Traced, first: Any, *rest: Any, **options: Any) -> Traced:
    return reshape(tracer, array, (first, *rest) if rest else first, **options)


def _flat(array: Traced, order: Any, copy: bool) -> Traced:
    order = order_letter(order, "C")
    if order == "K" and any(s == 0 and n != 1 for n, s in zip(*array.layout, strict=True)):
        axes = layout.iteration_order(array.ndim, (array.layout,))
    else:
        axes = layout.named_order(order, array.layout)
    if axes != tuple(range(array.ndim)):
        array = _permuted(array, axes)
    if not copy and not layout.is_packed(array.layout, "C"):
        copy = True
        for extent in array.extents:
            array.tracer.assume.at_most(2, extent)
    return _reshaped(array, (product(array.extents),), copy=copy or None)


@rule(np.ravel, "ndarray.ravel")
def ravel(tracer: Tracer, a: Any, order: Any = "C") -> Traced:
    return _flat(tracer.lift(a), order, copy=False)


@rule("ndarray.flatten")
def flatten(tracer: Tracer, array: Traced, order: Any = "C") -> Traced:
    return _flat(array, order, copy=True)


@rule(np.squeeze, "ndarray.squeeze")
def squeeze(tracer: Tracer, a: Any, axis: Any = None) -> Traced:
    array = tracer.lift(a)
    array.dummy().squeeze(axis := pinned(axis))
    if axis is None or not array.ndim:
        axes = tuple(i for i, extent in enumerate(array.extents) if not tracer.assume.distinguish(extent, 1))
    else:
        axes = normalize_axis_tuple(axis, array.ndim)
        if not all(tracer.assume.equate(array.extents[i], 1) for i in axes):
            raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    if not axes:
        return array
    return _reshaped(array, tuple(extent for i, extent in enumerate(array.extents) if i not in axes))


@rule(np.expand_dims)
def expand_dims(tracer: Tracer, a: Any, axis: Any) -> Traced:
    array = tracer.lift(a)
    ndim = np.expand_dims(array.dummy(), axis := pinned(axis)).ndim
    axes, extents = normalize_axis_tuple(axis, ndim), iter(array.extents)
    return _reshaped(array, tuple(1 if i in axes else next(extents) for i in range(ndim)))


def _stretched(array: Traced, shape: Shape, take: Callable[[Any, Any], Any]) -> Traced:
    node = array.tracer.emit(ir.Broadcast(), (array.first,), shape, array.dtype)
    view = view_of(array, node, layout.stretched(array.layout, len(shape)), take, shape)
    view.writeable = False
    return view


@rule(np.broadcast_to)
def broadcast_to(tracer: Tracer, array: Any, shape: Any, subok: bool = False) -> Traced:
    array, shape = tracer.lift(array), as_shape(shape)
    if not all(tracer.assume.at_most(0, extent) for extent in shape):
        raise ValueError("all elements of broadcast shape must be non-negative")
    pairs = zip(reversed(array.extents), reversed(shape), strict=False)
    if array.ndim > len(shape) or not all(old == 1 or tracer.assume.equate(old, new) for old, new in pairs):
        raise ValueError(f"cannot broadcast an array of shape {spell(array.extents)} to shape {spell(shape)}")
    return _stretched(array, tracer.assume.resolve_all(shape), np.broadcast_to)


def _broadcast_beside(array: Any, shape: tuple[int, ...]) -> Any:
    """Unlike those of np.broadcast_to, the results of np.broadcast_arrays can be written, with a warning."""
    return np.broadcast_arrays(array, np.broadcast_to(0, shape))[0]


@rule(np.broadcast_arrays)
def broadcast_arrays(tracer: Tracer, *args: Any, subok: bool = False) -> tuple[Traced, ...]:
    arrays = [Traced(tracer, x.node, ()) if x.scalar else x for x in map(tracer.shared, args)]
    shape = broadcast_shapes(tracer, [array.extents for array in arrays])
    return tuple(x if x.extents == shape else _stretched(x, shape, _broadcast_beside) for x in arrays)


def _range(tracer: Tracer, part: slice, extent: Size) -> tuple[Size, Size, int]:
    """The start, the length and the step of a slice."""
    try:
        start, stop = (None if bound is None else as_size(bound) for bound in (part.start, part.stop))
        step = 1 if part.step is None else operator.index(part.step)
    except TypeError:
        raise TypeError("slice indices must be integers or None or have an __index__ method") from None
    if step == 0:
        raise ValueError("slice step cannot be zero")
    at_most = tracer.assume.at_most
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamp(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        if at_most(0, bound):
            return bound if at_most(bound, high) else high
        return bound + extent if at_most(low, bound + extent) else low

    first, last = (
        (clamp(start, low), clamp(stop, high)) if step > 0 else (clamp(start, high), clamp(stop, low))
    )
    span = last - first if step > 0 else first - last
    length = cdiv(span, abs(step)) if at_most(0, span) else 0
    return (first if length != 0 else 0), length, (1 if length in (0, 1) else step)


def _position(tracer: Tracer, part: Any, extent: Size, axis: int) -> Size:
    index = as_size(part)
    position = index if tracer.assume.at_most(0, index) else index + extent
    if not (tracer.assume.at_most(0, position) and tracer.assume.at_most(position + 1, extent)):
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {extent}")
    return position


def index_kind(key: tuple[Any, ...]) -> str:
    """Whether the index is "basic", has a traced "mask", or else is "advanced"."""
    kind = "basic"
    for part in key:
        if hasattr(type(part), "defers_traced") or (type(part) is Traced and part.dtype == BOOL):
            return "mask"
        basic = part is ... or isinstance(part, int | np.integer | float | np.floating | str | slice | None)
        if not basic or isinstance(part, Traced | bool):
            kind = "advanced"
    return kind


def _spelled_out(array: Traced, key: tuple[Any, ...]) -> list[Any]:
    """The index with a part for every axis."""
    for part in key:
        if isinstance(part, float | np.floating | str):
            array.dummy()[pinned(part)]  # raises NumPy's error
    array.dummy()[tuple(part if part is None or part is ... else slice(None) for part in key)]
    rest = [slice(None)] * (array.ndim - sum(part is not None and part is not ... for part in key))
    at = next((i for i, part in enumerate(key) if part is ...), len(key))
    return [*key[:at], *rest, *key[at + 1 :]]


@rule(operator.getitem)
def getitem(tracer: Tracer, array: Traced, key: Any) -> Any:
    key = key if isinstance(key, tuple) else (key,)
    if (kind := index_kind(key)) != "basic":
        return RULES["select" if kind == "mask" else "gather"](tracer, array, key)
    view = window(tracer, array, key)
    return (
        view if view.ndim or any(part is ... for part in key) else Traced(tracer, view.node, (), scalar=True)
    )


def window(tracer: Tracer, array: Traced, key: tuple[Any, ...]) -> Traced:
    """The view that a basic index gives, even if that is one element."""
    ranges: list[tuple[Size, Size, int]] = []
    result: list[tuple[Size, Size]] = []  # extents and strides
    real_key: list[Any] = []
    extents, strides = array.layout
    for part in _spelled_out(array, key):
        axis = len(ranges)
        if part is None:
            result.append((1, 0))
        elif isinstance(part, slice):
            ranges.append(_range(tracer, part, extents[axis]))
            result.append((ranges[-1][1], strides[axis] * ranges[-1][2]))
            part = slice(*[None if n is None else as_size(n) for n in (part.start, part.stop, part.step)])
        else:
            part = _position(tracer, part, extents[axis], axis)
            ranges.append((part, 1, 1))
        real_key.append(part)
    starts, lengths, steps = (tuple(each[i] for each in ranges) for i in range(3))
    shape, new_strides = (tuple(each[i] for each in result) for i in range(2))
    node = tracer.emit(ir.Slice(starts, steps), (array.first,), lengths, array.dtype)
    if shape != lengths:
        node = tracer.emit(ir.Reshape(), (node,), shape, array.dtype)
    offset = sum((start * stride for start, stride in zip(starts, strides, strict=True)), 0)
    return view_of(array, node, new_strides, operator.getitem, (*real_key, ...), offset)

"""What an index with arrays in it selects, by NumPy's rules for advanced indexing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from plait.base.dtypes import BOOL, I64
from plait.base.sizes import Shape, Size, dense_strides, product
from plait.graph.ir import Node
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.assumptions import typical
from plait.trace.dispatch import RULES, nested, refuse
from plait.trace.elementwise import broadcast_shapes, spell
from plait.trace.gathers import position
from plait.trace.number import pinned
from plait.trace.views import window

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

Index: TypeAlias = Traced | np.ndarray[Any, Any]

_MOST_RUNS = 8


@dataclass(frozen=True)
class Selection:
    """The elements of `view` that `indices` pick along some of its axes.

    They broadcast to the shape `picked`, which lies at `place` among the view's other axes.
    """

    view: Traced
    indices: dict[int, Index]
    picked: Shape
    place: int

    @property
    def others(self) -> list[int]:
        return [axis for axis in range(self.view.ndim) if axis not in self.indices]

    @property
    def shape(self) -> Shape:
        return self._placed(self.picked, [self.view.extents[axis] for axis in self.others])

    @property
    def strides(self) -> Shape:
        """NumPy puts the picked axes outermost. Only if they are all, they lie as in the indices."""
        extents, strides = (tuple(sizes[axis] for axis in self.others) for sizes in self.view.layout)
        inner = dense_strides(extents, sorted(range(len(extents)), key=lambda k: -abs(typical(strides[k]))))
        outer = dense_strides(self.picked, self.order())
        return self._placed(tuple(stride * product(extents) for stride in outer), inner)

    def order(self, value: Any = None) -> layout.Order:
        """That in which NumPy takes the picked axes, to read them or to assign `value`."""
        rank, ndim = len(self.picked), len(self.shape)
        if any(self.view.extents[axis] != 1 for axis in self.others):
            return tuple(range(rank))
        layouts = [index_layout(index) for index in self.indices.values()]
        if isinstance(value, np.ndarray):
            strides = layout.stretched(index_layout(value), ndim)[-ndim:]
            layouts.append((self.picked, strides[self.place : self.place + rank]))
        return layout.iteration_order(rank, tuple(layouts))

    def _placed(self, picked: Shape, others: Shape | list[Size]) -> Shape:
        return (*others[: self.place], *picked, *others[self.place :])

    def positions(self) -> dict[int, Node]:
        """The indices, counted from the start and checked. NumPy checks no array if nothing is picked."""
        tracer, found = self.view.tracer, {}
        some = all(tracer.assume.at_most(1, extent) for extent in self.picked)
        for axis, index in self.indices.items():
            extent = self.view.extents[axis]
            if isinstance(index, Traced):
                found[axis] = position(tracer, index.node, extent, axis, checked=some or not index.ndim)
            elif some and isinstance(extent, int):
                found[axis] = tracer.lift(self.constant(axis)).node
            else:
                index = self.constant(axis, wrap=False) if some else index
                found[axis] = position(tracer, tracer.lift(index).node, extent, axis, checked=False)
        return found

    def constant(self, axis: int, wrap: bool = True) -> Any:
        """A constant index that is not empty, checked now."""
        index, extent, assume = self.indices[axis], self.view.extents[axis], self.view.tracer.assume
        assert not isinstance(index, Traced)
        for end in (int(index.max()), int(index.min())):
            if not assume.at_most(max(end + 1, -end), extent):
                raise IndexError(f"index {end} is out of bounds for axis {axis} with size {extent}")
        return np.where(index < 0, index + extent, index) if wrap and index.min() < 0 else index

    def runs(self) -> tuple[int, list[slice]] | None:
        """An axis and a few slices of it, if they together are the one index, a constant vector."""
        if len(self.indices) != 1:
            return None
        ((axis, index),) = self.indices.items()
        if isinstance(index, Traced) or index.ndim != 1 or not index.size:
            return None
        index = self.constant(axis, wrap=isinstance(self.view.extents[axis], int))
        found: list[slice] = []
        while index.size and len(found) < _MOST_RUNS:
            steps = np.diff(index)
            step = int(steps[0]) if steps.size and steps[0] else 1
            count = 1 + int(np.argmax(np.append((steps != step) | ((index[1:] < 0) != (index[0] < 0)), True)))
            if count < min(3, index.size) and step != 1:
                count, step = 1, 1
            first, last = int(index[0]), int(index[count - 1])
            stop = last + (1 if step > 0 else -1)
            found.append(slice(first, None if (stop < 0) != (last < 0) else stop, step))
            index = index[count:]
        return None if index.size else (axis, found)


def index_layout(index: Index) -> layout.Layout:
    if isinstance(index, Traced):
        return index.layout
    return index.shape, tuple(stride // index.itemsize for stride in index.strides)


def from_sequence(tracer: Tracer, items: Any, dtype: Any = None) -> Any:
    """An array of numbers in nested lists: a traced one only if some of them are."""
    if any(type(item) is Traced for item in nested(items)):
        return RULES[np.array](tracer, items, dtype)
    return np.asarray(pinned(items), dtype)


def _part(tracer: Tracer, part: Any) -> Any:
    """A slice, None, an ellipsis, an integer, or an array of integers or of constant bools."""
    if isinstance(part, list | tuple | range):
        part = from_sequence(tracer, part)
        part = part if 0 not in index_layout(part)[0] else np.asarray(part, I64)
    elif type(part) in (bool, np.bool_):
        part = np.asarray(part)
    if type(part) is not Traced and not isinstance(part, np.ndarray):
        return part
    if part.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if type(part) is Traced:
        if part.dtype == BOOL:
            raise refuse("the shape of x[mask] depends on the data", "Use np.where(mask, x, 0).")
        return part
    return (
        np.asarray(part) if part.dtype == BOOL else part.astype(I64) if part.ndim else int(part.astype(I64))
    )


def _covered(part: Any) -> int:
    """How many axes it takes."""
    if part is None or part is ...:
        return 0
    return part.ndim if type(part) is np.ndarray and part.dtype == BOOL else 1


def select(tracer: Tracer, array: Traced, key: tuple[Any, ...]) -> Selection:
    parts = [_part(tracer, part) for part in key]
    if sum(part is ... for part in parts) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if (spare := array.ndim - sum(map(_covered, parts))) < 0:
        raise IndexError(
            f"too many indices for array: array is {array.ndim}-dimensional, "
            f"but {array.ndim - spare} were indexed"
        )
    basic: list[Any] = []
    indices: dict[int, Index] = {}
    advanced: list[tuple[int, int]] = []  # the number of each such part, and the other axes before it
    taken = made = 0  # axes of the array, and of the view
    for number, part in enumerate(parts):
        if not (part is None or part is ... or isinstance(part, slice)):
            advanced.append((number, made - len(indices)))
        if type(part) is Traced or type(part) is np.ndarray:
            arrays = _from_mask(tracer, array, taken, part) if part.dtype == BOOL else [part]
            basic += [slice(None) if _covered(part) else None] * len(arrays)
            indices.update(enumerate(arrays, made))
            made += len(arrays)
        else:
            basic.append(part)
            made += spare if part is ... else part is None or isinstance(part, slice)
        taken += spare if part is ... else _covered(part)
    view = window(tracer, array, tuple(basic))
    shapes = [index_layout(index)[0] for index in indices.values()]
    try:
        picked = broadcast_shapes(tracer, shapes)
    except ValueError:
        problem = "shape mismatch: indexing arrays could not be broadcast together with shapes"
        raise IndexError(f"{problem} {' '.join(map(spell, shapes))}") from None
    together = bool(advanced) and advanced[-1][0] - advanced[0][0] < len(advanced)
    return Selection(view, indices, picked, advanced[0][1] if together else 0)


def _from_mask(tracer: Tracer, array: Traced, first: int, mask: Any) -> list[Any]:
    for axis, count in enumerate(mask.shape, first):
        if count and not tracer.assume.equate(array.extents[axis], count):
            raise IndexError(
                f"boolean index did not match indexed array along axis {axis}; size of axis is "
                f"{array.extents[axis]} but size of corresponding boolean axis is {count}"
            )
    return list(np.atleast_1d(mask).nonzero())

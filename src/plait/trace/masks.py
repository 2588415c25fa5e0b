"""Indexing and assigning with a traced mask, and the functions that come to the same. All become selects."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.dtypes import BOOL, I64, DType
from plait.base.sizes import Shape, dense_strides, product
from plait.graph.ir import Node
from plait.trace.array import Traced
from plait.trace.deferred import Deferred
from plait.trace.dispatch import refuse, rule
from plait.trace.elementwise import apply, fill, same_shape
from plait.trace.masked import Masked, same_mask, varying
from plait.trace.number import Number, pinned
from plait.trace.patches import reshaped
from plait.trace.writes import assigned, store, target

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_ALL = slice(None)


def _fresh(tracer: Tracer, node: Node, shape: Shape) -> Traced:
    """An array of its own, which later writes to others do not reach."""
    return Traced(tracer, reshaped(tracer, node, shape), dense_strides(shape))


class Indices(Masked):
    """One of the results of `np.nonzero(whole)`. They are made only if they serve as more than a mask."""

    __slots__ = ("_first", "_held", "along", "whole")

    def __init__(self, whole: Traced, mask: Traced, along: int) -> None:
        self.whole, self.mask, self.along, self.axis = whole, mask, along, -1
        self._held: Traced | None = None

    @property
    def held(self) -> Traced:  # type: ignore[override]
        if self._held is None:
            steps = np.arange(self.whole.shape[self.along]).reshape(
                -1, *[1] * (self.whole.ndim - 1 - self.along)
            )
            node = fill(self.tracer, self.tracer.lift(steps).node, self.whole.extents)
            self._held = _fresh(self.tracer, node, self.mask.extents)
            self._first = self._held.node
        return self._held

    @property
    def dtype(self) -> DType:
        return I64

    @property
    def ndim(self) -> int:
        return 1

    def dummy(self) -> Any:
        return np.ones(1, I64)

    def stands_for(self, whole: Traced, along: int) -> bool:
        intact = self._held is None or self._held.node is self._first
        return intact and self.whole is whole and self.along == along


@rule(np.nonzero, "ndarray.nonzero")
def nonzero(tracer: Tracer, a: Any) -> tuple[Indices, ...]:
    array = tracer.lift(a)
    np.nonzero(array.dummy())
    whole = _fresh(tracer, tracer.cast(array.node, BOOL), array.extents)
    mask = _fresh(tracer, whole.node, (product(whole.extents),))
    return tuple(Indices(whole, mask, axis) for axis in range(array.ndim))


@rule(np.flatnonzero)
def flatnonzero(tracer: Tracer, a: Any) -> Indices:
    return nonzero(tracer, tracer.lift(a).ravel())[0]


def _is_mask(part: Any) -> bool:
    return type(part) is Traced and part.dtype == BOOL


def _spelled_out(array: Traced, key: tuple[Any, ...]) -> tuple[list[Any], bool]:
    """The parts of an index without the ellipsis, and whether what it selects becomes the first axis."""
    taken = sum(part.ndim if _is_mask(part) else part is not None and part is not ... for part in key)
    if taken > array.ndim:
        raise IndexError(
            f"too many indices for array: array is {array.ndim}-dimensional, but {taken} were indexed"
        )
    if sum(part is ... for part in key) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    advanced = [i for i, part in enumerate(key) if not (part is None or part is ... or type(part) is slice)]
    at = next((i for i, part in enumerate(key) if part is ...), len(key))
    parts = [*key[:at], *[_ALL] * (array.ndim - taken), *key[at + 1 :]]
    return parts, advanced[-1] - advanced[0] >= len(advanced)


def _is_basic(part: Any) -> bool:
    integer = isinstance(part, int | np.integer) and not isinstance(part, bool | Traced)
    return integer or part is None or type(part) is slice


def _with_masks(array: Traced, parts: list[Any]) -> list[Any]:
    """With a mask in the place of the indices that `np.nonzero` made of it."""
    for at, part in enumerate(parts):
        if type(part) is Indices:
            whole, axis = part.whole, sum(x is not None for x in parts[:at])
            run = parts[at : at + whole.ndim]
            complete = all(type(x) is Indices and x.stands_for(whole, k) for k, x in enumerate(run))
            if complete and len(run) == whole.ndim and whole.extents == array.extents[axis : axis + len(run)]:
                return [*parts[:at], whole, *parts[at + len(run) :]]
    return parts


@dataclass(frozen=True)
class _Selection:
    """`mask` covers the axes of `view` from `axis` on, which is where NumPy puts the selected elements."""

    view: Traced
    mask: Traced
    axis: int

    @staticmethod
    def of(tracer: Tracer, array: Traced, parts: list[Any], leads: bool) -> _Selection:
        places = [i for i, part in enumerate(parts) if not _is_basic(part)]
        if len(places) != 1 or not _is_mask(mask := parts[at := places[0]]):
            raise varying("an index with more than one mask or array")
        first = sum(part is not None for part in parts[:at])
        for axis, (own, given) in enumerate(zip(array.extents[first:], mask.extents, strict=False), first):
            if not tracer.assume.equate(own, given):
                raise IndexError(
                    f"boolean index did not match indexed array along axis {axis}; "
                    f"size of axis is {own} but size of corresponding boolean axis is {given}"
                )
        view = array[(*parts[:at], *[_ALL] * mask.ndim, *parts[at + 1 :], ...)]
        axis = sum(part is None or type(part) is slice for part in parts[:at])
        if leads and axis:
            covered = range(axis, axis + mask.ndim)
            view, axis = view.transpose(*covered, *[k for k in range(view.ndim) if k not in covered]), 0
        return _Selection(view, mask, axis)

    def read(self, tracer: Tracer) -> Masked:
        extents, length = self.view.extents, product(self.mask.extents)
        after = extents[self.axis + self.mask.ndim :]
        held = _fresh(tracer, self.view.node, (*extents[: self.axis], length, *after))
        return Masked(held, _fresh(tracer, self.mask.node, (length,)), -1 - len(after))

    def write(self, tracer: Tracer, value: Any) -> None:
        view, mask, old = self.view, self.mask, self.read(tracer)
        node = assigned(tracer, old.spread(value), view.dtype, old.held.extents)
        shape = (1,) * (old.ndim - len(node.shape)) + node.shape
        covered = mask.extents if isinstance(value, Masked) else (1,) * mask.ndim
        node = reshaped(tracer, node, (*shape[: self.axis], *covered, *shape[self.axis + 1 :]))
        kept = reshaped(tracer, mask.node, (*mask.extents, *[1] * (-1 - old.axis)))
        store(view, apply(tracer, "where", kept, node, view.node))


@rule("select")
def select(tracer: Tracer, array: Traced, key: tuple[Any, ...]) -> Any:
    parts, leads = _spelled_out(array, key)
    parts = _with_masks(array, parts)
    indices = [part for part in parts if isinstance(part, Masked)]
    if not indices:
        return _Selection.of(tracer, array, parts, leads).read(tracer)
    first = indices[0]
    plain = all(_is_basic(part) or isinstance(part, Masked) for part in parts)
    if not plain or any(x.ndim != 1 or x.dtype == BOOL or not same_mask(x.mask, first.mask) for x in indices):
        raise varying("an index with more than one mask or array")
    held = array[tuple(np.where(x.mask, x.held, 0) if isinstance(x, Masked) else x for x in key)]
    before = next(i for i, part in enumerate(parts) if part is not None and type(part) is not slice)
    return Masked(held, first.mask, (0 if leads else before) - held.ndim)


@rule("assign selected")
def assign_selected(tracer: Tracer, array: Traced, key: tuple[Any, ...], value: Any) -> None:
    parts, leads = _spelled_out(array, key)
    selection = _Selection.of(tracer, array, _with_masks(array, parts), leads)
    if len(key) == 1 and _is_mask(key[0]) and key[0].ndim == array.ndim and isinstance(value, np.ndarray):
        array.dummy()[key[0].dummy()] = np.ones((1,) * value.ndim)  # NumPy takes at most a vector here
    selection.write(tracer, value)


@rule(np.compress)
def compress(tracer: Tracer, condition: Any, a: Any, axis: Any = None) -> Any:
    mask, array = tracer.lift(condition), tracer.lift(a)
    np.compress(mask.dummy(), array.dummy(), axis := pinned(axis))
    array, axis = (array.ravel(), 0) if axis is None else (array, axis % array.ndim)
    if not same_shape(tracer, mask.extents, array.extents[axis : axis + 1]):
        raise varying("np.compress with a condition of another length")
    return select(tracer, array, (*[_ALL] * axis, mask.astype(BOOL)))


@rule(np.extract)
def extract(tracer: Tracer, condition: Any, arr: Any) -> Any:
    return compress(tracer, tracer.lift(condition).ravel(), arr)


def _put(function: Any, tracer: Tracer, a: Any, mask: Any, values: Any) -> None:
    """Both repeat values that are too few, so one value serves all. np.putmask reads them by position."""
    array, mask = target(tracer, a), tracer.lift(mask)
    if not tracer.assume.equate(product(mask.extents), product(array.extents)):
        raise ValueError(f"{function.__name__}: mask and data must be the same size")
    if isinstance(values, np.ndarray):
        function(array.dummy(), True, values.dummy() if isinstance(values, Traced | Deferred) else values)
    mask = _fresh(tracer, tracer.cast(mask.node, BOOL), array.extents)
    if isinstance(values, np.ndarray | list | tuple) and not (
        isinstance(values, Masked) and function is np.place
    ):
        values = tracer.lift(values)
        if function is np.putmask and product(values.extents) == product(array.extents):
            store(array, reshaped(tracer, values.node, array.extents), mask)
            return
        if product(values.extents) != 1:
            raise refuse(f"np.{function.__name__} repeats its values", "Use np.where(mask, values, x).")
        values = values.reshape(())
    _Selection(array, mask, 0).write(tracer, values)


rule(np.putmask)(partial(_put, np.putmask))


@rule(np.place)
def place(tracer: Tracer, arr: Any, mask: Any, vals: Any) -> None:
    _put(np.place, tracer, arr, mask, vals)


@rule(np.piecewise)
def piecewise(tracer: Tracer, x: Any, condlist: Any, funclist: Any, *args: Any, **options: Any) -> Traced:
    array = tracer.lift(x)[...]
    if np.isscalar(condlist) or (array.ndim and not isinstance(condlist[0], list | np.ndarray)):
        condlist = [condlist]
    masks = [tracer.lift(condition).astype(BOOL) for condition in condlist]
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(np.stack(masks), 0))
    elif len(funclist) != len(masks):
        count = len(masks)
        raise ValueError(f"with {count} condition(s), either {count} or {count + 1} functions are expected")
    result: Traced = np.zeros_like(array)  # type: ignore[assignment]
    for mask, piece in zip(masks, funclist, strict=True):
        is_function = callable(piece) and not isinstance(piece, Number)
        result[mask] = piece(array[mask], *args, **options) if is_function else piece
    return result

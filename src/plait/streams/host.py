"""Host memory as tensors hold it: ndarrays that are aligned and in native byte order."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait.base.dtypes import BF16, DType

Array: TypeAlias = np.ndarray[Any, Any]

CONTAINERS = (tuple, list, dict)
DEEPEST = 32


class Layout(NamedTuple):
    """All that is known of a result before it is there. `strides` are as `byte_strides` gives them."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    device: str


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biufc" or dtype == BF16


def is_ready(array: Any) -> bool:
    """Whether a kernel can read it where it is."""
    if type(array) is not np.ndarray or not (array.dtype.isnative and array.flags.aligned):
        return False
    return array.flags.c_contiguous or all(
        s % array.itemsize == 0 for n, s in zip(array.shape, array.strides, strict=True) if n > 1
    )


def made_ready(array: Array) -> Array:
    return array if is_ready(array) else array.astype(array.dtype.newbyteorder("="), order="K")


def byte_strides(array: Any) -> tuple[int, ...]:
    """Its strides, with those that no element depends on replaced by what C order would give."""
    return essential_strides(array.shape, array.strides if array.size else None, array.itemsize)


def essential_strides(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, itemsize: int
) -> tuple[int, ...]:
    """As `byte_strides`. Without `strides`, those of C order."""
    found, packed = [], itemsize
    for axis in reversed(range(len(shape))):
        found.append(packed if strides is None or shape[axis] == 1 else strides[axis])
        packed = found[-1] * max(shape[axis], 1)
    return tuple(reversed(found))


def laid_out(array: Array, layout: Layout) -> Array:
    """The array itself if it has the layout's strides, or else a copy that has."""
    if array.strides == layout.strides or byte_strides(array) == layout.strides:
        return array
    reaches = [(extent - 1) * stride for extent, stride in zip(layout.shape, layout.strides, strict=True)]
    memory = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
    start = -sum(reach for reach in reaches if reach < 0)
    made: Array = np.ndarray(layout.shape, layout.dtype, memory, start, layout.strides)
    made[...] = array
    return made


def frozen(array: Array) -> Array:
    """Make an array that nobody else has read-only, and the owner of its memory with it."""
    array.setflags(write=False)
    if (owner := array.base) is not None:
        owner.setflags(write=False)
    return array


def is_frozen(array: Array) -> bool:
    owner = array if array.base is None else array.base
    return type(owner) is np.ndarray and owner.flags.owndata and not owner.flags.writeable


def read_only(array: Array) -> Array:
    view: Array = array.view()
    view.setflags(write=False)
    return view


def leaves_of(tree: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, tree)
    return found


def map_leaves(change: Callable[[Any], Any], tree: Any, outer: tuple[int, ...] = ()) -> Any:
    """Tuples, lists and dicts with their other items changed, in order.

    Containers in which nothing changes stay the very same, so that stores into them arrive.
    """
    if not isinstance(tree, CONTAINERS) or id(tree) in outer or len(outer) == DEEPEST:
        return change(tree)
    old, outer = list(tree.values() if isinstance(tree, dict) else tree), (*outer, id(tree))
    new = [map_leaves(change, item, outer) for item in old]
    if all(map(operator.is_, old, new)):
        return tree
    if isinstance(tree, tuple):
        try:
            return tuple.__new__(type(tree), new)
        except TypeError:  # a native subclass, such as torch.max returns
            return type(tree)(new)
    made = copy.copy(tree)
    for key, item in zip(list(tree) if isinstance(tree, dict) else range(len(new)), new, strict=True):
        made[key] = item
    return made

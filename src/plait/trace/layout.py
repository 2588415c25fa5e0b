"""Where NumPy would put things: the strides of new arrays, and when a reshape needs a copy.

Strides count elements. Those of axes of extent 1 mean nothing, and need not be NumPy's.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

from plait.base.sizes import Shape, Size, dense_strides, product
from plait.trace.assumptions import typical

Layout: TypeAlias = tuple[Shape, Shape]  # a shape and its strides
Order: TypeAlias = tuple[int, ...]  # axes, outermost first


def stretched(layout: Layout, ndim: int) -> Shape:
    """The strides after broadcasting to `ndim` axes."""
    shape, strides = layout
    return (0,) * (ndim - len(shape)) + tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))


def _insertion_sort(axes: Sequence[int], keys: Sequence[Sequence[int | None]]) -> list[int]:
    """Move an axis ahead of another if every operand that has a key for both has a smaller one for it."""
    order: list[int] = []
    for axis in axes:
        place = len(order)
        for i in reversed(range(len(order))):
            pairs = [(key[axis], key[order[i]]) for key in keys]
            votes = [a < b for a, b in pairs if a is not None and b is not None]
            if not all(votes):
                break
            if votes:
                place = i
        order.insert(place, axis)
    return order


@lru_cache(maxsize=1024)
def iteration_order(ndim: int, layouts: tuple[Layout, ...]) -> Order:
    """The order that ufuncs and reductions keep. Where operands disagree, C order wins."""
    keys = [[abs(typical(s)) or None for s in stretched(layout, ndim)] for layout in layouts]
    return tuple(reversed(_insertion_sort(range(ndim)[::-1], keys)))


@lru_cache(maxsize=1024)
def elementwise_strides(shape: Shape, layouts: tuple[Layout, ...]) -> Shape:
    return dense_strides(shape, iteration_order(len(shape), layouts))


def concatenation_order(layouts: Sequence[Layout]) -> Order:
    keys = [[None if n == 1 else -abs(typical(s)) for n, s in zip(*one, strict=True)] for one in set(layouts)]
    return tuple(_insertion_sort(range(len(layouts[0][0])), keys))


def is_packed(layout: Layout, order: str) -> bool:
    """NumPy's contiguity flag for order "C" or "F"."""
    shape, strides = layout
    packed = dense_strides(shape, named_order(order, layout))
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, packed, strict=True))


def is_fortran(layout: Layout) -> bool:
    return is_packed(layout, "F") and not is_packed(layout, "C")


def named_order(order: str, layout: Layout) -> Order:
    """The axes of a copy that is made with `order=` "C", "F", "A" or "K"."""
    axes = tuple(range(len(layout[0])))
    if order == "F" or (order in "AK" and is_fortran(layout)):
        return axes[::-1]
    if order != "K" or is_packed(layout, "C"):
        return axes
    return tuple(sorted(axes, key=lambda axis: -abs(typical(layout[1][axis]))))


def undone(order: Order) -> Order:
    """The transpose that puts the axes back."""
    return tuple(map(order.index, range(len(order))))


def reshaped_strides(layout: Layout, shape: Shape) -> Shape | None:
    """The strides of a view with the same elements in C order, if there is one."""
    if is_packed(layout, "C"):
        return dense_strides(shape)
    runs: list[tuple[Size, Size]] = []  # the count and stride of evenly spaced elements, innermost first
    for extent, stride in reversed(list(zip(*layout, strict=True))):
        if extent == 1:
            continue
        if runs and stride == product(runs[-1]):
            runs[-1] = (runs[-1][0] * extent, runs[-1][1])
        else:
            runs.append((extent, stride))
    strides: list[Size] = []
    taken: Size = 1
    for extent in reversed(shape):
        strides.append(taken * runs[0][1] if runs else 0)
        taken *= extent
        if runs and taken == runs[0][0]:
            runs, taken = runs[1:], 1
    return None if runs else tuple(reversed(strides))

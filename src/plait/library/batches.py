"""What the library's kernels share: the index of a matrix within its batch."""

from __future__ import annotations

from typing import Any, TypeAlias

from plait.base.sizes import Shape
from plait.lang.vector import size_vector

Index: TypeAlias = tuple[Any, ...]
Tile: TypeAlias = tuple[int, int]


def unravel(flat: Any, shape: Shape) -> Index:
    index = []
    for extent in shape[:0:-1]:
        flat, last = divmod(flat, size_vector(extent))
        index.append(last)
    return (flat, *index[::-1]) if shape else ()

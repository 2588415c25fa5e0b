"""The buffers of an interpreted kernel, and the elements that a window covers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from plait.base.dtypes import BOOL, FLOATS, DType
from plait.base.sizes import Size
from plait.loops.ir import Window
from plait.loops.verify import MalformedError
from plait.sim.tracker import Tracked

Array: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True, slots=True)
class Memory:
    """Index `i` of a buffer is `data[origin + i]`. Inputs are not `tracked`, since nothing writes them."""

    name: str
    data: Array
    origin: int = 0
    tracked: Tracked | None = None

    def places(self, at: Array) -> Array:
        """Lowering masks every access that could stray, so one that does is a fault of the compiler."""
        places = at + self.origin if self.origin else at
        if places.size and places.view(np.uint64).max() >= self.data.size:
            stray = at[(places < 0) | (places >= self.data.size)]
            raise MalformedError(f"{self.name} is accessed at {stray.flat[0]}, outside its memory")
        return places


def flattened(array: Array) -> tuple[Array, int]:
    """A 1-D view from an array's lowest address to its highest, and where its first element is in that."""
    if not array.size:
        return np.empty(0, array.dtype), 0
    if array.flags.c_contiguous:
        return array.reshape(-1), 0
    reaches = [(n - 1) * (step // array.itemsize) for n, step in zip(array.shape, array.strides, strict=True)]
    rising = array[tuple(slice(None, None, -1 if reach < 0 else 1) for reach in reaches)]
    bits = rising.view(f"u{array.itemsize}")  # as_strided loses dtypes that are not NumPy's own
    flat = np.lib.stride_tricks.as_strided(bits, (sum(map(abs, reaches)) + 1,), (array.itemsize,))
    return flat.view(array.dtype), -sum(reach for reach in reaches if reach < 0)


def poison(size: int, dtype: DType) -> Array:
    """Fresh memory, whose use should spoil a result."""
    if dtype in FLOATS or dtype == BOOL:
        return np.full(size, np.nan, dtype)
    return np.full(size * dtype.itemsize, 0xA5, np.uint8).view(dtype)


def window_elements(window: Window, size: Callable[[Size], int]) -> tuple[Array, Array]:
    """The index of each element of a window, and whether it is within the array."""
    array, leading = window.array, len(window.starts) - len(window.shape)
    at, inside = np.full(window.shape, size(array.offset), np.int64), np.ones(window.shape, bool)
    for axis, (start, extent, stride) in enumerate(
        zip(window.starts, array.shape, array.strides, strict=True)
    ):
        count, trailing = (
            window.shape[axis - leading] if axis >= leading else 1,
            len(window.starts) - 1 - axis,
        )
        first, limit = size(start), size(extent)
        first = min(max(first, -count), limit)  # far outside is as good as just outside, and cannot overflow
        along = first + (np.arange(count).reshape(-1, *[1] * trailing) if axis >= leading else np.int64(0))
        at += along * size(stride)
        inside &= (along >= 0) & (along < limit)
    return at, inside

"""An array in device memory, and its ways to and from the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn, TypeAlias, final

import numpy as np
from numpy.lib.array_utils import byte_bounds

from plait.base.dtypes import DType
from plait.base.shaped import Shaped
from plait.cuda.target import WIDEST_ACCESS
from plait.driver import copies
from plait.driver.api import cu
from plait.driver.device import Device
from plait.driver.memory import Block, Memory
from plait.driver.queues import Queue, current_queue

_Array: TypeAlias = np.ndarray[Any, Any]
_Ints: TypeAlias = tuple[int, ...]


class Library:
    """Whose an array is. That decides the stream of a call on it, and where its results' memory comes from.

    This class is Plait itself.
    """

    name = "plait"

    def queue(self, array: DeviceArray) -> Queue:
        """The current stream, for an array that has just been passed."""
        return current_queue(array.device)

    def allocate(self, queue: Queue, shape: _Ints, dtype: DType, strides: _Ints) -> DeviceArray:
        """Inside `with device`. It is packed, in any order of axes."""
        block = Block(queue, math.prod(shape) * dtype.itemsize)
        return DeviceArray(block.address, shape, dtype, strides, block, self)


PLAIT = Library()


@final
class DeviceArray(Shaped):
    """As much of an ndarray as the runtime needs. Its elements are aligned, and its strides count bytes.

    It has no `flags`, so it fails every guard that was written for a host array.
    """

    __slots__ = ("_writeable", "address", "device", "dtype", "library", "memory", "shape", "strides")

    def __init__(
        self,
        address: int,
        shape: _Ints,
        dtype: DType,
        strides: _Ints,
        memory: Memory,
        library: Library,
        writeable: bool = True,
    ) -> None:
        self.address, self.shape, self.dtype, self.strides = address, shape, dtype, strides
        self.memory, self.library, self._writeable = memory, library, writeable
        self.device: Device = memory.queue.device

    @property
    def writeable(self) -> bool:
        return self._writeable and not self.memory.frozen

    @property
    def is_contiguous(self) -> bool:
        """In C order."""
        return self._has_strides(packed_strides(self.shape, self.itemsize))

    def _has_strides(self, strides: _Ints) -> bool:
        steps = zip(self.shape, strides, self.strides, strict=True)
        return 0 in self.shape or all(extent == 1 or a == b for extent, a, b in steps)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device.name}>"

    def queue(self) -> Queue:
        return self.library.queue(self)

    def view(self, library: Library | None = None, writeable: bool = True) -> DeviceArray:
        layout = self.address, self.shape, self.dtype, self.strides
        return DeviceArray(*layout, self.memory, library or self.library, self._writeable and writeable)

    def shadow(self) -> _Array:
        """An ndarray with the same addresses, so that NumPy can reason about them. Reading it crashes."""
        interface = {
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
            "version": 3,
        }
        interface["data"] = (self.address or WIDEST_ACCESS, not self.writeable)  # NumPy replaces a null
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).view(self.dtype)

    def viewed(self, take: Callable[[Any, Any], Any], how: Any) -> DeviceArray:
        """`take(ndarray, how)` must give a view, whatever the values."""
        before = self.shadow()
        # It is to raise sooner than to copy.
        after = before.reshape(how, copy=False) if take is np.ndarray.reshape else take(before, how)
        address, is_read_only = after.__array_interface__["data"]
        address = address if after.size else self.address
        return DeviceArray(
            address, after.shape, self.dtype, after.strides, self.memory, self.library, not is_read_only
        )

    def __getitem__(self, key: tuple[Any, ...]) -> DeviceArray:
        """For ints, slices, None and the ellipsis. One element is a view too."""
        return self.viewed(np.ndarray.__getitem__, key if any(part is ... for part in key) else (*key, ...))

    def __bool__(self) -> bool:
        return bool(self.download())

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(f"{self!r} is not in host memory")

    def item(self) -> Any:
        return self.download().item()

    def bounds(self) -> tuple[int, int]:
        """The address of its lowest byte, and that after its highest."""
        low, high = reach(self.shape, self.strides, self.itemsize)
        return self.address + low, self.address + high

    def copy(self, order: str = "C") -> DeviceArray:
        """Packed, in C order or, for "K", in its own order of axes."""
        strides = packed_strides(self.shape, self.itemsize, self.strides if order == "K" else None)
        with self.device:
            made = self.library.allocate(self.queue(), self.shape, self.dtype, strides)
        made.assign(self)
        return made

    def assign(self, source: DeviceArray) -> None:
        """From an array of the same shape, dtype and device."""
        (low, high), (start, end) = self.bounds(), source.bounds()
        if low < end and start < high:
            source = source.copy("K")
        with self.device:
            queue = self.queue()
            self.memory.use(queue)
            source.memory.use(queue)
            to = self.address, self.strides
            copies.copy(queue, self.shape, self.itemsize, to, (source.address, source.strides))
            self.memory.written(queue)

    def download(self) -> _Array:
        """A copy on the host, packed in its own order of axes. It waits for the GPU."""
        strides = packed_strides(self.shape, self.itemsize, self.strides)
        if not self.size:
            return np.empty(self.shape, self.dtype)
        made = np.ndarray(self.shape, self.dtype, strides=strides)
        source = self if self._has_strides(strides) else self.copy("K")
        with self.device:
            queue = source.queue()
            source.memory.use(queue)
            cu.cuMemcpyDtoHAsync(made.ctypes.data, source.address, made.nbytes, queue.handle)
            queue.synchronize()
        return made


def reach(shape: _Ints, strides: _Ints, itemsize: int) -> tuple[int, int]:
    """The bounds of an array's bytes, from its first element."""
    if 0 in shape:
        return 0, 0
    ends = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + itemsize


def packed_strides(shape: _Ints, itemsize: int, like: Sequence[int] | None = None) -> _Ints:
    """In C order, or with the axes in the order of other strides."""
    strides, step = [0] * len(shape), itemsize
    for axis in reversed(sorted(range(len(shape)), key=lambda axis: -abs(like[axis]) if like else 0)):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def empty(queue: Queue, shape: _Ints, dtype: DType, strides: _Ints, skipped: int = 0) -> DeviceArray:
    """With any strides. Its lowest byte lies `skipped` bytes after an aligned one."""
    low, high = reach(shape, strides, dtype.itemsize)
    with queue.device:
        block = Block(queue, skipped + high - low)
    return DeviceArray(block.address + skipped - low, shape, dtype, strides, block, PLAIT)


def upload(queue: Queue, array: _Array) -> DeviceArray:
    """A copy with the same strides, and as well aligned for vectors. The array may be changed at once."""
    low, high = byte_bounds(array) if array.size else (0, 0)
    made = empty(
        queue, array.shape, array.dtype, array.strides, low % WIDEST_ACCESS // array.itemsize * array.itemsize
    )
    with queue.device:
        if high - low > 2 * array.nbytes:  # the gaps would take longer than the elements
            packed = upload(queue, array.copy("K"))
            to = made.address, made.strides
            copies.copy(queue, array.shape, array.itemsize, to, (packed.address, packed.strides))
        elif array.size:
            cu.cuMemcpyHtoDAsync(made.bounds()[0], low, high - low, queue.handle)
        queue.synchronize()
    made.memory.ready = None
    return made

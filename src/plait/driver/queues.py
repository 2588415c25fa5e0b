"""CUDA streams and events. A stream is a `Queue` here, since `Stream` is the one with a device thread.

All that calls the driver in this file is for use inside `with device`.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from plait.driver.api import cu
from plait.driver.device import Device

LEGACY = 1  # the default stream, by the handle that means it in every build, and in DLPack
_PER_THREAD = 2
_NON_BLOCKING = 1
_BLOCKING_SYNC, _DISABLE_TIMING = 1, 2


class Queue:
    """`keeper` is whatever keeps the stream from being destroyed."""

    __slots__ = ("device", "handle", "keeper")

    def __init__(self, device: Device, handle: int, keeper: object = None) -> None:
        # A per-thread stream has one handle in all threads. The legacy stream is ordered with each of them.
        self.device, self.handle, self.keeper = device, LEGACY if handle <= _PER_THREAD else handle, keeper

    def wait(self, other: Queue | Event) -> None:
        """Later work here follows the event, or all that the other queue holds now."""
        if isinstance(other, Queue):
            if other.handle == self.handle:
                return
            other = other.record()
        cu.cuStreamWaitEvent(self.handle, other.handle, 0)

    def wait_for_all(self) -> None:
        """Later work here follows all that any stream of the device holds now."""
        event = Event(self.device)
        cu.cuCtxRecordEvent(self.device.context, event.handle)
        self.wait(event)

    def record(self, timed: bool = False) -> Event:
        event = Event(self.device, timed)
        cu.cuEventRecord(event.handle, self.handle)
        return event

    def synchronize(self) -> None:
        cu.cuStreamSynchronize(self.handle)

    def is_capturing(self) -> bool:
        """Whether its work goes into a CUDA graph. That of the legacy stream never does."""
        return self.handle != LEGACY and bool(cu.cuStreamIsCapturing(self.handle))


class _Owned:
    """A handle that is destroyed with this object. The driver defers that until its work is done."""

    __slots__ = ("_destroy", "device", "handle")

    def __init__(self, device: Device, create: Callable[[int], Any], flags: int, destroy: Any) -> None:
        self.device, self._destroy, self.handle = device, destroy, None
        self.handle = create(flags)

    def __del__(self) -> None:
        if self.handle is not None:
            self.device.finalise(self._destroy, self.handle)


class Event(_Owned):
    __slots__ = ()

    def __init__(self, device: Device, timed: bool = False) -> None:
        flags = 0 if timed else _BLOCKING_SYNC | _DISABLE_TIMING
        super().__init__(device, cu.cuEventCreate, flags, cu.cuEventDestroy)

    def synchronize(self) -> None:
        cu.cuEventSynchronize(self.handle)

    def seconds_since(self, start: Event) -> float:
        """Both are timed, and complete."""
        return float(cu.cuEventElapsedTime(start.handle, self.handle)) / 1e3


def new_queue(device: Device) -> Queue:
    """It is not ordered with the default stream."""
    stream = _Owned(device, cu.cuStreamCreate, _NON_BLOCKING, cu.cuStreamDestroy)
    return Queue(device, int(stream.handle or 0), stream)


@functools.cache
def upload_queue(device: Device) -> Queue:
    """For copies that their caller waits for, and that must not wait for anything else."""
    return new_queue(device)


class _Thread(threading.local):
    """A `Stream`'s device thread has a queue, and holds the memory of a launch until the GPU has run it."""

    queue: Queue | None = None
    held: list[object] | None = None


this_thread = _Thread()


def torch_queue(device: Device) -> Queue:
    """PyTorch never destroys its streams."""
    torch = sys.modules["torch"]
    if (quick := getattr(torch._C, "_cuda_getCurrentRawStream", None)) is not None:  # as Triton asks
        return Queue(device, quick(device.ordinal))
    return Queue(device, torch.cuda.current_stream(device.ordinal).cuda_stream)


def cupy_queue(device: Device) -> Queue:
    stream = sys.modules["cupy"].cuda.get_current_stream(device.ordinal)
    return Queue(device, stream.ptr, stream)


def current_queue(device: Device) -> Queue:
    """For Plait's own arrays: a device thread's, else one that PyTorch or CuPy has made current."""
    if (own := this_thread.queue) is not None and own.device is device:
        return own
    torch = getattr(sys.modules.get("torch"), "cuda", None)
    if torch is not None and torch.is_initialized() and (queue := torch_queue(device)).handle != LEGACY:
        return queue
    return cupy_queue(device) if hasattr(sys.modules.get("cupy"), "cuda") else Queue(device, LEGACY)

"""Times work on a GPU by CUDA events: for profiles, and for tuning."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import monotonic_ns

from plait.driver.api import cu
from plait.driver.device import Device
from plait.driver.memory import Block
from plait.driver.queues import Event, Queue, upload_queue

_MOST_KEPT = 1 << 16
_FLUSHED = 4  # times the L2 cache

_kernels: deque[tuple[str, str, int, Event, Event]] = deque(maxlen=_MOST_KEPT)


def note(name: str, queue: Queue, began: Event) -> None:
    """A kernel has just been launched, while a profile is open."""
    where = f"{queue.device.name} stream {queue.handle:#x}"
    _kernels.append((name, where, monotonic_ns(), began, queue.record(timed=True)))


def kernels_since(start_ns: int, forget: bool) -> list[tuple[str, str, int, int]]:
    """The name, stream, start and end of each, on the host's clock. It waits for them."""
    found, anchors = [], dict[Device, tuple[Event, int]]()
    noted = [kernel for kernel in tuple(_kernels) if kernel[2] >= start_ns]
    if forget:
        _kernels.clear()
    for *_, ended in noted:
        with ended.device:
            ended.synchronize()
    for name, where, _, began, ended in noted:
        with (device := began.device):
            if device not in anchors:
                (anchor := upload_queue(device).record(timed=True)).synchronize()
                anchors[device] = anchor, monotonic_ns()
            anchor, now = anchors[device]
            start = max(now - round(anchor.seconds_since(began) * 1e9), start_ns)
            found.append((name, where, start, start + round(ended.seconds_since(began) * 1e9)))
    return found


def seconds(queue: Queue, call: Callable[[], object]) -> float:
    """How long the work takes that `call` gives the queue, from a cold cache.

    While the GPU overwrites its cache, Python gets to the launch, so that its own time does not count.
    """
    with queue.device:
        block = Block(queue, size := _FLUSHED * queue.device.gpu.l2_bytes)
        cu.cuMemsetD8Async(block.address, 0, size, queue.handle)
        began = queue.record(timed=True)
        call()
        (ended := queue.record(timed=True)).synchronize()
        return ended.seconds_since(began)

"""Who owns a piece of device memory, and in which stream's order it is ready and is given back."""

from __future__ import annotations

from plait.driver.api import cu
from plait.driver.device import Device
from plait.driver.queues import Event, Queue, current_queue, this_thread

_MOST_OTHERS = 64

_postponed: dict[Device, list[tuple[Memory, Queue]]] = {}  # each with the queue that was capturing


class Memory:
    """It belongs to `owner`, which gives it back in the order of `queue`, where it is ready too.

    On any other queue it is ready after `ready`, or at once if that is None. `use` sees to both ends.
    """

    __slots__ = ("_others", "frozen", "owner", "queue", "ready")

    def __init__(self, queue: Queue, owner: object) -> None:
        self.queue, self.owner, self.frozen = queue, owner, False
        self.ready: Queue | Event | None = queue
        self._others: dict[int, Queue] | None = None

    def use(self, queue: Queue) -> None:
        """To be called, inside `with device`, before work on this memory joins a queue."""
        if queue.handle == self.queue.handle:
            return
        if self.ready is not None:
            queue.wait(self.ready)
        if this_thread.queue is queue and this_thread.held is not None:
            this_thread.held.append(self)
        else:
            self._others = self._others or {}
            self._others[queue.handle] = queue
            if len(self._others) > _MOST_OTHERS:  # or a lasting array would keep every stream alive
                self.queue.wait(self._others.pop(next(iter(self._others)), self.queue))

    def written(self, queue: Queue) -> None:
        """To be called after work that changes it has joined a queue."""
        self.queue.wait(queue)
        self.ready = self.queue

    def lend(self) -> None:
        """Another library gets it, and may write it without telling us."""
        if not self.frozen:
            self.ready = self.queue

    def export(self) -> None:
        """As `lend`, to one that may use it on any stream."""
        self.lend()

    def _release(self) -> None:
        for other in (self._others or {}).values():
            self.queue.wait(other)

    def _drop(self) -> None:
        """The collector may run while a CUDA graph is captured, and a release would spoil that graph."""
        device = self.queue.device
        _release_postponed(device)
        if (current := current_queue(device)).is_capturing():
            _postponed.setdefault(device, []).append((self, current))
        else:
            self._release()

    def __del__(self) -> None:
        if self._others:
            self.queue.device.finalise(self._drop)


class Block(Memory):
    """From the device's pool. Once it is `exported`, streams that we know nothing of may be using it."""

    __slots__ = ("address", "exported")

    def __init__(self, queue: Queue, size: int) -> None:
        Memory.__init__(self, queue, None)
        self.address, self.exported = 0, False
        _release_postponed(queue.device)
        self.address = queue.device.allocate(size, queue.handle)

    def export(self) -> None:
        self.lend()
        self.exported = True

    def _release(self) -> None:
        if self.exported:
            self.queue.wait_for_all()
        elif self._others:
            super()._release()
        cu.cuMemFreeAsync(self.address, self.queue.handle)

    def __del__(self) -> None:
        if self.address:
            self.queue.device.finalise(self._drop)


def _release_postponed(device: Device) -> None:
    for memory, queue in _postponed.pop(device, ()):
        if queue.is_capturing():
            _postponed.setdefault(device, []).append((memory, queue))
        else:
            memory._release()

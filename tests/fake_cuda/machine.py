"""Streams, events and memory. Every operation has a vector clock, which tells what it is sure to follow."""

import bisect
import ctypes
import itertools
from collections import deque

import numpy as np

POISON = 0xFF
_QUARANTINE_BYTES = 1 << 28
_handles = itertools.count(0x1000, 0x10)


def join(clock, other):
    for stream, tick in list(other.items()):
        clock[stream] = max(clock.get(stream, 0), tick)


class Stream:
    def __init__(self, device):
        self.device, self.handle, self.clock = device, next(_handles), {}
        self.deliveries = []  # copies to the host, which arrive only when it waits


class Allocation:
    """It is aligned to 256 bytes, and to no more."""

    def __init__(self, size, stream, is_pooled):
        self.buffer = np.full(size + 768, POISON, np.uint8)
        self.start = self.buffer.ctypes.data + -self.buffer.ctypes.data % 512 + 256
        self.size, self.stream, self.is_pooled, self.is_freed = size, stream, is_pooled, False
        self.written, self.read = {}, {}  # by stream, the latest tick
        self.recorded = []  # streams that PyTorch was told of

    @property
    def bytes(self):
        return self.buffer[self.start - self.buffer.ctypes.data :][: self.size]


class Machine:
    def __init__(self, devices):
        self.violations, self.host = [], {}
        self.legacy = [Stream(device) for device in range(devices)]
        self.streams = {stream.handle: stream for stream in self.legacy}
        self.ever = list(self.legacy)
        self._starts, self._allocations, self._quarantine = [], {}, deque()

    def new_stream(self, device):
        stream = Stream(device)
        self.streams[stream.handle] = stream
        self.ever.append(stream)
        return stream

    def destroy(self, stream):
        del self.streams[stream.handle]

    def stream(self, handle, device):
        return self.legacy[device] if handle in (0, 1) else self.streams[handle]

    def run(self, what, stream, reads=(), writes=()):
        join(stream.clock, self.host)
        tick = stream.clock[stream.handle] = stream.clock.get(stream.handle, 0) + 1
        for allocation in (*reads, *writes):
            earlier = [allocation.written, *[allocation.read] * (allocation in writes)]
            if allocation.is_freed:
                self.violations.append(f"{what} uses freed memory")
            elif allocation.stream.device != stream.device:
                self.violations.append(f"{what} uses the memory of another device")
            elif any(stream.clock.get(s, 0) < t for each in earlier for s, t in list(each.items())):
                self.violations.append(f"{what} is not ordered after another stream's use of its memory")
        for allocation in reads:
            allocation.read[stream.handle] = tick
        for allocation in writes:
            allocation.written[stream.handle] = tick

    def record(self, stream):
        join(stream.clock, self.host)
        return dict(stream.clock)

    def wait_on_host(self, clock):
        join(self.host, clock)
        for stream in list(self.streams.values()):
            while stream.deliveries and stream.deliveries[0][0] <= self.host.get(stream.handle, 0):
                _, address, data = stream.deliveries.pop(0)
                ctypes.memmove(address, data, len(data))

    def everything(self, device):
        clock = {}
        for stream in self.ever:
            if stream.device == device:
                join(clock, stream.clock)
        return clock

    def allocate(self, size, stream, is_pooled):
        made = Allocation(size, stream, is_pooled)
        self._allocations[made.start] = made
        bisect.insort(self._starts, made.start)
        self.run("an allocation", stream, writes=[made])
        return made

    def free(self, allocation, stream):
        for other in allocation.recorded:
            allocation.read.pop(other.handle, None)
        self.run("a free", stream, writes=[allocation])
        allocation.is_freed, allocation.bytes[:] = True, POISON
        self._quarantine.append(allocation)
        while len(self._quarantine) > 256 or sum(old.size for old in self._quarantine) > _QUARANTINE_BYTES:
            old = self._quarantine.popleft()
            self._starts.remove(old.start)
            del self._allocations[old.start]

    def find(self, address, size=0):
        """The allocation that holds these bytes, or None."""
        k = bisect.bisect_right(self._starts, address) - 1
        found = self._allocations.get(self._starts[k]) if k >= 0 else None
        return found if found is not None and address + size <= found.start + found.size else None

    def pooled_bytes(self):
        return sum(a.size for a in list(self._allocations.values()) if a.is_pooled and not a.is_freed)

"""How gpu.py times a call, on a GPU or in a rehearsal."""

from __future__ import annotations

import random
import statistics
import time

import torch

_ROUNDS = 5
_CALLS = 20
_HOST_CALLS = 500  # fewer than a CUDA stream holds, so that the host never waits


class Gpu:
    device, target, backend = "cuda", "cuda", "inductor"
    copied_bytes = 1 << 30

    def __init__(self):
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        self.name = properties.name
        # Reading it takes longer than any contender needs to launch, so no gap falls between the events.
        self._ballast = torch.zeros(max(8 * properties.L2_cache_size, 1 << 29) // 4, device="cuda")

    def shape(self, shape):
        return shape

    def seconds(self, call):
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_CALLS)]
        for start, end in pairs:
            self._ballast.sum()  # unlike a write, it leaves no lines that the call would have to write back
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3

    def host_seconds(self, call):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call()
        return (time.perf_counter() - start) / _HOST_CALLS

    def copy_bandwidth(self):
        """Bytes read and written in a second."""
        source = torch.ones(self.copied_bytes // 4, device=self.device)
        copy = torch.empty_like(source)
        return 2 * self.copied_bytes / take_turns({"": lambda: copy.copy_(source)}, self.seconds)[""]


class Rehearsal(Gpu):
    device, target, backend = "cpu", "cuda-emu", "eager"
    copied_bytes = 1 << 20

    def __init__(self):
        self.name, self._times = "A rehearsal on the CPU, whose times mean nothing", {}

    def shape(self, shape):
        return tuple(n if n <= 128 else 40 + n % 3 * 8 for n in shape)

    def seconds(self, call):
        if call not in self._times:
            start = time.perf_counter()
            call()
            self._times[call] = time.perf_counter() - start
        return self._times[call]

    host_seconds = seconds


def take_turns(calls, measure):
    """The median of each call's rounds."""
    times = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name in random.sample(list(calls), len(calls)):
            times[name].append(measure(calls[name]))
    return {name: statistics.median(each) for name, each in times.items()}

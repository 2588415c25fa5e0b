"""Times each kernel while a profile is open. Otherwise the launcher pays one test of a null pointer."""

from __future__ import annotations

import ctypes
import mmap
import time

import numpy as np

from plait.base import events
from plait.runtime import native
from plait.runtime.interpreted import Interpreted
from plait.runtime.plan import Launch, Plan

RECORDS = 1 << 20
_CLOCK = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)  # that of time.monotonic_ns

_observer = native.immortal(ctypes.c_void_p())
_count = native.immortal(ctypes.c_int64())
IMPORTS = {"observer": ctypes.addressof(_observer)}

_ring: tuple[int, np.ndarray[tuple[int, ...], np.dtype[np.int64]]] | None = None
_open = 0


def name_kernels(plan: Plan, name: str) -> None:
    launches = [step for step in plan.launches if isinstance(step, Launch)]
    for number, launch in enumerate(launches):
        events.name_kernel(launch.code, f"{name}.kernel{number}" if len(launches) > 1 else name)


def _names() -> dict[int, tuple[str, object]]:
    """By address. Each comes with its code, so that no other kernel is loaded there meanwhile."""
    alive = [code for reference in events.kernel_names.keyrefs() if (code := reference()) is not None]
    native_code = [code for code in alive if not isinstance(code, Interpreted)]
    return {code.address("kernel"): (events.kernel_names[code], code) for code in native_code}


def _load() -> tuple[int, np.ndarray[tuple[int, ...], np.dtype[np.int64]]]:
    # It is never unmapped: a kernel that began in a profile writes its record when it ends.
    pages = mmap.mmap(-1, RECORDS * 32, flags=mmap.MAP_PRIVATE)
    records = native.immortal(np.frombuffer(pages, np.int64).reshape(RECORDS, 4))
    imports = {"records": records.ctypes.data, "count": ctypes.addressof(_count)}
    text = native.source(("observe.ll",), {"RECORDS": RECORDS, "CLOCK": _CLOCK})
    return native.load(text, ("observe",), imports).address("observe"), records


class Observation:
    """The kernels that run, on any thread, between its making and `end`."""

    def __init__(self) -> None:
        global _ring, _open
        with native.lock:
            _ring = _ring or _load()
            self._records, self._names = _ring[1], _names()
            self._first, self._start = _count.value, time.monotonic_ns()
            _open += 1
            _observer.value = _ring[0]

    def end(self) -> tuple[list[tuple[str, int, int, int]], int]:
        """The name, thread, start and end of each kernel call, and how many earlier ones did not fit."""
        global _open
        with native.lock:
            _open -= 1
            if not _open:
                _observer.value = None
        last, names = _count.value, _names() | self._names
        first = max(self._first, last - RECORDS)
        calls = [
            (names[kernel][0] if kernel in names else "kernel", thread, start, end)
            for kernel, thread, start, end in self._records[np.arange(first, last) % RECORDS].tolist()
            if self._start <= start <= end
        ]
        return calls, first - self._first

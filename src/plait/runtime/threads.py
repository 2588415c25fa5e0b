"""The size and the life of the thread pool. Its inner loop is pool.ll.

Another way to run loops, such as an OpenMP team, needs only another `share` and `grow`.
"""

from __future__ import annotations

import ctypes
import operator
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from plait.cpu.target import Target, host_target
from plait.runtime import cores, native

MOST_THREADS = 256
_STACK_BYTES = 8 << 20  # Kernels keep small buffers there, and some systems give a thread only 128 KiB.

# Costs count vector instructions, of which a core runs about five in a nanosecond.
CONSTANTS = {
    "THREAD_COST": 10_000,  # the least work that is worth a thread
    "GRAIN_COST": 2_500,  # the least that is claimed at once
    "WAKING_COST": 300_000,  # the least that is worth waking a worker for
    "MOST_GRAINS": 64,  # for each thread
    "MOST_THREADS": MOST_THREADS,
    "SPIN_NANOSECONDS": 50_000,
    "MONOTONIC_CLOCK": time.CLOCK_MONOTONIC,
}

# Native code reads these; launch.ll says what they mean.
_workers = native.immortal(ctypes.c_int64(1))
_ready = native.immortal(ctypes.c_int64(1))
_share = native.immortal(ctypes.c_void_p())


@dataclass(frozen=True)
class _Pool:
    add_worker: Callable[[int, object], int | None]
    dismiss_workers: Callable[[], None]
    forget_workers: Callable[[], None]


_pool: _Pool | None = None
_chosen: int | None = None


def set_num_threads(n: int) -> None:
    """Let each kernel use at most `n` threads, the caller's included. Results do not depend on it.

    This overrides `PLAIT_NUM_THREADS`. With neither, kernels use the cores that the process may use.
    """
    global _chosen
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the number of threads must be an int, not {n!r}")
    if operator.index(n) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    with native.lock:
        _chosen = operator.index(n)
        _workers.value = num_threads()


def num_threads() -> int:
    """The most threads that a kernel may use."""
    return min(_chosen or _from_environment() or cores.available(), MOST_THREADS)


def workers() -> int:
    """The same as it was last settled, by `connect` or since. That takes no look at the system."""
    return _workers.value


def _from_environment() -> int | None:
    text = os.environ.get("PLAIT_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and int(text)):
        raise ValueError(f"PLAIT_NUM_THREADS must be a whole number of at least 1, not {text!r}")
    return int(text) if text else None


def connect() -> dict[str, int]:
    """Settle the pool's size, and return the addresses that launch.ll imports. No thread starts."""
    _workers.value = num_threads()
    variables = {"workers": _workers, "ready": _ready, "share": _share}
    return {"grow": id(native.immortal(_grow))} | {name: ctypes.addressof(v) for name, v in variables.items()}


def source(target: Target) -> str:
    system = "linux.ll" if "linux" in target.triple else "portable.ll"
    return native.source(("pool.ll", "x86_64.ll" if target.is_x86 else "aarch64.ll", system), CONSTANTS)


def _load_pool() -> _Pool:
    exports = ("share", "add_worker", "dismiss_workers", "forget_workers")
    code = native.load(source(host_target()), exports, {"ready": ctypes.addressof(_ready)})
    _share.value = code.address("share")
    return _Pool(
        native.c_function(code.address("add_worker"), ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p),
        native.c_function(code.address("dismiss_workers"), None),
        native.c_function(code.address("forget_workers"), None),
    )


def _grow(wanted: int) -> None:
    """Called by a kernel that could use more threads than are ready."""
    global _pool
    with native.lock:
        _workers.value = num_threads()  # The child of a fork may have narrowed its affinity.
        wanted = min(wanted, _workers.value)
        if wanted > _ready.value:
            _pool = _pool or _load_pool()
            _start_workers(_pool, wanted)
        if wanted > _ready.value:  # The system has no more threads to give: stop asking.
            _workers.value = _ready.value


def _start_workers(pool: _Pool, wanted: int) -> None:
    pointer, status = ctypes.c_void_p, ctypes.c_int
    attributes = (ctypes.c_int64 * 16)()  # larger than any system's pthread_attr_t
    native.c_function("pthread_attr_init", status, pointer)(attributes)
    native.c_function("pthread_attr_setstacksize", status, pointer, ctypes.c_size_t)(attributes, _STACK_BYTES)
    # Workers inherit the mask. A signal that one of them took would not interrupt the main thread's sleep.
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, set(signal.Signals) - faults)
        while thread := pool.add_worker(wanted, attributes):
            if sys.platform == "linux":
                native.c_function("pthread_setname_np", status, pointer, ctypes.c_char_p)(thread, b"plait")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        native.c_function("pthread_attr_destroy", status, pointer)(attributes)


def _before_fork() -> None:
    # Python 3.12 and newer warn of a fork in a process with threads. The next large kernel restarts ours.
    with native.lock:
        if _pool:
            _pool.dismiss_workers()


def _in_child() -> None:
    if _pool:
        _pool.forget_workers()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)

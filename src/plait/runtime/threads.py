"""The size and the life of the thread pool. Its inner loop is pool.ll, and the launcher's side team.ll."""

from __future__ import annotations

import ctypes
import operator
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from plait.cpu.target import Target, host_target
from plait.runtime import cores, memory, native, openmp

MOST_THREADS = 256
_RECOUNT_SECONDS = 0.5  # A pool of processes may start them only as its tasks come in.
_STACK_BYTES = 8 << 20  # Kernels keep small buffers there, and some systems give a thread only 128 KiB.
# Read once, as OpenMP reads it. Dask sets it for its workers in the client's own environment.
_OMP_NUM_THREADS = os.environ.get("OMP_NUM_THREADS", "")

# Costs count vector instructions, of which a core runs about five in a nanosecond.
CONSTANTS = {
    "THREAD_COST": 10_000,  # the least work that is worth a thread
    "GRAIN_COST": 2_500,  # the least that is claimed at once
    "WAKING_COST": 300_000,  # the least that is worth waking a worker for
    "REGION_COST": 40_000,  # the least that is worth an OpenMP region, which waits for the whole team
    "MOST_GRAINS": 64,  # for each thread
    "MOST_THREADS": MOST_THREADS,
    "SPIN_NANOSECONDS": 50_000,
    "MONOTONIC_CLOCK": time.CLOCK_MONOTONIC,
}

# Native code reads these; team.ll and openmp.ll say what they mean.
_workers, _most, _ready, _callers = (native.immortal(ctypes.c_int64(n)) for n in (1, 1, 1, 0))
_share, _team_size, _parallel, _thread_number, _in_parallel = (
    native.immortal(ctypes.c_void_p()) for _ in range(5)
)
_ALWAYS, _NEVER = "sys", "<no module>"
_watched = native.immortal(ctypes.py_object(_ALWAYS))


@dataclass(frozen=True)
class _Pool:
    add_worker: Callable[[int, object], int | None]
    dismiss_workers: Callable[[], None]
    forget_workers: Callable[[], None]


_pool: _Pool | None = None
_chosen: int | None = None
_limited: int | None = None  # by threadpoolctl
_settled_until = 0.0


def set_num_threads(n: int) -> None:
    """Let each kernel use at most `n` threads, the caller's included. Results do not depend on it.

    This overrides `PLAIT_NUM_THREADS`. With neither, kernels use the cores that the process may use. Beside
    PyTorch they never use more threads than `torch.get_num_threads()`.
    """
    global _chosen, _limited
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the number of threads must be an int, not {n!r}")
    if operator.index(n) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    with native.lock:
        _chosen, _limited = operator.index(n), None
        _settle()


def limit(n: int) -> None:
    """For threadpoolctl. It lifts a limit by setting the number that `own_number` gave before."""
    global _limited
    with native.lock:
        _limited = None
        if (n := max(operator.index(n), 1)) != own_number():
            _limited = n
        _settle()


def own_number() -> int:
    """As `num_threads`, but for PyTorch's say, which threadpoolctl lists and limits as OpenMP."""
    return _cap(beside_torch=False)[0]


def num_threads() -> int:
    """The most threads that a kernel may use."""
    return explained()[0]


def explained() -> tuple[int, str]:
    """The same, and what has decided it."""
    team = openmp.find()
    cap = _cap(beside_torch=team is not None)
    return cap if team is None or cap[0] < team.size() else (team.size(), "torch.get_num_threads()")


def workers() -> int:
    """The same as a launch would find it. That seldom takes a look at the system."""
    if _watched.value in sys.modules:
        _review()
    return min(_most.value, team.size()) if _team_size and (team := openmp.find()) else _most.value


def _cap(beside_torch: bool) -> tuple[int, str]:
    limits = [(MOST_THREADS, "the most that the pool holds")]
    if _limited:
        limits.append((_limited, "threadpoolctl"))
    elif _chosen:
        limits.append((_chosen, "plait.set_num_threads"))
    elif named := _from_environment():
        limits.append((named, "PLAIT_NUM_THREADS"))
    else:
        count = cores.available()
        if not beside_torch:  # which has seen these for itself, and may since have been told otherwise
            limits.append((count, "the cores that this process may use"))
            # The list has a number for each level of nesting. As OpenMP does, we pass over a bad one.
            outermost = _OMP_NUM_THREADS.partition(",")[0].strip()
            if outermost.isdecimal() and int(outermost):
                limits.append((int(outermost), "OMP_NUM_THREADS"))
        if cores.is_worker():
            limits.append((max(count // (cores.fellow_workers() or count), 1), "a worker process's share"))
    return min(limits, key=operator.itemgetter(0))


def _from_environment() -> int | None:
    text = os.environ.get("PLAIT_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and int(text)):
        raise ValueError(f"PLAIT_NUM_THREADS must be a whole number of at least 1, not {text!r}")
    return int(text) if text else None


def connect() -> dict[str, int]:
    """Settle the pool's size, and return the addresses that team.ll imports. No thread starts."""
    _settle()
    objects = {"grow": _grow, "review": _review, "modules": sys.modules}
    variables = _addresses(share=_share, most=_most, workers=_workers, team_size=_team_size, watched=_watched)
    return variables | {name: id(native.immortal(thing)) for name, thing in objects.items()}


def _addresses(**more: Any) -> dict[str, int]:
    variables = {"ready": _ready, "callers": _callers, "parallel": _parallel, **more}
    return {name: ctypes.addressof(variable) for name, variable in variables.items()}


def _settle() -> None:
    """Tell the native code how many threads to use and whose, and when to ask again."""
    global _settled_until
    with native.lock:
        awaited, team = openmp.is_awaited(), openmp.find()
        _most.value = _cap(beside_torch=team is not None)[0]
        _workers.value = min(_most.value, team.size()) if team else _most.value
        _team_size.value = team.size_at if team else None
        if team and _pool and openmp.borrow():
            _thread_number.value, _in_parallel.value = team.thread_number_at, team.in_parallel_at
            _parallel.value = team.parallel_at
            _pool.dismiss_workers()
        else:
            _parallel.value = None
        if is_worker := cores.is_worker():
            memory.keep_little()
        lingering = _parallel and _ready.value > 1  # a loop was running on them
        _watched.value = _ALWAYS if is_worker or lingering else openmp.MODULE if awaited else _NEVER
        _settled_until = time.monotonic() + _RECOUNT_SECONDS


def _review() -> None:
    """Called by a launch that is not tiny, while the watched module is there."""
    torch_has_come = openmp.MODULE in sys.modules and openmp.is_awaited()
    if torch_has_come or _watched.value == openmp.MODULE or time.monotonic() >= _settled_until:
        _settle()


def source(target: Target) -> str:
    processor = "x86_64.ll" if target.is_x86 else "aarch64.ll"
    system = "linux.ll" if "linux" in target.triple else "portable.ll"
    return native.source(("pool.ll", "workers.ll", "openmp.ll", processor, system), CONSTANTS)


def _load_pool() -> _Pool:
    exports = ("share", "add_worker", "dismiss_workers", "forget_workers")
    imports = _addresses(thread_number=_thread_number, in_parallel=_in_parallel)
    code = native.load(source(host_target()), exports, imports)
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
        _settle()  # The process may have narrowed its affinity.
        if _pool is None and _workers.value > 1:
            _pool = _load_pool()
            _settle()
        wanted = min(wanted, _workers.value)
        if _pool and not _parallel and wanted > _ready.value:
            _start_workers(_pool, wanted)
            if wanted > _ready.value:  # The system has no more threads to give: stop asking.
                _most.value = _workers.value = _ready.value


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
    global _settled_until
    _callers.value, _parallel.value, _watched.value, _settled_until = 0, None, _ALWAYS, 0.0
    if _pool:
        _pool.forget_workers()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)

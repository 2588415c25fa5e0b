"""Finds the OpenMP runtime of PyTorch, if that has been imported, so that kernels can run on its threads.

Its threads spin for milliseconds after each operation, and would take the cores from workers of our own.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

from plait.runtime import cores, native

MODULE = "torch._C"

# OpenMP's own number belongs to each thread. `at::get_num_threads()` first tells a new thread PyTorch's.
_SIZE = "_ZN2at15get_num_threadsEv"
# LLVM's and Intel's runtimes have GCC's entry points too.
_ENTRY_POINTS = ("GOMP_parallel", "omp_get_thread_num", "omp_in_parallel")
_SOFT_PAUSE = 1


@dataclass(frozen=True)
class Team:
    size: Callable[[], int]
    pause: Callable[[int], int]
    size_at: int
    parallel_at: int
    thread_number_at: int
    in_parallel_at: int


_team: Team | None = None
_searched = False
_alive: bool | None = None  # whether the threads that the runtime knows of exist; None until it matters
_borrowed = False
_forking = threading.local()


def _is_wanted() -> bool:
    text = os.environ.get("PLAIT_OPENMP", "").strip()
    if text not in ("", "0", "1"):
        raise ValueError(f"PLAIT_OPENMP must be 0 or 1, not {text!r}")
    return text != "0"


def is_awaited() -> bool:
    """Whether importing PyTorch may yet change what `find` gives."""
    return not _searched and _is_wanted()


def find() -> Team | None:
    global _team, _searched
    if not _is_wanted():
        return None
    if not _searched and MODULE in sys.modules:
        module = sys.modules[MODULE]
        if not getattr(getattr(module, "__spec__", None), "_initializing", False):
            _team, _searched = _search(module), True
    return _team


def _search(module: object) -> Team | None:
    """None for a PyTorch without OpenMP, or with a runtime that is too old."""
    path = getattr(module, "__file__", None)
    if not isinstance(path, str) or not getattr(module, "has_openmp", False):
        return None
    try:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)  # A search of it goes on to what it is linked with.
        # A process may hold several runtimes. On Linux a global one, such as a preloaded one, wins.
        is_overridden = sys.platform == "linux" and hasattr(ctypes.pythonapi, _ENTRY_POINTS[0])
        runtime = ctypes.pythonapi if is_overridden else library
        size, pause = native.address(library[_SIZE]), native.address(runtime["omp_pause_resource_all"])
        entry_points = [native.address(runtime[name]) for name in _ENTRY_POINTS]
    except (OSError, AttributeError):
        return None
    number = ctypes.c_int
    return Team(
        native.c_function(size, number), native.c_function(pause, number, number), size, *entry_points
    )


def borrow() -> bool:
    """Whether regions may be opened. In the child of a fork, libgomp would wait for the parent's threads."""
    global _alive, _borrowed
    if _alive is None:
        _alive = not cores.is_forked()
    _borrowed = _alive
    return _alive


def _before_fork() -> None:
    """We may have started the team, and must not make PyTorch hang in a child where it would have worked.

    A pause ends the threads that belong to this one, and the next region starts them again.
    """
    _forking.paused = _borrowed and _team is not None and _team.pause(_SOFT_PAUSE) == 0


def _in_child() -> None:
    global _alive, _borrowed
    _alive = _borrowed = _forking.paused


os.register_at_fork(before=_before_fork, after_in_child=_in_child)

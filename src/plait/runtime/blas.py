"""Calls NumPy's BLAS, on no more threads than Plait may use."""

from __future__ import annotations

import os
import threading
from functools import cache
from types import SimpleNamespace
from typing import Any

from plait.runtime import threads

_lock = threading.Lock()  # BLAS has one setting for the whole process


def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_lock)


@cache
def _libraries() -> Any:
    try:
        from threadpoolctl import ThreadpoolController  # here, because few programs ever need it
    except ImportError:  # Plait also runs from its source tree, with only what compiling needs installed
        return SimpleNamespace(lib_controllers=())

    return ThreadpoolController().select(user_api="blas")


def product(shape: tuple[int, ...], matrix: Any, vector: Any = None) -> Any:
    """`matrix @ vector`, or else `matrix @ matrix.T`, in a shape that may have further extents of 1."""
    other = matrix.T if vector is None else vector
    with _lock:
        libraries, most = _libraries(), threads.workers()
        if any(library.num_threads > most for library in libraries.lib_controllers):
            with libraries.limit(limits=most):
                return (matrix @ other).reshape(shape)
    return (matrix @ other).reshape(shape)

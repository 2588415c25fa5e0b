"""Where the layers report what takes time. Nothing is kept unless a profile is open."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any, NamedTuple

from plait.base.source import printable


class Event(NamedTuple):
    """`kind` is trace, compile, launch, run, wait, kernel or library. Times are `time.monotonic_ns`."""

    kind: str
    name: str
    thread: str
    start_ns: int
    end_ns: int


logs: dict[int, list[tuple[int, Event]]] = {}
"""One for each open profile. Each event comes with its thread's identifier, since names may repeat."""

kernel_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def record(kind: str, name: str, start_ns: int) -> None:
    """Note something that this thread has just finished."""
    event = Event(kind, name, threading.current_thread().name, start_ns, monotonic_ns())
    for log in tuple(logs.values()):
        log.append((threading.get_ident(), event))


@contextlib.contextmanager
def span(kind: str, name: str) -> Iterator[None]:
    start = monotonic_ns()
    try:
        yield
    finally:
        if logs:
            record(kind, name, start)


def name_kernel(loaded: Any, name: str) -> None:
    """Equal kernels share their machine code, which then goes by the first name."""
    kernel_names.setdefault(loaded, name)


def name_of(function: Any) -> str:
    if (name := getattr(function, "__name__", None)) is not None:
        return printable(str(name))
    return name_of(function.func if isinstance(function, functools.partial) else type(function))

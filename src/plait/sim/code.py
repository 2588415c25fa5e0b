"""Lets the interpreter stand where a kernel's machine code would, and collects its events on request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from plait.loops.ir import Kernel
from plait.runtime.interpreted import Interpreted
from plait.sim.interpreter import interpret
from plait.sim.memory import Array
from plait.sim.queues import Event

_launches: ContextVar[list[list[Event]] | None] = ContextVar("launches", default=None)


def simulated_code(kernel: Kernel) -> Interpreted:
    """`kernel` is pipelined, and still has its asynchronous statements."""

    def run(arrays: Sequence[Array], sizes: Sequence[int], offsets: Sequence[int]) -> None:
        if (launches := _launches.get()) is not None:
            launches.append([])
        interpret(kernel, arrays, sizes, launches[-1] if launches else None, offsets)

    return Interpreted(run)


@contextmanager
def recording() -> Iterator[list[list[Event]]]:
    """The events of each kernel that this thread simulates inside."""
    launches: list[list[Event]] = []
    token = _launches.set(launches)
    try:
        yield launches
    finally:
        _launches.reset(token)

"""What launches did, counted by warp-wide instruction."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, get_args

Operation: TypeAlias = Literal[
    "global_load",
    "global_store",
    "global_atomic",
    "shared_load",
    "shared_store",
    "shared_atomic",
    "cp.async",
    "ldmatrix",
    "mma",
    "shuffle",
    "barrier",
    "grid_barrier",
]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)  # in the order of `engine/counts.h`


class Row(NamedTuple):
    """The totals of one operation on one line in one launch.

    An instruction is a warp's, but a barrier counts once for its block or its grid.
    """

    operation: Operation
    width: int  # the bytes of one lane
    line: int | None  # of the kernel's source, from 1; unknown for a call through a header, without binutils
    instructions: int
    bytes: int  # of all active lanes; for cp.async, those that are read
    sectors: int  # of 32 bytes of global memory, counted once for each instruction that touches them
    bank_conflicts: int  # passes over shared memory beyond the least for the width


@dataclass
class Counts:
    """Each method sums over the given operations, or over all."""

    launches: int = 0
    rows: list[Row] = field(default_factory=list)

    def instructions(self, *operations: Operation) -> int:
        return sum(row.instructions for row in self._of(operations))

    def bank_conflicts(self, *operations: Operation) -> int:
        return sum(row.bank_conflicts for row in self._of(operations))

    def sectors(self, *operations: Operation) -> int:
        return sum(row.sectors for row in self._of(operations))

    def bytes_by_width(self, *operations: Operation) -> Counter[int]:
        totals: Counter[int] = Counter()
        for row in self._of(operations):
            totals[row.width] += row.bytes
        return +totals

    def _of(self, operations: tuple[Operation, ...]) -> list[Row]:
        # A misspelt name would count nothing, and so satisfy a test that there are none.
        if unknown := set(operations) - set(OPERATIONS):
            raise ValueError(f"{sorted(unknown)} are not among {OPERATIONS}")
        return [row for row in self.rows if row.operation in (operations or OPERATIONS)]


_collectors: ContextVar[tuple[Counts, ...]] = ContextVar("collectors", default=())
collectors = _collectors.get


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Counts the launches of this context. Each kernel is compiled again, to trace its branches."""
    counts = Counts()
    token = _collectors.set((*collectors(), counts))
    try:
        yield counts
    finally:
        _collectors.reset(token)

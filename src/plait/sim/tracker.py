"""Follows every element of every buffer, and raises `RaceError` where a result would depend on timing.

"sim" and "eager" both run an asynchronous operation at its issue, and tell the tracker what it touched. Until
a wait covers it, every access that could tell when it really ran is an error. So a program that passes gives
one result for all legal timings, the latest included.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from plait.base.sizes import dense_strides
from plait.base.source import Line
from plait.pipeline import races
from plait.pipeline.races import Touch, Verb
from plait.sim.queues import Event, Queues

Elements: TypeAlias = np.ndarray[Any, Any]

_CONFLICTS: dict[Verb, tuple[Verb, ...]] = {
    "read": ("written", "added to"),
    "written": ("written", "added to", "read"),
    "added to": ("written", "read"),
}


@dataclass(eq=False)
class Tracked:
    """A buffer of `size` elements, among which the one with all indices 0 is at `origin`."""

    name: str
    size: int
    shape: Sequence[int]
    strides: Sequence[int]
    origin: int
    line: Line | None
    depth: int  # the grids that were running when it was made: their programs do not share it
    defined: Elements | None  # for scratch
    # For each element, the newest operation of a queue that touched it so, and the line where it did.
    operations: dict[tuple[Verb, int], Elements] = field(default_factory=dict)
    # The same for programs. Of several, one that may run beside the present program is kept.
    programs: dict[Verb, Elements] = field(default_factory=dict)

    def element(self, at: int) -> str:
        return races.element_name(self.name, int(at) - self.origin, self.shape, self.strides)


@dataclass
class _Operation:
    queue: int
    number: int
    touches: list[tuple[Tracked, Verb, Elements, Line | None]] = field(default_factory=list)


class Tracker:
    """Elements are arrays of flat positions, from 0. Buffers that nothing writes need no tracking."""

    def __init__(self, events: list[Event] | None = None) -> None:
        self.queues = Queues(events)
        self._operation: _Operation | None = None
        self._targets: dict[int, tuple[Tracked, int]] = {}  # an element of each queue's newest operation
        self._lines: dict[Line | None, int] = {}
        self._names: list[tuple[int, ...]] = [()]  # of the programs, by their serial numbers
        self._grids: list[tuple[int, int]] = []  # the serial numbers of each one's first and present program

    def track(
        self,
        name: str,
        shape: Sequence[int],
        *,
        scratch: bool = False,
        line: Line | None = None,
        strides: Sequence[int] | None = None,
        span: tuple[int, int] | None = None,
    ) -> Tracked:
        """`scratch` starts undefined. One that is not packed gives `strides`, and its size and origin."""
        packed: Any = dense_strides(tuple(shape))
        size, origin = span or (int(np.prod(shape)), 0)
        defined = np.zeros(size, bool) if scratch else None
        return Tracked(name, size, shape, strides or packed, origin, line, len(self._grids), defined)

    def touch(self, buffer: Tracked, verb: Verb, at: Elements, line: Line | None) -> None:
        """An atomic addition races with reads and writes, but not with other additions."""
        if not at.size:
            return
        at = at.reshape(-1)
        if buffer.operations:
            self._check_operations(buffer, Touch(verb, line), at)
        if buffer.defined is not None:
            if verb == "written":
                buffer.defined[at] = True
            elif not (defined := buffer.defined[at]).all():
                raise races.unwritten(buffer.element(at[defined.argmin()]), line, buffer.line)
        if len(self._grids) > buffer.depth:
            self._check_programs(buffer, Touch(verb, line), at)
        if self._operation is not None:
            self._operation.touches.append((buffer, verb, at, line))

    @contextmanager
    def operation(self, queue: int, name: str, line: Line | None) -> Iterator[None]:
        """What is touched inside is one asynchronous operation, which does not race with itself."""
        self._operation = operation = _Operation(queue, self.queues.issue(queue, name, line))
        try:
            yield
        finally:
            self._operation = None
        self._targets.pop(queue, None)
        for buffer, verb, at, where in operation.touches:
            if (verb, queue) not in buffer.operations:
                buffer.operations[verb, queue] = np.zeros((2, buffer.size), np.int32)
            numbers, lines = buffer.operations[verb, queue]
            numbers[at], lines[at] = operation.number, self._number(where)
            if verb != "read":
                self._targets[queue] = buffer, at[0]

    @contextmanager
    def programs(self) -> Iterator[None]:
        """A grid, whose programs have no order among themselves. Grids may nest."""
        self._grids.append((len(self._names), len(self._names)))
        try:
            yield
        finally:
            self._grids.pop()

    @contextmanager
    def program(self, ids: Sequence[int]) -> Iterator[None]:
        outer, before = self.queues.program, self.queues.issued()
        self._grids[-1] = self._grids[-1][0], len(self._names)
        self.queues.program = (*outer, *ids)
        self._names.append(self.queues.program)
        if all(self.queues.finished(queue, None) == newest for queue, newest in before.items()):
            self.queues.restart()
        yield
        self.finish(before)
        self.queues.program = outer

    def finish(self, before: dict[int, int] | None = None) -> None:
        """The end of a program: all that it issued must have finished."""
        for queue, newest in self.queues.issued().items():
            if newest > max(self.queues.finished(queue, None), (before or {}).get(queue, 0)):
                work, line = self.queues.describe(queue, newest)
                target = self._targets.get(queue)
                element = target[0].element(target[1]) if target else None
                raise races.left_over(element, line, self.queues.last_wait(queue), work)

    def _number(self, line: Line | None) -> int:
        return self._lines.setdefault(line, len(self._lines))

    def _line(self, number: int) -> Line | None:
        return list(self._lines)[number]

    def _check_operations(self, buffer: Tracked, now: Touch, at: Elements) -> None:
        thread = None if self._operation is None else self._operation.queue
        worst = None  # the newest operation, since a wait for it covers the others of its queue
        for (verb, queue), (numbers, lines) in buffer.operations.items():
            if verb in _CONFLICTS[now.verb]:
                element = at[numbers[at].argmax()]
                if numbers[element] > self.queues.finished(queue, thread):
                    found = int(numbers[element]), queue, verb, int(element), int(lines[element])
                    worst = max(worst or found, found)
        if worst is not None:
            number, queue, verb, place, line = worst
            earlier = Touch(verb, self._line(line))
            raise races.overlaps(buffer.element(place), now, earlier, self.queues.describe(queue, number)[0])

    def _beside(self, buffer: Tracked, serials: Elements) -> Elements:
        """Which of these programs may run while the present one does."""
        beside = np.zeros(serials.shape, bool)
        for first, present in self._grids[buffer.depth :]:
            beside |= (first <= serials) & (serials < present)
        return beside

    def _check_programs(self, buffer: Tracked, now: Touch, at: Elements) -> None:
        for verb in _CONFLICTS[now.verb]:
            if verb in buffer.programs:
                serials, lines = buffer.programs[verb]
                if (beside := self._beside(buffer, serials[at])).any():
                    element = at[beside.argmax()]
                    earlier = Touch(verb, self._line(lines[element]))
                    mine, other = (
                        _program_name(self.queues.program),
                        _program_name(self._names[serials[element]]),
                    )
                    raise races.contended(buffer.element(element), now, mine, earlier, other)
        if now.verb not in buffer.programs:
            buffer.programs[now.verb] = np.zeros((2, buffer.size), np.int32)
        serials, lines = buffer.programs[now.verb]
        if now.verb != "written":
            at = at[~self._beside(buffer, serials[at])]
        serials[at], lines[at] = self._grids[-1][1], self._number(now.line)


def _program_name(ids: tuple[int, ...]) -> str:
    return str(ids[0] if len(ids) == 1 else ids)

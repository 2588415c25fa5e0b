"""Which asynchronous operations have finished, as far as each thread of control can know.

An operation counts as unfinished until a wait covers it, which is as late as it may legally finish.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from plait.base.source import Line
from plait.pipeline.races import InFlight

Thread: TypeAlias = int | None
"""A queue's engine, or None for the main thread."""
_Clock: TypeAlias = dict[int, int]
"""For each queue, how many of its groups are known to have finished."""


@dataclass(frozen=True, slots=True)
class Event:
    """One step of a simulated program.

    `queue` is None for a "run", and `in_flight` for all but a "wait". `group` numbers a queue's groups from
    0 in each program: it is the one that an issue joins or a commit closes, or the newest that a wait covers.
    `engine` is the queue that a wait blocks, if not the main thread. `name` says what is written.
    """

    kind: Literal["issue", "commit", "wait", "run"]
    queue: int | None = None
    in_flight: int | None = None
    group: int | None = None
    engine: int | None = None
    name: str = ""
    line: Line | None = None
    program: tuple[int, ...] = ()


@dataclass
class _Queue:
    operations: list[tuple[int, Line | None]] = field(default_factory=list)  # each one's group and line
    ends: list[int] = field(default_factory=lambda: [0])  # how many operations the first n groups hold
    clocks: list[_Clock] = field(default_factory=lambda: [{}])  # what its engine knew after n groups
    first: int = 0  # the first group of the present program
    last_wait: Line | None = None

    @property
    def groups(self) -> int:
        return len(self.ends) - 1


class Queues:
    """Operations are numbered from 1 in each queue. `events` gets every step, unless it is None."""

    def __init__(self, events: list[Event] | None = None) -> None:
        self.events = events
        self.program: tuple[int, ...] = ()
        self._queues: defaultdict[int, _Queue] = defaultdict(_Queue)
        self._known: defaultdict[Thread, _Clock] = defaultdict(dict)

    def run(self, name: str, line: Line | None) -> None:
        """Statements of one line that follow each other are one event, named for the last."""
        event = Event("run", name=name, line=line, program=self.program)
        if self.events and line and replace(self.events[-1], name=name) == event:
            self.events.pop()
        self._record(event)

    def issue(self, queue: int, name: str, line: Line | None) -> int:
        q = self._queues[queue]
        q.operations.append((q.groups, line))
        self._record(Event("issue", queue, None, q.groups - q.first, None, name, line, self.program))
        return len(q.operations)

    def commit(self, queue: int, line: Line | None) -> int:
        """Returns the group's number, for `newer`."""
        q = self._queues[queue]
        self._record(Event("commit", queue, None, q.groups - q.first, None, "", line, self.program))
        q.ends.append(len(q.operations))
        q.clocks.append(dict(self._known[queue]))
        return q.groups - 1

    def newer(self, queue: int, group: int) -> int:
        """How many groups were committed after this one."""
        return self._queues[queue].groups - 1 - group

    def wait(self, queue: int, in_flight: int, thread: Thread, line: Line | None) -> None:
        q, known = self._queues[queue], self._known[thread]
        covered, q.last_wait = max(q.groups - in_flight, 0), line
        newest = covered - 1 - q.first if covered > q.first else None
        self._record(Event("wait", queue, in_flight, newest, thread, "", line, self.program))
        for other, count in (*q.clocks[covered].items(), (queue, covered)):
            known[other] = max(known.get(other, 0), count)

    def finished(self, queue: int, thread: Thread) -> int:
        """The newest operation of `queue` that has finished for what `thread` starts now."""
        groups = max(self._known[None].get(queue, 0), self._known[thread].get(queue, 0))
        return self._queues[queue].ends[groups]

    def describe(self, queue: int, operation: int) -> tuple[InFlight, Line | None]:
        group, line = self._queues[queue].operations[operation - 1]
        newer = self.newer(queue, group)
        return InFlight(queue, None if newer < 0 else newer), line

    def last_wait(self, queue: int) -> Line | None:
        return self._queues[queue].last_wait

    def issued(self) -> dict[int, int]:
        """The newest operation of each queue."""
        return {queue: len(q.operations) for queue, q in self._queues.items()}

    def restart(self) -> None:
        """A new program begins, and has the queues to itself."""
        for q in self._queues.values():
            q.first, q.last_wait = q.groups, None

    def _record(self, event: Event) -> None:
        if self.events is not None:
            self.events.append(event)

"""Places a simulation's events in logical time, for the picture and the trace. No unit is a real time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from plait.sim.queues import Event

_DURATIONS = {"run": 6, "wait": 2, "issue": 1, "commit": 1}


@dataclass(slots=True)
class Group:
    """It is in flight from `start` until the wait that covers it, and lies in a `row` of its queue's lane."""

    queue: int
    number: int
    start: int
    row: int
    operations: list[Event] = field(default_factory=list)
    committed: int | None = None
    end: int | None = None

    @property
    def label(self) -> str:
        names = ", ".join(dict.fromkeys(event.name for event in self.operations if event.name))
        return f"group {self.number}" + (f": {names}" if names else "" if self.operations else ": empty")


@dataclass(frozen=True, slots=True)
class Step:
    """An event with its time. A wait also has the groups that it is the first to cover."""

    event: Event
    start: int
    end: int
    covers: tuple[Group, ...] = ()

    @property
    def label(self) -> str:
        event = self.event
        if event.kind == "wait":
            return f"wait(queue {event.queue}, in_flight={event.in_flight})"
        queue = "" if event.queue is None else f" on queue {event.queue}"
        return f"{event.kind} {event.name}".rstrip() + queue


@dataclass
class Spans:
    steps: list[Step] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    parts: list[tuple[int, str]] = field(default_factory=list)  # where each kernel or program begins
    end: int = 0

    @property
    def rows(self) -> dict[int, int]:
        """For each queue, in order, the most groups that it has in flight at once."""
        counts = {queue: 1 for step in self.steps if (queue := step.event.queue) is not None}
        counts |= {engine: 1 for step in self.steps if (engine := step.event.engine) is not None}
        for group in self.groups:
            counts[group.queue] = max(counts[group.queue], group.row + 1)
        return dict(sorted(counts.items()))


def place(launches: Sequence[Sequence[Event]]) -> Spans:
    spans = Spans()
    flying: defaultdict[int, list[Group]] = defaultdict(list)  # oldest first; the last may be uncommitted

    def forming(queue: int, number: int) -> Group:
        if not flying[queue] or flying[queue][-1].committed is not None:
            taken = {group.row for group in flying[queue]}
            row = next(row for row in range(len(taken) + 1) if row not in taken)
            flying[queue].append(Group(queue, number, spans.end, row))
            spans.groups.append(flying[queue][-1])
        return flying[queue][-1]

    def land(groups: Sequence[Group], time: int) -> None:
        for group in groups:
            group.end = time
            flying[group.queue].remove(group)

    for kernel, events in enumerate(launches):
        program = None
        for event in events:
            if event.program != program:
                program = event.program
                if not any(group.operations for groups in flying.values() for group in groups):
                    land([group for groups in flying.values() for group in groups], spans.end)
                names = [f"kernel {kernel}"] * (len(launches) > 1)
                names += [f"program {', '.join(map(str, program))}"] * bool(program)
                spans.parts += [(spans.end, ", ".join(names))] * bool(names)
            end, covers = spans.end + _DURATIONS[event.kind], []
            match event:
                case Event("issue", int(queue), group=int(number)):
                    forming(queue, number).operations.append(event)
                case Event("commit", int(queue), group=int(number)):
                    forming(queue, number).committed = end
                case Event("wait", int(queue), int(in_flight)):
                    closed = [group for group in flying[queue] if group.committed is not None]
                    land(covers := closed[: max(len(closed) - in_flight, 0)], end - 1)
            spans.steps.append(Step(event, spans.end, end, tuple(covers)))
            spans.end = end
        land([group for groups in flying.values() for group in groups], spans.end)
    spans.parts *= len(spans.parts) > 1
    return spans

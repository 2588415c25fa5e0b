"""Follows a kernel for one choice of its sizes, and compares each access with what is in flight."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from plait.base.source import Line
from plait.loops.evaluate import size_function
from plait.loops.expr import Buffer
from plait.loops.ir import (
    Allocate,
    Block,
    Commit,
    For,
    If,
    Issue,
    Kernel,
    Staged,
    Statement,
    Wait,
    While,
    is_block,
    walk,
)
from plait.pipeline import races
from plait.pipeline.races import Touch
from plait.pipeline.verifier.flights import Flight, Operation, Path, can_coincide, committed, joined, waited
from plait.pipeline.verifier.footprints import Access, Footprint
from plait.pipeline.verifier.outline import Outline, is_scalar
from plait.pipeline.verifier.scalars import Scalars, Unknown
from plait.pipeline.verifier.witnesses import Witness


class Run:
    """Whatever it skips, it forgets: so all that it holds to be in flight really is."""

    def __init__(self, outline: Outline, witness: Witness, steps: int) -> None:
        self.outline, self.when, self.steps = outline, witness.when, steps
        self.scalars = Scalars(outline, witness)
        self.flights: list[Flight] = []
        self.path: Path = frozenset()
        self.operation: Operation | None = None  # the one being issued
        self.issued = 0
        self.allocations: dict[Buffer, object] = {}
        self.last_waits: dict[int, Line | None] = {}

    def check(self, kernel: Kernel) -> int:
        """Returns the steps that are left."""
        with np.errstate(all="ignore"):
            self.program(kernel.body)
        return self.steps

    def program(self, body: Block) -> None:
        before = self.issued
        self.block(body)
        own = [flight for flight in self.flights if flight.operation.serial > before]
        if left := [flight for flight in own if can_coincide((flight.path, self.path), self.outline.by_hand)]:
            flight = min(left, key=lambda flight: (flight.age, -flight.operation.serial))
            writes = [
                f for _, f, _ in flight.operation.touches if f.access.verb != "read" and f.elements.size
            ]
            element = _name(writes[-1], int(writes[-1].elements[0])) if writes else None
            last_wait = self.last_waits.get(flight.operation.queue)
            raise races.left_over(element, flight.operation.line, last_wait, flight.state, self.when)
        self.flights = [flight for flight in self.flights if flight.operation.serial <= before]

    def block(self, block: Block) -> None:
        for statement in block:
            if id(statement) in self.outline.matters:
                self.steps -= 1
                self.statement(statement)

    def statement(self, statement: Statement) -> None:
        outline = self.outline
        for access in outline.accesses[id(statement)]:
            self.touch(access)
        match statement:
            case _ if id(statement) not in outline.is_followed:
                self.scalars.forget(outline.clobbers[id(statement)], computed=True)
            case Allocate(buffers, body):
                self.allocations.update({buffer: object() for buffer in buffers})
                self.block(body)
            case Staged(body=body):
                self.block(body)
            case If():
                self.branch(statement)
            case For():
                self.loop(statement)
            case While():
                self.repeat(statement)
            case Issue(queue, body):
                self.issued += 1
                line = statement.line or next((s.line for s in walk(body) if s.line), None)
                self.operation = operation = Operation(queue, line, self.issued, [])
                self.block(body)
                self.flights, self.operation = [*self.flights, Flight(operation, self.path)], None
            case Commit(queue):
                self.flights = committed(self.flights, queue)
            case Wait(queue, in_flight, engine):
                self.flights = waited(self.flights, queue, in_flight, engine)
                self.last_waits[queue] = statement.line
            case _ if outline.clobbers[id(statement)]:
                if is_scalar(statement):
                    self.scalars.run(statement)
                else:
                    self.scalars.forget(outline.clobbers[id(statement)], computed=True)

    def touch(self, access: Access) -> None:
        if not self.flights and self.operation is None:
            return
        from_data = not access.free.isdisjoint(self.outline.from_data)
        if from_data and self.outline.by_hand and access.buffer.memory == "output":
            return  # the data that stand in for trip counts say nothing about which addresses can coincide
        if (here := access.footprint(self.scalars.names)) is None:
            return
        memory, engine = (
            self.allocations.get(access.buffer, access.buffer),
            self.operation and self.operation.queue,
        )
        found = []
        for flight in self.flights:
            for allocation, there, path in flight.operation.touches:
                if (
                    allocation is memory
                    and (access.verb == "written" or access.verb != there.access.verb)
                    and engine not in dict(flight.seen)
                    and can_coincide((flight.path, path, self.path), self.outline.by_hand)
                    and (element := here.shared(there)) is not None
                ):
                    found.append((flight, there.access, element))
        if found:
            flight, other, element = min(found, key=lambda race: race[0].age)
            now, earlier = Touch(access.verb, access.line), Touch(other.verb, other.line)
            raise races.overlaps(_name(here, element), now, earlier, flight.state, self.when)
        if self.operation is not None:
            self.operation.touches.append((memory, here, self.path))

    def branch(self, statement: If) -> None:
        condition = self.scalars.value(statement.condition)
        if isinstance(condition, Unknown) and {(condition, True), (condition, False)} & self.path:
            condition = (condition, True) in self.path
        if not isinstance(condition, Unknown):
            self.block(statement.body if condition else statement.otherwise)
            return
        path, flights, memory = self.path, self.flights, self.scalars.memory
        sides, memories = [], []
        for taken, block in ((True, statement.body), (False, statement.otherwise)):
            self.path, self.scalars.memory = path | {(condition, taken)}, dict(memory)
            self.flights = [flight for flight in flights if (condition, not taken) not in flight.path]
            self.block(block)
            sides.append((self.path, self.flights))
            memories.append(self.scalars.memory)
        self.path, self.flights = path, joined(sides)
        self.scalars.join(memories[0])

    def loop(self, loop: For) -> None:
        names, horizon = self.scalars.names, self.outline.horizon
        if (trips := self.scalars.size(loop.stop)) is None:
            self.guess_trips(loop, Unknown(False))
            return
        # Programs, and trips that each hold a whole pipeline, differ only in their addresses and lengths.
        apart = is_block(loop.kind) or id(loop) not in self.outline.asynchronous
        whole = any(isinstance(s, For) and id(s) in self.outline.asynchronous for s in walk(loop.body))
        trip, skipped = 0, False
        while trip < trips:
            names[loop.var.key], idle, issued = trip, not self.flights, self.issued
            if is_block(loop.kind):
                self.program(loop.body)
            else:
                self.block(loop.body)
            trip += 1
            if is_block(loop.kind) and loop.var not in self.outline.steering | self.outline.placing:
                break
            if apart or self.steps <= 0 or (whole and idle and not self.flights and self.issued > issued):
                ahead = trips - 1 if trip >= 1 + (loop.var in self.outline.steering) else trip
            else:
                ahead = trips - horizon if trip >= horizon and not skipped else trip
            if ahead > trip:
                self.skip(loop, ahead - trip)
                trip, skipped = ahead, True
        names.pop(loop.var.key, None)

    def repeat(self, loop: While) -> None:
        for _ in range(2 * self.outline.horizon if self.steps > 0 else 1):
            if isinstance(condition := self.scalars.value(loop.condition), Unknown):
                self.guess_trips(loop, Unknown(condition.free))
                return
            if not condition:
                return
            self.block(loop.body)
        self.skip(loop)

    def guess_trips(self, loop: For | While, goes_on: Unknown) -> None:
        """Supposes that a loop of unknown length makes a trip, or if data decide, a few."""
        path, flights = self.path, self.flights
        self.path = path | {(goes_on, True)}
        for trip in range(self.outline.horizon if goes_on.free and self.steps > 0 else 1):
            if isinstance(loop, For):
                self.scalars.names[loop.var.key] = trip
            elif not (isinstance(again := self.scalars.value(loop.condition), Unknown) or again):
                break
            self.block(loop.body)
        self.path, self.flights = path, flights
        self.skip(loop)

    def skip(self, loop: For | While, trips: int = 0) -> None:
        """Trips go by unseen: 0 if their number is unknown. Flights outlast them if their ages are known."""
        unsure = Counter((type(s), s.queue) for s in walk(loop.body) if isinstance(s, Commit | Wait))
        for queue in _commits(loop.body) if trips else ():
            self.flights = committed(self.flights, queue, trips)
            unsure[Commit, queue] -= 1
        queues = {queue for _, queue in +unsure}
        self.flights = [flight for flight in self.flights if queues.isdisjoint(dict(flight.ages))]
        self.scalars.forget(self.outline.clobbers[id(loop)], computed=False)


def _commits(block: Block) -> Iterator[int]:
    """The queues of those that run whenever the block does."""
    for statement in block:
        if isinstance(statement, Commit):
            yield statement.queue
        elif isinstance(statement, Allocate):
            yield from _commits(statement.body)


def _name(footprint: Footprint, element: int) -> str:
    buffer = footprint.access.buffer
    if buffer.layout is None:
        return f"{buffer.name}[{element}]"
    shape, strides = ([size_function(n)(footprint.names) for n in part] for part in buffer.layout)
    return races.element_name(buffer.name, element, shape, strides)

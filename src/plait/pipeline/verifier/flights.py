"""The operations that are in flight at one point of a run, and what commits and waits do to them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

from plait.base.source import Line
from plait.pipeline.races import InFlight
from plait.pipeline.verifier.footprints import Footprint
from plait.pipeline.verifier.scalars import Unknown

Path: TypeAlias = frozenset[tuple[Unknown, bool]]
"""The ways taken at branches whose conditions are not known."""


@dataclass(eq=False, slots=True)
class Operation:
    """`touches` has each footprint with the allocation that it lies in, and the path that leads to it."""

    queue: int
    line: Line | None
    serial: int
    touches: list[tuple[object, Footprint, Path]]


@dataclass(frozen=True, slots=True)
class Flight:
    """An operation that is unfinished on `path`, with `age` commits of its queue since its issue.

    `seen` has the engines that have waited for it, each with the commits of its own queue since then.
    """

    operation: Operation
    path: Path
    age: int = 0
    seen: tuple[tuple[int, int], ...] = ()

    @property
    def state(self) -> InFlight:
        return InFlight(self.operation.queue, self.age - 1 if self.age else None)

    @property
    def ages(self) -> tuple[tuple[int, int], ...]:
        """The queues on which a wait can cover it."""
        return (self.operation.queue, self.age), *self.seen


def can_coincide(paths: tuple[Path, ...], by_hand: bool) -> bool:
    """Whether some data lead down all these paths. A user may know that two guesses exclude each other."""
    every = frozenset.union(*paths)
    possible = every in paths if by_hand else len(dict(every)) == len(every)
    return possible and all(guess.free for guess, _ in every - frozenset.intersection(*paths))


def committed(flights: list[Flight], queue: int, times: int = 1) -> list[Flight]:
    return [
        Flight(
            flight.operation,
            flight.path,
            flight.age + times * (flight.operation.queue == queue),
            tuple([(engine, age + times * (engine == queue)) for engine, age in flight.seen]),
        )
        for flight in flights
    ]


def waited(flights: list[Flight], queue: int, in_flight: int, engine: int | None) -> list[Flight]:
    left = []
    for flight in flights:
        if not any(q == queue and age > in_flight for q, age in flight.ages) or engine in dict(flight.seen):
            left.append(flight)
        elif engine is not None:
            left.append(replace(flight, seen=(*flight.seen, (engine, 0))))
    return left


def joined(sides: list[tuple[Path, list[Flight]]]) -> list[Flight]:
    """After a branch. What only one side leaves rests on that guess, and is dropped if on another too."""
    common = set(sides[0][1]).intersection(sides[1][1])
    flights = [flight for flight in sides[0][1] if flight in common]
    for path, left in sides:
        flights += [replace(f, path=path) for f in left if f not in common and f.path <= path]
        flights += [f for f in left if f not in common and f.path > path]
    return flights

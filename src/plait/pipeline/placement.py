"""When each unit runs: the dependences between units, and the stages and orders that keep them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from plait.base.dag import postorder
from plait.base.errors import ScheduleError
from plait.base.sizes import Symbol
from plait.base.source import Line
from plait.loops.expr import Buffer
from plait.loops.ir import Copy, Dot, For, walk
from plait.loops.substitute import relocate
from plait.pipeline.accesses import Access, accesses, allocations, nearest, overlap
from plait.pipeline.units import QUEUES, Body, Unit, copy_of


class Dependence(NamedTuple):
    """`later`, `distance` iterations on, touches what `earlier` did, and at least one of them writes."""

    earlier: Unit
    later: Unit
    distance: int
    first: Access
    second: Access
    of_value: bool  # a carried value is replaced after it was read, so the reader could keep the old one


@dataclass(frozen=True)
class Placement:
    """A unit's time counts in steps, of which a tick has `tick`: so it holds the stage and then the order."""

    times: dict[Unit, int]
    tick: int
    dependences: list[Dependence]

    def stage(self, unit: Unit) -> int:
        return self.times[unit] // self.tick

    def in_order(self) -> list[Unit]:
        return sorted(self.times, key=lambda unit: self.times[unit] % self.tick)

    def precedes(self, earlier: Unit, later: Unit, distance: int) -> bool:
        return self.times[earlier] < self.times[later] + distance * self.tick


def find_dependences(body: Body, var: Symbol) -> list[Dependence]:
    users: dict[Buffer, list[tuple[int, Unit, Access]]] = defaultdict(list)
    for place, unit in enumerate(body.units):
        private = allocations(unit.body)
        for access in unit.accesses:
            if access.buffer not in private:
                users[access.buffer].append((place, unit, access))
    found: dict[object, Dependence] = {}
    for buffer, uses in users.items():
        writers = {unit for _, unit, access in uses if access.writes}
        whole = isinstance(buffer.size, int) and not buffer.padded  # a padded one is a schedule's scratch
        is_value = whole and buffer.memory == "local" and buffer not in body.locals
        for (p, earlier, first), (q, later, second) in product(uses, repeat=2) if writers else ():
            if not (first.writes or second.writes):
                continue
            if buffer in body.locals:
                distance = 0 if p < q and overlap(first, second, var, 0) else None
            else:
                distance = nearest(first, second, var, 0 if p < q else 1)
            key = earlier, later, buffer, first.writes, second.writes
            if distance is not None and (key not in found or distance < found[key].distance):
                of_value = is_value and earlier not in writers
                found[key] = Dependence(earlier, later, distance, first, second, of_value)
    # An error tells of the first that is broken, and a read after a write is the plainest.
    return sorted(found.values(), key=lambda d: (not d.first.writes, d.second.writes, d.distance))


def stage_loads(body: Body, var: Symbol) -> bool:
    """Put in stage 0 the loads that need nothing but arithmetic on indices. Says if there are any."""
    needs: dict[Unit, list[Unit]] = defaultdict(list)
    for d in find_dependences(body, var):
        if d.distance <= body.last_stage and not d.of_value:
            needs[d.later].append(d.earlier)

    def is_arithmetic(unit: Unit) -> bool:
        return not _multiplies(unit) and all(access.buffer.memory == "local" for access in unit.accesses)

    loads = [
        unit
        for unit in body.units
        if _is_load(unit, body) and all(map(is_arithmetic, postorder(needs[unit], needs.__getitem__)))
    ]
    for order, unit in enumerate(loads):
        body.restage(unit, 0, order)
    return bool(loads)


def _multiplies(unit: Unit) -> bool:
    return any(isinstance(statement, Dot) for statement in walk(unit.body))


def _is_load(unit: Unit, body: Body) -> bool:
    statements = list(walk(unit.body))
    own = {*body.locals, *allocations(unit.body)}
    copies = [s for s in statements if isinstance(s, Copy) and s.source.array.buffer.memory != "local"]
    written = {access.buffer for access in unit.accesses if access.writes}
    return (
        bool(copies)
        and all(buffer in own and buffer.memory == "local" for buffer in written)
        and not any(access.buffer is QUEUES for access in unit.accesses)
        and not any(isinstance(s, For) and any(copy in copies for copy in walk(s.body)) for s in statements)
        and not _multiplies(unit)
    )


def place(body: Body, loop: For) -> Placement:
    """Raises `ScheduleError` if the stages that were given break a dependence."""
    placement = _as_late_as_possible(body, find_dependences(body, loop.var), keep_values=False)[0]

    def issued(unit: Unit) -> bool:
        return unit.stage in body.queues

    # A reader gets its own copy of a carried value that changes too soon, or would have to wait for it.
    early = [
        (d.earlier, d.first.buffer)
        for d in placement.dependences
        if d.of_value
        and (not placement.precedes(d.earlier, d.later, d.distance) or issued(d.earlier) > issued(d.later))
    ]
    copies = {unit: unit for unit, _ in early}
    for unit, buffer in dict.fromkeys(early):
        copies[unit] = _give_copy(body, copies[unit], buffer)
    dependences = find_dependences(body, loop.var) if early else placement.dependences
    placement, limits = _as_late_as_possible(body, dependences, keep_values=True)
    for dependence in dependences:
        if not placement.precedes(dependence.earlier, dependence.later, dependence.distance):
            raise _refusal(dependence, limits, loop.line)
    return placement


def _give_copy(body: Body, reader: Unit, value: Buffer) -> Unit:
    kept, copy = copy_of(value, reader.line)
    touched = tuple(a._replace(buffer=kept) if a.buffer is value else a for a in reader.accesses)
    changed = replace(reader, body=relocate(reader.body, {value: (kept, 0)}), accesses=touched)
    position = body.units.index(reader)
    body.units[position : position + 1] = Unit((copy,), tuple(accesses((copy,))), reader.line), changed
    body.locals.append(kept)
    return changed


def _as_late_as_possible(
    body: Body, dependences: list[Dependence], *, keep_values: bool
) -> tuple[Placement, dict[Unit, Dependence]]:
    """Units without a stage run just in time. Each comes with the dependence that set its time, if any."""
    room = len(body.units) + 1  # before each staged unit, for a chain of the others
    orders = sorted({unit.order for unit in body.units if unit.stage is not None})
    tick = (len(orders) + 2) * room
    times = {
        unit: (body.last_stage + 1) * tick - room + k
        if unit.stage is None
        else unit.stage * tick + (orders.index(unit.order) + 1) * room
        for k, unit in enumerate(body.units)
    }
    limits: dict[Unit, Dependence] = {}
    free = [d for d in dependences if d.earlier.stage is None and (keep_values or not d.of_value)]
    while late := [d for d in free if times[d.earlier] >= times[d.later] + d.distance * tick]:
        for d in late:
            if (time := times[d.later] + d.distance * tick - 1) < times[d.earlier]:
                times[d.earlier], limits[d.earlier] = time, d
    return Placement(times, tick, dependences), limits


def _refusal(broken: Dependence, limits: dict[Unit, Dependence], line: Line | None) -> ScheduleError:
    """Names the staged units at the two ends, since those between them went where they had to."""
    last, distance = broken, broken.distance
    while last.later.stage is None:
        last = limits[last.later]
        distance += last.distance
    earlier, later, buffer = broken.earlier, last.later, broken.first.buffer
    verbs = ["writes" if access.writes else "reads" for access in (broken.first, last.second)]
    when = {0: "in the same iteration", 1: "in the next iteration"}.get(distance, f"{distance} iterations on")
    kind = f"{verbs[1][:-1]} after {verbs[0][:-1]}" + ", carried by the loop" * bool(distance)
    what = buffer.name if buffer.memory != "local" else "a value"
    if buffer is QUEUES:
        kind, verbs, what = "primitives keep their order", ["uses", "uses"], "a queue or its memory"
    problem = [
        f"the stages break a dependence ({kind}). This statement {verbs[0]} {what}:",
        *_quoted(earlier, broken.first),
        f"and {when} this one {verbs[1]} it, but would run first:",
        *_quoted(later, last.second),
    ]
    assert earlier.stage is not None
    remedy = (
        f"Move the second to stage {earlier.stage - distance + 1} or above, "
        f"or to stage {earlier.stage - distance} with a higher order than the first."
    )
    return ScheduleError("\n".join([*problem, "in the loop"] if line else problem), line, remedy)


def _quoted(unit: Unit, access: Access) -> Iterator[str]:
    for line in dict.fromkeys(filter(None, (unit.line, access.line))):
        yield f"  {line.quote()}"
    yield f"  (stage {unit.stage}, order {unit.order})"

"""Commit groups, and the waits that are needed in each part of a pipeline.

A queue's groups are numbered as they are committed. All come from one stage, so a wait's count depends
only on its tick, whatever the trip count is. Whether it is needed at all is found by playing the ticks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from plait.pipeline.placement import Placement
from plait.pipeline.units import Unit

Site: TypeAlias = tuple[Literal["prologue", "body", "epilogue", "end"], int]
"""A tick as it is written out. Ticks that share a loop have the number 0."""
Clock: TypeAlias = dict[int, int]
"""For each queue, the newest group that is known to have finished."""


@dataclass(frozen=True, eq=False)
class Group:
    queue: int
    number: int  # among its queue's groups of one tick
    units: list[Unit]


class Need(NamedTuple):
    """`unit` must not start before the group that was issued `distance` iterations earlier has finished."""

    unit: Unit
    group: Group
    distance: int


class Planned(NamedTuple):
    group: Group
    in_flight: int


Waits: TypeAlias = dict[tuple[Site, Unit | None], dict[int, Planned]]
"""The waits on each queue before a unit, or at the end."""


class Ticks:
    """What happens in a tick: `events` are the units, each group following its last one.

    If the pipeline is `rolled`, every tick commits all groups, empty or not, and the body also drains it.
    """

    def __init__(
        self, placement: Placement, queues: Collection[int], last_stage: int, trips: int | None, rolled: bool
    ) -> None:
        self.placement, self.last_stage, self.trips, self.rolled = placement, last_stage, trips, rolled
        self.groups: dict[int, list[Group]] = {}
        self.group_of: dict[Unit, Group] = {}
        self.form_groups(queues)
        self.events: list[Unit | Group] = []
        for unit in placement.in_order():
            group = self.group_of.get(unit)
            self.events += [unit, group] if group and group.units[-1] is unit else [unit]
        self.needs = [
            Need(d.later, self.group_of[d.earlier], d.distance)
            for d in placement.dependences
            if d.earlier in self.group_of
        ]

    def form_groups(self, queues: Collection[int]) -> None:
        stage, current = self.placement.stage, None
        within_a_tick = {
            (d.earlier, d.later)
            for d in self.placement.dependences
            if stage(d.earlier) == stage(d.later) + d.distance
        }
        for unit in self.placement.in_order():
            if current and (
                unit.stage not in (None, current.queue)
                or any((member, unit) in within_a_tick for member in current.units)
            ):
                current = None
            if unit.stage is not None and unit.stage in queues:
                if current is None:
                    groups = self.groups.setdefault(unit.stage, [])
                    groups.append(current := Group(unit.stage, len(groups), []))
                current.units.append(unit)
                self.group_of[unit] = current

    def slack(self, need: Need) -> int:
        """The count of its wait in the body. It is negative if the group is not even committed by then."""
        groups, place = self.groups[need.group.queue], self.events.index(need.unit)
        ticks = self.placement.stage(need.unit) + need.distance - need.group.queue
        committed = sum(self.events.index(group) < place for group in groups)
        return ticks * len(groups) + committed - 1 - need.group.number

    def stalls(self, need: Need) -> bool:
        """Whether its wait would leave less than a tick's groups in flight."""
        return self.slack(need) < len(self.groups[need.group.queue])

    def covers(self, needs: list[Need]) -> bool:
        """Whether the waits that the dependences take are enough for these needs too."""
        if any(self.slack(need) < 0 for need in needs):
            return False
        return not needs or self.plan(needs, long=True) == self.least_waits

    @cached_property
    def least_waits(self) -> Waits:
        return self.plan([], long=True)

    def plan(self, extra: Iterable[Need], *, long: bool = False) -> Waits:
        """The waits for every trip count that the loop may have, or only for a `long` one."""
        newest: dict[Unit, dict[int, Need]] = defaultdict(dict)
        # Later stages first: waiting for one often covers the earlier ones that it waited for.
        needs = sorted([*self.needs, *extra], key=lambda need: (-need.group.queue, self.slack(need)))
        for need in needs:
            newest[need.unit].setdefault(need.group.queue, need)
        # What lies between a group and its wait looks the same in all loops that are longer than this.
        enough = 3 * self.last_stage + max((need.distance for need in needs), default=0) + 2
        known = enough if long else self.trips
        waits: Waits = {}
        for trips in range(enough, 0, -1) if known is None else [min(known, enough)]:
            self.play(trips, newest, waits)
        return waits

    def site(self, tick: int, trips: int) -> Site:
        if tick >= trips and not self.rolled:
            return "epilogue", tick - trips
        return ("body", 0) if tick >= self.last_stage else ("prologue", 0 if self.rolled else tick)

    def play(self, trips: int, needs: dict[Unit, dict[int, Need]], waits: Waits) -> None:
        """Run the loop with the waits found so far, and add those that it turns out to lack."""
        clocks: dict[int | None, Clock] = defaultdict(dict)  # of each engine, and of the main thread
        behind: dict[tuple[int, int], Clock] = {}  # what each group had waited for
        committed = dict.fromkeys(self.groups, -1)

        def wait(key: tuple[Site, Unit | None], engine: int | None, group: Group, iteration: int) -> None:
            queue, clock = group.queue, clocks[engine]
            wanted = iteration * len(self.groups[queue]) + group.number
            known = max(clock.get(queue, -1), clocks[None].get(queue, -1))
            if wanted > known or (wanted >= 0 and queue in waits.get(key, ())):
                waits.setdefault(key, {})[queue] = Planned(group, committed[queue] - wanted)
                for other, number in (*behind[queue, wanted].items(), (queue, wanted)):
                    clock[other] = max(clock.get(other, -1), number)

        for tick in range(trips + self.last_stage):
            site = self.site(tick, trips)
            for event in self.events:
                if isinstance(event, Group):
                    queue = event.queue
                    if queue <= tick and (self.rolled or tick - queue < trips):
                        committed[queue] += 1
                        behind[queue, committed[queue]] = dict(clocks[queue])
                elif 0 <= (iteration := tick - self.placement.stage(event)) < trips:
                    engine = event.stage if event in self.group_of else None
                    for need in needs[event].values():
                        wait((site, event), engine, need.group, iteration - need.distance)
        for queue in sorted(self.groups, reverse=True):
            wait((("end", 0), None), None, self.groups[queue][-1], trips - 1)

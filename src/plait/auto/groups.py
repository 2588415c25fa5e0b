"""The anchors of one kernel: the loops that they can share, and the best order of all their loops."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import TypeAlias

from plait.auto.anchors import SMALL, TYPICAL, elements, guess
from plait.auto.spaces import Access, Factor, Space, distance
from plait.base.sizes import Size, linear, product
from plait.graph.ir import Node, Reduce

ENOUGH_TASKS = 8  # iterations of a loop that make it worth sharing out among threads
SHORT = 8  # a loop of at most this extent would leave most of a vector idle
MOST_COPIES = 64  # of a body whose short loops are written out: enough for a product of 4 by 4 matrices
_FOLDED_ROWS = 64
_TURNED_ROWS = 128  # fewer are faster to reduce apart, each along its own memory
_MARGIN = 32  # a read for at most one in so many iterations is rare

Link: TypeAlias = dict[Node, Factor]
"""Factors that can be one loop: one of each member, or one of a single member."""


@dataclass(frozen=True, eq=False)
class Run:
    """Links that lie back to back in every array, outermost first, so that they merge into one loop."""

    links: tuple[Link, ...]
    distance: float

    def factors(self, node: Node) -> list[Factor]:
        return [link[node] for link in self.links]

    @property
    def extent(self) -> Size:
        return product(next(iter(link.values())).extent for link in self.links)

    @property
    def length(self) -> int:
        return guess(self.extent)

    @property
    def reduced(self) -> bool:
        return next(iter(self.links[0].values())).reduced

    def is_short_inside(self, vector: Run | None) -> bool:
        """Whether it is short, and lies in memory between the lanes of vectors that run along `vector`."""
        return vector is not None and self.length <= SHORT and self.distance < vector.distance


def volume(runs: Iterable[Run]) -> int:
    return math.prod(run.length for run in runs)


@dataclass(frozen=True, eq=False)
class Group:
    members: dict[Node, Space]
    links: tuple[Link, ...]  # shared by all members

    @staticmethod
    def of(space: Space) -> Group:
        return Group({space.node: space}, tuple({space.node: f} for f in space.factors if not f.reduced))

    def adding(self, space: Space) -> Group:
        """With one more member. A loop stays shared if that one reads only its own iteration of it."""
        reads = [read for read in space.reads if read.node in self.members]
        twin = None if reads else self.twin(space)
        links = []
        for link in self.links if all(not f.reduced for r in reads for f in self.factors(r.node)) else ():
            found = {self.members[read.node].along(link[read.node], read.point) for read in reads}
            if twin is not None:
                found = {twin[1][link[twin[0]]].symbol.size}
            for factor in space.factors:
                if factor.extent == next(iter(link.values())).extent and found == {factor.symbol.size}:
                    links.append(link | {space.node: factor})
        kept = [link for link in links if not link[space.node].reduced]
        folds = not kept and len(links) == len(self.links) and self.can_fold(space)
        return Group(self.members | {space.node: space}, tuple(links if folds else kept))

    def factors(self, node: Node) -> list[Factor]:
        return [link[node] for link in self.links]

    def can_fold(self, space: Space) -> bool:
        """Whether a reduction across the rows can be taken along while each row is in the cache."""
        columns = elements(space.node.shape)
        worth = space.size > SMALL and self.passes > 0 and volume(self.shared) >= _FOLDED_ROWS
        return worth and SHORT < columns <= TYPICAL and self.vector is None

    @cached_property
    def folds(self) -> bool:
        """Whether some member reduces the shared loops. Then no other member reads it."""
        return any(factor.reduced for link in self.links for factor in link.values())

    @cached_property
    def levels(self) -> dict[Node, int]:
        """How many reductions lie before each member. Those of one level do not depend on each other."""
        levels: dict[Node, int] = {}
        for node, member in self.members.items():
            sources = [read.node for read in member.reads if read.node in levels]
            levels[node] = max((levels[s] + isinstance(s.op, Reduce) for s in sources), default=0)
        return levels

    def without_short_links(self) -> Group:
        """Short loops inside the vectors in memory are not shared: each pass takes them all at once."""
        own = self.private[self.largest.node]
        return self._without_links_inside(None if self.vector or self.folds else vector_run(own))

    def with_whole_short_rows(self) -> Group:
        """Where vectors run across short rows, as for pixels times a matrix, a step writes all of a row."""
        short = 1 < volume(self.private[self.largest.node]) <= SHORT
        return self._without_links_inside(self.vector if short and not self.folds else None)

    def _without_links_inside(self, vector: Run | None) -> Group:
        short = [run for run in self.shared if run.is_short_inside(vector)]
        dropped = {id(link) for run in short for link in run.links}
        return (
            Group(self.members, tuple(link for link in self.links if id(link) not in dropped))
            if short
            else self
        )

    def twin(self, space: Space) -> tuple[Node, dict[Factor, Factor]] | None:
        """A member whose loops an unrelated anchor could follow, and the anchor's factor for each of them."""
        for member in self.members.values():
            if pairs := _same_walk(member, space):
                return member.node, pairs
        for member in self.members.values():
            if [f.extent for f in member.factors] == [f.extent for f in space.factors]:
                return member.node, dict(zip(member.factors, space.factors, strict=True))
        return None

    @cached_property
    def cost(self) -> int:
        return sum({node: cost for m in self.members.values() for node, cost in m.cone.items()}.values())

    @cached_property
    def tables(self) -> set[Node]:
        return {table for member in self.members.values() for table in member.tables}

    @cached_property
    def largest(self) -> Space:
        return max(self.members.values(), key=lambda member: member.size)

    @cached_property
    def accesses(self) -> dict[Node, list[Access]]:
        """Reading another member hardly counts: its buffer is small, and laid out to suit."""
        return {
            node: [m.in_c_order]
            + [
                a._replace(weight=1e-2) if a.node in self.members and a.node is not node else a
                for a in m.accesses
            ]
            for node, m in self.members.items()
        }

    @cached_property
    def shared(self) -> list[Run]:
        return self._runs(self.links)

    @cached_property
    def private(self) -> dict[Node, list[Run]]:
        return {
            node: self._runs(
                [{node: f} for f in m.factors if all(link[node] is not f for link in self.links)]
            )
            for node, m in self.members.items()
        }

    @cached_property
    def passes(self) -> int:
        """How often the members go over the data of one shared iteration."""
        return len({self.levels[node] for node, runs in self.private.items() if volume(runs) > SHORT})

    @cached_property
    def vector(self) -> Run | None:
        """The shared loop that vectors run along, or `None` if each member has its own."""
        best = vector_run([*self.shared, *self.private[self.largest.node]], self.shared)
        return best if best in self.shared else None

    def _runs(self, links: Sequence[Link]) -> list[Run]:
        ranked = [
            (distance((a, f) for n, f in link.items() for a in self.accesses[n]), link) for link in links
        ]
        runs: list[Run] = []
        for far, link in sorted(ranked, key=lambda pair: -pair[0]):
            before = runs.pop().links if runs and self._adjacent(runs[-1].links[-1], link) else ()
            runs.append(Run((*before, link), far))
        return runs

    def _adjacent(self, outer: Link, inner: Link) -> bool:
        for node, first in outer.items():
            second, member = inner[node], self.members[node]
            guards = {guard for read in member.reads for guard in read.guards}
            if first.reduced != second.reduced or not all(_stays_linear(g, first, second) for g in guards):
                return False
            for access, read in zip_longest(member.accesses, member.reads):
                if read is not None and _is_margin(read.guards, first):
                    continue
                step = access.stride(second)
                if step is None or access.stride(first) != step * second.extent:
                    return False
        return True


def _same_walk(member: Space, space: Space) -> dict[Factor, Factor] | None:
    """Their factors in pairs, if `space` reduces one array just as `member` does through a transpose."""
    if len(space.reads) != 1 or not isinstance(space.node.op, Reduce):
        return None
    if elements(space.node.shape) < _TURNED_ROWS:
        return None
    own = space.accesses[0]
    loops = {(own.stride(f), f.extent, f.reduced): f for f in space.factors}
    for access in (access for access in member.accesses if access.node is own.node):
        theirs = {(access.stride(f), f.extent, f.reduced): f for f in member.factors}
        if theirs.keys() == loops.keys() and len(member.factors) == len(space.factors) == len(loops):
            return {factor: loops[key] for key, factor in theirs.items()}
    return None


def _stays_linear(guard: Size, first: Factor, second: Factor) -> bool:
    """Whether a guard is still a bound on the loop that two factors merge into, and that loop is wanted.

    A bound on an image's columns is one on its merged rows, while vectors across its pixels would gather.
    """
    outer, inner = linear(guard, first.symbol), linear(guard, second.symbol)
    if outer is None or inner is None:
        return False
    pixels = isinstance(second.extent, int) and second.extent <= SHORT < guess(first.extent)
    return outer[0] == inner[0] * second.extent or (pixels and inner[0] == 0 and outer[0] in (1, -1))


def _is_margin(guards: Sequence[Size], factor: Factor) -> bool:
    """Whether a read is for so little of a loop that its layout does not count."""
    low, high = 0, guess(factor.extent)
    for line in (linear(guard, factor.symbol) for guard in guards):
        if line and isinstance(line[1], int):
            low = max(low, -line[1]) if line[0] == 1 else low
            high = min(high, line[1] + 1) if line[0] == -1 else high
    return (high - low) * _MARGIN <= guess(factor.extent)


def vector_run(runs: Sequence[Run], preferred: Sequence[Run] = ()) -> Run | None:
    """The run nearest in memory of those that fill a vector; if none does, the longest."""
    long = [run for run in runs if run.length > SHORT]
    if long:
        return min(long, key=lambda run: run.distance - 0.5 * (run in preferred))
    return max(runs, key=lambda run: (run.length, -run.distance), default=None)

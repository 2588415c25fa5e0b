"""How a kernel's loops are spread over a GPU."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from plait.auto.groups import SHORT, Group, Run, vector_run, volume
from plait.graph.ir import Node

Form: TypeAlias = Literal["map", "transpose", "rows", "columns"]
Keep: TypeAlias = Literal["nothing", "registers", "shared"]
_LONG = 128  # elements: fewer are better reduced by one thread each, if there are more such reductions


@dataclass(frozen=True, slots=True)
class Layout:
    """A member's own loops are cut into `parts` for blocks, steps, and threads.

    | form | thread.x | thread.y | thread.z |
    |---|---|---|---|
    | "map" | all loops, merged | | |
    | "transpose" | along the output | along an input | |
    | "rows" | along a row: a member's own loops | rows | |
    | "columns" | columns: the shared loops | down a column, within a warp | down a column, across warps |
    """

    form: Form
    lanes: int
    x: int
    y: int = 1
    z: int = 1
    unroll: int = 1  # steps whose loads are in flight together
    parts: int = 1
    blocks: int = 0  # along the shared loops, which are serial beyond that; 0 for as many as it takes
    keep: Keep = "nothing"  # where a thread keeps its elements from one pass to the next
    scatter: bool = False  # a tile's columns are dealt out, one to a few threads, to finish their reductions
    short_rows: bool = False  # a thread's own loops are so short that they are its vector
    chain: int = 1  # rows that a sum across them adds in float32
    tiny: bool = False  # nothing depends on the lengths, so that one general kernel serves them all

    @property
    def is_bounded(self) -> bool:
        """Whether all blocks can be resident, so that they may wait for each other."""
        return self.blocks > 0


class Roles(NamedTuple):
    """A member's own runs. Threads are spread `along` some, and each goes through all of the others."""

    along: list[Run]
    outside: list[Run]  # not reduced
    inside: list[Run]  # reduced
    short: list[Run]  # not reduced, and nearer in memory than the threads' runs

    @property
    def width(self) -> int:
        """The elements in one lane of one step."""
        return max(volume(self.inside) * volume(self.short), 1)

    def vectors(self, lanes: int) -> int:
        """The steps along them of a single thread."""
        return volume(self.along[:-1]) * -(-self.along[-1].length // lanes) if self.along else 1


def roles_of(group: Group, node: Node, tiny: bool = False) -> Roles:
    private = group.private[node]
    if group.vector is None:
        main = vector_run(private)
        kept = [run for run in private if not run.reduced]
        if kept and volume(run for run in private if run.reduced) < min(volume(kept), _LONG):
            main = vector_run(kept)
    else:
        main = max(private, key=lambda run: run.length, default=None)
    if main is None:
        return Roles([], [], [], [])
    near = [run for run in private if run.distance < main.distance]
    if tiny or volume(near) > SHORT or not is_constant(near):
        near = []
    rest = [run for run in private if run not in near and run is not main]
    along = [run for run in rest if run.reduced == main.reduced]
    along.insert(len(along) if group.vector is None else sum(r.distance > main.distance for r in along), main)
    return Roles(
        along,
        [run for run in rest if run not in along and not run.reduced],
        [run for run in private if run not in along and run.reduced],
        [run for run in near if not run.reduced],
    )


def is_regular(group: Group) -> bool:
    """Whether each thread has the same elements in every pass, and few enough in a step to keep them."""
    passes = [roles_of(group, n) for n, space in group.members.items() if space.size == group.largest.size]
    return len({roles.vectors(1) for roles in passes}) == 1 and all(
        not roles.outside and roles.width <= SHORT and is_constant(roles.inside) for roles in passes
    )


def is_constant(runs: Iterable[Run]) -> bool:
    return all(isinstance(run.extent, int) for run in runs)

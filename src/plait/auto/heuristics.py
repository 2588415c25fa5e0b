"""Schedules a fusion for a CPU, by calling the primitives.

There is one scheme. The loops that all anchors share come first, in the order of memory; inside them
each anchor has its own. Vectors run along the innermost long loop. If that is shared, the kernel is
pointwise, transposing or an outer reduction; if not, it reduces or normalises rows. Threads take the
shared loops if there are enough iterations, and otherwise each anchor's own.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import repeat

from plait.auto.anchors import KERNEL_COST, choose_anchors, elements
from plait.auto.groups import SHORT, Group, Run, vector_run, volume
from plait.auto.segment import ENOUGH_TASKS
from plait.auto.spaces import Factor, build_spaces
from plait.auto.tiling import CACHE_BYTES, Tiling, choose_tiling
from plait.cpu.target import Target
from plait.graph.ir import Graph, Node, Reduce
from plait.graph.reductions import REDUCTIONS
from plait.loops.ir import Kind
from plait.schedule.axes import Origin
from plait.schedule.schedule import Schedule, Stage

_ROW_BUFFER_COST = 6  # of writing a value to a buffer in the cache and reading it back
_CHAIN = 16  # additions in float32 before a sum moves to float64
_BLOCKS = 32  # the parts of a reduction that threads share; fixed, so that their number changes no bit
_BLOCK_KINDS: tuple[Kind, ...] = ("block.x", "block.y", "block.z")


def auto_schedule(fusion: Graph, target: Target) -> Schedule:
    group = _group(fusion)
    tiling = choose_tiling(group, target)
    if group.passes > 1 and tiling.outer and _row_bytes(group, tiling) <= CACHE_BYTES // 2:
        buffered = _group(fusion, _ROW_BUFFER_COST)
        if len(buffered.links) == len(group.links):
            group, tiling = buffered, choose_tiling(buffered, target)
    schedule = Schedule(fusion)
    for node in fusion.nodes:
        if node.args and node not in group.members:
            schedule[node].recompute()
    for node, member in group.members.items():
        if member.size:
            _schedule_member(_Loops(schedule[node]), node, group, tiling)
    schedule.inline_most()
    return schedule


def _group(fusion: Graph, *store_cost: int) -> Group:
    first, *rest = build_spaces(fusion, choose_anchors(fusion, *store_cost))[0].values()
    return reduce(Group.adding, rest, Group.of(first))


def _row_bytes(group: Group, tiling: Tiling) -> int:
    columns = 1 if group.vector is None else tiling.tile or tiling.widest
    return volume(group.private[group.largest.node]) * columns * group.largest.node.dtype.itemsize


def _schedule_member(loops: _Loops, node: Node, group: Group, tiling: Tiling) -> None:
    private = group.private[node]
    axis = loops.expose(
        group.members[node].factors, {run: run.factors(node) for run in (*group.shared, *private)}
    )
    vector = group.vector or vector_run(private)
    # Short loops that lie inside the vector in memory stay next to it, where unrolling lets the
    # passes read whole rows and transpose them in registers.
    short = [run for run in axis if vector and run.distance < vector.distance and run.length <= SHORT]
    short = [
        run for run in short if run is not vector and (run in private or not any(group.private.values()))
    ]
    shared = [axis[run] for run in group.shared if run is not vector and run not in short]
    kept = [axis[run] for run in private if run is not vector and run not in short and not run.reduced]
    folded = [axis[run] for run in private if run is not vector and run not in short and run.reduced]
    middle: list[Origin] = []  # between the reduction's outer loops and its innermost
    unrolled = [axis[run] for run in short]
    lane: list[Origin] = []
    if vector is not None:
        steps, *lane = loops.split(axis[vector], tiling.lanes(vector))
        if tiling.transposed is not None:
            rows, row = loops.split(shared.pop(shared.index(axis[tiling.transposed])), min(tiling.native, 16))
            (rows, row_tile), (steps, step_tile) = loops.split(rows, 4), loops.split(steps, 4)
            shared += [rows, steps]
            middle, unrolled = [row_tile, step_tile], [row, *unrolled]
        elif vector is group.vector:
            if tiling.tile > tiling.lanes(vector):
                steps, *middle = loops.split(steps, tiling.tile // tiling.lanes(vector))
            shared.append(steps)
        else:
            (folded if vector.reduced else kept).append(steps)

    # Threads take the shared loops, else this member's own that it keeps, else parts of its reduction.
    across = not tiling.outer and bool(folded) and loops.volume(kept) < ENOUGH_TASKS
    chain: list[Origin] = []
    drifts = isinstance(node.op, Reduce) and REDUCTIONS[node.op.name].drifts and node.dtype.kind == "f"
    if (drifts or across) and (folded or any(map(loops.reduced, unrolled))):
        source = folded or unrolled
        inner = max(k for k, origin in enumerate(source) if loops.reduced(origin))
        outer, step = loops.split(source.pop(inner), _CHAIN // 2 if middle else _CHAIN)
        (chain if source is folded else unrolled).append(step)
        folded.append(outer)
        short_chain = [step]
    else:
        short_chain = []
    loops.order([*shared, *kept, *folded, *middle, *chain, *unrolled, *lane])
    if across:
        loops.mark([loops.split(loops.merge(folded), _BLOCKS, inner=False)[0]], _BLOCK_KINDS)
    else:
        loops.share(shared if tiling.outer else kept)
    loops.mark(lane, ("vector",))
    if tiling.unroll and volume(short) <= 2 * SHORT and volume(short) * group.cost <= KERNEL_COST:
        loops.mark(unrolled, repeat("unroll"))

    # A sum adds a short chain in each lane, then the lanes, and only then rounds into a wide total.
    # Other reductions keep their lanes apart to the end.
    lane = [origin for origin in lane if loops.reduced(origin)]
    if drifts:
        loops.rfactor(short_chain + [origin for origin in unrolled if lane and loops.reduced(origin)])
        loops.rfactor(lane)
    elif lane:
        loops.rfactor([a.origin for a in loops.stage.axes if a.reduced and a.kind in ("serial", "unroll")])


class _Loops:
    """A stage whose axes are named by what they derive from, since their numbers keep changing."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def number(self, origin: Origin) -> int:
        return [axis.origin for axis in self.stage.axes].index(origin)

    def reduced(self, origin: Origin) -> bool:
        return self.stage.axes[self.number(origin)].reduced

    def volume(self, origins: Sequence[Origin]) -> int:
        return elements(tuple(origin.extent for origin in origins))

    def expose(self, factors: Sequence[Factor], runs: dict[Run, list[Factor]]) -> dict[Run, Origin]:
        """One axis for each run."""
        origins: dict[Factor, Origin] = {}
        rest = {k: axis.origin for k, axis in enumerate(self.stage.axes)}
        for factor in factors:
            origins[factor] = rest[factor.dim]
            if factor.step != 1:
                at = self.number(rest[factor.dim])
                origins[factor], rest[factor.dim] = self._pair(self.stage.unflatten(at, factor.step), at)
        if any(len(run) > 1 for run in runs.values()):
            self.order([origins[factor] for run in runs.values() for factor in run])
        return {run: self.merge([origins[factor] for factor in own]) for run, own in runs.items()}

    def split(self, origin: Origin, factor: int, inner: bool = True) -> tuple[Origin, Origin]:
        at = self.number(origin)
        return self._pair(self.stage.split(at, factor, inner), at)

    def merge(self, neighbours: Sequence[Origin]) -> Origin:
        at = self.number(neighbours[0])
        for _ in neighbours[1:]:
            self.stage.merge(at)
        return self.stage.axes[at].origin

    def order(self, first: Sequence[Origin]) -> None:
        """Axes that are not listed have extent 1, and go last."""
        numbers = [self.number(origin) for origin in first]
        numbers += [k for k in range(len(self.stage.axes)) if k not in numbers]
        if numbers != sorted(numbers):
            self.stage.reorder(numbers)

    def mark(self, origins: Sequence[Origin], kinds: Iterable[Kind]) -> None:
        for origin, kind in zip(origins, kinds, strict=False):
            self.stage.parallelize(self.number(origin), kind)

    def share(self, origins: Sequence[Origin]) -> None:
        """Give the threads as many of these loops as make plenty of tasks."""
        needed = next(
            (k for k in range(1, len(origins)) if self.volume(origins[:k]) >= 8 * ENOUGH_TASKS), len(origins)
        )
        if (extra := needed - len(_BLOCK_KINDS)) > 0:
            origins, needed = [self.merge(origins[: extra + 1]), *origins[extra + 1 :]], len(_BLOCK_KINDS)
        self.mark(origins[:needed], _BLOCK_KINDS)

    def rfactor(self, origins: Sequence[Origin]) -> None:
        numbers = {self.number(origin) for origin in origins}
        if 0 < len(numbers) < sum(axis.reduced for axis in self.stage.axes):
            self.stage.rfactor(numbers)

    @staticmethod
    def _pair(stage: Stage, at: int) -> tuple[Origin, Origin]:
        return stage.axes[at].origin, stage.axes[at + 1].origin

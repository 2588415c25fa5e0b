"""Schedules a fusion for a CPU, by calling the primitives.

There is one scheme. The loops that all anchors share come first, in the order of memory; inside them
each anchor has its own. Vectors run along the innermost long loop. If that is shared, the kernel is
pointwise, transposing, or an outer reduction or normalisation; if not, it reduces or normalises rows.
Threads take the shared loops if there are enough iterations, and otherwise each anchor's own.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import reduce
from itertools import repeat

from plait.auto.anchors import KERNEL_COST, SMALL, choose_anchors
from plait.auto.axes import Axes
from plait.auto.groups import ENOUGH_TASKS, MOST_COPIES, SHORT, Group, Run, vector_run, volume
from plait.auto.lookahead import ROWS, load_ahead, rows_to_load_ahead
from plait.auto.spaces import build_spaces
from plait.auto.tiling import CACHE_BYTES, CHAIN, Tiling, choose_tiling, is_streamed
from plait.auto.turning import SIDE, rows_to_turn, turn, turned_inputs, turned_loop
from plait.cpu.target import Target
from plait.graph.indexing import computation, domain
from plait.graph.ir import Graph, Node, Reduce
from plait.graph.reductions import REDUCTIONS
from plait.schedule.axes import Origin
from plait.schedule.schedule import Scheduler

_ROW_BUFFER_COST = 6  # of writing a value to a buffer in the cache and reading it back
_BLOCKS = 32  # the parts of a reduction that threads share; fixed, so that their number changes no bit
_TRANSPOSED_TILE = (32, 4)  # in squares that are transposed in registers
_SHORT_ROW = 4  # vectors
_BRIEF_ROW, _ABREAST = 128, 8  # each pass takes that many of such rows, whose chains of latencies overlap
_MOST_GROUPED = 4  # reductions whose accumulators fit in the registers together


def auto_schedule(fusion: Graph, target: Target, *, pipelined: bool = True) -> Scheduler:
    """Unless it may be `pipelined`, no input is loaded early: tiles, for one, are in the cache already."""
    pipelined &= all(output.overwrites is None for output in fusion.outputs)
    group = group_of(fusion).with_whole_short_rows()
    tiling = choose_tiling(group, target, pipelined)
    rows_fit = tiling.outer and _row_bytes(group, tiling) <= CACHE_BYTES * 3 // 4
    if group.passes > 1 and rows_fit:
        buffered = group_of(fusion, _ROW_BUFFER_COST)
        if len(buffered.links) == len(group.links):
            group, tiling = buffered, choose_tiling(buffered, target, pipelined)
    s = Scheduler(fusion)
    for node in fusion.nodes:
        if node.args and node not in group.members:
            s[node].recompute()
    # A row that is kept for later passes is computed within the first, so that loads overlap arithmetic.
    rows = [n for n, runs in group.private.items() if volume(runs) > SHORT and not isinstance(n.op, Reduce)]
    interleaved = [s[node] for node in rows if s[node].consumers]
    turned = turned_inputs(group) if tiling.outer else []
    ahead = rows_to_load_ahead(fusion, group, tiling) if pipelined and not turned else []
    together = rows_to_turn(group, turned, CACHE_BYTES) if turned else ROWS * bool(ahead)
    abreast = not together and _has_brief_rows(group, tiling)
    position = 0
    blocks: list[tuple[Node, int]] = []  # reductions over blocks of rows, and the position of these
    for batch in batches_of(group):
        if len(batch) > len(s[batch[0]].siblings):
            s.group_reductions(s[node] for node in batch)
        if group.members[batch[0]].size:
            member = _Member(Axes(s[batch[0]]), batch, group, tiling)
            member.schedule(alike=bool(interleaved), rows=_ABREAST if abreast else together)
            position = len(member.shared)
            if tiling.ahead and member.welford and member.chain:
                blocks.append((batch[0], position + len(member.kept) + len(member.folded)))
    # Adding a stage is cheap only before any has a position.
    caches = [(s[node].cache_after(), position, True) for node in ahead]
    caches += [(s[n.args[0]].cache_after(s[n].producers[:1]), inside, False) for n, inside in blocks]
    squares = [s[node].cache_after() for node in turned]
    if abreast:
        for node in reversed(s.flow.stages()):
            s[node].inline_at(position - 1 if node in group.members else -1, best_effort=True)
    else:
        s.inline_most()
    for cache in squares:
        turn(s, cache, position - 1, tiling.widest)
    for stage in interleaved:
        if stage.store_position < len(stage.axes):
            stage.compute_with(-1, best_effort=True)
    for cache, inside, is_row in caches:
        load_ahead(s, cache, inside, tiling.widest, is_row=is_row)
    for output in fusion.outputs:
        stage = s[output.node]
        read_back = stage.consumers and not (stage.store_position and rows_fit)
        if not read_back and output.overwrites is None and is_streamed(output, fusion, group, tiling):
            stage.stream_stores()
    return s


def group_of(fusion: Graph, *store_cost: int) -> Group:
    first, *rest = build_spaces(fusion, choose_anchors(fusion, *store_cost))[0].values()
    return reduce(Group.adding, rest, Group.of(first)).without_short_links()


def _has_brief_rows(group: Group, tiling: Tiling) -> bool:
    """Whether each pass over a row would mostly wait for the result of the pass before."""
    if not tiling.outer or group.vector or group.folds or group.passes < 2 or group.largest.size <= SMALL:
        return False
    return volume(group.private[group.largest.node]) <= min(_BRIEF_ROW, _SHORT_ROW * tiling.widest)


def _row_bytes(group: Group, tiling: Tiling) -> int:
    columns = 1 if group.vector is None else tiling.tile or tiling.widest
    return volume(group.private[group.largest.node]) * columns * group.largest.node.dtype.itemsize


def batches_of(group: Group) -> list[list[Node]]:
    """The members, with independent reductions over the same loops together: they take one pass."""
    batches: dict[Hashable, list[Node]] = {}
    keys: dict[Hashable, Hashable] = {}
    for node in group.members:
        key: Hashable = node
        if isinstance(node.op, Reduce):
            loops = tuple(tuple(run.factors(node)) for run in (*group.shared, *group.private[node]))
            key = group.levels[node], domain(node), node.op.axes, loops
            if len(batches.get(key, ())) >= _MOST_GROUPED:
                key = node
        batches.setdefault(keys.setdefault(computation(node), key), []).append(node)
    return list(batches.values())


class _Member:
    """Schedules one nest. Its axes are kept in lists by role, which end up in the order of `loops`."""

    def __init__(self, axes: Axes, batch: list[Node], group: Group, tiling: Tiling) -> None:
        self.axes, self.group, self.tiling = axes, group, tiling
        rows = [(REDUCTIONS[n.op.name], n.args[0].dtype) for n in batch if isinstance(n.op, Reduce)]
        self.drifts = any(row.drifts and dtype.kind == "f" for row, dtype in rows)
        self.welford = any(row.settles for row, _ in rows)
        self.node = node = batch[0]
        private = group.private[node]
        runs = {run: run.factors(node) for run in (*group.shared, *private)}
        self.axis = axes.expose(group.members[node].factors, runs)
        self.vector = vector = group.vector or vector_run(private)
        # Short loops that lie inside the vector in memory stay next to it, where unrolling lets the
        # passes read whole rows and transpose them in registers.
        own = private if any(group.private.values()) else group.shared
        self.short = [run for run in own if run.is_short_inside(vector)]
        others = [run for run in runs if run is not vector and run not in self.short]
        self.shared = [self.axis[run] for run in others if run in group.shared]
        self.kept = [self.axis[run] for run in others if run in private and not run.reduced]
        self.folded = [self.axis[run] for run in others if run in private and run.reduced]
        self.turned = turned_loop(group, node)
        self.middle: list[Origin] = []  # the vectors of a tile
        self.chain: list[Origin] = []  # the innermost part of the outer loops
        self.unrolled = [self.axis[run] for run in self.short]
        self.lane: list[Origin] = []

    @property
    def loops(self) -> list[Origin]:
        return [*self.shared, *self.kept, *self.folded, *self.middle, *self.chain, *self.unrolled, *self.lane]

    def schedule(self, *, alike: bool, rows: int) -> None:
        """With `alike`, it splits its loops as a sum would, so that it can share them with one.

        Unless `rows` is 0, its innermost shared loop is serial and that long.
        """
        axes, tiling = self.axes, self.tiling
        if self.vector is not None:
            self.split_vector(self.vector)
        if alike and not self.folded and not any(map(axes.reduced, self.unrolled)):
            self.kept, self.folded = [], self.kept
        across = not tiling.outer and bool(self.folded) and axes.volume(self.kept) < ENOUGH_TASKS
        steps = self.split_chain() if self.drifts or across or alike or self.turned else []
        axes.order(self.loops)
        if self.group.folds:  # each part of the rows has its own sums across them
            chunks, row = axes.split(axes.merge(self.shared), CHAIN)
            self.shared = [*axes.split(chunks, _BLOCKS, inner=False), row]
            axes.share(self.shared[:1])
        elif across:
            self.folded = [*axes.split(axes.merge(self.folded), _BLOCKS, inner=False)]
            axes.share(self.folded[:1])
        elif rows:
            self.shared[-1:] = axes.split(self.shared[-1], rows)
            self.shared[:-1] = axes.share(self.shared[:-1])
        else:
            axes.share(self.shared if tiling.outer else self.kept)
        axes.mark(self.lane, ["vector"])
        copies = volume(self.short)
        if tiling.unroll and copies <= MOST_COPIES and copies * self.group.cost <= KERNEL_COST:
            axes.mark(
                self.unrolled + self.chain * (self.welford and copies == 1 and not tiling.ahead),
                repeat("unroll"),
            )
        if copies == 1 and self.is_short_row():  # written out, its tail has a constant mask
            axes.mark(self.loops[-2:-1], ["unroll"])
        self.factor(steps)

    def is_short_row(self) -> bool:
        vector, tiling = self.vector, self.tiling
        if (
            vector is None
            or self.group.private[self.node] != [vector]
            or not (tiling.unroll and tiling.outer)
        ):
            return False
        return (
            1 < vector.length / tiling.lanes(vector) <= _SHORT_ROW
            and _SHORT_ROW * self.group.cost <= KERNEL_COST
        )

    def split_vector(self, vector: Run) -> None:
        axes, tiling = self.axes, self.tiling
        steps, *self.lane = axes.split(self.axis[vector], tiling.lanes(vector))
        if tiling.transposed is not None:
            self.shared.remove(self.axis[tiling.transposed])
            rows, row = axes.split(self.axis[tiling.transposed], min(tiling.native, 16))
            rows, row_tile = axes.split(rows, _TRANSPOSED_TILE[0])
            steps, step_tile = axes.split(steps, _TRANSPOSED_TILE[1])
            self.shared += [rows, steps]
            self.middle, self.unrolled = [row_tile, step_tile], [row, *self.unrolled]
        elif vector is self.group.vector:
            if tiling.tile > tiling.lanes(vector):
                steps, *self.middle = axes.split(steps, tiling.tile // tiling.lanes(vector))
            self.shared.append(steps)
            if tiling.ahead and self.welford and tiling.lanes(vector) > 2 * tiling.native:
                part, *self.lane = axes.split(self.lane[0], 2 * tiling.native)  # its state stays in registers
                self.middle.append(part)
        else:
            (self.folded if vector.reduced else self.kept).append(steps)

    def split_chain(self) -> list[Origin]:
        """Cut a short chain off the innermost reduced loop."""
        short = [origin for origin in self.unrolled if self.axes.reduced(origin)]
        if self.turned:
            loops = self.folded if (side := self.axis[self.turned]) in self.folded else self.kept
            loops[loops.index(side)], *self.chain = self.axes.split(side, SIDE)
            self.axes.mark(self.chain, ["unroll"])
            return self.chain
        if self.folded:
            if streams := self.tiling.streams:
                *self.chain, self.folded[-1] = self.axes.split(self.folded[-1], streams, inner=False)
            else:
                self.folded[-1], *self.chain = self.axes.split(self.folded[-1], self.tiling.chain)
            return self.chain + short * any(map(self.axes.reduced, self.lane))
        if short:
            outer, step = self.axes.split(short[-1], CHAIN)
            self.unrolled[self.unrolled.index(short[-1])] = step
            self.folded.append(outer)
            return [step]
        return []

    def factor(self, steps: list[Origin]) -> None:
        """A sum adds a short chain in each lane, then the lanes, and only then adds to a wide total.

        Where combining lanes is dear, or the order costs no accuracy, they stay apart to the end.
        """
        axes = self.axes
        lanes = any(map(axes.reduced, self.lane))
        if self.drifts:
            axes.rfactor(steps)
        if lanes and (self.welford or not self.drifts):
            axes.rfactor([axis.origin for axis in axes.stage.axes if axis.kind in ("serial", "unroll")])
        if lanes and self.drifts:
            axes.rfactor(self.lane)
        if self.drifts and self.group.folds and axes.reduced(self.shared[-1]):
            axes.rfactor([*self.shared[-1:], *self.folded])

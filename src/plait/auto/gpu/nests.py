"""Gives one nest the loops of a layout: a member's, or those of a cache that follows a member."""

from __future__ import annotations

from collections.abc import Sequence

from plait.auto.axes import Axes
from plait.auto.gpu.layout import Layout, roles_of
from plait.auto.groups import SHORT, Group, Run
from plait.auto.tiling import covering
from plait.auto.turning import transposed_run
from plait.graph.ir import Node, Reduce
from plait.graph.reductions import REDUCTIONS, SHORT_CHAIN
from plait.loops.ir import Kind
from plait.schedule.axes import Origin
from plait.schedule.schedule import Stage

_TILE_VECTORS = 16  # along each side of a tile that is transposed


class Nest:
    """Its axes are kept in lists by role, which end up in the order of `loops`.

    Kinds are given last, since an axis that has one cannot be split or merged.
    """

    def __init__(self, stage: Stage, batch: Sequence[Node], group: Group, layout: Layout) -> None:
        self.axes, self.group, self.layout = Axes(stage), group, layout
        self.node = node = batch[0]
        rows = [(REDUCTIONS[n.op.name], n.args[0].dtype) for n in batch if isinstance(n.op, Reduce)]
        self.drifts = any(row.drifts and dtype.kind == "f" for row, dtype in rows)
        runs = {run: run.factors(node) for run in (*group.shared, *group.private[node])}
        self.axis = self.axes.expose(group.members[node].factors, runs)
        self.kinds: dict[Origin, Kind] = {}
        self.blocks: list[Origin] = []  # what all members share
        self.outer: list[Origin] = []
        self.threads: list[Origin] = []
        self.steps: list[Origin] = []  # at most a chain of them
        self.inside: list[Origin] = []  # reduced by each thread for itself
        self.chain: list[Origin] = []  # the innermost part of those
        self.short: list[Origin] = []
        self.lane: list[Origin] = []

    @property
    def loops(self) -> list[Origin]:
        inner = [*self.steps, *self.inside, *self.chain, *self.short, *self.lane]
        return [*self.blocks, *self.outer, *self.threads, *inner]

    def schedule(self, *, transposed: bool = False) -> None:
        """A `transposed` one runs along the input that the others run across."""
        match self.layout.form:
            case "map":
                self.map()
            case "transpose":
                self.transpose(transposed)
            case "rows":
                self.rows()
            case "columns":
                self.columns()
        self.mark(self.axes.stage)

    # The forms

    def map(self) -> None:
        if self.group.shared:
            rest = self.cut(self.vectors(self.group.shared), self.layout.x, "thread.x", self.threads)
            self.share(self.cut(rest, self.layout.unroll, "unroll", self.steps))
            self.axes.order(self.loops)

    def transpose(self, transposed: bool) -> None:
        group, layout = self.group, self.layout
        near, far = group.vector, transposed_run(group)
        assert near is not None
        assert far is not None
        side = max(min(_TILE_VECTORS * layout.lanes, 2 * layout.y), layout.y)
        (rows, row), (columns, column) = (self.axes.split(self.axis[run], side) for run in (far, near))
        row, column = (column, row) if transposed else (row, column)
        column = self.cut(
            self.cut(column, layout.lanes, "vector", self.lane), layout.x, "thread.x", self.threads
        )
        self.steps = [self.cut(row, layout.y, "thread.y", self.threads), column]
        self.kinds |= dict.fromkeys(self.steps, "unroll")
        others = [self.axis[run] for run in group.shared if run not in (near, far)]
        self.share(self.merge([*others, rows, columns]))
        self.axes.order(self.loops)

    def rows(self) -> None:
        group, layout = self.group, self.layout
        own: list[Origin] = []
        if group.shared:
            rows = self.cut(self.merge([self.axis[run] for run in group.shared]), layout.y, "thread.y", own)
            self.share(rows)
            if group.folds:
                self.blocks[1:] = self.axes.split(self.blocks[1], layout.chain)
            self.blocks += own
        self.own([(layout.x, "thread.x")], with_lanes=True)
        self.axes.order(self.loops)
        if group.folds and self.axes.reduced(self.blocks[0]):
            self.fold()
        else:
            self.factor()

    def columns(self) -> None:
        group, layout = self.group, self.layout
        assert group.vector is not None
        runs = [*[run for run in group.shared if run is not group.vector], group.vector]
        across: list[Origin] = []
        self.share(self.cut(self.vectors(runs), layout.x, "thread.x", across))
        self.own([(layout.y, "thread.y"), (layout.z, "thread.z")], with_lanes=False)
        down = list(self.threads)
        self.threads += across
        self.axes.order(self.loops)
        if not layout.scatter or not all(map(self.axes.reduced, down)):
            self.factor()
            return
        # A warp combines its own rows by shuffles, and hands each column to the threads that finish it.
        if down:
            self.rfactor([*self.steps, *self.inside, *self.chain, *down[1:]], with_chains=True)
        column = self.merge([*across, *self.lane])
        self.threads, self.steps, self.inside, self.chain, self.lane = [], [], [], [], []
        self.kinds[(rest := self.cut(column, layout.y, "thread.y", self.threads))] = "thread.z"
        self.threads.insert(0, rest)
        if down:
            del self.kinds[down[0]]
            self.steps = [self.cut(down[0], layout.x, "thread.x", self.threads)]
        self.axes.order(self.loops)
        self.rfactor([*self.threads, *self.steps])

    # Their parts

    def vectors(self, runs: Sequence[Run]) -> Origin:
        """One axis for all of them, after the lanes are cut from the last."""
        last = self.cut(self.axis[runs[-1]], self.layout.lanes, "vector", self.lane)
        return self.merge([*[self.axis[run] for run in runs[:-1]], last])

    def share(self, origin: Origin) -> None:
        self.blocks = [origin]
        if self.layout.blocks and self.group.folds:
            self.blocks = [*self.axes.split(origin, self.layout.blocks, inner=False)]
        elif self.layout.blocks:
            self.blocks = [*self.axes.split(origin, self.layout.blocks)]
        self.kinds[self.blocks[0 if self.group.folds else -1]] = "block.x"

    def own(self, threads: list[tuple[int, Kind]], *, with_lanes: bool) -> None:
        """Spreads the member's own loops over threads and blocks."""
        layout, axes = self.layout, self.axes
        roles = roles_of(self.group, self.node, layout.tiny)
        if not roles.along:
            return
        self.outer = [self.axis[run] for run in roles.outside]
        rest = (
            self.vectors(roles.along) if with_lanes else self.merge([self.axis[run] for run in roles.along])
        )
        for count, kind in threads:
            rest = self.cut(rest, count, kind, self.threads)
        if layout.parts > 1:
            part, rest = axes.split(rest, layout.parts, inner=False)
            self.kinds[part] = "block.y"
            self.outer.insert(0, part)
        if layout.keep == "registers":
            self.steps = [self.unrolled(rest)]
            if layout.short_rows:
                self.kinds[self.steps[0]] = "vector"
        else:
            is_chain = self.at_most(rest, SHORT_CHAIN)
            rest = self.cut(rest, layout.unroll, "unroll", self.steps)
            if layout.keep == "shared":  # every step takes memory
                rest = axes.pad(rest, axes.volume([rest]))
                if is_chain:
                    self.steps.insert(0, rest)
                else:
                    self.outer.append(rest)
            elif is_chain:
                self.steps.insert(0, axes.pad(rest, SHORT_CHAIN // layout.unroll))
            else:
                self.outer.append(self.cut(rest, SHORT_CHAIN // layout.unroll, "serial", self.steps))
        if roles.short:
            self.short = [self.unrolled(self.merge([self.axis[run] for run in roles.short]))]
        if roles.inside:
            inside = self.merge([self.axis[run] for run in roles.inside])
            if self.at_most(inside, SHORT):
                self.chain = [self.unrolled(inside)]
                if layout.lanes == 1 and not self.short and roles.inside[-1].distance < 1:
                    self.kinds[self.chain[0]] = "vector"
            else:
                self.inside = [self.cut(inside, SHORT_CHAIN, "serial", self.chain)]

    def factor(self) -> None:
        """A sum adds one chain in each lane and then the lanes, and only then adds to a wide total."""
        if self.drifts:
            self.rfactor([*self.steps, *self.inside, *self.chain], with_chains=True)
            if self.outer or self.layout.form == "rows":
                self.rfactor(self.lane)

    def fold(self) -> None:
        """Each block leaves sums of its own rows. Then the blocks share out the columns, to add those."""
        layout, axes = self.layout, self.axes
        self.rfactor(self.loops[2:])
        present = [axis.origin for axis in axes.stage.axes]
        self.lane = [origin for origin in self.lane if origin in present]
        kept = [origin for origin in self.loops[2:] if origin in present and origin not in self.lane]
        parts, lane = self.merge(self.blocks[:2]), self.lane
        self.blocks, self.outer, self.threads, self.inside, self.chain, self.short = [], [], [], [], [], []
        self.kinds = dict.fromkeys(lane, "vector")
        if kept:
            columns = self.cut(self.merge(kept), layout.y, "thread.y", self.threads)
            self.blocks = [*axes.split(columns, layout.blocks)]
            self.kinds[self.blocks[1]] = "block.x"
        across: list[Origin] = []
        self.steps = [self.cut(parts, layout.x, "thread.x", across)]
        self.threads += across
        axes.order(self.loops)

    # Calls

    def cut(self, origin: Origin, factor: int, kind: Kind, role: list[Origin]) -> Origin:
        """Splits off an inner axis of this kind, which goes first in `role`. Gives the outer one."""
        if factor == 1:
            return origin
        outer, inner = self.axes.split(origin, factor)
        self.kinds[inner] = kind
        role.insert(0, inner)
        return outer

    def merge(self, origins: Sequence[Origin]) -> Origin:
        numbers = [self.axes.number(origin) for origin in origins]
        if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
            self.axes.order(origins)
        return self.axes.merge(origins)

    def at_most(self, origin: Origin, most: int) -> bool:
        return not self.layout.tiny and isinstance(origin.extent, int) and origin.extent <= most

    def unrolled(self, origin: Origin) -> Origin:
        """Its extent is constant in a general kernel too, so what it indexes can be in registers."""
        padded = self.axes.pad(origin, covering(self.axes.volume([origin])))
        self.kinds[padded] = "unroll"
        return padded

    def rfactor(self, origins: Sequence[Origin], *, with_chains: bool = False) -> None:
        """`with_chains`, a thread's innermost chain is reduced before the rest, if that has steps too."""
        if with_chains and self.drifts and (self.inside or any(map(self.axes.reduced, self.steps))):
            self.rfactor(self.chain)
        if partial := self.axes.rfactor(origins):
            self.mark(partial)

    def mark(self, stage: Stage) -> None:
        for k, axis in enumerate(stage.axes):
            if (kind := self.kinds.get(axis.origin, "serial")) != "serial":
                stage.parallelize(k, kind)

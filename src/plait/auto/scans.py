"""Schedules a fusion that has a cumulative operation, with the pointwise work before and after it.

The scan's own axis is walked in order by one thread, so the bits are NumPy's. Vectors and threads take the
other axes. If none of those is nearer in memory, the axis is cut into chunks: the work around the scan runs
along a chunk, and only the scan itself takes one element at a time.
"""

from __future__ import annotations

from functools import reduce
from itertools import groupby, repeat

from plait.auto.anchors import KERNEL_COST, choose_anchors
from plait.auto.axes import Axes
from plait.auto.groups import ENOUGH_TASKS, SHORT, Group, Run, vector_run, volume
from plait.auto.spaces import build_spaces
from plait.auto.tiling import covering
from plait.cpu.target import Target
from plait.cuda.target import WARP, Gpu
from plait.graph.ir import Graph, Input, Node, Scan
from plait.schedule.axes import Origin
from plait.schedule.schedule import Scheduler, Stage

_CHUNK = 2  # vectors: few enough for the processor to overlap their work with the chain of the chunk before
_TILE_BYTES = (16 << 10, 4 << 10, 1 << 10)  # of each row. The longer, the better the hardware prefetches
_BLOCK = 128  # threads


def scan_of(fusion: Graph) -> Node | None:
    return next((node for node in fusion.nodes if isinstance(node.op, Scan)), None)


def scan_schedule(fusion: Graph, scan: Node, target: Target | Gpu) -> Scheduler:
    members = dict.fromkeys([scan, *[output.node for output in fusion.outputs]])
    anchors = {node: cone for node, cone in choose_anchors(fusion).items() if node in members}
    first, *rest = build_spaces(fusion, anchors)[0].values()
    loops = _Loops(reduce(Group.adding, rest, Group.of(first)), scan)
    s = Scheduler(fusion)
    for node in fusion.nodes:
        if node.args and node not in members:
            s[node].recompute()
    core, around = s[scan], [s[node] for node in members if node is not scan]
    on_gpu = isinstance(target, Gpu)
    if loops.across is None:
        if on_gpu or not isinstance(scan.args[0].op, Input):
            around.append(s[scan.args[0]].cache_after([core]))
        if on_gpu and scan in s.flow.outputs:
            around.append(core)
            core = core.cache_before()
    for stage in (core, *around):
        if isinstance(target, Gpu):
            loops.for_gpu(stage, stage is core)
        else:
            loops.for_cpu(stage, stage is core, target)
    if loops.across is None:
        # Dimensions of 1 trail the loops. Counted in, they would put the scan inside its neighbours' lanes.
        depth = len(core.axes) - scan.shape.count(1) - 1 - on_gpu
        for node in reversed(s.flow.stages()):
            s[node].inline_at(depth, best_effort=True)
    else:
        s.inline_most()
    return s


class _Loops:
    """All stages have the scan's shape, and get its loops."""

    def __init__(self, group: Group, scan: Node) -> None:
        op = scan.op
        assert isinstance(op, Scan)
        self.group, self.scan = group, scan
        self.kept: list[Run] = []
        self.scanned: list[Run] = []
        for run in (*group.shared, *group.private[scan]):
            for own, links in groupby(run.links, lambda link: link[scan].dim == op.axis):
                if own:
                    self.scanned += [Run((link,), run.distance) for link in links]
                else:
                    self.kept.append(Run(tuple(links), run.distance))
        self.scanned.sort(key=lambda run: group.members[scan].factors.index(run.links[0][scan]))
        # Parts of one run are as near as each other, and lie in the order of its links.
        order = [link[scan] for run in (*group.shared, *group.private[scan]) for link in run.links]
        last = order.index(self.scanned[-1].links[0][scan])
        self.is_short = volume(self.scanned) <= SHORT
        nearer = [run for run in self.kept if self.is_short or order.index(run.links[0][scan]) > last]
        self.across = vector_run([run for run in nearer if run.length > SHORT // 2])
        """The loop that vectors, or neighbouring threads, run along in the scan itself."""

    def exposed(self, stage: Stage) -> tuple[Axes, list[Origin], list[Origin], Origin | None]:
        """Its kept loops, its scanned ones, and the one across."""
        axes = Axes(stage)
        runs = {run: run.factors(self.scan) for run in (*self.kept, *self.scanned)}
        axis = axes.expose(self.group.members[self.scan].factors, runs)
        kept = [axis[run] for run in self.kept if run is not self.across]
        return (
            axes,
            kept,
            [axis[run] for run in self.scanned],
            None if self.across is None else axis[self.across],
        )

    def for_cpu(self, stage: Stage, is_scan: bool, target: Target) -> None:
        axes, kept, scanned, across = self.exposed(stage)
        itemsize = max(self.scan.dtype.itemsize, 2)
        lanes = target.vector_bytes // itemsize
        if across is None:
            inner = [
                k for k, run in zip(kept, self.kept, strict=True) if run.distance < self.scanned[-1].distance
            ]
            scanned[-1], lane = axes.split(scanned[-1], _CHUNK * lanes)
            kept = [origin for origin in kept if origin not in inner]
            axes.order([*kept, *scanned, *inner, lane])
            axes.mark([lane], ["unswitch" if is_scan else "vector"])
        else:
            columns, rows = axes.volume([across]), axes.volume(kept)
            steps, lane = axes.split(across, min(lanes, covering(columns)))
            middle: list[Origin] = []
            if not self.is_short:
                tiles = [size // itemsize for size in _TILE_BYTES]
                tile = next((n for n in tiles if rows * -(-columns // n) >= ENOUGH_TASKS), tiles[-1])
                steps, *middle = axes.split(steps, tile // lanes)
            axes.order([*(kept := [*kept, steps]), *scanned, *middle, lane])
            axes.mark([lane], ["vector"])
            if self.is_short and volume(self.scanned) * self.group.cost <= KERNEL_COST:
                axes.mark(scanned, repeat("unroll"))
        axes.share(kept)

    def for_gpu(self, stage: Stage, is_scan: bool) -> None:
        """Along rows, a warp turns a square in shared memory, so that each thread gets a row of it."""
        axes, kept, scanned, across = self.exposed(stage)
        kept += [] if across is None else [across]
        if not kept:
            scanned[-1], lane = axes.split(scanned[-1], WARP)
            axes.order([*scanned, lane])
            axes.mark([lane], ["serial" if is_scan else "thread.x"])
            return
        axes.order([*kept, *scanned])
        block, row = axes.split(axes.merge(kept), WARP if across is None else _BLOCK)
        if across is None:
            scanned[-1], column = axes.split(scanned[-1], WARP)
            axes.order([block, *scanned, row, column])
            axes.mark([block, row if is_scan else column], ["block.x", "thread.x"])
        else:
            axes.mark([block, row], ["block.x", "thread.x"])

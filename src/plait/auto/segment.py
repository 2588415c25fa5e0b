"""Cuts a graph into fusions, each of which becomes one kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

from plait.auto.anchors import KERNEL_COST, SMALL, choose_anchors, elements
from plait.auto.groups import ENOUGH_TASKS, SHORT, Group, volume
from plait.auto.repeats import loop_states, statement
from plait.auto.spaces import Space, build_spaces
from plait.auto.turning import lying_along
from plait.base.dag import postorder
from plait.base.sizes import Shape
from plait.cuda.target import WARP, Gpu
from plait.graph.indexing import domain
from plait.graph.ir import Graph, Input, Map, Node, Output, Reduce, Scan, View

_MAX_MEMBERS = 24
_LOOK_BACK = 4
_FOLDED_BYTES = 32 << 10


@dataclass(frozen=True, eq=False, slots=True)
class Segment:
    """A fusion, with the nodes of the whole graph that its inputs and outputs stand for.

    The inputs of a product or a call are windows into those arrays, which start `offsets` elements in.
    """

    fusion: Graph
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    reason: str  # why it is not part of an earlier kernel, if there is one
    offsets: Shape = ()


@dataclass(eq=False, slots=True)
class _Kernel:
    group: Group | Segment  # a task takes no further members
    reason: str
    turn: int  # its place in the launch order
    needed: bool = False  # by another kernel, so it can no longer be put off


def segment(graph: Graph, tasks: Sequence[Segment] = (), gpu: Gpu | None = None) -> list[Segment]:
    """The fusions in launch order. Empty arrays need no kernel, nor does what only they read.

    `tasks` are finished segments to put among them: they read outputs of the graph, and write inputs.
    """
    states = loop_states(graph)
    stored_too = replace(graph, outputs=(*graph.outputs, *[Output(node, ()) for node in states]))
    spaces, orders = build_spaces(graph, choose_anchors(stored_too))
    escaping = {output.node for output in graph.outputs}

    def sources(node: Node) -> list[Node]:
        return [read.node for read in spaces[node].reads if read.node in spaces and 0 not in node.shape]

    needed = set(postorder([output.node for output in graph.outputs], sources))
    work: dict[Node, Space | Segment] = {n: s for n, s in spaces.items() if n in needed and 0 not in n.shape}
    work |= {node: task for task in tasks for node in task.outputs}
    items = postorder(work.values(), lambda item: [work[n] for n in _read(item) if n in work])
    kernels = _gather(items, {*states}, gpu)
    home = {node: k.group for k in kernels if isinstance(k.group, Group) for node in k.group.members}
    for node, group in home.items():
        escaping.update(read.node for read in spaces[node].reads if home.get(read.node) is not group)
    written = {node: k for k, node in enumerate(graph.nodes)}
    stored = {node: Output(node, order) for node, order in orders.items()}
    stored |= {output.node: output for output in graph.outputs}
    return [
        _extract(k.group, k.reason, escaping, stored, written) if isinstance(k.group, Group) else k.group
        for k in kernels
    ]


def _read(item: Space | Segment) -> Sequence[Node]:
    return item.inputs if isinstance(item, Segment) else [read.node for read in item.reads]


def _gather(items: Sequence[Space | Segment], states: set[Node], gpu: Gpu | None) -> list[_Kernel]:
    """Each anchor joins a kernel that it reads from, or a recent one with like loops, or a new one."""
    kernels: dict[_Kernel, None] = {}
    home: dict[Node, _Kernel] = {}
    turns, normalising = count(), _normalising([item for item in items if isinstance(item, Space)])

    def start(group: Group | Segment, reason: str) -> _Kernel:
        kernels[kernel := _Kernel(group, reason, next(turns))] = None
        return kernel

    def place(space: Space, sources: list[_Kernel]) -> _Kernel:
        latest = max((kernel.turn for kernel in sources), default=-1)
        recent = [k for k in islice(reversed(kernels), _LOOK_BACK) if k.turn > latest]
        groups = {k: k.group for k in (*sources, *recent) if isinstance(k.group, Group)}
        related = sorted(
            (k for k in sources if k in groups), key=lambda k: (-groups[k].largest.size, -k.turn)
        )
        reason = None if len(related) == len(sources) else "it needs the whole result of a product or a call"
        for kernel in related + [k for k in recent if k in groups]:
            if kernel.needed and kernel.turn < latest:
                continue
            if states and _repeats(groups[kernel], space, states):
                reason = reason or "it is the next step of a loop, and all steps share their kernels"
                continue
            grown = groups[kernel].adding(space)
            objection = _objection(groups[kernel], grown, space, kernel in sources, space.node in normalising)
            if objection := objection or (_gpu_objection(grown, gpu) if gpu else None):
                reason = reason or objection
                continue
            kernel.group = grown
            if kernel.turn < latest:
                kernel.turn = next(turns)
                kernels[kernel] = kernels.pop(kernel)
            return kernel
        alone = (
            "it must wait for several earlier kernels" if sources else "it reads no earlier kernel's results"
        )
        return start(Group.of(space), reason or alone)

    for item in items:
        sources = list(dict.fromkeys(home[node] for node in _read(item) if node in home))
        if isinstance(item, Segment):
            home |= dict.fromkeys(item.outputs, kernel := start(item, item.reason))
        else:
            kernel = home[item.node] = place(item, sources)
        for source in sources:
            source.needed |= source is not kernel
    return list(kernels)


def _repeats(group: Group, space: Space, states: set[Node]) -> bool:
    """Whether it runs a statement of the group's again, on a state that the group computes."""
    if not any(read.node in states and read.node in group.members for read in space.reads):
        return False
    own = {statement(node) for node in space.cone if isinstance(node.op, Map)}
    return any(statement(node) in own for member in group.members.values() for node in member.cone)


def _normalising(spaces: Sequence[Space]) -> set[Node]:
    """The reductions whose results are used in another pass over as many elements."""
    later: dict[Node, int] = {}
    for space in reversed(spaces):
        size = space.size if isinstance(space.node.op, Reduce) else max(space.size, later.get(space.node, 0))
        for read in space.reads:
            later[read.node] = max(later.get(read.node, 0), size)
    return {s.node for s in spaces if isinstance(s.node.op, Reduce) and later.get(s.node, 0) >= s.size}


def _objection(group: Group, grown: Group, space: Space, related: bool, normalises: bool) -> str | None:
    """Why `space` is better off in another kernel than `group`, if it is."""
    if grown.cost > KERNEL_COST or len(grown.members) > _MAX_MEMBERS:
        return "one kernel for both would take too long to compile"
    if not space.tables.isdisjoint(group.members):
        return "it looks up elements anywhere in an earlier result"
    if isinstance(space.node.op, Scan):
        return "a cumulative operation begins a kernel"
    if isinstance(next(iter(group.members)).op, Scan):
        return None if related and _follows(group, space) else "only pointwise work follows a cumulative one"
    if grown.largest.size <= SMALL:
        return None
    if not related and group.twin(space) is None:
        return "it neither reads an earlier kernel's results nor has its shape"
    if normalises and volume(grown.shared) < min(ENOUGH_TASKS, volume(Group.of(space).shared)):
        return "each of its rows needs a whole earlier result, and can then be finished in the cache"
    if grown.folds and any(lying_along(grown.shared[-1], grown, node) for node in grown.members):
        return "one kernel could not both reduce across the rows and turn an array that lies across them"
    if len(grown.links) == len(group.links):
        return None
    if (group.passes > 1 or group.folds) and volume(grown.shared) < min(ENOUGH_TASKS, volume(group.shared)):
        return "it runs across the rows that an earlier kernel finishes one by one, in the cache"
    if not related and not grown.links:
        return "it runs along other axes than the earlier kernel"
    # What the members keep for each other is scratch. It may be as large as what a reduction spans,
    # which then can be computed within that reduction; but otherwise it must stay small.
    for node in dict.fromkeys(read.node for read in space.reads if read.node in group.members):
        spanned = isinstance(space.node.op, Reduce) and node.shape == domain(space.node)
        kept = volume(run for run in grown.private[node] if not run.reduced)
        if (
            kept > SMALL
            and volume(grown.shared) < ENOUGH_TASKS
            and (isinstance(node.op, Reduce) or not spanned)
        ):
            return "it needs all of a large earlier result at once"
    return None


def _follows(group: Group, space: Space) -> bool:
    """Whether it has the members' shape, and reads of them only the element at its own place."""
    if isinstance(space.node.op, Reduce) or space.node.shape != group.largest.node.shape:
        return False
    return all(
        index == sum(factor.symbol.size * factor.step for factor in space.factors if factor.dim == dim)
        for read in space.reads
        if read.node in group.members
        for dim, index in enumerate(read.point)
    )


def _gpu_objection(grown: Group, gpu: Gpu) -> str | None:
    """Blocks must be many, and what a thread carries from row to row must fit in its registers."""
    if grown.largest.size <= SMALL:
        return None
    reductions = [node for node in grown.members if isinstance(node.op, Reduce)]
    folded = [node for node in reductions if any(factor.reduced for factor in grown.factors(node))]
    if sum(elements(node.shape) * max(node.dtype.itemsize, 4) for node in folded) > _FOLDED_BYTES:
        return "its results are too many for one block to carry from row to row"
    if any(run.reduced for node in folded for run in grown.private[node]):
        return "it reduces both across the rows and along them, which needs threads in another order"
    # One block would have all these results to compute, and could spread only short ones over its threads.
    for runs in (grown.private[node] for node in reductions if node not in folded):
        kept = volume(run for run in runs if not run.reduced)
        if kept > SHORT and (volume(grown.shared) < 2 * gpu.processors or volume(runs) > kept * WARP):
            return "it needs the whole result of a reduction that takes many blocks"
    return None


def _extract(
    group: Group, reason: str, escaping: set[Node], stored: Mapping[Node, Output], written: Mapping[Node, int]
) -> Segment:
    members = group.members

    def outside(node: Node) -> bool:
        return isinstance(node.op, Input) or (node in stored and node not in members)

    # Numbering by use, not as written, makes repeated statements the same fusion.
    found = postorder(members, lambda node: () if outside(node) else node.args)
    inputs = [node for node in found if outside(node)]
    copies: dict[Node, Node] = {}
    for node in inputs:
        op = node.op if isinstance(node.op, Input) else Input(stored[node].placement)
        copies[node] = replace(node, op=op, args=())
    inside = [node for node in found if not outside(node)]
    light = {node for node in inside if node not in members and (not node.args or isinstance(node.op, View))}
    work = sorted((node for node in inside if node not in light), key=written.__getitem__)
    for node in postorder(work, lambda node: [arg for arg in node.args if arg in light]):
        copies[node] = Node(
            node.op, tuple(copies[arg] for arg in node.args), node.shape, node.dtype, node.line
        )
    outputs = [node for node in members if node in escaping]
    fusion = Graph(
        tuple(copies[node] for node in inputs),
        tuple(copies.values()),
        tuple(replace(stored[node], node=copies[node]) for node in outputs),
    )
    return Segment(fusion, tuple(inputs), tuple(outputs), reason)

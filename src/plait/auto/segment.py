"""Cuts a graph into fusions, each of which becomes one kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

from plait.auto.anchors import KERNEL_COST, SMALL, choose_anchors
from plait.auto.groups import Group, volume
from plait.auto.spaces import Space, build_spaces
from plait.base.dag import postorder
from plait.graph.indexing import domain
from plait.graph.ir import Graph, Input, Node, Output, Reduce

ENOUGH_TASKS = 8  # iterations of a loop that make it worth sharing out among threads
_MAX_MEMBERS = 24
_LOOK_BACK = 4


@dataclass(frozen=True, slots=True)
class Segment:
    """A fusion, with the nodes of the whole graph that its inputs and outputs stand for."""

    fusion: Graph
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    reason: str  # why it is not part of an earlier kernel, if there is one


@dataclass(eq=False, slots=True)
class _Kernel:
    group: Group
    reason: str
    turn: int  # its place in the launch order
    needed: bool = False  # by another kernel, so it can no longer be put off


def segment(graph: Graph) -> list[Segment]:
    """The fusions in launch order. Empty arrays need no kernel, nor does what only they read."""
    spaces, orders = build_spaces(graph, choose_anchors(graph))
    escaping = {output.node for output in graph.outputs}

    def sources(node: Node) -> list[Node]:
        return [read.node for read in spaces[node].reads if read.node in spaces and 0 not in node.shape]

    needed = set(postorder([output.node for output in graph.outputs], sources))
    kernels = _gather([space for node, space in spaces.items() if node in needed and 0 not in node.shape])
    home = {node: kernel for kernel in kernels for node in kernel.group.members}
    for node, kernel in home.items():
        escaping.update(read.node for read in spaces[node].reads if home.get(read.node) is not kernel)
    written = {node: k for k, node in enumerate(graph.nodes)}
    stored = {node: Output(node, order) for node, order in orders.items()}
    stored |= {output.node: output for output in graph.outputs}
    return [_extract(kernel, escaping, stored, written) for kernel in kernels]


def _gather(spaces: Sequence[Space]) -> list[_Kernel]:
    """Each anchor joins a kernel that it reads from, or a recent one with like loops, or a new one."""
    kernels: dict[_Kernel, None] = {}
    home: dict[Node, _Kernel] = {}
    turns, normalising = count(), _normalising(spaces)
    for space in spaces:
        sources = list(dict.fromkeys(home[read.node] for read in space.reads if read.node in home))
        latest = max((kernel.turn for kernel in sources), default=-1)
        recent = [k for k in islice(reversed(kernels), _LOOK_BACK) if k.turn > latest]
        reason = None
        for kernel in sorted(sources, key=lambda k: (-k.group.largest.size, -k.turn)) + recent:
            if kernel.needed and kernel.turn < latest:
                continue
            grown = kernel.group.adding(space)
            if objection := _objection(
                kernel.group, grown, space, kernel in sources, space.node in normalising
            ):
                reason = reason or objection
                continue
            kernel.group = grown
            if kernel.turn < latest:
                kernel.turn = next(turns)
                kernels[kernel] = kernels.pop(kernel)
            break
        else:
            kernel = _Kernel(
                Group.of(space), reason or "it must wait for several earlier kernels", next(turns)
            )
            kernels[kernel] = None
        home[space.node] = kernel
        for source in sources:
            source.needed |= source is not kernel
    return list(kernels)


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
    if grown.largest.size <= SMALL:
        return None
    if not related and group.twin(space) is None:
        return "it neither reads an earlier kernel's results nor has its shape"
    if normalises and volume(grown.shared) < min(ENOUGH_TASKS, volume(Group.of(space).shared)):
        return "each of its rows needs a whole earlier result, and can then be finished in the cache"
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


def _extract(
    kernel: _Kernel, escaping: set[Node], stored: Mapping[Node, Output], written: Mapping[Node, int]
) -> Segment:
    members = kernel.group.members

    def outside(node: Node) -> bool:
        return isinstance(node.op, Input) or (node in stored and node not in members)

    # Numbering by use, not as written, makes repeated statements the same fusion.
    found = postorder(members, lambda node: () if outside(node) else node.args)
    inputs = [node for node in found if outside(node)]
    copies: dict[Node, Node] = {}
    for node in inputs:
        op = node.op if isinstance(node.op, Input) else Input(stored[node].placement)
        copies[node] = replace(node, op=op, args=())
    for node in sorted((node for node in found if not outside(node)), key=written.__getitem__):
        copies[node] = Node(
            node.op, tuple(copies[arg] for arg in node.args), node.shape, node.dtype, node.line
        )
    outputs = [node for node in members if node in escaping]
    fusion = Graph(
        tuple(copies[node] for node in inputs),
        tuple(copies.values()),
        tuple(replace(stored[node], node=copies[node]) for node in outputs),
    )
    return Segment(fusion, tuple(inputs), tuple(outputs), kernel.reason)

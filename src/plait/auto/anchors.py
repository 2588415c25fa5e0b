"""Chooses the anchors: the values that are stored. All others are recomputed where they are used."""

from __future__ import annotations

from plait.base.sizes import Shape, Size, applications, dot, evaluate, product, symbols
from plait.graph.indexing import Element, computation, dimension_symbols, operands
from plait.graph.ir import (
    Broadcast,
    Cast,
    Concat,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Reduce,
    Reshape,
    Scan,
    View,
    strides_of,
)
from plait.graph.ops import OPS
from plait.graph.reductions import REDUCTIONS

# Costs count vector instructions for each element.
MEMORY_COST = 32  # of writing a value to main memory and reading it back
KERNEL_COST = 500  # the most in one kernel: LLVM's time grows faster than the code
_GATHER_COST = 12
_DEEPEST_INDEX = 64
SMALL = 1 << 15  # this many elements fit in a core's cache, and are not worth sharing out
TYPICAL = SMALL + 1024  # an extent known only at run time: worth threads, and still a row that is cached

Cone = dict[Node, int]
"""The operations and loads that evaluating a value takes, with the cost of each."""


def guess(size: Size) -> int:
    """The size, or a typical one if it is known only at run time."""
    return size if isinstance(size, int) else evaluate(size, dict.fromkeys(symbols(size), TYPICAL))


def elements(shape: Shape) -> int:
    return guess(product(shape))


def choose_anchors(graph: Graph, store_cost: int = MEMORY_COST) -> dict[Node, Cone]:
    """The anchors, producers first. A value is stored if computing it twice costs over `store_cost`."""
    needed = {output.node for output in graph.outputs} | _tables(graph)
    needed.update(node for node in graph.nodes if isinstance(node.op, Reduce | Scan))
    forks, repeats = _uses(graph, needed)
    cones, cuts = _choose(graph, set(needed), forks, repeats, store_cost)
    # Cutting a long formula makes forks of the values that both sides use.
    if cuts and (more := _uses(graph, needed | cuts)[0] - forks):
        cones, _ = _choose(graph, needed, forks | more, repeats, store_cost)
    # Reductions that nothing reads come last, so that they can ride along with any earlier pass.
    read = {computation(arg) for node in graph.nodes for arg in node.args}
    chosen = sorted(cones, key=lambda node: isinstance(node.op, Reduce) and computation(node) not in read)
    return {node: cones[node] for node in chosen}


def _choose(
    graph: Graph, anchors: set[Node], forks: set[Node], repeats: dict[Node, int], store_cost: int
) -> tuple[dict[Node, Cone], set[Node]]:
    """Adds to `anchors`. It returns their cones, and those that only keep kernels small."""
    cuts: set[Node] = set()
    cones: dict[Node, Cone] = {}
    depths: dict[Node, int] = {}

    def gather(node: Node) -> Cone:
        if isinstance(node.op, View):  # a value seen through two views is evaluated twice
            return {node: cost(node.args[0])}
        cone = {node: _own_cost(node)}
        for arg in node.args:
            cone |= {arg: 1} if arg in anchors else cones[arg]
        return cone

    def cost(node: Node) -> int:
        return 1 if node in anchors else sum(cones[node].values())

    def relieve(node: Node, excess: int) -> None:
        """Store the dearest operands, or rather what they are views of, until the kernel is small enough."""
        for arg in sorted(node.args, key=cost, reverse=True):
            views = []
            while isinstance(arg.op, View) and arg not in anchors:
                views.append(arg)
                arg = arg.args[0]
            if excess > 0 and cost(arg) > MEMORY_COST:
                excess -= cost(arg)
                anchors.add(arg)
                cuts.add(arg)
                cones.update({view: {view: 1} for view in views})

    for node in graph.nodes:
        anchors.update(arg for arg in node.args if depths[arg] + _index_depth(node) > _DEEPEST_INDEX)
        depths[node] = _index_depth(node) + max([depths[a] for a in node.args if a not in anchors], default=0)
        cones[node] = gather(node)
        if (excess := sum(cones[node].values()) - KERNEL_COST) > 0:
            relieve(node, excess)
            cones[node] = gather(node)
        if isinstance(node.op, Map | Cast | Concat | Gather) and node not in anchors:
            repeat, total = repeats.get(node, 1), cost(node)
            per_row = total > 2 and any(isinstance(part.op, Reduce) for part in cones[node])
            dear = total > 10 if repeat >= 4 else repeat > 1 and total > store_cost
            per_table = dear and repeat * elements(node.shape) > SMALL
            if (node in forks and total > store_cost) or (repeat > 1 and per_row) or per_table:
                anchors.add(node)
    return {node: cones[node] for node in graph.nodes if node in anchors}, cuts


def _tables(graph: Graph) -> set[Node]:
    """What gathers read, behind any views, unless it is an input or a number.

    Finding an element of a reshape may take a division, which is dearer than a copy unless few are read.
    """
    strides = {node: strides_of(node) for node in graph.inputs}
    strides |= {output.node: output.placement for output in graph.outputs}
    tables = set()
    for node in (node for node in graph.nodes if isinstance(node.op, Gather)):
        table = node.args[0]
        element = Element(table, tuple(symbol.size for symbol in dimension_symbols(table.shape)))
        while isinstance((core := element.node).op, View):
            (element,) = operands(core.op, core.args, element)
        indices = [dot(element.point, strides[core])] if core in strides else element.point
        divides = any(any(applications(index)) for index in indices)
        tables.add(table if divides and 4 * elements(node.shape) >= elements(table.shape) else core)
    return {table for table in tables if table.args}


def _own_cost(node: Node) -> int:
    if isinstance(node.op, Gather):
        return _GATHER_COST
    if isinstance(node.op, Map | Scan):
        return OPS[node.op.name].cost
    if isinstance(node.op, Reduce):
        return REDUCTIONS[node.op.name].cost
    if isinstance(node.op, Concat):
        return 6 * (len(node.args) - 1)  # a branch and its masks for each further piece
    return 1 if node.args or isinstance(node.op, Input) else 0


def _index_depth(node: Node) -> int:
    """What an operation adds to the index arithmetic: a reshape can double it, a concatenation branches."""
    if isinstance(node.op, Reshape):
        return 16 if [n for n in node.shape if n != 1] != [n for n in node.args[0].shape if n != 1] else 1
    return 4 if isinstance(node.op, Concat) else int(isinstance(node.op, View))


def _uses(graph: Graph, anchors: set[Node]) -> tuple[set[Node], dict[Node, int]]:
    """The values needed in several places, and how often broadcasting repeats each value's elements."""
    place: dict[Node, tuple[Node, bool]] = {}  # the anchor, view or fork that it is evaluated for
    forks: set[Node] = set()
    repeats: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        own = node in anchors or node in forks or not isinstance(node.op, Map | Cast) or node not in place
        owner, stretched = (node, False) if own else place[node]
        for arg in node.args:
            here = (owner, stretched or arg.shape != node.shape)
            if place.setdefault(arg, here) != here or (node in forks and isinstance(node.op, View)):
                forks.add(arg)
            repeat = repeats.get(node, 1) if isinstance(node.op, View) and node not in anchors else 1
            if isinstance(node.op, Map | Broadcast | Gather) and arg.shape != node.shape:
                repeat *= elements(node.shape) // max(elements(arg.shape), 1)
            repeats[arg] = max(repeats.get(arg, 1), repeat)
    return forks, repeats

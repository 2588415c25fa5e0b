"""Sorts the stages into a tree of loops, or finds that no order runs every producer before its consumers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from plait.base.dag import postorder
from plait.base.errors import ScheduleError
from plait.graph.ir import Node
from plait.schedule.flow import Flow


@dataclass(frozen=True, slots=True)
class Loop:
    """The loop at `depth` that `stages` share."""

    depth: int
    stages: tuple[Node, ...]
    body: Tree


Tree: TypeAlias = tuple[Loop | Node, ...]
Shares: TypeAlias = Mapping[tuple[Node, Node], int]
"""For each producer and consumer, the number of loops that they must share."""


def flatten(tree: Tree) -> Iterator[Node]:
    for item in tree:
        yield from flatten(item.body) if isinstance(item, Loop) else (item,)


def sort_stages(flow: Flow, compute_with: bool = True) -> tuple[Tree, dict[Node, tuple[Node, int]]]:
    """The tree, and for each stage with `compute_with`, its target and the position that it got."""
    stages = flow.stages()
    shares = {(node, consumer): flow[node].store for node in stages for consumer in flow.consumers(node)}
    sorter = _Sorter(flow)
    tree = sorter.sort(stages, shares, 0)
    order = list(flatten(tree)) if compute_with else []
    targets: dict[Node, tuple[Node, int]] = {}
    for node in order:
        nest = flow[node]
        if nest.compute_with == nest.store or node in targets:
            continue
        edge = min(
            ((s, c) for s in nest.siblings for c in flow.consumers(s)), key=lambda e: order.index(e[1])
        )
        for position in range(nest.compute_with, nest.store - 1, -1):
            try:
                tree = sorter.sort(stages, {**shares, edge: position}, 0)
                break
            except ScheduleError as cycle:
                if not nest.best_effort:
                    moved = ", ".join(flow.describe(other) for other in (*targets, node))
                    problem = f"compute_with({position}) closes a cycle; the stages moved are {moved}"
                    raise flow.error(node, f"{problem}\n{cycle.problem}", "Pass best_effort=True.") from None
        shares[edge] = position
        targets.update(dict.fromkeys(nest.siblings, (edge[1], position)))
    return tree, targets


class _Sorter:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow

    def sort(self, stages: list[Node], shares: Shares, depth: int) -> Tree:
        flow = self.flow
        tree: list[Loop | Node] = []
        for group in self.groups(stages, shares, depth):
            inside = {edge: n for edge, n in shares.items() if edge[0] in group and edge[1] in group}
            for edge in inside:
                if flow.matching(*edge) <= depth:
                    raise flow.error(
                        edge[0],
                        f"{flow.describe(edge[1])} needs it whole along axis {depth}, "
                        "but the positions put both in one loop over that axis",
                    )
            members = [node for node in stages if node in group]
            if len(flow[members[0]].axes) == depth:
                tree += members
            else:
                tree.append(Loop(depth, tuple(members), self.sort(members, inside, depth + 1)))
        return tuple(tree)

    def groups(self, stages: list[Node], shares: Shares, depth: int) -> Iterator[set[Node]]:
        """The sets of stages that share their loop at `depth`, in the order that they run."""
        # A stage needs its producers, and the consumers that it shares this loop with. What needs
        # each other must be in one loop, along with whatever lies between.
        needs: dict[Node, list[Node]] = {node: list(self.flow[node].siblings) for node in stages}
        for (producer, consumer), shared in shares.items():
            needs[consumer].append(producer)
            if shared > depth:
                needs[producer].append(consumer)
        waiting = _strong_components(stages, needs)
        done: set[Node] = set()
        while waiting:
            ready = [g for g in waiting if all(n in g or n in done for node in g for n in needs[node])]
            offer = self.offer(ready[0], depth)
            together = [g for g in ready if g is ready[0] or (offer and self.offer(g, depth) == offer)]
            waiting = [group for group in waiting if group not in together]
            done.update(*together)
            yield set().union(*together)

    def offer(self, group: set[Node], depth: int) -> set[object]:
        """The loop that a group would share with an unrelated one: an inlined result offers its own.

        A result cannot be inlined along an axis that it reduces, so there its producers speak for it.
        """
        flow = self.flow
        looping = {node: flow[node].axes[depth] for node in group if depth < len(flow[node].axes)}
        inlined = any(flow[node].store > depth for node in looping)
        if not any(
            flow[node].store > depth or (inlined and depth >= flow[node].first_reduced == flow[node].store)
            for node in looping
            if not any(map(flow.consumers, flow[node].siblings))
        ):
            return set()
        offered: set[object] = {axis.extent for axis in looping.values()}
        return offered | {axis.kind for axis in looping.values() if axis.kind != "serial"}


def _strong_components(nodes: list[Node], edges: Mapping[Node, list[Node]]) -> list[set[Node]]:
    """Kosaraju's algorithm. Components come in the order of their first node."""
    backward: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node, targets in edges.items():
        for target in targets:
            backward[target].append(node)
    leader: dict[Node, Node] = {}
    for node in reversed(postorder(nodes, edges.__getitem__)):
        if node not in leader:
            found = postorder([node], lambda n: [m for m in backward[n] if m not in leader])
            leader.update(dict.fromkeys(found, node))
    components: dict[Node, set[Node]] = {}
    for node in nodes:
        components.setdefault(leader[node], set()).add(node)
    return list(components.values())

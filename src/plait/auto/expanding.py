"""The step that all rewrites for speed share: putting several nodes in the place of one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from plait.graph.ir import Graph, Node
from plait.graph.rewrites import simplify

Rule: TypeAlias = Callable[[Node, Node, Mapping[Node, Node]], Sequence[Node]]
"""Takes a node, its copy with new arguments, and what became of the earlier nodes.

It gives the nodes to compute in its place, of which the last has its value.
"""


def expanded(graph: Graph, rule: Rule, became: dict[Node, Node] | None = None) -> Graph:
    """The simplified graph of what `rule` gives. `became` is filled with what became of each node."""
    new: dict[Node, Node] = {}
    nodes: list[Node] = []
    for old in graph.nodes:
        nodes += rule(old, replace(old, args=tuple(new[arg] for arg in old.args)), new)
        new[old] = nodes[-1]
    final: dict[Node, Node] = {}
    graph = simplify(replace(graph.rebuilt(new), nodes=tuple(nodes)), final)
    if became is not None:
        became.update((old, final[node]) for old, node in new.items())
    return graph

"""Cuts a graph into regions for Plait, and the operations of PyTorch's between them.

Views belong to neither side. A region traces those that it reads through, and PyTorch makes those that it
needs, from the same array. So results share memory exactly where eager mode's do.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx

from plait.base.dag import postorder
from plait.pytorch.translate import Translator


@dataclass(frozen=True, eq=False)
class Cut:
    """`nodes` compute the outputs from the inputs, in this order. They include the views on the way."""

    inputs: list[fx.Node]
    nodes: list[fx.Node]
    outputs: list[fx.Node]
    device: torch.device


def cut(graph: fx.Graph, translator: Translator) -> list[Cut | fx.Node]:
    """The steps in order. PyTorch's operations keep theirs, and so do their effects and random numbers."""
    taken, left = translator.taken, translator.left
    place = {node: k for k, node in enumerate(graph.nodes)}

    def reads(node: fx.Node) -> Iterable[fx.Node]:
        """A size is computed from the symbols."""
        if node in taken:
            return taken[node].reads
        return node.all_input_nodes if node in left or node.op == "output" else ()

    def is_view(node: fx.Node) -> bool:
        return node in taken and taken[node].view

    def behind(nodes: Iterable[fx.Node]) -> list[fx.Node]:
        return postorder(nodes, lambda node: reads(node) if is_view(node) else ())

    end = graph.output_node()
    live = postorder([end, *[node for node in left if node.is_impure()]], reads)
    work = sorted((n for n in live if (n in taken or n in left) and not is_view(n)), key=place.__getitem__)
    sources = {node: [n for n in behind(reads(node)) if not is_view(n)] for node in (*work, end)}
    stages = _stages(work, sources, translator)
    groups: dict[tuple[int, torch.device], list[fx.Node]] = defaultdict(list)
    for node in work:
        if node in taken:
            groups[stages[node], taken[node].device].append(node)
    home = {node: key for key, members in groups.items() for node in members}
    escaping = {source for node in sources for source in sources[node] if home.get(source) != home.get(node)}
    steps: list[tuple[int, Cut | fx.Node]] = [(stages[node], node) for node in work if node in left]
    for key, members in groups.items():
        found = behind([*members, *[arg for node in members for arg in reads(node)]])
        found.sort(key=place.__getitem__)
        inside = {node for node in found if is_view(node) or home.get(node) == key}
        inputs, nodes = [n for n in found if n not in inside], [n for n in found if n in inside]
        steps.append((key[0], Cut(inputs, nodes, [node for node in members if node in escaping], key[1])))
    return [step for _, step in sorted(steps, key=operator.itemgetter(0))]


def _stages(
    work: list[fx.Node], sources: dict[fx.Node, list[fx.Node]], translator: Translator
) -> dict[fx.Node, int]:
    """Regions have the odd stages, and PyTorch the even ones.

    A region takes all that it can until a node needs PyTorch's work on its results. Nothing joins a region
    that is already closed, because values that are computed long before their use would only fill the memory.
    """
    taken = translator.taken
    stages: dict[fx.Node, int] = {}
    region, theirs = 1, 0
    for node in work:
        earlier = [source for source in sources[node] if source in stages]
        if node not in taken:
            stages[node] = theirs = max([theirs, region - 1, *[stages[x] + stages[x] % 2 for x in earlier]])
        elif node.target is operator.getitem:
            stages[node] = stages[earlier[0]]
        else:
            beside = [x for x in earlier if x in taken and taken[x].device != taken[node].device]
            stages[node] = region = max(
                [region, *[stages[x] | 1 for x in earlier], *[stages[x] + 2 for x in beside]]
            )
    # What needs only the graph's inputs, as a cast of a weight does, moves on to where it is first read.
    free: dict[fx.Node, list[fx.Node]] = {}
    for node in work:
        for source in sources[node]:
            free.get(source, []).append(node)
        single = node.target is not operator.getitem and isinstance(node.meta.get("val"), torch.Tensor)
        if node in taken and single and all(x in free or x not in stages for x in sources[node]):
            free[node] = []
    for node, users in reversed(free.items()):
        same = [user in taken and taken[user].device == taken[node].device for user in users]
        latest = [
            stages[x] if own else stages[x] - 1 - stages[x] % 2 for x, own in zip(users, same, strict=True)
        ]
        stages[node] = min(latest, default=stages[node])
    return stages

"""Finds the state that a Python loop hands from step to step, so that each step is cut in the same way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from plait.auto.anchors import elements
from plait.graph.ir import Cast, Concat, Graph, Map, Node, Reduce, Slice

_STENCIL_STEPS, _REDUCING_STEPS = 2, 3  # one line of a normalisation may hold two steps that look alike


def statement(node: Node) -> Hashable:
    """Equal for the nodes that one operation in the user's code made at different times."""
    return node.line, node.op, node.shape, node.dtype


def loop_states(graph: Graph) -> list[Node]:
    """Values between the runs of a statement that the next run reads at several places, or in two passes."""
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for arg in dict.fromkeys(node.args):
            users[arg].append(node)
    shared = [n for n in graph.nodes if len(users[n]) > 1 and isinstance(n.op, Map | Cast | Concat)]
    shifted = {n for n in shared if sum(_overlaps(user, n) for user in users[n]) > 1 and _is_sliced(users[n])}
    reduced = {n for n in shared if any(isinstance(user.op, Reduce) for user in users[n])}
    states = _between_runs(graph, shifted, _STENCIL_STEPS) | _between_runs(graph, reduced, _REDUCING_STEPS)
    return [node for node in shared if node in states]


def _overlaps(user: Node, node: Node) -> bool:
    return not isinstance(user.op, Slice) or 2 * elements(user.shape) > elements(node.shape)


def _is_sliced(users: list[Node]) -> bool:
    return any(isinstance(user.op, Slice) and _overlaps(user, user.args[0]) for user in users)


def _between_runs(graph: Graph, candidates: set[Node], runs: int) -> set[Node]:
    if not candidates:
        return candidates
    levels: dict[Node, int] = {}  # how many candidates lie before each node
    seen: dict[Hashable, set[int]] = defaultdict(set)
    for node in graph.nodes:
        levels[node] = max((levels[arg] + (arg in candidates) for arg in node.args), default=0)
        if node.line is not None and isinstance(node.op, Map):
            seen[statement(node)].add(levels[node])
    spans = {(min(found), max(found)) for found in seen.values() if len(found) >= runs}
    return {node for node in candidates if any(low <= levels[node] < high for low, high in spans)}

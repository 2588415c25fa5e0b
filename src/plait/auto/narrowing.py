"""Lets tensor cores have the products of half-precision arrays that were widened to float32 first.

NumPy does that to bfloat16 by itself.
"""

from __future__ import annotations

from dataclasses import replace

from plait.base.dtypes import F32, HALVES
from plait.graph.ir import Cast, Contract, Graph, Node, View
from plait.graph.rewrites import simplify


def narrow_factors(graph: Graph) -> Graph:
    """Their terms are exact in float32 either way."""
    new: dict[Node, Node] = {}
    nodes: list[Node] = []
    for old in graph.nodes:
        args = tuple(new[arg] for arg in old.args)
        if isinstance(old.op, Contract) and old.dtype == F32:
            a, b = map(_unwidened, args)
            if a and b and a[0].dtype == b[0].dtype:
                nodes += [*a[1:], *b[1:]]
                args = a[-1], b[-1]
        nodes.append(replace(old, args=args))
        new[old] = nodes[-1]
    if not any(isinstance(node.op, Contract) and node.args[0].dtype != node.dtype for node in nodes):
        return graph
    return simplify(replace(graph.rebuilt(new), nodes=tuple(nodes)))


def _unwidened(factor: Node) -> list[Node]:
    """The half-precision value that it was cast from, and then its views of that; or nothing."""
    views = []
    while isinstance(factor.op, View):
        views.append(factor)
        factor = factor.args[0]
    if not isinstance(factor.op, Cast) or factor.args[0].dtype not in HALVES:
        return []
    chain = [factor.args[0]]
    for view in reversed(views):
        chain.append(replace(view, args=(chain[-1],), dtype=chain[0].dtype))
    return chain

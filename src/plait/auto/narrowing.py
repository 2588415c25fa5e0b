"""Lets tensor cores have the products of bfloat16, which NumPy widens to float32 before it multiplies."""

from __future__ import annotations

from dataclasses import replace

from plait.base.dtypes import BF16, F32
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
            if a and b:
                nodes += [*a[1:], *b[1:]]
                args = a[-1], b[-1]
        nodes.append(replace(old, args=args))
        new[old] = nodes[-1]
    if not any(isinstance(node.op, Contract) and node.args[0].dtype == BF16 for node in nodes):
        return graph
    return simplify(replace(graph.rebuilt(new), nodes=tuple(nodes)))


def _unwidened(factor: Node) -> list[Node]:
    """The bfloat16 value that it was cast from, and then its views of that; or nothing."""
    views = []
    while isinstance(factor.op, View):
        views.append(factor)
        factor = factor.args[0]
    if not isinstance(factor.op, Cast) or factor.args[0].dtype != BF16:
        return []
    chain = [factor.args[0]]
    for view in reversed(views):
        chain.append(replace(view, args=(chain[-1],), dtype=BF16))
    return chain

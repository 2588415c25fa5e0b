"""Lets tensor cores have the products of half-precision arrays that were widened to float32 first.

NumPy does that to bfloat16 by itself.
"""

from __future__ import annotations

from dataclasses import replace

from plait.auto.expanding import expanded
from plait.base.dtypes import F32, HALVES
from plait.graph.ir import Cast, Contract, Graph, Node, View


def narrow_factors(graph: Graph) -> Graph:
    """Their terms are exact in float32 either way."""
    if not any(map(_narrow_factors, graph.nodes)):
        return graph
    return expanded(graph, lambda old, node, new: _narrowed(node))


def _narrowed(node: Node) -> list[Node]:
    if (factors := _narrow_factors(node)) is None:
        return [node]
    a, b = factors
    return [*a[1:], *b[1:], replace(node, args=(a[-1], b[-1]))]


def _narrow_factors(node: Node) -> tuple[list[Node], list[Node]] | None:
    if not isinstance(node.op, Contract) or node.dtype != F32:
        return None
    a, b = map(_unwidened, node.args)
    return (a, b) if a and b and a[0].dtype == b[0].dtype else None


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

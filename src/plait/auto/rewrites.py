"""Rewrites that are made only where they pay. Some round differently, within what `fuse` promises."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from plait.auto.anchors import SMALL, elements
from plait.auto.expanding import expanded
from plait.auto.stacks import across_stacks, written_out
from plait.auto.tiling import CACHE_BYTES, NARROW_TILE
from plait.base.dtypes import F32, F64, I64
from plait.base.sizes import Shape, Size, Symbol, product, substitute
from plait.graph.ir import Cast, Concat, Constant, Graph, Map, Node, Reduce, Reshape, SizeValue
from plait.graph.ranges import is_along, kept_shape, shifted_axes

_MOST_PIECES = 32


def rewrite_for_speed(
    graph: Graph, sizes: Mapping[Symbol, int] = MappingProxyType({}), became: dict[Node, Node] | None = None
) -> Graph:
    """`sizes` are typical values for the symbols. `became` is filled with what became of changed nodes."""
    moments = _moments(graph, sizes)
    scalings = {
        node for node in graph.nodes if _divides_by_norm(node) and _typical(node.shape, sizes) > SMALL
    }
    stacks = {
        node: places
        for node, places in across_stacks(graph).items()
        if node not in moments and _typical(node.args[0].shape, sizes) > SMALL
    }
    if not (moments or scalings or stacks) and all(len(node.args) <= _MOST_PIECES for node in graph.nodes):
        return graph

    def rule(old: Node, node: Node, new: Mapping[Node, Node]) -> list[Node]:
        if old in moments:
            x, op = moments[old]
            return _welford(node, new[x], op)
        if old in scalings:
            return _by_reciprocal(node)
        return written_out(old, stacks[old], new) if old in stacks else _in_parts(node)

    return expanded(graph, rule, became)


def _typical(shape: Shape, sizes: Mapping[Symbol, int]) -> int:
    return elements(tuple(substitute(extent, sizes) for extent in shape))


# A mean and the squared deviations from it become one Welford reduction. Two passes take fewer
# instructions, so this is only for data that the second would not find in the cache.


def _moments(graph: Graph, sizes: Mapping[Symbol, int]) -> dict[Node, tuple[Node, Reduce]]:
    """The values that Welford gives instead, each with its operand and the result that it is."""
    found: dict[Node, tuple[Node, Reduce]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Reduce) and node.op.name == "sum" and (pair := _deviations(node, node.op)):
            (x, mean), axes = pair, node.op.axes
            columns = min(_typical(x.shape[max(axes) + 1 :], sizes), NARROW_TILE)
            if _typical(tuple(x.shape[k] for k in axes), sizes) * columns * x.dtype.itemsize > CACHE_BYTES:
                found |= {mean: (x, Reduce("welford", axes, 0)), node: (x, Reduce("welford", axes, 1))}
    return found


def _deviations(total: Node, op: Reduce) -> tuple[Node, Node] | None:
    """`x` and its mean, if `total` sums the squares of `x - mean` over the axes of that mean."""
    square = total.args[0]
    if square.op not in (Map("square"), Map("multiply")) or len(set(square.args)) > 1:
        return None
    if (deviation := square.args[0]).op != Map("subtract") or deviation.dtype not in (F32, F64):
        return None
    x, centre = deviation.args
    mean = centre.args[0] if isinstance(centre.op, Reshape) else centre
    if (quotient := _uncast(mean)).op != Map("divide"):
        return None
    summed, count = map(_uncast, quotient.args)
    if summed.op != op or summed.args != (x,) or mean.shape != summed.shape or x.shape != deviation.shape:
        return None
    counts_all = _number(count) == product(x.shape[k] for k in op.axes)
    return (x, mean) if counts_all and is_along(centre, x, op.axes) else None


def _uncast(node: Node) -> Node:
    """Past a cast to or from float64, in which NumPy divides by a count that float32 cannot hold."""
    widths = {node.dtype, *[arg.dtype for arg in node.args]}
    return node.args[0] if isinstance(node.op, Cast) and widths in ({F32, F64}, {I64, F64}) else node


def _number(node: Node) -> Size | float | None:
    if isinstance(node.op, Constant):
        return node.op.value(node.dtype)
    return node.op.size if isinstance(node.op, SizeValue) else None


def _welford(node: Node, x: Node, op: Reduce) -> list[Node]:
    """Siblings stand together, so both come at the first use. `simplify` merges their repetitions."""
    siblings = [
        Node(replace(op, result=k), (x,), kept_shape(x.shape, op.axes), node.dtype, node.line) for k in (0, 1)
    ]
    return [*siblings, replace(node, op=Reshape(), args=(siblings[op.result],))]


# Dividing a row by its norm becomes one division and many multiplications. The reciprocal of a square
# root neither overflows nor is denormal, and 0, infinity and NaN give what dividing gives. The same holds
# for a sum of exponentials whose largest is 1.


def _divides_by_norm(node: Node) -> bool:
    if node.op != Map("divide") or node.dtype not in (F32, F64):
        return False
    root = node.args[1]
    if elements(root.shape) * 4 > elements(node.shape):
        return False
    if root.op != Map("sqrt"):
        return _sums_shifted_exponentials(root.args[0] if isinstance(root.op, Reshape) else root)
    sources = [root]
    for _ in range(5):  # past a count, an epsilon and their casts
        sources = [arg for step in sources if isinstance(step.op, Map | Cast) for arg in step.args]
        if any(isinstance(step.op, Reduce) and step.op.name in ("sum", "welford") for step in sources):
            return True
    return False


def _sums_shifted_exponentials(total: Node) -> bool:
    """Whether it is `exp(x - x.max(axes)).sum(axes)`, which is NaN or from 1 to the number of terms."""
    if not (isinstance(total.op, Reduce) and total.op.name == "sum" and total.args[0].op == Map("exp")):
        return False
    return shifted_axes(total.args[0].args[0]) == total.op.axes


def _by_reciprocal(quotient: Node) -> list[Node]:
    x, root = quotient.args
    inverse = replace(root, op=Map("reciprocal"), args=(root,))
    return [inverse, replace(quotient, op=Map("multiply"), args=(x, inverse))]


# A concatenation of very many pieces becomes a tree of smaller ones, between which the graph can be cut.


def _in_parts(node: Node) -> list[Node]:
    made: list[Node] = []
    while isinstance(node.op, Concat) and len(node.args) > _MOST_PIECES:
        axis, parts = node.op.axis, []
        for first in range(0, len(node.args), _MOST_PIECES):
            pieces = node.args[first : first + _MOST_PIECES]
            shape = (*node.shape[:axis], sum(piece.shape[axis] for piece in pieces), *node.shape[axis + 1 :])
            parts.append(replace(node, args=pieces, shape=shape))
        made += parts
        node = replace(node, args=tuple(parts))
    return [*made, node]

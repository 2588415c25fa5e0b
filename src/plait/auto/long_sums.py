"""Cuts a very long product with a small result, such as a covariance, into parts that threads can share."""

from __future__ import annotations

from collections.abc import Mapping

from plait.auto.anchors import elements, guess
from plait.auto.expanding import expanded
from plait.auto.softmax import weighted_sum
from plait.auto.windows import axis_symbols
from plait.base.dtypes import FLOATS, DType, wide
from plait.base.sizes import Shape, symbols
from plait.cuda.target import Gpu
from plait.graph.indexing import Element
from plait.graph.ir import Cast, Contract, Graph, Map, Node, Operation, Reduce, Reshape, Slice, Transpose
from plait.graph.rewrites import multiply_and_sum

_PARTS = 16  # fixed, so that the number of threads changes no bit
_LONG = 8192
_SMALL_RESULT = 128 * 128  # a larger one has blocks enough
_SHORT_SIDE = 512  # up to here, blocks enough for the threads would be small, and each packs its factors anew


def split_long_sums(graph: Graph, gpu: Gpu | None) -> Graph:
    roots = [node for node in graph.nodes if isinstance(node.op, Contract) and _is_long(node)]
    if not roots:
        return graph
    quotients = [node for node in graph.nodes if node.op in (Map("divide"), Map("multiply"))]
    found = [weighted_sum(Element(node, axis_symbols(node.shape)[1])) for node in roots + quotients]
    long = set(roots) - {weighted.product for weighted in found if weighted}  # attention stays whole

    def rule(old: Node, node: Node, new: Mapping[Node, Node]) -> list[Node]:
        return _in_parts(node, _count_parts(node, gpu)) if old in long else [node]

    return expanded(graph, rule)


def _is_long(node: Node) -> bool:
    if node.dtype not in FLOATS or symbols(*node.shape, node.args[0].shape[-1]):
        return False
    size, sides = elements(node.shape), [elements(arg.shape[:-1]) for arg in node.args]
    small = size <= _SMALL_RESULT or max(sides) <= _SHORT_SIDE
    return guess(node.args[0].shape[-1]) >= _LONG and size not in sides and small


def _count_parts(node: Node, gpu: Gpu | None) -> int:
    if gpu is None or elements(node.shape) > _SMALL_RESULT:
        return _PARTS
    most = 1 << (guess(node.args[0].shape[-1]) * _PARTS // _LONG).bit_length() - 1
    return min(most, 1 << gpu.processors.bit_length())


def _in_parts(node: Node, count: int) -> list[Node]:
    """The nodes for a batch of shorter products, their sum, and the few terms that are left over."""
    made: list[Node] = []
    working = wide(node.dtype)

    def emit(op: Operation, args: tuple[Node, ...], shape: Shape, dtype: DType = working) -> Node:
        made.append(Node(op, args, shape, dtype, node.line))
        return made[-1]

    def terms(x: Node, start: int, length: int) -> Node:
        rank = len(node.shape)
        return emit(Slice((*[0] * rank, start), (1,) * (rank + 1)), (x,), (*x.shape[:-1], length))

    def parts(x: Node) -> Node:
        split = emit(Reshape(), (terms(x, 0, length * count),), (*x.shape[:-1], count, length))
        rank = len(node.shape)
        return emit(Transpose((rank, *range(rank), rank + 1)), (split,), (count, *x.shape[:-1], length))

    factors = [emit(Cast(), (arg,), arg.shape) for arg in node.args]
    length, rest = divmod(guess(factors[0].shape[-1]), count)
    partial = emit(Contract(), tuple(map(parts, factors)), (count, *node.shape))
    total = emit(Reduce("sum", (0,)), (partial,), node.shape)
    if rest:
        a, b = (terms(x, length * count, rest) for x in factors)
        total = emit(Map("add"), (total, multiply_and_sum(a, b, node.shape, working, emit)), node.shape)
    emit(Cast(), (total,), node.shape, node.dtype)
    return made

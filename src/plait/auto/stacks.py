"""Writes out a reduction across a stack of arrays, such as `np.dot(weights, np.array([a, b, c]))`.

As a loop, it would branch to another piece at each step, and compute what the pieces share once for each.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from plait.base.dtypes import HALVES
from plait.graph.ir import Cast, Concat, Constant, Graph, Map, Node, Reduce, Reshape, Slice, Transpose

_MOST_PIECES = 16  # a float32 sum may add that many without a wider total
_DEEPEST = 12  # operations between the stack and the reduction
_STEPS = {
    **{"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum", "fmax": "fmax", "fmin": "fmin"},
    **{"any": "logical_or", "all": "logical_and"},
}

Place = tuple[Node, int]
"""A value, and its axis that runs across the stack."""


def across_stacks(graph: Graph) -> dict[Node, set[Place]]:
    """The reductions that can be written out, each with the places between it and its stacks."""
    if not any(isinstance(node.op, Concat) for node in graph.nodes):
        return {}
    readers = Counter(arg for node in graph.nodes for arg in set(node.args))
    readers.update(output.node for output in graph.outputs)

    def paths(node: Node, axis: int, depth: int) -> set[Place]:
        if node.op == Concat(axis):
            return {(node, axis)} if all(piece.shape[axis] == 1 for piece in node.args) else set()
        if readers[node] > 1 or depth == _DEEPEST:  # what others read would be computed a second time
            return set()
        below = [paths(arg, own, depth + 1) for arg, own in _operands(node, axis).items()]
        return {(node, axis)}.union(*below) if any(below) else set()

    found = {}
    for node in graph.nodes:
        if isinstance(op := node.op, Reduce) and op.name in _STEPS and len(op.axes) == 1:
            count = (operand := node.args[0]).shape[op.axes[0]]
            plain = operand.dtype == node.dtype and node.dtype not in HALVES
            if plain and isinstance(count, int) and 1 < count <= _MOST_PIECES:
                found[node] = paths(operand, op.axes[0], 0)
    return {node: places for node, places in found.items() if places}


def _operands(node: Node, axis: int) -> dict[Node, int]:
    """The arguments that have this axis, and its number in each. None, unless they keep it as it is."""
    match node.op:
        case Map() | Cast():
            own = {arg: axis + len(arg.shape) - len(node.shape) for arg in node.args}
            return {arg: k for arg, k in own.items() if k >= 0 and arg.shape[k] != 1}
        case Transpose(order):
            return {node.args[0]: order[axis]}
        case Reshape():
            outer, inner = ({k: n for k, n in enumerate(x.shape) if n != 1} for x in (node, *node.args))
            if [*outer.values()] == [*inner.values()]:
                return {node.args[0]: [*inner][[*outer].index(axis)]}
    return {}


def written_out(total: Node, places: set[Place], new: Mapping[Node, Node]) -> list[Node]:
    """The nodes that replace `total`, which come last. `new` has what became of the earlier ones."""
    assert isinstance(total.op, Reduce)
    made: list[Node] = []

    def emit(node: Node) -> Node:
        made.append(node)
        return node

    def layer(node: Node, axis: int, index: int) -> Node:
        shape, rank = (*node.shape[:axis], 1, *node.shape[axis + 1 :]), len(node.shape)
        if (node, axis) not in places:
            starts = tuple(index if k == axis else 0 for k in range(rank))
            return emit(replace(node, op=Slice(starts, (1,) * rank), args=(new[node],), shape=shape))
        if isinstance(node.op, Concat):
            return new[node.args[index]]
        layers = {arg: layer(arg, own, index) for arg, own in _operands(node, axis).items()}
        return emit(replace(node, args=tuple(layers.get(arg) or new[arg] for arg in node.args), shape=shape))

    (operand,), (axis,), step = total.args, total.op.axes, Map(_STEPS[total.op.name])
    count = operand.shape[axis]
    assert isinstance(count, int)
    terms = [layer(operand, axis, index) for index in range(count)]
    if total.op.name == "sum":  # which makes a sum of negative zeros positive
        terms.insert(0, emit(replace(total, op=Constant.of(0, total.dtype), args=(), shape=())))
    result = reduce(lambda a, b: emit(replace(total, op=step, args=(a, b), shape=b.shape)), terms)
    return [*made, replace(total, op=Reshape(), args=(result,))]

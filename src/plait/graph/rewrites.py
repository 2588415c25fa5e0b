"""Rewrites that make a graph smaller and change no bit of its results.

None of them looks at a constant's value, other than to see that two operations are the same one, so
graphs that differ only in their numbers keep one structure and can share kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from plait.base.dtypes import BOOL, FLOATS, DType, wide
from plait.base.sizes import Shape, Size, Symbol, substitute
from plait.graph.ir import (
    Broadcast,
    Call,
    Cast,
    Concat,
    Constant,
    Graph,
    Input,
    Map,
    Node,
    Operation,
    Output,
    Reduce,
    Reshape,
    SizeValue,
    Slice,
    Transpose,
)


def drop_empty_pieces(node: Node) -> Node:
    if isinstance(op := node.op, Concat):
        pieces = tuple(arg for arg in node.args if arg.shape[op.axis] != 0) or node.args[:1]
        return node if pieces == node.args else replace(node, args=pieces)
    return node


def merge_views(node: Node) -> Node:
    """Two views of one kind in a row are one."""
    inner = node.args[0]
    match node.op, inner.op:
        case (Reshape(), Reshape()) | (Broadcast(), Broadcast()):
            return replace(node, args=inner.args)
        case Transpose(second), Transpose(first):
            return replace(node, op=Transpose(tuple(first[axis] for axis in second)), args=inner.args)
        case Slice(starts, steps), Slice(origins, strides):
            starts = tuple(o + start * s for o, start, s in zip(origins, starts, strides, strict=True))
            steps = tuple(step * s for step, s in zip(steps, strides, strict=True))
            return replace(node, op=Slice(starts, steps), args=inner.args)
    return node


def fold_cast(node: Node) -> Node:
    """A cast of a constant is a constant. Floats that no integer holds convert as the back end has it."""
    arg = node.args[0]
    if isinstance(node.op, Cast) and isinstance(arg.op, Constant):
        if arg.dtype in FLOATS and node.dtype.kind in "iu":
            return node
        with np.errstate(all="ignore"):
            value = np.asarray(arg.op.value(arg.dtype), arg.dtype).astype(node.dtype)
        return replace(node, op=Constant.of(value, node.dtype), args=())
    return node


def skip_identity(node: Node) -> Node:
    arg = node.args[0] if node.args else node
    match node.op:
        case Cast() | Reshape() | Broadcast() | Concat():
            same = len(node.args) == 1
        case Transpose(order):
            same = order == tuple(range(len(order)))
        case Slice(starts, steps):
            same = all(start == 0 for start in starts) and all(step == 1 for step in steps)
        case _:
            same = False
    return arg if same and arg.shape == node.shape and arg.dtype == node.dtype else node


_LOCAL: dict[type, tuple[Callable[[Node], Node], ...]] = {
    Concat: (drop_empty_pieces, skip_identity),
    Cast: (fold_cast, skip_identity),
    **dict.fromkeys((Reshape, Transpose, Slice, Broadcast), (merge_views, skip_identity)),
}
"""For each kind of operation, its rewrites in order. Each sees arguments that are already simplified."""


def _identity(node: Node) -> Hashable:
    """What makes two nodes the same subexpression. Equal constants count as one, and stay two nodes."""
    args = [(arg.op, arg.dtype) if type(arg.op) is Constant else arg for arg in node.args]
    return node.op, node.shape, node.dtype, *args


def _live(nodes: Sequence[Node], outputs: Sequence[Output]) -> tuple[Node, ...]:
    live = {output.node for output in outputs}
    for node in reversed(nodes):
        if node in live:
            live.update(node.args)
    return tuple(node for node in nodes if node in live or type(node.op) is Input)


def simplify(graph: Graph, new: dict[Node, Node] | None = None) -> Graph:
    """The graph after local rewrites, without common subexpressions and dead nodes, in linear time.

    Inputs and outputs keep their places. An output that is an input, or the same node as an earlier
    output, becomes a copy. `new` is filled with what became of each node.
    """
    new = {} if new is None else new
    kept: dict[Hashable, Node] = {}
    for old in graph.nodes:
        args = tuple([new[arg] for arg in old.args])
        node = old if args == old.args else Node(old.op, args, old.shape, old.dtype, old.line)
        for rewrite in _LOCAL.get(type(node.op), ()):
            node = rewrite(node)
        new[old] = kept.setdefault(node if type(node.op) in (Input, Constant) else _identity(node), node)
    nodes, outputs, taken = list(kept.values()), [], set(graph.inputs)
    for output in graph.outputs:
        if (node := new[output.node]) in taken:
            nodes.append(node := Node(Cast(), (node,), node.shape, node.dtype, output.node.line))
        taken.add(node)
        outputs.append(replace(output, node=node))
    return Graph(graph.inputs, _live(nodes, outputs), tuple(outputs))


def bypass(graph: Graph, equals: Mapping[Node, Node]) -> Graph:
    """The graph in which the users of some nodes use earlier ones of the same value."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = (
            new[equals[node]] if node in equals else replace(node, args=tuple(new[a] for a in node.args))
        )
    return replace(graph.rebuilt(new), nodes=tuple(dict.fromkeys(new.values())))


def multiply_and_sum(
    a: Node,
    b: Node,
    shape: Shape,
    dtype: DType,
    emit: Callable[[Operation, tuple[Node, ...], Shape, DType], Node],
) -> Node:
    """A `Contract` written out in ordinary operations, which `emit` makes."""
    working = wide(dtype)
    factors = tuple(x if working == x.dtype else emit(Cast(), (x,), x.shape, working) for x in (a, b))
    terms = emit(Map("multiply"), factors, (*shape, a.shape[-1]), working)
    total = emit(Reduce("any" if dtype == BOOL else "sum", (len(shape),)), (terms,), shape, working)
    return total if working == dtype else emit(Cast(), (total,), shape, dtype)


def substitute_sizes(graph: Graph, values: Mapping[Symbol, Size]) -> Graph:
    """The same nodes, with `values` in the place of symbols."""

    def sizes(shape: Shape) -> Shape:
        return tuple([substitute(size, values) for size in shape])

    new: dict[Node, Node] = {}
    for node in graph.nodes:
        match op := node.op:
            case Input(strides):
                op = Input(sizes(strides))
            case SizeValue(size):
                op = SizeValue(substitute(size, values))
            case Slice(starts, steps):
                op = Slice(sizes(starts), sizes(steps))
            case Call(_, results):
                op = replace(op, results=tuple((sizes(shape), dtype) for shape, dtype in results))
        new[node] = Node(op, tuple(new[arg] for arg in node.args), sizes(node.shape), node.dtype, node.line)
    graph = graph.rebuilt(new)
    outputs = [replace(out, strides=out.strides and sizes(out.strides)) for out in graph.outputs]
    return replace(graph, outputs=tuple(outputs))

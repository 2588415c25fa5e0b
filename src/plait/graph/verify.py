"""Checks that a graph is well formed. Kernels check no bounds, so their safety rests on these rules."""

from __future__ import annotations

from plait.base.dtypes import F32, HALVES, I64, SHORT_NAMES
from plait.base.sizes import Shape, Size, product
from plait.graph.ir import (
    Broadcast,
    Call,
    Cast,
    Concat,
    Contract,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Reduce,
    Reshape,
    Scan,
    Slice,
    Transpose,
)
from plait.graph.ops import OPS
from plait.graph.printer import format_type, op_name
from plait.graph.reductions import REDUCTIONS, SCANS
from plait.loops.verify import MalformedError, require


def verify_graph(graph: Graph) -> None:
    seen: set[Node] = set()
    for node in graph.nodes:
        require(seen.issuperset(node.args), "a node comes before its argument")
        if node.dtype not in SHORT_NAMES or not _fits(node):
            operands = ", ".join(map(format_type, node.args))
            raise MalformedError(f"{op_name(node)}({operands}) cannot give {node.dtype}{list(node.shape)}")
        seen.add(node)
    require(set(graph.inputs) == {n for n in seen if isinstance(n.op, Input)}, "the inputs are not listed")
    results = {output.node for output in graph.outputs}
    require(len(results) == len(graph.outputs) and results <= seen - set(graph.inputs), "a bad output")
    for output in graph.outputs:
        require(sorted(output.order) == list(range(len(output.node.shape))), "a bad output order")


def _may_equal(a: Size, b: Size) -> bool:
    """Symbolic sizes that differ are equal by an assumption, which the tracer checks at each call."""
    return a == b or not (isinstance(a, int) and isinstance(b, int))


def _same(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(_may_equal, a, b))


def _stretches(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(a == 1 or _may_equal(a, b) for a, b in pairs)


def _fits(node: Node) -> bool:
    shape = node.shape
    match node.op, node.args:
        case Input(strides), ():
            return len(strides) == len(shape)
        case Call(_, results, index), _:
            return _same(results[index][0], shape) and results[index][1] == node.dtype
        case _, ():
            return shape == ()
        case Map(name), args:
            return name in OPS and all(_stretches(arg.shape, shape) for arg in args)
        case Cast(), (arg,):
            return _same(arg.shape, shape)
        case Reduce(name, axes, result), (arg,):
            kept = tuple(1 if axis in axes else n for axis, n in enumerate(arg.shape))
            dropped = tuple(n for axis, n in enumerate(arg.shape) if axis not in axes)
            dtype = I64 if result == REDUCTIONS[name].integer_result else arg.dtype
            return (
                len(dropped) < len(kept)
                and node.dtype == dtype
                and (_same(shape, kept) or _same(shape, dropped))
            )
        case Contract(softmax), (a, b):
            ranks = len(a.shape) == len(b.shape) == len(shape) + 1
            stretch = all(_stretches(arg.shape[:-1], shape) for arg in (a, b))
            result = b.dtype == node.dtype or (b.dtype in HALVES and node.dtype == F32)
            dtypes = result and (a.dtype == b.dtype or softmax is not None)
            return ranks and stretch and dtypes and _may_equal(a.shape[-1], b.shape[-1])
        case Gather(axes), (table, *indices):
            return (
                table.dtype == node.dtype
                and (len(axes), axes.count(None)) == (len(table.shape), len(indices))
                and all(arg.dtype == I64 and _stretches(arg.shape, shape) for arg in indices)
                and all(
                    n != 0 if k is None else _may_equal(n, shape[k])
                    for k, n in zip(axes, table.shape, strict=True)
                )
            )
        case _, args if any(arg.dtype != node.dtype for arg in args):
            return False
        case Scan(name, axis), (arg,):
            return name in SCANS and 0 <= axis < len(shape) and _same(arg.shape, shape)
        case Broadcast(), (arg,):
            return _stretches(arg.shape, shape)
        case Reshape(), (arg,):
            return _may_equal(product(arg.shape), product(shape))
        case Transpose(order), (arg,):
            return sorted(order) == list(range(len(arg.shape))) and _same(
                tuple(arg.shape[a] for a in order), shape
            )
        case Slice(starts, steps), (arg,):
            return 0 in shape or all(
                not (isinstance(end, int) and isinstance(extent, int)) or 0 <= end < extent
                for start, step, n, extent in zip(starts, steps, shape, arg.shape, strict=True)
                for end in (start, start + step * (n - 1))
            )
        case Concat(axis), args:
            length = sum(arg.shape[axis] for arg in args)
            return all(_same((*arg.shape[:axis], length, *arg.shape[axis + 1 :]), shape) for arg in args)
    return False

"""Reading a table at indices that are data, and checking their bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from plait.base.dtypes import BOOL, I64, U64
from plait.base.sizes import Shape, Size, at_most
from plait.graph import ir
from plait.graph.ir import Node
from plait.graph.ranges import integer_range
from plait.trace.binding import Check
from plait.trace.dispatch import refuse
from plait.trace.elementwise import apply, fill

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


def require_whole_graph(tracer: Tracer, what: str) -> None:
    """Tile kernels and hand schedules have only the operations that any schedule can take."""
    if not tracer.whole_graph:
        raise refuse(
            f"{what} has no form in a Fusion, nor on a kernel's tiles",
            "Do it in a function under plait.fuse. In a kernel, use pl.gather, pl.scatter or pl.for_loop.",
        )


def size_node(tracer: Tracer, size: Size) -> Node:
    return tracer.emit(ir.SizeValue(size), (), (), I64)


def forbid(tracer: Tracer, failed: Node, problem: str, kind: type[Exception]) -> None:
    """Have the call raise if any element of a bool is true."""
    if all(tracer.assume.at_most(1, extent) for extent in failed.shape):
        if failed.shape:
            failed = tracer.emit(ir.Reduce("any", tuple(range(len(failed.shape)))), (failed,), (), BOOL)
        tracer.checks.append(Check(failed, problem, tracer.line, kind))


def outside(tracer: Tracer, index: Node, extent: Size) -> Node:
    """Unsigned, a negative index is beyond the end too."""
    ends = tracer.cast(size_node(tracer, extent), U64), tracer.cast(index, U64)
    return apply(tracer, "less_equal", *ends, dtype=BOOL)


def position(tracer: Tracer, index: Node, extent: Size, axis: int, *, checked: bool = True) -> Node:
    """An index counted from the start. What its range makes needless is left out."""
    index = tracer.cast(index, I64)
    low, high = integer_range(index)
    if low < 0:
        negative = apply(tracer, "less", index, tracer.node(0, I64), dtype=BOOL)
        index = apply(
            tracer, "where", negative, apply(tracer, "add", index, size_node(tracer, extent)), index
        )
    if checked and not at_most(max(high + 1, -low), extent):
        problem = f"an index is out of bounds for axis {axis} with size {extent}"
        forbid(tracer, outside(tracer, index, extent), problem, IndexError)
    return index


def gathered(tracer: Tracer, table: Node, axes: Sequence[int | Node], shape: Shape) -> Node:
    """Each axis of the table follows one of the result, or an int64 index that broadcasts to it."""
    require_whole_graph(tracer, "indexing with an array")
    indexed = [n for axis, n in zip(axes, table.shape, strict=True) if isinstance(axis, Node)]
    if 0 in shape or not all(tracer.assume.at_most(1, extent) for extent in indexed):
        return fill(tracer, tracer.node(0, table.dtype), shape)  # if it has elements, a check fails
    op = ir.Gather(tuple(None if isinstance(axis, Node) else axis for axis in axes))
    return tracer.emit(op, (table, *[axis for axis in axes if isinstance(axis, Node)]), shape, table.dtype)


def followed_by(tracer: Tracer, node: Node, count: int) -> Node:
    """With `count` more axes of extent 1 at its end."""
    if not count or not node.shape:
        return node
    return tracer.emit(ir.Reshape(), (node,), (*node.shape, *[1] * count), node.dtype)

"""Cuts a long cumulative operation with few rows into blocks, so that a GPU's threads all have one."""

from __future__ import annotations

from plait.auto.anchors import elements, guess
from plait.auto.expanding import expanded
from plait.base.dtypes import FLOATS, DType, wide
from plait.base.sizes import Size, cdiv
from plait.cuda.target import Gpu
from plait.graph.ir import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Graph,
    Map,
    Node,
    Operation,
    Reshape,
    Scan,
    Slice,
)
from plait.graph.reductions import SCANS
from plait.loops.expr import const

_BLOCK = 256
_ROWS = 128  # for each processor: fewer threads cannot keep the memory busy


def split_long_scans(graph: Graph, gpu: Gpu) -> Graph:
    if not any(_is_long(node, gpu) for node in graph.nodes):
        return graph
    return expanded(graph, lambda old, node, new: _in_blocks(node, gpu))


def _is_long(node: Node, gpu: Gpu) -> bool:
    """A block of a product of floats might overflow where the whole does not."""
    if not isinstance(node.op, Scan) or (node.op.name == "multiply" and node.dtype in FLOATS):
        return False
    length = guess(node.shape[node.op.axis])
    return length > 4 * _BLOCK and 0 < elements(node.shape) // length < _ROWS * gpu.processors


def _in_blocks(node: Node, gpu: Gpu) -> list[Node]:
    """Each block is scanned alone, and then joined to the running total of the blocks before it."""
    if not _is_long(node, gpu):
        return [node]
    assert isinstance(node.op, Scan)
    name, axis, made = node.op.name, node.op.axis, list[Node]()
    before, length, after = node.shape[:axis], node.shape[axis], node.shape[axis + 1 :]
    working, blocks = wide(node.dtype), cdiv(length, _BLOCK)

    def emit(op: Operation, args: tuple[Node, ...], *middle: Size, dtype: DType = working) -> Node:
        made.extend(_in_blocks(Node(op, args, (*before, *middle, *after), dtype, node.line), gpu))
        return made[-1]

    def part(x: Node, starts: tuple[Size, ...], *middle: Size) -> Node:
        starts = (*[0] * len(before), *starts, *[0] * len(after))
        return emit(Slice(starts, (1,) * len(starts)), (x,), *middle)

    start = Constant.of(const(SCANS[name](working), working).value, working)
    made.append(neutral := Node(start, (), (), working, node.line))
    padding = emit(Broadcast(), (neutral,), blocks * _BLOCK - length)
    padded = emit(Concat(axis), (emit(Cast(), node.args, length), padding), blocks * _BLOCK)
    own = emit(Scan(name, axis + 1), (emit(Reshape(), (padded,), blocks, _BLOCK),), blocks, _BLOCK)
    totals = emit(Broadcast(), (neutral,), 1, 1), part(own, (0, _BLOCK - 1), blocks - 1, 1)
    earlier = emit(Scan(name, axis), (emit(Concat(axis), totals, blocks, 1),), blocks, 1)
    joined = emit(Reshape(), (emit(Map(name), (earlier, own), blocks, _BLOCK),), blocks * _BLOCK)
    emit(Cast(), (part(joined, (0,), length),), length, dtype=node.dtype)
    return made

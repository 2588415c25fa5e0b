"""The pure steps between two effects are a fusion over small constant shapes, scheduled like any other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from plait.auto.anchors import choose_anchors
from plait.auto.heuristics import auto_schedule
from plait.auto.rewrites import rewrite_for_speed
from plait.auto.segment import segment
from plait.base.dag import postorder
from plait.base.sizes import Size, dense_strides, product
from plait.cuda.target import Gpu
from plait.graph.ir import Graph, Input, Node, Output, Reduce
from plait.graph.rewrites import simplify
from plait.loops.expr import Buffer, Expr, Load, rewrite
from plait.loops.ir import (
    Allocate,
    Array,
    Block,
    For,
    Statement,
    Window,
    is_block,
    map_blocks,
    map_expressions,
)
from plait.loops.passes import run_passes
from plait.loops.substitute import relocate
from plait.runtime.targets import Machine
from plait.schedule.lower import lower
from plait.schedule.schedule import Scheduler
from plait.tiles.elements import for_all_threads


def compute(results: Mapping[Node, Array], stored: Mapping[Node, Window], target: Machine) -> Statement:
    """One statement that puts each value in its array. A leaf that is not `stored` is an `arange`."""
    copies: dict[Node, Node] = {}
    for node in postorder(results, lambda node: () if node in stored else node.args):
        op = Input(stored[node].strides) if node in stored else node.op
        copies[node] = replace(
            node, op=op, args=() if node in stored else tuple(map(copies.__getitem__, node.args))
        )
    leaves = [node for node, copy in copies.items() if isinstance(copy.op, Input)]
    outputs = []
    for node, array in results.items():
        strides = None if array.strides == dense_strides(array.shape) else array.strides
        outputs.append(Output(copies[node], tuple(range(len(node.shape))), strides))
    graph = Graph(tuple(copies[node] for node in leaves), tuple(copies.values()), tuple(outputs))
    graph = rewrite_for_speed(simplify(graph))

    places: dict[Node, tuple[Buffer, Size]] = {}
    for node, copy in zip(leaves, graph.inputs, strict=True):
        if node in stored:
            places[copy] = stored[node].array.buffer, stored[node].offset
    for array, output in zip(results.values(), graph.outputs, strict=True):
        places[output.node] = array.buffer, array.offset
    between: list[Buffer] = []
    body: list[Statement] = []
    if isinstance(target, Gpu):
        parts = [(_for_a_block(graph), (*graph.inputs, *[output.node for output in graph.outputs]))]
    else:
        parts = [
            (auto_schedule(part.fusion, target, pipelined=False), (*part.inputs, *part.outputs))
            for part in segment(graph)
        ]
    for schedule, arrays in parts:
        for node in arrays[len(schedule.flow.graph.inputs) :]:
            if node not in places:
                between.append(Buffer("between", node.dtype, "local", product(node.shape)))
                places[node] = between[-1], 0
        kernel = lower(schedule.flow)
        arguments = list(zip(kernel.buffers, arrays, strict=True))
        ranges = {buffer for buffer, node in arguments if node not in places}
        kernel = replace(kernel, body=_within_a_program(kernel.body, ranges, {}))
        kernel = (
            replace(kernel, body=for_all_threads(kernel.body))
            if isinstance(target, Gpu)
            else run_passes(kernel)
        )
        body += relocate(kernel.body, {buffer: places[node] for buffer, node in arguments if node in places})
    return Allocate(tuple(between), tuple(body), next(iter(results)).line)


def _for_a_block(graph: Graph) -> Scheduler:
    """Each stored value is a nest of its own, for which the back end chooses a layout."""
    anchors, outputs = choose_anchors(graph, store_cost=1), {output.node for output in graph.outputs}
    schedule = Scheduler(graph)
    for node in graph.nodes:
        if isinstance(node.op, Reduce):  # its state is then a whole tile
            kept = [axis for axis in range(len(node.args[0].shape)) if axis not in node.op.axes]
            if schedule[node].siblings[0] is schedule[node]:
                schedule[node].reorder([*node.op.axes, *kept])
        elif node.args and node not in anchors and node not in outputs:
            schedule[node].recompute()
    return schedule


def _within_a_program(block: Block, ranges: set[Buffer], done: dict[Expr, Expr]) -> Block:
    """One thread runs it all, and an element of an `arange` is its own index."""

    def rule(expr: Expr) -> Expr:
        return expr.args[0] if isinstance(expr, Load) and expr.buffer in ranges else expr

    result = []
    for statement in block:
        statement = map_blocks(statement, lambda inner: _within_a_program(inner, ranges, done))
        if isinstance(statement, For) and is_block(statement.kind):
            statement = replace(statement, kind="serial")
        result.append(map_expressions(statement, lambda expr: rewrite(expr, rule, done)))
    return tuple(result)

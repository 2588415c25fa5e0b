"""`explain`: the kernels, why the graph was cut there, their schedules, and the bytes that they move."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from textwrap import indent

from plait.auto.segment import Segment
from plait.base.sizes import Size, product
from plait.compiler.backend import choose_schedule
from plait.compiler.script import format_script
from plait.graph.ir import Call, Graph, Input, Library, Node, View, call_of
from plait.graph.printer import format_graph
from plait.library.fusions import is_product, library_kernel
from plait.runtime.targets import Machine


def explain(graph: Graph, segments: Sequence[Segment], target: Machine) -> str:
    work = [
        node
        for node in graph.nodes
        if (node.args or isinstance(node.op, Call)) and not isinstance(node.op, View)
    ]
    fused = sum(_moved(part.fusion) for part in segments)
    apart = sum(_bytes(array) for node in work for array in {node, *node.args} if array.shape)
    calls = [
        part for part in segments if (call := call_of(part.fusion)) and isinstance(call.routine, Library)
    ]
    steps = _count(
        len(segments) - len(calls), "kernel"
    ) + f" and {_count(len(calls), 'library call')}" * bool(calls)
    lines = [
        f"{_count(len(work), 'operation')} in {steps} for {target.name}",
        f"{_format_bytes(fused)} moved; one operation at a time would move {_format_bytes(apart)}",
    ]
    numbers = count()
    for place, part in enumerate(segments):
        fusion = part.fusion
        sources = dict.fromkeys(str(node.line) for node in fusion.nodes if node.args and node.line)
        name = "library call" if part in calls else f"kernel{next(numbers)}"
        lines += ["", name + (f", from {', '.join(sources)}" if sources else "")]
        if place:
            lines.append(f"  cut because {part.reason}")
        read, written = sum(map(_bytes, fusion.inputs)), sum(_bytes(out.node) for out in fusion.outputs)
        lines.append(f"  reads {_format_bytes(read)}, writes {_format_bytes(written)}")
        lines.append(indent(_method(fusion, target), "  "))
    return "\n".join(lines)


def _method(fusion: Graph, target: Machine) -> str:
    if (call := call_of(fusion)) is not None:
        routine = call.routine
        return (
            f"{routine.name}: {routine.reason}"
            if isinstance(routine, Library)
            else f"the kernel {routine.name}"
        )
    if is_product(fusion):
        kernel = library_kernel(fusion)
        return f"{kernel.describe(kernel.blocking(target))}\n{format_graph(fusion)}"
    return format_script(fusion, choose_schedule(fusion, target).steps)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _bytes(node: Node) -> Size:
    strides = node.op.strides if isinstance(node.op, Input) else (1,) * len(node.shape)
    extents = (n for n, stride in zip(node.shape, strides, strict=True) if stride != 0 or n == 0)
    return product(extents) * node.dtype.itemsize


def _moved(fusion: Graph) -> Size:
    return sum(map(_bytes, (*fusion.inputs, *[output.node for output in fusion.outputs])))


def _format_bytes(size: Size) -> str:
    return f"{size:,} bytes" if isinstance(size, int) else f"{size} bytes"

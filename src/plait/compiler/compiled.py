"""Compiles a whole graph: cuts it, finds code for each fusion, and plans the memory between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from plait.auto.rewrites import rewrite_for_speed
from plait.auto.segment import Segment, segment
from plait.base.sizes import Shape, Size
from plait.compiler.explain import explain
from plait.compiler.kernels import Code, History, code_for, process_history, scheduled_code
from plait.cpu import codegen, jit
from plait.cpu.target import Target
from plait.graph.ir import Graph, Node, free_symbols
from plait.graph.printer import format_graph
from plait.graph.verify import verify_graph
from plait.loops.printer import format_kernel
from plait.runtime.plan import Allocation, Launch, Plan
from plait.schedule.schedule import Step

STAGES = ("graph", "loops", "llvm", "asm")


class Kernel:
    """One generated kernel of a program."""

    def __init__(self, name: str, code: Code, sizes: tuple[Size, ...]) -> None:
        self.name, self._code, self._sizes = name, code, sizes

    def __repr__(self) -> str:
        return f"<plait kernel {self.name}>"

    def source(self, stage: str) -> str:
        """Its text at one stage of compilation: "graph", "loops", "llvm" or "asm"."""
        _check_stage(stage)
        code = self._code
        pairs = zip(free_symbols(code.fusion), self._sizes, strict=False)
        given = "".join(f", {symbol} = {size}" for symbol, size in pairs if size != symbol.size)
        if stage in ("graph", "loops"):
            text = format_graph(code.fusion) if stage == "graph" else format_kernel(code.loops)
            return f"# {self.name}{given}\n{text}"
        text = codegen.emit(code.loops, code.target)
        return f"; {self.name}{given}\n{text}" if stage == "llvm" else jit.assembly(text, code.target)


@dataclass(frozen=True)
class Compiled:
    graph: Graph
    target: Target
    segments: tuple[Segment, ...]
    kernels: tuple[Kernel, ...]
    plan: Plan

    def source(self, stage: str) -> str:
        _check_stage(stage)
        if stage == "graph":
            return format_graph(self.graph)
        return "\n\n".join(kernel.source(stage) for kernel in self.kernels)

    def explain(self) -> str:
        return explain(self.graph, self.segments, self.target)


def _check_stage(stage: str) -> None:
    if stage not in STAGES:
        raise ValueError(f"there is no stage {stage!r}: choose from {', '.join(map(repr, STAGES))}")


def compile_graph(graph: Graph, target: Target, *, alone: bool = False) -> Compiled:
    """With `alone`, no kernel is generalised from earlier calls, so that equal graphs give equal text."""
    verify_graph(graph)
    graph = rewrite_for_speed(graph)
    history = History() if alone else process_history
    segments = segment(graph)
    slots = {node: k for k, node in enumerate(graph.inputs)}
    orders = {output.node: output.order for output in graph.outputs}
    allocations: list[Allocation] = []

    def slot(node: Node) -> int:
        if node not in slots:
            slots[node] = len(slots)
            allocations.append(
                Allocation(node.shape, node.dtype, orders.get(node, tuple(range(len(node.shape)))))
            )
        return slots[node]

    kernels, launches = [], []
    for number, part in enumerate(segments):
        orders.update(zip(part.outputs, [output.order for output in part.fusion.outputs], strict=True))
        code, sizes = code_for(part.fusion, target, history)
        kernels.append(Kernel(f"kernel{number}", code, sizes))
        launches.append(Launch(code.loaded, tuple(map(slot, (*part.inputs, *part.outputs))), sizes))
    outputs = tuple(slot(output.node) for output in graph.outputs)
    plan = Plan(len(graph.inputs), tuple(allocations), tuple(launches), outputs)
    return Compiled(graph, target, tuple(segments), tuple(kernels), plan)


def compile_schedule(
    fusion: Graph, steps: tuple[Step, ...], target: Target, strides: Mapping[Node, Shape]
) -> Compiled:
    """One kernel, scheduled by these calls. `strides` are for inputs that are not packed: 1s and symbols."""
    verify_graph(fusion)
    code = scheduled_code(fusion, steps, target, strides)
    extra = [size for each in strides.values() for size in each if size != 1]
    sizes = (*[symbol.size for symbol in free_symbols(fusion)], *extra)
    results = tuple(Allocation(out.node.shape, out.node.dtype, out.order) for out in fusion.outputs)
    slots = tuple(range(len(fusion.inputs) + len(results)))
    plan = Plan(
        len(fusion.inputs), results, (Launch(code.loaded, slots, sizes),), slots[len(fusion.inputs) :]
    )
    return Compiled(fusion, target, (), (Kernel("kernel0", code, sizes),), plan)

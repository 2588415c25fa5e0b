"""Compiles a whole graph: cuts it, finds code for each fusion, and plans the memory between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat

from plait.auto.in_place import Region
from plait.auto.partition import Partition, partition
from plait.auto.segment import Segment
from plait.base.sizes import Shape
from plait.compiler.explain import explain
from plait.compiler.generated import Kernel, check_stage
from plait.compiler.kernels import History, code_for, foresee, process_history, scheduled_code
from plait.compiler.stores import place_stores
from plait.compiler.tiles import scatter_code
from plait.cuda.target import Gpu
from plait.graph.ir import Graph, Input, Library, Native, Node, call_of, free_symbols, strides_of
from plait.graph.printer import format_graph
from plait.graph.stores import Store
from plait.graph.verify import verify_graph
from plait.runtime.plan import Allocation, Launch, LibraryCall, Operand, Plan
from plait.runtime.targets import Machine
from plait.schedule.schedule import Step

_MANY_STEPS = 8


@dataclass(frozen=True)
class Compiled:
    graph: Graph
    target: Machine
    segments: tuple[Segment, ...]
    kernels: tuple[Kernel, ...]
    plan: Plan

    def source(self, stage: str) -> str:
        check_stage(stage, self.target)
        if stage == "graph":
            return format_graph(self.graph)
        return "\n\n".join(kernel.source(stage) for kernel in self.kernels)

    def explain(self) -> str:
        return explain(self.graph, self.segments, self.target)


def compile_graph(
    graph: Graph, target: Machine, *, alone: bool = False, stores: Sequence[Store] = (), overlap: bool = False
) -> Compiled:
    """With `alone`, no kernel is generalised from earlier calls, so that equal graphs give equal text.

    For an output that is among `stores`, the plan gives the input. With `overlap`, that may share its memory
    with other inputs.
    """
    verify_graph(graph)
    parts = partition(graph, target if isinstance(target, Gpu) else None)
    parts, regions = place_stores(parts, stores, overlap, isinstance(target, Gpu))
    history = History() if alone else process_history
    if len(parts.steps) > _MANY_STEPS:
        foresee((part.fusion for part in parts.steps if not call_of(part.fusion)), target, history)
    memory = _Memory(parts, regions)
    kernels: list[Kernel] = []
    steps: list[Launch | LibraryCall] = []
    for part in parts.steps:
        fusion, call = part.fusion, call_of(part.fusion)
        if call is not None and isinstance(call.routine, Library):
            reads = zip(part.inputs, part.offsets, fusion.inputs, strict=True)
            views = [Operand(memory.slot(node), offset, x.shape, strides_of(x)) for node, offset, x in reads]
            steps.append(
                LibraryCall(call.routine.name, call.routine.function, tuple(views), memory.results(part))
            )
            continue
        if call is not None and not isinstance(call.routine, Library):
            results = [replace(out.node, op=Input(out.placement), args=()) for out in fusion.outputs]
            build = (
                call.routine.build
                if isinstance(call.routine, Native)
                else partial(scatter_code, call.routine)
            )
            code, sizes = build((*fusion.inputs, *results), target)
        else:
            code, sizes = code_for(fusion, target, history)
        kernels.append(Kernel(f"kernel{len(kernels)}", code, sizes, fusion if call else None))
        given = part.inputs[: len(fusion.inputs)]
        slots, offsets = (*map(memory.slot, given), *memory.results(part)), []
        for node, offset in zip((*given, *part.outputs), chain(part.offsets, repeat(0)), strict=False):
            offsets.append((offset + (regions[node].offset if node in regions else 0)) * node.dtype.itemsize)
        steps.append(Launch(code.loaded, slots, sizes, tuple(offsets), long=call is not None))
    outputs = tuple(map(memory.slot, parts.outputs))
    plan = Plan(len(parts.inputs), tuple(memory.allocations), tuple(steps), outputs)
    return Compiled(parts.graph, target, parts.steps, tuple(kernels), plan)


class _Memory:
    """Gives each array of a plan its slot."""

    def __init__(self, parts: Partition, regions: Mapping[Node, Region]) -> None:
        self.slots = {node: k for k, node in enumerate(parts.inputs)}
        self.first, self.orders = len(self.slots), parts.orders
        self.slots |= {node: self.slots[region.input] for node, region in regions.items()}
        self.allocations: list[Allocation] = []

    def slot(self, node: Node, order: tuple[int, ...] | None = None, zeroed: bool = False) -> int:
        if node not in self.slots:
            self.slots[node] = self.first + len(self.allocations)
            order = self.orders.get(node) or order or tuple(range(len(node.shape)))
            self.allocations.append(Allocation(node.shape, node.dtype, order, zeroed))
        return self.slots[node]

    def results(self, part: Segment) -> tuple[int, ...]:
        call = call_of(part.fusion)
        for k, start in zip(call.updated, part.inputs[len(part.offsets) :], strict=True) if call else ():
            self.slots[part.outputs[k]] = self.slot(start)
        zeroed = call is not None and isinstance(call.routine, Native)
        pairs = zip(part.outputs, part.fusion.outputs, strict=True)
        return tuple(self.slot(node, output.order, zeroed) for node, output in pairs)


def compile_schedule(
    fusion: Graph, steps: tuple[Step, ...], target: Machine, strides: Mapping[Node, Shape]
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

"""From a schedule to a thread program: the same lowering, as each thread of a GPU runs it.

Every thread runs every serial loop. A block or thread loop becomes a digit of the thread's own number, and
where it is shorter than that digit, one more predicate. A stage that lacks or reduces a kind has its value
in all threads along it, of which the first stores what others must see.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from plait.base.dtypes import DType
from plait.base.sizes import Shape, Size, at_most, cdiv, modulo
from plait.cuda.collectives import all_reduce
from plait.cuda.ir import Scope, ThreadProgram
from plait.graph.ir import Node
from plait.graph.reductions import SHORT_CHAIN, Reduction
from plait.loops.expr import Buffer, Memory, index, load
from plait.loops.ir import (
    Accumulate,
    Allocate,
    Barrier,
    Block,
    Fold,
    For,
    Kernel,
    Kind,
    Pipeline,
    State,
    Statement,
    Store,
    allocate,
    walk,
)
from plait.loops.nests import repeat
from plait.loops.passes.bound import guarded
from plait.loops.substitute import live, substitute
from plait.pipeline import inline_iterations, run_pipelines
from plait.pipeline.rings import Ring
from plait.schedule.axes import is_fixed, loop_variable
from plait.schedule.flow import Flow
from plait.schedule.launch import BLOCK_KINDS, THREAD_KINDS, Launch
from plait.schedule.lower import Lowering, as_lowered, extent_of, offset_of
from plait.schedule.sorting import Loop, Tree, sort_stages
from plait.schedule.storage import Memories
from plait.schedule.unrolling import prepare_unrolling

_EXACT_COUNT = 1 << 24  # in float32


def lower_to_threads(flow: Flow, strides: Mapping[Node, Shape] = MappingProxyType({})) -> ThreadProgram:
    """`strides` are as for `lower`."""
    flow = as_lowered(flow)
    lowering = _Threads(flow, sort_stages(flow)[0], strides)
    kernel, launch = lowering.kernel(), lowering.launch
    scopes = lowering.scopes()
    if any(isinstance(s, For) and s.pipeline for s in walk(kernel.body)):
        kernel = _run_pipelines(kernel, launch)
    buffers = [buffer for s in walk(kernel.body) if isinstance(s, Allocate) for buffer in s.buffers]
    scopes |= {buffer: scopes[_tile(buffer)] for buffer in buffers if _tile(buffer) in scopes}
    kernel = replace(kernel, body=prepare_unrolling(kernel.body))
    # A ring's element is written again, but by the same thread, and only after a wait.
    return ThreadProgram(kernel, launch.threads, launch.blocks, writes_once=True, scopes=scopes)


def _tile(buffer: Buffer) -> Buffer:
    return _tile(buffer.tile) if isinstance(buffer, Ring) else buffer


def _run_pipelines(kernel: Kernel, launch: Launch) -> Kernel:
    """The verifier follows one thread after another, so for it the two symbols are loops."""
    threads = For(launch.thread, launch.threads, "serial", kernel.body)
    blocks = For(launch.block, launch.blocks, "block.x", (threads,))
    kernel = inline_iterations(run_pipelines(replace(kernel, body=(blocks,))))
    bodies = [s.body for s in walk(kernel.body) if isinstance(s, For) and s.var == launch.thread]
    return replace(kernel, body=sum(bodies, ()))


class _Threads(Lowering):
    def __init__(self, flow: Flow, tree: Tree, strides: Mapping[Node, Shape]) -> None:
        super().__init__(flow, tree, strides)
        self.launch = Launch(flow, self.kinds)
        self.memories = Memories(flow, self.kinds, self.launch)
        self.counts: dict[Node, Size | None] = {}  # the most elements under a result, if the splits say
        self.serial: set[tuple[Node, int]] = set()  # loops that cannot be what they were asked to be
        self.synchronised: list[Buffer] = []  # these have their barriers already

    def scopes(self) -> dict[Buffer, Scope]:
        found = {
            buffer: kept.scope for node, kept in self.memories.of.items() for buffer in self.scratch[node]
        }
        for node in self.flow.outputs:
            found[self.arguments[node]] = (
                "thread" if node in self.scratch else self.memories.output_scope(node)
            )
        found |= dict.fromkeys(self.synchronised, "thread")
        return {buffer: scope for buffer, scope in found.items() if buffer.memory != "local"}

    def fold(self, node: Node, reduction: Reduction, dtype: DType) -> Fold:
        """As on a CPU, precision goes by how the axes were made. Threads combine in a tree, not a chain."""
        nest, launch = self.flow[node], self.launch
        reduced = [k for k, axis in enumerate(nest.axes) if axis.reduced]
        source = self.counts[nest.args[0]] if self.flow[nest.args[0]].partial else 1
        fixed = all(is_fixed(nest.axes[k].origin) for k in reduced)
        count = self.counts[node] = source * extent_of(nest, reduced) if fixed and source else None
        steps = [
            k for k in reduced if self.kinds[node][k] != "vector" and k not in launch.loops[node].values()
        ]
        chain = extent_of(nest, steps)
        if (parts := launch.number(launch.reduced(node, BLOCK_KINDS))[1]) != 1:
            chain += cdiv(parts, launch.number(launch.repeated(node, THREAD_KINDS))[1])
        exact = not reduction.settles or (count is not None and at_most(count, _EXACT_COUNT))
        return reduction.fold(dtype, not (fixed and exact and at_most(chain, SHORT_CHAIN)), tree=True)

    def pads(self, memory: Memory) -> bool:
        return memory == "local"

    def room(self, node: Node, itemsize: int) -> tuple[Memory, Size] | None:
        storage = self.memories.choose(node, itemsize)
        return None if storage is None else (storage.memory, storage.size)

    def kept(self, node: Node, position: int) -> list[int]:
        return [k for k in super().kept(node, position) if k not in self.launch.loops[node].values()]

    def in_scratch(self, node: Node, place: Shape | None = None) -> Size:
        return self.memories.offset(node, place)

    def predicates(self, node: Node, skip_reduced: bool = False) -> list[Size]:
        return super().predicates(node, skip_reduced) + self.launch.predicates(node, skip_reduced)

    def nest(self, item: Loop, scratch: list[Buffer]) -> Block:
        if self.must_be_serial(item):
            self.serial.update((node, item.depth) for node in item.stages)
        return super().nest(item, scratch)

    def must_be_serial(self, item: Loop) -> bool:
        """Lanes cannot wait for other threads, and a collective is too long to write out many times."""
        flow, launch, depth = self.flow, self.launch, item.depth
        kind = self.kinds[item.stages[0]][depth]
        for node in item.stages if kind in ("vector", "unroll") else ():
            inside = [k for k in launch.loops[node].values() if k > depth]
            if flow[node].first_reduced > depth and any(flow[node].axes[k].reduced for k in inside):
                return True
            if kind == "vector" and (inside or self.passes_through_memory(node, item)):
                return True
        return False

    def passes_through_memory(self, node: Node, item: Loop) -> bool:
        """Whether the loop reads or allocates elements of the stage that are not local."""
        storage = self.memories.of.get(node)
        if storage and storage.memory == "local":
            return False
        allocates = storage is not None and self.flow[node].store > item.depth
        return allocates or any(consumer in item.stages for consumer in self.flow.consumers(node))

    def loop(self, node: Node, depth: int, body: Block, pipeline: Pipeline | None = None) -> Block:
        extent, kind = self.flow[node].axes[depth].extent, self.kinds[node][depth]
        var = loop_variable(depth, extent)
        if self.launch.loops[node].get(kind) == depth:
            return substitute(body, {var: self.launch.index(kind)})
        if "." in kind or (node, depth) in self.serial:
            kind = "serial"
        return body if extent == 1 else live(For(var, extent, kind, body, None, pipeline))

    def start(self, siblings: tuple[Node, ...]) -> Block:
        """Idle threads take part in the collectives, so their accumulators are neutral too."""
        return self.around(siblings[0], sum(map(self.initialise, siblings), ()), padding=True)

    def end(self, siblings: tuple[Node, ...]) -> Block:
        launch, node = self.launch, siblings[0]
        leaders = [sibling for sibling in siblings if self.accumulators[sibling]]
        body = self.across_threads(leaders, launch.reduced(node, THREAD_KINDS))
        if launch.reduced(node, BLOCK_KINDS):
            body += self.across_blocks(leaders)
        return body + super().end(siblings)

    def across_threads(self, leaders: list[Node], kinds: list[Kind]) -> Block:
        """Reductions that share a nest are one collective, with all their states side by side."""
        if not kinds:
            return ()
        buffers = tuple(buffer for node in leaders for buffer in self.accumulators[node])
        digits = [(self.launch.digits[kind].stride, self.launch.digits[kind].extent) for kind in kinds]
        fold = _together([self.folds[node] for node in leaders])
        body = all_reduce(fold, buffers, buffers[0].size or 0, digits, self.launch.threads)
        return (Allocate((), body, leaders[0].line),)  # one statement, which pipelining moves as a whole

    def across_blocks(self, leaders: list[Node]) -> Block:
        """Each block publishes its state. Then the threads that have the same one share the reading.

        In a loop, it publishes in two places by turns. Nobody is back at one before all have passed the
        barrier of the other, so one barrier an iteration is enough, where an analysis would put two.
        """
        launch, node, line = self.launch, leaders[0], leaders[0].line
        helpers, blocks = launch.repeated(node, THREAD_KINDS), launch.reduced(node, BLOCK_KINDS)
        (helper, helping), (part, parts) = launch.number(helpers), launch.number(blocks)
        column, columns = launch.number(kind for kind in THREAD_KINDS if kind not in helpers)
        team = launch.number(kind for kind in BLOCK_KINDS if kind not in blocks)[0]
        count = self.accumulators[node][0].size or 0
        nest, size = self.flow[node], launch.blocks * count * columns
        iteration = offset_of(nest, [k for k in self.kept(node, 0) if k < nest.first_reduced])
        published = {
            buffer: Buffer(f"{buffer.name}_all", buffer.dtype, "global", size * (1 if iteration == 0 else 2))
            for leader in leaders
            for buffer in self.accumulators[leader]
        }
        self.synchronised += published.values()

        def place(of: Size, element: Size) -> Size:
            return modulo(iteration, 2) * size + ((team * count + element) * parts + of) * columns + column

        def publish(element: Size) -> Block:
            at = index(place(part, element))
            stores = tuple(
                Store(b, at, load(own, index(element)), None, line) for own, b in published.items()
            )
            return guarded(stores, launch.first(helpers))

        def gather(of: Size, element: Size) -> Block:
            body = []
            for leader in leaders:
                buffers = self.accumulators[leader]
                state = tuple(load(published[buffer], index(place(of, element))) for buffer in buffers)
                body.append(Accumulate(self.folds[leader], buffers, index(element), state, None, line))
            read = any(map(self.flow.consumers, self.flow[node].siblings))
            return guarded(tuple(body), [parts - 1 - of, *launch.first([] if read else blocks)])

        body = (
            *repeat("element", count, publish),
            Barrier(grid=True),
            *self.start(tuple(leaders)),
            *repeat(
                "part",
                cdiv(parts, helping),
                lambda k: repeat("element", count, lambda element: gather(k * helping + helper, element)),
            ),
        )
        whole = Allocate((), allocate(published.values(), body), line)
        return (whole, *self.across_threads(leaders, helpers))

    def store(self, node: Node, values: State) -> Block:
        launch, body = self.launch, list[Statement]()
        for statement in super().store(node, values):
            assert isinstance(statement, Store)
            is_output = statement.buffer.memory == "output"
            owners = (
                launch.repeated(node, THREAD_KINDS + BLOCK_KINDS)
                if is_output
                else self.memories.of[node].owners
            )
            body += guarded((statement,), launch.first(owners))
        return tuple(body)


def _together(folds: list[Fold]) -> Fold:
    def combine(old: State, new: State) -> State:
        state: State = ()
        for fold in folds:
            part = slice(len(state), len(state) + len(fold.neutral))
            state += fold.combine(old[part], new[part])
        return state

    neutral = tuple(value for fold in folds for value in fold.neutral)
    return Fold(
        "+".join(dict.fromkeys(fold.name for fold in folds)),
        neutral,
        combine,
        any(fold.settles for fold in folds),
    )

"""From a schedule to the loop IR. This is the only road from a graph to loops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from types import MappingProxyType

from plait import elementary
from plait.base.dag import postorder
from plait.base.dtypes import I64, U64, DType
from plait.base.sizes import (
    Shape,
    Size,
    Symbol,
    applications,
    as_atom,
    at_most,
    dense_strides,
    dot,
    product,
    terms,
)
from plait.graph.constants import constant_value
from plait.graph.formulas import widen
from plait.graph.indexing import Element, gathered_symbols, piece_starts, result_dimensions
from plait.graph.ir import (
    Cast,
    Concat,
    Constant,
    Gather,
    Input,
    Map,
    Node,
    Reduce,
    Scan,
    SizeValue,
    free_symbols,
)
from plait.graph.ops import scalar_form
from plait.graph.ranges import shifted_axes
from plait.graph.reductions import REDUCTIONS, SCANS, SHORT_CHAIN, Reduction
from plait.loops.expr import Buffer, Expr, Memory, const, holds, index, load, prim, select
from plait.loops.ir import (
    Accumulate,
    Block,
    Fold,
    For,
    Kernel,
    Kind,
    Pipeline,
    Staged,
    State,
    Statement,
    Store,
    allocate,
    is_block,
)
from plait.loops.passes.bound import guarded
from plait.loops.passes.unroll import MAX_TRIPS
from plait.loops.substitute import both, fold, live, with_values
from plait.schedule.axes import Part, loop_index, loop_variable, resolve
from plait.schedule.circular import settle, versions_of
from plait.schedule.flow import Flow, Nest
from plait.schedule.memory import memory_of
from plait.schedule.sorting import Loop, Tree, sort_stages

_REGISTER_ELEMENTS = 64
_MOST_COPIES = 1024  # of a statement, by nested unrolling: more would take minutes to compile
_LANES_PER_COPY = 32


def lower(flow: Flow, strides: Mapping[Node, Shape] = MappingProxyType({})) -> Kernel:
    """`strides` take the place of those that inputs have in the graph; their symbols are the last sizes."""
    flow = as_lowered(flow)
    tree, _ = sort_stages(flow)
    return Lowering(flow, tree, strides).kernel()


def as_lowered(flow: Flow) -> Flow:
    """The flow with the positions that its circular buffers really get."""
    if all(nest.versions == 1 for nest in flow.nests.values()):
        return flow
    return settle(flow, kinds_of(flow, sort_stages(flow)[0]))


def kinds_of(flow: Flow, tree: Tree) -> dict[Node, list[Kind]]:
    kinds: dict[Node, list[Kind]] = {node: [] for node in flow.stages()}
    _note_kinds(flow, tree, kinds)
    return kinds


def _note_kinds(flow: Flow, tree: Tree, kinds: dict[Node, list[Kind]], in_vector: bool = False) -> None:
    """Note the kind of every loop of every stage. A shared loop has the one that is not serial."""
    for loop in tree:
        if isinstance(loop, Loop):
            wishes = {flow[node].axes[loop.depth].kind: node for node in loop.stages}
            (kind, node), *others = [wish for wish in wishes.items() if wish[0] != "serial"] or wishes.items()
            if others:
                problem = f"axis {loop.depth} is {kind}, but {flow.describe(others[0][1])} shares that loop"
                raise flow.error(node, f"{problem} and makes it {others[0][0]}")
            if in_vector and (kind == "vector" or is_block(kind)):
                raise flow.error(node, f"axis {loop.depth} is {kind}, inside a vector axis")
            for stage in loop.stages:
                kinds[stage].append(kind)
            _note_kinds(flow, loop.body, kinds, in_vector or kind == "vector")
            if kind == "unroll" and any(
                _copies(flow[stage], kinds[stage], loop.depth) > _MOST_COPIES for stage in loop.stages
            ):
                for stage in loop.stages:
                    kinds[stage][loop.depth] = "serial"


def _copies(nest: Nest, kinds: list[Kind], depth: int) -> int:
    """How often a stage's statement is written out, by its vector and by unrolling from `depth` inwards."""
    copies = 1
    for k, (axis, kind) in enumerate(zip(nest.axes, kinds, strict=True)):
        if isinstance(axis.extent, int):
            if kind == "vector":
                copies *= max(axis.extent // _LANES_PER_COPY, 1)
            elif kind == "unroll" and k >= depth and axis.extent <= MAX_TRIPS:
                copies *= axis.extent
    return copies


class Lowering:
    """Writes the loops as they are. `threads.py` overrides what differs where a GPU's threads run them."""

    def __init__(self, flow: Flow, tree: Tree, strides: Mapping[Node, Shape]) -> None:
        self.flow, self.tree, self.kinds = flow, tree, kinds_of(flow, tree)
        self.extra = [a for each in strides.values() for n in each if isinstance(a := as_atom(n), Symbol)]
        self.strides = {node: node.op.strides for node in flow.graph.inputs if isinstance(node.op, Input)}
        self.strides |= {out.node: out.placement for out in flow.graph.outputs}
        self.strides |= strides
        self.arguments = {
            node: Buffer(
                flow[node].name,
                node.dtype,
                "output" if node in flow.outputs else "input",
                streamed=flow[node].streamed,
            )
            for node in self.strides
        }
        # These inputs are read through the output's buffer, which keeps loads and stores in order.
        self.overwritten = {
            flow.graph.inputs[out.overwrites]: out.node
            for out in flow.graph.outputs
            if out.overwrites is not None
        }
        self.scratch: dict[Node, tuple[Buffer, ...]] = {}
        self.folds: dict[Node, Fold] = {}
        self.accumulators: dict[Node, tuple[Buffer, ...]] = {}
        self.values: dict[object, dict[Element, Expr]] = {}

    def kernel(self) -> Kernel:
        for node in self.flow.stages():
            self.declare(node)
        graph = self.flow.graph
        arguments = [self.arguments[node] for node in (*graph.inputs, *[out.node for out in graph.outputs])]
        return Kernel(tuple(arguments), (*free_symbols(graph), *self.extra), self.block(self.tree, 0))

    def declare(self, node: Node) -> None:
        nest, dtypes = self.flow[node], [node.dtype]

        def buffers(name: str, of: list[DType], memory: Memory, size: Size) -> tuple[Buffer, ...]:
            return tuple(
                Buffer(f"{name}_{k}" if k else name, dtype, memory, size, self.pads(memory))
                for k, dtype in enumerate(of)
            )

        if isinstance(nest.op, Reduce):
            source = nest.args[0]
            dtype = self.folds[source].neutral[0].dtype if self.flow[source].partial else source.dtype
            self.folds[node] = self.fold(node, REDUCTIONS[nest.op.name], dtype)
            state = [part.dtype for part in self.folds[node].neutral]
            leads = self.flow.leader(node) is node  # its siblings have no state of their own
            size = extent_of(nest, self.kept(node, nest.first_reduced))
            self.accumulators[node] = buffers(f"{nest.name}_acc", state * leads, "local", size)
            dtypes = state * leads if nest.partial else dtypes
        elif isinstance(nest.op, Scan):
            size = extent_of(nest, self.beside_scan(node))
            self.accumulators[node] = buffers(f"{nest.name}_acc", dtypes, "local", size)
        if room := self.room(node, sum(dtype.itemsize for dtype in dtypes)):
            self.scratch[node] = buffers(nest.name + "_copy" * (node in self.arguments), dtypes, *room)

    def fold(self, node: Node, reduction: Reduction, dtype: DType) -> Fold:
        nest = self.flow[node]
        return reduction.fold(dtype, _is_long(nest, self.flow[nest.args[0]].partial))

    def pads(self, memory: Memory) -> bool:
        return True

    def room(self, node: Node, itemsize: int) -> tuple[Memory, Size] | None:
        """The memory and the size of a stage's scratch, if it has any."""
        nest = self.flow[node]
        size = extent_of(nest, self.kept(node, nest.store))
        # An output gives its consumers a copy if that fits in registers, or if it would be slow to read back.
        small = at_most(size, _REGISTER_ELEMENTS)
        if node not in self.arguments or (
            nest.store and (small or nest.streamed) and self.flow.consumers(node)
        ):
            return memory_of(self.flow, node, self.kinds), size
        return None

    def kept(self, node: Node, position: int) -> list[int]:
        """Scratch is laid out like the loops that write it: those from `position` on that are not reduced."""
        axes = self.flow[node].axes
        return [k for k in range(position, len(axes)) if not axes[k].reduced]

    def beside_scan(self, node: Node) -> list[int]:
        """The loops inside a scan's first own one, whose iterations each carry a value of their own."""
        own = self.flow[node].scanned
        return [k for k in self.kept(node, own[0]) if k not in own]

    def in_scratch(self, node: Node, place: Shape | None = None) -> Size:
        return offset_of(self.flow[node], self.kept(node, self.flow[node].store), place)

    def in_accumulator(self, node: Node) -> Expr:
        return index(offset_of(self.flow[node], self.kept(node, self.flow[node].first_reduced)))

    def in_carried(self, node: Node) -> Expr:
        return index(offset_of(self.flow[node], self.beside_scan(node)))

    def predicates(self, node: Node, skip_reduced: bool = False) -> list[Size]:
        """What is negative where the loops reach past the stage's elements."""
        return list(resolve(self.flow[node].axes, skip_reduced)[1])

    def block(self, tree: Tree, depth: int) -> Block:
        body: list[Statement] = []
        scratch: list[Buffer] = []
        ahead = versions_of(self.flow, tree, depth)
        for item in tree:
            stages = item.stages if isinstance(item, Loop) else (item,)
            scratch += [b for n in stages if self.flow[n].store == depth for b in self.scratch.get(n, ())]
            statements = self.nest(item, scratch) if isinstance(item, Loop) else self.compute(item)
            if item in ahead:
                statements = (
                    Staged((max(ahead.values()) - ahead[item],), None, statements, stages[-1].line),
                )
            body += statements
        return allocate(scratch, tuple(body))

    def nest(self, item: Loop, scratch: list[Buffer]) -> Block:
        """A loop, between the start and the end of the reductions over it, whose buffers join `scratch`."""
        depth = item.depth
        starting = [n for n in item.stages if n in self.folds and self.flow[n].first_reduced == depth]
        scratch += [buffer for node in starting for buffer in self.accumulators[node]]
        nests = dict.fromkeys(self.flow[node].siblings for node in starting)
        versions = set(versions_of(self.flow, item.body, depth + 1).values())
        pipeline = Pipeline(max(versions), tuple(max(versions) - n for n in versions)) if versions else None
        body: list[Statement] = []
        for node in (node for node in item.stages if self.flow[node].scanned[:1] == [depth]):
            scratch += self.accumulators[node]
            body += self.start_scan(node)
        for siblings in nests:
            body += self.start(siblings)
        body += self.loop(item.stages[0], depth, self.block(item.body, depth + 1), pipeline)
        for siblings in nests:
            body += self.end(siblings)
        return tuple(body)

    def start(self, siblings: tuple[Node, ...]) -> Block:
        return self.around(siblings[0], sum(map(self.initialise, siblings), ()))

    def end(self, siblings: tuple[Node, ...]) -> Block:
        return self.around(siblings[0], sum(map(self.finish, siblings), ()))

    def loop(self, node: Node, depth: int, body: Block, pipeline: Pipeline | None = None) -> Block:
        extent = self.flow[node].axes[depth].extent
        if extent == 1:
            return body
        return live(For(loop_variable(depth, extent), extent, self.kinds[node][depth], body, None, pipeline))

    def around(self, node: Node, body: Block, *, padding: bool = False) -> Block:
        """`body` for every element of a reduction's accumulator, and perhaps for its `padding`."""
        nest = self.flow[node]
        body = guarded(body, [] if padding else self.predicates(node, skip_reduced=True))
        for depth in reversed(range(nest.first_reduced, len(nest.axes))):
            if not nest.axes[depth].reduced:
                body = self.loop(node, depth, body)
        return body

    def start_scan(self, node: Node) -> Block:
        nest = self.flow[node]
        assert isinstance(nest.op, Scan)
        at, neutral = self.in_carried(node), const(SCANS[nest.op.name](node.dtype), node.dtype)
        body: Block = (Store(self.accumulators[node][0], at, neutral, None, node.line),)
        for depth in reversed(self.beside_scan(node)):
            body = self.loop(node, depth, body)
        return body

    def initialise(self, node: Node) -> Block:
        at = self.in_accumulator(node)
        pairs = zip(self.accumulators[node], self.folds[node].neutral, strict=False)
        return tuple(Store(buffer, at, neutral, None, node.line) for buffer, neutral in pairs)

    def finish(self, node: Node) -> Block:
        nest = self.flow[node]
        assert isinstance(nest.op, Reduce)
        at = self.in_accumulator(node)
        owner = node if nest.partial else self.flow.leader(node)
        state: State = tuple(load(buffer, at) for buffer in self.accumulators[owner])
        if not nest.partial:
            state = (REDUCTIONS[nest.op.name].results(state)[nest.op.result],)
        return self.store(node, state)

    def store(self, node: Node, values: State) -> Block:
        nest = self.flow[node]
        targets = [(buffer, self.in_scratch(node)) for buffer in self.scratch.get(node, ())]
        if node in self.arguments:
            known = resolve(nest.axes)[0]
            dims = result_dimensions(nest.op, len(node.shape), len(nest.dims))
            at = dot([0 if k is None else known[nest.dims[k]] for k in dims], self.strides[node])
            targets.append((self.arguments[node], at))
        pairs = zip(targets, cycle(values), strict=False)
        return tuple(Store(b, index(at), value.cast(b.dtype), None, node.line) for (b, at), value in pairs)

    def compute(self, node: Node) -> Block:
        """The statement at the heart of a stage's nest."""
        nest = self.flow[node]
        point = nest.point()
        reads = self.flow.direct_reads(node)
        if isinstance(nest.op, Scan):
            (carried,), at = self.accumulators[node], self.in_carried(node)
            value = scalar_form(nest.op.name, (load(carried, at), *self.evaluate(node, reads)), node.dtype)
            body: Block = (
                Store(carried, at, value, None, node.line),
                *self.store(node, (load(carried, at),)),
            )
        elif not isinstance(nest.op, Reduce):
            here = Element(node, tuple(symbol.size for symbol in nest.symbols))
            body = self.store(node, (self.apply(here, self.evaluate(node, reads), nest),))
        elif not self.accumulators[node]:
            return ()
        else:
            combine = self.folds[node]
            if self.flow[reads[0].node].partial:
                state = self.load(node, reads[0])
            else:
                reduced = [nest.symbols[k] for k in nest.op.axes]
                position = dot(
                    [point[s] for s in reduced], dense_strides(tuple(s.limit or 0 for s in reduced))
                )
                value = self.evaluate(node, reads)[0].cast(combine.neutral[0].dtype)
                state = REDUCTIONS[nest.op.name].start(value, index(position))
            state = tuple(part.cast(like.dtype) for part, like in zip(state, combine.neutral, strict=True))
            at = self.in_accumulator(node)
            body = (Accumulate(combine, self.accumulators[node], at, state, None, node.line),)
        return guarded(body, self.predicates(node))

    def evaluate(self, stage: Node, elements: list[Element]) -> list[Expr]:
        """The elements as expressions of `stage`'s loop variables, with recomputed values written out."""
        nest = self.flow[stage]
        values = self.values.setdefault((nest.dims, nest.axes), {})  # stages with equal loops share work
        below: dict[Element, list[Element] | None] = {}

        def children(element: Element) -> list[Element]:
            below[element] = None if element in values else self.flow.expand(element)
            return below[element] or []

        for element in postorder(elements, children):
            if (args := below[element]) is not None:
                values[element] = self.apply(element, [values[arg] for arg in args], nest)
            elif element not in values:
                values[element] = self.load(stage, element)[0]
        return [values[element] for element in elements]

    def load(self, stage: Node, element: Element) -> State:
        in_loops = self.flow[stage].in_loops
        if element.node not in self.scratch:
            buffers: tuple[Buffer, ...] = (self.arguments[self.overwritten.get(element.node, element.node)],)
            at = in_loops(dot(element.point, self.strides[element.node]))
        else:
            buffers = self.scratch[element.node]
            at = self.in_scratch(element.node, self.flow.locate(stage, element))
        mask = None
        for guard in element.guards:
            mask = both(mask, _holds(in_loops(guard)))
        return tuple(fold(load(buffer, index(at), mask)) for buffer in buffers)

    def apply(self, element: Element, args: list[Expr], stage: Nest) -> Expr:
        nest, dtype = self.flow[element.node], element.node.dtype
        match nest.op:
            case Constant() as constant:
                return constant_value(constant, dtype)
            case SizeValue(size):
                return index(size)
            case Map("exp") if shifted_axes(element.node.args[0]) is not None:
                wide = widen(args[0])
                return elementary.function("exp_of_nonpositive", wide.dtype)(wide).cast(dtype)
            case Map(name):
                return scalar_form(name, tuple(args), dtype)
            case Cast():
                return args[0].cast(dtype)
            case Concat(axis):
                starts = piece_starts(nest.args, axis)
                return _pick(args, 0, lambda k: _holds(stage.in_loops(element.point[axis] - starts[k])))
            case Gather(axes):
                unknown = zip(gathered_symbols(axes, nest.args[0], element), args[1:], strict=True)
                return with_values(args[0], {s: _limited(at, s.limit or 0) for s, at in unknown})
        return args[0]


def _holds(guard: Size) -> Expr:
    """Whether it is not negative. A bound on a quotient, as a merged loop has it, bounds the dividend."""
    for atom in applications(guard):
        sign, divisor = terms(guard).get((atom,), 0), atom.right
        if atom.op == "//" and sign in (1, -1):
            rest = (guard - sign * (atom.left // divisor)) * divisor
            return holds(rest + atom.left if sign == 1 else rest + divisor - 1 - atom.left)
    return holds(guard)


def _limited(at: Expr, extent: Size) -> Expr:
    """Unsigned, a negative index is beyond the end too."""
    return prim("min", at.cast(U64), index(extent - 1).cast(U64)).cast(I64)


def _pick(pieces: list[Expr], first: int, reached: Callable[[int], Expr]) -> Expr:
    """The last piece that is `reached`, by bisection."""
    if not (half := len(pieces) // 2):
        return pieces[0]
    low, high = _pick(pieces[:half], first, reached), _pick(pieces[half:], first + half, reached)
    return fold(select(reached(first + half), high, low, lazy=True))


def extent_of(nest: Nest, kept: Sequence[int]) -> Size:
    return product(nest.axes[k].extent for k in kept)


def offset_of(nest: Nest, kept: Sequence[int], place: Shape | None = None) -> Size:
    """Where `place`, or else the loops' own iteration, lies in a buffer with the axes `kept`."""
    indices = [loop_index(k, nest.axes[k].extent) if place is None else place[k] for k in kept]
    return dot(indices, dense_strides(tuple(nest.axes[k].extent for k in kept)))


def _is_long(nest: Nest, of_partials: bool) -> bool:
    """Whether a reduction's chain may be long.

    This goes by how the axes were made and not by their extents, so that a kernel for constant sizes
    and one for run-time sizes give the same bits.
    """
    assert isinstance(nest.op, Reduce)
    compounds = REDUCTIONS[nest.op.name].settles  # its error grows with all elements, even in a tree
    if compounds and of_partials:
        return True
    chain: Size = 1
    for axis in nest.axes:
        if axis.reduced and (compounds or axis.kind != "vector"):
            if not (isinstance(axis.origin, Part) and axis.origin.is_fixed):
                return True
            chain *= axis.extent
    return not (isinstance(chain, int) and chain <= SHORT_CHAIN)

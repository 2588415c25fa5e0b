"""Cuts a whole graph into steps. Products and calls become tasks, and `segment` cuts what lies between."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from plait.auto.anchors import elements
from plait.auto.bounds_checks import check_in_passing
from plait.auto.calls import as_blas_call, fuse_call, leaves_cores_to_blas
from plait.auto.long_scans import split_long_scans
from plait.auto.long_sums import split_long_sums
from plait.auto.narrowing import narrow_factors
from plait.auto.products import Fused, fuse_attention, fuse_product
from plait.auto.rewrites import rewrite_for_speed
from plait.auto.segment import Segment, segment
from plait.auto.softmax import keeps_precision, weighted_sum
from plait.auto.windows import Order, Reader, Storage, axis_symbols
from plait.base.dag import postorder
from plait.base.dtypes import BOOL, FLOATS, DType
from plait.base.sizes import Shape, Symbol, as_atom, dense_strides, exact_quotient, substitute
from plait.cuda.target import Gpu
from plait.graph.indexing import Element
from plait.graph.ir import Call, Cast, Contract, Graph, Input, Map, Node, Operation, Output, View, call_of
from plait.graph.rewrites import multiply_and_sum, simplify

_LONGEST_PATTERN = 96  # nodes from the first product of attention to its result
_MOST_SPLITS = 4
_CALL = "it is called as it is"


@dataclass(frozen=True, slots=True)
class Partition:
    """`inputs` and `outputs` are the graph's, as `steps` name them. `graph` is the one to show to users."""

    graph: Graph
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    steps: tuple[Segment, ...]
    orders: dict[Node, Order]  # of the outputs, and of what tasks read and write


def partition(graph: Graph, gpu: Gpu | None = None) -> Partition:
    graph = graph if gpu is None else split_long_scans(graph, gpu)
    if not any(isinstance(node.op, Contract | Call) for node in graph.nodes):
        graph = check_in_passing(rewrite_for_speed(graph))
        orders = {output.node: output.order for output in graph.outputs}
        return Partition(graph, graph.inputs, tuple(orders), tuple(segment(graph, gpu=gpu)), orders)
    graph = graph if gpu is None else narrow_factors(graph)
    uses_blas = gpu is None and leaves_cores_to_blas(Storage(graph))
    finder = _Finder(graph := graph if uses_blas else split_long_sums(graph, gpu), uses_blas, gpu is not None)
    storage, tasks = finder.storage, finder.tasks
    results = [node for task in tasks for node in task.outputs]
    stored = [node for node in storage.orders if node not in storage.results and node not in graph.inputs]
    updated = [
        Output(start, task.fusion.outputs[k].order)
        for task in tasks
        if (call := call_of(task.fusion))
        for k, start in zip(call.updated, task.inputs[len(task.offsets) :], strict=True)
    ]
    rest = _remainder(storage, results, stored, updated)
    names = dict(zip((*graph.inputs, *results), rest.inputs, strict=True))
    names |= zip(stored, [output.node for output in rest.outputs], strict=False)
    copies = iter(output.node for output in rest.outputs[len(stored) :])
    renamed = []
    for task in tasks:
        inputs = [names[n] if k < len(task.offsets) else next(copies) for k, n in enumerate(task.inputs)]
        renamed.append(replace(task, inputs=tuple(inputs), outputs=tuple(names[n] for n in task.outputs)))
    outputs = tuple(names[output.node] for output in graph.outputs)
    orders = {names[node]: order for node, order in storage.orders.items()}
    steps = tuple(segment(rest, renamed, gpu))
    return Partition(graph, rest.inputs[: len(graph.inputs)], outputs, steps, orders)


def _remainder(storage: Storage, results: list[Node], stored: list[Node], updated: list[Output]) -> Graph:
    """The graph for ordinary kernels. It is given `results`, and gives `stored` and copies of `updated`."""
    new: dict[Node, Node] = {}
    nodes: list[Node] = []

    def emit(op: Operation, args: tuple[Node, ...], shape: Shape, dtype: DType) -> Node:
        nodes.append(Node(op, args, shape, dtype, old.line))
        return nodes[-1]

    for old in dict.fromkeys((*storage.graph.nodes, *results)):
        args = tuple(new[arg] for arg in old.args)
        if old in storage.results:
            new[old] = emit(Input(dense_strides(old.shape, storage.order(old))), (), old.shape, old.dtype)
        elif isinstance(old.op, Contract):
            new[old] = multiply_and_sum(args[0], args[1], old.shape, old.dtype, emit)
        else:
            new[old] = emit(old.op, args, old.shape, old.dtype)
    outputs = [Output(new[node], storage.order(node)) for node in stored]
    outputs += [replace(output, node=new[output.node]) for output in updated]
    inputs = tuple(new[node] for node in (*storage.graph.inputs, *results))
    rest = check_in_passing(rewrite_for_speed(simplify(Graph(inputs, tuple(nodes), tuple(outputs)))))
    # A kernel changes these in place, so nothing else may read them.
    copies = [
        replace(o, node=replace(o.node, op=Cast(), args=(o.node,))) for o in rest.outputs[len(stored) :]
    ]
    return Graph(
        rest.inputs, rest.nodes + tuple(o.node for o in copies), (*rest.outputs[: len(stored)], *copies)
    )


class _Finder:
    """Finds the tasks, in the order written. What follows several of them goes with the last."""

    def __init__(self, graph: Graph, uses_blas: bool, on_gpu: bool) -> None:
        self.storage = storage = Storage(graph)
        self.tasks: list[Segment] = []
        self.uses_blas, self.on_gpu = uses_blas, on_gpu
        self.siblings: dict[object, dict[int, Node]] = {}
        self.latest: dict[Node, int] = {}  # the place of the last product or call that each node needs
        for place, node in enumerate(graph.nodes):
            whole = isinstance(node.op, Contract | Call)
            self.latest[node] = place if whole else max((self.latest[a] for a in node.args), default=-1)
            if isinstance(node.op, Call):
                self.siblings.setdefault((replace(node.op, index=0), node.args), {})[node.op.index] = node
        patterns = {}
        for node in graph.nodes:
            if self.latest[node] >= 0 and _suits_a_kernel(node) and (found := self.attention_at(node)):
                patterns[found[0]] = node, found[1]
        within = {chain[0] for _, chain in patterns.values()}
        for node in graph.nodes:
            if isinstance(node.op, Call) and node not in storage.results:
                self.add_call(node, node.op)
            elif isinstance(node.op, Contract) and node not in within:
                if node in patterns and self.add_attention(*patterns[node]):
                    continue
                for product in (*self.scores_of(node, patterns), node):
                    self.add_product(product)

    @staticmethod
    def scores_of(node: Node, patterns: dict[Node, tuple[Node, list[Node]]]) -> list[Node]:
        """The products that were put off because `node` was to take them along."""
        found = []
        while node in patterns:
            found.append(node := patterns[node][1][0])
        return found[::-1]

    def attention_at(self, root: Node) -> tuple[Node, list[Node]] | None:
        """The second product, and the nodes from the first to the scores, if they serve nothing else."""
        if not isinstance(root.op, Contract) and root.op not in (Map("divide"), Map("multiply")):
            return None
        if (weighted := weighted_sum(Element(root, axis_symbols(root.shape)[1]))) is None:
            return None
        scores = weighted.scores.node
        before = postorder([scores], lambda node: node.args if isinstance(node.op, Map | Cast | View) else ())
        products = [node for node in before if isinstance(node.op, Contract) and node.dtype in FLOATS]
        for first in sorted(products, key=lambda node: -elements(node.shape)):
            inside = self.closure(first, root)
            if inside is not None and weighted.values.node not in inside:
                chain = [node for node in before if node in inside]
                sides = [arg for node in chain[1:] for arg in node.args if arg not in chain]
                plain = all(isinstance(node.op, Map | Cast | View) for node in chain[1:])
                if inside.isdisjoint(sides) and plain and keeps_precision(weighted, inside.difference(chain)):
                    return weighted.product, chain
        return None

    def closure(self, first: Node, root: Node) -> set[Node] | None:
        """All that depends on `first` but not on `root`, if that serves only `root`."""
        inside, pending = {first}, [first]
        while pending:
            if (node := pending.pop()) in self.storage.returned or len(inside) > _LONGEST_PATTERN:
                return None
            fresh = [
                other for other in self.storage.readers[node] if other is not root and other not in inside
            ]
            inside.update(fresh)
            pending += fresh
        return inside

    def add_attention(self, root: Node, chain: list[Node]) -> bool:
        loops, point = axis_symbols(root.shape)
        for _ in range(_MOST_SPLITS):
            reader = Reader(self.storage, loops)
            if (weighted := weighted_sum(Element(root, point))) is None:
                return False
            mine = self.latest[weighted.product]
            fused = fuse_attention(reader, Element(root, point), weighted, chain, self.before(mine))
            if (split := _split(loops, point, reader)) is None:
                break
            loops, point = split
        return self.add(fused, "attention is a kernel of its own")

    def add_product(self, node: Node) -> None:
        if _suits_a_kernel(node) and not (
            self.uses_blas and self.add(as_blas_call(self.storage, node), _CALL)
        ):
            loops, point = axis_symbols(node.shape)
            may_follow = self.before(self.latest[node])
            fused = fuse_product(self.storage, Element(node, point), loops, may_follow, self.on_gpu)
            self.add(fused, "a matrix product is a kernel of its own")

    def before(self, place: int) -> Callable[[Node], bool]:
        return lambda node: self.latest[node] < place

    def add_call(self, node: Node, op: Call) -> None:
        """Results that the graph does not use need their memory too."""
        used = self.siblings[replace(op, index=0), node.args]
        results = [
            used.get(k) or Node(replace(op, index=k), node.args, *kind, node.line)
            for k, kind in enumerate(op.results)
        ]
        given = node.args[: len(node.args) - len(op.updated)]
        self.add(fuse_call(self.storage, given, results), _CALL, node.args[len(given) :])

    def add(self, fused: Fused | None, reason: str, updated: Sequence[Node] = ()) -> bool:
        if fused is not None:
            storage, reads = self.storage, [window.node for window in fused.reads]
            storage.orders |= {
                n: storage.order(n) for n in reads if not isinstance(n.op, Input)
            } | fused.writes
            storage.results.update(fused.writes)
            offsets = tuple(window.offset for window in fused.reads)
            self.tasks.append(Segment(fused.fusion, (*reads, *updated), tuple(fused.writes), reason, offsets))
        return fused is not None


def _suits_a_kernel(node: Node) -> bool:
    return node.dtype != BOOL and all(0 not in each.shape for each in (node, *node.args))


def _split(loops: list[Symbol], point: Shape, reader: Reader) -> tuple[list[Symbol], Shape] | None:
    """The loops with one cut in two, where heads that a reshape merged are apart in some array."""
    for index, divisor in reader.divisions:
        loop = as_atom(index)
        if isinstance(loop, Symbol) and loop in loops and (count := exact_quotient(loop.limit or 0, divisor)):
            outer, inner = Symbol(f"{loop}a", 0, count), Symbol(f"{loop}b", 0, divisor)
            at, whole = loops.index(loop), {loop: outer.size * divisor + inner.size}
            return [*loops[:at], outer, inner, *loops[at + 1 :]], tuple(substitute(i, whole) for i in point)
    return None

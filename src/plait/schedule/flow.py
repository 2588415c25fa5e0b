"""The state of a schedule: each value's loop nest, and who reads whom at which indices."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from plait.base.errors import ScheduleError
from plait.base.sizes import Shape, Size, Symbol, as_atom, substitute
from plait.graph.indexing import (
    Element,
    computation,
    dimension_symbols,
    domain,
    operands,
    reach,
    result_dimensions,
)
from plait.graph.ir import Constant, Graph, Input, Node, Operation, Reduce, Scan, SizeValue
from plait.graph.printer import names, op_name
from plait.graph.reductions import REDUCTIONS
from plait.loops.expr import Memory
from plait.schedule.axes import (
    Axis,
    Dim,
    Indices,
    derive,
    derives_from,
    loop_index,
    resolve,
    translate,
    unflattened,
)


@dataclass(frozen=True, slots=True)
class Nest:
    """How one value is computed. Caching and `rfactor` rewire `op` and `args`; the node keeps its own."""

    name: str
    op: Operation
    args: tuple[Node, ...]
    dims: tuple[Dim, ...]
    base: tuple[Axis, ...]  # what `axes` derive from: the dimensions, or the axes at an `rfactor`
    axes: tuple[Axis, ...]
    siblings: tuple[Node, ...]  # the values that share this nest, this one included
    partial: bool = False  # made by `rfactor`: it holds the state of an unfinished reduction
    recomputed: bool = False
    store: int = 0
    compute_with: int = 0  # never below `store`, and equal to it unless set
    best_effort: bool = False
    memory: Memory | None = None
    streamed: bool = False
    versions: int = 1  # more for a circular buffer

    @staticmethod
    def plain(node: Node, name: str, op: Operation, args: tuple[Node, ...], extents: Shape) -> Nest:
        dims = tuple(Dim(k, extent) for k, extent in enumerate(extents))
        axes = tuple(Axis(dim, isinstance(op, Reduce) and dim.number in op.axes) for dim in dims)
        return Nest(name, op, args, dims, axes, axes, (node,))

    @property
    def has_loops(self) -> bool:
        return not (self.recomputed or isinstance(self.op, Input))

    @property
    def first_reduced(self) -> int:
        return next((k for k, axis in enumerate(self.axes) if axis.reduced), len(self.axes))

    @property
    def scanned(self) -> list[int]:
        """The loops along a scan's axis. `auto/scans.py` keeps them serial, in order, and unmerged."""
        if not isinstance(op := self.op, Scan):
            return []
        return [k for k, axis in enumerate(self.axes) if derives_from(axis.origin, self.dims[op.axis])]

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return dimension_symbols(tuple(dim.extent for dim in self.dims))

    def point(self) -> dict[Symbol, Size]:
        """Each dimension's index in terms of the loop variables, where they determine it."""
        known = resolve(self.axes)[0]
        return {
            symbol: known[dim] for symbol, dim in zip(self.symbols, self.dims, strict=True) if dim in known
        }

    def in_loops(self, size: Size) -> Size:
        """An expression of the dimensions, in the loop variables. It holds where the predicates do."""
        known, parts = unflattened(self.axes)
        pairs = zip(self.symbols, self.dims, strict=True)
        return substitute(substitute(size, {s: known[dim] for s, dim in pairs if dim in known}), parts)


class Flow:
    """The nests in the order written. Every change goes through `transaction`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.outputs = {output.node for output in graph.outputs}
        self.nests = {
            node: Nest.plain(node, name, node.op, node.args, domain(node))
            for node, name in names(graph).items()
        }
        results: dict[Hashable, list[Node]] = {}
        for node in graph.nodes:
            if isinstance(node.op, Constant | SizeValue) and node not in self.outputs:
                self.update(node, recomputed=True)
            if any(node.op == other.op for other in results.setdefault(computation(node), [])):
                results[computation(node)] = []  # written twice, it is two computations
            (siblings := results[computation(node)]).append(node)
            for sibling in siblings if siblings[1:] else ():
                self.nests[sibling] = replace(self[sibling], siblings=tuple(siblings))
        self._reads: dict[Node, list[Element]] = {}
        self._matching: dict[tuple[Node, Node], tuple[tuple[Axis, ...], tuple[Axis, ...], int]] = {}
        self._consumers: dict[Node, list[Node]] | None = None

    def __getitem__(self, node: Node) -> Nest:
        return self.nests[node]

    def error(self, node: Node, problem: str, remedy: str | None = None) -> ScheduleError:
        return ScheduleError(f"stage {self.describe(node)}: {problem}", node.line, remedy)

    def describe(self, node: Node) -> str:
        nest = self[node]
        return f"{nest.name} ({op_name(node)})" if nest.op is node.op else nest.name

    @contextmanager
    def transaction(self) -> Iterator[None]:
        before = dict(self.nests)
        try:
            yield
        except BaseException:
            self.rewire(before)
            raise

    def update(self, node: Node, **changes: Any) -> None:
        """Change the loops or positions of a value and its siblings."""
        for sibling in self[node].siblings:
            self.nests[sibling] = replace(self[sibling], **changes)

    def rewire(self, nests: dict[Node, Nest]) -> None:
        """Take nests that may differ in who reads whom."""
        self.nests, self._reads, self._consumers, self._matching = nests, {}, None, {}

    def leader(self, node: Node) -> Node:
        """The sibling whose accumulator `node` takes its result from: the first result of its operation."""
        nest = self[node]

        def operand(stage: Node) -> Node:
            arg = self[stage].args[0]
            return self.leader(arg) if self[arg].partial else arg

        if not isinstance(nest.op, Reduce) or REDUCTIONS[nest.op.name].count == 1:
            return node
        alike = [s for s in nest.siblings if isinstance(op := self[s].op, Reduce) and op.name == nest.op.name]
        return next(sibling for sibling in alike if operand(sibling) is operand(node))

    def stages(self) -> list[Node]:
        """The values that have loops of their own."""
        return [node for node, nest in self.nests.items() if nest.has_loops]

    def direct_reads(self, node: Node) -> list[Element]:
        nest = self[node]
        return operands(nest.op, nest.args, Element(node, tuple(symbol.size for symbol in nest.symbols)))

    def expand(self, element: Element) -> list[Element] | None:
        nest = self[element.node]
        return operands(nest.op, nest.args, element) if nest.recomputed else None

    def reads(self, node: Node) -> list[Element]:
        """The stored elements that a point of `node` reads, looking through recomputed values."""
        if node not in self._reads:
            self._reads[node] = reach(self.direct_reads(node), self.expand)
        return self._reads[node]

    def producers(self, node: Node) -> list[Node]:
        return list(dict.fromkeys(read.node for read in self.reads(node)))

    def consumers(self, node: Node) -> list[Node]:
        if self._consumers is None:
            self._consumers = {}
            for consumer in self.stages():
                for producer in self.producers(consumer):
                    self._consumers.setdefault(producer, []).append(consumer)
        return self._consumers.get(node, [])

    def users(self, node: Node) -> list[Node]:
        """As `consumers`, for a recomputed value too."""
        if not self[node].recomputed:
            return self.consumers(node)
        reached = {node: None}
        for user, nest in self.nests.items():
            if any(arg in reached and self[arg].recomputed for arg in nest.args):
                reached[user] = None
        return [user for user in reached if not self[user].recomputed]

    def corresponding(self, consumer: Node, read: Element) -> dict[Dim, Dim]:
        """The consumer's dimensions that index one of the producer's whole and unchanged."""
        return _corresponding(self[consumer], self[read.node], read.point)

    def locate(self, consumer: Node, read: Element) -> Shape:
        """Where `read` lies along each of the producer's axes, in the consumer's loop variables."""
        ours, theirs = self[consumer], self[read.node]
        point = ours.point()
        known = () if theirs.partial else tuple(
            (theirs.dims[k], substitute(index, point))
            for k, index in zip(_dimensions(theirs, read.point), read.point, strict=True)
            if k is not None
        )  # fmt: skip
        return _locate(ours.axes, theirs.axes, tuple(self.corresponding(consumer, read).items()), known)

    def matching(self, producer: Node, consumer: Node) -> int:
        """How many leading loops the two can share: each iteration of them reads only what it wrote."""
        ours, theirs = self[consumer].axes, self[producer].axes
        known = self._matching.get((producer, consumer))
        if known and known[0] is ours and known[1] is theirs:
            return known[2]
        limit = min(len(ours), self[producer].first_reduced)
        for read in self.reads(consumer):
            if read.node is producer:
                place = self.locate(consumer, read)
                for k in range(limit):
                    if ours[k].extent != theirs[k].extent or place[k] != loop_index(k, ours[k].extent):
                        limit = k
                        break
        self._matching[producer, consumer] = ours, theirs, limit
        return limit


def _dimensions(nest: Nest, point: Shape) -> tuple[int | None, ...]:
    return result_dimensions(nest.op, len(point), len(nest.dims))


def _corresponding(consumer: Nest, producer: Nest, point: Shape) -> dict[Dim, Dim]:
    if producer.partial:
        return {dim: dim for dim in producer.dims}
    ours: Mapping[object, Dim] = dict(zip(consumer.symbols, consumer.dims, strict=True))
    return {
        dim: producer.dims[k]
        for k, index in zip(_dimensions(producer, point), point, strict=True)
        if k is not None and (dim := ours.get(as_atom(index))) and dim.extent == producer.dims[k].extent
    }


@lru_cache(maxsize=1024)
def _locate(
    ours: tuple[Axis, ...],
    theirs: tuple[Axis, ...],
    pairs: tuple[tuple[Dim, Dim], ...],
    along_dims: tuple[tuple[Dim, Size], ...],
) -> Shape:
    known: Indices = dict(along_dims)
    dims = dict(pairs)
    for origin, index in resolve(ours)[0].items():  # axes derived alike need no division to find
        if (twin := translate(origin, dims)) is not None:
            known[twin] = index
    return tuple(0 if axis.reduced else derive(axis.origin, known) for axis in theirs)

"""Each anchor's iteration space, cut into factors along which its accesses are affine.

Without reshapes a factor is just a dimension. With them, `[N, C]` may be read as `[N, G, C/G]`, and
then the two parts of `C` are factors, each of which can share a loop or be a vector.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from plait.auto.anchors import Cone, elements, guess
from plait.base.sizes import (
    Shape,
    Size,
    Symbol,
    applications,
    dense_strides,
    dot,
    exact_quotient,
    linear,
    modulo,
    substitute,
    symbols,
)
from plait.graph.indexing import (
    Element,
    dimension_symbols,
    domain,
    is_gathered,
    operands,
    reach,
    result_dimensions,
)
from plait.graph.ir import Graph, Input, Node, Reduce
from plait.graph.reductions import REDUCTIONS


class Factor(NamedTuple):
    """Part of a dimension, whose index is the sum of `symbol * step` over its factors."""

    dim: int
    step: Size
    extent: Size
    reduced: bool
    symbol: Symbol


class Access(NamedTuple):
    """A load or store. `weight` says how much it matters that loops follow its layout."""

    node: Node | None
    address: Size
    weight: float

    def stride(self, factor: Factor) -> Size | None:
        line = linear(self.address, factor.symbol)
        return line and line[0]


@dataclass(frozen=True, eq=False)
class Space:
    """`factors` leave out extents of 1; `reads` and `accesses` are in their symbols."""

    node: Node
    cone: Cone
    factors: tuple[Factor, ...]
    reads: tuple[Element, ...]
    accesses: tuple[Access, ...]
    in_c_order: Access  # no real access: it orders the factors that the real ones leave tied

    @property
    def size(self) -> int:
        return elements(domain(self.node))

    @property
    def tables(self) -> set[Node]:
        """The arrays of which it may read any element, as the data decide."""
        return {read.node for read in self.reads if is_gathered(read)}

    def along(self, factor: Factor, point: Shape) -> Size:
        """The index along one of its factors of the element of its value at `point`."""
        return _along(self.node, factor, point)


def distance(uses: Iterable[tuple[Access, Factor]]) -> float:
    """The mean of the strides' logarithms: small for a factor that should be an inner loop."""
    steps = [(access.weight, abs(guess(s))) for access, f in uses if (s := access.stride(f)) is not None]
    weights = sum(weight for weight, step in steps if step)
    return sum(weight * math.log2(step) for weight, step in steps if step) / weights if weights else 0.0


def build_spaces(
    graph: Graph, anchors: Mapping[Node, Cone]
) -> tuple[dict[Node, Space], dict[Node, tuple[int, ...]]]:
    """The spaces, and each anchor's order of axes in memory: an output's own, or that of what it reads."""
    raw = {node: _reads(node, anchors) for node in anchors}
    cuts = _Cuts(raw)
    orders = {output.node: output.order for output in graph.outputs}
    strides = {node: node.op.strides for node in graph.inputs if isinstance(node.op, Input)}
    strides |= {output.node: output.placement for output in graph.outputs}
    spaces = {}
    for node, cone in anchors.items():
        factors, point = cuts.factors(node)
        reads = cuts.reads(node)
        index = tuple(point.values())
        dims = result_dimensions(node.op, len(node.shape), len(index))
        accesses = [_access(r.node, dot(r.point, strides[r.node]), factors) for r in reads]
        if isinstance(node.op, Reduce) and REDUCTIONS[node.op.name].positional:
            extents = tuple(domain(node)[k] for k in node.op.axes)
            accesses.append(Access(None, dot([index[k] for k in node.op.axes], dense_strides(extents)), 0))
        in_c_order = Access(None, dot(index, dense_strides(domain(node))), 1e-4)
        stored = node in orders
        if not stored:
            far = {f.dim: distance((access, f) for access in (*accesses, in_c_order)) for f in factors}
            ranked = iter(
                sorted((k for k, d in enumerate(dims) if d in far), key=lambda k: -far[dims[k] or 0])
            )
            orders[node] = tuple(next(ranked) if d in far else k for k, d in enumerate(dims))
            strides[node] = dense_strides(node.shape, orders[node])
        store = _access(node, dot([0 if k is None else index[k] for k in dims], strides[node]), factors)
        accesses.append(store._replace(weight=store.weight * 4 if stored else 1e-2))  # scatters cost most
        spaces[node] = Space(node, cone, factors, reads, tuple(accesses), in_c_order)
    return spaces, orders


def _access(node: Node, address: Size, factors: tuple[Factor, ...]) -> Access:
    touched = elements(tuple(f.extent for f in factors if f.symbol in symbols(address)))
    return Access(node, address, touched * node.dtype.itemsize)


def _reads(node: Node, anchors: Mapping[Node, Cone]) -> list[Element]:
    def expand(element: Element) -> list[Element] | None:
        source = element.node
        return (
            None
            if source in anchors or isinstance(source.op, Input)
            else operands(source.op, source.args, element)
        )

    point = tuple(symbol.size for symbol in dimension_symbols(domain(node)))
    return reach(operands(node.op, node.args, Element(node, point)), expand)


def _along(node: Node, factor: Factor, point: Shape) -> Size:
    dims = result_dimensions(node.op, len(node.shape), len(domain(node)))
    index = point[dims.index(factor.dim)] // factor.step
    return index if factor.step * factor.extent == domain(node)[factor.dim] else modulo(index, factor.extent)


class _Cuts:
    """Finds the steps at which each dimension of each anchor is cut."""

    def __init__(self, raw: Mapping[Node, list[Element]]) -> None:
        self.raw = raw
        self.steps: dict[Node, list[list[Size]]] = {node: [[n, 1] for n in domain(node)] for node in raw}
        self.known: dict[Node, tuple[tuple[Factor, ...], dict[Symbol, Size]]] = {}
        self.substituted: dict[Node, tuple[Element, ...]] = {}
        for node in reversed(list(raw)):  # consumers cut their producers
            self.remove_divisions(node)
            self.cut_producers(node)
        for node in raw:  # and the other way round
            self.remove_divisions(node)

    def factors(self, node: Node) -> tuple[tuple[Factor, ...], dict[Symbol, Size]]:
        """The factors, and each dimension's index in their symbols."""
        if node not in self.known:
            reduced = node.op.axes if isinstance(node.op, Reduce) else ()
            factors: list[Factor] = []
            point: dict[Symbol, Size] = {}
            for dim, (symbol, steps) in enumerate(
                zip(dimension_symbols(domain(node)), self.steps[node], strict=True)
            ):
                point[symbol] = 0
                for k in range(1, len(steps)) if steps[0] != 1 else ():
                    extent = steps[k - 1] // steps[k]
                    own = Symbol(f"{symbol}_{k}", 0, extent) if len(steps) > 2 else symbol
                    factors.append(Factor(dim, steps[k], extent, dim in reduced, own))
                    point[symbol] += own.size * steps[k]
            self.known[node] = tuple(factors), point
        return self.known[node]

    def reads(self, node: Node) -> tuple[Element, ...]:
        if node not in self.substituted:
            point = {s: index for s, index in self.factors(node)[1].items() if index != s.size}
            self.substituted[node] = tuple(
                Element(source, *(tuple(substitute(size, point) for size in sizes) for sizes in rest))
                for source, *rest in self.raw[node]
            )
        return self.substituted[node]

    def cut(self, node: Node, dim: int, step: Size | None) -> bool:
        steps = self.steps[node][dim]
        if step is None or step in steps or guess(step) < 2:
            return False
        for k in range(1, len(steps)):
            if exact_quotient(steps[k - 1], step) and exact_quotient(step, steps[k]):
                steps.insert(k, step)
                self.known.pop(node, None)
                self.substituted.pop(node, None)
                return True
        return False

    def remove_divisions(self, node: Node) -> None:
        while any(self.cut(node, dim, step) for dim, step in self.divisions(node)):
            pass

    def divisions(self, node: Node) -> Iterable[tuple[int, Size | None]]:
        """For each division in an index, the cuts that would make it exact."""
        for read in self.reads(node):
            if isinstance(read.node.op, Input):
                indices = [dot(read.point, read.node.op.strides)]
            else:
                indices = [
                    _along(read.node, f, read.point) for f in self.factors(read.node)[0] if not f.reduced
                ]
            for atom in (atom for index in indices for atom in applications(index) if atom.op in ("//", "%")):
                for factor in self.factors(node)[0]:
                    if (line := linear(atom.left, factor.symbol)) and line[0] != 0:
                        yield factor.dim, exact_quotient(atom.right * factor.step, line[0])

    def cut_producers(self, node: Node) -> None:
        for read in self.reads(node):
            if read.node in self.raw:
                dims = result_dimensions(read.node.op, len(read.point), len(domain(read.node)))
                for dim, index in zip(dims, read.point, strict=True):
                    lines = [linear(index, factor.symbol) for factor in self.factors(node)[0]]
                    slopes = [line[0] for line in lines if line and line[0] != 0]
                    for slope in slopes if dim is not None and len(slopes) > 1 else ():
                        self.cut(read.node, dim or 0, slope)

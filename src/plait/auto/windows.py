"""What a library kernel computes for one element, found by following indices through views.

Its loops are symbols. A value is a tree of elementwise steps over loads, and a load is possible wherever its
address is affine in those symbols, so transposes, slices, broadcasts and most reshapes cost no copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from plait.base.dag import postorder
from plait.base.sizes import Shape, Size, Symbol, applications, dense_strides, dot, linear, symbols
from plait.graph.indexing import Element, operands
from plait.graph.ir import Cast, Constant, Graph, Input, Map, Node, SizeValue, View
from plait.graph.ops import OPS

Order: TypeAlias = tuple[int, ...]

_SCALAR_COST = 0.25  # it is computed once for a tile, but must not make the search endless


@dataclass(frozen=True, eq=False, slots=True)
class Window:
    """The elements of a stored array at `offset + sum(symbol * stride)`."""

    node: Node
    offset: Size
    strides: dict[Symbol, Size]


@dataclass(frozen=True, eq=False, slots=True)
class Computed:
    """The operation of `node` on these arguments."""

    node: Node
    args: tuple[Value, ...]


Value: TypeAlias = Window | Computed


def parts(values: Iterable[Value]) -> list[Value]:
    return postorder(values, lambda value: value.args if isinstance(value, Computed) else ())


def windows(*values: Value) -> list[Window]:
    return [part for part in parts(values) if isinstance(part, Window)]


def varies(value: Value, symbol: Symbol) -> bool:
    return any(window.strides.get(symbol, 0) != 0 for window in windows(value))


def own_cost(node: Node) -> int:
    return OPS[node.op.name].cost if isinstance(node.op, Map) else int(isinstance(node.op, Cast))


def cost(value: Value) -> int:
    return sum(own_cost(part.node) for part in parts([value]) if isinstance(part, Computed))


class Storage:
    """A graph, with the arrays that are known to be in memory so far, and the order of each."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.orders: dict[Node, Order] = {output.node: output.order for output in graph.outputs}
        self.results: set[Node] = set()  # of library kernels and calls: nothing else can compute them
        self.place = {node: k for k, node in enumerate(graph.nodes)}
        self.readers: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        for node in graph.nodes:
            for arg in dict.fromkeys(node.args):
                self.readers[arg].append(node)
        self.returned = frozenset(self.orders)

    def order(self, node: Node) -> Order:
        return self.orders.get(node, tuple(range(len(node.shape))))

    def address(self, element: Element, order: Order | None = None) -> Size:
        node = element.node
        packed = dense_strides(node.shape, self.order(node) if order is None else order)
        return dot(element.point, node.op.strides if isinstance(node.op, Input) else packed)

    def views(self, element: Element) -> list[Element]:
        """The element, and what it is of each array that it is a view of."""
        chain = [element]
        while isinstance((node := chain[-1].node).op, View) and node not in self.results:
            chain += operands(node.op, node.args, chain[-1])
        return chain


class Reader:
    """Finds the values of elements whose points are in the symbols `loops`."""

    def __init__(self, storage: Storage, loops: Sequence[Symbol]) -> None:
        self.storage, self.loops = storage, loops
        self.divisions: list[tuple[Size, Size]] = []  # of indices, which made an address not affine
        self._loaded: dict[Element, Window | None] = {}

    def window(self, element: Element, order: Order | None = None) -> Window | None:
        rest = address = self.storage.address(element, order)
        strides = {}
        for symbol in self.loops:
            if (line := linear(rest, symbol)) is None or not symbols(line[0]).isdisjoint(self.loops):
                self.divisions += [(atom.left, atom.right) for atom in applications(address)]
                return None
            strides[symbol], rest = line
        return Window(element.node, rest, strides)

    def load(self, element: Element) -> Window | None:
        """From the array behind all its views if that is possible, or else from a copy of some view."""
        if element not in self._loaded:
            self._loaded[element] = next(
                filter(None, map(self.window, self.storage.views(element)[::-1])), None
            )
        return self._loaded[element]

    def value(self, element: Element, budget: int) -> Value | None:
        """Computed on the spot if that costs no more than `budget`, and otherwise loaded."""
        return self._computed(element, [budget]) or self.load(element)

    def _computed(self, element: Element, budget: list[float]) -> Value | None:
        core = self.storage.views(element)[-1]
        node = core.node
        if isinstance(node.op, Constant | SizeValue):
            return Computed(node, ())
        if not isinstance(node.op, Map | Cast) or node in self.storage.orders or _may_be_rewritten(node):
            return self.load(element)
        budget[0] -= max(own_cost(node), 1) if node.shape else _SCALAR_COST
        args: list[Value] = []
        for arg in operands(node.op, node.args, core):
            if budget[0] < 0 or (found := self._computed(arg, budget)) is None:
                return None
            args.append(found)
        return Computed(node, tuple(args))


def _may_be_rewritten(node: Node) -> bool:
    """Ordinary kernels may multiply by a norm's reciprocal, and every use must see the same bits."""
    return node.op == Map("divide") and node.args[1].op == Map("sqrt") and bool(node.shape)


def axis_symbols(shape: Shape, prefix: str = "d") -> tuple[list[Symbol], Shape]:
    """A loop for each extent but 1, and the point that they reach."""
    named = [Symbol(f"{prefix}{k}", 0, extent) for k, extent in enumerate(shape)]
    return [s for s in named if s.limit != 1], tuple(0 if s.limit == 1 else s.size for s in named)

"""Makes the fusion of a library kernel from a product: what it takes along before and after, and its axes.

The fusion is a graph like any other, so that caches and generalising work on it. Its values have the axes
`(*batch, m, n)`, and the arguments of a `Contract` one more. In attention, `m` counts the queries and `n` the
columns of the values; the scores' last axis counts the keys, and that of their factors the features.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from plait.auto.anchors import KERNEL_COST, elements, guess
from plait.auto.groups import MOST_COPIES, SHORT
from plait.auto.softmax import Weighted
from plait.auto.windows import (
    Computed,
    Order,
    Reader,
    Storage,
    Value,
    Window,
    axis_symbols,
    cost,
    own_cost,
    varies,
    windows,
)
from plait.base.dag import postorder
from plait.base.sizes import Shape, Size, Symbol, applications, dense_strides, dot
from plait.cpu.products.common import THIN
from plait.graph.indexing import Element, operands, viewed
from plait.graph.ir import Cast, Constant, Contract, Graph, Input, Map, Node, Output, Reshape, Transpose, View

_SIDE_COST = 8  # the most for an operand of an epilogue that is computed within it
_MOST_ARRAYS = 12  # that an epilogue reads and writes
_FEW_USES = 64  # of each element of a factor: with more, a stored one is faster, for it is read in place
_PROLOGUE_COST = 4
_SMALLEST = 32  # elements in a result: fewer would leave most of the register tile idle
_SHORTEST = 3  # terms in a sum: with no more, storing the result takes all the time
_SYMMETRIC = ((256, 64), (96, 512))  # rows and terms from which mirroring a block is faster than computing it
_FEW_SCORES, _MANY_HEADS = 128, 256  # such heads are faster with vectors that run across them
_LONG_ROW, _SHARED_MATRIX = 256, 1 << 16  # from here, a matrix by a vector is worth a kernel and its threads
LARGE_MATRIX = 1 << 21  # elements: beside a vector, it streams from main memory


@dataclass(frozen=True, slots=True)
class Fused:
    """A library kernel's fusion, with the window that each input reads and the array that each output is."""

    fusion: Graph
    reads: tuple[Window, ...]
    writes: dict[Node, Order]


@dataclass(frozen=True, slots=True)
class Axis:
    """Loops that lie back to back in every array, as one: `symbol` is the innermost. None has extent 1."""

    symbol: Symbol | None
    extent: Size = 1

    def stride(self, window: Window) -> Size:
        return 0 if self.symbol is None else window.strides.get(self.symbol, 0)

    def moves(self, value: Value) -> bool:
        return self.symbol is not None and varies(value, self.symbol)


def fuse_product(
    storage: Storage, root: Element, loops: Sequence[Symbol], may_follow: Callable[[Node], bool], on_gpu: bool
) -> Fused | None:
    """None if the product is better off as a multiplication and a sum."""
    node = root.node
    k = Symbol("k", 0, node.args[0].shape[-1])
    factors = operands(node.op, node.args, Element(node, (*root.point, k.size)))
    values = []
    for factor in factors:
        uses = math.prod(guess(n) for n, own in zip(node.shape, factor.node.shape, strict=False) if own == 1)
        budget = (
            _PROLOGUE_COST
            if uses <= _FEW_USES * (4 if elements(factor.node.shape) >= LARGE_MATRIX else 1)
            else 0
        )
        values.append(Reader(storage, [*loops, k]).value(factor, budget))
    a, b = values
    if a is None or b is None or not (varies(a, k) and varies(b, k)) or guess(k.limit or 0) <= _SHORTEST:
        return None
    stores = _epilogue(Reader(storage, loops), root, product := Computed(node, (a, b)), may_follow)
    axes = _merged(loops, stores, (a, b))
    sides = [[x for x in axes if x.moves(own) and not x.moves(other)] for own, other in ((a, b), (b, a))]
    if (plane := _plane(storage, (a, b), sides, Axis(k, k.limit or 0), stores[0].window)) is None:
        return None
    m, n = plane
    if m.symbol and _is_too_small(guess(m.extent) * guess(n.extent), guess(k.limit or 0), on_gpu):
        return None
    ordered = (*[axis for axis in axes if axis not in plane], m, n)
    a, b = (b, a) if n in sides[0] else (a, b)
    worth = any(guess(m.extent) >= rows and guess(k.limit or 0) >= terms for rows, terms in _SYMMETRIC)
    op = Contract(symmetric=worth and _are_mirrored(a, b, (*ordered, Axis(k))))
    return _fusion(stores, ordered, {product: (k, op, (a, b))})


def _plane(
    storage: Storage, factors: Sequence[Value], sides: Sequence[list[Axis]], k: Axis, result: Window
) -> tuple[Axis, Axis] | None:
    """The rows and the columns of the GEMM. `sides` has the axes along which only each factor varies."""
    if not any(sides):
        return None
    n = min((*sides[0], *sides[1]), key=lambda axis: abs(guess(axis.stride(result))))
    other = int(n in sides[0])
    if not sides[other]:
        # A plain reduction can share its pass over the matrix, but reads long rows only one at a time.
        # And in a chain of such products, it would draw the whole chain into kernels that all differ.
        matrix = factors[1 - other]
        alone = (
            isinstance(matrix, Window) and len(storage.readers[matrix.node]) == 1 and k.stride(matrix) == 1
        )
        large = guess(k.extent) >= _LONG_ROW and guess(k.extent * n.extent) >= _SHARED_MATRIX
        return (Axis(None), n) if alone and large else None
    m = _longest(sides[other])
    # Vectors run along the columns. Where those are few, a factor's contiguous axis makes better ones.
    contiguous = isinstance(tall := factors[other], Window) and m.stride(tall) == 1
    return (n, m) if contiguous and guess(n.extent) <= THIN < guess(m.extent) else (m, n)


def _is_too_small(results: int, terms: int, on_gpu: bool) -> bool:
    """A CPU's sums write out tiny products with a matrix in each lane, and run long ones along the terms."""
    between = not on_gpu and terms <= SHORT and results * terms > MOST_COPIES
    return results < _SMALLEST and not between


def _longest(axes: Sequence[Axis]) -> Axis:
    return max(axes, key=lambda axis: guess(axis.extent), default=Axis(None))


def _are_mirrored(a: Value, b: Value, axes: Sequence[Axis]) -> bool:
    *batch, m, n, k = axes
    if not (isinstance(a, Window) and isinstance(b, Window)) or (a.node, a.offset) != (b.node, b.offset):
        return False
    return m.extent == n.extent and all(
        x.stride(a) == y.stride(b) for x, y in [(m, n), (k, k), *[(x, x) for x in batch]]
    )


def fuse_attention(
    reader: Reader,
    root: Element,
    weighted: Weighted,
    chain: Sequence[Node],
    may_follow: Callable[[Node], bool],
) -> Fused | None:
    """`chain` leads from the product of queries and keys to the scores. `reader` has the result's loops."""
    storage, loops, j, first = reader.storage, reader.loops, weighted.key, chain[0]
    d = Symbol("k", 0, first.args[0].shape[-1])
    found: dict[Element, Value | None] = {}

    def read(element: Element, budget: int, *summed: Symbol) -> Value | None:
        own = Reader(storage, [*loops, *summed])
        value = own.value(element, budget)
        reader.divisions += own.divisions
        return value

    def score(element: Element) -> Value | None:
        node = (core := storage.views(element)[-1]).node
        if node not in chain:
            return read(element, 3 * _SIDE_COST, j)
        if core not in found:
            if node is first:
                factors = operands(node.op, node.args, Element(node, (*core.point, d.size)))
                args = [read(factor, _PROLOGUE_COST // 2, j, d) for factor in factors]
            else:
                args = [score(arg) for arg in operands(node.op, node.args, core)]
            found[core] = None if None in args else _cheaper(Computed(node, tuple(filter(None, args))))
        return found[core]

    scores, values = score(weighted.scores), read(weighted.values, _PROLOGUE_COST // 2, j)
    inner = [value for element, value in found.items() if element.node is first]
    if scores is None or values is None or len(inner) != 1 or not isinstance(logits := inner[0], Computed):
        return None
    q, k = logits.args[::-1] if varies(logits.args[0], j) else logits.args
    if varies(q, j) or not (varies(k, j) and varies(values, j) and varies(q, d) and varies(k, d)):
        return None
    product = Computed(weighted.product, (scores, values))
    cast = replace(root.node, op=Cast())
    result = product if root.node.dtype == weighted.product.dtype else Computed(cast, (product,))
    stores = _epilogue(Reader(storage, loops), root, result, may_follow)
    axes = _merged(loops, stores, (q, k, scores, values))
    rows = [axis for axis in axes if axis.moves(q) and not axis.moves(k) and not axis.moves(values)]
    columns = [axis for axis in axes if not axis.moves(scores)]
    m, n = _longest(rows), _longest(columns)
    heads = math.prod(guess(axis.extent) for axis in axes if axis not in (m, n))
    if guess(m.extent) * guess(j.limit or 0) < _FEW_SCORES and heads >= _MANY_HEADS:
        return None
    ordered = (*[axis for axis in axes if axis not in (m, n)], m, n)
    sums = {logits: (d, Contract(), (q, k)), product: (j, Contract(weighted.softmax), (scores, values))}
    return _fusion(stores, ordered, sums)


def _cheaper(value: Computed) -> Computed:
    """Multiplying by the reciprocal of a small power of two gives the bits of dividing by it."""
    divisor = value.args[-1].node
    number = divisor.op.value(divisor.dtype) if isinstance(divisor.op, Constant) else None
    if value.node.op != Map("divide") or number not in (2, 4, 8, 16, 32):
        return value
    inverse = Computed(replace(divisor, op=Constant.of(1 / number, divisor.dtype)), ())
    return Computed(replace(value.node, op=Map("multiply")), (value.args[0], inverse))


@dataclass(frozen=True, slots=True)
class _Store:
    value: Value
    window: Window
    order: Order


def _epilogue(
    reader: Reader, root: Element, value: Value, may_follow: Callable[[Node], bool]
) -> list[_Store]:
    """Takes along what needs just one element of the result for each of its own, and says what to store.

    `may_follow` tells the nodes that can be complete before the kernel starts.
    """
    storage = reader.storage
    members: dict[Node, tuple[Shape, _Store]] = {}

    def join(node: Node, point: Shape, value: Value, order: Order) -> None:
        order = storage.orders.get(node, order)
        if (window := reader.window(Element(node, point), order)) is not None:
            members[node] = point, _Store(value, window, order)
            for other in storage.readers[node]:
                heapq.heappush(waiting, storage.place[other])

    waiting: list[int] = []
    join(root.node, root.point, value, storage.order(root.node))
    budget, arrays, last = KERNEL_COST // 2, 0, -1
    while waiting:
        if last == (last := heapq.heappop(waiting)):
            continue
        node = storage.graph.nodes[last]
        first = next(arg for arg in node.args if arg in members)
        point, store = members[first]
        if isinstance(node.op, Transpose):
            join(node, viewed(node, point), store.value, tuple(map(node.op.order.index, store.order)))
        elif isinstance(node.op, Reshape):
            join(node, viewed(node, point), store.value, storage.order(node))
        elif isinstance(node.op, Map | Cast) and node.shape == _padded(first.shape, node, 1):
            point, args = _padded(point, node, 0), []
            for arg in operands(node.op, node.args, Element(node, point)):
                if arg.node in members:
                    args.append(members[arg.node][1].value if members[arg.node][0] == arg.point else None)
                else:
                    args.append(reader.value(arg, _SIDE_COST) if may_follow(arg.node) else None)
            sides = [x for x, arg in zip(args, node.args, strict=True) if x and arg not in members]
            spent, more = (
                own_cost(node) + sum(map(cost, sides)),
                len(windows(*sides)) + (node in storage.returned),
            )
            if None not in args and spent <= budget and arrays + more <= _MOST_ARRAYS:
                budget, arrays = budget - max(spent, 1), arrays + more
                added = len(node.shape) - len(first.shape)
                order = (*range(added), *[axis + added for axis in store.order])
                join(node, point, Computed(node, tuple(filter(None, args))), order)

    def stored(node: Node) -> bool:
        return node in storage.returned or any(other not in members for other in storage.readers[node])

    # What later kernels can have from another stored array at little cost is left to them.
    for node in reversed(list(members)[1:]):
        if node not in storage.returned and not any(other in members for other in storage.readers[node]):
            sources = [arg for arg in node.args if arg in members]
            if isinstance(node.op, View):
                if _is_free(node, members[sources[0]][1].order):
                    del members[node]
            elif own_cost(node) <= 1 and all(map(stored, sources)):
                del members[node]
    return [store for node, (_, store) in members.items() if stored(node)]


def _is_free(view: Node, order: Order) -> bool:
    """Whether NumPy could make this view without a copy, of an array that lies in `order`."""
    ((source, point, _),) = operands(view.op, view.args, Element(view, axis_symbols(view.shape)[1]))
    return not any(applications(dot(point, dense_strides(source.shape, order))))


def _padded(sizes: Shape, like: Node, filler: int) -> Shape:
    return (filler,) * (len(like.shape) - len(sizes)) + sizes


def _merged(loops: Sequence[Symbol], stores: Sequence[_Store], factors: Sequence[Value]) -> list[Axis]:
    arrays = [store.window for store in stores] + windows(*factors, *[store.value for store in stores])
    axes = [Axis(symbol, symbol.limit or 0) for symbol in loops]
    while True:
        for outer, inner in permutations(axes, 2):
            if all(outer.stride(window) == inner.stride(window) * inner.extent for window in arrays):
                axes = [replace(x, extent=x.extent * outer.extent) if x is inner else x for x in axes]
                axes.remove(outer)
                break
        else:
            return axes


def _fusion(
    stores: Sequence[_Store],
    axes: Sequence[Axis],
    sums: Mapping[Computed, tuple[Symbol, Contract, tuple[Value, Value]]],
) -> Fused:
    nodes: dict[tuple[Value, object], Node] = {}
    reads: dict[Node, Window] = {}

    def build(root: Value, axes: tuple[Axis, ...], role: object) -> Node:
        """Each factor has nodes of its own, for the kernel loads them in tiles of different shapes."""
        for value in postorder([root], lambda x: x.args if isinstance(x, Computed) and x not in sums else ()):
            if (value, role) in nodes:
                continue
            op = value.node.op
            args: tuple[Node, ...] = ()
            if isinstance(value, Window):
                strides = tuple(axis.stride(value) for axis in axes)
                op, shape = Input(strides), tuple(x.extent if x.stride(value) != 0 else 1 for x in axes)
            elif value in sums:
                index, op, factors = sums[value]
                inner = (*axes, Axis(index, index.limit or 0))
                args = tuple(build(factor, inner, (value, k)) for k, factor in enumerate(factors))
                shape = _stretched(args)[:-1] if role else tuple(axis.extent for axis in axes)
            else:
                args = tuple(nodes[arg, role] for arg in value.args)
                shape = _stretched(args)
            nodes[value, role] = Node(op, args, shape, value.node.dtype, value.node.line)
            if isinstance(value, Window):
                reads[nodes[value, role]] = value
        return nodes[root, role]

    results: list[Node] = []
    for store in stores:
        if (node := build(store.value, tuple(axes), None)) in results:
            node = nodes[store.window, None] = replace(node, op=Cast(), args=(node,))
        results.append(node)
    outputs = tuple(
        Output(node, tuple(range(len(axes))), tuple(axis.stride(store.window) for axis in axes))
        for node, store in zip(results, stores, strict=True)
    )
    fusion = Graph(tuple(reads), tuple(nodes.values()), outputs)
    return Fused(fusion, tuple(reads.values()), {store.window.node: store.order for store in stores})


def _stretched(args: Sequence[Node]) -> Shape:
    shapes = [arg.shape for arg in args if arg.shape]
    return tuple(next((n for n in extents if n != 1), 1) for extents in zip(*shapes, strict=True))

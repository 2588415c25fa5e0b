"""Which elements of its operands one element of an operation reads."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from itertools import accumulate, count
from typing import NamedTuple

from plait.base.dag import postorder
from plait.base.sizes import Shape, Size, Symbol, at_most, dense_strides, divide, dot, modulo, symbols
from plait.graph.ir import (
    Broadcast,
    Concat,
    Contract,
    Gather,
    Map,
    Node,
    Operation,
    Reduce,
    Reshape,
    Slice,
    Transpose,
)
from plait.graph.reductions import REDUCTIONS

_GATHERED = "@"  # begins the name of a symbol that stands for an index in the data


class Element(NamedTuple):
    """The element of `node` at `point`. It is read, and exists, only where no guard is negative."""

    node: Node
    point: Shape
    guards: tuple[Size, ...] = ()


def domain(node: Node) -> Shape:
    """The extents that computing `node` loops over: its own, or its operand's for a reduction."""
    return node.args[0].shape if isinstance(node.op, Reduce) else node.shape


def computation(node: Node) -> Hashable:
    """Equal for the siblings among the results of a reduction, and for no other nodes."""
    if isinstance(node.op, Reduce) and REDUCTIONS[node.op.name].count > 1:
        return node.op.name, node.op.axes, node.args, node.shape
    return node


def dimension_symbols(extents: Shape) -> tuple[Symbol, ...]:
    return tuple(Symbol(f"d{k}", 0, extent) for k, extent in enumerate(extents))


def result_dimensions(op: Operation, rank: int, domain_rank: int) -> tuple[int | None, ...]:
    """For each dimension of a result, that of the domain; `None` for a reduced one that is kept."""
    reduced = op.axes if isinstance(op, Reduce) else ()
    if rank == domain_rank:
        return tuple(None if k in reduced else k for k in range(rank))
    return tuple(k for k in range(domain_rank) if k not in reduced)


def operands(op: Operation, args: tuple[Node, ...], at: Element) -> list[Element]:
    """What `op` reads for the point `at` of its domain, one element for each of `args`."""
    shape, index, guards = at.node.shape, at.point, at.guards
    match op:
        case Map() | Broadcast():
            return [Element(arg, _stretched(arg.shape, shape, index), guards) for arg in args]
        case Contract():  # the point ends with the index that is summed over
            whole = (*shape, args[0].shape[-1])
            return [Element(arg, _stretched(arg.shape, whole, index), guards) for arg in args]
        case Gather(axes):
            unknown = iter(gathered_symbols(axes, args[0], at))
            point = tuple(next(unknown).size if k is None else index[k] for k in axes)
            indices = [Element(arg, _stretched(arg.shape, shape, index), guards) for arg in args[1:]]
            return [Element(args[0], point, guards), *indices]
        case Reshape():
            index = _reshaped(args[0].shape, shape, index)
        case Transpose(order):
            index = tuple(index[order.index(k)] for k in range(len(order)))
        case Slice(starts, steps):
            index = tuple(start + i * step for start, i, step in zip(starts, index, steps, strict=True))
        case Concat(axis):
            pieces = []
            for k, (arg, start) in enumerate(zip(args, piece_starts(args, axis), strict=True)):
                i = index[axis] - start
                tests = [i] * (k > 0) + [arg.shape[axis] - 1 - i] * (k < len(args) - 1)
                own = tuple(test for test in tests if not at_most(0, test))
                pieces.append(Element(arg, (*index[:axis], i, *index[axis + 1 :]), guards + own))
            return pieces
    return [Element(arg, index, guards) for arg in args]


def gathered_symbols(axes: tuple[int | None, ...], table: Node, at: Element) -> list[Symbol]:
    """What stands for each index of a gather. No loop has these, so no proof can rest on their values."""
    taken = {symbol.name for symbol in symbols(*at.point, *at.guards)}
    fresh = (name for k in count() if (name := f"{_GATHERED}{k}") not in taken)
    return [Symbol(next(fresh), 0, n) for k, n in zip(axes, table.shape, strict=True) if k is None]


def is_gathered(element: Element) -> bool:
    """Whether the data decide which element it is."""
    return any(symbol.name.startswith(_GATHERED) for symbol in symbols(*element.point))


def viewed(view: Node, point: Shape) -> Shape:
    """Where a transpose or a reshape shows the element of its operand at `point`."""
    if isinstance(view.op, Transpose):
        return tuple(point[axis] for axis in view.op.order)
    return _reshaped(view.shape, view.args[0].shape, point)


def piece_starts(args: tuple[Node, ...], axis: int) -> list[Size]:
    first: Size = 0
    return list(accumulate((arg.shape[axis] for arg in args[:-1]), initial=first))


def reach(first: list[Element], expand: Callable[[Element], list[Element] | None]) -> list[Element]:
    """The elements that `first` come down to: those for which `expand` gives `None`."""
    leaves: list[Element] = []

    def children(element: Element) -> list[Element]:
        below = expand(element)
        if below is None:
            leaves.append(element)
        return below or []

    postorder(first, children)
    return leaves


def _stretched(source: Shape, shape: Shape, index: Shape) -> Shape:
    if source == shape:
        return index
    skip = len(shape) - len(source)
    return tuple(0 if n == 1 and shape[skip + k] != 1 else index[skip + k] for k, n in enumerate(source))


def _reshaped(source: Shape, shape: Shape, index: Shape) -> Shape:
    if source and shape and source[0] == shape[0]:
        return (index[0], *_reshaped(source[1:], shape[1:], index[1:]))
    if source and shape and source[-1] == shape[-1]:
        return (*_reshaped(source[:-1], shape[:-1], index[:-1]), index[-1])
    flat = dot([0 if n == 1 else i for i, n in zip(index, shape, strict=True)], dense_strides(shape))
    first = next((k for k, n in enumerate(source) if n != 1), 0)
    digits: list[Size] = []
    for k, n in reversed(list(enumerate(source))):  # one quotient from the last, so that they recombine
        digits.insert(0, 0 if n == 1 else flat if k == first else modulo(flat, n))
        flat = divide(flat, n)
    return tuple(digits)

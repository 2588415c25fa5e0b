"""Makes symbols of the numbers that differ between fusions of one structure.

A general kernel is reused only for a fusion that it equals once its symbols have values, and only if
the heuristics made the same calls for that fusion. So it gives the bits of a kernel compiled for those
very sizes, and a wrong guess at how numbers are related costs one more compile and nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, repeat
from typing import Literal, TypeAlias

from plait.auto.anchors import SMALL
from plait.auto.groups import SHORT
from plait.base.sizes import Shape, Size, Symbol, dense_strides, evaluate, product
from plait.graph.ir import (
    Constant,
    Graph,
    Input,
    Node,
    Operation,
    Reshape,
    SizeValue,
    Slice,
    free_symbols,
)
from plait.graph.printer import format_graph
from plait.schedule.schedule import Step

Role: TypeAlias = Literal["size", "bits"]
Numbers: TypeAlias = tuple[int, ...]
_ANY = Symbol("n").size


@dataclass(frozen=True, slots=True)
class Pattern:
    """A fusion with symbols, the calls that schedule it, and how to check that it covers another."""

    fusion: Graph
    steps: tuple[Step, ...]
    expressions: tuple[Size, ...]  # one for each number of the fusion, then for each of the calls
    places: dict[Symbol, int]  # the number that gives each symbol its value

    def bind(self, numbers: Numbers, steps: Sequence[Step]) -> tuple[int, ...] | None:
        """The kernel's size arguments for a fusion of this structure, if it covers that one."""
        values = {symbol: numbers[place] for symbol, place in self.places.items()}
        if any(symbol.low is not None and value < symbol.low for symbol, value in values.items()):
            return None
        pairs = set(zip(self.expressions, numbers + _extents(steps), strict=True))
        if any(evaluate(expression, values) != number for expression, number in pairs):
            return None
        return tuple(values[symbol] for symbol in free_symbols(self.fusion))


def abstract(fusion: Graph) -> tuple[str, Numbers]:
    """The fusion's structure, and the numbers taken out of it."""
    blank, found = _take_numbers(fusion)
    return f"{format_graph(blank)}{_short_rows(fusion)}", tuple(number for number, _ in found)


def _short_rows(fusion: Graph) -> list[int]:
    """The lengths of short rows in large arrays are structure: only a constant one is moved by shuffles."""
    rows = {
        evaluate(next(n for n in reversed(node.shape) if n != 1), {})
        for node in fusion.nodes
        if evaluate(product(node.shape), {}) > SMALL
    }
    return sorted(n for n in rows if n <= SHORT)


def abstract_steps(steps: Sequence[Step]) -> str:
    """The calls, less the extents that come from the shapes."""
    return repr(_with_extents(steps, repeat(_ANY)))


def generalise(fusion: Graph, steps: Sequence[Step], earlier: Sequence[Numbers]) -> Pattern:
    """The narrowest pattern that covers the fusion and the earlier numbers of its structure.

    Numbers that are equal in all examples become one symbol, and one that is always a product of
    others becomes that product. That keeps contiguous arrays and reshapes free of divisions.
    """
    found = _take_numbers(fusion)[1]
    columns = [(role, (*(other[k] for other in earlier), number)) for k, (number, role) in enumerate(found)]
    known: dict[tuple[Role, Numbers], Size] = {}
    places: dict[Symbol, int] = {}
    factors: dict[Numbers, Size] = {(k,) * (len(earlier) + 1): k for k in _reshape_ratios(fusion)}
    for place in sorted(range(len(columns)), key=lambda place: sum(map(abs, columns[place][1]))):
        role, column = key = columns[place]
        if key in known:
            continue
        size = (
            column[0] if len(set(column)) == 1 else _as_product(column, factors) if role == "size" else None
        )
        if size is None:
            symbol = Symbol(f"n{len(places)}", 0 if role == "size" and min(column) >= 0 else None)
            places[symbol], size = place, symbol.size
        known[key] = size
        if role == "size" and min(column) > 1:
            factors[column] = size
    latest: dict[Numbers, Size] = {column[-1:]: size for column, size in factors.items()}
    extents = [latest.get((n,)) or _as_product((n,), latest) or n for n in _extents(steps)]
    sizes = [known[key] for key in columns]
    remaining = iter(sizes)
    general = _map_numbers(fusion, lambda value, role: next(remaining))
    return Pattern(general, _with_extents(steps, iter(extents)), (*sizes, *extents), places)


def _map_numbers(fusion: Graph, change: Callable[[Size, Role], Size]) -> Graph:
    """Change the numbers that are not structure, as extents of 0 or 1 and unit strides are."""

    def sizes(values: Shape, structural: tuple[int, ...]) -> Shape:
        return tuple([value if value in structural else change(value, "size") for value in values])

    copies: dict[Node, Node] = {}
    for node in fusion.nodes:
        op: Operation = node.op
        match op:
            case Input(strides):
                op = Input(sizes(strides, (-1, 0, 1)))
            case Constant(bits):
                op = Constant(change(bits, "bits"))
            case SizeValue(size):
                op = SizeValue(change(size, "size"))
            case Slice(starts, steps):
                op = Slice(sizes(starts, ()), sizes(steps, (-1, 1)))
        args = tuple([copies[arg] for arg in node.args])
        copies[node] = Node(op, args, sizes(node.shape, (0, 1)), node.dtype, node.line)
    fusion = fusion.rebuilt(copies)
    outputs = [replace(o, strides=o.strides and sizes(o.strides, (-1, 0, 1))) for o in fusion.outputs]
    return replace(fusion, outputs=tuple(outputs))


def _take_numbers(fusion: Graph) -> tuple[Graph, list[tuple[int, Role]]]:
    found: list[tuple[int, Role]] = []

    def take(value: Size, role: Role) -> Size:
        found.append((evaluate(value, {}), role))
        return _ANY

    return _map_numbers(fusion, take), found


def _extents(steps: Sequence[Step]) -> Numbers:
    return tuple(step.args[1] for step in steps if step.method == "unflatten")


def _with_extents(steps: Sequence[Step], extents: Iterator[Size]) -> tuple[Step, ...]:
    return tuple(s._replace(args=(s.args[0], next(extents))) if s.method == "unflatten" else s for s in steps)


def _as_product(column: Numbers, factors: dict[Numbers, Size], depth: int = 3) -> Size | None:
    for factor, size in reversed(factors.items()):
        if min(column) > 0 and all(n % f == 0 for n, f in zip(column, factor, strict=True)):
            rest = tuple(n // f for n, f in zip(column, factor, strict=True))
            if other := factors.get(rest) or (_as_product(rest, factors, depth - 1) if depth > 1 else None):
                return size * other
    return None


def _reshape_ratios(fusion: Graph) -> set[int]:
    """Extents that no shape shows: 4 for `[8, 3]` reshaped to `[2, 12]`."""
    ratios = set()
    for node in fusion.nodes:
        if isinstance(node.op, Reshape):
            cuts = sorted(
                {evaluate(s, {}) for shape in (node.shape, node.args[0].shape) for s in dense_strides(shape)}
            )
            ratios |= {b // a for a, b in pairwise(cuts) if a and b % a == 0}
    return ratios

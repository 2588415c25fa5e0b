"""The memory that a statement walks through, as rows of neighbouring elements."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from plait.base.sizes import Size, Symbol, at_most, bounds, linear, product, substitute, symbols
from plait.base.source import Line
from plait.cpu.target import LINE
from plait.loops.expr import Buffer, Expr, Index, Load, index, subexpressions
from plait.loops.ir import Bind, Block, For, If, Nested, Prefetch, Statement, Store, expressions, windows


@dataclass(frozen=True, slots=True)
class Footprint:
    """`length` elements from `base` on, and the same again along `axes`: extents and strides, outer first."""

    buffer: Buffer
    base: Size
    length: Size
    axes: tuple[tuple[Size, Size], ...]
    write: bool

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols(self.base, self.length, *[size for axis in self.axes for size in axis])

    @property
    def bytes(self) -> Size:
        return self.length * product(extent for extent, _ in self.axes) * self.buffer.dtype.itemsize

    def at(self, values: Mapping[Symbol, Size]) -> Footprint:
        axes = tuple((substitute(extent, values), substitute(stride, values)) for extent, stride in self.axes)
        return replace(
            self, base=substitute(self.base, values), length=substitute(self.length, values), axes=axes
        )

    def prefetches(self, line: Line | None) -> Statement:
        """Loops with a prefetch for every element, from which `footprints` gives this one back."""
        axes = [*self.axes, (self.length, 1)]
        counters = [Symbol(f"ahead{k}", 0, extent) for k, (extent, _) in enumerate(axes)]
        at = self.base + sum(var.size * stride for var, (_, stride) in zip(counters, axes, strict=True))
        nest: Statement = Prefetch(self.buffer, index(at), self.write, line=line)
        for var in reversed(counters):
            nest = For(var, var.limit or 0, "serial", (nest,))
        return nest


def footprints(block: Block, loops: tuple[For, ...] = ()) -> Iterator[Footprint]:
    """Those of the accesses to inputs and outputs that are affine in the loops around them."""
    for position, statement in enumerate(block):
        if isinstance(statement, Bind):
            symbol, value = statement.symbol, statement.value
            for each in footprints(block[position + 1 :], loops):
                if isinstance(value, Index) and symbols(value.base).isdisjoint(loop.var for loop in loops):
                    yield each.at({symbol: value.base})
                elif symbol not in each.symbols:
                    yield each
            return
        found = [
            _footprint(buffer, base, axes, write, loops)
            for buffer, base, axes, write in _accesses(statement)
            if buffer.memory in ("input", "output")
        ]
        if isinstance(statement, Nested):
            found += footprints(statement.body, (*loops, statement) if isinstance(statement, For) else loops)
        if isinstance(statement, If) and not found:
            found += footprints(statement.otherwise, loops)
        yield from filter(None, found)


def _accesses(statement: Statement) -> Iterator[tuple[Buffer, Size, list[tuple[Size, Size]], bool]]:
    used = windows(statement)
    for k, window in enumerate(used, 1):
        axes: list[tuple[Size, Size]] = list(zip(window.shape, window.strides, strict=True))
        yield window.array.buffer, window.offset, axes, k == len(used)
    loads = [expr for expr in subexpressions(*expressions(statement)) if isinstance(expr, Load)]
    single: list[tuple[Buffer, Expr, bool]] = [(each.buffer, each.args[0], False) for each in loads]
    if isinstance(statement, Store | Prefetch):
        single.append((statement.buffer, statement.index, isinstance(statement, Store) or statement.write))
    for buffer, at, write in single:
        if isinstance(at, Index):
            yield buffer, at.base, [(at.lanes, at.stride)], write


def _last_iteration(loops: tuple[For, ...]) -> dict[Symbol, Size]:
    last: dict[Symbol, Size] = {}
    for loop in loops:
        last[loop.var] = substitute(loop.stop, last) - 1
    return last


def _footprint(
    buffer: Buffer, base: Size, own: list[tuple[Size, Size]], write: bool, loops: tuple[For, ...]
) -> Footprint | None:
    # Each axis has a stride, the extent that it has at first, and its index at the very end.
    axes = [(stride, extent, extent - 1) for extent, stride in own]
    first, last = {loop.var: 0 for loop in loops}, _last_iteration(loops)
    for loop in reversed(loops):
        if (line := linear(base, loop.var)) is None or not symbols(line[0]).isdisjoint(first):
            return None
        base = line[1]
        limit = loop.var.limit if symbols(loop.stop) & first.keys() else None
        axes.append((line[0], substitute(loop.stop if limit is None else limit, first), last[loop.var]))
    axes = [axis for axis in axes if axis[0] != 0 and axis[1] != 1]
    for k, (stride, extent, end) in enumerate(axes):
        if at_most(stride, -1):
            base, axes[k] = base + stride * (extent - 1), (-stride, extent, end)
    near = [a for a in axes if isinstance(a[0], int) and a[0] * buffer.dtype.itemsize <= LINE]
    span: Size = 1
    length: Size = 1
    joining = min(near, key=lambda axis: bounds(axis[0]), default=None)
    while joining:  # an axis that goes on where the row ends makes it longer
        axes.remove(joining)
        span, length = joining[0] * joining[1], length + joining[0] * joining[2]
        joining = next((axis for axis in axes if axis[0] == span or _pads(axis[0], span)), None)
    return Footprint(buffer, base, length, tuple((extent, stride) for stride, extent, _ in axes[::-1]), write)


def _pads(stride: Size, span: Size) -> bool:
    return isinstance(stride, int) and isinstance(span, int) and stride <= span

"""Where the values of one region lie while it is lowered, and when its pure steps are computed.

Pure steps stay *pending* until an effect needs one of them. Then all are computed, as one fusion, and only
those that something later reads are stored. A buffer whose value is dead is used again where that saves a
copy, which is how an accumulator stays in one place through a loop.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from plait.base.sizes import Shape, Size, Symbol, product
from plait.base.source import Line
from plait.graph.constants import constant_value
from plait.graph.ir import Cast, Constant, Map, Node, SizeValue
from plait.loops.expr import Buffer, Expr, const, index, prim
from plait.loops.ir import Allocate, Array, Bind, Block, Copy, Statement, Store, Window, allocate
from plait.runtime.targets import Machine
from plait.tiles import ir
from plait.tiles.elements import element
from plait.tiles.fusions import compute
from plait.tiles.values import Facts, is_view, view

_FAR = 1 << 62  # an offset beyond this is as far outside as any, and sums with it cannot overflow


@dataclass
class Context:
    """What the regions of a kernel share. `fills` are for the loads that their one store carries out."""

    facts: Facts
    target: Machine
    needs: dict[Node, Shape]
    windows: dict[Node, Window] = field(default_factory=dict)
    fills: dict[Node, Expr] = field(default_factory=dict)
    carries: set[Buffer] = field(default_factory=set)
    numbers: Iterator[int] = field(default_factory=count)


class Frame:
    """With `in_place`, loads and stores may use the arrays' own memory, where `Redirect` can arrange it."""

    def __init__(self, context: Context, region: ir.Region, in_place: bool) -> None:
        self.context, self.facts, self.windows = context, context.facts, context.windows
        self.in_place = in_place
        self.statements: list[Statement] = []
        self.buffers: list[Buffer] = []
        self.pending: dict[Node, None] = {}
        self.owned: dict[Buffer, Node | None] = {}  # packed buffers that it may overwrite, and what they hold
        self.wishes: dict[Node, Array] = {}  # where values would otherwise be copied to
        self.position = 0  # of the step that is being lowered, stages flattened
        self.last_read: dict[Node, int] = {}
        self.last_write: dict[Buffer, int] = {}
        self.steps = list(ir.flatten(region.steps))
        for position, step in enumerate(self.steps):
            if not isinstance(step, Node) or (self.facts.users[step] and step not in self.facts.free):
                self.last_read.update(dict.fromkeys(self.facts.sources(*ir.uses(step)), position))
            for inner in ir.walk([step]):
                if isinstance(inner, ir.Store | ir.Scatter):
                    self.last_write[inner.array.buffer] = position
        self.last_read.update(dict.fromkeys(self.facts.sources(*region.results), len(self.steps)))

    def block(self) -> Block:
        return allocate(self.buffers, tuple(self.statements))

    def fresh(self, like: Node, role: str = "tile") -> Array:
        buffer = Buffer(f"{role}{next(self.context.numbers)}", like.dtype, "local", product(like.shape))
        self.buffers.append(buffer)
        return Array.packed(buffer, like.shape)

    def hold(self, value: Node, array: Array) -> Window:
        """From now on the value lies in this packed array, which is the frame's own."""
        self.owned[array.buffer] = value
        self.windows[value] = array.whole
        return self.windows[value]

    def copy(self, source: Window, target: Window, line: Line | None) -> None:
        if source != target:
            self.statements.append(Copy(source, target, line=line))

    @contextmanager
    def one_statement(self, line: Line | None) -> Iterator[None]:
        """So that no symbol is bound in one statement of a pipelined loop and used in another."""
        first = len(self.statements)
        yield
        if not self.in_place and len(self.statements) > first + 1:
            self.statements[first:] = [Allocate((), tuple(self.statements[first:]), line)]

    # Reading values

    def need(self, values: Iterable[Node]) -> None:
        if any(source in self.pending for source in self.facts.sources(*values)):
            self.flush()

    def window(self, value: Node) -> Window:
        """Where a value that is not pending lies. A free one may have to be written out first."""
        if value in self.windows:
            return self.windows[value]
        if is_view(value):
            return view(value, self.window(value.args[0]))
        array = self.fresh(value)
        if isinstance(value.op, Constant | SizeValue):
            self.statements.append(Store(array.buffer, index(0), self.scalar(value), None, value.line))
        else:
            self.statements.append(compute({value: array}, self.windows, self.context.target))
        return array.whole

    def scalar(self, value: Node) -> Expr:
        match value.op:
            case Constant() as constant:
                return constant_value(constant, value.dtype)
            case SizeValue(size):
                return index(size)
        return element(self.window(value))

    def size(self, value: Node) -> Size:
        if (known := ir.as_size(value)) is not None:
            return max(-_FAR, min(known, _FAR)) if isinstance(known, int) else known
        symbol = Symbol(f"offset{next(self.context.numbers)}", -_FAR, _FAR + 1)
        clamped = prim("min", prim("max", self.scalar(value), -_FAR), const(_FAR, value.dtype))
        self.statements.append(Bind(symbol, clamped, value.line))
        return symbol.size

    # Using buffers again

    def is_stable(self, buffer: Buffer) -> bool:
        """Whether nothing writes it for as long as a value of this region can be read."""
        return self.last_write.get(buffer, -1) < self.position and buffer not in self.facts.atomic

    def is_spare(self, buffer: Buffer, others: Iterable[Node]) -> bool:
        """Whether this step may overwrite the buffer, though it goes on to read `others`."""
        if buffer not in self.owned:
            return False
        if (held := self.owned[buffer]) is None:
            return True
        if self.last_read.get(held, -1) > self.position or held in self.facts.sources(*others):
            return False
        if any(held in self.facts.sources(*node.args) for node in self.pending):
            self.flush()
        return self.owned[buffer] is held

    def take(self, value: Node, others: Iterable[Node], successor: Node, line: Line | None) -> Array:
        """An array that holds the value, which this step may overwrite with `successor`."""
        others, window = list(others), self.window(value)
        if self.owned.get(window.array.buffer) is value and self.is_spare(window.array.buffer, others):
            return window.array
        array = self.room(successor, [value, *others])
        self.copy(window, array.whole, line)
        return array

    def room(self, value: Node, others: Iterable[Node]) -> Array:
        """Where this step may put a new value."""
        wish = self.wishes.get(value)
        return wish if wish is not None and self.is_spare(wish.buffer, others) else self.fresh(value)

    def flush(self, placed: tuple[Node, Array] | None = None) -> None:
        """Computes the pending steps. `placed` says where one goes that is read no more."""
        nodes, self.pending = list(self.pending), {}
        wanted = [node for node in nodes if self.last_read[node] >= self.position]
        results = dict([placed] if placed else [])
        for node in wanted:
            if node not in results:
                wish = self.wishes.get(node)
                fits = wish is not None and self._can_replace(wish.buffer, node, nodes, wanted)
                results[node] = wish if wish is not None and fits else self.fresh(node)
                self.owned[results[node].buffer] = node
        if results:
            self.statements.append(compute(results, self.windows, self.context.target))
            self.windows.update((node, array.whole) for node, array in results.items())

    def _can_replace(self, buffer: Buffer, result: Node, nodes: list[Node], wanted: list[Node]) -> bool:
        """Whether each element of the old value is read only for the same element of `result`."""
        if buffer not in self.owned or (old := self.owned[buffer]) is None:
            return buffer in self.owned
        if self.last_read.get(old, -1) >= self.position:
            return False
        derived = {old}
        for node in nodes:
            if not derived.isdisjoint(self.facts.sources(*node.args)):
                views = [arg for arg in node.args if arg in self.facts.free]
                aligned = isinstance(node.op, Map | Cast) and node.shape == old.shape
                if not aligned or not derived.isdisjoint(self.facts.sources(*views)):
                    return False
                if node is not result:
                    derived.add(node)
        return derived.isdisjoint(wanted)

    def deliver(self, moves: Iterable[tuple[Node, Array]]) -> None:
        """Copies values to their arrays as if all at once, since carried values may swap places."""
        moves = list(moves)
        self.need(value for value, _ in moves)
        targets = {array.buffer for _, array in moves}
        copies = []
        for value, array in moves:
            source = self.window(value)
            if source != array.whole and source.array.buffer in targets:
                self.copy(source, source := self.fresh(value).whole, value.line)
            copies.append((source, array.whole, value.line))
        for copy in copies:
            self.copy(*copy)

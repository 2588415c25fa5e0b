"""The memory that an array shares with its views. Reading and writing through a view become pure nodes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from plait.base.sizes import Shape, Size, evaluate
from plait.graph import ir
from plait.graph.ir import Node
from plait.trace.boxes import Box, Span, lengths, whole
from plait.trace.contents import Contents
from plait.trace.dispatch import NO_MUTATION, refuse
from plait.trace.host import Term
from plait.trace.layout import undone
from plait.trace.patches import Patch, patched, reshaped, transposed

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """A view: `take(parent, how)` makes the real one. `how` may hold symbolic sizes.

    The operations of the nodes in `path` lead from the parent to the view, and `node` is the last of them.
    """

    parent: Step | None
    take: Callable[[Any, Any], Any]
    how: Any
    node: Node
    path: tuple[Node, ...]
    strides: Shape
    offset: Size


class Scattered(NamedTuple):
    """A write that changed a view only at these indices."""

    step: Step | None
    routine: ir.Scatter
    operands: tuple[Node, ...]


@dataclass(eq=False, slots=True)
class Memory:
    """`node` is its first value, and `source` the argument that it is, if it is one."""

    tracer: Tracer
    node: Node
    strides: Shape
    source: Term | None = None
    version: int = 0  # how often it was written
    contents: Contents | None = None
    written: dict[tuple[Size, Shape, Shape], Step | None] = field(default_factory=dict)  # an argument's views
    latest: tuple[object, Node] | None = None  # the last view written, if it is no box, and its value
    scattered: list[Scattered] = field(default_factory=list)
    read_after: int = 0  # how many arguments had been changed at the last read

    def read(self, step: Step | None) -> Node:
        """The present value of a view, or of the whole."""
        node = (step or self).node
        if self.contents is None or 0 in node.shape:
            return node
        if self.latest is not None and self.latest[0] == self.place(step):
            return self.latest[1]
        route = Route(self.tracer, self.contents.box, step)
        return route.values(self.contents.read(route.box))[-1]

    def write(self, step: Step | None, value: Node) -> None:
        if 0 in value.shape:
            return
        self.contents = self.contents or Contents(self.tracer, self.node)
        route = Route(self.tracer, self.contents.box, step)
        self.contents.write(route.box, route.inverse(value, self.contents))
        self.version, self.latest = (
            self.version + 1,
            None if route.fills_its_box else (self.place(step), value),
        )
        if self.source is not None:
            self.tracer.changed.setdefault(self)
            self.written[self.place(step)] = step

    def place(self, step: Step | None) -> tuple[Size, Shape, Shape]:
        """The offset, the shape and the strides of a view."""
        return step.offset if step else 0, (step or self).node.shape, (step or self).strides


class Route:
    """The way from a memory to a view: a `box`, its axes reversed and reordered, and then the `rest`."""

    def __init__(self, tracer: Tracer, box: Box, step: Step | None) -> None:
        self.tracer, self.shape = tracer, lengths(box)
        path: list[Node] = []
        while step is not None:
            path[:0], step = step.path, step.parent
        slices = [(span.start, span.length, 1) for span in box]
        axes: list[int | None] = [*range(len(box))]  # of the memory, for each of the view's
        while path:
            shape = tracer.assume.resolve_all(path[0].shape)
            match path[0].op:
                case ir.Slice(starts, steps):
                    for axis, start, length, by in zip(axes, starts, shape, steps, strict=True):
                        if axis is not None:
                            first, _, apart = slices[axis]
                            first += tracer.assume.resolve(start) * apart
                            slices[axis] = first, length, evaluate(by, {}) * apart
                case ir.Transpose(order):
                    axes = [axes[k] for k in order]
                case ir.Reshape() if _proper(shape) == _proper(self.shape):
                    kept = iter(axis for axis, n in zip(axes, self.shape, strict=True) if n != 1)
                    axes = [None if n == 1 else next(kept) for n in shape]
                case _:
                    break
            self.shape, path = shape, path[1:]
        self.rest = path
        self.box = tuple(Span.of(*each) for each in slices)
        self._steps = tuple(by for _, _, by in slices)
        shown = [axis for axis in axes if axis is not None and slices[axis][1] != 1]
        places = iter(shown)
        self._order = tuple(next(places) if k in shown else k for k in range(len(box)))

    def values(self, boxed: Node) -> list[Node]:
        """From the value of the box, that before and after each node of the rest."""
        tracer = self.tracer
        turned = transposed(tracer, _reversed(tracer, boxed, self._steps), self._order)
        nodes = [reshaped(tracer, turned, self.shape)]
        for node in self.rest:
            nodes.append(tracer.emit(node.op, (nodes[-1],), node.shape, node.dtype))
        return nodes

    def inverse(self, value: Node, contents: Contents) -> Node:
        """The value of the box once the view has `value`."""
        tracer = self.tracer
        partial = any(isinstance(node.op, ir.Slice) for node in self.rest)
        before = self.values(contents.read(self.box)) if partial else []
        for k, node in reversed(list(enumerate(self.rest))):
            match node.op:
                case ir.Reshape():
                    value = reshaped(tracer, value, self.rest[k - 1].shape if k else self.shape)
                case ir.Transpose(order):
                    value = transposed(tracer, value, undone(order))
                case ir.Slice(starts, steps):
                    apart = tuple(evaluate(by, {}) for by in steps)
                    box = tuple(map(Span.of, *map(tracer.assume.resolve_all, (starts, node.shape)), apart))
                    value = patched(tracer, before[k], [Patch(box, _reversed(tracer, value, apart))])
                case _:
                    raise refuse("a write goes through a view whose elements share memory", NO_MUTATION)
        value = reshaped(tracer, value, tuple(self.box[axis].length for axis in self._order))
        return _reversed(tracer, transposed(tracer, value, undone(self._order)), self._steps)

    @property
    def fills_its_box(self) -> bool:
        return not any(isinstance(node.op, ir.Slice) for node in self.rest)


def _proper(shape: Shape) -> list[Size]:
    return [extent for extent in shape if extent != 1]


def _reversed(tracer: Tracer, node: Node, steps: tuple[int, ...]) -> Node:
    """Along the axes whose step is negative."""
    signs = tuple(-1 if by < 0 and n != 1 else 1 for n, by in zip(node.shape, steps, strict=True))
    if -1 not in signs:
        return node
    starts = tuple(span.last if sign < 0 else 0 for span, sign in zip(whole(node.shape), signs, strict=True))
    return tracer.emit(ir.Slice(starts, signs), (node,), node.shape, node.dtype)

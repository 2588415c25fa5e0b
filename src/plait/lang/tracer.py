"""What the two ways of running a kernel's Python code share: scopes, limits, and the steps that they take.

`recording.Recorder` keeps each step of the tile IR, and `eager.Eager` carries it out at once. Every rule
about shapes and dtypes is applied before that, so the two cannot disagree.
"""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from plait.base.dtypes import I64, DType
from plait.base.errors import ShapeError, TraceError
from plait.base.sizes import Shape, Size, dense_strides
from plait.base.source import Line, user_line
from plait.graph import ir as graph
from plait.graph.ir import Node
from plait.loops.ir import Array, Pipeline
from plait.tiles import ir
from plait.trace import Traced, Tracer, current

LARGEST_TILE = 16 << 20  # bytes
SIZE_LIMIT = 1 << 40  # of extents and strides, so that arithmetic on them provably fits in an int64
TRIP_LIMIT = 1 << 50
MOST_LEVELS = 64  # of loops and branches: every pass recurses into them
CAST = "Use .astype(dtype) for a cast."
CONSTANT = "Make it a keyword-only parameter of the kernel. A size of that name is then bound to it."
OPERATIONS = "Tiles have elementwise operations, reductions, reshapes, slices and pl.dot."

_PURE = (
    *(graph.Constant, graph.SizeValue, graph.Map, graph.Cast, graph.Reduce, graph.Concat),
    *(graph.Broadcast, graph.Reshape, graph.Transpose, graph.Slice),
)

Path: TypeAlias = tuple[int, ...]
Body: TypeAlias = Callable[..., ir.Values]
"""Calls a function of the user's on nodes, and checks what it returns."""


class KindError(TraceError, TypeError):
    """A value of the wrong kind, for which NumPy or Python would raise a TypeError."""


class InspectionError(TraceError):
    """A look at a value, which only the eager target can give."""


@dataclass(eq=False, slots=True)
class Scope:
    """The kernel, or one run of a body or a branch. Its values may be used while it is `open`.

    `path` is its place among the kernel's loops and branches, which is the same on every target.
    """

    tracer: KernelTracer
    name: str
    line: Line | None
    path: Path
    open: bool = True
    staging: bool = False  # inside a pl.stage
    children: int = 0
    steps: list[ir.Step] = field(default_factory=list)
    at_end: list[Callable[[], None]] = field(default_factory=list)

    def finish(self) -> None:
        """Not after an error: then its buffers stay, for a debugger to look at."""
        for action in self.at_end:
            action()


@dataclass(eq=False, slots=True)
class AsyncScope:
    """Recording keeps its `steps`. Eager keeps the `reads` of writable buffers behind each of its values."""

    queue: int
    line: Line | None
    steps: tuple[ir.Step, ...] = ()
    reads: dict[Node, dict[ir.Step, Any]] = field(default_factory=dict)


class KernelTracer(Tracer, ABC):
    """`ids` are the program's place in the `grid`."""

    whole_graph = False  # einsum and its like become products and sums

    def __init__(self, grid: Shape, ids: Shape) -> None:
        super().__init__()
        self.grid, self.ids = grid, ids
        self.root = self.scope = Scope(self, "kernel", None, ())
        self.weakness: dict[Path, tuple[bool, ...]] = {}  # of each cond's results, which takes both branches
        self.async_scope: AsyncScope | None = None  # the one that is open
        self.async_scopes: list[AsyncScope] = []  # those that were recorded

    @abstractmethod
    def add(self, step: ir.Step) -> None:
        """The next step of the present scope. It has no regions."""

    @abstractmethod
    def leaf(self, shape: Shape, dtype: DType) -> Node:
        """A value for a step to define."""

    @abstractmethod
    def table(self, array: Any) -> Array:
        """A real array that the kernel's code uses, as an input."""

    @abstractmethod
    def require(self, failed: Node, error: ShapeError) -> None:
        """Raise the error from the call if a bool scalar is true."""

    @abstractmethod
    def for_loop(self, trips: Size | Node, inits: ir.Values, body: Body, pipeline: Pipeline) -> ir.Values:
        """`body` takes the number of the trip, as a size, and the carried values."""

    @abstractmethod
    def while_loop(self, inits: ir.Values, test: Body, body: Body) -> ir.Values: ...

    @abstractmethod
    def cond(self, predicate: Node, if_true: Body, if_false: Body) -> ir.Values: ...

    def value_of(self, value: Node | Size | Array, what: str, instead: str = CAST) -> Any:
        """The array that a value is, for `what` to show."""
        raise InspectionError(
            f"{what} needs a value that is known only at run time",
            user_line(),
            f'{instead} To look at values, run the kernel with .on("eager").',
        )

    def scratch_name(self) -> str:
        """The variable that the user's line assigns to, for messages and listings."""
        return (self.line and self.line.assigned()) or "scratch"

    def next_path(self) -> Path:
        """The place of the next loop or cond."""
        return (*self.scope.path, self.scope.children)

    def branches(self, name: str) -> Callable[[int], contextlib.AbstractContextManager[Scope]]:
        """For the next loop or cond, a way to enter each of its parts, any number of times."""
        outer, path, line = self.scope, self.next_path(), self.line
        if len(outer.path) >= 2 * MOST_LEVELS:  # a place and a part for each
            problem = f"loops and branches nest more than {MOST_LEVELS} deep, which is the limit of a kernel"
            raise TraceError(problem, line, "Merge some loops, or choose between values with np.where.")
        outer.children += 1

        @contextlib.contextmanager
        def enter(part: int) -> Iterator[Scope]:
            scope = self.scope = Scope(self, name, line, (*path, part))
            try:
                yield scope
                scope.finish()
            finally:
                scope.open, self.scope, self.line = False, outer, line

        return enter

    def emit(self, op: graph.Operation, args: tuple[Node, ...], shape: Shape, dtype: DType) -> Node:
        if not isinstance(op, _PURE):
            raise TraceError("this operation has no form for tiles", self.line, OPERATIONS)
        self.check_size(shape, dtype)
        return self.pure(Node(op, args, shape, dtype, self.line))

    def pure(self, node: Node) -> Node:
        self.add(node)
        return node

    def check_size(self, shape: Any, dtype: DType, what: str = "tile") -> None:
        if (size := math.prod(shape) * dtype.itemsize) > LARGEST_TILE:
            raise ShapeError(
                f"a {what} of {dtype}{list(shape)} is too large: it takes {size:,} bytes, "
                f"and the limit is {LARGEST_TILE >> 20} MiB",
                self.line,
                "Use smaller tiles, and cover the data with the grid or a pl.for_loop.",
            )

    def size_node(self, size: Size) -> Node:
        op = graph.Constant(size) if isinstance(size, int) else graph.SizeValue(size)
        return self.emit(op, (), (), I64)

    def _constant(self, array: Any) -> Traced:
        dtype = self.supported(array.dtype.newbyteorder("="))
        self.check_size(array.shape, dtype)
        copy = np.array(array, dtype, order="C")
        bits = copy.view(f"u{dtype.itemsize}").ravel()
        if not bits.size or (bits == bits[0]).all():
            node = self.node(copy.flat[0] if bits.size else dtype.type(0), dtype)
            node = self.emit(graph.Broadcast(), (node,), copy.shape, dtype) if copy.ndim else node
        else:
            node, starts = self.leaf(copy.shape, dtype), (self.size_node(0),) * copy.ndim
            self.add(ir.Load(node, self.table(copy), starts, self.node(0, dtype), None, self.line))
        return Traced(self, node, dense_strides(copy.shape))


def active(what: str) -> KernelTracer:
    """The tracer of the kernel that is running on this thread. Its next steps get the user's line."""
    tracer, line = current(), user_line()
    if not isinstance(tracer, KernelTracer):
        raise TraceError(
            f"{what} is used outside a kernel", line, "Use it in a function under @plait.kernel(signature)."
        )
    tracer.line = line
    tracer.count()
    return tracer


def check_scope(scope: Scope, what: str = "value") -> None:
    """Refuse something whose scope has ended, or that belongs to another kernel."""
    if scope.tracer is not current() or (not scope.open and not scope.path):
        raise TraceError(
            f"a {what} escapes its kernel: it is used afterwards, in another kernel or on another thread",
            user_line(),
            "Store it into an output.",
        )
    if not scope.open:
        hand_on = "Return it from both branches" if scope.name == "cond" else "Carry it with init_args"
        raise TraceError(
            f"a {what} escapes its region: it was made inside the {scope.name} at {scope.line}",
            user_line(),
            f"{hand_on}, and use the result." if what == "value" else f"Allocate it before the {scope.name}.",
        )

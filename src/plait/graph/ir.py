"""The graph: pure SSA over whole arrays, whose extents may be symbolic.

A node is an operation applied to earlier nodes. Promotion and weak scalars are the tracer's business:
here every cast is a node, and only broadcasting is implicit, right-aligned, in `Map` and `Broadcast`.
A dimension broadcasts if its extent is the integer 1, never because a symbol happens to be 1.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from plait.base.dtypes import DType
from plait.base.sizes import Shape, Size, Symbol, dense_strides, symbols
from plait.base.source import Line


@dataclass(frozen=True, slots=True)
class Input:
    """An aligned array in native byte order. Strides count elements, and may be zero or negative."""

    strides: Shape


@dataclass(frozen=True, slots=True)
class Constant:
    """A number of shape (), as the signed integer with the same bits.

    Bits tell 0.0 from -0.0, and let a constant become a kernel's run-time parameter like any size.
    """

    bits: Size

    @staticmethod
    def of(value: object, dtype: DType) -> Constant:
        return Constant(int(np.asarray(value, dtype).view(f"i{dtype.itemsize}")))

    def value(self, dtype: DType) -> bool | int | float:
        number: bool | int | float = np.asarray(self.bits, f"i{dtype.itemsize}").view(dtype).item()
        return number


@dataclass(frozen=True, slots=True)
class SizeValue:
    """A size as an int64 of shape ()."""

    size: Size


@dataclass(frozen=True, slots=True)
class Map:
    """A row of `ops.OPS`, element by element. The arguments have the dtypes of one of its NumPy loops."""

    name: str


@dataclass(frozen=True, slots=True)
class Cast:
    """The argument as the node's dtype; a copy if that is its own."""


@dataclass(frozen=True, slots=True)
class Reduce:
    """A row of `reductions.REDUCTIONS` over sorted `axes`, of which there is at least one.

    The node's shape keeps them as 1 or drops them all. Its dtype is the argument's, or int64 for a count
    or for a position among the reduced elements, in C order. A row with several results has a node for
    each, and those that differ only in `result` are siblings: one computation.
    """

    name: str
    axes: tuple[int, ...]
    result: int = 0


@dataclass(frozen=True, slots=True)
class Broadcast:
    """The argument, stretched to the node's shape."""


@dataclass(frozen=True, slots=True)
class Reshape:
    """The argument's elements, in C order, in the node's shape."""


@dataclass(frozen=True, slots=True)
class Transpose:
    order: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Slice:
    """Element `i` of each axis is element `start + i * step` of the argument, which has the same rank."""

    starts: Shape
    steps: Shape


@dataclass(frozen=True, slots=True)
class Concat:
    axis: int


@dataclass(frozen=True, slots=True)
class Gather:
    """Elements of the first argument, the table. Each of its axes follows the node's axis that `axes` names.

    Where that is `None`, the next argument gives the index: int64, and broadcast to the node's shape. Such an
    axis is not empty, and any index outside it stands for its last element. Raising is the tracer's business.
    """

    axes: tuple[int | None, ...]


@dataclass(frozen=True, slots=True)
class Scan:
    """The running results of a row of `ops.OPS` along `axis`, each rounded to the argument's dtype."""

    name: str
    axis: int


@dataclass(frozen=True, slots=True)
class Contract:
    """Every matrix product: the sum over the last axis of `a * b`, whose other axes broadcast.

    The arguments have one axis more than the node. Half precision accumulates in float32, and bool with `or`.
    For a GPU, the result of half-precision arguments may be float32.
    With a `softmax`, which only the fusions of attention have, `a` is first normalised along that axis.
    """

    softmax: Literal["shifted", "plain"] | None = None  # whether its maximum is subtracted before `exp`
    symmetric: bool = False  # in a GEMM's fusion: `b` is `a`, with the result's last two axes swapped


@dataclass(frozen=True, slots=True)
class Library:
    """Python that runs between kernels. It takes the arguments as arrays, and returns a result or a tuple."""

    name: str
    function: Callable[..., Any]
    reason: str = "it has no fused form"


@dataclass(frozen=True, slots=True)
class Native:
    """A kernel of the user's. `build` takes an `Input` node for each of its buffers, and the target.

    It returns the code, and the values of that code's size parameters.
    """

    name: str
    build: Callable[[tuple[Node, ...], Any], tuple[Any, tuple[Size, ...]]]


@dataclass(frozen=True, slots=True)
class Scatter:
    """Updates its result at indices, in their order. Negative ones count from the end.

    It takes an integer vector for each of `axes`, and values whose first axis is as long, and whose others
    are the result's others. With a `ufunc`, that is applied to the old element and the value. If a bool
    follows the values, and is true, nothing is changed. An index out of bounds may change any element of the
    result, but no other memory.
    """

    name: str
    axes: tuple[int, ...]
    ufunc: str | None = None
    turn: int = 0  # keeps equal updates of an argument apart


@dataclass(frozen=True, slots=True)
class Call:
    """Result `index` of a routine. Nodes that differ only in `index` are one call.

    A kernel's results start as zeros, but for those in `updated`, which start as the last arguments.
    """

    routine: Library | Native | Scatter
    results: tuple[tuple[Shape, DType], ...]
    index: int = 0
    updated: tuple[int, ...] = ()


View: TypeAlias = Broadcast | Reshape | Transpose | Slice
Operation: TypeAlias = (
    Input | Constant | SizeValue | Map | Cast | Reduce | Scan | View | Concat | Gather | Contract | Call
)


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    op: Operation
    args: tuple[Node, ...]
    shape: Shape
    dtype: DType
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Output:
    """A node's value in fresh, packed memory whose axes lie in `order`, outermost first.

    With `strides`, in elements, it goes into a window of a larger array instead. The input with the number
    `overwrites` is that very window, and each element of it is read before it is written.
    """

    node: Node
    order: tuple[int, ...]
    strides: Shape | None = None
    overwrites: int | None = None

    @property
    def placement(self) -> Shape:
        return dense_strides(self.node.shape, self.order) if self.strides is None else self.strides


@dataclass(frozen=True, slots=True)
class Graph:
    """`nodes` are in the order written, inputs included. Outputs are distinct nodes, and none is an input."""

    inputs: tuple[Node, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]

    def rebuilt(self, new: Mapping[Node, Node]) -> Graph:
        """The graph of the nodes that take the place of these."""
        outputs = tuple(replace(output, node=new[output.node]) for output in self.outputs)
        return Graph(
            tuple(new[node] for node in self.inputs), tuple(new[node] for node in self.nodes), outputs
        )


def strides_of(node: Node) -> Shape:
    assert isinstance(node.op, Input)
    return node.op.strides


def behind_reshapes(node: Node) -> Node:
    while isinstance(node.op, Reshape):
        node = node.args[0]
    return node


def call_of(fusion: Graph) -> Call | None:
    """The call, if that is all that a fusion does."""
    op = fusion.outputs[0].node.op
    return op if isinstance(op, Call) else None


def free_symbols(graph: Graph) -> tuple[Symbol, ...]:
    """The sizes that are known only at run time, in a fixed order."""
    found = set(symbols(*[stride for output in graph.outputs for stride in output.strides or ()]))
    for node in graph.nodes:
        found |= symbols(*node.shape)
        match node.op:
            case Input(strides):
                found |= symbols(*strides)
            case Constant(size) | SizeValue(size):
                found |= symbols(size)
            case Slice(starts, steps):
                found |= symbols(*starts, *steps)
    return tuple(sorted(found, key=lambda symbol: (len(symbol.name), symbol.name)))

"""The loop IR's statements. `expr.py` has its expressions.

kernel := Kernel(buffers, sizes, block)
block  := statement*
statement := For(var, stop, kind, block, pipeline) | While(condition, block) | If(condition, block, block)
           | Allocate(buffers, block) | Let(var, value) | Bind(symbol, value) | Redirect(buffer, ...)
           | Store(buffer, index, value, mask) | AtomicAdd(buffer, index, value) | Prefetch(buffer, index)
           | Accumulate(fold, buffers, index, values, mask) | Barrier(grid)
           | Copy(window, window) | Dot(window, window, window)
           | Staged(stage, order, block) | Issue(queue, block) | Commit(queue) | Wait(queue, in_flight)

Lowering gives code whose meaning is its serial execution. After the passes there is no `Accumulate`, and
every loop is "serial" or a block loop. Pipelining removes `Staged` and `For.pipeline`. Each back end then
spells the rest of the last two rows in the statements above them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from plait.base.sizes import Shape, Size, Symbol, at_most, dense_strides, dot, evaluate
from plait.base.source import Line
from plait.loops.expr import Buffer, Const, Expr, Var

Kind: TypeAlias = Literal[
    "serial", "unroll", "unswitch", "vector",
    "block.x", "block.y", "block.z", "thread.x", "thread.y", "thread.z",
]  # fmt: skip
State: TypeAlias = tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class Array:
    """A buffer seen with axes. Element `i` is at `offset + i · strides`, and exists if within `shape`."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def packed(buffer: Buffer, shape: Shape) -> Array:
        return Array(buffer, shape, dense_strides(shape))

    @property
    def whole(self) -> Window:
        """All of an array whose shape is constant."""
        return Window(self, (0,) * len(self.shape), tuple(evaluate(extent, {}) for extent in self.shape))


@dataclass(frozen=True, slots=True)
class Window:
    """A tile that covers the last axes of an array, from `starts`. It may reach beyond any edge."""

    array: Array
    starts: Shape  # one for each axis of the array
    shape: tuple[int, ...]

    @property
    def offset(self) -> Size:
        """Where its first element is, or would be."""
        return self.array.offset + dot(self.starts, self.array.strides)

    @property
    def strides(self) -> Shape:
        return self.array.strides[len(self.starts) - len(self.shape) :]

    @property
    def margins(self) -> list[Size]:
        """All of it is within the array if none of these is negative. Those that never are, are left out."""
        return self.margins_of(self.shape)

    def margins_of(self, extents: Shape) -> list[Size]:
        """The margins of a corner of it, with these extents."""
        extents = (1,) * (len(self.starts) - len(extents)) + extents
        axes = zip(self.starts, extents, self.array.shape, strict=True)
        sides = [side for start, extent, limit in axes for side in (start, limit - start - extent)]
        return [side for side in dict.fromkeys(sides) if not at_most(0, side)]

    def part(self, point: Shape, shape: tuple[int, ...]) -> Window:
        """The tile of `shape` that starts at one of its elements."""
        steps = (0,) * (len(self.starts) - len(point)) + point
        return Window(self.array, tuple(a + b for a, b in zip(self.starts, steps, strict=True)), shape)

    def at(self, point: Shape) -> Size:
        """Where one of its elements is."""
        return self.offset + dot(point, self.strides)

    def as_array(self) -> Array:
        """Its memory, as if it had no edges."""
        return Array(self.array.buffer, self.shape, self.strides, self.offset)

    def transposed(self, order: tuple[int, ...]) -> Window:
        lead, old = len(self.starts) - len(self.shape), self.array
        axes = [*range(lead), *[lead + axis for axis in order]]
        shape, strides, starts = (tuple(of[k] for k in axes) for of in (old.shape, old.strides, self.starts))
        array = Array(old.buffer, shape, strides, old.offset)
        return Window(array, starts, tuple(self.shape[axis] for axis in order))


@dataclass(frozen=True, slots=True)
class Pipeline:
    """Asks for a loop to be pipelined: with `versions` of what it loads, or as its `Staged` parts say."""

    versions: int = 1
    async_stages: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class For:
    """`var` runs from 0 to below `stop`, which may be negative and never exceeds `var.limit`.

    The iterations of a block loop are independent, and all have finished when the loop has.
    """

    var: Symbol
    stop: Size
    kind: Kind
    body: Block
    line: Line | None = None
    pipeline: Pipeline | None = None


@dataclass(frozen=True, slots=True)
class While:
    """`condition` is evaluated before every iteration."""

    condition: Expr
    body: Block
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class If:
    condition: Expr
    body: Block
    otherwise: Block = ()
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Allocate:
    """Uninitialised memory that lives through `body`. Each iteration of a loop around it has its own.

    With no buffers, it only makes one statement of several.
    """

    buffers: tuple[Buffer, ...]
    body: Block
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Let:
    """Evaluates `value` now, for the rest of the block. The `Var` object, not its name, is what is bound."""

    var: Var
    value: Expr
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Bind:
    """Gives a symbol the value of a one-lane int64, for the rest of the block. The symbol's facts hold."""

    symbol: Symbol
    value: Expr
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Redirect:
    """For the rest of the block, `buffer` is a name for other memory, so that a tile need not be copied.

    That is `source` from `offset` on if `condition` holds now, and `otherwise` if not.
    """

    buffer: Buffer
    condition: Expr
    source: Buffer
    offset: Size
    otherwise: Buffer
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Store:
    """Has the lanes of `index`. A lane that is masked off touches no memory."""

    buffer: Buffer
    index: Expr
    value: Expr
    mask: Expr | None = None
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class AtomicAdd:
    """Adds to one element, as NumPy adds in its dtype, while other programs may do the same."""

    buffer: Buffer
    index: Expr
    value: Expr
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Prefetch:
    """A hint to fetch one element's cache line. The index may lie anywhere."""

    buffer: Buffer
    index: Expr
    write: bool = False
    level: int = 1  # the nearest cache that should get it
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Fold:
    """An associative and commutative operation on states, with its neutral state.

    If it `settles`, the state of a single element is fit only to be the second operand.
    """

    name: str
    neutral: State
    combine: Callable[[State, State], State]
    settles: bool = False


@dataclass(frozen=True, slots=True)
class Accumulate:
    """Folds the state `values` into the one that `buffers` hold at `index`."""

    fold: Fold
    buffers: tuple[Buffer, ...]
    index: Expr
    values: State
    mask: Expr | None = None
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Barrier:
    """On a GPU: all threads of the block, or of the `grid`, wait for each other and see what they wrote."""

    grid: bool = False
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Copy:
    """A tile from one window to another of its shape and dtype, which does not overlap it.

    What is beyond the target's edges is dropped. What is beyond the source's edges, or is false in `mask`,
    becomes the one-lane `fill`, or without one is dropped too. `mask` lies within its array.
    """

    source: Window
    target: Window
    fill: Expr | None = None
    mask: Window | None = None
    line: Line | None = None

    @property
    def fills_with_zeros(self) -> bool:
        """Positive ones, as a masked load gives."""
        return isinstance(self.fill, Const) and self.fill.value == 0 and math.copysign(1, self.fill.value) > 0


@dataclass(frozen=True, slots=True)
class Dot:
    """`c += a @ b` on 2-D windows, or `c = a @ b` unless it `accumulates`. `c` overlaps neither factor.

    Beyond their edges `a` and `b` are zero. They are cast to `c`'s dtype, and summed in any order. Only the
    first `rows` and `columns` of `c` are touched, if these are given. That part is within its array, whose
    last stride is 1. No extent is 0.
    """

    a: Window
    b: Window
    c: Window
    accumulates: bool
    rows: Size | None = None
    columns: Size | None = None
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Staged:
    """A statement of a pipelined loop. Three numbers are for an inner pipeline's three parts."""

    stage: tuple[int, ...]
    order: tuple[int, ...] | None  # None: as written
    body: Block
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Issue:
    """One asynchronous operation: `body` runs, in order, at any time until a wait covers it.

    Two of them have no order, even on one queue. It sees the symbols, variables and allocations of its place
    in the program, and keeps them alive.
    """

    queue: int
    body: Block
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Commit:
    """Makes a group of the queue's uncommitted operations.

    Hardware with barriers instead of counters needs the `slots` that it fills, each a ring and a version,
    and its size in `bytes`.
    """

    queue: int
    group: str = ""
    slots: tuple[tuple[Buffer, Size], ...] = ()
    bytes: Size = 0
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Wait:
    """Blocks the main thread, or the queue `engine`, until at most `in_flight` groups are unfinished."""

    queue: int
    in_flight: int
    engine: int | None = None
    needs: str = ""  # the `group` of the newest commit that it is there for, if that is known
    line: Line | None = None


Nested: TypeAlias = For | While | If | Allocate | Staged | Issue
Statement: TypeAlias = (
    Nested | Let | Bind | Redirect | Store | AtomicAdd | Prefetch | Accumulate | Barrier
    | Copy | Dot | Commit | Wait
)  # fmt: skip
Block: TypeAlias = tuple[Statement, ...]
Grid: TypeAlias = Callable[[Mapping[Symbol, int]], Mapping[Symbol, int] | None]
"""Where a user's function makes the grid's extents of the other sizes: those, or None if nothing runs."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """`buffers` are the inputs and then the outputs; no output overlaps another buffer."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    body: Block
    grid: Grid | None = field(default=None, compare=False)


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, outer ones first."""
    waiting = list(reversed(block))
    while waiting:
        yield (statement := waiting.pop())
        if isinstance(statement, If):
            waiting += reversed(statement.otherwise)
        if isinstance(statement, Nested):
            waiting += reversed(statement.body)


def expressions(statement: Statement) -> tuple[Expr, ...]:
    """The expressions that a statement itself evaluates."""
    match statement:
        case If(condition) | While(condition) | Redirect(_, condition):
            return (condition,)
        case Let(_, value) | Bind(_, value) | Prefetch(_, value) | Copy(fill=Expr() as value):
            return (value,)
        case AtomicAdd(_, index, value):
            return index, value
        case Store(_, index, value, mask):
            return (index, value) if mask is None else (index, value, mask)
        case Accumulate(_, _, index, values, mask):
            return (index, *values) if mask is None else (index, *values, mask)
    return ()


def map_expressions(statement: Statement, change: Callable[[Expr], Expr]) -> Statement:
    """The statement with `change` applied to each of its own expressions."""
    match statement:
        case If() | While() | Redirect():
            return replace(statement, condition=change(statement.condition))
        case Let() | Bind():
            return replace(statement, value=change(statement.value))
        case Prefetch(_, index):
            return replace(statement, index=change(index))
        case Copy(fill=Expr() as fill):
            return replace(statement, fill=change(fill))
        case AtomicAdd(buffer, index, value, line):
            return AtomicAdd(buffer, change(index), change(value), line)
        case Store(buffer, index, value, mask, line):
            return Store(buffer, change(index), change(value), None if mask is None else change(mask), line)
        case Accumulate(fold, buffers, index, values, mask, line):
            mask = None if mask is None else change(mask)
            return Accumulate(fold, buffers, change(index), tuple(map(change, values)), mask, line)
    return statement


def map_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """The statement with `change` applied to each block directly inside it."""
    match statement:
        case If(condition, body, otherwise, line):
            return If(condition, change(body), change(otherwise), line)
        case For() | While() | Allocate() | Staged() | Issue():
            return replace(statement, body=change(statement.body))
    return statement


def windows(statement: Statement) -> tuple[Window, ...]:
    """The windows that a statement itself uses. It writes the last."""
    match statement:
        case Copy(source, target, _, mask):
            return (source, target) if mask is None else (source, mask, target)
        case Dot(a, b, c):
            return a, b, c
    return ()


def map_windows(statement: Statement, change: Callable[[Window], Window]) -> Statement:
    match statement:
        case Copy(source, target, fill, mask, line):
            return Copy(change(source), change(target), fill, mask and change(mask), line)
        case Dot(a, b, c):
            return replace(statement, a=change(a), b=change(b), c=change(c))
    return statement


def map_sizes(statement: Statement, change: Callable[[Size], Size]) -> Statement:
    """The statement with `change` applied to each of its own sizes that is not inside an expression."""

    def moved(window: Window) -> Window:
        old = window.array
        shape, strides = tuple(map(change, old.shape)), tuple(map(change, old.strides))
        array = Array(old.buffer, shape, strides, change(old.offset))
        return Window(array, tuple(map(change, window.starts)), window.shape)

    match statement := map_windows(statement, moved):
        case For(stop=stop):
            return replace(statement, stop=change(stop))
        case Redirect(offset=offset):
            return replace(statement, offset=change(offset))
        case Dot():
            rows, columns = (None if n is None else change(n) for n in (statement.rows, statement.columns))
            return replace(statement, rows=rows, columns=columns)
        case Commit(slots=slots, bytes=size):
            return replace(statement, slots=tuple((b, change(at)) for b, at in slots), bytes=change(size))
    return statement


def written(statement: Statement) -> tuple[Buffer, ...]:
    """The buffers that a statement itself writes."""
    match statement:
        case Store(buffer) | AtomicAdd(buffer):
            return (buffer,)
        case Accumulate(buffers=buffers):
            return buffers
    return tuple(window.array.buffer for window in windows(statement)[-1:])


def state_parts(block: Block) -> dict[Buffer, tuple[Buffer, ...]]:
    """For each accumulator, all those of its state. They have one index, so they can only move together."""
    return {buffer: s.buffers for s in walk(block) if isinstance(s, Accumulate) for buffer in s.buffers}


def allocate(buffers: Iterable[Buffer], body: Block) -> Block:
    """`body` inside an `Allocate`, if there are any buffers."""
    buffers = tuple(buffers)
    return (Allocate(buffers, body),) if buffers else body


def allocated(block: Block) -> tuple[tuple[Buffer, ...], Block]:
    """The inverse of `allocate`: the buffers that span all of `block`, and what is inside them."""
    buffers: list[Buffer] = []
    while len(block) == 1 and isinstance(block[0], Allocate):
        buffers += block[0].buffers
        block = block[0].body
    return tuple(buffers), block


def is_block(kind: Kind) -> bool:
    return kind.startswith("block")

"""The tile IR: effects in the order written, with graph nodes for the pure operations between them.

kernel := TileKernel(arrays, sizes, ids, region)
region := Region(params, captures, step*, results)
step   := node | Arange | Dot | Pick | Load | Store | Gather | Scatter | Alloc
        | Loop(region) | While(region, region) | Cond(region, region)
        | Stage(step*) | Issue(region) | Commit | Wait

Every value is a `Node` of constant shape. One that a step or a region binds is a `leaf`; every other one is
itself a step, after its arguments. Values never change, and a region's are not seen outside it.

Offsets and trip counts are int64 nodes of shape (). Where they are a `Constant` or a `SizeValue`, over the
kernel's sizes, its ids and the variables of the loops around them, edges can be reasoned about. A mask is
bool, has the tile's shape, and like a fill or a stored value is already cast and broadcast.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from plait.base.dtypes import DType
from plait.base.sizes import Shape, Size, Symbol, dense_strides
from plait.base.source import Line
from plait.graph.ir import Constant, Input, Node, SizeValue
from plait.loops.ir import Array, Grid, Pipeline

Values: TypeAlias = tuple[Node, ...]


def leaf(shape: Shape, dtype: DType, line: Line | None = None) -> Node:
    return Node(Input(dense_strides(shape)), (), shape, dtype, line)


@dataclass(frozen=True, eq=False, slots=True)
class Region:
    """`captures` are the outer values that it uses or returns, at any depth. `region` finds them."""

    params: Values
    captures: Values
    steps: tuple[Step, ...]
    results: Values


@dataclass(frozen=True, eq=False, slots=True)
class Arange:
    """0, 1, 2 and so on, as a 1-D int64."""

    result: Node


@dataclass(frozen=True, eq=False, slots=True)
class Dot:
    """`acc + a @ b`. The factors have `acc`'s and the result's dtype, or are halves beside float32."""

    result: Node
    a: Node
    b: Node
    acc: Node | None
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Pick:
    """A part of a tile, with as many axes, from offsets that are not constant. Beyond its edges lie zeros."""

    result: Node
    tile: Node
    starts: Values
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Load:
    """The result covers the array's last axes. `fill` has shape ()."""

    result: Node
    array: Array
    starts: Values
    fill: Node
    mask: Node | None = None
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Store:
    """With `add`, the value is added atomically."""

    array: Array
    starts: Values
    value: Node
    mask: Node | None = None
    add: bool = False
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Gather:
    """`indices` are int64, one for each axis, and have the result's shape. `fill` has shape ()."""

    result: Node
    array: Array
    indices: Values
    fill: Node
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Scatter:
    """The elements are stored, or added atomically, in C order."""

    array: Array
    indices: Values
    value: Node
    add: bool = False
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Alloc:
    """Scratch for the rest of the region: a packed array in a "shared" buffer of constant size."""

    array: Array
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Loop:
    """`var` counts the trips from 0, and its limit is no less than `trips`, which may be negative.

    The body's params are the carried values, and its results their next ones.
    """

    results: Values
    var: Symbol
    trips: Node
    inits: Values
    body: Region
    pipeline: Pipeline | None = None  # given if it asks for stages or holds any
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class While:
    """Both regions take the carried values, as params of their own. `test` gives one bool of shape ()."""

    results: Values
    inits: Values
    test: Region
    body: Region
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Cond:
    results: Values
    predicate: Node  # a bool of shape ()
    if_true: Region
    if_false: Region
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Stage:
    """A statement of the loop directly around it. It is no region: later steps see its values."""

    stage: tuple[int, ...]
    order: tuple[int, ...] | None
    steps: tuple[Step, ...]
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Issue:
    """One asynchronous operation, without params or results. It sees its captures as they are now."""

    queue: int
    body: Region
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Commit:
    """`token` is an int64 of shape () whose number means nothing: it only flows to waits."""

    token: Node
    queue: int
    group: str = ""
    line: Line | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Wait:
    """Lowering needs the `queue` and the count, so a wait for a `token` is given these first."""

    queue: int
    in_flight: int
    token: Node | None = None
    engine: int | None = None
    needs: str = ""
    line: Line | None = None


Step: TypeAlias = (
    Node | Arange | Dot | Pick | Load | Store | Gather | Scatter | Alloc
    | Loop | While | Cond | Stage | Issue | Commit | Wait
)  # fmt: skip


@dataclass(frozen=True, eq=False, slots=True)
class TileKernel:
    """`body` runs once for each point of the grid, whose extents are the limits of `ids`, outermost first.

    `arrays` are the inputs and then the outputs, each with a buffer of its own and no offset. Their elements
    are aligned, and no output overlaps another array or itself. `sizes` are all symbols that a call binds.
    """

    arrays: tuple[Array, ...]
    sizes: tuple[Symbol, ...]
    ids: tuple[Symbol, ...]
    body: Region
    grid: Grid | None = None


def regions(step: Step) -> tuple[Region, ...]:
    match step:
        case Loop(body=body) | Issue(body=body):
            return (body,)
        case While(test=first, body=second) | Cond(if_true=first, if_false=second):
            return first, second
    return ()


def flatten(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps of one region, with those of each stage in its place."""
    for step in steps:
        yield from flatten(step.steps) if isinstance(step, Stage) else (step,)


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step but stages, at any depth, outer ones first."""
    for step in flatten(steps):
        yield step
        for inner in regions(step):
            yield from walk(inner.steps)


def defines(step: Step) -> Values:
    match step:
        case Node():
            return (step,)
        case Arange(result) | Dot(result) | Pick(result) | Load(result) | Gather(result) | Commit(result):
            return (result,)
        case Loop(results) | While(results) | Cond(results):
            return results
    return ()


def operands(step: Step) -> Values:
    """The values that a step itself reads."""
    found: tuple[Node | None, ...] = ()
    match step:
        case Node(args=args):
            return args
        case Dot(_, a, b, acc):
            found = a, b, acc
        case Pick(_, tile, starts):
            found = tile, *starts
        case Load(_, _, starts, value, mask) | Store(_, starts, value, mask):
            found = *starts, value, mask
        case Gather(_, _, indices, value) | Scatter(_, indices, value):
            found = *indices, value
        case Loop(trips=trips, inits=inits):
            found = trips, *inits
        case While(inits=inits):
            found = inits
        case Cond(predicate=value):
            found = (value,)
        case Wait(token=token):
            found = (token,)
    return tuple(value for value in found if value is not None)


def uses(step: Step) -> Values:
    """Its operands and its regions' captures."""
    return (*operands(step), *[value for inner in regions(step) for value in inner.captures])


def as_size(value: Node) -> Size | None:
    """An offset or a trip count, unless it depends on data."""
    match value.op:
        case Constant(size) | SizeValue(size):
            return size
    return None


def region(params: Iterable[Node], steps: Iterable[Step], results: Iterable[Node]) -> Region:
    params, steps, results = tuple(params), tuple(steps), tuple(results)
    own = {*params, *[value for step in flatten(steps) for value in defines(step)]}
    used = [*[value for step in flatten(steps) for value in uses(step)], *results]
    return Region(params, tuple(dict.fromkeys(value for value in used if value not in own)), steps, results)

"""The eager target: each step is carried out at once, on NumPy values, and loops are Python's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from plait.base.dtypes import I64, DType
from plait.base.errors import ShapeError
from plait.base.sizes import Shape, Size, dense_strides
from plait.base.source import Line
from plait.graph.ir import Node
from plait.lang.arguments import Argument, run_body
from plait.lang.evaluate import evaluate_operation
from plait.lang.memory import new_array
from plait.lang.tracer import Body, KernelTracer, Path
from plait.loops.expr import Buffer
from plait.loops.ir import Array, Pipeline
from plait.sim.tracker import Tracker
from plait.tiles import ir


class Known:
    """The operation of every eager node. Such a node has no arguments, so it keeps no history alive."""

    __slots__ = ("value",)
    value: Any


def value_of(node: Node) -> Any:
    return cast(Known, node.op).value


def define(node: Node, value: Any) -> None:
    cast(Known, node.op).value = value


class Memory:
    """Every access of a call. `at` holds the positions, in C order, of the elements that are touched."""

    def __init__(self) -> None:
        self.tracker = Tracker()
        self.arrays: dict[Buffer, Any] = {}
        self._tracked: dict[Buffer, Any] = {}

    def attach(self, buffer: Buffer, array: Any, line: Line | None = None) -> None:
        self.arrays[buffer] = array
        if buffer.memory != "input":
            scratch = buffer.memory == "shared"
            self._tracked[buffer] = self.tracker.track(buffer.name, array.shape, scratch=scratch, line=line)

    def detach(self, buffer: Buffer) -> None:
        del self.arrays[buffer]
        self._tracked.pop(buffer, None)

    def read(self, buffer: Buffer, at: Any, line: Line | None) -> Any:
        if buffer in self._tracked:
            self.tracker.touch(self._tracked[buffer], "read", at, line)
        return self.arrays[buffer].flat[at]

    def read_later(self, buffer: Buffer, at: Any, line: Line | None) -> tuple[Any, Callable[[], None] | None]:
        """The elements, and what tells the tracker that an operation reads them."""
        tracked = self._tracked.get(buffer)
        read = tracked and partial(self.tracker.touch, tracked, "read", at, line)
        return self.arrays[buffer].flat[at], read

    def write(self, buffer: Buffer, at: Any, values: Any, add: bool, line: Line | None) -> None:
        self.tracker.touch(self._tracked[buffer], "added to" if add else "written", at, line)
        array = np.atleast_1d(self.arrays[buffer])
        if not add:
            array.flat[at] = values
        elif at.size:
            with np.errstate(all="ignore"):
                np.add.at(array, np.unravel_index(at, array.shape), values)


def _touched(array: Array, indices: Sequence[Any], mask: Node | None, shape: Any) -> tuple[Any, Any]:
    """Which elements of a tile are within the array and the mask, and their positions in the array."""
    chosen, at = np.ones(shape, bool) if mask is None else value_of(mask), np.zeros(shape, I64)
    with np.errstate(over="ignore"):
        for index, extent in zip(indices, array.shape, strict=True):
            chosen, at = chosen & (index >= 0) & (index < extent), at * extent + index
    return chosen, np.asarray(at)[chosen]


def _window(starts: ir.Values, shape: Any) -> list[Any]:
    offsets = [*[0] * (len(starts) - len(shape)), *np.indices(shape, sparse=True)]
    return [value_of(start) + offset for start, offset in zip(starts, offsets, strict=True)]


class Eager(KernelTracer):
    """Runs one program."""

    def __init__(self, grid: Shape, ids: Shape, memory: Memory) -> None:
        super().__init__(grid, ids)
        self.memory = memory
        self.tokens: dict[Node, tuple[int, int]] = {}  # the queue and the group of each

    def leaf(self, shape: Shape, dtype: DType) -> Node:
        return Node(cast(Any, Known()), (), shape, dtype, self.line)

    def pure(self, node: Node) -> Node:
        args, result = [value_of(arg) for arg in node.args], self.leaf(node.shape, node.dtype)
        define(result, evaluate_operation(node.op, args, cast(Any, node.shape), node.dtype))
        self._inherit(result, node)
        return result

    def _reads_behind(self, step: ir.Step) -> dict[ir.Step, Any]:
        """The loads of the open async_scope that feed a step. They belong to the store that they end in."""
        reads = self.async_scope.reads if self.async_scope else {}
        return {load: tell for value in ir.uses(step) for load, tell in reads.get(value, {}).items()}

    def _inherit(self, result: Node, step: ir.Step, own: Callable[[], None] | None = None) -> None:
        if self.async_scope and (reads := self._reads_behind(step) | ({step: own} if own else {})):
            self.async_scope.reads[result] = reads

    def value_of(self, value: Node | Size | Array, what: str, instead: str = "") -> Any:
        if isinstance(value, Array):
            return self.memory.arrays[value.buffer]
        return value_of(value) if isinstance(value, Node) else np.asarray(value, I64)

    def table(self, array: Any) -> Array:
        made = new_array("table", array.dtype, "input", array.shape, dense_strides(array.shape))
        self._attach(made, array)
        return made

    def require(self, failed: Node, error: ShapeError) -> None:
        if value_of(failed):
            raise error

    def add(self, step: ir.Step) -> None:
        if self.async_scope and isinstance(step, ir.Store | ir.Scatter):
            with self.memory.tracker.operation(self.async_scope.queue, step.array.buffer.name, step.line):
                for tell in self._reads_behind(step).values():
                    tell()
                self._run(step)
        else:
            self._run(step)

    def _run(self, step: ir.Step) -> None:
        match step:
            case ir.Arange(result):
                define(result, np.arange(cast(int, result.shape[0])))
            case ir.Dot(result, a, b, acc):
                with np.errstate(all="ignore"):
                    product = value_of(a).astype(result.dtype) @ value_of(b).astype(result.dtype)
                    define(result, product if acc is None else value_of(acc) + product)
                self._inherit(result, step)
            case ir.Pick(result, tile, starts):
                define(result, value_of(tile)[tuple(_window(starts, result.shape))])
                self._inherit(result, step)
            case ir.Load(result, _, starts, _, mask):
                self._read(step, _window(starts, result.shape), mask)
            case ir.Gather(indices=indices):
                self._read(step, [*map(value_of, indices)], None)
            case ir.Store(array, starts, value, mask, add):
                self._write(array, _window(starts, value.shape), value, mask, add, step.line)
            case ir.Scatter(array, indices, value, add):
                self._write(array, [*map(value_of, indices)], value, None, add, step.line)
            case ir.Alloc(array):
                self._attach(array, np.zeros(cast(Any, array.shape), array.buffer.dtype))
            case _:
                raise AssertionError(step)

    def _attach(self, array: Array, values: Any) -> None:
        self.memory.attach(array.buffer, values, self.line)
        self.scope.at_end.append(lambda: self.memory.detach(array.buffer))

    def _read(self, step: ir.Load | ir.Gather, indices: Any, mask: Node | None) -> None:
        result, array = step.result, step.array
        chosen, at = _touched(array, indices, mask, result.shape)
        tile = np.full(cast(Any, result.shape), value_of(step.fill))
        if self.async_scope:
            tile[chosen], tell = self.memory.read_later(array.buffer, at, step.line)
            self._inherit(result, step, tell)
        else:
            tile[chosen] = self.memory.read(array.buffer, at, step.line)
        define(result, tile)

    def _write(
        self, array: Array, indices: Any, value: Node, mask: Node | None, add: bool, line: Line | None
    ) -> None:
        chosen, at = _touched(array, indices, mask, value.shape)
        self.memory.write(array.buffer, at, value_of(value)[chosen], add, line)

    def for_loop(self, trips: Size | Node, inits: ir.Values, body: Body, pipeline: Pipeline) -> ir.Values:
        enter = self.branches("for_loop")
        for trip in range(self.value_of(trips, "a loop")):
            with enter(0):
                inits = body(trip, *inits)
        return inits

    def while_loop(self, inits: ir.Values, test: Body, body: Body) -> ir.Values:
        enter = self.branches("while_loop")
        while True:
            with enter(0):
                if not value_of(test(*inits)[0]):
                    return inits
            with enter(1):
                inits = body(*inits)

    def cond(self, predicate: Node, if_true: Body, if_false: Body) -> ir.Values:
        taken = bool(value_of(predicate))
        with self.branches("cond")(0 if taken else 1):
            return if_true() if taken else if_false()


def run_eagerly(
    function: Callable[..., object],
    arguments: Sequence[Argument],
    grid: tuple[int, ...],
    constants: Mapping[str, object],
    values: Sequence[Any],
    weakness: Mapping[Path, tuple[bool, ...]],
) -> None:
    """Run every program in turn, in C order, on the arrays `values`."""
    memory, given = Memory(), [(argument, argument.array()) for argument in arguments]
    for (_, array), value in zip(given, values, strict=True):
        memory.attach(array.buffer, value)
    with memory.tracker.programs():
        for ids in itertools.product(*map(range, grid)):
            with memory.tracker.program(ids), (tracer := Eager(grid, ids, memory)):
                tracer.weakness.update(weakness)
                run_body(tracer, function, given, constants)

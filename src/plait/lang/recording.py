"""Traces a kernel's function into the tile IR. Each body is traced once, into a region of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from plait.base.dtypes import I64, DType
from plait.base.errors import ShapeError
from plait.base.sizes import Shape, Size, Symbol, dense_strides, symbols
from plait.graph import ir as graph
from plait.graph.ir import Node
from plait.lang.arguments import Argument, run_body
from plait.lang.issuing import issue_stores
from plait.lang.memory import new_array
from plait.lang.tracer import TRIP_LIMIT, Body, KernelTracer, Path, Scope, active
from plait.lang.vector import Vector, node_of, wrap
from plait.loops.ir import Array, Pipeline
from plait.tiles import ir
from plait.tiles.rebuild import rebuilt
from plait.trace.dispatch import MOST_OPERATIONS
from plait.trace.elementwise import broadcast_shapes


class Recorder(KernelTracer):
    most_operations = MOST_OPERATIONS
    shorter = "Python's loops are unrolled: write a long one with pl.for_loop."

    def __init__(self, grid: Shape) -> None:
        self.id_symbols = tuple(Symbol(f"program{axis}", 0, extent) for axis, extent in enumerate(grid))
        super().__init__(grid, tuple(symbol.size for symbol in self.id_symbols))
        self.tables: dict[object, tuple[Array, Any]] = {}
        self.failures: list[tuple[Array, ShapeError]] = []
        self._loops = 0

    def add(self, step: ir.Step) -> None:
        self.scope.steps.append(step)

    def leaf(self, shape: Shape, dtype: DType) -> Node:
        return ir.leaf(shape, dtype, self.line)

    def table(self, array: Any) -> Array:
        made = new_array(
            f"table{len(self.tables)}", array.dtype, "input", array.shape, dense_strides(array.shape)
        )
        return self.tables.setdefault((array.shape, array.dtype, array.tobytes()), (made, array))[0]

    def require(self, failed: Node, error: ShapeError) -> None:
        count = new_array(f"failed{len(self.failures)}", I64, "output", (), ())
        self.failures.append((count, error))
        self.add(ir.Store(count, (), self.size_node(1), failed, True, self.line))

    def _like(self, values: ir.Values) -> ir.Values:
        return tuple(self.leaf(value.shape, value.dtype) for value in values)

    def _region(
        self, part: contextlib.AbstractContextManager[Scope], body: Body, inits: ir.Values = (), *first: Size
    ) -> ir.Region:
        params = self._like(inits)
        with part as scope:
            results = body(*first, *params)
        return ir.region(params, scope.steps, results)

    def for_loop(self, trips: Size | Node, inits: ir.Values, body: Body, pipeline: Pipeline) -> ir.Values:
        limit = TRIP_LIMIT if isinstance(trips, Node) else max(trips, 1) if isinstance(trips, int) else trips
        var, self._loops = Symbol(f"trip{self._loops}", 0, limit), self._loops + 1
        count = trips if isinstance(trips, Node) else self.size_node(trips)
        region = self._region(self.branches("for_loop")(0), body, inits, var.size)
        staged = pipeline != Pipeline() or any(isinstance(step, ir.Stage) for step in region.steps)
        results = self._like(inits)
        self.add(ir.Loop(results, var, count, inits, region, pipeline if staged else None, self.line))
        return results

    def while_loop(self, inits: ir.Values, test: Body, body: Body) -> ir.Values:
        enter = self.branches("while_loop")
        first, second = self._region(enter(0), test, inits), self._region(enter(1), body, inits)
        self.add(ir.While(results := self._like(inits), inits, first, second, self.line))
        return results

    def cond(self, predicate: Node, if_true: Body, if_false: Body) -> ir.Values:
        enter = self.branches("cond")
        first, second = self._region(enter(0), if_true), self._region(enter(1), if_false)
        self.add(ir.Cond(results := self._like(first.results), predicate, first, second, self.line))
        return results


@dataclass(frozen=True, slots=True)
class Recording:
    """The kernel's arrays are the inputs, the `tables`, the outputs, and a count for each of `failures`.

    A count is an int64 of shape () that starts as zero. If it ends as anything else, its error is due.
    """

    kernel: ir.TileKernel
    tables: tuple[Any, ...]
    failures: tuple[ShapeError, ...]
    weakness: Mapping[Path, tuple[bool, ...]]


def record_kernel(
    tracer: Recorder,
    function: Callable[..., object],
    arguments: Sequence[Argument],
    constants: Mapping[str, object],
) -> Recording:
    """With a tracer that has been entered."""
    arrays = [argument.array() for argument in arguments]
    run_body(tracer, function, list(zip(arguments, arrays, strict=True)), constants)
    inputs = sum(not argument.writable for argument in arguments)
    assert not any(argument.writable for argument in arguments[:inputs]), "outputs come last"
    arrays[inputs:inputs] = [array for array, _ in tracer.tables.values()]
    arrays += [array for array, _ in tracer.failures]
    body = ir.region((), tracer.root.steps, ())
    tables = tuple(values for _, values in tracer.tables.values())
    failures = tuple(error for _, error in tracer.failures)
    kernel = ir.TileKernel(tuple(arrays), _sizes(tracer.grid, arrays), tracer.id_symbols, body)
    kernel = issue_stores(kernel, tracer.async_scopes, [array for array, _ in tracer.failures])
    return Recording(kernel, tables, failures, tracer.weakness)


def with_strides(recording: Recording, arguments: Sequence[Argument]) -> Recording:
    """What tracing would give for these arguments, which differ from the recording's in strides alone."""
    kernel, inputs = recording.kernel, sum(not argument.writable for argument in arguments)
    old = [*kernel.arrays[:inputs], *kernel.arrays[inputs + len(recording.tables) :]]
    new = {id(array): argument.array() for array, argument in zip(old, arguments, strict=False)}

    def moved(step: ir.Step) -> ir.Step:
        if isinstance(step, ir.Load | ir.Store | ir.Gather | ir.Scatter) and id(step.array) in new:
            return replace(step, array=new[id(step.array)])
        return step

    arrays = tuple(new.get(id(array), array) for array in kernel.arrays)
    grid = [symbol.limit or 1 for symbol in kernel.ids]
    placed = replace(kernel, arrays=arrays, sizes=_sizes(grid, arrays), body=rebuilt(kernel.body, moved))
    return replace(recording, kernel=placed)


def _sizes(grid: Sequence[Size], arrays: Sequence[Array]) -> tuple[Symbol, ...]:
    used = symbols(*grid, *[size for array in arrays for size in (*array.shape, *array.strides)])
    return tuple(sorted(used, key=lambda symbol: (len(symbol.name), symbol.name)))


def trace_kernel(
    function: Callable[..., object],
    arguments: Sequence[Argument],
    grid: Shape,
    sizes: Sequence[Symbol] | None = None,
) -> ir.TileKernel:
    """A kernel of Plait's own. It uses no real array, and has no step whose sign is unknown.

    Its `sizes` are by default the symbols of the arguments and the grid, ordered by name.
    """
    with (tracer := Recorder(grid)):
        recording = record_kernel(tracer, function, arguments, {})
    assert not recording.tables and not recording.failures
    return recording.kernel if sizes is None else replace(recording.kernel, sizes=tuple(sizes))


def replay(node: Node, *args: Vector) -> Vector:
    """A graph's elementwise node or constant, on tiles of its arguments' dtypes that broadcast together."""
    tracer = active("a graph's node")
    assert [arg.dtype for arg in args] == [arg.dtype for arg in node.args]
    if isinstance(node.op, graph.SizeValue):
        return wrap(tracer, node.op.size)
    shape = broadcast_shapes(tracer, [arg.shape for arg in args])
    return wrap(tracer, tracer.emit(node.op, tuple(map(node_of, args)), shape, node.dtype))

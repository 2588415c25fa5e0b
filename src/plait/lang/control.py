"""Loops and branches. A body is a Python function: compiling calls it once, and eager as often as it runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from plait.base.dtypes import BOOL, I64
from plait.base.errors import ScheduleError, ShapeError, TraceError
from plait.base.sizes import Size, at_most
from plait.base.source import Line
from plait.graph.ir import Node
from plait.lang.memory import scalar_integer
from plait.lang.tracer import TRIP_LIMIT, KernelTracer, KindError, active
from plait.lang.values import cdiv, constant_int
from plait.lang.vector import Vector, as_vector, is_weak, node_of, size_of, type_name, wrap
from plait.loops.ir import Pipeline
from plait.pipeline.units import MOST_STAGES
from plait.tiles.ir import Values


def _zero_step(tracer: KernelTracer) -> ShapeError:
    remedy = "Give a positive or a negative step, as for `range`."
    return ShapeError("the step of a for_loop is zero", tracer.line, remedy)


def _listed(values: Any) -> tuple[Any, ...]:
    """A single value may be bare."""
    return () if values is None else tuple(values) if isinstance(values, tuple | list) else (values,)


def _parameters(function: Any, count: int, what: str, takes: str, line: Line | None) -> list[str]:
    """The names of `count` arguments, as far as the function has them."""
    try:
        signature = inspect.signature(function)
        signature.bind(*range(count))
    except ValueError:  # a builtin that does not tell
        return []
    except TypeError:
        problem = f"{what} must be a function that takes {count} argument{'s' * (count != 1)}"
        raise KindError(problem, line, f"It takes {takes}.") from None
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [name for name, each in signature.parameters.items() if each.kind in positional][:count]


class _Carried:
    """A loop's carried values keep the shapes, the dtypes and the promotion of their first ones."""

    def __init__(self, tracer: KernelTracer, init_args: Any, name: str) -> None:
        self.tracer, self.name, self.line = tracer, name, tracer.line
        self.first = [as_vector(tracer, value, "each of init_args") for value in _listed(init_args)]
        self.names: list[str] = []

    def inits(self) -> Values:
        return tuple(map(node_of, self.first))

    def vectors(self, nodes: Iterable[Node]) -> tuple[Vector, ...]:
        return tuple(wrap(self.tracer, node, is_weak(x)) for node, x in zip(nodes, self.first, strict=True))

    def next(self, returned: Any) -> Values:
        self.tracer.line = self.line
        if len(values := _listed(returned)) != len(self.first):
            raise TraceError(
                f"the {self.name} carries {len(self.first)} values, but its body returns {len(values)}",
                self.line,
                "Return one value for each of init_args, in their order.",
            )
        vectors = [as_vector(self.tracer, value, "what a body returns") for value in values]
        for k, (old, new) in enumerate(zip(self.first, vectors, strict=True)):
            if change := _difference(old, new):
                name = f" (`{self.names[k]}`)" if k < len(self.names) else ""
                raise TraceError(
                    f"carried value {k}{name} of the {self.name} changes its {change}",
                    self.line,
                    f'Start it as pl.constant({new.shape}, "{new.dtype}", ...), or return it as it came.',
                )
        return tuple(map(node_of, vectors))


def _difference(old: Vector, new: Vector) -> str:
    shape = [f"shape from {old.shape} to {new.shape}"] * (old.shape != new.shape)
    return " and its ".join(shape + [f"dtype from {old.dtype} to {new.dtype}"] * (old.dtype != new.dtype))


def _bound(tracer: KernelTracer, value: Any, what: str) -> Any:
    """A Python int if it is constant, or else an int64 that promotes like one."""
    vector = scalar_integer(tracer, value, what)
    if not isinstance(value, Vector):
        return int(value)
    size = size_of(vector)
    return wrap(tracer, tracer.cast(node_of(vector), I64) if size is None else size, weak=True)


def _trips(tracer: KernelTracer, start: Any, stop: Any, step: Any) -> Size | Node:
    """How often the loop runs, or else a number that is not positive."""
    stride, low, high = size_of(step), size_of(start), size_of(stop)
    sign = 0 if stride is None else 1 if at_most(1, stride) else -1 if at_most(stride, -1) else 0
    if sign and low is not None and high is not None:
        trips = cdiv(stop - start, step) if sign > 0 else cdiv(start - stop, -step)
        if (size := size_of(trips)) is not None:
            return max(0, min(size, TRIP_LIMIT)) if isinstance(size, int) else size
    start, stop, step = (as_vector(tracer, each, "a bound") for each in (start, stop, step))
    if not sign:
        tracer.require(node_of(step == 0), _zero_step(tracer))
    # Unsigned, because the distance between two int64s need not fit in one.
    first, last = np.where(step > 0, start, stop), np.where(step > 0, stop, start)
    more = (last - first - 1).astype("uint64") // abs(step).astype("uint64")
    trips = np.minimum(more, TRIP_LIMIT - 1).astype(I64) + 1
    return node_of(cast(Vector, np.where((first < last) & (step != 0), trips, 0)))


def _pipeline(tracer: KernelTracer, stages: Any, async_stages: Any) -> Pipeline:
    versions = constant_int(tracer, stages, "`stages`")
    given = async_stages if isinstance(async_stages, Iterable) else (async_stages,)
    queues = tuple(constant_int(tracer, stage, "each of `async_stages`") for stage in given)
    if not 1 <= versions <= MOST_STAGES:
        remedy = f"Give a number from 1, for the plain loop, to {MOST_STAGES}."
        raise ScheduleError(f"a loop cannot have {versions} stages", tracer.line, remedy)
    if any(queue < 0 for queue in queues) or len(set(queues)) < len(queues):
        remedy = "List each stage once, by the number that pl.stage gives it."
        raise ScheduleError(
            f"async_stages={list(queues)} has a negative or repeated stage", tracer.line, remedy
        )
    return Pipeline(versions, queues)


def for_loop(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    init_args: Any = (),
    stages: int = 1,
    async_stages: Sequence[int] = (),
) -> Callable[[Callable[..., Any]], tuple[Vector, ...]]:
    """Decorates a loop's body, and runs it. The bounds are those of `range`, and may be run-time values.

    The body takes the index and the carried values, and returns the new ones. The decorated name becomes
    the tuple of their last values.
    """
    tracer = active("pl.for_loop")
    if callable(start):
        raise KindError("pl.for_loop needs its bounds", tracer.line, "Write @pl.for_loop(start, stop, step).")
    bounds = {"start": 0, "stop": start} if stop is None else {"start": start, "stop": stop}
    start, stop, step = (
        _bound(tracer, x, f"a loop's {name}") for name, x in (*bounds.items(), ("step", step))
    )
    if isinstance(step, int) and step == 0:
        raise _zero_step(tracer)
    pipeline, carried = _pipeline(tracer, stages, async_stages), _Carried(tracer, init_args, "for_loop")

    def run(function: Callable[..., Any]) -> tuple[Vector, ...]:
        active("pl.for_loop").line = line = carried.line
        takes = "the index, and one parameter for each of init_args"
        carried.names = _parameters(function, 1 + len(carried.first), "a loop's body", takes, line)[1:]

        def body(trip: Size, *nodes: Node) -> Values:
            index = wrap(tracer, trip, weak=True) * step + start
            return carried.next(function(index, *carried.vectors(nodes)))

        trips = _trips(tracer, start, stop, step)
        tracer.line = line
        return carried.vectors(tracer.for_loop(trips, carried.inits(), body, pipeline))

    return run


def _predicate(tracer: KernelTracer, value: Any, what: str) -> Node:
    if (vector := as_vector(tracer, value, what)).shape:
        remedy = "Reduce it with .any() or .all(), or choose element by element with np.where."
        raise ShapeError(f"{what} must be a scalar, but is {type_name(vector)}", tracer.line, remedy)
    return tracer.cast(node_of(vector), BOOL)


def while_loop(test: Callable[..., Any], body: Callable[..., Any], init_args: Any) -> tuple[Vector, ...]:
    """Replace the carried values by `body(*values)` while `test(*values)` holds, and give the last ones."""
    tracer = active("pl.while_loop")
    carried = _Carried(tracer, init_args, "while_loop")
    for function, what in ((test, "a loop's test"), (body, "a loop's body")):
        takes = "one parameter for each of init_args"
        carried.names = _parameters(function, len(carried.first), what, takes, carried.line)

    def holds(*nodes: Node) -> Values:
        result = test(*carried.vectors(nodes))
        tracer.line = carried.line
        return (_predicate(tracer, result, "what a loop's test returns"),)

    def advance(*nodes: Node) -> Values:
        return carried.next(body(*carried.vectors(nodes)))

    return carried.vectors(tracer.while_loop(carried.inits(), holds, advance))


def cond(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any] | None = None) -> Any:
    """Run one of two functions, and give what it returns: nothing, a value, or a tuple of them.

    Both must return the same shapes and dtypes.
    """
    tracer = active("pl.cond")
    line, path = tracer.line, tracer.next_path()
    chosen = _predicate(tracer, predicate, "the predicate")
    outcomes: list[tuple[bool, list[Vector]]] = []  # for each branch that ran: is it a tuple, and its values

    def branch(function: Callable[[], Any]) -> Callable[[], Values]:
        _parameters(function, 0, "a branch", "none: it sees the values around it", line)

        def run() -> Values:
            returned = function()
            tracer.line = line
            vectors = [as_vector(tracer, value, "what a branch returns") for value in _listed(returned)]
            outcomes.append((isinstance(returned, tuple | list), vectors))
            if len(outcomes) == 2 or if_false is None:
                _check_match(outcomes[0][1], vectors if if_false else [], line)
            return tuple(map(node_of, vectors))

        return run

    nodes = tracer.cond(chosen, branch(if_true), branch((lambda: None) if if_false is None else if_false))
    weak = tuple(all(map(is_weak, values)) for values in zip(*[each for _, each in outcomes], strict=True))
    weak = tracer.weakness.setdefault(path, weak) if len(outcomes) == 2 else tracer.weakness.get(path, weak)
    results = tuple(wrap(tracer, node, flag) for node, flag in zip(nodes, weak, strict=True))
    return results if outcomes[0][0] else results[0] if results else None


def _check_match(first: Sequence[Vector], second: Sequence[Vector], line: Line | None) -> None:
    if len(first) != len(second):
        raise TraceError(
            f"the branches of a cond return {len(first)} and {len(second)} values",
            line,
            "Give both branches, and return the same shapes and dtypes from each.",
        )
    for k, (a, b) in enumerate(zip(first, second, strict=True)):
        if _difference(a, b):
            what = "shape" if a.shape != b.shape else "dtype"
            raise TraceError(
                f"result {k} of a cond differs in {what} between branches: {type_name(a)} and {type_name(b)}",
                line,
                "Make them alike, with .astype(dtype) or pl.constant(shape, dtype, value).",
            )

"""`Fusion`: operations recorded as written, to be scheduled by hand."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self, SupportsIndex

from numpy.typing import DTypeLike

from plait.base.dag import postorder
from plait.base.dtypes import I64
from plait.base.errors import ScheduleError, TraceError
from plait.base.sizes import Size, Symbol
from plait.base.source import user_line
from plait.capture.spec import Spec
from plait.graph.ir import Cast, Node, Reduce, SizeValue
from plait.graph.printer import format_graph
from plait.trace import Trace, Traced, Tracer
from plait.trace.dispatch import MOST_OPERATIONS
from plait.trace.number import Number, as_size

Symbols = tuple[Symbol | None, ...]


@dataclass(frozen=True)
class Definition:
    """A finished fusion. One call of the user's may have recorded several nodes, and is still one stage."""

    trace: Trace
    specs: tuple[Spec, ...]
    symbols: tuple[Symbols, ...]  # for each extent of each input that is None
    nodes: dict[Node, Node]  # for each value of the user's, its node in the graph
    heads: dict[Node, Node]  # the reduction that is the stage of a value such as a mean
    inner: frozenset[Node]  # steps within one call, which its stage recomputes


class _Recorder(Tracer):
    whole_graph = False  # so a product is a stage like any other sum
    most_operations = MOST_OPERATIONS
    outside = "Do that outside the Fusion, and make the result an input."

    def __init__(self) -> None:
        super().__init__()
        self.shown: dict[Node, weakref.ref[Traced]] = {}

    def recorded(self, result: Any) -> Any:
        for value in result if isinstance(result, tuple | list) else (result,):
            if isinstance(value, Traced):
                node = value.node
                if node in self.shown and self.shown[node]() is not value and value.memory is None:
                    value.node = self.emit(Cast(), (node,), node.shape, node.dtype)  # a copy is a stage too
                self.shown.setdefault(value.node, weakref.ref(value))
        return super().recorded(result)


class Fusion:
    """A context in which NumPy calls on its inputs are recorded. None is merged with another or dropped."""

    def __init__(self) -> None:
        self._tracer = _Recorder()
        self._inputs: list[tuple[Spec, Symbols]] = []
        self._outputs: list[Traced] = []
        self._entered = False
        self._definition: Definition | None = None

    def __enter__(self) -> Self:
        if self._entered:
            raise TraceError("a Fusion is defined by one `with` block", user_line(), "Make a new Fusion.")
        self._entered = True
        self._tracer.__enter__()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._definition = self._finish()
        finally:
            self._tracer.__exit__(kind, error, traceback)

    def __str__(self) -> str:
        return repr(self) if self._definition is None else format_graph(self._definition.trace.graph)

    def input(self, shape: Iterable[SupportsIndex | None] | SupportsIndex, dtype: DTypeLike) -> Any:
        """The next argument of the program. An extent of `None` is known only at run time.

        An extent may also come from the shapes of earlier values, and each call then checks it.
        """
        self._require_open()
        given = list(shape) if isinstance(shape, Iterable) else [shape]
        tied = {k: as_size(n) for k, n in enumerate(given) if _extent_of(n) is not None}
        spec = Spec([None if k in tied else n for k, n in enumerate(given)], dtype)
        first = sum(symbol is not None for _, symbols in self._inputs for symbol in symbols)
        names = (Symbol(f"n{k}") for k in range(first, first + len(spec.shape)))
        symbols = tuple(next(names) if n is None else None for n in spec.shape)
        self._inputs.append((spec, symbols))
        extents = [symbol.size if symbol else n or 0 for symbol, n in zip(symbols, spec.shape, strict=True)]
        for k, size in tied.items():
            self._tracer.assume.equate(extents[k], size)
        return self._tracer.recorded(self._tracer.array(self._tracer.assume.resolve_all(extents), spec.dtype))

    def constant(self, value: Any) -> Any:
        """A number or a copy of an array as a value of the fusion, so that operations on it are stages."""
        self._require_open()
        return self._tracer.recorded(self._lift(value))

    def output(self, *values: Any) -> None:
        """The next results of the program. Each is a new array, never a view."""
        self._require_open()
        tracer = self._tracer
        for value in map(self._lift, values):
            node = value.node
            if not node.args or any(node is output.node for output in self._outputs):
                node = tracer.emit(Cast(), (node,), node.shape, node.dtype)
            self._outputs.append(Traced(tracer, node, value.element_strides))

    def _lift(self, value: Any) -> Traced:
        tracer = self._tracer
        if _extent_of(value) is None:
            return tracer.lift(value)
        return Traced(tracer, tracer.emit(SizeValue(as_size(value)), (), (), I64), (), scalar=True)

    def _require_open(self) -> None:
        if not self._tracer.recording:
            raise TraceError(
                "this Fusion is not open", user_line(), "Call it inside `with plait.Fusion() as f:`."
            )

    def _finish(self) -> Definition:
        nodes: dict[Node, Node] = {}
        trace = self._tracer.finish(self._outputs, nodes)
        shown = {nodes[node] for node in self._tracer.shown}
        heads: dict[Node, Node] = {}
        for node in shown:
            steps = postorder([node], lambda step: [arg for arg in step.args if arg not in shown])
            if reductions := [step for step in steps if isinstance(step.op, Reduce)]:
                heads[node] = reductions[-1]
        stored = {output.node for output in trace.graph.outputs} | (shown - heads.keys())
        inner = [n for n in trace.graph.nodes if n.args and n not in stored and not isinstance(n.op, Reduce)]
        specs, symbols = tuple(spec for spec, _ in self._inputs), tuple(each for _, each in self._inputs)
        return Definition(trace, specs, symbols, nodes, heads, frozenset(inner))


def _extent_of(value: object) -> Size | None:
    return value.extent if type(value) is Number else None


def size_in(fusion: Fusion, value: Any) -> Any:
    """An extent from the shape of one of the fusion's values as its graph has it; anything else as it is."""
    if (size := _extent_of(value)) is None:
        return value
    if value.tracer is not fusion._tracer:
        raise ScheduleError(f"the extent {size} belongs to another fusion", user_line())
    return fusion._tracer.assume.resolve(size)


def definition_of(fusion: Fusion) -> Definition:
    if not isinstance(fusion, Fusion):
        raise TypeError(f"a schedule is made from a plait.Fusion, not from {type(fusion).__name__}")
    if fusion._definition is None:
        raise ScheduleError("the fusion is not finished", user_line(), "Schedule it after its `with` block.")
    if not fusion._outputs:
        raise ScheduleError(
            "the fusion has no output", user_line(), "Call f.output(value) in its `with` block."
        )
    return fusion._definition

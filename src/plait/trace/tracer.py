"""The tracer: it makes the stand-ins, holds the nodes that the rules record, and ends with a `Trace`."""

from __future__ import annotations

import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from plait.base.dtypes import SHORT_NAMES, SUPPORTED, DType
from plait.base.errors import TraceError
from plait.base.sizes import MOST_AXES, Shape, Size, dense_strides, evaluate
from plait.base.source import Line, user_line
from plait.graph import ir
from plait.graph.ir import Graph, Node
from plait.graph.rewrites import bypass, multiply_and_sum, simplify, substitute_sizes
from plait.trace import elementwise, rules  # noqa: F401
from plait.trace.array import Traced
from plait.trace.assumptions import Assumptions
from plait.trace.binding import Check, Results, Trace, condition
from plait.trace.changes import stores_of
from plait.trace.constants import compact_copy, is_uniform
from plait.trace.dispatch import NO_MUTATION, OUTSIDE, RULES, check_owner, map_nested, nested, refuse, thread
from plait.trace.host import SIZES, Term
from plait.trace.local import Local, present, traced
from plait.trace.memory import Memory
from plait.trace.number import Number, compute, of_size, pinned

Operand: TypeAlias = Traced | Number | np.generic | int | float
"""Scalars stay as they are until an operation has chosen a dtype for them."""


def _convert(value: Any, dtype: DType) -> Any:
    """A scalar as a 0-d array. A Python int must fit, while a NumPy scalar is cast."""
    return np.asarray(value).astype(dtype) if isinstance(value, np.generic) else np.asarray(value, dtype)


def _has_a_say(kind: type) -> bool:
    """Whether NumPy would ask this class what an operation gives, and not only for its values."""
    return any(hasattr(kind, f"__array_{name}__") for name in ("priority", "wrap", "ufunc", "function"))


def _keep_input() -> bool:
    raise refuse("this changes an input in place", NO_MUTATION)


def _keep_constant() -> bool:
    problem = "a traced value is written into an array that a library made from constants"
    raise refuse(problem, "Copy that array with np.array first.")


class Tracer:
    """Records one call of a function, as a context manager."""

    whole_graph = True  # or else no gathers and no calls, and products become multiplications and sums
    most_operations = math.inf  # or MOST_OPERATIONS, where a user's loop could go on for ever
    sees_error_state = False  # whether NumPy's was reset for the trace, so that the function set the rest
    shorter = "Fuse the body of the loop, or some hundreds of its steps, and loop over that outside."
    outside = OUTSIDE  # the remedy for what it cannot record
    present = staticmethod(present)

    def __init__(self) -> None:
        self._operations = itertools.count(1)
        self.locals: weakref.WeakValueDictionary[int, Local] = weakref.WeakValueDictionary()  # by real array
        self.holds_numbers = False  # whether one went into an array, where its value cannot be asked for
        self.changed: dict[Memory, None] = {}  # the arguments that were written, in order
        self.shortcuts: dict[Node, Node] = {}  # reads, and the written values that will take their place
        self.namespace: object = np  # what `x.__array_namespace__()` gives
        self.original: Callable[[Any], Any] = pinned  # the real value for a kernel's constant
        self.read_aside: list[tuple[int, list[Any]]] = []  # real arrays, after so many arguments had changed
        self.filters = list(warnings.filters)  # as they were before the function could change them
        self.recording = False
        self.refusal: TraceError | None = None
        self.line: Line | None = None
        self.assume = Assumptions()
        self.guards: dict[Term, object] = {}  # terms, and the values that the trace relies on
        self.checks: list[Check] = []
        self._outer: Tracer | None = None
        self._nodes: list[Node] = []
        self._sources: list[Term] = []
        self._feeds: dict[Node, object] = {}  # for each input, a term or a constant array
        self._terms: dict[tuple[object, ...], Term] = {}
        self._scalars: dict[tuple[Term, DType, object], Node] = {}
        self._constants: dict[int, tuple[Any, Any, Node]] = {}

    def __enter__(self) -> Tracer:
        self._outer, thread.tracer, self.recording = thread.tracer, self, True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        thread.tracer, self._outer, self.recording = self._outer, None, False
        if self.refusal is not None and isinstance(error, Exception) and not isinstance(error, TraceError):
            raise self.refusal  # somebody caught it, and failed in another way

    def array(
        self,
        shape: Iterable[Size],
        dtype: Any,
        strides: Iterable[Size] | None = None,
        permit: Callable[[], bool] = _keep_input,
    ) -> Traced:
        """The stand-in for the next source, an ndarray. Strides count elements; the default is C order.

        If `permit` lets it be written, the trace has `stores`.
        """
        if len(self._sources) >= self.most_operations:
            raise self._too_many("arrays and numbers to read", "Stack them into one array.")
        shape = tuple(shape)
        strides = dense_strides(shape) if strides is None else tuple(strides)
        self.line = user_line()
        source = Term()
        value = Traced(self, self._input(source, shape, self.supported(np.dtype(dtype)), strides), strides)
        value.memory, value.permit = Memory(self, value.node, strides, source), permit
        self._sources.append(source)
        return value

    def number(self, example: Any) -> Number:
        """The stand-in for the next source, a Python float or a NumPy scalar."""
        self._sources.append(Term())
        return Number(self, self._sources[-1], example)

    def finish(self, leaves: Sequence[object], written: dict[Node, Node] | None = None) -> Trace:
        """The trace of a function that returned `leaves`.

        With `written`, the graph stays as written, and the dict gets its node for each recorded one.
        """
        for leaf in leaves:
            if isinstance(leaf, Traced | Number) and leaf.tracer is not self:
                check_owner(leaf.tracer)
        if self.refusal is not None:
            raise self.refusal
        results = Results(leaves, self.checks)
        stores = stores_of(self, tuple(self._feeds), results.outputs)
        graph = Graph(tuple(self._feeds), tuple(self._nodes), tuple(results.outputs))
        if self.shortcuts and written is None:
            graph = bypass(graph, self.shortcuts)
        if self.assume.replaced:
            graph = substitute_sizes(graph, self.assume.replaced)
        if written is None:
            graph = simplify(graph)
        else:
            written.update(zip(self._nodes, graph.nodes, strict=True))
        sources = tuple(self._sources)
        holds = condition(sources, self.guards, self.assume)
        numbers = bool(self._scalars) or any(isinstance(leaf, Number) for leaf in leaves)
        errors = tuple({check.kind: None for check in self.checks})
        feeds = tuple(self._feeds.values())
        return Trace(graph, holds, sources, feeds, results.recipe, numbers, stores, errors)

    # The rest is for the rules.

    def count(self) -> None:
        """One more operation of the user's."""
        if next(self._operations) > self.most_operations:
            raise self._too_many("operations", self.shorter)

    def _too_many(self, what: str, remedy: str) -> TraceError:
        return refuse(f"there are more than {self.most_operations:,} {what}, the limit of a trace", remedy)

    def recorded(self, result: Any) -> Any:
        """Sees what each call of the user's returns."""
        if type(result) is Traced and result.ndim > MOST_AXES:
            raise ValueError(f"an array has at most {MOST_AXES} axes, but this would have {result.ndim}")
        return result

    def emit(self, op: ir.Operation, args: tuple[Node, ...], shape: Shape, dtype: DType) -> Node:
        node = Node(op, args, shape, dtype, self.line)
        self._nodes.append(node)
        return node

    def product(self, a: Node, b: Node, shape: Shape) -> Node:
        if self.whole_graph:
            return self.emit(ir.Contract(), (a, b), shape, a.dtype)
        return multiply_and_sum(a, b, shape, a.dtype, self.emit)

    def term(self, function: Callable[..., Any], *args: object) -> Term:
        """A call on the host. Equal calls are one term, and so one guard or one input of the graph."""
        spelled = [
            (type(x), x.tobytes() if isinstance(x, np.generic) else repr(x))
            for x in args
            if type(x) is not Term
        ]
        key = (function, *[x if type(x) is Term else None for x in args], *spelled)
        if len(self._terms) > self.most_operations:
            raise self._too_many("operations on numbers", self.shorter)
        return self._terms.setdefault(key, Term(function, args))

    def extent(self, size: Size) -> int | Number:
        return of_size(self, size)

    def fuses(self, ufunc: np.ufunc, inputs: Sequence[object], options: Mapping[str, object]) -> bool:
        """Whether a call on numbers and real arrays can join the graph, so that it needs no value."""
        arrays = [present(value) for value in inputs if not isinstance(value, Number)]
        plain = all(type(value) is np.ndarray and value.dtype in SHORT_NAMES for value in arrays)
        return plain and not options and elementwise.row_name(ufunc) is not None

    def supported(self, dtype: DType) -> DType:
        if dtype not in SHORT_NAMES:
            raise refuse(f"values of dtype {dtype} have no fused form", SUPPORTED)
        return dtype

    def operand(self, value: Any) -> Operand:
        """What a rule can compute with, from anything that NumPy takes for an array."""
        kind = type(value := present(value))
        if kind is Traced or kind is Number:
            check_owner(value.tracer)
            if kind is Number and type(value.example) not in (int, float):
                self.supported(np.asarray(value.example).dtype)
        elif isinstance(value, np.generic):
            self.supported(value.dtype)
        elif kind is np.ndarray:
            return self._constant(value)
        elif hasattr(kind, "defers_traced"):
            value.unknown("this operation")
        elif kind is not int and kind is not float:
            if not isinstance(value, int | float | complex | list | tuple | range) or _has_a_say(kind):
                getattr(value, "dtype", None)  # the stand-in for a captured object refuses in its own words
                raise refuse(
                    f"an operand of type {kind.__name__} has no fused form",
                    "Pass plain NumPy arrays and numbers.",
                )
            value = map_nested(present, value)
            if Traced in map(type, nested(value)):
                return self.operand(RULES[np.array](self, value))
            array = np.asarray(value)
            return self._constant(array) if array.ndim else self.operand(array[()])
        operand: Operand = value
        return operand

    def lift(self, value: Any) -> Traced:
        """`value` as a traced value, with the dtype that np.asarray would give it."""
        if isinstance(operand := self.operand(value), Traced):
            return operand
        dtype = np.asarray(operand.example if isinstance(operand, Number) else operand).dtype
        return Traced(self, self.node(operand, self.supported(dtype)), (), scalar=True)

    def shared(self, value: Any) -> Traced:
        """As `lift`, for an array that may be written through the result or through a view of it."""
        local = value if type(value) is Local else self.locals.get(id(value))
        return self.lift(value) if local is None else traced(local)

    def variable(self, array: Any) -> Traced:
        """A traced array that starts with a real one's values, and takes its place."""
        value = self._constant(array)
        value.permit = None
        return value

    def node(self, operand: Operand, dtype: DType, convert: Callable[..., Any] = _convert) -> Node:
        """An operand as `dtype`. `convert(scalar, dtype)` makes a 0-d array, now or at each call."""
        if isinstance(operand, Traced):
            return self.cast(operand.node, dtype)
        if not isinstance(operand, Number):
            with np.errstate(all="ignore"):
                return self.emit(ir.Constant.of(convert(operand, dtype), dtype), (), (), dtype)
        if (key := (operand.term, dtype, convert)) not in self._scalars:
            term = Term(convert, (operand.term, dtype))
            if dtype.kind in "iu" and not isinstance(operand.example, np.generic):
                if not operand.symbolic:
                    compute(convert, operand, dtype)
                self.guards[Term(type, (term,))] = np.ndarray  # it raises for values that do not fit
            self._scalars[key] = self._input(term, (), dtype, ())
        return self._scalars[key]

    def host_array(self, make: Callable[..., Any], shape: Shape, dtype: DType, strides: Shape) -> Traced:
        """The array with this layout that `make(*shape)` gives, at each call."""
        term = Term(make, tuple(self.term(evaluate, extent, SIZES) for extent in shape))
        value = Traced(self, self._input(term, shape, dtype, strides), strides)
        value.permit = _keep_constant
        return value

    def cast(self, node: Node, dtype: DType) -> Node:
        return node if node.dtype == dtype else self.emit(ir.Cast(), (node,), node.shape, dtype)

    def _input(self, feed: object, shape: Shape, dtype: DType, strides: Shape) -> Node:
        node = self.emit(ir.Input(strides), (), shape, dtype)
        self._feeds[node] = feed
        return node

    def _constant(self, array: Any) -> Traced:
        dtype = self.supported(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
        if array.size and is_uniform(array):
            node = elementwise.fill(self, self.node(array[(0,) * array.ndim], dtype), array.shape)
        else:
            distinct, copy = compact_copy(array, dtype)
            # The function may change its array between two uses, so identity alone does not tell.
            contents = (array.shape, array.strides, array.dtype, distinct.tobytes())
            if id(array) not in self._constants or self._constants[id(array)][1] != contents:
                strides = tuple(stride // dtype.itemsize for stride in copy.strides)
                self._constants[id(array)] = (array, contents, self._input(copy, array.shape, dtype, strides))
            node = self._constants[id(array)][2]
        value = Traced(self, node, tuple(stride // dtype.itemsize for stride in array.strides))
        value.permit = _keep_constant
        return value

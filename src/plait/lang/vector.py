"""`Vector`: an immutable tile or scalar. It hands each NumPy call to the rule that `fuse` uses."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn, cast

import numpy as np

from plait.base.dtypes import BOOL, I64, DType
from plait.base.errors import ShapeError, TraceError
from plait.base.sizes import Size, dense_strides
from plait.base.source import user_line
from plait.graph.ir import Node
from plait.lang import promotion
from plait.lang.tracer import (
    CAST,
    CONSTANT,
    OPERATIONS,
    InspectionError,
    KernelTracer,
    KindError,
    Scope,
    active,
    check_scope,
)
from plait.trace import Traced, current
from plait.trace.dispatch import RULES, record

FUNCTIONS: dict[object, Callable[..., Any]] = {}
"""NumPy functions and ufuncs that tiles have a form of their own for, unless it gives NotImplemented."""

_SHOWN = frozenset({"item", "tolist", "tobytes"})
_REMEDIES = {
    "a Buffer": "Read a buffer with pl.load.",
    "a tuple": "Give one tile or number. A loop gives a tuple even of one result: take loop[0].",
}


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[[Vector, Any], Vector]:
    def method(self: Vector, other: Any) -> Any:
        if not isinstance(other, Vector | int | float | complex | np.generic | np.ndarray | list | tuple):
            return NotImplemented
        return _ufunc(ufunc, (other, self) if reflected else (self, other), {}, python=True)

    return method


def _pair(ufunc: np.ufunc) -> tuple[Callable[[Vector, Any], Vector], Callable[[Vector, Any], Vector]]:
    return _operator(ufunc), _operator(ufunc, reflected=True)


def _unary(ufunc: np.ufunc) -> Callable[[Vector], Vector]:
    return lambda self: cast(Vector, _ufunc(ufunc, (self,), {}, python=True))


class Vector:
    """A tile of constant shape, or a scalar, whose value is known only at run time.

    Operators, methods and the NumPy functions that `fuse` fuses work on it, and give new tiles.
    """

    # `_value` is a node, or an int64 scalar as a size. One that is `_weak` promotes like a Python number.
    __slots__ = ("_scope", "_value", "_weak")

    def __init__(self, value: Node | Size, scope: Scope, weak: bool = False) -> None:
        self._value, self._scope, self._weak = value, scope, weak

    @property
    def shape(self) -> tuple[int, ...]:
        return cast(tuple[int, ...], self._value.shape) if isinstance(self._value, Node) else ()

    @property
    def dtype(self) -> DType:
        return self._value.dtype if isinstance(self._value, Node) else I64

    @property
    def ndim(self) -> int:
        return len(self.shape)

    __add__, __radd__ = _pair(np.add)
    __sub__, __rsub__ = _pair(np.subtract)
    __mul__, __rmul__ = _pair(np.multiply)
    __truediv__, __rtruediv__ = _pair(np.divide)
    __floordiv__, __rfloordiv__ = _pair(np.floor_divide)
    __mod__, __rmod__ = _pair(np.remainder)
    __pow__, __rpow__ = _pair(np.power)
    __matmul__, __rmatmul__ = _pair(np.matmul)
    __lshift__, __rlshift__ = _pair(np.left_shift)
    __rshift__, __rrshift__ = _pair(np.right_shift)
    __and__, __rand__ = _pair(np.bitwise_and)
    __or__, __ror__ = _pair(np.bitwise_or)
    __xor__, __rxor__ = _pair(np.bitwise_xor)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)  # type: ignore[assignment]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def __hash__(self) -> int:
        raise KindError(
            "a look-up in a set or a dict needs a value that is known only at run time",
            user_line(),
            "Compare with ==, and choose with np.where or pl.cond. pl.gather reads a table.",
        )

    def __divmod__(self, other: Any) -> tuple[Vector, Vector]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Vector, Vector]:
        return other // self, other % self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at" or options.get("out") is not None:
            _immutable()
        if method == "__call__":
            return _ufunc(ufunc, inputs, options, python=False)
        return _apply(partial(_by_rule, np.ufunc, ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in FUNCTIONS and (result := FUNCTIONS[function](*args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = _promoted(function, args, kwargs)
        return _apply(function, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> object:
        return np

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a Vector has no attribute {name!r}")
        if name in _SHOWN:
            return getattr(self._shown(f"`.{name}()`"), name)
        if name == "dot":
            return partial(np.dot, self)
        if name == "clip":
            return lambda min=None, max=None, **options: np.clip(self, min, max, **options)
        if name in ("fill", "sort", "put", "partition", "resize"):
            _immutable()
        if not callable(getattr(np.ndarray, name)):
            return _apply(getattr, (self, name), {})
        return lambda *args, **kwargs: _apply(partial(_by_method, name), (self, *args), kwargs)

    def __getitem__(self, key: Any) -> Vector:
        parts = key if isinstance(key, tuple) else (key,)
        bounds = [bound for part in parts for bound in slice_bounds(part)]
        if any(
            isinstance(x, np.ndarray | list | bool) or (isinstance(x, Vector) and x.shape) for x in bounds
        ):
            raise TraceError(
                "a tile is indexed with an array or a mask, not with scalars and slices",
                user_line(),
                "Select with np.where, or store the tile into a pl.alloc and use pl.gather.",
            )
        if any(isinstance(bound, Vector) for bound in bounds):
            return cast(Vector, FUNCTIONS[operator.getitem](self, parts))
        return cast(Vector, _apply(operator.getitem, (self, key), {}))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        _immutable()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a scalar")
        return self.shape[0]

    def __iter__(self) -> Iterator[Vector]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        if _asked_by_a_debugger():
            return bool(self._shown("`if`").any())  # `display` asks whether a tile has changed
        raise TraceError(
            "`if`, like `while`, `and`, `or`, `min` and `max`, needs a value that is known only at run time",
            user_line(),
            "Use pl.cond or pl.while_loop, or np.where, np.minimum, & and | on values.",
        )

    def __index__(self) -> int:
        if _asked_by_a_debugger():
            return operator.index(self._shown("`range`"))
        raise TraceError(
            "`range`, like any use as a Python int, needs a value that is known only at run time",
            user_line(),
            f"Loop with pl.for_loop, or use a constant. {CONSTANT}",
        )

    def _shown(self, what: str, instead: str = CAST) -> Any:
        """The value itself, on the target that has it."""
        return self._scope.tracer.value_of(self._value, what, instead)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        what = "a conversion such as np.asarray(x), np.float32(x), np.arange(x) or table[x]"
        instead = "Use .astype(dtype), np.stack, pl.arange of a constant, or pl.gather(table, (x,))."
        return np.array(self._shown(what, instead), dtype)

    def __int__(self) -> int:
        return int(self._shown("`int()`"))

    def __float__(self) -> float:
        instead = "Use .astype(dtype) for a cast, and NumPy's functions, such as np.sqrt."
        return float(self._shown("`float()`, like the functions of `math`,", instead))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._shown("`round()`").item()) if digits is None else np.round(self, digits)

    def __format__(self, spec: str) -> str:
        return format(self._shown("formatting"), spec) if spec else str(self)

    def __str__(self) -> str:
        try:
            return str(self._shown("printing"))
        except InspectionError:
            return f"<Vector {type_name(self)}>"

    def __repr__(self) -> str:
        try:
            return f"Vector({np.array2string(self._shown('printing'), prefix='Vector(')}, {self.dtype})"
        except InspectionError:
            return str(self)

    def __copy__(self) -> Vector:
        return self

    def __deepcopy__(self, memo: object) -> Vector:
        return self


def slice_bounds(part: Any) -> tuple[Any, ...]:
    """The values in one part of an index."""
    return (part.start, part.stop, part.step) if isinstance(part, slice) else (part,)


def type_name(value: Vector | Node) -> str:
    return f"{value.dtype}{list(value.shape)}" if value.shape else str(value.dtype)


def wrap(tracer: KernelTracer, value: Node | Size, weak: bool = False) -> Vector:
    return Vector(value, tracer.scope, weak)


def size_vector(size: Size) -> Vector:
    """A size of the whole kernel as a run-time value, which promotes like a Python int."""
    return Vector(size, active("a size").root, weak=True)


def is_weak(value: object) -> bool:
    return value._weak if isinstance(value, Vector) else type(value) in (bool, int, float)


def size_of(value: object) -> Size | None:
    """An int64 scalar as a size, if it is known as one."""
    if isinstance(value, Vector):
        check_scope(value._scope)
        return None if isinstance(value._value, Node) else value._value
    return int(value) if type(value) is int or type(value) is np.int64 else None


def node_of(vector: Vector) -> Node:
    """A size becomes a node wherever it is used, so that no region or stage has to pass it on."""
    check_scope(vector._scope)
    value = vector._value
    return value if isinstance(value, Node) else vector._scope.tracer.size_node(value)


def as_vector(tracer: KernelTracer, value: Any, what: str) -> Vector:
    """A Vector, a number or a real array as a Vector."""
    if isinstance(value, Vector):
        check_scope(value._scope)
        return value
    if type(value) is int and promotion.fits(value):
        return wrap(tracer, value, weak=True)
    if not isinstance(value, int | float | np.generic | np.ndarray):
        kind = "None" if value is None else f"a {type(value).__name__}"
        remedy = _REMEDIES.get(kind, "Give one tile or number.")
        raise KindError(f"{what} must be a tile or a number, but is {kind}", tracer.line, remedy)
    if type(value) is int and not -(1 << 63) <= value < 1 << 64:
        raise ShapeError(
            f"{what} is {value}, which does not fit in 64 bits", tracer.line, "Use a smaller one."
        )
    return wrap(tracer, record(tracer, KernelTracer.lift, value).node, is_weak(value))


def _asked_by_a_debugger() -> bool:
    """Whether a method's caller is pdb, or an expression that pdb evaluates, as a breakpoint's condition."""
    caller = sys._getframe(2)
    return any(f and f.f_globals.get("__name__") in ("bdb", "pdb") for f in (caller, caller.f_back))


def _immutable() -> NoReturn:
    raise TraceError(
        "a tile is immutable, and this would change it in place",
        user_line(),
        "Compute a new tile, as with np.where or np.concatenate, or store into a pl.alloc.",
    )


def _by_rule(key: object, *args: Any, **kwargs: Any) -> Any:
    tracer = current()
    assert tracer is not None
    return record(tracer, RULES[key], *args, **kwargs)


def _by_method(name: str, array: Traced, *args: Any, **kwargs: Any) -> Any:
    return getattr(array, name)(*args, **kwargs)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_map(change, item) for item in value])
    return {key: _map(change, item) for key, item in value.items()} if type(value) is dict else change(value)


def _apply(function: Callable[..., Any], args: Sequence[Any], kwargs: Any, weak: bool = False) -> Any:
    """`function` on the stand-ins that the rules take."""
    given: list[tuple[Traced, Node]] = []

    def unwrap(value: Any) -> Any:
        if not isinstance(value, Vector):
            return value
        node, tracer = node_of(value), value._scope.tracer
        given.append((Traced(tracer, node, dense_strides(node.shape), not node.shape), node))
        return given[-1][0]

    args, kwargs = _map(unwrap, (tuple(args), kwargs))
    tracer = active("a tile")
    try:
        result = function(*args, **kwargs)
    except TraceError as error:
        tracer.refusal = None
        raise _reworded(error) from None
    if any(array.node is not node for array, node in given):
        _immutable()
    while tracer.checks:
        check = tracer.checks.pop()
        tracer.require(check.failed, ShapeError(check.problem, tracer.line, "Cast the base to a float."))
    return _map(lambda x: wrap(tracer, x.node, weak) if type(x) is Traced else x, result)


def _reworded(error: TraceError) -> TraceError:
    """The rules speak of fused functions."""
    if error.problem.startswith("`index()`"):
        return TraceError("a tile's shape and axes must be constant, but this is not", error.line, CONSTANT)
    if "fused" not in f"{error.problem}{error.remedy}":
        return error
    return TraceError(error.problem.replace("no fused form", "no form for tiles"), error.line, OPERATIONS)


def _example(value: Any) -> Any:
    """What promotes as `value` does."""
    if not isinstance(value, Vector):
        return value
    one = np.ones((), value.dtype)
    return one.item() if value._weak else one


def _cast(value: Any, dtype: DType) -> Any:
    """A weak Vector as a strong one. The rules know how to promote any other value."""
    if not (isinstance(value, Vector) and value._weak) or value.dtype == dtype:
        return value
    tracer = active("a tile")
    return wrap(tracer, tracer.cast(node_of(value), dtype))


def _ufunc(ufunc: np.ufunc, inputs: Sequence[Any], options: Any, python: bool) -> Any:
    """If it is a `python` operator, it gives a weak result for weak operands."""
    if ufunc in FUNCTIONS and (result := FUNCTIONS[ufunc](*inputs, **options)) is not NotImplemented:
        return result
    weak = python and all(map(is_weak, inputs))
    if not options and (size := promotion.fold(ufunc, [size_of(value) for value in inputs])) is not None:
        return wrap(active("a tile"), size, weak)
    if weak and ufunc not in promotion.LOGICAL:  # Python computes with a bool as with an int
        inputs = [_cast(x, I64) if isinstance(x, Vector) and x.dtype == BOOL else x for x in inputs]
    narrow = None
    if not all(map(is_weak, inputs)) and any(isinstance(x, Vector) and x._weak for x in inputs):
        dtypes, narrow = promotion.loop(ufunc, [_example(value) for value in inputs], options.get("dtype"))
        inputs = [_cast(value, dtype) for value, dtype in zip(inputs, dtypes, strict=False)]
    key = (operator.pow,) if python and ufunc is np.power else (np.ufunc, ufunc, "__call__")
    result = _apply(partial(_by_rule, *key), inputs, options, weak)
    return result if narrow is None else _map(lambda part: part.astype(narrow), result)


def _promoted(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments, with weak Vectors cast if this is a function that promotes Python numbers."""
    if function is np.result_type:
        return [_example(value) for value in args], kwargs
    if function is np.select:
        return _selecting(*args, **kwargs), {}
    if (first := {np.where: 1, np.clip: 0, np.isclose: 0}.get(function)) is None:
        return args, kwargs
    promote = _promoter([*args[first:], *kwargs.values()], clips=function is np.clip)
    return (*args[:first], *map(promote, args[first:])), {key: promote(x) for key, x in kwargs.items()}


def _selecting(condlist: Any, choicelist: Any, default: Any = 0) -> tuple[Any, Any, Any]:
    promote = _promoter([*choicelist, default])
    return condlist, [*map(promote, choicelist)], promote(default)


def _promoter(operands: Sequence[Any], clips: bool = False) -> Callable[[Any], Any]:
    """What casts the weak Vectors among these to the dtype that they all promote to."""
    values = [x for x in operands if isinstance(x, Vector | np.ndarray | np.generic | int | float)]
    if all(map(is_weak, values)):
        return lambda value: value
    dtype = np.result_type(*map(_example, values))

    def promote(value: Any) -> Any:
        if clips and dtype.kind in "iu" and isinstance(value, Vector) and value._weak:
            low, high = promotion.limits(dtype)  # a bound beyond the dtype's range is no bound
            within: Any = np.minimum(np.maximum(value, low), high)
            value = Vector(within._value, within._scope, weak=True)
        return _cast(value, dtype)

    return promote

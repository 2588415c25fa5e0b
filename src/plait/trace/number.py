"""The stand-in for a scalar that changes between calls: a float, a NumPy scalar or a symbolic extent.

It is no subclass of float, because C code would then read its value without anybody noticing.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.sizes import Poly, Size, evaluate
from plait.trace.array import ARITHMETIC, COMPARISONS, Traced
from plait.trace.assumptions import typical
from plait.trace.dispatch import RULES, check_owner, record, refuse, require_no_float_errors
from plait.trace.host import SIZES, Term

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_TOTAL = frozenset({operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.abs})
"""These never raise, and the type of their result does not depend on the values."""

_SCALAR_FUNCTIONS = frozenset({np.clip, np.round, np.around})
_STATIC = frozenset({"dtype", "shape", "ndim", "size", "itemsize", "nbytes", "strides"})


class Number:
    """`term` computes it at each call, and `example` is its value in this one.

    One that is `symbolic` depends on symbolic sizes, so its example is made up. `extent` is the number as
    an expression of those sizes, if it is one.
    """

    __slots__ = ("example", "extent", "symbolic", "term", "tracer")

    def __init__(
        self, tracer: Tracer, term: Term, example: Any, symbolic: bool = False, extent: Poly | None = None
    ) -> None:
        self.tracer = tracer
        self.term = term
        self.example = example
        self.symbolic = symbolic
        self.extent = extent

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` tries after the real type."""
        return type(self.example)

    def __getattr__(self, name: str) -> Any:
        if name in ("__array_interface__", "__array_struct__"):
            raise AttributeError(name)  # NumPy then asks __array__
        attribute = getattr(self.example, name)
        if name in _STATIC:
            return attribute
        if name in ("real", "imag"):
            return compute(operator.attrgetter(name), self)
        if name in ("astype", "item"):
            return partial(compute, lambda value, *args, **kw: getattr(value, name)(*args, **kw), self)
        return getattr(pinned(self), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(hasattr(type(x), "defers_traced") for x in inputs):
            return NotImplemented
        if method == "__call__" and "out" not in kwargs and all(map(_is_scalar, inputs)):
            if ufunc.nout == 1:
                return compute(ufunc, *inputs, **kwargs)
            both = compute(ufunc, *inputs, **kwargs)
            return tuple(compute(operator.itemgetter(i), both) for i in range(ufunc.nout))
        if _arrays((inputs, kwargs)) or (method == "__call__" and self.tracer.fuses(ufunc, inputs, kwargs)):
            return record(self.tracer, RULES[np.ufunc], ufunc, method, *inputs, **kwargs)
        return getattr(ufunc, method)(*pinned(inputs), **pinned(kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(hasattr(kind, "defers_traced") for kind in types):
            return NotImplemented
        if arrays := _arrays((args, kwargs)):
            return arrays[0].__array_function__(function, types, args, kwargs)
        if function in _SCALAR_FUNCTIONS and all(map(_is_scalar, args)) and not kwargs:
            return compute(function, *args)
        if function in (np.ndim, np.shape, np.result_type, np.iscomplexobj, np.isrealobj) and not kwargs:
            return function(*[arg.example if isinstance(arg, Number) else arg for arg in args])
        if function is np.where and len(args) == 3:
            return record(self.tracer, RULES[function], *args)
        return function.__wrapped__(*pinned(args), **pinned(kwargs))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(pinned(self), dtype)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0) if self.extent is not None else _decide(bool, self))

    def __getitem__(self, key: Any) -> Any:
        return pinned(self)[key]

    __iter__ = None  # or Python would iterate with __getitem__

    def __hash__(self) -> int:
        return hash(pinned(self))

    def __repr__(self) -> str:
        if self.symbolic or not self.tracer.recording:
            return "<traced number>" if self.extent is None else str(self.extent)
        return repr(pinned(self))

    def __str__(self) -> str:
        return repr(self) if self.symbolic or not self.tracer.recording else str(pinned(self))

    def __format__(self, spec: str) -> str:
        return format(pinned(self), spec) if spec else str(self)

    def __round__(self, digits: Any = None) -> Any:
        return _exact(round, self) if digits is None else compute(round, self, digits)

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return operator.floordiv(other, self), operator.mod(other, self)

    def __copy__(self) -> Number:
        return self

    def __deepcopy__(self, memo: object) -> Number:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.example), (pinned(self),)


def is_traced(value: object) -> bool:
    return type(value) in (Traced, Number)


def of_size(tracer: Tracer, size: Size) -> int | Number:
    """An extent as the traced function sees it."""
    if isinstance(size := tracer.assume.resolve(size), int):
        return size
    return Number(tracer, tracer.term(evaluate, size, SIZES), typical(size), True, size)


def as_size(value: Any) -> Size:
    """An extent or an index that the traced function gave."""
    if isinstance(value, Number) and value.extent is not None:
        check_owner(value.tracer)
        return value.tracer.assume.resolve(value.extent)
    return operator.index(value)


def pinned(value: Any) -> Any:
    """`value` with real numbers for the stand-ins in it. The trace then holds for those values only."""
    if isinstance(value, Number):
        return _exact(_identity, value)
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(pinned, value))
    return {key: pinned(item) for key, item in value.items()} if isinstance(value, dict) else value


def compute(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Number:
    """`function(*args)`, to be computed again at each call."""
    result = _apply(partial(function, **pinned(kwargs)) if kwargs else function, args)
    floating = isinstance(function, np.ufunc) and isinstance(result.example, np.floating)
    if result.symbolic or not (floating or function in _TOTAL):
        # It may raise for other values, or change its type, as (-1.0) ** 0.5 does.
        result.tracer.guards[result.tracer.term(type, result.term)] = type(result.example)
    return result


def classify(function: Callable[[Any], Any], value: Any) -> Any:
    """`function(value)`. For a stand-in, the trace then holds for the values that give the same."""
    return _decide(function, value) if isinstance(value, Number) else function(value)


def _identity(value: object) -> object:
    return value


def _apply(function: Callable[..., Any], args: tuple[Any, ...]) -> Number:
    numbers = [arg for arg in args if isinstance(arg, Number)]
    for number in numbers:
        check_owner(number.tracer)
    require_no_float_errors(numbers[0].tracer)
    args = tuple(arg[()] if type(arg) is np.ndarray else arg for arg in args)
    try:
        with np.errstate(all="ignore"):
            example = function(*[arg.example if isinstance(arg, Number) else arg for arg in args])
    except (ArithmeticError, ValueError):
        pinned(numbers)  # the traced function may catch this, and go another way for these values
        raise
    tracer = numbers[0].tracer
    term = tracer.term(function, *[arg.term if isinstance(arg, Number) else arg for arg in args])
    return Number(tracer, term, example, any(number.symbolic for number in numbers))


def _decide(function: Callable[..., Any], *args: Any) -> Any:
    result = _apply(function, args)
    result.tracer.guards[result.term] = result.example
    return result.example


def _exact(function: Callable[[Any], Any], number: Number) -> Any:
    """As `_decide`, where a made-up example would not do."""
    if not number.symbolic:
        return _decide(function, number)
    if number.extent is not None and isinstance(size := as_size(number), int):
        return function(size)
    function(number.example)  # a TypeError is the user's mistake at every size
    raise refuse(
        "the value of an extent is needed, and that extent is known only at run time",
        "Use x.shape[0] for len(x) and np.sqrt for math.sqrt, or give the extent in the Spec.",
    )


def _is_scalar(value: object) -> bool:
    if type(value) is np.ndarray:
        return value.ndim == 0
    return not isinstance(value, Traced) and isinstance(value, Number | int | float | complex | np.generic)


def _arrays(value: object) -> list[Traced]:
    if isinstance(value, tuple | list | dict):
        return [x for item in (value.values() if isinstance(value, dict) else value) for x in _arrays(item)]
    return [value] if isinstance(value, Traced) else []


def _sizes(*values: Any) -> list[Size] | None:
    if all(type(v) is int or (isinstance(v, Number) and v.extent is not None) for v in values):
        return [as_size(value) for value in values]
    return None


def _arithmetic(tracer: Tracer, function: Callable[..., Any], *args: Any) -> Any:
    if (sizes := _sizes(*args)) is not None:
        divides = function in (operator.floordiv, operator.mod) and tracer.assume.at_most(1, sizes[1])
        if divides or function in _TOTAL - {operator.abs}:
            return of_size(tracer, function(*sizes))
    return compute(function, *args)


def _comparison(tracer: Tracer, function: Callable[..., Any], *args: Any) -> Any:
    if function not in (operator.eq, operator.ne) or (sizes := _sizes(*args)) is None:
        return _decide(function, *args)
    # Code that compares an extent with 0 or 1 looks for a special case; other comparisons check shapes.
    special = any(size in (0, 1) for size in sizes) and typical(sizes[0]) != typical(sizes[1])
    equal = not tracer.assume.distinguish(*sizes) if special else tracer.assume.equate(*sizes)
    return equal == (function is operator.eq)


def _binary(how: Callable[..., Any], name: str, ufunc: np.ufunc, reflected: bool = False) -> Any:
    function = getattr(operator, f"__{name}__")

    def method(self: Number, other: Any) -> Any:
        args = (other, self) if reflected else (self, other)
        if isinstance(other, Traced) or hasattr(type(other), "defers_traced"):
            return NotImplemented
        if type(other) is np.ndarray:
            return ufunc(*args)
        if _is_scalar(other):
            return how(self.tracer, function, *args)
        if other is None or isinstance(other, str):
            return NotImplemented
        return function(*[pinned(self) if arg is self else arg for arg in args])

    return method


def _install() -> None:
    for name, ufunc in {**ARITHMETIC, "pow": np.power}.items():
        setattr(Number, f"__{name}__", _binary(_arithmetic, name, ufunc))
        setattr(Number, f"__r{name}__", _binary(_arithmetic, name, ufunc, reflected=True))
    for name, ufunc in COMPARISONS.items():
        setattr(Number, f"__{name}__", _binary(_comparison, name, ufunc))
    for unary in (operator.neg, operator.pos, operator.abs, operator.invert):
        setattr(Number, f"__{unary.__name__}__", lambda self, f=unary: _arithmetic(self.tracer, f, self))
    for convert in (float, int, complex, operator.index, math.floor, math.ceil, math.trunc):
        setattr(Number, f"__{convert.__name__}__", lambda self, f=convert: _exact(f, self))


_install()

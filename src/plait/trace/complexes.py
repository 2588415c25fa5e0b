"""The stand-in for a complex array. Its arithmetic is library calls, and its parts lead back into kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from plait.base.dtypes import DType
from plait.trace import library_calls
from plait.trace.array import Traced
from plait.trace.deferred import Deferred, leaves
from plait.trace.dispatch import ABOUT_DTYPES, CONVERTING, RULES, named, refuse, rule
from plait.trace.elementwise import order_letter
from plait.trace.layout import is_packed
from plait.trace.number import Number, pinned
from plait.trace.pairs import PART_OF, WHOLE_OF, as_pairs

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_DATA = (
    "a b x y v m z val arr array arrays tup values condition operands a_min a_max fill_value weights x1 x2"
)
_FUNCTIONS = named("""
    sum prod mean var std max min cumsum cumprod any all argmax argmin dot vdot inner outer tensordot einsum
    where concatenate stack hstack vstack append roll tile repeat tril triu pad diff round around clip copy
    zeros_like ones_like full_like nan_to_num isclose iscomplex isreal average polyval nansum nanmean
""")
"""With a complex argument, these are library calls too."""

_PERMUTING = {np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose}
_RESHAPING = {np.reshape, np.ravel, np.squeeze, np.expand_dims}


class Complex(Deferred):
    """An ndarray, or a NumPy scalar if `scalar`. `held` has its two parts along a last axis."""

    __slots__ = ("scalar",)

    def __init__(self, held: Traced, scalar: bool = False) -> None:
        self.held, self.scalar = held, scalar

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type if self.scalar else np.ndarray

    @property
    def dtype(self) -> DType:
        return WHOLE_OF[self.held.dtype]

    @property
    def ndim(self) -> int:
        return self.held.ndim - 1

    @property
    def shape(self) -> Any:
        return self.held.shape[:-1]

    def _part(self, index: int) -> Any:
        return self.held[index] if self.scalar else self.held[..., index]

    real = property(lambda self: self._part(0), lambda self, value: self.held.__setitem__((..., 0), value))
    imag = property(lambda self: self._part(1), lambda self, value: self.held.__setitem__((..., 1), value))

    def dummy(self) -> Any:
        ones = np.ones((1,) * self.ndim, self.dtype)
        return ones[()] if self.scalar else ones

    def unknown(self, what: str) -> NoReturn:
        raise refuse(f"{what} has no fused form for complex values", "Take .real, .imag or abs first.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array_") or not hasattr(self.dummy(), name):
            raise AttributeError(f"'numpy.{self.__class__.__name__}' object has no attribute '{name}'")
        match name:
            case "size" | "nbytes":
                return self.held.size // 2 * (1 if name == "size" else self.itemsize)
            case "itemsize" | "device":
                return getattr(self.dummy(), name)
            case "T" | "mT":
                return np.transpose(self) if name == "T" else np.matrix_transpose(self)
            case "conj" | "conjugate":
                return partial(np.conjugate, self)
            case "reshape" | "transpose":
                function = getattr(np, name)
                return lambda *args, **kw: function(self, *((args,) if args[1:] else args), **kw)
            case "copy" | "flatten" | "astype":
                return partial(self.recorded, _copied, self.tracer, name, self)
            case "ravel" | "squeeze" | "swapaxes" | "argsort" | "trace":
                return partial(getattr(np, name), self)
        if getattr(np, name, None) in _FUNCTIONS:
            return partial(getattr(np, name), self)
        self.unknown(f"`.{name}`")

    def pointwise(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if any(isinstance(x, Deferred) and type(x) is not Complex for x in args):
            return NotImplemented
        return _operate(self.tracer, function, *args)

    def update(self, function: Callable[..., Any], other: Any) -> Any:
        if self.scalar:
            return NotImplemented
        name = f"complex {function.__name__}"
        self[...] = library_calls.call(self.tracer, name, lambda a, b: function(a.copy("K"), b), self, other)
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.absolute and method == "__call__" and not options:
            return np.hypot(self.real, self.imag)
        return self.recorded(library_calls.call_ufunc, self.tracer, ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return self.recorded(self._function, function, args, options)

    def _function(self, function: Any, args: Any, options: Any) -> Any:
        if function in (np.real, np.imag, np.shape, np.ndim) or (
            function is np.size and not (args[1:] or options)
        ):
            return function.__wrapped__(*args, **options)
        if function in CONVERTING and args[0] is self and self.ndim and set(options) <= {"dtype", "copy"}:
            dtype = args[1] if args[1:] else options.get("dtype")
            order = "C" if function is np.ascontiguousarray else "K"
            copy = bool(options.get("copy", function is np.array)) or (
                order == "C" and not is_packed(self.held.layout, "C")
            )
            return self.astype(self.dtype if dtype is None else dtype, order, copy=copy)
        if function is np.empty_like:
            return np.zeros_like(*args, **options)
        if function is np.angle and len(args) == 1 and not options:
            return np.arctan2(self.imag, self.real)
        if function in (_PERMUTING | _RESHAPING) and args and args[0] is self and not self.scalar:
            return self._viewed(function, pinned(args[1:]), pinned(options))
        return call(function, self.tracer, *args, **options)

    def _viewed(self, function: Any, args: Any, options: Any) -> Complex:
        """An array without bytes shows what NumPy does to the axes."""
        if function in _PERMUTING:
            order = function(np.empty(range(self.ndim), np.dtype([])), *args, **options).shape
            return Complex(self.held.transpose(*order, self.ndim))
        rest = args[function is np.reshape :] if function in (np.reshape, np.ravel) else ()
        if order_letter(options.get("order", rest[0] if rest else None), "C") != "C" or "copy" in options:
            self.unknown("reshaping in another order than C's")
        shape = function(np.empty(pinned(self.shape), np.dtype([])), *args, **options).shape
        return Complex((self.held.ravel() if function is np.ravel else self.held).reshape(*shape, 2))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return len(self.held)

    def __iter__(self) -> Iterator[Complex]:
        return (self[i] for i in range(len(self)))

    def _key(self, key: Any, masks: bool = False) -> tuple[Any, ...]:
        key = key if type(key) is tuple else (key,)
        traced: list[Any] = [part for part in leaves(key) if isinstance(part, Traced | Deferred)]
        if not masks and any(part.dtype == bool or type(part) is not Traced for part in traced):
            self.unknown("a mask")
        return (*key, *([] if any(part is ... for part in key) else [...]), slice(None))

    def __getitem__(self, key: Any) -> Complex:
        held = self.held[self._key(key)]
        if held.ndim > 1 or any(part is ... for part in leaves(key)):
            return Complex(held)
        return Complex(held.copy(), scalar=True)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.scalar:
            raise TypeError(f"'numpy.{self.dtype}' object does not support item assignment")
        if not any(isinstance(leaf, Traced | Number | Deferred) for leaf in leaves(value)):
            pairs = as_pairs(np.asarray(value, self.dtype))
        elif type(value) is Complex:
            pairs = value.held
        else:
            real = self.tracer.lift(value).astype(PART_OF[self.dtype])
            pairs = np.stack([real, np.zeros_like(real)], -1)
        self.held[self._key(key, masks=pairs.ndim == 1)] = pairs

    def __repr__(self) -> str:
        return f"<traced {self.dtype}[{', '.join(map(str, self.held.extents[:-1]))}]>"


def _operate(tracer: Tracer, function: Any, *args: Any) -> Any:
    flat = all(isinstance(x, np.ndarray | np.generic | int | float | complex) for x in args)
    pointwise = flat and function is not operator.matmul
    return library_calls.call(tracer, f"complex {function.__name__}", function, *args, pointwise=pointwise)


def _copied(tracer: Tracer, name: str, array: Any, *args: Any, copy: bool = True, **options: Any) -> Any:
    if not copy and (dummy := array.dummy()).astype(*args, **options, copy=False) is dummy:
        return array
    method = operator.methodcaller(name, *pinned(args), **pinned(options))
    return library_calls.call(tracer, f"ndarray.{name}", method, array)


@rule("complex")
def call(function: Any, tracer: Tracer, *args: Any, **options: Any) -> Any:
    """An operator, or a NumPy function or method, that has a complex argument or result."""
    if getattr(function, "__module__", None) == "_operator":
        return _operate(tracer, function, *args)
    if (name := function.__name__) == "astype":
        return _copied(tracer, name, *args, **options)
    if function in ABOUT_DTYPES:
        return function(
            *[x.dummy() if isinstance(x, Traced | Complex) else pinned(x) for x in args], **options
        )
    if hasattr(function, "__objclass__") and getattr(np, name, None) in _FUNCTIONS:
        function = getattr(np, name)
    if function in _FUNCTIONS:
        return library_calls.call_function(tracer, function, _DATA.split(), args, options)
    return library_calls.library(tracer, function, *args, **options)


RULES[complex] = Complex

"""What `Tensor` and `TensorAsync` share: NumPy's operators, methods and functions.

Each is a fused function of one operation, so the arguments' types choose between running and launching just
as for any other fused function. `plait.operations` makes those, above the compiler.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import numpy as np

from plait.base.dtypes import DType
from plait.base.shaped import Shaped

if TYPE_CHECKING:
    from plait.streams.promise import TensorAsync

S = TypeVar("S")

fused_form: Callable[[Any], Callable[..., Any]] = NotImplemented
"""The fused function for one of NumPy's or `operator`'s, or for the name of a method or an attribute."""


if TYPE_CHECKING:

    @overload
    def _operation(self: Any, other: TensorAsync, /, *args: Any, **kwargs: Any) -> TensorAsync: ...
    @overload
    def _operation(self: S, /, *args: Any, **kwargs: Any) -> S: ...
    def _operation(*args: Any, **kwargs: Any) -> Any: ...

    @overload
    def _pair(self: Any, other: TensorAsync, /) -> tuple[TensorAsync, TensorAsync]: ...
    @overload
    def _pair(self: S, other: Any, /) -> tuple[S, S]: ...
    def _pair(*args: Any) -> Any: ...


class Operators(Shaped):
    __slots__ = ("__weakref__",)

    if TYPE_CHECKING:  # `_install` makes these

        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def dtype(self) -> DType: ...
        @property
        def T(self) -> Self: ...
        @property
        def mT(self) -> Self: ...
        @property
        def real(self) -> Self: ...
        @property
        def imag(self) -> Self: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _operation
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _operation
        __matmul__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _operation
        __rmatmul__ = __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _operation
        __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __pos__ = __abs__ = __invert__ = _operation
        __eq__ = __ne__ = __getitem__ = _operation  # type: ignore[assignment]
        __divmod__ = __rdivmod__ = _pair
        all = any = argmax = argmin = max = mean = min = prod = std = sum = var = _operation
        astype = clip = conj = conjugate = copy = dot = round = _operation
        flatten = ravel = reshape = squeeze = swapaxes = transpose = _operation
        argsort = cumprod = cumsum = diagonal = repeat = take = trace = _operation

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        result = fused_form(ufunc if method == "__call__" else getattr(ufunc, method))(*inputs, **options)
        if (out := options.get("out")) is None:
            return result
        if len(out) == 1:
            return out[0]
        return tuple(made if given is None else given for given, made in zip(out, result, strict=True))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return fused_form(function)(*args, **kwargs)

    def _update(self, function: Callable[[Any, Any], Any], other: Any) -> Self:
        """`function`, such as `operator.iadd`, in place."""
        raise NotImplementedError


_OPERANDS = (Operators, float, int, np.ndarray, np.generic, complex, list, tuple)
BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
_UNARY = "neg pos abs invert"
_ATTRIBUTES = "T mT real imag"
_METHODS = """
    all any argmax argmin max mean min prod std sum var astype clip conj conjugate copy dot round
    flatten ravel reshape squeeze swapaxes transpose argsort cumprod cumsum diagonal repeat take trace
"""


def _binary(function: Any, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _OPERANDS) and not hasattr(type(other), "__dlpack__"):
            return NotImplemented
        if getattr(type(other), "__array_ufunc__", True) is None:  # it wants to be asked itself
            return NotImplemented
        return fused_form(function)(other, self) if reflected else fused_form(function)(self, other)

    return method


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return fused_form(name)(name, self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


def _install() -> None:
    special: dict[str, object] = {"divmod": _binary(divmod), "rdivmod": _binary(divmod, True)}
    for name in BINARY:
        plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"i{name}")
        special |= {name: _binary(plain), f"r{name}": _binary(plain, True)}
        special[f"i{name}"] = lambda self, other, function=in_place: self._update(function, other)
    for name in COMPARISONS:
        special[name] = _binary(getattr(operator, name))
    for name in _UNARY.split():
        special[name] = lambda self, function=getattr(operator, name): fused_form(function)(self)  # noqa: B008
    special["getitem"] = lambda self, key: fused_form(operator.getitem)(self, key)
    for name, method in special.items():
        setattr(Operators, f"__{name}__", method)
    for name in _METHODS.split():
        setattr(Operators, name, _method(name))
    for name in _ATTRIBUTES.split():
        setattr(Operators, name, property(_method(name)))


_install()

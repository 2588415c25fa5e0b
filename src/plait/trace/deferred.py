"""What the stand-ins for masked and complex values share. Each holds a `Traced`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from plait.trace.array import ARITHMETIC, COMPARISONS, Traced
from plait.trace.dispatch import record

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


class Deferred:
    __slots__ = ("held",)
    __array_priority__ = 1.0
    __hash__ = None  # type: ignore[assignment]
    defers_traced = True
    held: Traced

    @property
    def tracer(self) -> Tracer:
        return self.held.tracer

    def dummy(self) -> Any:
        """As `Traced.dummy`."""
        raise NotImplementedError

    def pointwise(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """`function(*args, **options)`, which works element by element. `self` is among the arguments."""
        raise NotImplementedError

    def update(self, function: Callable[..., Any], other: Any) -> Any:
        """`function(self, other)`, for an operator such as `iadd`."""
        raise NotImplementedError

    def unknown(self, what: str) -> NoReturn:
        """Refuse a use that needs the real array."""
        raise NotImplementedError

    def recorded(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        return record(self.tracer, lambda _, /, *a, **k: function(*a, **k), *args, **options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self.unknown("a conversion to an array")

    def __array_namespace__(self, *, api_version: str | None = None) -> object:
        return self.tracer.namespace

    def __copy__(self) -> Any:
        return self.copy("K")  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()


def leaves(value: Any) -> list[Any]:
    """What is in nested lists and tuples."""
    return [leaf for item in value for leaf in leaves(item)] if _is_sequence(value) else [value]


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function(leaf)` for each of its `leaves`."""
    if not _is_sequence(value):
        return function(value)
    items = [mapped(function, item) for item in value]
    return items if isinstance(value, list) else getattr(type(value), "_make", tuple)(items)


def _is_sequence(value: Any) -> bool:
    return issubclass(type(value), tuple | list)


def _install() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(Deferred, f"__{name}__", method)

    for name in (*ARITHMETIC, "pow", *COMPARISONS):
        plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"i{name}", None)
        define(name, lambda a, b, f=plain: a.recorded(a.pointwise, f, a, b))
        if name not in COMPARISONS:
            define(f"r{name}", lambda a, b, f=plain: a.recorded(a.pointwise, f, b, a))
            define(f"i{name}", lambda a, b, f=in_place: a.recorded(a.update, f, b))
    for name in ("neg", "pos", "invert"):
        plain = getattr(operator, name)
        define(name, lambda a, f=plain: a.recorded(a.pointwise, f, a))
    for name, ufunc in (("matmul", np.matmul), ("divmod", np.divmod)):
        define(name, lambda a, b, f=ufunc: f(a, b))
        define(f"r{name}", lambda a, b, f=ufunc: f(b, a))
    define("abs", lambda a: np.absolute(a))
    for name in ("bool", "float", "int", "complex", "index", "round", "contains", "reduce_ex"):
        define(name, lambda a, *args, name=name: a.unknown(f"`{name}()`"))


_install()

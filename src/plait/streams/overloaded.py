"""The two overloads of a call, as a type checker sees them. At run time this class is empty."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeAlias, TypeVar, overload

import numpy as np

from plait.streams.promise import TensorAsync
from plait.streams.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Now = TypeVar("Now", covariant=True)
Later = TypeVar("Later", covariant=True)

if TYPE_CHECKING:
    _One: TypeAlias = Tensor | np.ndarray[Any, Any] | np.generic
    _Plain: TypeAlias = _One | float | str | type | np.dtype[Any] | slice | None
    _Ready: TypeAlias = _Plain | Sequence[_Plain] | Mapping[Any, _Plain]
    _Tensors: TypeAlias = Tensor | Sequence[Tensor] | Mapping[Any, Tensor]
    _Promises: TypeAlias = TensorAsync | Sequence[TensorAsync] | Mapping[Any, TensorAsync]
    _Either: TypeAlias = _Ready | Sequence[_Plain | TensorAsync] | _Promises

    class _Call(Generic[P, R_co, Now, Later]):
        """A type cannot say "any one of the arguments", so these spell out the usual places."""

        @overload
        def __call__(self, a: _Promises, /, *args: Any, **kwargs: Any) -> Later: ...
        @overload
        def __call__(self, a: Any, b: _Promises, /, *args: Any, **kwargs: Any) -> Later: ...
        @overload
        def __call__(self, a: Any, b: Any, c: _Promises, /, *args: Any, **kwargs: Any) -> Later: ...
        @overload
        def __call__(self, a: _Tensors, /, *args: _Ready, **kwargs: _Ready) -> Now: ...
        @overload
        def __call__(self, a: _Ready, b: _Tensors, /, *args: _Ready, **kwargs: _Ready) -> Now: ...
        @overload
        def __call__(self, a: _Tensors, /, *args: _Either, **kwargs: _Either) -> Later: ...
        @overload
        def __call__(self, a: _Tensors, /, *args: Any, **kwargs: Any) -> Now: ...
        @overload
        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    _Single = TypeVar("_Single", bound=_One)
    _Pair = TypeVar("_Pair", bound=tuple[_One, _One])
    _Ts: TypeAlias = tuple[Tensor, Tensor]
    _As: TypeAlias = tuple[TensorAsync, TensorAsync]

    class _ByResult:
        """Picks what a call gives for Tensors and for TensorAsyncs, by what the function itself returns."""

        @overload
        def __get__(self, f: Overloaded[P, _Single], kind: Any) -> _Call[P, _Single, Tensor, TensorAsync]: ...
        @overload
        def __get__(self, f: Overloaded[P, _Pair], kind: Any) -> _Call[P, _Pair, _Ts, _As]: ...
        @overload
        def __get__(self, f: Overloaded[P, R], kind: Any) -> _Call[P, R, Any, Any]: ...
        def __get__(self, f: Any, kind: Any) -> Any: ...


class Overloaded(Generic[P, R_co]):
    """A callable `P -> R` that also gives Tensors for Tensors and launches for TensorAsyncs."""

    __slots__ = ()

    if TYPE_CHECKING:
        __call__: _ByResult

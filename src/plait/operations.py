"""Operators and NumPy's functions on Tensors and TensorAsyncs: each is a fused function of one operation."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.base.errors import TraceError
from plait.capture import arrays
from plait.fuse import Fused
from plait.streams import operators
from plait.streams.dispatch import first_promise
from plait.streams.host import leaves_of
from plait.trace import current
from plait.trace.dispatch import RULES, refuse

_NUMPYS = np.ndarray.__array_function__
_IN_PLACE = frozenset(
    function for name, function in vars(operator).items() if name[:3] == "__i" and name != "__invert__"
)


class _Operation(Fused[..., Any]):
    """On Tensors, one without a fused form runs in NumPy, and without a warning: nobody asked to fuse it."""

    def __init__(self, function: Any, name: str, fusable: bool) -> None:
        super().__init__(function, strict=False)
        self.__name__, self._fusable = name, fusable

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current() is not None:
            raise refuse("a Tensor that a kernel or a Fusion has captured cannot be traced", "Pass it in.")
        if self._fusable or first_promise((args, kwargs)) is not None:
            return super()._dispatch(args, kwargs)
        function = self.__wrapped__
        if not any(map(_overrides, leaves_of((args, kwargs)))):
            # Past NumPy's dispatch, a Tensor in a container that is not looked into cannot lead back here.
            function = getattr(function, "_implementation", function)
        return arrays.run_plain(function, *args, **kwargs)

    def _give_up(self, error: TraceError) -> None:
        pass


def _overrides(value: object) -> bool:
    """Whether it is another library's array, which has its own version of NumPy's functions."""
    own = getattr(type(value), "__array_function__", _NUMPYS)
    return own is not _NUMPYS and not isinstance(value, operators.Operators)


def _member(name: str, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    member = getattr(array, name)
    return member(*args, **kwargs) if callable(member) else member


@functools.lru_cache(maxsize=1024)
def fused_form(function: Any) -> Callable[..., Any]:
    if isinstance(function, str):
        return _Operation(_member, function, fusable=True)
    fusable = function in RULES if isinstance(function, type(np.sum)) else function not in _IN_PLACE
    return _Operation(function, function.__name__, fusable)


operators.fused_form = fused_form

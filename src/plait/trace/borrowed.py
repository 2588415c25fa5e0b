"""Functions that NumPy writes in Python, with nothing but what a traced array has. Its own code runs.

A copy of the function sees the substitutes for `asarray`, `empty` and the like. NumPy itself is not changed.
"""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.polynomial import polynomial

from plait.trace.dispatch import RULES, current, map_nested
from plait.trace.local import Local, forward, present, traced
from plait.trace.namespace import SUBSTITUTES, holds_traced, substitute, through, ufunc_call
from plait.trace.number import pinned

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_NAMES = """
    shape ndim size moveaxis rollaxis flip fliplr flipud rot90 isposinf isneginf
    split array_split hsplit vsplit dsplit unstack atleast_3d dstack append resize
    sinc polyval vander cross trapezoid unwrap isreal iscomplex angle real_if_close
    ix_ diag_indices_from tril_indices_from triu_indices_from
"""


class _Proxy:
    """One of NumPy's modules or ufuncs, as a copy sees it."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return _seen(getattr(self._real, name))

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return ufunc_call(self._real, *args, **options)


def _broadcast(*arrays: Any) -> Any:
    """All that is asked of np.broadcast here is its shape."""
    return np.broadcast_arrays(*arrays)[0]


def _seen(value: Any) -> Any:
    is_module = type(value) is types.ModuleType and value.__name__.partition(".")[0] == "numpy"
    if is_module or type(value) is np.ufunc:
        return _Proxy(value)
    return _broadcast if value is np.broadcast else substitute(value) or value


@functools.cache
def copy_of(function: Any) -> Callable[..., Any]:
    own = inspect.unwrap(function)
    scope = {name: _seen(value) for name, value in own.__globals__.items()}
    copy = types.FunctionType(own.__code__, scope, own.__name__, own.__defaults__, own.__closure__)
    copy.__kwdefaults__ = own.__kwdefaults__
    return copy


def _run(function: Any, tracer: Tracer, /, *args: Any, **options: Any) -> Any:
    result = copy_of(function)(*args, **options)
    return traced(result) if type(result) is Local else result


for _function in (*[getattr(np, name) for name in _NAMES.split()], np.linalg.cross, np.linalg.multi_dot):
    RULES[_function] = functools.partial(_run, _function)


# NumPy's dispatch does not see these, so the traced function gets substitutes.


def _undispatched(function: Any, /, *args: Any, **options: Any) -> Any:
    return (copy_of(function) if holds_traced((args, options)) else function)(*args, **options)


class _Indexed:
    """np.r_, np.mgrid and their like. They tell Python's numbers by their type, so those are pinned."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, key: Any) -> Any:
        key = map_nested(lambda item: pinned(present(item)), key)
        if holds_traced(key):
            return copy_of(type(self._real).__getitem__)(self._real, key)
        return (
            forward(tracer, operator.getitem, self._real, key) if (tracer := current()) else self._real[key]
        )


SUBSTITUTES.update({id(real): through(_undispatched, real) for real in (polynomial.polyval, np.require)})
SUBSTITUTES.update({id(real): _Indexed(real) for real in (np.r_, np.c_, np.mgrid, np.ogrid)})

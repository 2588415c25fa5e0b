"""What a traced function finds in the place of NumPy's and SciPy's functions. The libraries never change.

NumPy's dispatch protocols miss the functions that make arrays, and a traced array within a list. Nor would
they give a stand-in for an array that is made from constants, which may be written or indexed later.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.base.dtypes import SHORT_NAMES
from plait.trace.array import Traced
from plait.trace.dispatch import CONVERTING, RULES, current, map_nested, named, nested, record
from plait.trace.libraries import row_of
from plait.trace.local import forward, present
from plait.trace.number import Number, is_traced

_CONVERTING = CONVERTING | {np.asfortranarray}
_BY_SHAPE = named("zeros empty ones full")
_OF_CONSTANTS = named("""
    eye identity tri arange indices fromiter bartlett blackman hamming hanning kaiser fft.fftfreq fft.rfftfreq
""")
_FIRST_IS_NO_OPERAND = named("""
    concatenate stack hstack vstack dstack column_stack block select lexsort ravel_multi_index
    linalg.multi_dot copyto put putmask place put_along_axis fill_diagonal
""")  # but a sequence of them, or an array to write into


def _leaves(value: Any) -> list[Any]:
    return nested(map_nested(present, value))


def holds_traced(value: Any) -> bool:
    """Whether anything in it is known only at run time."""
    return any(map(is_traced, _leaves(value)))


def _joined(value: Any) -> Any:
    """A list that holds traced arrays, as one array."""
    is_list = type(value) is tuple or issubclass(type(value), list)
    return SUBSTITUTES[id(np.array)](value) if is_list and Traced in map(type, _leaves(value)) else value


def _needs_rule(function: Any, args: Any, kwargs: Any) -> bool:
    if function not in _BY_SHAPE:
        return holds_traced((args, kwargs))
    # A number in the shape is needed now, unless it is an extent.
    symbolic = any(type(x) is Number and x.extent is not None for x in _leaves((args, kwargs)))
    return symbolic or (function is np.full and holds_traced((args[1:2], kwargs.get("fill_value"))))


def _on_constants(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (tracer := current()) is None:
        return function(*args, **kwargs)
    result = forward(tracer, function, *args, **kwargs)
    if function in (np.empty, np.empty_like) and type(real := present(result)) is np.ndarray:
        real[...] = np.zeros((), real.dtype) if real.dtype in SHORT_NAMES else real  # every trace alike
    return result


def _making(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (tracer := current()) is not None:
        kwargs.pop("like", None)
        if args and hasattr(type(args[0]), "defers_traced"):
            return args[0].__array_function__(function, (), args, kwargs)
        if _needs_rule(function, args, kwargs):
            return record(tracer, RULES[function], *args, **kwargs)
    return _on_constants(function, *args, **kwargs)


def _dispatched(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and function not in _FIRST_IS_NO_OPERAND:
        args = (_joined(args[0]), *args[1:])
    leaves = _leaves((args, kwargs))
    traced = next((leaf for leaf in leaves if type(leaf) is Traced), None)
    if any(hasattr(type(leaf), "defers_traced") for leaf in leaves):
        return function(*args, **kwargs)
    if traced is None:
        return _on_constants(function, *args, **kwargs)
    return traced.__array_function__(function, (), args, kwargs)


def _of_scipy(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (tracer := current()) is None:
        return function(*args, **kwargs)
    if function in RULES and Traced in map(type, nested(args)):
        return record(tracer, RULES[function], *args, **kwargs)
    return record(tracer, RULES["library"], function, *args, **kwargs)


def through(how: Callable[..., Any], function: Any) -> Callable[..., Any]:
    """`how(function, ...)`, under the function's name."""
    return functools.wraps(function)(lambda *args, **kwargs: how(function, *args, **kwargs))


SUBSTITUTES: dict[int, Any] = {
    **{id(function): through(_making, function) for function in _CONVERTING | _BY_SHAPE},
    **{id(function): through(_on_constants, function) for function in _OF_CONSTANTS},
}
"""For what takes no part in NumPy's dispatch, by the id of the real thing."""


def substitute(value: Any) -> Any:
    """None if the traced function may have the thing itself."""
    if type(value) is type(np.sum):
        return through(_dispatched, value) if value in RULES or row_of(value, value.__name__) else None
    if type(value).__name__ in ("function", "_Function"):  # the second is scipy.fft's
        row = row_of(value, getattr(value, "__name__", ""))
        if row is not None and row.module.startswith("scipy"):
            return through(_of_scipy, value)
    return SUBSTITUTES.get(id(value))


def ufunc_call(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A ufunc, or one of its methods."""
    args = (*map(_joined, args[:2]), *args[2:])
    traced = any(type(x) is Traced or hasattr(type(x), "defers_traced") for x in _leaves((args, kwargs)))
    found = method(*args, **kwargs) if traced else _on_constants(method, *args, **kwargs)
    # `out=...` asks for arrays in the place of scalars, and NumPy's dispatch drops it.
    return map_nested(SUBSTITUTES[id(np.asarray)], found) if kwargs.get("out") is ... else found


def scalar_type_call(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It makes an array of anything that has axes."""
    leaves = _leaves(args) if len(args) == 1 and not kwargs else []
    if Traced not in map(type, leaves):
        return kind(*args, **kwargs)
    # A single number that an integer type cannot hold may raise, where an array's would wrap.
    singles = [x.dtype for x in leaves if type(x) is Traced and x.scalar]
    if issubclass(kind, np.integer) and not all(np.can_cast(dtype, kind) for dtype in singles):
        return kind(*args)
    result = SUBSTITUTES[id(np.asarray)](args[0], kind)
    return result if result.ndim else result[()]

"""The stand-in for an array that the function makes from constants, as with `np.zeros(n)`.

NumPy computes with the real array behind it, so its values can steer the function. Once a traced value is
written into it, or into a view of it, all of them are traced arrays instead.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from plait.base.dtypes import SHORT_NAMES
from plait.trace.array import ARITHMETIC, COMPARISONS, Traced
from plait.trace.dispatch import NO_MUTATION, RULES, check_owner, map_nested, nested, record, refuse
from plait.trace.number import Number

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_IN_PLACE = frozenset({"fill", "put"})  # methods that may be given traced values to store
_WAYS_OUT = frozenset({"flat", "data", "base", "__array_interface__", "__array_struct__", "__dlpack__"})


class Local:
    """A view has a `_parent`, from whose traced form `_again` makes its own."""

    __slots__ = ("__weakref__", "_again", "_lent", "_parent", "_real", "_root", "_traced", "_tracer")

    def __init__(
        self, tracer: Tracer, real: Any, parent: Local | None = None, again: Callable[[Any], Any] = id
    ) -> None:
        self._tracer, self._real, self._parent, self._again = tracer, real, parent, again
        self._root: Local | None = None if parent is None else _root(parent)
        self._traced: Traced | None = None
        self._lent: list[Callable[[], object]] = []  # of a root: whether each real alias is still alive
        tracer.locals[id(real)] = self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __getattr__(self, name: str) -> Any:
        if type(value := present(self)) is Traced:
            return getattr(value, name)
        if name in _WAYS_OUT:
            return getattr(_lend(self), name)
        if not callable(getattr(value, name)):
            return forward(self._tracer, getattr, self, name)
        return partial(_method, name, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Local.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(present(self) if type(present(self)) is Traced else _escaped(self), name, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return forward(self._tracer, getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not any(type(leaf) is Local for leaf in nested((args, kwargs))):  # it is in another container
            return function.__wrapped__(*args, **kwargs)
        if function in RULES and any(type(x) is Traced for x in nested(map_nested(present, (args, kwargs)))):
            return record(self._tracer, RULES[function], *args, **kwargs)  # np.take would not ask its indices
        return forward(self._tracer, function, *args, **kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> object:
        return self._tracer.namespace

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        value = present(self)
        return np.array(value if type(value) is Traced else _lend(self), dtype, copy=copy)

    def __getitem__(self, key: Any) -> Any:
        if any(type(x) is Traced for x in nested(map_nested(present, key))):
            return self._tracer.lift(self)[key]
        return forward(self._tracer, operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        leaves = nested(map_nested(present, (key, value)))
        if any(type(x) is Number or hasattr(x, "defers_traced") or type(x) is Traced for x in leaves):
            self._tracer.holds_numbers |= any(type(x) is Number for x in leaves)
            record(self._tracer, RULES[operator.setitem], self, key, value)
        else:
            forward(self._tracer, operator.setitem, self, key, value)

    def __iter__(self) -> Any:
        iter(present(self))  # raises for a 0-d array
        return (self[i] for i in range(len(self._real)))

    __hash__ = None  # type: ignore[assignment]


def present(value: Any) -> Any:
    """For a `Local`, the real array or the traced one, whichever has its values now."""
    if type(value) is not Local:
        return value
    return value._real if _root(value)._traced is None else traced(value)


def traced(local: Local) -> Traced:
    """Its traced form, which from now on is the only one, for all that share its memory."""
    if local._traced is None:
        check_owner(local._tracer)
        if local._parent is not None:
            local._traced = local._again(traced(local._parent))
        elif any(alive() is not None for alive in local._lent):
            problem = "a traced value is written into an array that untraced code has a view of"
            raise refuse(problem, NO_MUTATION)
        else:
            local._traced = local._tracer.variable(local._real)
        assert local._traced is not None
        local._traced.writeable = local._real.flags.writeable
    return local._traced


def settled_form(value: Any) -> Any:
    """As `present`, for a result. Views are traced, so that they go on sharing their memory."""
    return traced(value) if type(value) is Local and value._parent is not None else present(value)


def _root(local: Local) -> Local:
    return local if local._root is None else local._root


def _lend(local: Local) -> Any:
    """A real view for code that is not followed. Whatever is made from it keeps its base alive."""
    view = as_strided(local._real, writeable=local._real.flags.writeable)
    _root(local)._lent.append(weakref.ref(view if view.base is None else view.base))
    return view


def _escaped(local: Local) -> Any:
    """The real array, which will never be traced."""
    _root(local)._lent.append(object)
    return local._real


def _method(name: str, local: Local, /, *args: Any, **kwargs: Any) -> Any:
    tracer = local._tracer
    if any(type(x) is Traced for x in nested(map_nested(present, (args, kwargs)))):
        return getattr(traced(local) if name in _IN_PLACE else tracer.lift(local), name)(*args, **kwargs)
    return forward(tracer, lambda array, /, *a, **k: getattr(array, name)(*a, **k), local, *args, **kwargs)


def forward(tracer: Tracer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The call on the arrays' present forms. Real arrays among its results get stand-ins."""
    given = [leaf for leaf in nested((args, kwargs)) if type(leaf) is Local]
    outside = [leaf for leaf in nested((args, kwargs)) if type(leaf) is np.ndarray]
    before = map_nested(lambda x: x._real if type(x) is Local else x, (args, kwargs))
    args, kwargs = map_nested(present, (args, kwargs))
    found = function(*args, **kwargs)

    def again(parent: Local, place: int | None, value: Traced) -> Any:
        args, kwargs = map_nested(lambda x: value if x is parent._real else x, before)
        return function(*args, **kwargs) if place is None else function(*args, **kwargs)[place]

    def adopted(result: Any, place: int | None = None) -> Any:
        for local in given:
            if result is local._real or (result is local._traced and result is not None):
                return local
        if not issubclass(type(result), np.ndarray) or any(_shares(result, other) for other in outside):
            return result
        parent = next((local for local in given if _shares(result, local._real)), None)
        if type(result) is np.ndarray and result.dtype in SHORT_NAMES:
            return Local(tracer, result, parent, id if parent is None else partial(again, parent, place))
        if parent is not None:
            _escaped(parent)
        return result

    if type(found) in (tuple, list):
        return type(found)([adopted(result, k) for k, result in enumerate(found)])
    return adopted(found)


def _shares(result: Any, array: Any) -> bool:
    return result is array or (result.base is not None and np.may_share_memory(result, array))


def _forwarded(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Local, *others: Any) -> Any:
        return forward(self._tracer, function, *((*others, self) if reflected else (self, *others)))

    return method


def _install() -> None:
    methods: dict[str, Callable[..., Any]] = {"divmod": divmod, "round": round, "format": format}
    methods |= {kind.__name__: kind for kind in (bool, int, float, complex, str, repr, len)}
    for name in (*ARITHMETIC, "matmul", "pow"):
        methods[name], methods[f"i{name}"] = (getattr(operator, f"__{side}{name}__") for side in ("", "i"))
    for name in (*COMPARISONS, "neg", "pos", "abs", "invert", "index", "contains"):
        methods[name] = getattr(operator, f"__{name}__")
    methods["copy"] = methods["deepcopy"] = lambda array, *memo: array.copy("K")
    methods["reduce_ex"] = lambda array, protocol: array.__reduce_ex__(protocol)
    for name, function in methods.items():
        setattr(Local, f"__{name}__", _forwarded(function))
    for name in (*ARITHMETIC, "matmul", "pow", "divmod"):
        setattr(Local, f"__r{name}__", _forwarded(methods[name], reflected=True))


_install()

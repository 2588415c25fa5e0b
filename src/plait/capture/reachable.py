"""Guards on everything that a function could read besides its arguments, found without running it.

A kernel has no plain form to fall back to, so its Python code runs as it is, not in the mirror. The guards
therefore cover all that is in its reach: the globals and attributes that its code names, closures,
defaults, the contents of containers and arrays, and the same for each function or object found that way.
"""

from __future__ import annotations

import builtins
import collections
import dis
import functools
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.capture import arrays, trust
from plait.capture.functions import cell_contents, looked_up, nested_code
from plait.capture.guards import MISSING, Guards, same, same_items
from plait.capture.mirror import Inlined
from plait.capture.standins import Opaque

_WRAPPERS: tuple[type, ...] = (types.MethodType, staticmethod, classmethod, property, Inlined)
_WRAPPERS += (functools.partial, functools.cached_property, functools._lru_cache_wrapper)
_WRAPPERS += (functools.partialmethod, functools.singledispatchmethod)
_WRAPPED = "__func__ __self__ fget func args keywords dispatcher __wrapped__ _inlined".split()  # noqa: SIM905
_MAPPINGS: tuple[type, ...] = (dict, types.MappingProxyType, collections.ChainMap, collections.UserDict)
_MAPPINGS += (getattr(builtins, "frozendict", dict),)  # since Python 3.15
_DESCRIBING = frozenset({"shape", "dtype", "ndim", "size", "itemsize"})
_REFLECTING = frozenset(
    "getattr hasattr vars __dict__ attrgetter asdict astuple replace deepcopy eval".split()  # noqa: SIM905
)
"""Code that uses one of these can read attributes that it does not name."""


@dataclass(frozen=True, slots=True)
class _Names:
    """What some code reads. Of variables and attributes, it needs only the shapes of those not `used`."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    read: frozenset[str]
    used: frozenset[str]


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    loaded, imports, read, used = [], [], set(), set()
    for part in nested_code(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for step, following in itertools.pairwise(steps):
            kind, name = step.opname, step.argval
            if kind in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                loaded.append(name)
            elif kind == "IMPORT_NAME":
                imports.append(name)
            if kind == "MATCH_CLASS":
                read.add("getattr")
            elif type(name) is str and kind.startswith(("LOAD", "IMPORT")) and "FAST" not in kind:
                read.add(name)
                describes = following.opname == "LOAD_ATTR" and following.argval in _DESCRIBING
                if not describes and kind != "LOAD_CLOSURE":
                    used.add(name)
    return _Names(tuple(loaded), tuple(imports), frozenset(read), frozenset(used))


def _description(array: Any) -> tuple[object, ...]:
    return tuple(array.shape), str(array.dtype)


def _viewed(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else arrays.view_of(array)


def _contents(array: Any) -> tuple[object, ...]:
    view = _viewed(array)
    return view.shape, view.dtype, view.tobytes()


def _slot(owner: object, member: Any) -> object:
    try:
        return member.__get__(owner)
    except AttributeError:
        return MISSING


class Reach:
    """What is in reach of `roots` at this moment. Of installed packages, only the first root's counts."""

    def __init__(self, *roots: object) -> None:
        self.arrays: list[Any] = []  # those whose data count
        self._guards = Guards()
        self._facts: dict[str, None] = {}
        self._package = str(getattr(roots[0], "__module__", "")).partition(".")[0]
        self._read: set[str] = set()  # by any code found so far, from whichever object
        self._used: set[str] = set()
        self._scopes: list[Any] = []  # the attributes of modules, classes and instances
        seen: dict[int, object] = {}
        pending = list(roots)
        while pending:
            while pending:
                if id(value := pending.pop()) not in seen:
                    seen[id(value)] = value
                    pending += self._inside(value)
            pending = [value for value in self._attributes() if id(value) not in seen]

    def guard(self) -> Callable[[], bool]:
        """A test that nothing has changed. What has by now, the function itself changes, and is left out."""
        for fact in filter(self._guards.holds, self._facts):
            self._guards.require(fact)
        return self._guards.functions(["return True"], [lambda args, kwargs: False])[0]

    def _note(self, template: str, value: Any, *operands: object) -> Any:
        name = self._guards.name
        place = template.format(*map(name, operands))
        self._facts[f"{place} is {name(value)} or {name(same)}({place}, {name(value)})"] = None
        return value

    def _entry(self, scope: Any, key: str) -> Any:
        try:
            value = looked_up(scope, key)
        except Exception:  # a lazy import that fails may be one that the code never needs
            return MISSING
        return self._note("{}.get({}, {})", value, scope, key, MISSING)

    def _items(self, template: str, values: Iterable[object], owner: object) -> tuple[object, ...]:
        name, values = self._guards.name, tuple(values)
        self._facts[f"{name(same_items)}({template.format(name(owner))}, {name(values)})"] = None
        return values

    def _unless_described(self, value: Any, used: bool) -> Iterator[object]:
        """Comparing the data of an array could take long, so it is left out where that is safe."""
        if used or not arrays.is_array(value):
            yield value
        else:
            self._note("{}({})", _description(value), _description, value)

    def _add_scope(self, scope: Any) -> None:
        self._scopes.append(scope)
        self._note("len({})", len(scope), scope)  # a new attribute may hide one of a class

    def _attributes(self) -> Iterator[object]:
        reflects = not self._read.isdisjoint(_REFLECTING)
        for scope in self._scopes:
            for name in [name for name in scope if name in self._read or (reflects and name[:2] != "__")]:
                yield from self._unless_described(self._entry(scope, name), reflects or name in self._used)

    def _inside(self, value: Any) -> Iterator[object]:
        """Note what `value` holds, and yield those things."""
        kind = type(value)
        if value is MISSING or trust.is_constant(value) or issubclass(kind, Opaque):
            return
        if issubclass(kind, np.ndarray) or (arrays.is_array(value) and not arrays.obstacle(value)):
            self._note("{}({})", _contents(value), _contents, value)
            self.arrays.append(_viewed(value))
        elif kind is types.FunctionType:
            yield from self._function(value)
        elif issubclass(kind, types.ModuleType):
            if not self._is_library(value.__name__):
                self._add_scope(vars(value))
        elif issubclass(kind, type):
            if not self._is_library(value.__module__):
                self._add_scope(scope := vars(value))
                yield from value.__bases__
                yield from (self._entry(scope, name) for name in scope if _is_hook(name, scope[name]))
        elif issubclass(kind, _WRAPPERS):
            yield from (getattr(value, name, None) for name in _WRAPPED)
        else:
            yield from self._instance(value)

    def _instance(self, value: Any) -> Iterator[object]:
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            yield from value
        elif issubclass(kind, list | set | collections.deque | collections.UserList):
            yield from self._items("tuple({})", value, value)
        elif issubclass(kind, _MAPPINGS):
            yield from self._items("(*{0}, *{0}.values())", (*value, *value.values()), value)
        # A library's instance may hold the user's settings, as an argparse.Namespace does.
        if kind.__dictoffset__ and not kind.__module__.startswith("plait."):
            self._add_scope(self._note("{}.__dict__", vars(value), value))
        if not self._is_library(kind.__module__):
            yield kind
            for member in (member for base in kind.__mro__ for member in vars(base).values()):
                if type(member) is types.MemberDescriptorType and member.__name__ != "__dict__":
                    yield self._note("{}({}, {})", _slot(value, member), _slot, value, member)

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        code, scope = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        found = [(name, self._note("{}({})", cell_contents(c), cell_contents, c)) for name, c in cells]
        if self._is_library(scope.get("__name__")):
            yield from (value for _, value in found)
            return
        names = _names_in(code)
        self._read |= names.read
        self._used |= names.used
        for name, value in (*found, *[(name, self._entry(scope, name)) for name in names.globals]):
            yield from self._unless_described(value, name in names.used)
        self._note("{}.__code__", code, function)
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                yield self._note("{}." + defaults, getattr(function, defaults), function)
        yield from map(sys.modules.get, names.imports)
        self._scopes += [vars(function), scope] if "globals" in names.globals else [vars(function)]

    def _is_library(self, module: object) -> bool:
        """Whether its code reads none of the user's settings but through its arguments."""
        if trust.is_pure(module) or module in sys.builtin_module_names:
            return True
        file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
        foreign = f"-packages{os.sep}" in file and str(module).partition(".")[0] != self._package
        return foreign or trust.is_standard(file)


def _is_hook(name: str, member: object) -> bool:
    """Python calls these methods without the code naming them."""
    return name.startswith("__") and name != "__repr__" and type(member) is types.FunctionType

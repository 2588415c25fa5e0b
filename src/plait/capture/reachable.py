"""Guards on everything that a function could read besides its arguments, found without running it.

A kernel has no plain form to fall back to, so its Python code runs as it is, not in the mirror. The guards
therefore cover all that is in its reach: the globals and attributes that its code names, closures,
defaults, the contents of containers and arrays, and the same for each function or object found that way.
"""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from plait.capture import arrays, trust
from plait.capture.functions import cell_contents, nested_code
from plait.capture.guards import MISSING, Guards, same, same_items
from plait.capture.mirror import Inlined
from plait.capture.standins import Opaque

_SEQUENCES = (list, set, collections.deque)
_WRAPPERS = (types.MethodType, staticmethod, classmethod, property, functools.partial)
_WRAPPED = ("__func__", "__self__", "fget", "func", "args", "keywords", "__wrapped__", "_inlined")


_DESCRIBING = frozenset({"shape", "dtype", "ndim", "size", "itemsize"})


def _description(array: Any) -> tuple[object, ...]:
    return tuple(array.shape), str(array.dtype)


def _contents(array: Any) -> tuple[object, ...]:
    view = array if isinstance(array, np.ndarray) else arrays.view_of(array)
    return view.shape, view.dtype, view.tobytes()


def _variables(code: types.CodeType) -> tuple[list[str], set[str]]:
    """The globals that it loads, and the variables that it uses for more than a shape or a dtype."""
    loaded, used = [], set()
    for part in nested_code(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for step, following in itertools.pairwise(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                loaded.append(step.argval)
            describes = following.opname == "LOAD_ATTR" and following.argval in _DESCRIBING
            if step.opname.endswith(("GLOBAL", "GLOBALS", "NAME", "DEREF")) and not describes:
                used.add(step.argval)
    return loaded, used


def _slot(owner: object, member: Any) -> object:
    try:
        return member.__get__(owner)
    except AttributeError:
        return MISSING


class Reach:
    """What is in reach of `roots` at this moment. Of installed packages, only the first root's counts."""

    def __init__(self, *roots: object) -> None:
        self._guards = Guards()
        self._facts: list[str] = []
        self._seen: dict[int, object] = {}
        self._names: set[str] = set()  # all that the code uses, for globals and attributes alike
        self._scopes: list[tuple[Any, set[str]]] = []  # modules and objects, and the names read from each
        self._packages = {str(getattr(root, "__module__", "")).partition(".")[0] for root in roots[:1]}
        pending = list(roots)
        while pending:
            while pending:
                if id(value := pending.pop()) not in self._seen:
                    self._seen[id(value)] = value
                    pending += self._inside(value)
            for scope, read in self._scopes:
                pending += [self._entry(scope, name) for name in sorted(self._names - read) if name in scope]
                read |= self._names

    def guard(self) -> Callable[[], bool]:
        """A test that nothing has changed. What has by now, the function itself changes, and is left out."""
        guards = self._guards
        for fact in dict.fromkeys(self._facts):
            if guards.holds(fact):
                guards.require(fact)
        return guards.functions(["return True"], [lambda args, kwargs: False])[0]

    def _read(self, template: str, value: Any, *operands: object) -> Any:
        name = self._guards.name
        place = template.format(*map(name, operands))
        self._facts.append(f"{place} is {name(value)} or {name(same)}({place}, {name(value)})")
        return value

    def _entry(self, scope: Any, key: str) -> Any:
        return self._read("{}.get({}, {})", scope.get(key, MISSING), scope, key, MISSING)

    def _items(self, template: str, values: Iterable[object], owner: object) -> tuple[object, ...]:
        name, values = self._guards.name, tuple(values)
        self._facts.append(f"{name(same_items)}({template.format(name(owner))}, {name(values)})")
        return values

    def _inside(self, value: Any) -> Iterator[object]:
        """Note what `value` holds, and yield those things."""
        kind = type(value)
        if value is MISSING or trust.is_constant(value) or issubclass(kind, Opaque):
            return
        if issubclass(kind, np.ndarray) or (arrays.is_array(value) and not arrays.obstacle(value)):
            self._read("{}({})", _contents(value), _contents, value)
        elif kind is types.FunctionType:
            yield from self._function(value)
        elif issubclass(kind, types.ModuleType):
            if not self._is_library(value.__name__):
                self._scopes.append((vars(value), set()))
        elif issubclass(kind, type):
            if not self._is_library(value.__module__):
                self._scopes.append((vars(value), set()))
                yield from value.__bases__
                yield from (self._entry(vars(value), name) for name in vars(value) if _is_hook(value, name))
        elif issubclass(kind, (*_WRAPPERS, Inlined, functools._lru_cache_wrapper)):
            yield from (getattr(value, name, None) for name in _WRAPPED)
        else:
            yield from self._instance(value)

    def _instance(self, value: Any) -> Iterator[object]:
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            yield from value
        elif issubclass(kind, _SEQUENCES):
            yield from self._items("tuple({})", value, value)
        elif issubclass(kind, dict | types.MappingProxyType):
            yield from self._items("(*{0}, *{0}.values())", (*value, *value.values()), value)
        if kind is not types.SimpleNamespace and self._is_library(kind.__module__):
            return
        yield kind
        if kind.__dictoffset__:
            # All of them: getattr(config, name) and dataclasses.asdict name none in the code.
            own = vars(value)
            yield from self._items("(*vars({0}), *vars({0}).values())", (*own, *own.values()), value)
        for member in (member for base in kind.__mro__ for member in vars(base).values()):
            if type(member) is types.MemberDescriptorType and member.__name__ != "__dict__":
                yield self._read("{}({}, {})", _slot(value, member), _slot, value, member)

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        code, scope = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        found = {name: self._read("{}({})", cell_contents(cell), cell_contents, cell) for name, cell in cells}
        if self._is_library(scope.get("__name__")):
            yield from found.values()
            return
        loaded, used = _variables(code)
        for name, value in (*found.items(), *[(name, self._entry(scope, name)) for name in loaded]):
            if name not in used and arrays.is_array(value):  # comparing its data could take long
                self._read("{}({})", _description(value), _description, value)
            else:
                yield value
        self._read("{}.__code__", function.__code__, function)
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                yield self._read("{}." + defaults, getattr(function, defaults), function)
        self._scopes.append((vars(function), set()))
        for part in nested_code(code):
            self._names.update(part.co_names, (text for text in part.co_consts if type(text) is str))
            imported = [step.argval for step in dis.get_instructions(part) if step.opname == "IMPORT_NAME"]
            yield from (sys.modules.get(name) for name in imported)
        if "globals" in loaded:
            self._scopes.append((scope, set()))

    def _is_library(self, module: object) -> bool:
        """Whether its state is none of the user's settings."""
        if trust.is_pure(module) or module in sys.builtin_module_names:
            return True
        file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
        foreign = f"-packages{os.sep}" in file and str(module).partition(".")[0] not in self._packages
        return foreign or trust.is_standard(file)


def _is_hook(cls: type, name: str) -> bool:
    """Python calls these methods without the code naming them."""
    return name.startswith("__") and type(vars(cls)[name]) is types.FunctionType

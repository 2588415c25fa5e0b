"""The libraries that are known to compute results from their arguments and do nothing else.

Their code runs as it is. Other Python code is mirrored, and other native code is never called.
"""

from __future__ import annotations

import builtins
import enum
import fractions
import functools
import operator
import os
import re
import sys
import types
from typing import Any

import numpy as np

_PURE = frozenset(
    """
    abc _abc bisect _bisect builtins cmath collections _collections _collections_abc contextlib copy copyreg
    dataclasses enum fractions functools _functools heapq _heapq itertools math ml_dtypes numbers numpy
    operator _operator plait re statistics string textwrap types typing _typing
    """.split()  # noqa: SIM905
)
_IMPURE_MODULES = tuple(
    f"numpy.{name}"
    for name in ("random", "matlib", "testing", "ctypeslib", "f2py", "lib._npyio", "lib.format")
)
_IMPURE = {
    "builtins": "__import__ breakpoint compile eval exec globals id input open print type",
    "contextlib": "chdir redirect_stderr redirect_stdout",
    "numpy": "datetime64 "  # it reads the clock for "now"
    "fromfile fromregex genfromtxt get_printoptions getbufsize geterr geterrcall info load loadtxt "
    "memmap save savetxt savez savez_compressed set_printoptions setbufsize seterr seterrcall show_config "
    "show_runtime",
    "plait": "Profile Stream launch_op profile set_num_threads tensor",
    "statistics": "NormalDist kde_random",
}
_IMPURE_NAMES = frozenset((package, name) for package, names in _IMPURE.items() for name in names.split())

# Native classes that name no module claim "builtins", so that claim proves nothing.
_BUILT_IN_CLASSES = frozenset(
    value for module in (builtins, types) for value in vars(module).values() if isinstance(value, type)
)
_SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None), type(...), type(NotImplemented)})
_TOKENS = (
    object,
    type(sys.version_info),
    type(sys.float_info),
    type(getattr(functools, "Placeholder", None)),
)
_UNCHANGING: tuple[type, ...] = (np.dtype, np.finfo, np.iinfo, fractions.Fraction, re.Pattern, enum.Enum)
_UNCHANGING += (operator.attrgetter, types.UnionType, type(vars(np)["_NoValue"]))
_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_STANDARD_LIBRARY = (os.path.dirname(functools.__file__) + os.sep, "<frozen ")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class SelfGuarding:
    """A callable of Plait's that may be called as it is while tracing, and then adds its own guards."""

    __slots__ = ()


def is_pure(module: object, name: object = None) -> bool:
    """Whether a module, or the thing of that name in it, is one of these libraries'."""
    if not isinstance(module, str) or module.startswith(_IMPURE_MODULES):
        return False
    package = module.partition(".")[0]
    return package in _PURE and (package, name) not in _IMPURE_NAMES and _is_genuine(package)


def is_impure(module: object, name: str) -> bool:
    """Whether it is an exception within these libraries. Mirroring would not help: their globals are real."""
    return is_pure(module) and not is_pure(module, name)


@functools.lru_cache(maxsize=len(_PURE))
def _is_genuine(package: str) -> bool:
    """A user's statistics.py is not the standard library's."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return (
        package not in sys.stdlib_module_names or not (file or "").endswith(".py") or is_standard(str(file))
    )


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file


def is_pure_class(cls: type) -> bool:
    if cls.__module__ == "builtins":
        return cls in _BUILT_IN_CLASSES
    if not is_pure(cls.__module__, cls.__name__):
        return False
    # A user's class claims a library's module if a function there made it, as make_dataclass does.
    return vars(sys.modules.get(cls.__module__, builtins)).get(cls.__name__) is cls or not is_python_class(
        cls
    )


def is_python_class(cls: type) -> bool:
    """Whether a `class` statement could have made it, so that it adds no native state or behaviour."""
    if cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return False
    return not any(
        (isinstance(member, _NATIVE_METHODS) and member.__objclass__ is cls)
        or (type(member) is types.BuiltinFunctionType and member.__self__ is cls)
        for member in vars(cls).values()
    )


def is_constant(value: Any) -> bool:
    """Whether it can be used as it is: it never changes, and leads to nothing that does."""
    kind = type(value)
    if kind in _SCALARS or kind in _TOKENS or issubclass(kind, SelfGuarding):
        return True
    if kind is tuple:
        return all(map(is_constant, value))
    if issubclass(kind, type):
        return value is not type and is_pure_class(value)
    if kind is types.FunctionType:
        # A library's closure, like the one that contextlib.contextmanager returns, may hold users' things.
        closed = value.__closure__ is not None and "<locals>" in value.__code__.co_qualname
        own = is_pure(value.__globals__.get("__name__")) and is_pure(value.__module__, value.__name__)
        return own and not closed
    if kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
        if value.__self__ is None or type(value.__self__) is types.ModuleType:
            module = getattr(value.__self__, "__name__", None) or getattr(value, "__module__", None)
            return is_pure(module, value.__name__)
        return is_constant(value.__self__)
    if kind in _NATIVE_METHODS:
        return is_pure_class(value.__objclass__)
    if kind is np.ufunc:
        return any(set(loop) - set("O->") for loop in value.types)  # np.frompyfunc hides a Python function
    if kind is type(np.sum):
        return is_pure(value.__module__, value.__name__)
    if issubclass(kind, np.generic):
        return is_pure_class(kind) and kind is not np.void
    if kind is operator.itemgetter or kind is operator.methodcaller:
        make, args = value.__reduce__()
        return is_constant((args, getattr(make, "args", ()), *getattr(make, "keywords", {}).values()))
    if not is_pure_class(kind):
        return False
    if kind is types.GenericAlias or kind.__module__ == "typing":  # calling Box[int] makes a Box
        origin = getattr(value, "__origin__", None)
        return not isinstance(origin, type) or is_pure_class(origin)
    if kind.__bases__ == (object,) and is_python_class(kind) and not any(map(callable, vars(kind).values())):
        return not getattr(value, "__dict__", None)  # a sentinel, which its library compares by identity
    return issubclass(kind, _UNCHANGING) or kind.__module__ == "dataclasses"

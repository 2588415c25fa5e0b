"""Pickles a decorated function as each pickler would the function itself, and never with its machine code.

`pickle` saves a definition by name. `cloudpickle` saves it by value if another process could not import it,
as in `__main__`. A reduction cannot tell which is asking, so it hands over plain functions that are named as
attributes of the definition, and lets the pickler choose.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import weakref
import zlib
from collections.abc import Callable
from typing import Any, Self, SupportsIndex

_INWARD = ("func", "__func__", "__wrapped__")  # from a bound method or an outer decorator
_DEEPEST = 8
_DOTTED_NAMES = 4  # Earlier protocols save an attribute by saving its owner, which would never end.

_marked: weakref.WeakValueDictionary[Callable[[], None], Portable] = weakref.WeakValueDictionary()


class Portable:
    """A variant, such as `f.on("sim")`, has the definition of `f` and settings of its own."""

    __slots__ = ()

    __wrapped__: Callable[..., Any]
    _is_copy = False  # whether it was made anew by unpickling

    def _origin(self) -> object:
        """What is the very same in all variants."""
        return self

    def _parts(self) -> tuple[Any, ...]:
        """The definition."""
        raise NotImplementedError

    def _settings(self) -> tuple[Any, ...]:
        return ()

    def _with(self, *settings: Any) -> Self:
        raise NotImplementedError

    def _restore(self, *parts_and_settings: Any) -> None:
        """A function that leads back to this object has, at this moment, no more than its code."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The parts are state, and not arguments, so that they may lead back here.
        settings = self._settings()
        if (home := self._home()) is None:
            return _arrived, (type(self),), (self._parts(), settings)
        named, path = home
        chosen = None if named is self else settings
        if int(protocol) < _DOTTED_NAMES:
            return _by_name, (f"{self.__wrapped__.__module__}:{path}", chosen)
        # Each variant has its own carrier, since one that is still being unpickled is empty.
        parts = getattr(named._carriers, f"parts_{zlib.crc32(ascii(chosen).encode())}")
        return _arrived, (type(self), named._carriers.mark, chosen), (parts, settings)

    def __setstate__(self, state: tuple[Any, tuple[Any, ...]]) -> None:
        parts, settings = state
        if not vars(self):  # or else it was found by name
            self._restore(*(parts() if callable(parts) else parts), *settings)

    def _home(self) -> tuple[Portable, str] | None:
        """The variant that the function's module holds under the function's name, and its path there."""
        path: str = getattr(self.__wrapped__, "__qualname__", "")
        found: Any = inspect.getmodule(self.__wrapped__)
        for name in path.split("."):
            found = getattr(found, name, None)
        for _ in range(_DEEPEST):
            if type(found) is type(self) and found._origin() is self._origin():
                return found, path
            if (step := next((name for name in _INWARD if hasattr(found, name)), None)) is None:
                break
            found, path = getattr(found, step), f"{path}.{step}"
        return None

    @functools.cached_property
    def _carriers(self) -> _Carriers:
        home = self._home()
        assert home is not None
        carriers = _Carriers(self.__wrapped__.__module__, f"{home[1]}._carriers", self._parts())
        _marked[carriers.mark] = self
        return carriers


class _Carriers:
    """Functions that are made when they are first named. `mark` is empty, and any other holds the parts."""

    def __init__(self, module: str, path: str, parts: tuple[Any, ...]) -> None:
        self._module, self._path, self._parts = module, path, parts

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("mark", "parts_")):
            raise AttributeError(name)
        parts = self._parts
        carrier = (lambda: None) if name == "mark" else (lambda: parts)
        carrier.__module__, carrier.__qualname__ = self._module, f"{self._path}.{name}"
        return vars(self).setdefault(name, carrier)


def _by_name(name: str, settings: tuple[Any, ...] | None) -> Portable:
    named: Portable = pkgutil.resolve_name(name)
    return named if settings is None else named._with(*settings)


def _arrived(kind: type[Portable], mark: Any = None, settings: tuple[Any, ...] | None = None) -> Portable:
    """The object itself if its mark came by name, or else an empty one for `__setstate__` to fill."""
    if (named := _marked.get(mark)) is None:
        return object.__new__(kind)
    return named if settings is None else named._with(*settings)

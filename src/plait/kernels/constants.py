"""Keys for a kernel's constants. A list or a dict counts by what it holds now, and may change afterwards."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from plait.capture.classes import is_named_tuple


class _Identity:
    """A key for an object that may have no hash. It keeps the object alive, and so its id its own."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value


def frozen(value: Any) -> Any:
    """A key for a constant, by which 1, 1.0 and True differ. A trace's guards look inside other objects."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is float or kind is bool or kind is complex:
        return kind, repr(value)
    if kind is tuple or kind is list or is_named_tuple(kind):
        return kind, *map(frozen, value)
    if kind is dict:
        return kind, *value, *map(frozen, value.values())
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    return (kind, value) if isinstance(value, np.dtype) else _Identity(value)


def key_of(constants: Mapping[str, Any]) -> Hashable:
    """The same in whichever order they were given."""
    key: Hashable = frozen(dict(sorted(constants.items())))
    return key


def while_unchanged(constants: dict[str, Any], test: Callable[[], bool]) -> Callable[[], bool]:
    """`test`, for a function that keeps these constants and serves later calls that have equal ones."""
    if not any(map(_can_change, constants.values())):
        return test
    key = frozen(constants)
    return lambda: test() and frozen(constants) == key


def _can_change(value: Any) -> bool:
    if type(value) is tuple or is_named_tuple(type(value)):
        return any(map(_can_change, value))
    return type(value) in (list, dict)

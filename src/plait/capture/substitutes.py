"""Library functions that the traced function gets a substitute for, beside those that compute arrays.

Some would tell a stand-in from the real thing. Others change a setting, which a trace can leave out only if
the function puts it back.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import sys
import types
import typing
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.source import user_frame, user_line
from plait.capture import classes
from plait.capture.standins import Type
from plait.trace import is_traced
from plait.trace.deferred import Deferred
from plait.trace.dispatch import NO_FLOAT_ERRORS, unnoticed
from plait.trace.elementwise import example
from plait.trace.local import present
from plait.trace.namespace import substitute

if TYPE_CHECKING:
    from plait.capture.mirror import Mirror

_METHODS = {
    id(isinstance): "_isinstance",
    id(issubclass): "_issubclass",
    id(hasattr): "_hasattr",
    id(getattr): "_getattr",
    id(np.geterr): "_geterr",
    id(np.seterr): "_seterr",
    id(warnings.warn): "_warn",
    id(warnings.catch_warnings): "_catch_warnings",
    id(warnings.simplefilter): "_simplefilter",
    id(warnings.filterwarnings): "_filterwarnings",
}


def has_substitute(value: object) -> bool:
    return id(value) in _METHODS or substitute(value) is not None


class Substitutes:
    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self._errors = dict(np.geterr())
        self._catching = 0
        self.warnings: list[Callable[[], None]] = []  # to be given again at each call

    def of(self, function: object) -> Any:
        return getattr(self, _METHODS[id(function)]) if id(function) in _METHODS else substitute(function)

    def quietly(self) -> np.errstate:
        """For the whole trace. Unlike "ignore", "call" marks the settings that the function left alone."""
        return np.errstate(all="call", call=unnoticed)

    def is_registered(self, kind: type, cls: type) -> bool:
        """Whether an abstract class counts `kind` in. It knows no twins, and `register` may come later."""
        guards, kind, cls = self.mirror.guards, self.mirror.real(kind), self.mirror.real(cls)
        if not isinstance(cls, abc.ABCMeta) or getattr(cls, "_is_protocol", False):
            return False
        if not (found := issubclass(kind, cls)):
            guards.require(f"not issubclass({guards.name(kind)}, {guards.name(cls)})")
        return found

    def follows(self, value: object, protocol: type) -> bool:
        """A protocol looks at the instance's attributes, and may do so past the stand-in's hooks."""
        if (origin := self.mirror.origin(value)) is None or _typical(value) is not value:
            return isinstance(_typical(value), protocol)
        guards, found = self.mirror.guards, isinstance(origin[0], protocol)
        guards.require(f"isinstance({origin[1].name}, {guards.name(protocol)}) is {found}")
        return found

    def _isinstance(self, value: Any, classes: Any, /) -> bool:
        value = _typical(value)
        return isinstance(value, classes) or self._any_registered(Type(value), classes)

    def _issubclass(self, kind: Any, classes: Any, /) -> bool:
        return issubclass(kind, classes) or self._any_registered(kind, classes)

    def _any_registered(self, kind: Any, classes: Any) -> bool:
        if type(classes) is tuple:
            return any(self._any_registered(kind, each) for each in classes)
        if isinstance(classes, types.UnionType) or typing.get_origin(classes) is typing.Union:
            return self._any_registered(kind, classes.__args__)
        return self.is_registered(kind, typing.get_origin(classes) or classes)

    def _hasattr(self, value: object, name: str, /) -> bool:
        return hasattr(_typical(value), name)

    def _getattr(self, value: object, name: str, /, *default: object) -> Any:
        if is_traced(value) and not self._hasattr(value, name):
            value = _typical(value)
        return getattr(value, name, *default)

    def _geterr(self) -> Any:
        guards = self.mirror.guards
        guards.require(f"{guards.name(np.geterr)}() == {guards.name(self._errors)}")
        return {kind: self._errors[kind] if how == "call" else how for kind, how in np.geterr().items()}

    def _seterr(self, *args: Any, **kwargs: Any) -> Any:
        before = self._geterr()
        line = user_line()
        self.mirror.watch(lambda: self._geterr() == self._errors, "NumPy's error state", lambda: line)
        np.seterr(*args, **kwargs)
        return before

    @contextlib.contextmanager
    def _catch_warnings(self, *, record: bool = False, module: Any = None, **options: Any) -> Iterator[None]:
        if record or module is not None:
            raise self.mirror.refuse("fused code raises no warnings to record", "Record them outside.")
        self._require_no_errors(**options)
        with warnings.catch_warnings(**options):
            self._catching += 1
            try:
                yield
            finally:
                self._catching -= 1

    def _warn(self, message: Any, category: Any = None, stacklevel: int = 1, source: object = None) -> None:
        """A warning that does not depend on the data, such as that of a deprecation."""
        mirror = self.mirror
        if isinstance(message, Warning):
            message, category = str(message), type(message)
        category = classes.original(category) or mirror.real(category) if category else UserWarning
        if self._catching and _ignores(category):
            return
        if self._catching or mirror.launching or type(message) is not str or "<traced " in message:
            raise mirror.refuse("this warning cannot be given again at each call", "Warn outside.")
        frame = sys._getframe(1)
        for level in range(stacklevel - 1, 0, -1):
            if (frame := frame.f_back or frame).f_globals.get("__name__") == "plait.entry":
                self.warnings.append(functools.partial(_warn_caller, message, category, level))
                return
        place = frame.f_code.co_filename, frame.f_lineno, str(frame.f_globals.get("__name__"))
        self.warnings.append(functools.partial(warnings.warn_explicit, message, category, *place, {}))

    def _filter(self, add: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._catching:
            problem = "the function changes the warning filters, which outlive the call"
            raise self.mirror.refuse(problem, "Do that inside `with warnings.catch_warnings():`.")
        add(*map(self.mirror.real, args), **{name: self.mirror.real(kwargs[name]) for name in kwargs})
        self._require_no_errors(*args, **kwargs)

    def _require_no_errors(self, /, *args: Any, action: object = None, **kwargs: Any) -> None:
        """Of the arguments for a filter. NumPy's floating-point warnings are RuntimeWarnings."""
        kinds = [x for x in map(self.mirror.real, (*args, *kwargs.values())) if isinstance(x, type)]
        if (args[0] if args else action) == "error" and all(issubclass(RuntimeWarning, x) for x in kinds):
            raise self.mirror.refuse("the function makes errors of floating-point warnings", NO_FLOAT_ERRORS)

    def _simplefilter(self, *args: Any, **kwargs: Any) -> None:
        self._filter(warnings.simplefilter, *args, **kwargs)

    def _filterwarnings(self, *args: Any, **kwargs: Any) -> None:
        self._filter(warnings.filterwarnings, *args, **kwargs)


def _warn_caller(message: str, category: type[Warning], level: int) -> None:
    """Level 1 is the caller of the fused function."""
    caller, frame = user_frame(1), sys._getframe()
    while frame is not caller and frame.f_back is not None:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, level)


def _ignores(category: type) -> bool:
    """Whether the newest filter drops all such warnings."""
    action, message, kind, module, line = warnings.filters[0] if warnings.filters else [None] * 5
    return action == "ignore" and not (message or module or line) and issubclass(category, kind)  # type: ignore[arg-type]


def _typical(value: Any) -> Any:
    """For a traced value, a real one of its kind."""
    if issubclass(type(value), Deferred):
        return value.dummy()
    return example(value) if is_traced(value := present(value)) else value

"""`plait.fuse`: find the entry for a call, make one if there is none, or fall back to NumPy."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, overload

import numpy as np

from plait import launched
from plait.base.errors import FallbackWarning, PlaitError, TraceError
from plait.base.events import name_of
from plait.base.portable import Portable
from plait.base.source import PLAIT_FOLDER, Line, user_line
from plait.capture import arrays
from plait.capture.guards import MISSING
from plait.capture.mirror import History, Inlined
from plait.capture.spec import Spec
from plait.entry import Entry, Failure, build
from plait.program import FusedProgram, Program, arrays_in, checked_target, default_target, spec_of
from plait.streams.dispatch import first_promise
from plait.streams.host import map_leaves
from plait.streams.overloaded import Overloaded
from plait.streams.promise import TensorAsync
from plait.trace import current

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

_MOST_ENTRIES = 512
_MOST_PER_KEY = 64  # these are tried in turn
_MOST_COPIED = 256  # functions whose traces outlive their unpickled copies
_MOST_TRACES = 3  # in one call
_LONGEST_PAUSE = 1000  # calls that run as plain NumPy before the next attempt to trace
_RESTLESS = "something that the function reads is different each time that it is read"
_KEY_DEPTH = 4


def _key(value: Any, depth: int = _KEY_DEPTH) -> Hashable:
    """A summary of arguments that picks a few entries to try. Their guards decide."""
    kind: Any = type(value)
    if kind is np.ndarray:
        return value.shape, value.dtype
    if kind is TensorAsync:
        return kind, value._layout
    if kind is int or kind is str or kind is bool:
        return kind, value
    if depth and (kind is tuple or kind is list or kind is dict):
        return tuple([_key(item, depth - 1) for item in (value.values() if kind is dict else value)])
    if kind is slice:
        return _key((value.start, value.stop, value.step), 1)
    shaped = arrays.is_array(value) and not getattr(value, "is_nested", False)
    return (kind, value.shape, value.dtype) if shaped else kind


class Fused(Inlined, Portable, Overloaded[P, R]):
    """A function that runs as fused native code. `plait.fuse` makes it."""

    if TYPE_CHECKING:
        __name__: str
        __qualname__: str
        __wrapped__: Callable[P, R]

    else:
        # Python finds __call__ on the class. As a slot it leads straight to the last entry that was used,
        # with no frame of ours between the caller and the generated code.
        __slots__ = ("__call__", "__dict__", "__weakref__")

    def __init__(self, function: Any, strict: bool, target: str | None = None) -> None:
        self._inlined = function
        if isinstance(function, staticmethod | classmethod):
            function = function.__func__
        functools.update_wrapper(self, function, updated=())
        self._strict, self._target, self._named_target, self._is_copy = strict, target, target, False
        self._entries: dict[Hashable, tuple[Entry, ...]] = {}
        self._pause = self._repeats = 0
        self._history = History()
        self._warned: set[Line | str] = set()
        self._variants: dict[tuple[bool, str | None], Fused[P, R]] = {}
        # By process: a child of fork may inherit a lock whose holder is gone.
        self._locks: dict[tuple[int, bool], threading.RLock] = {}
        self._go_to(lambda *args, **kwargs: self._dispatch(args, kwargs))

    def on(self, target: str) -> Fused[P, R]:
        """The same function on another target, such as "cuda", "sim", or "eager" for plain NumPy."""
        return self._variant(self._strict, checked_target(target))

    def compile(self, /, *args: Any, **kwargs: Any) -> Program[R]:
        """Compile for these arguments, among which a `Spec` may stand for any array."""
        entry, strict = self._ahead(args, kwargs), self._variant(True, self._target)
        assert entry.compiled is not None
        given = arrays_in(self._by_name(*args, **kwargs))
        specs = {name: spec_of(a) for name, a in given if not (arrays.is_array(a) and arrays.obstacle(a))}
        probe = entry.probe if self._chosen_target() != "eager" else lambda *args, **kwargs: MISSING
        return FusedProgram(strict, entry.compiled, probe, specs, self._by_name)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The kernels for these arguments: why they were cut there, their schedules, and the bytes moved."""
        compiled = self._ahead(args, kwargs).compiled
        assert compiled is not None
        return compiled.explain()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self: Fused[Concatenate[Any, Q], R], instance: object, owner: Any = None) -> Fused[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        kind = type(self._inlined)
        if kind is classmethod:
            return Method(self, owner or type(instance))
        unbinding = staticmethod, types.MethodType, functools.partial, Method
        binds = hasattr(kind, "__get__") and kind not in unbinding
        return Method(self, instance) if binds and instance is not None else self

    def __repr__(self) -> str:
        return f"<fused {getattr(self, '__qualname__', None) or repr(self.__wrapped__)}>"

    def _origin(self) -> object:
        return self._inlined

    def _parts(self) -> tuple[Any, ...]:
        return self.__wrapped__, None if self._inlined is self.__wrapped__ else type(self._inlined)

    def _settings(self) -> tuple[Any, ...]:
        return self._strict, self._named_target

    def _with(self, *settings: Any) -> Any:
        return self._variant(*settings)

    def _restore(self, *state: Any) -> None:
        function, descriptor, strict, target = state
        Fused.__init__(self, descriptor(function) if descriptor else function, strict, target)
        self._share_traces()

    def _share_traces(self) -> None:
        """A worker gets a new copy with each task. All are called through one function, as its argument."""
        function, self._is_copy = self.__wrapped__, True
        kind: Any = getattr(function, "__code__", None) or type(function)
        names = name_of(function), getattr(self, "__qualname__", name_of(function))
        self._go_to(functools.partial(_caller_of_copies(kind, names, *self._settings()), function))

    def _go_to(self, function: Callable[..., Any]) -> None:
        self.__call__ = function  # type: ignore[assignment]

    def _variant(self, strict: bool, target: str | None) -> Fused[P, R]:
        if (strict, target) == (self._strict, self._target):
            return self
        variant: Fused[P, R] = Fused(self._inlined, strict, target)
        if self._is_copy:
            variant._share_traces()
        return self._variants.setdefault((strict, target), variant)

    def _chosen_target(self) -> str:
        if self._target is None:
            self._target = default_target()
        return self._target

    def _by_name(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            return dict(
                inspect.signature(self.__wrapped__, follow_wrapped=False).bind(*args, **kwargs).arguments
            )
        except ValueError:  # a builtin without a signature
            return {"args": args, **kwargs}

    def _lock(self, launching: bool = False) -> threading.RLock:
        """Launches have their own, so that a caller never waits while a device thread compiles."""
        return self._locks.setdefault((os.getpid(), launching), threading.RLock())

    def _build(self, args: Any, kwargs: Any, history: History, ahead: bool = False) -> Entry | Failure:
        target, name = self._chosen_target(), name_of(self if hasattr(self, "__name__") else self.__wrapped__)
        ways_on = self._dispatch, self._recover
        return build(self.__wrapped__, args, kwargs, history, *ways_on, ahead=ahead, target=target, name=name)

    def _ahead(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        # A history of its own keeps the code independent of earlier calls.
        args, kwargs = map_leaves(lambda a: spec_of(a) if type(a) is TensorAsync else a, (args, kwargs))
        built = self._build(args, kwargs, History(), ahead=True)
        if isinstance(built, Failure):
            raise built.refusal() if built.blames_tracing else built.error
        has_specs = any(type(a) is Spec for _, a in arrays_in({"": (args, kwargs)}))
        if not has_specs and self._chosen_target() != "eager":
            with self._lock():
                self._add((_key(args), _key(kwargs)), built)
        return built

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Every call that the last entry does not fit."""
        if current() is not None:
            return self.__wrapped__(*args, **kwargs)
        if self._chosen_target() == "eager" and first_promise((args, kwargs)) is None:
            return self._plain(args, kwargs)
        key, traces = (_key(args), _key(kwargs)), 0
        while True:
            tried = self._entries.get(key, ())
            for entry in tried:
                if (result := entry.probe(*args, **kwargs)) is not MISSING:
                    self._go_to(entry.enter)
                    return result
            launching = first_promise((args, kwargs)) is not None  # then there is no falling back
            with self._lock(launching):
                if self._entries.get(key, ()) is not tried:
                    continue  # another thread has made an entry meanwhile
                if self._pause and not launching:
                    self._pause -= 1
                    break
                if (traces := traces + 1) > _MOST_TRACES:
                    restless = TraceError(_RESTLESS, user_line(), "Pass it as an argument.")
                    if launching:
                        raise restless
                    self._give_up(restless)
                    break
                built = self._build(args, kwargs, self._history)
                if isinstance(built, Entry):
                    self._add(key, built)
                    self._repeats = 0
                    continue
                if launching:
                    if built.blames_tracing:
                        raise launched.refusal(built.refusal()) from built.error.__cause__
                    raise built.error
                if isinstance(built.error, TraceError):
                    self._fall_back(key, built)
                    break
            return self._decide(key, built, args, kwargs)
        return self._plain(args, kwargs)

    def _plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return arrays.run_plain(self.__wrapped__, *args, **kwargs)

    def _decide(self, key: Hashable, failure: Failure, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Whether an error was the function's own, or the stand-ins' doing: the plain function will tell."""
        try:
            result = self._plain(args, kwargs)
        except Exception as error:
            if type(error) is type(failure.error) and not hasattr(error, "__notes__"):
                for note in getattr(failure.error, "__notes__", ()):  # the tracer's, with the user's line
                    error.add_note(note)
            raise
        with self._lock():
            self._fall_back(key, failure)
        return result

    def _recover(self, found: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The data hold a mistake, and nothing was changed. NumPy will get as far as it would have."""
        try:
            result = self._plain(args, kwargs)
        except Exception as error:
            if isinstance(found, PlaitError) and isinstance(found, type(error)):
                raise found from None  # it has the line and the remedy
            raise
        problem = f"the function catches an error that depends on the data ({type(found).__name__}: {found})"
        with self._lock():
            self._give_up(TraceError(problem, user_line(), "Test for it with np.where instead."))
        return result

    def _fall_back(self, key: Hashable, failure: Failure) -> None:
        self._give_up(failure.refusal())
        self._add(key, failure.fallback(self.__wrapped__, self._dispatch))

    def _give_up(self, error: TraceError) -> None:
        if self._strict:
            raise error
        if (place := error.line or error.problem) not in self._warned:
            name = getattr(self, "__qualname__", "a fused function")
            warnings.warn(f"{name} runs as plain NumPy: {error}", FallbackWarning, stacklevel=_caller_level())
            self._warned.add(place)
        else:
            # A counter among its guards, or a new size at each call, would otherwise cost a trace each time.
            self._pause = min(2**self._repeats - 1, _LONGEST_PAUSE)
            self._repeats += self._pause < _LONGEST_PAUSE

    def _add(self, key: Hashable, entry: Entry) -> None:
        self._entries[key] = (entry, *self._entries.get(key, ())[: _MOST_PER_KEY - 1])
        while sum(map(len, self._entries.values())) > _MOST_ENTRIES:
            self._entries.pop(next(old for old in list(self._entries) if old != key), None)


@functools.lru_cache(_MOST_COPIED)
def _caller_of_copies(kind: object, names: tuple[str, str], strict: bool, target: str | None) -> Any:
    """Its guards decide which copies share a trace. The arguments only keep unrelated functions apart."""
    caller: Fused[..., Any] = Fused(_call_copy, strict, target)
    caller.__name__, caller.__qualname__ = names
    return caller


def _call_copy(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Method(functools.partial[Any], Inlined):  # a fused function that is bound to an object
    func: Any

    @property
    def __self__(self) -> object:
        return self.args[0]

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        doc: str | None = self.func.__doc__
        return doc

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(self.func.__wrapped__, self.__self__)

    _inlined = __wrapped__

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__"):
            return getattr(self.func, name)
        raise AttributeError(f"a fused method has no attribute {name!r}")

    def __eq__(self, other: object) -> bool:
        if type(other) is not Method:
            return NotImplemented
        return self.func is other.func and self.__self__ is other.__self__

    def __hash__(self) -> int:
        return hash((id(self.func), id(self.__self__)))

    def on(self, target: str) -> Method:
        return Method(self.func.on(target), self.__self__)

    def compile(self, /, *args: Any, **kwargs: Any) -> Program[Any]:
        return Fused(self.__wrapped__, True, self.func._target).compile(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return Fused(self.__wrapped__, True, self.func._target).explain(*args, **kwargs)


def _caller_level() -> int:
    """The `stacklevel` of the first frame outside Plait, for a warning from this function's caller."""
    level = 1
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(PLAIT_FOLDER):
        level, frame = level + 1, frame.f_back
    return level


@overload
def fuse(function: Callable[P, R], /, *, strict: bool = False) -> Fused[P, R]: ...
@overload
def fuse(*, strict: bool = False) -> Callable[[Callable[P, R]], Fused[P, R]]: ...
def fuse(function: Any = MISSING, /, *, strict: bool = False) -> Any:
    """Run a NumPy function as fused native code, with NumPy's results.

    A function that cannot be traced runs as plain NumPy, after one `FallbackWarning`. With `strict`, that is
    a `TraceError` instead.
    """
    if function is MISSING:
        return functools.partial(fuse, strict=strict)
    if not callable(function) and not isinstance(function, classmethod):
        raise TypeError(f"fuse takes a function, but got {function!r}")
    return Fused(function, strict)

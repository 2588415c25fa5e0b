"""Functions in the mirror: the user's own code, run over other globals, cells and defaults.

No bytecode is interpreted or rewritten. A copy's globals are empty, so every name falls through to its
builtins, and those are a mapping that looks the name up in the real module.
"""

from __future__ import annotations

import builtins
import dis
import functools
import io
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from plait.base.source import Line
from plait.capture import trust
from plait.capture.guards import MISSING, Source
from plait.capture.standins import stays, unchanged

if TYPE_CHECKING:
    from plait.capture.mirror import Mirror

# Attributes that lead past the stand-ins, from objects that the function makes itself.
_WAYS_OUT = frozenset({"__getattribute__", "__subclasses__", "__globals__", "f_globals", "tofile", "ctypes"})
# What a function says of itself. Guards would slow every call, so only those that code names get one.
_LABELS = frozenset({"__name__", "__qualname__", "__module__", "__doc__"})
_DESCRIBING = _LABELS | {"__annotations__", "__defaults__", "__kwdefaults__"}
_SINGLE_DISPATCH = functools.singledispatch(id).__code__  # type: ignore[attr-defined]
_SET_BY_PYTHON = ("__builtins__", "__name__", "__warningregistry__")
_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # since Python 3.15


class _Names(dict[str, Any]):
    """The globals of one module, and behind them the builtins."""

    def __init__(self, mirror: Mirror, function: types.FunctionType, place: Source) -> None:
        super().__init__(__import__=self._import)  # Python fetches it without asking __missing__
        self.mirror, self.globals, self.place = mirror, function.__globals__, place
        self.builtins: dict[str, Any] = function.__builtins__  # type: ignore[attr-defined, unused-ignore]

    def __missing__(self, name: str) -> Any:
        guards = self.mirror.guards
        for scope, place in ((self.globals, self.place), (self.builtins, guards.fixed(self.builtins))):
            if (value := looked_up(scope, name)) is not MISSING:
                self[name] = self.mirror.of(value, guards.step(place, "{}[{}]", name))
                return self[name]
            guards.require(f"{guards.name(name)} not in {place.name}")
        raise KeyError(name)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if type(fromlist) is list:  # native code imports this way, on its caller's behalf
            return builtins.__import__(name, self.globals, None, fromlist, level)
        guards = self.mirror.guards
        modules = guards.fixed(sys.modules)
        try:
            module = builtins.__import__(name, self.globals, None, fromlist, level)
        except ImportError:
            guards.require(f"{modules.name}.get({guards.name(name)}) is None")
            raise
        key = name if sys.modules.get(name) is module else module.__name__
        return self.mirror.of(module, guards.step(modules, "{}[{}]", key))


class Functions:
    """Copies that share a module, or a cell, share its stand-in too."""

    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self._printed: list[tuple[str, Any]] = []
        self._globals: dict[int, dict[str, Any]] = {}
        self._cells: dict[int, tuple[types.CellType, types.CellType]] = {}
        self._places: dict[int, Source] = {}  # where each of those was first found
        self._copies: list[types.FunctionType] = []
        self._named: set[str] = set()  # of `_DESCRIBING`, by any code so far

    def copy(self, function: types.FunctionType, source: Source) -> Any:
        mirror, guards, code = self.mirror, self.mirror.guards, function.__code__
        if code.co_name == "wrapper" and function.__name__ == "__repr__" and hasattr(function, "__wrapped__"):
            return mirror.attribute(function, source, "__wrapped__")  # a dataclass's: it notes calls in a set
        if code is _SINGLE_DISPATCH:
            choose = self.cached(vars(function)["dispatch"], guards.step(source, "{}.dispatch"))
            return lambda *args, **kwargs: choose(args[0].__class__)(*args, **kwargs)
        scope = guards.fixed(function.__globals__)
        if copied := source.path != id(function) and is_copied(function):  # a fixed source gives no other
            scope = self._require_alike(function, source)
        else:
            guards.require(f"{source.name}.__code__ is {guards.name(code)}")
            if source.given:
                guards.require(f"{source.name}.__globals__ is {scope.name}")
        if ways := sorted(
            _WAYS_OUT.intersection(name for part in nested_code(code) for name in part.co_names)
        ):
            problem = f"{function.__qualname__} uses `{ways[0]}`, whose effects cannot be followed"
            return mirror.opaque(function, source, problem, "Do that outside the fused function.")

        reals = function.__closure__ or ()
        places = [
            guards.step(source, "{}.__closure__[{}]", i) if source.given or copied else guards.fixed(real)
            for i, real in enumerate(reals)
        ]
        for real, place in ((function.__globals__, scope), *zip(reals, places, strict=True)):
            if (first := self._places.setdefault(id(real), place)).name != place.name:
                guards.require(f"{place.name} is {first.name}")
        new = [i for i, real in enumerate(reals) if id(real) not in self._cells]
        self._cells.update({id(reals[i]): (reals[i], types.CellType()) for i in new})
        cells = tuple(self._cells[id(real)][1] for real in reals)
        copy = types.FunctionType(code, self._globals_for(function), function.__name__, None, cells)
        copy.__qualname__, copy.__module__, copy.__doc__ = (
            function.__qualname__,
            function.__module__,
            function.__doc__,
        )
        mirror.remember(function, source, copy)  # before its cells are filled, since they may lead back to it
        for i in new:
            self._fill(cells[i], reals[i], places[i], code.co_freevars[i])
        # Gaining defaults cannot change a call that needed none.
        if function.__defaults__:
            copy.__defaults__ = mirror.attribute(function, source, "__defaults__")
        if function.__kwdefaults__:
            copy.__kwdefaults__ = mirror.entries(
                function.__kwdefaults__, guards.step(source, "{}.__kwdefaults__")
            )
        if vars(function):
            vars(copy).update(mirror.entries(vars(function), guards.step(source, "{}.__dict__")))
        else:
            guards.require(f"not {source.name}.__dict__")
        held = operator.attrgetter("__code__", "__defaults__", *_LABELS)
        parts = unchanged(lambda: (*held(copy), *vars(copy), *vars(copy).values()))
        mirror.watch(parts, f"the function {function.__qualname__}")
        self._add(copy)
        return copy

    def _add(self, copy: types.FunctionType) -> None:
        """Its code may ask any function about itself, and the code before it may ask this one."""
        names = {name for part in nested_code(copy.__code__) for name in (*part.co_names, *_strings(part))}
        self._describe(copy, self._named)
        self._copies.append(copy)
        if new := (names & _DESCRIBING) - self._named:
            self._named |= new
            for each in tuple(self._copies):
                self._describe(each, new)

    def _describe(self, copy: types.FunctionType, names: set[str]) -> None:
        guards, origin = self.mirror.guards, self.mirror.origin(copy)
        assert origin is not None
        for name in sorted(names):
            value, place = getattr(origin[0], name), guards.step(origin[1], "{}." + name)
            if name == "__annotations__":
                copy.__annotations__ = self.mirror.of(value, place)
            elif name in _LABELS or not value:  # the defaults that it has are guarded in any case
                guards.require_value(place, value)

    def require_labels(self, classes: Iterable[type]) -> None:
        guards = self.mirror.guards
        for cls, name in itertools.product(classes, sorted(self._named & _LABELS)):
            if type(value := getattr(cls, name)) is str or value is None:
                guards.require_value(guards.step(guards.fixed(cls), "{}." + name), value)

    def _require_alike(self, function: types.FunctionType, source: Source) -> Source:
        """Guards that another copy of the function passes too. Gives the source of its globals."""
        guards, scope = self.mirror.guards, self.mirror.guards.step(source, "{}.__globals__")
        code, found = guards.name(function.__code__), guards.step(source, "{}.__code__").name
        guards.require(f"{found} is {code} or {found} == {code}")
        guards.require_object(guards.step(source, "{}.__builtins__"), function.__builtins__)  # type: ignore[attr-defined, unused-ignore]
        for name in ("__name__", "__package__"):
            guards.require_value(guards.step(scope, "{}.get({})", name), function.__globals__.get(name))
        return scope

    def _globals_for(self, function: types.FunctionType) -> dict[str, Any]:
        real = function.__globals__
        if trust.is_pure(real.get("__name__")):
            return real
        if id(real) not in self._globals:
            names = _Names(self.mirror, function, self._places[id(real)])
            self._globals[id(real)] = {"__builtins__": names, "__name__": real.get("__name__")}
        return self._globals[id(real)]

    def _fill(self, cell: types.CellType, real: types.CellType, place: Source, name: str) -> None:
        guards = self.mirror.guards
        if (value := cell_contents(real)) is MISSING:
            guards.require(f"{guards.name(cell_contents)}({place.name}) is {guards.name(MISSING)}")
        else:
            cell.cell_contents = self.mirror.of(value, guards.step(place, "{}.cell_contents"))
        self.mirror.watch(
            unchanged(lambda: [cell_contents(cell)]),
            f"the variable `{name}`",
            lambda: self._line_that_stores(name),
        )

    def check_globals(self) -> None:
        for scope in self._globals.values():
            read = scope["__builtins__"]
            for name, value in scope.items():
                if name not in _SET_BY_PYTHON and not stays(value, read.get(name)):
                    raise self.mirror.refuse_store(f"the global `{name}`", self._line_that_stores(name))

    def _line_that_stores(self, name: str) -> Line | None:
        """Only for the message: the store itself is found by what it left in the mirror."""
        for code in (part for copy in self._copies for part in nested_code(copy.__code__)):
            for step in dis.get_instructions(code):
                stores = step.opname == "STORE_GLOBAL" or (
                    step.opname == "STORE_DEREF" and name in code.co_freevars
                )
                if stores and step.argval == name and step.positions and step.positions.lineno:
                    return Line(code.co_filename, step.positions.lineno)
        return None

    def print(self, *values: object, file: Any = None, flush: bool = False, **options: Any) -> None:
        """Holds the text back, so that a function that ends up falling back does not print twice."""
        file = self.mirror.real(file)
        if not any(file is stream for stream in (None, sys.stdout, sys.stderr)):
            raise self.mirror.refuse_store("a file")
        text = io.StringIO()
        print(*values, file=text, **options)
        self._printed.append((text.getvalue(), file))

    def flush(self) -> None:
        for text, file in self._printed:
            print(text, end="", file=file)

    def close(self) -> None:
        self._copies.clear()

    def cached(self, function: Any, source: Source) -> Callable[..., Any]:
        """A function with a cache of functools'. The guards call it too, since its cache is what it reads."""
        mirror, guards = self.mirror, self.mirror.guards

        def argument(value: Any) -> tuple[Any, str]:
            if trust.is_constant(value):
                return value, guards.name(value)
            if (origin := mirror.origin(value)) is None:
                problem = (
                    f"the cached function {function.__name__} is given a value that is made while tracing"
                )
                raise mirror.refuse(problem, "Call it outside the fused function, or remove its cache.")
            return origin[0], origin[1].name

        def call(*args: Any, **kwargs: Any) -> Any:
            given, named = [argument(arg) for arg in args], {key: argument(kwargs[key]) for key in kwargs}
            result = function(*[real for real, _ in given], **{key: named[key][0] for key in named})
            keywords = ", ".join(f"{guards.name(key)}: {named[key][1]}" for key in named)
            name = guards.let(f"{source.name}({''.join(f'{name}, ' for _, name in given)}**{{{keywords}}})")
            return mirror.of(result, Source(name, (source.path, name)))

        return call


def is_copied(value: object) -> bool:
    """Whether it is a function whose globals are no module's, as when cloudpickle has brought it.

    A worker gets a new copy with each task, so guards go by what it holds, and not by its identity.
    """
    if type(value) is not types.FunctionType or trust.is_pure(name := value.__globals__.get("__name__")):
        return False
    return getattr(sys.modules.get(str(name)), "__dict__", None) is not value.__globals__


def looked_up(scope: Any, name: str) -> Any:
    """The entry of a namespace, or MISSING. A lazy import is carried out, as by a use of its name."""
    if type(value := scope.get(name, MISSING)) is _LAZY_IMPORT and type(scope) is dict:
        value = scope[name] = value.resolve()
    return value


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _strings(code: types.CodeType) -> list[str]:
    return [constant for constant in code.co_consts if type(constant) is str]


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)

"""The checks that a trace depends on, written as straight-line Python as the trace goes.

Only fixed text and made-up names go into the source. Users' names and values stay data.
"""

from __future__ import annotations

import itertools
import operator
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MISSING: Any = type("Missing", (), {})()  # of its own type, so that it passes no guard meant for a value


def same(a: Any, b: Any) -> bool:
    """Whether two constants are one value: 1, 1.0 and True are not, nor 0.0 and -0.0, and NaN is itself."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if kind is float or kind is complex:
        return struct.pack("dd", a.real, a.imag) == struct.pack("dd", b.real, b.imag)
    if kind is tuple:
        return same_items(a, b)
    if isinstance(a, np.generic):
        return bool(a.dtype == b.dtype and a.tobytes() == b.tobytes())
    return (kind in (int, str, bytes) or isinstance(a, np.dtype)) and bool(a == b)


def same_items(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))


@dataclass(frozen=True, slots=True)
class Source:
    """Where a value is found at each call.

    `name` is its variable in the generated code, and `path` names the place in a way that lasts from one
    trace to the next. It is `given` if it is reached from an argument, and `direct` if that is through
    containers alone.
    """

    name: str
    path: Hashable
    given: bool = False
    direct: bool = False


class Guards:
    """The lines of one generated function, and the objects that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._namespace: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._variables: dict[str, str] = {}
        self._required: set[str] = set()

    def name(self, value: object) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = f"k{len(self._names)}"
            self._namespace[self._names[id(value)]] = value
        return self._names[id(value)]

    def fixed(self, value: object) -> Source:
        """The source that always gives this very object."""
        return Source(self.name(value), id(value))

    def let(self, expression: str) -> str:
        if expression not in self._variables:
            self._variables[expression] = f"v{len(self._variables)}"
            self.lines.append(f"{self._variables[expression]} = {expression}")
        return self._variables[expression]

    def step(self, source: Source, template: str, *data: Hashable, item: bool = False) -> Source:
        """`template`, filled with the source and then `data`. An `item` is one of a container."""
        name = self.let(template.format(source.name, *map(self.name, data)))
        return Source(name, (source.path, template, data), source.given, source.direct and item)

    def require(self, condition: str) -> None:
        if condition not in self._required:
            self._required.add(condition)
            self.lines.append(f"if not ({condition}): raise LookupError")

    def holds(self, condition: str) -> bool:
        """Whether a condition on named objects alone is true now."""
        return bool(eval(condition, {}, self._namespace))

    def require_object(self, source: Source, value: object) -> None:
        if source.name != self.name(value):
            self.require(f"{source.name} is {self.name(value)}")

    def require_type(self, source: Source, kind: type) -> None:
        if source.name not in self._namespace:
            self.require(f"type({source.name}) is {self.name(kind)}")

    def require_value(self, source: Source, value: object) -> None:
        if source.name != (name := self.name(value)):
            self.require(f"{source.name} is {name} or {self.name(same)}({source.name}, {name})")

    def require_distinct(self, sources: Sequence[Source]) -> None:
        names = [source.name for source in sources]
        if all(name in self._namespace for name in names):
            return
        if len(names) > 5:
            self.require(f"len({{*map(id, ({', '.join(names)}))}}) == {len(names)}")
        else:
            for a, b in itertools.combinations(names, 2):
                self.require(f"{a} is not {b}")

    def functions(
        self, body: Sequence[str], misses: Iterable[Callable[..., Any]]
    ) -> list[Callable[..., Any]]:
        """For each of `misses`, a function that runs `body` if the guards hold, or else `miss(args, kwargs)`.

        Whatever a guard raises, such as the KeyError for a deleted global, means that it does not hold.
        """
        text = "\n".join(
            [
                "def enter(*args, **kwargs):",
                "    try:",
                *[f"        {line}" for line in self.lines],
                "    except Exception:",
                "        pass",
                "    else:",
                *[f"        {line}" for line in body],
                "    return miss(args, kwargs)",
            ]
        )
        code = compile(text, __file__ + ":generated", "exec")
        functions = []
        for miss in misses:
            namespace = {**self._namespace, "__name__": __name__, "miss": miss}
            exec(code, namespace)
            function = namespace.pop("enter")
            function.__code__ = function.__code__.replace()  # CPython specialises code for one namespace
            functions.append(function)
        return functions

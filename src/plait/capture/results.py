"""What a function returned, as the statements that build it again at each call."""

from __future__ import annotations

import collections
import types
from typing import Any

import numpy as np

from plait.capture import arrays, classes, trust
from plait.capture.mirror import Mirror
from plait.streams.host import is_numeric, made_ready
from plait.streams.stream import snapshot
from plait.streams.tensor import computed, tensor, wrapped
from plait.trace import Traced, is_traced
from plait.trace.complexes import Complex
from plait.trace.deferred import Deferred
from plait.trace.dispatch import nested
from plait.trace.local import settled_form
from plait.trace.pairs import as_complex

_SEQUENCES = (tuple, list, set, frozenset)
_MAPPINGS = (dict, collections.OrderedDict)


class Results:
    """`lines` and then the expression `value` give the result, from the list `out` of its traced `leaves`."""

    def __init__(self, mirror: Mirror, result: object) -> None:
        self.leaves: list[object] = []
        self.lines = [f"{mirror.guards.name(warn)}()" for warn in mirror.substitutes.warnings]
        self._mirror = mirror
        self._made: dict[int, tuple[object, str]] = {}
        for leaf in nested(result):
            settled_form(leaf)
        self.value = self._of(result)
        for origin in map(mirror.origin, mirror.aliases.changed()):
            if origin and arrays.is_tensor(origin[0]):
                self.lines.append(f"{mirror.guards.name(arrays.note_write)}({origin[1].name})")

    def _of(self, value: Any) -> str:
        if id(value := settled_form(value)) not in self._made:
            expression = self._expression(value)
            self._made[id(value)] = value, f"r{len(self._made)}"
            self.lines.append(f"{self._made[id(value)][1]} = {expression}")
        return self._made[id(value)][1]

    def _leaf(self, value: object) -> str:
        self.leaves.append(value)
        return f"out[{len(self.leaves) - 1}]"

    def _expression(self, value: Any) -> str:
        mirror, name, kind = self._mirror, self._mirror.guards.name, type(value)
        export = name(mirror.export) + "({})" if mirror.export and not mirror.launching else "{}"
        is_constant = kind is np.ndarray or issubclass(kind, np.generic)
        if mirror.launching and is_constant and is_numeric(value.dtype):
            return self._leaf(snapshot(made_ready(np.asarray(value))))
        if (origin := mirror.origin(value)) and not (mirror.launching and type(value) is Traced):
            converts = mirror.gives_tensors and type(value) is Traced
            return f"{name(tensor)}({origin[1].name})" if converts else origin[1].name
        if is_traced(value):
            quicker = mirror.export is wrapped and not mirror.launching
            return (name(computed) + "({})" if quicker else export).format(self._leaf(value))
        if issubclass(kind, Deferred):
            if kind is not Complex or mirror.export or mirror.launching:
                value.unknown("returning it")
            return f"{name(as_complex)}({self._leaf(value.held)})" + ("[()]" if value.scalar else "")
        if issubclass(kind, tuple) and hasattr(kind, "_make") and trust.is_pure_class(kind):  # as np.linalg's
            return f"{name(kind)}._make({self._of(tuple(value))})"
        if kind is np.ndarray and not value.dtype.hasobject:  # made from constants; the caller may change it
            return export.format(f"{name(value.copy('K'))}.copy('K')")
        if trust.is_constant(value) or kind is range:
            return export.format(name(value)) if issubclass(kind, np.generic) else name(value)
        if kind in _SEQUENCES:
            items = "".join(f"{self._of(item)}, " for item in value)
            return (
                f"({items})"
                if kind is tuple
                else f"[{items}]"
                if kind is list
                else f"{name(kind)}(({items}))"
            )
        if kind in _MAPPINGS:
            entries = (
                "{" + ", ".join(f"{self._of(key)}: {self._of(item)}" for key, item in value.items()) + "}"
            )
            return entries if kind is dict else f"{name(kind)}({entries})"
        if kind is slice:
            return f"slice(*{self._of((value.start, value.stop, value.step))})"
        cls = kind if kind is types.SimpleNamespace else classes.original(kind)
        if cls is not None and (base := classes.native_base(cls)) in classes.INSTANCE_BASES:
            contents = None if base in (object, types.SimpleNamespace) else _contents(value, base)
            parts = self._of(contents), self._of(classes.attributes_of(value))
            return f"{name(classes.instantiate)}({name(cls)}, {name(base)}, {parts[0]}, {parts[1]})"
        raise mirror.refuse(
            f"the function returns a {kind.__name__}, which cannot be made again without running it",
            "Return arrays and numbers, in tuples, lists, dicts or dataclasses.",
        )


def _contents(value: Any, base: Any) -> Any:
    if base is dict:
        return dict(dict.items(value))
    return list(base.__iter__(value)) if base in (tuple, list) else base.__getnewargs__(value)[0]

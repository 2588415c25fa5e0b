"""The stand-in for an array of records. Each field that is asked for is an array of the trace."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from plait.capture.guards import Source
from plait.capture.standins import opaque

if TYPE_CHECKING:
    from plait.capture.mirror import Mirror


def records(mirror: Mirror, array: Any, source: Source) -> Any:
    guards, fields = mirror.guards, {}
    guards.require(f"{source.name}.dtype == {guards.name(array.dtype)}")
    remedy = 'Take its fields one by one, as in x["name"].'
    whole = opaque(mirror, array, "an array of records cannot be fused as a whole", remedy)

    def field(self: Any, key: Any) -> Any:
        if type(key) is not str:
            return whole[key]
        if key not in fields:
            fields[key] = mirror.of(array[key], guards.step(source, "{}[{}]", key, item=True))
        return fields[key]

    def assign(self: Any, key: Any, value: Any) -> None:
        field(self, key)[...] = value

    def attribute(self: Any, name: str) -> Any:
        if name in ("dtype", "shape", "ndim", "size"):
            return mirror.attribute(array, source, name)
        return np.ndarray if name == "__class__" else getattr(whole, name)

    methods = {"__getitem__": field, "__setitem__": assign, "__getattribute__": attribute}
    methods["__len__"] = lambda self: self.shape[0] if array.ndim else len(array)
    kind = type("Records", (type(whole),), {"__slots__": (), **methods})
    return kind(mirror, array, *object.__getattribute__(whole, "_why"))

"""`x.flags`, for reading."""

from __future__ import annotations

import numpy as np

from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.dispatch import rule, unfused


class _Flags:
    """Those of an array's flags that follow from its layout, and whether it can be written."""

    _array: Traced

    def __init__(self, array: Traced) -> None:
        vars(self)["_array"] = array

    def __getattr__(self, name: str) -> bool:
        array = self._array
        if name == "writeable":
            return not array.scalar and (array.permit is None or array.permit()) and array.writeable
        for extent in array.extents:
            array.tracer.assume.at_most(2, extent)
        c, f = (layout.is_packed(array.layout, order) for order in "CF")
        known = {"c_contiguous": c, "contiguous": c, "f_contiguous": f, "fnc": f and not c, "forc": f or c}
        if name not in known:
            getattr(np.empty(0).flags, name)  # raises if there is no such flag
            raise unfused(f"ndarray.flags.{name}")
        return known[name]

    def __getitem__(self, key: str) -> bool:
        np.empty(0).flags[key]  # type: ignore[index]
        return self.__getattr__(
            {"C": "contiguous", "F": "f_contiguous", "W": "writeable"}.get(key, key.lower())
        )

    def __setattr__(self, name: object, value: object) -> None:
        raise unfused("setting an array's flags")

    __setitem__ = __setattr__


rule("ndarray.flags")(lambda tracer, array: _Flags(array))

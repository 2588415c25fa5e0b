"""Whether two strided windows into one block of memory have an element in common."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from plait.base.sizes import Shape, Size, evaluate, symbols

Strided: TypeAlias = tuple[Size, Shape, Shape]  # an offset, a shape and strides, in elements

_MOST_WORK = 10_000
_ORIGIN = 1 << 60


def may_share(a: Strided, b: Strided) -> bool:
    if any(symbols(offset, *shape, *strides) for offset, shape, strides in (a, b)):
        return True
    return arrays_may_share(_addresses(*a), _addresses(*b))


def arrays_may_share(a: Any, b: Any) -> bool:
    """NumPy looks only at their addresses."""
    try:
        return np.may_share_memory(a, b) and np.shares_memory(a, b, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(offset: Size, shape: Shape, strides: Shape) -> Any:
    data = _ORIGIN + evaluate(offset, {}), True
    interface = {"shape": shape, "strides": strides, "typestr": "|u1", "data": data, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))

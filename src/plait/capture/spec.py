"""The shape and dtype of an array that is not there yet."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from plait.base.dtypes import SHORT_NAMES, DType
from plait.base.errors import ShapeError
from plait.base.sizes import MOST_AXES

_DTYPES: dict[object, DType] = {
    key: dtype for dtype in SHORT_NAMES for key in (dtype, dtype.name, dtype.type)
}
_PLAIN = frozenset(map(type, _DTYPES))


@dataclass(frozen=True, init=False, slots=True)
class Spec:
    """Stands for an array in `compile` or `out`. An extent of `None` is known only at run time."""

    shape: tuple[int | None, ...]
    dtype: DType

    def __init__(self, shape: Iterable[SupportsIndex | None] | SupportsIndex, dtype: DTypeLike) -> None:
        if type(shape) is tuple and type(dtype) in _PLAIN and (known := _DTYPES.get(dtype)) is not None:
            for extent in shape:  # quickly: an op's `out` makes one at each launch
                if type(extent) is not int or extent < 0:
                    break
            else:
                if len(shape) <= MOST_AXES:
                    _set_shape(self, shape)
                    _set_dtype(self, known)
                    return
        given: Any = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        if not all(n is None or (isinstance(n, SupportsIndex) and type(n) is not bool) for n in given):
            raise TypeError(f"a Spec's shape holds ints and None, but got {shape!r}")
        extents = tuple(None if n is None else operator.index(n) for n in given)
        if any(n is not None and n < 0 for n in extents):
            remedy = "Use None for an extent that is known only at run time."
            raise ShapeError(f"the shape {extents} has a negative extent", remedy=remedy)
        if len(extents) > MOST_AXES:
            raise ShapeError(f"an array has at most {MOST_AXES} axes, but the shape has {len(extents)}")
        if dtype is None or np.dtype(dtype).newbyteorder("=") not in SHORT_NAMES:
            supported = ", ".join(map(str, SHORT_NAMES))
            raise TypeError(f"a Spec's dtype is one of {supported}, but got {dtype!r}")
        _set_shape(self, extents)
        _set_dtype(self, np.dtype(np.dtype(dtype).type))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {str(self.dtype)!r})"


_set_shape, _set_dtype = vars(Spec)["shape"].__set__, vars(Spec)["dtype"].__set__  # past `frozen`

"""`x.flat`, for indexing, assigning and iterating."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from plait.trace import layout
from plait.trace.array import COMPARISONS, Traced
from plait.trace.dispatch import refuse, rule
from plait.trace.writes import apart

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


class Flat:
    """A real one is an iterator that remembers its place, so this one may be walked only once."""

    __slots__ = ("_array", "_walked")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, array: Traced) -> None:
        self._array, self._walked = array, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.flatiter

    def _unknown(self, *args: object, **options: object) -> NoReturn:
        raise refuse("this use of `.flat` has no fused form", "Use x.reshape(-1) or x.ravel().")

    __array__ = __getattr__ = __next__ = __reduce_ex__ = _unknown

    def __len__(self) -> int:
        return operator.index(self._array.size)

    def __iter__(self) -> Iterator[Traced]:
        if self._walked:
            self._unknown()
        self._walked = True
        return (self._array.flat[k] for k in range(len(self)))

    def _checked(self, key: Any) -> Any:
        is_array = isinstance(key, np.ndarray | list) and np.ndim(key) == 1
        if (
            self._walked
            or isinstance(key, bool)
            or not (is_array or isinstance(key, int | np.integer | slice))
        ):
            self._unknown()
        return key

    def __getitem__(self, key: Any) -> Any:
        return self._array.reshape(-1)[self._checked(key)].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        """Too few values are repeated and too many are dropped. The elements are written one by one."""
        with apart(self._array.tracer, self._array, [value]) as array:
            self._assign(array, self._checked(key), array.tracer.present(value))

    def _assign(self, array: Traced, key: Any, value: Any) -> None:
        if np.ndim(value):
            if not isinstance(key, slice) or not np.size(value):
                self._unknown()
            value = np.resize(value, len(range(len(self))[key]))
        if layout.is_packed(array.layout, "C"):
            array.reshape(-1)[key] = value
        elif isinstance(key, slice):
            places = np.arange(*key.indices(len(self)))
            array[np.unravel_index(places, [*map(operator.index, array.shape)])] = value
        else:
            self._unknown()


for _name in COMPARISONS:
    setattr(Flat, f"__{_name}__", Flat._unknown)


@rule("ndarray.flat")
def flat(tracer: Tracer, array: Traced) -> Flat:
    return Flat(np.atleast_1d(array) if array.scalar else array)  # type: ignore[arg-type]

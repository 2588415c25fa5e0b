"""A compiled graph as data: which arrays exist, and which kernels run on them in what order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from plait.base.dtypes import DType
from plait.base.sizes import Shape, Size
from plait.cpu.jit import Loaded

Runner: TypeAlias = Callable[..., tuple[np.ndarray[Any, Any], ...]]


@dataclass(frozen=True, slots=True)
class Allocation:
    """A packed array whose axes lie in `order`, outermost first.

    One that is `zeroed` is cleared just before the first launch that uses it.
    """

    shape: Shape
    dtype: DType
    order: tuple[int, ...]
    zeroed: bool = False


@dataclass(frozen=True, slots=True)
class Launch:
    """One kernel call. `slots` are its buffers, inputs first; `sizes` the values of its symbols.

    The first buffers may start some way into their arrays: `offsets` say by how many bytes.
    """

    code: Loaded
    slots: tuple[int, ...]
    sizes: tuple[Size, ...]
    offsets: tuple[Size, ...] = ()
    long: bool = False  # it may run long on few elements, so the GIL is released in any case


@dataclass(frozen=True, slots=True)
class Operand:
    """A view of the array in `slot`. The offset and the strides count elements."""

    slot: int
    offset: Size
    shape: Shape
    strides: Shape


@dataclass(frozen=True, slots=True)
class LibraryCall:
    """Python between kernels: it is given read-only views, and returns the arrays for the slots `results`."""

    name: str
    function: Callable[..., Any]
    operands: tuple[Operand, ...]
    results: tuple[int, ...]

    @property
    def slots(self) -> tuple[int, ...]:
        return (*[operand.slot for operand in self.operands], *self.results)


@dataclass(frozen=True, slots=True)
class Plan:
    """Slots count through the inputs and then the allocations. An allocation's first user fills it."""

    inputs: int
    allocations: tuple[Allocation, ...]
    launches: tuple[Launch | LibraryCall, ...]
    outputs: tuple[int, ...]

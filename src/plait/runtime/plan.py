"""A compiled graph as data: which arrays exist, and which kernels run on them in what order."""

from __future__ import annotations

from dataclasses import dataclass

from plait.base.dtypes import DType
from plait.base.sizes import Shape, Size
from plait.cpu.jit import Loaded


@dataclass(frozen=True, slots=True)
class Allocation:
    """A packed array whose axes lie in `order`, outermost first."""

    shape: Shape
    dtype: DType
    order: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Launch:
    """One kernel call. `slots` are its buffers, inputs first; `sizes` the values of its symbols."""

    code: Loaded
    slots: tuple[int, ...]
    sizes: tuple[Size, ...]


@dataclass(frozen=True, slots=True)
class Plan:
    """Slots count through the inputs and then the allocations. One launch writes each allocation."""

    inputs: int
    allocations: tuple[Allocation, ...]
    launches: tuple[Launch, ...]
    outputs: tuple[int, ...]

"""Runs a plan from Python, for kernels that have no machine code."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from plait.base.sizes import Symbol, evaluate
from plait.cpu.jit import Loaded
from plait.runtime.plan import Allocation, Launch, Plan

_Array: TypeAlias = np.ndarray[Any, Any]

_DEVICE_ALIGNMENT = 256
_POISON = 0xFF  # NaN in every floating-point type


class Interpreted(Loaded):
    """Takes the place of a kernel's machine code.

    `run` gets its arrays, its sizes, and the bytes by which the first buffers start into their arrays. For a
    `hostile` one, fresh memory is like a GPU's: aligned to 256 bytes, and full of rubbish.
    """

    def __init__(
        self, run: Callable[[Sequence[_Array], Sequence[int], Sequence[int]], None], hostile: bool = False
    ) -> None:
        self.run, self.hostile = run, hostile

    def address(self, name: str) -> int:
        raise TypeError("an interpreted kernel has no machine code")


def is_interpreted(plan: Plan) -> bool:
    return any(
        isinstance(launch, Launch) and isinstance(launch.code, Interpreted) for launch in plan.launches
    )


def interpreting_runner(plan: Plan, sizes: Mapping[Symbol, int]) -> Callable[..., tuple[_Array, ...]]:
    """What `launch.runner` gives for machine code."""
    hostile = any(getattr(getattr(launch, "code", None), "hostile", False) for launch in plan.launches)
    allocate = _allocate_as_on_device if hostile else _allocate

    def run(*inputs: _Array) -> tuple[_Array, ...]:
        slots = [*inputs, *[allocate(allocation, sizes) for allocation in plan.allocations]]
        for launch in plan.launches:
            assert isinstance(launch, Launch) and isinstance(launch.code, Interpreted)
            values, offsets = ([evaluate(n, sizes) for n in each] for each in (launch.sizes, launch.offsets))
            launch.code.run([slots[slot] for slot in launch.slots], values, offsets)
        return tuple(slots[slot] for slot in plan.outputs)

    return run


def _allocate(allocation: Allocation, sizes: Mapping[Symbol, int]) -> _Array:
    packed = np.zeros(
        [evaluate(allocation.shape[axis], sizes) for axis in allocation.order], allocation.dtype
    )
    return packed.transpose(np.argsort(allocation.order)).copy("K")


def _allocate_as_on_device(allocation: Allocation, sizes: Mapping[Symbol, int]) -> _Array:
    shape = [evaluate(allocation.shape[axis], sizes) for axis in allocation.order]
    length = math.prod(shape) * allocation.dtype.itemsize + _DEVICE_ALIGNMENT
    block = np.full(length, 0 if allocation.zeroed else _POISON, np.uint8)
    packed = np.ndarray(shape, allocation.dtype, block, -block.ctypes.data % _DEVICE_ALIGNMENT)
    return packed.transpose(np.argsort(allocation.order))

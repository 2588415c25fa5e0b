"""Memory for outputs and temporaries: the pool's limits, and which temporaries share their bytes."""

from __future__ import annotations

import contextvars
import ctypes
import mmap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from plait.cpu.jit import Loaded
from plait.runtime import native

ALIGNMENT = 64

CONSTANTS = {
    # Smaller outputs come from NumPy's own allocator unless they must be aligned, and scratch from the stack.
    "POOLED_BYTES": 16 << 10,
    "IDLE_BYTES": 256 << 20,
    "IDLE_BLOCKS": 64,
    "STAGGERED_BYTES": 128 << 10,
    "HUGE_BYTES": 4 << 20,
    "HUGE_PAGE_BYTES": 2 << 20,
    "HUGE_PAGE_ADVICE": getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL),
    "IMPOSSIBLE_BYTES": 1 << 60,
}
_WORKERS_IDLE_BYTES = 16 << 20
_HANDLER = ("pool_malloc", "pool_calloc", "pool_realloc", "pool_free")
EXPORTS = (*_HANDLER, "use_pool")

_capsule = native.immortal(ctypes.py_object())
_allowance = native.immortal(ctypes.c_int64(CONSTANTS["IDLE_BYTES"]))
IMPORTS = {"handler_capsule": ctypes.addressof(_capsule), "idle_allowance": ctypes.addressof(_allowance)}
_pooled: contextvars.Context | None = None  # in which NumPy allocates from the pool, once there is one


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`, version 1."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *[(name, ctypes.c_void_p) for name in ("context", *_HANDLER)],
    )


def connect(code: Loaded) -> None:
    """Wrap the functions of memory.ll in the capsule that NumPy takes."""
    global _pooled
    handler = native.immortal(_Handler(b"plait", 1, None, *map(code.address, _HANDLER)))
    new = native.c_function("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
    _capsule.value = new(ctypes.addressof(handler), native.immortal(b"mem_handler"), None)
    context = contextvars.Context()
    context.run(native.c_function(code.address("use_pool"), ctypes.py_object))
    _pooled = context


def keep_little() -> None:
    """For a worker process. It has but a part of the memory, and what it frees to stay in that must go."""
    _allowance.value = _WORKERS_IDLE_BYTES


def copy(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A packed copy in the array's own order of axes. A large one comes from the pool, as an output does."""
    return array.copy("K") if array.nbytes < CONSTANTS["POOLED_BYTES"] else aligned_copy(array)


def aligned_copy(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """As `copy`, and it starts on a cache line."""
    if _pooled is not None:
        made = _pooled.copy().run(np.empty_like, array)
    else:  # nothing has been compiled yet
        block = np.empty(array.nbytes + ALIGNMENT, np.uint8)
        start = -block.ctypes.data % ALIGNMENT
        made = np.ndarray(array.shape, array.dtype, block, start, np.empty_like(array).strides)
    made[...] = array
    return made


def pack(sizes: Mapping[int, int], steps: Sequence[Iterable[int]]) -> tuple[dict[int, int], int]:
    """An aligned offset for each temporary in one block, and the length of that block.

    `sizes` has the bytes of the temporaries, and `steps` what each launch uses. A temporary holds its
    bytes from its first use to its last, and takes the lowest gap that is wide enough.
    """
    last_use = {slot: step for step, slots in enumerate(steps) for slot in slots if slot in sizes}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and slot, in the order of their starts
    length = 0
    for step, slots in enumerate(steps):
        for slot in slots:
            if slot in sizes and slot not in offsets:
                size = -(-sizes[slot] // ALIGNMENT) * ALIGNMENT
                start = place = 0
                while place < len(live) and live[place][0] < start + size:
                    start = live[place][1]
                    place += 1
                live.insert(place, (start, start + size, slot))
                offsets[slot] = start
                length = max(length, start + size)
        live = [span for span in live if last_use[span[2]] > step]
    return offsets, length

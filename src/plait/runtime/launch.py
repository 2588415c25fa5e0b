"""Makes a plan callable: lays it out as the tables that the native launcher, launch.ll, walks."""

from __future__ import annotations

import ctypes
import importlib
import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from types import MappingProxyType
from typing import Any

import numpy as np

from plait.base.dtypes import U8
from plait.base.errors import PlaitError
from plait.base.sizes import Symbol, dense_strides, evaluate
from plait.cuda.target import Gpu
from plait.runtime import memory, native, observe, threads
from plait.runtime.calls import interleaved
from plait.runtime.device_launch import DeviceRunner
from plait.runtime.interpreted import interpreting_runner, is_interpreted
from plait.runtime.plan import Allocation, Launch, Plan, Runner
from plait.runtime.targets import Machine

_CONSTANTS = {
    **memory.CONSTANTS,
    **threads.CONSTANTS,
    "DATA_OFFSET": object.__basicsize__,  # The data pointer is the first field of an array.
    "TYPE_OFFSET": object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p),  # the last field of any object
    "TINY_ELEMENTS": 2048,  # A call that touches no more is over before another thread could take the GIL.
}

# Places in NumPy's table of C functions. They are fixed within a major version of its ABI.
_NUMPY_ABI = 2
_NUMPY_TABLE = {"ndarray": 2, "PyArray_Size": 59, "PyArray_NewFromDescr": 94, "PyDataMem_SetHandler": 304}
_METH_FASTCALL = 0x80

_bind: Callable[[tuple[object, ...]], Runner] | None = None


def runner_on(
    machine: Machine, plan: Plan, sizes: Mapping[Symbol, int], aligned: bool, constants: Sequence[Any]
) -> Runner:
    """As `runner`, for any machine. A GPU keeps its copies of those inputs that are among `constants`."""
    if not isinstance(machine, Gpu) or machine.emulated:
        return runner(plan, sizes, aligned)
    if all(isinstance(step, Launch) for step in plan.launches):
        return DeviceRunner(plan, sizes, machine, constants)
    return interleaved(plan, sizes, lambda part: DeviceRunner(part, sizes, machine, constants))


def runner(plan: Plan, sizes: Mapping[Symbol, int] = MappingProxyType({}), aligned: bool = False) -> Runner:
    """A function from the plan's inputs to its outputs, for these values of its symbols.

    It checks nothing about its arguments but their number: they must be aligned, native arrays with the
    shapes, strides and dtypes that the plan was compiled for. If `aligned`, small outputs too start on a
    cache line, which costs a little time, and which JAX needs to share their memory.
    """
    steps = [step for step in plan.launches if isinstance(step, Launch)]
    if len(steps) < len(plan.launches):
        return interleaved(plan, sizes, lambda part: runner(part, sizes, aligned))
    if is_interpreted(plan):
        return interpreting_runner(plan, sizes)
    tables: list[array[int]] = []

    def table(values: list[int]) -> int:
        tables.append(array("q", values))
        return tables[-1].buffer_info()[0]

    made = {slot: _Layout(allocation, sizes) for slot, allocation in enumerate(plan.allocations, plan.inputs)}
    results = tuple(dict.fromkeys(slot for slot in plan.outputs if slot in made))
    bases = {slot: base for base, slot in enumerate((*range(plan.inputs), *results))}
    temporaries = {slot: layout.bytes for slot, layout in made.items() if slot not in bases}
    offsets, scratch = memory.pack(temporaries, [launch.slots for launch in plan.launches])
    check_possible(scratch, "the temporaries")

    outputs: list[int] = []
    for slot in results:
        layout = made[slot]
        strides = table(layout.strides) if layout.strides else 0
        pooled = max(layout.bytes, _CONSTANTS["POOLED_BYTES"] * aligned)  # it only picks the allocator
        outputs += pooled, id(layout.dtype), len(layout.shape), table(layout.shape), strides
    launches: list[int] = []
    to_clear = {slot: layout.bytes for slot, layout in made.items() if layout.zeroed}
    for launch in steps:
        places: list[int] = []
        for slot, skipped in zip_longest(launch.slots, launch.offsets, fillvalue=0):
            base, offset = (bases[slot], 0) if slot in bases else (len(bases), offsets[slot])
            places += base, offset + evaluate(skipped, sizes), to_clear.pop(slot, 0)
        functions = launch.code.address("kernel"), launch.code.address("workspace_bytes")
        values = table([evaluate(size, sizes) for size in launch.sizes])
        launches += *functions, values, len(launch.slots), table(places)
    widest = max((len(launch.slots) for launch in plan.launches), default=0)
    elements = min(sum(layout.elements for layout in made.values()), _CONSTANTS["IMPOSSIBLE_BYTES"])
    elements += (_CONSTANTS["TINY_ELEMENTS"] + 1) * any(launch.long for launch in steps)
    head = [plan.inputs, len(results), table(outputs), len(plan.launches), table(launches)]
    run = builtin(table([*head, widest, scratch, elements]), tables, plan)
    if results == plan.outputs:
        return run
    picks = [bases[slot] for slot in plan.outputs]

    def run_and_pick(*inputs: np.ndarray[Any, Any]) -> tuple[np.ndarray[Any, Any], ...]:
        arrays = inputs + run(*inputs)
        return tuple([arrays[base] for base in picks])

    return run_and_pick


def builtin(address: int, tables: object, plan: Plan) -> Runner:
    """The launcher for the %Plan at this address. It keeps the tables, the dtypes and the kernels' code."""
    return (_bind or _start())((address, tables, plan))


class _Layout:
    """An allocation in plain numbers. `strides` are in bytes, and empty for C order."""

    def __init__(self, allocation: Allocation, sizes: Mapping[Symbol, int]) -> None:
        self.dtype, self.zeroed = allocation.dtype, allocation.zeroed
        self.shape = [evaluate(size, sizes) for size in allocation.shape]
        self.elements = math.prod(self.shape)
        self.bytes = self.elements * self.dtype.itemsize
        check_possible(self.bytes, f"an array of shape {tuple(self.shape)}")
        self.strides: list[int] = []
        if self.elements and allocation.order != tuple(range(len(self.shape))):
            steps = dense_strides(tuple(self.shape), allocation.order)
            self.strides = [evaluate(step, sizes) * self.dtype.itemsize for step in steps]


def check_possible(size: int, what: str) -> None:
    if size >= _CONSTANTS["IMPOSSIBLE_BYTES"]:
        raise MemoryError(f"cannot allocate {size:,} bytes for {what}")


def source() -> str:
    return native.source(("team.ll", "launch.ll", "memory.ll"), _CONSTANTS)


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _start() -> Callable[[tuple[object, ...]], Runner]:
    """Load the launcher, once in a process."""
    global _bind
    with native.lock:
        if _bind is None:
            objects = {"byte_dtype": id(U8), "int_type": id(int), "type_error": id(TypeError)}
            imports = {
                **_numpy_functions(),
                **objects,
                **memory.IMPORTS,
                **observe.IMPORTS,
                **threads.connect(),
            }
            code = native.load(source(), ("launch", *memory.EXPORTS), imports)
            memory.connect(code)
            method = native.immortal(_MethodDefinition(b"launch", code.address("launch"), _METH_FASTCALL))
            pointer, thing = ctypes.c_void_p, ctypes.py_object
            new = native.c_function("PyCFunction_NewEx", thing, pointer, thing, pointer)
            _bind = lambda self: new(ctypes.addressof(method), self, None)  # noqa: E731
        return _bind


def _numpy_functions() -> dict[str, int]:
    """Their addresses, once it is clear that NumPy is laid out as the launcher assumes."""
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    unwrap = native.c_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = ctypes.cast(unwrap(capsule, None), ctypes.POINTER(ctypes.c_size_t))
    abi = native.c_function(table[0], ctypes.c_uint)() >> 24
    probe = np.empty(8)[3:]
    data = ctypes.c_size_t.from_address(id(probe) + _CONSTANTS["DATA_OFFSET"]).value
    if abi != _NUMPY_ABI or table[_NUMPY_TABLE["ndarray"]] != id(np.ndarray) or data != probe.ctypes.data:
        problem = f"NumPy {np.__version__} does not have the C interface that this Plait was written for"
        raise PlaitError(problem, remedy="Upgrade Plait, or install NumPy 2.")
    return {name: table[index] for name, index in _NUMPY_TABLE.items()}

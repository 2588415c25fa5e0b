"""Runs a plan that has library calls: the kernels between two calls are a native plan of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from time import monotonic_ns
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from plait.base import events
from plait.base.errors import ShapeError
from plait.base.sizes import Shape, Symbol, evaluate
from plait.driver.arrays import DeviceArray, upload
from plait.runtime.plan import Allocation, Launch, LibraryCall, Plan, Runner

_Array = np.ndarray[Any, Any]


def interleaved(plan: Plan, sizes: Mapping[Symbol, int], native: Callable[[Plan], Runner]) -> Runner:
    """As `launch.runner`, which is `native` here. An array is dropped after the last part that reads it."""
    parts: list[list[Any]] = []
    for step in plan.launches:
        if parts and isinstance(step, Launch) and isinstance(parts[-1][0], Launch):
            parts[-1].append(step)
        else:
            parts.append([step])
    used = [list(dict.fromkeys(slot for step in part for slot in step.slots)) for part in parts]
    used.append([*plan.outputs])
    parts.append([])  # it makes the outputs that nothing writes, which are empty
    last = {slot: k for k, slots in enumerate(used) for slot in slots}
    last |= dict.fromkeys(plan.outputs, len(parts))
    known = set(range(plan.inputs))
    program: list[tuple[Runner, list[int], list[int], list[int]]] = []
    for k, (part, slots) in enumerate(zip(parts, used, strict=True)):
        if part and isinstance(call := part[0], LibraryCall):
            reads, writes = [operand.slot for operand in call.operands], list(call.results)
            if empty := [slot for slot in dict.fromkeys(reads) if slot not in known]:
                program.append((native(_part(plan, [], [], empty, empty)), [], empty, []))
            run = _caller(call, [plan.allocations[slot - plan.inputs] for slot in writes], sizes)
        else:
            reads = [slot for slot in slots if slot in known]
            made = [slot for slot in slots if slot not in known]
            if not part and not made:
                continue
            writes = [slot for slot in made if last[slot] > k]
            writes += [slot for slot in reads if slot < plan.inputs and slot in plan.outputs]  # in place
            run = native(_part(plan, part, reads, made, writes))
        known.update(reads, writes)
        program.append((run, reads, writes, [slot for slot in {*reads, *writes} if last[slot] == k]))

    def run_parts(*inputs: _Array) -> tuple[_Array, ...]:
        arrays = dict(enumerate(inputs))
        for run, reads, writes, finished in program:
            arrays.update(zip(writes, run(*[arrays[slot] for slot in reads]), strict=True))
            for slot in finished:
                del arrays[slot]
        return tuple([arrays[slot] for slot in plan.outputs])

    return run_parts


def _part(plan: Plan, launches: list[Launch], reads: list[int], made: list[int], kept: list[int]) -> Plan:
    number = {slot: k for k, slot in enumerate((*reads, *made))}
    return Plan(
        len(reads),
        tuple(plan.allocations[slot - plan.inputs] for slot in made),
        tuple(replace(launch, slots=tuple(number[slot] for slot in launch.slots)) for launch in launches),
        tuple(number[slot] for slot in kept),
    )


def _caller(call: LibraryCall, results: Sequence[Allocation], sizes: Mapping[Symbol, int]) -> Runner:
    def numbers(shape: Shape) -> tuple[int, ...]:
        return tuple([evaluate(size, sizes) for size in shape])

    views = [(evaluate(x.offset, sizes), numbers(x.shape), numbers(x.strides)) for x in call.operands]
    expected = [(numbers(result.shape), result.dtype) for result in results]

    def run(*arrays: _Array) -> tuple[_Array, ...]:
        start = monotonic_ns()
        operands: list[Any] = [_view(array, *view) for array, view in zip(arrays, views, strict=True)]
        device = next((x for x in operands if type(x) is DeviceArray), None)
        if device is not None and not getattr(call.function, "takes_device_arrays", False):
            operands = [x.download() if type(x) is DeviceArray else x for x in operands]
        with np.errstate(all="ignore"):
            found = call.function(*operands)
        if events.logs:
            events.record("library", call.name, start)
        # Kernels check no bounds, so nothing may reach them but what they were compiled for.
        fresh = [_as_array(x) for x in (found if isinstance(found, tuple) else (found,))]
        if (given := [(x.shape, x.dtype) for x in fresh]) != expected:
            raise ShapeError(f"a library call should give arrays of {expected}, but gave {given}")
        packed = [_packed(x, result.order) for x, result in zip(fresh, results, strict=True)]
        if device is not None:
            packed = [x if type(x) is DeviceArray else upload(device.queue(), x) for x in packed]
        return tuple(packed)

    return run


def _as_array(value: Any) -> Any:
    return value if type(value) is DeviceArray else np.asarray(value)


def _packed(array: Any, order: tuple[int, ...]) -> Any:
    """A view of an argument is read-only, and so is copied too."""
    if type(array) is DeviceArray:
        ordered = array.viewed(np.ndarray.transpose, order)
        if ordered.is_contiguous and array.writeable:
            return array
        return ordered.copy().viewed(np.ndarray.transpose, np.argsort(order))
    flags = array.transpose(order).flags
    if flags.c_contiguous and flags.aligned and flags.writeable:
        return array
    return array.transpose(order).copy().transpose(np.argsort(order))


def _view(array: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    size = array.itemsize
    if type(array) is DeviceArray:
        layout = array.address + offset * size, shape, array.dtype, tuple(step * size for step in strides)
        return DeviceArray(*layout, array.memory, array.library, writeable=False)
    first = as_strided(array, (2,), (offset * size,))[1:] if offset else array
    return as_strided(first, shape, [stride * size for stride in strides], writeable=False)

"""Runs a plan on a GPU: on the current stream of its arrays there, or on copies of host arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from plait.base import events
from plait.base.dtypes import U8, DType
from plait.base.errors import DeviceError
from plait.base.sizes import Symbol, dense_strides, evaluate
from plait.base.source import user_line
from plait.cuda.target import Gpu
from plait.driver import device as devices
from plait.driver import timing
from plait.driver.api import cu
from plait.driver.arrays import PLAIT, DeviceArray, Library, upload
from plait.driver.device import Device
from plait.driver.functions import Launcher
from plait.driver.queues import Queue, current_queue
from plait.runtime import memory
from plait.runtime.device_code import DeviceCode
from plait.runtime.plan import Allocation, Launch, Plan
from plait.runtime.targets import mixed

_ALIGNMENT = 256
_SCALAR_BYTES = 16  # for each input, in case it is a number


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    bytes: int


class _Step(NamedTuple):
    code: DeviceCode
    sizes: list[int]
    places: list[tuple[int, int]]  # of each buffer: a base and an offset
    cleared: list[tuple[int, int, int]]  # a base, an offset and a length


def _layout(allocation: Allocation, sizes: Mapping[Symbol, int]) -> _Layout:
    shape, itemsize = tuple(evaluate(size, sizes) for size in allocation.shape), allocation.dtype.itemsize
    steps = dense_strides(tuple(extent or 1 for extent in shape), allocation.order)
    strides = tuple(evaluate(step, sizes) * itemsize for step in steps)
    return _Layout(shape, allocation.dtype, strides, int(np.prod(shape, dtype=object)) * itemsize)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class DeviceRunner:
    """As `launch.runner`, for a plan of kernels alone. Making one needs no GPU.

    If an input is a `DeviceArray`, so are the outputs. Host arrays among the inputs are copied at each call,
    unless they are among `constants`. The *bases* of addresses are the inputs, the results, and one block
    that holds the temporaries, the numbers that are passed, and the workspace.
    """

    def __init__(self, plan: Plan, sizes: Mapping[Symbol, int], gpu: Gpu, constants: Sequence[Any]) -> None:
        self._gpu, self._constants = gpu, {id(array): array for array in constants}
        made = {slot: _layout(each, sizes) for slot, each in enumerate(plan.allocations, plan.inputs)}
        results = tuple(dict.fromkeys(slot for slot in plan.outputs if slot in made))
        bases = {slot: base for base, slot in enumerate((*range(plan.inputs), *results))}
        temporaries = {slot: _aligned(layout.bytes) for slot, layout in made.items() if slot not in bases}
        offsets, self._scalars = memory.pack(temporaries, [launch.slots for launch in plan.launches])
        self._workspace = self._scalars + _aligned(plan.inputs * _SCALAR_BYTES)
        self._results = [made[slot] for slot in results]
        self._picks = [bases[slot] for slot in plan.outputs]
        self._changed = sorted({slot for slot in plan.outputs if slot < plan.inputs})
        to_clear = {slot for slot in made if plan.allocations[slot - plan.inputs].zeroed and made[slot].bytes}
        self._steps: list[_Step] = []
        for launch in plan.launches:
            assert isinstance(launch, Launch) and isinstance(launch.code, DeviceCode)
            step = _Step(launch.code, [evaluate(size, sizes) for size in launch.sizes], [], [])
            for slot, skipped in zip_longest(launch.slots, launch.offsets, fillvalue=0):
                base, offset = (bases[slot], 0) if slot in bases else (len(bases), offsets[slot])
                step.places.append((base, offset + evaluate(skipped, sizes)))
                if slot in to_clear:
                    to_clear.remove(slot)
                    step.cleared.append((base, offset, made[slot].bytes))
            self._steps.append(step)
        self._launchers: dict[Device, tuple[list[Launcher], int]] = {}
        self._resident: dict[tuple[int, Device], DeviceArray] = {}

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        for first in inputs:
            if type(first) is DeviceArray:
                return self._run(first.library.queue(first), first.library, list(inputs))
        queue, copies = current_queue(devices.current()), list(inputs)
        found = [array.download() for array in self._run(queue, PLAIT, copies)]
        for k, base in enumerate(self._picks):
            if base < len(inputs):
                if inputs[base].flags.writeable:
                    inputs[base][...] = found[k]
                found[k] = inputs[base]
            else:
                found[k] = found[self._picks.index(base)]
        return tuple(found)

    def _run(self, queue: Queue, library: Library, arrays: list[Any]) -> tuple[DeviceArray, ...]:
        device, stream = queue.device, queue.handle
        launchers, workspace_bytes = self._launchers.get(device) or self._prepare(device)
        with device:
            bases, numbers = [], []
            for k, array in enumerate(arrays):
                if type(array) is not DeviceArray:
                    if not array.ndim and k not in self._changed:
                        numbers.append(k)
                        bases.append(0)
                        continue
                    array = arrays[k] = self._uploaded(queue, array)
                elif array.device is not device:
                    raise mixed(device.name, array.device.name)
                array.memory.use(queue)
                bases.append(array.address)
            for shape, dtype, strides, _ in self._results:
                arrays.append(array := library.allocate(queue, shape, dtype, strides))
                bases.append(array.address)
            scratch = None  # it is given back in the stream's order, so after the last launch
            if numbers or workspace_bytes or self._scalars:
                scratch = library.allocate(queue, (self._workspace + workspace_bytes,), U8, (1,))
            bases.append(start := 0 if scratch is None else scratch.address)
            for k in numbers:
                bases[k] = start + self._scalars + k * _SCALAR_BYTES
                _set(bases[k], arrays[k].tobytes(), stream)
            for (code, _, places, cleared), launch in zip(self._steps, launchers, strict=True):
                for base, offset, length in cleared:
                    cu.cuMemsetD8Async(bases[base] + offset, 0, length, stream)
                addresses = [bases[base] + offset for base, offset in places]
                began = queue.record(timed=True) if events.logs else None
                launch(stream, addresses, start and start + self._workspace)
                if began is not None:
                    timing.note(events.kernel_names.get(code, "kernel"), queue, began)
            for k in self._changed:
                arrays[k].memory.written(queue)
        return tuple([arrays[base] for base in self._picks])

    def _prepare(self, device: Device) -> tuple[list[Launcher], int]:
        if device.gpu.arch < self._gpu.arch:
            raise DeviceError(
                f"the code is for sm_{self._gpu.arch}, but {device.name} is sm_{device.gpu.arch}",
                user_line(),
                'Use the target "cuda", and arrays on that device.',
            )
        launchers = [Launcher(device, step.code.module, step.sizes) for step in self._steps]
        prepared = launchers, max((each.workspace_bytes for each in launchers), default=0)
        return self._launchers.setdefault(device, prepared)

    def _uploaded(self, queue: Queue, array: Any) -> DeviceArray:
        if id(array) not in self._constants:
            return upload(queue, array)
        if (key := (id(array), queue.device)) not in self._resident:
            self._resident[key] = upload(queue, array)
        return self._resident[key]


def _set(address: int, value: bytes, stream: int) -> None:
    """Unlike a copy, this needs no host memory to stay as it is, and so no wait."""
    for offset in range(0, len(value), 4):
        cu.cuMemsetD32Async(address + offset, int.from_bytes(value[offset : offset + 4], "little"), 1, stream)

"""Loads a generated module on a device, and launches it."""

from __future__ import annotations

import functools
import threading
from array import array
from collections.abc import Sequence
from typing import Any

from plait.base.errors import DeviceError
from plait.base.source import user_line
from plait.cuda.module import COUNTER_BYTES, ENTRY, Configuration, Module
from plait.driver import api, nvrtc
from plait.driver.api import cu
from plait.driver.device import Device

_UNASKED_SHARED = 48 << 10  # bytes; a kernel has to ask for more


class _Function:
    """It is never unloaded, since a launch or a CUDA graph may still refer to it."""

    def __init__(self, cubin: bytes) -> None:
        self.handle = cu.cuModuleGetFunction(cu.cuModuleLoadData(cubin), ENTRY.encode())
        self._shared, self._lock = _UNASKED_SHARED, threading.Lock()

    def get(self, attribute: str) -> int:
        return int(cu.cuFuncGetAttribute(_attribute(attribute), self.handle))

    def allow_shared(self, size: int) -> None:
        with self._lock:  # the limit serves all launches, so it must only grow
            if size > self._shared:
                cu.cuFuncSetAttribute(self.handle, _attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES"), size)
                self._shared = size


def _attribute(name: str) -> Any:
    return getattr(api.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


@functools.cache
def _loaded(device: Device, cubin: bytes) -> _Function:
    return _Function(cubin)


class Launcher:
    """A module on one device, for one set of sizes. `workspace_bytes` is what each launch must bring."""

    def __init__(self, device: Device, module: Module, sizes: Sequence[int]) -> None:
        self._device, self._module, self._sizes = device, module, tuple(sizes)
        self._configuration: Configuration = module.configure(sizes, device.gpu)
        self.workspace_bytes = max(self._configuration.workspace_bytes, COUNTER_BYTES * module.cooperative)
        self._variants: dict[int, Any] = {}

    def __call__(self, stream: int, addresses: Sequence[int], workspace: int) -> None:
        """Inside `with device`."""
        blocks, threads, shared, _, _, _ = configuration = self._configuration
        if not (blocks and threads):
            return
        unmet = configuration.variant(addresses)
        if (function := self._variants.get(unmet)) is None:
            function = self._variants[unmet] = self._load(unmet)
        # Every parameter has 8 bytes. The driver copies them before it returns.
        values = array("q", (*addresses, *self._sizes, workspace))
        first, count = values.buffer_info()
        pointers = array("q", range(first, first + 8 * count, 8))
        parameters = pointers.buffer_info()[0]
        if self._module.cooperative:
            cu.cuMemsetD8Async(workspace, 0, COUNTER_BYTES, stream)
            cu.cuLaunchCooperativeKernel(function, blocks, 1, 1, threads, 1, 1, shared, stream, parameters)
        else:
            cu.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, stream, parameters, 0)

    def _load(self, unmet: int) -> Any:
        """Only the machine code tells how many registers a thread has, and so how many threads fit."""
        device, (blocks, threads, shared, *_) = self._device, self._configuration
        function = _loaded(device, nvrtc.build(self._module.source, device.gpu.arch, unmet).cubin)
        if threads > (most := function.get("MAX_THREADS_PER_BLOCK")):
            raise DeviceError(
                f"a block would have {threads:,} threads, but with {function.get('NUM_REGS')} registers for "
                f"each, {device.name} allows {most:,}",
                user_line(),
                "Use fewer threads in a block, or keep less in each thread's local memory.",
            )
        function.allow_shared(shared)
        if self._module.cooperative:
            each = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function.handle, threads, shared)
            if blocks > (most := each * device.gpu.processors):
                raise DeviceError(
                    f"{blocks:,} blocks of {threads} threads must wait for each other, but with "
                    f"{function.get('NUM_REGS')} registers for each thread, only {most:,} can run at once",
                    user_line(),
                    "Use fewer blocks, or keep less in each thread's local memory.",
                )
        return function.handle

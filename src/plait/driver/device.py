"""A GPU and its primary context, which PyTorch and CuPy use too."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from plait.base.errors import DeviceError
from plait.base.source import user_line
from plait.cuda.target import Gpu
from plait.driver import api
from plait.driver.api import OutOfMemoryError, cu

OLDEST_ARCH = 80
_KEPT_SHARE = 8  # at a synchronisation, the pool gives back idle memory beyond this part of the GPU's

_devices: dict[int, Device] = {}
_lock = threading.RLock()
_forked = False


class Device:
    """Driver calls are made inside `with device`, which leaves the thread's current context as it was."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.name = ordinal, f"cuda:{ordinal}"
        self.model, self.gpu = _described(ordinal)
        handle = cu.cuDeviceGet(ordinal)
        self.total_bytes: int = cu.cuDeviceTotalMem(handle)
        self.context = cu.cuDevicePrimaryCtxRetain(handle)
        self._unraised: DeviceError | None = None
        with self:
            self._pool = _new_pool(ordinal, self.total_bytes // _KEPT_SHARE)

    def __repr__(self) -> str:
        return f"<{self.model} at {self.name}>"

    def __enter__(self) -> None:
        if _forked:
            raise _after_fork()
        if (error := self._unraised) is not None:
            self._unraised = None
            raise error
        cu.cuCtxPushCurrent(self.context)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        cu.cuCtxPopCurrent()

    def finalise(
        self, release: Callable[..., object], *args: Any, is_exiting: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        """For `__del__`, which cannot raise: an error waits for the next use of the device.

        At exit, when this module's globals may be gone, the driver releases everything itself.
        """
        if is_exiting() or _forked:
            return
        try:
            cu.cuCtxPushCurrent(self.context)
            try:
                release(*args)
            finally:
                cu.cuCtxPopCurrent()
        except DeviceError as error:
            self._unraised = error.with_traceback(None)

    def allocate(self, size: int, stream: int) -> int:
        """Memory that is aligned to 256 bytes, and usable in the stream's order."""
        if size <= self.total_bytes:
            for is_last in (False, True):
                try:
                    return int(cu.cuMemAllocFromPoolAsync(size or 1, self._pool, stream))
                except OutOfMemoryError:
                    if not is_last:  # frees may be pending on other streams, and idle blocks be too small
                        cu.cuCtxSynchronize()
                        cu.cuMemPoolTrimTo(self._pool, 0)
        raise self.exhausted(size)

    def exhausted(self, size: int) -> OutOfMemoryError:
        problem = f"cannot allocate {size:,} bytes on {self.name}, which has {self.total_bytes:,} in all"
        return OutOfMemoryError(problem, user_line(), api.FREE_MEMORY)


class _Attributes:
    """Stands in for `cuda.core`'s properties of a device, which are named as the driver's attributes are."""

    def __init__(self, ordinal: int) -> None:
        self._device = cu.cuDeviceGet(ordinal)

    def __getattr__(self, name: str) -> int:
        attribute = getattr(api.bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name.upper()}")
        return int(cu.cuDeviceGetAttribute(attribute, self._device))


def _properties(ordinal: int) -> Any:
    try:
        core = importlib.import_module("cuda.core")
    except ImportError:  # it refuses an older cuda-bindings, such as PyTorch may pin
        return _Attributes(ordinal)
    return core.Device(ordinal).properties


def _described(ordinal: int) -> tuple[str, Gpu]:
    model = cu.cuDeviceGetName(256, cu.cuDeviceGet(ordinal)).partition(b"\0")[0].decode()
    try:
        has = _properties(ordinal)
        major, minor, pools = (
            has.compute_capability_major,
            has.compute_capability_minor,
            has.memory_pools_supported,
        )
        gpu = Gpu(
            "cuda",
            major * 10 + minor,
            has.multiprocessor_count,
            has.max_threads_per_multiprocessor,
            has.max_blocks_per_multiprocessor,
            has.max_registers_per_multiprocessor,
            has.max_shared_memory_per_multiprocessor,
            has.max_shared_memory_per_block_optin,
            has.l2_cache_size,
        )
    except Exception as error:  # cuda.core does not export the class of its errors
        raise DeviceError(f"the properties of cuda:{ordinal} cannot be read: {error}", user_line()) from error
    if gpu.arch < OLDEST_ARCH:
        raise DeviceError(
            f"cuda:{ordinal}, a {model}, has compute capability {major}.{minor}, but Plait needs 8.0",
            user_line(),
            'Use an Ampere or later GPU, or host arrays and the target "cpu".',
        )
    if not pools:
        problem = f"cuda:{ordinal}, a {model}, has no stream-ordered memory pools"
        raise DeviceError(problem, user_line(), "On a virtual GPU, have unified memory enabled.")
    return model, gpu


def _new_pool(ordinal: int, kept_bytes: int) -> Any:
    """One of our own, since the default pool's settings belong to the whole process."""
    driver = api.bindings()
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    pool = cu.cuMemPoolCreate(properties)
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    cu.cuMemPoolSetAttribute(pool, threshold, driver.cuuint64_t(kept_bytes))
    return pool


def numbered(ordinal: int) -> Device:
    if (found := _devices.get(ordinal)) is not None:
        return found
    with _lock:
        if ordinal not in _devices:
            if not 0 <= ordinal < (count := _count()):
                problem = f"there is no device 'cuda:{ordinal}': the driver sees {count}"
                raise DeviceError(problem, user_line(), "Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]


def _count() -> int:
    if _forked:
        raise _after_fork()
    api.start()
    return int(cu.cuDeviceGetCount())


def current() -> Device:
    """That of the thread's current context, which PyTorch and CuPy set, or else the first."""
    if _forked or not _devices:
        _count()
    return numbered(int(cu.cuCtxGetDevice()) if int(cu.cuCtxGetCurrent()) else 0)


@functools.cache
def named(name: str) -> Device:
    """By its name, such as "cuda:0"."""
    return numbered(int(name.removeprefix("cuda:")))


def _after_fork() -> DeviceError:
    return DeviceError("this process was forked from one that had used a GPU", user_line(), api.AFTER_FORK)


def _in_child() -> None:
    global _forked, _lock
    _forked, _lock = _forked or bool(_devices), threading.RLock()


os.register_at_fork(after_in_child=_in_child)

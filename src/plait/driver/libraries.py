"""PyTorch's and CuPy's arrays on a GPU, in and out. Neither library is imported: the caller has done that."""

from __future__ import annotations

import math
import sys
from functools import cache
from typing import Any

import numpy as np

from plait.base.dtypes import DType
from plait.driver import dlpack
from plait.driver.arrays import DeviceArray, Library
from plait.driver.device import numbered
from plait.driver.memory import Memory
from plait.driver.queues import Queue, cupy_queue, torch_queue


class Foreign(Library):
    """Its arrays are viewed anew at each call, so one's memory has the stream that is current."""

    def queue(self, array: DeviceArray) -> Queue:
        return array.memory.queue

    def device_name(self, array: Any) -> str:
        raise NotImplementedError

    def dtype(self, array: Any) -> DType:
        dtype: DType = array.dtype
        return dtype

    def view(self, array: Any) -> DeviceArray:
        raise NotImplementedError

    def export(self, array: DeviceArray) -> Any:
        raise NotImplementedError


class _Torch(Foreign):
    """Results come from PyTorch's allocator: only then do `record_stream` and CUDA graphs cover them.

    Its tensors are read directly, since `__dlpack__` refuses parameters, and all devices but the current.
    """

    name = "torch"

    def device_name(self, array: Any) -> str:
        return f"cuda:{array.get_device()}"

    def dtype(self, array: Any) -> DType:
        return _numpy_dtype(array.dtype)

    def view(self, array: Any) -> DeviceArray:
        if array.is_neg() or array.is_conj():  # PyTorch keeps these two pending in flags
            array = array.resolve_conj().resolve_neg()
        dtype = _numpy_dtype(array.dtype)
        strides = tuple([step * dtype.itemsize for step in array.stride()])
        memory = Memory(torch_queue(numbered(array.get_device())), array)
        return DeviceArray(array.data_ptr(), tuple(array.shape), dtype, strides, memory, self)

    def allocate(
        self, queue: Queue, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]
    ) -> DeviceArray:
        torch, steps = sys.modules["torch"], [step // dtype.itemsize for step in strides]
        try:
            made = torch.empty_strided(shape, steps, dtype=_torch_dtype(dtype), device=queue.device.name)
        except torch.OutOfMemoryError as error:
            raise queue.device.exhausted(math.prod(shape) * dtype.itemsize) from error
        return DeviceArray(made.data_ptr(), shape, dtype, strides, Memory(queue, made), self)

    def export(self, array: DeviceArray) -> Any:
        torch, owner, itemsize = sys.modules["torch"], array.memory.owner, array.itemsize
        if not array.writeable or min(array.strides, default=0) < 0:  # PyTorch has neither
            array = array.copy()
            owner = array.memory.owner
        if not isinstance(owner, torch.Tensor):
            array.memory.export()
            return torch.from_dlpack(_Offer(array, torch_queue(array.device)))
        steps = tuple([step // itemsize for step in array.strides])
        skipped = (array.address - owner.data_ptr()) // itemsize
        if not skipped and owner.shape == array.shape and owner.stride() == steps:
            return owner.detach() if owner.requires_grad else owner
        return owner.detach().as_strided(array.shape, steps, owner.storage_offset() + skipped)


@cache
def _numpy_dtype(torch_dtype: Any) -> DType:
    """Raises TypeError for one that NumPy lacks."""
    return np.dtype(str(torch_dtype).removeprefix("torch."))


@cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


class _CuPy(Foreign):
    """A result's memory is given back in the order of the stream that made it, as that of CuPy's own is."""

    name = "cupy"

    def device_name(self, array: Any) -> str:
        return f"cuda:{array.device.id}"

    def view(self, array: Any) -> DeviceArray:
        # CuPy's capsules have wrong strides where those are negative, or no multiples of an element.
        return dlpack.view(array, cupy_queue(numbered(array.device.id)), self, tuple(array.strides))

    def export(self, array: DeviceArray) -> Any:
        return sys.modules["cupy"].from_dlpack(_Offer(array, cupy_queue(array.device)))


class _Offer:
    """An array for the `from_dlpack` of a library whose current stream is `queue`."""

    def __init__(self, array: DeviceArray, queue: Queue) -> None:
        self._array = array
        array.memory.lend()
        if queue.handle != array.memory.queue.handle:
            with array.device:
                array.memory.use(queue)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._array.device.ordinal

    def __dlpack__(self, /, *, max_version: tuple[int, int] | None = None, **options: object) -> Any:
        return dlpack.capsule_of(self._array, max_version)


TORCH, CUPY = _Torch(), _CuPy()


def is_cupy(value: object) -> bool:
    return "cupy" in sys.modules and issubclass(type(value), getattr(sys.modules["cupy"], "ndarray", ()))


def library_of(value: Any) -> Foreign | None:
    """Whose array on a GPU it is, if it is one of theirs."""
    if issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ())):
        return TORCH if value.is_cuda and sys.modules["torch"].version.hip is None else None
    return CUPY if is_cupy(value) else None

"""DLPack's capsules, and through them arrays in device memory in both directions."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from plait.base.dtypes import BF16, U16, DType
from plait.base.errors import DeviceError
from plait.base.source import user_line
from plait.driver.api import cu
from plait.driver.arrays import DeviceArray, Library, packed_strides
from plait.driver.memory import Memory
from plait.driver.queues import LEGACY, Queue

VERSION = (1, 0)
HOST, CUDA = 1, 2  # DLDeviceType
UINT, BFLOAT = 1, 4  # DLDataTypeCode
_KINDS = {0: "i", UINT: "u", 2: "f", 5: "c", 6: "b"}
_READ_ONLY = 1
_UNORDERED = -1  # for a stream: the consumer sees to the order itself

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Described(ctypes.Structure):
    """A `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """A `DLManagedTensorVersioned`. The older `DLManagedTensor` begins with its tensor."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Described),
    )


def opened(capsule: object) -> tuple[Any, bool]:
    """Its `DLTensor`, which is valid while the capsule lives, and whether that may be written."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Described.from_address(address), True
    if name != b"dltensor_versioned":  # A consumer renames it, and may have freed what it points to.
        raise BufferError(f"__dlpack__ must give a capsule that nobody has used, but gave one named {name!r}")
    managed = _Versioned.from_address(address)
    if managed.version[0] != VERSION[0]:  # Whatever it was asked for. The other fields may lie elsewhere.
        raise BufferError(f"the array speaks DLPack {managed.version[0]}, and Plait only {VERSION[0]}")
    return managed.tensor, not managed.flags & _READ_ONLY


def requested(source: Any, **options: Any) -> Any:
    try:
        return source.__dlpack__(max_version=VERSION, **options)
    except TypeError:
        return source.__dlpack__(**options)


def view(source: Any, queue: Queue, library: Library, strides: tuple[int, ...] | None = None) -> DeviceArray:
    """The device memory of anything with `__dlpack__`, which makes it ready in the order of `queue`.

    The capsule stays unconsumed, so its own destructor calls the producer's deleter.
    """
    capsule = requested(source, stream=queue.handle)
    tensor, writeable = opened(capsule)
    dtype, shape = _dtype(tensor, source), tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    if strides is None and tensor.strides:
        strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])
    strides = strides or packed_strides(shape, dtype.itemsize)
    address = tensor.data + tensor.offset
    is_stepping = any(n > 1 and step % dtype.itemsize for n, step in zip(shape, strides, strict=True))
    if (address % dtype.alignment or is_stepping) and 0 not in shape:
        problem = f"the elements of this {dtype} array on {queue.device.name} are not aligned"
        raise DeviceError(problem, user_line(), "Copy its bytes, and view the copy.")
    return DeviceArray(address, shape, dtype, strides, Memory(queue, capsule), library, writeable)


def _dtype(tensor: Any, source: Any) -> DType:
    code, bits = tensor.code, tensor.bits
    if tensor.lanes == 1 and (code, bits) == (BFLOAT, 16):
        return BF16
    if tensor.lanes != 1 or code not in _KINDS or bits % 8 or (_KINDS[code] == "c" and bits < 64):
        raise TypeError(f"a Tensor cannot hold values of dtype {getattr(source, 'dtype', '?')}")
    return np.dtype(f"{_KINDS[code]}{bits // 8}")


def offered(array: DeviceArray, stream: int | None, max_version: tuple[int, int] | None) -> Any:
    """For any consumer, which may use it on any stream, and destroy that stream before it lets go."""
    if stream is not None and (type(stream) is not int or stream < _UNORDERED):
        raise TypeError(f"a stream is a CUDA stream's handle, -1 or None, but got {stream!r}")
    with array.device:
        queue = array.queue()
        array.memory.use(queue)
        if stream != _UNORDERED and (stream := stream or LEGACY) != queue.handle:
            event = queue.record()
            cu.cuStreamWaitEvent(stream, event.handle, 0)
    array.memory.export()
    return capsule_of(array, max_version)


def capsule_of(array: DeviceArray, max_version: tuple[int, int] | None) -> Any:
    """NumPy makes it, since its deleter is native code, which any thread may call at any time."""
    shadow = array.shadow()
    if max_version is None or max_version < VERSION:  # the old capsule cannot say "read-only"
        layout = array.address, array.shape, array.dtype, array.strides
        shadow = DeviceArray(*layout, Memory(array.memory.queue, array), array.library).shadow()
    capsule = (shadow.view(U16) if array.dtype == BF16 else shadow).__dlpack__(max_version=max_version)
    tensor, _ = opened(capsule)
    tensor.device[:] = CUDA, array.device.ordinal
    tensor.data = array.address if array.size else 0
    if array.dtype == BF16:
        tensor.code = BFLOAT
    return capsule

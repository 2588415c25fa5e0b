"""DLPack in both directions. NumPy does the work, but lacks bfloat16: that passes through it as uint16."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from plait.base.dtypes import BF16, U16
from plait.streams.host import Array

_UINT, _BFLOAT = 1, 4  # DLDataTypeCode
_VERSION = (1, 0)

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Described(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a `DLManagedTensorVersioned`. The older `DLManagedTensor` begins with its tensor."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Described),
    )


def _described(capsule: object) -> Any:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        return _Versioned.from_address(address).tensor
    return _Described.from_address(address)


def export(
    array: Array, stream: Any, max_version: tuple[int, int] | None, dl_device: Any, copy: bool | None
) -> Any:
    """The capsule that `__dlpack__` returns."""
    is_bfloat = array.dtype == BF16
    array = array.view(U16) if is_bfloat else array
    if any(stride < 0 for stride in array.strides):  # PyTorch ends the process when it meets one
        if copy is False:
            raise BufferError("a tensor with negative strides cannot be exported without a copy")
        copy = True
    if not array.flags.writeable and (max_version is None or max_version < _VERSION):
        # The old capsule cannot say "read-only". JAX asks for no other, and never writes.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    capsule = array.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)
    if is_bfloat:
        _described(capsule).code = _BFLOAT
    return capsule


def view(source: Any) -> Array:
    """An ndarray on the host memory of anything with `__dlpack__`."""
    if hasattr(source, "resolve_conj"):  # PyTorch keeps these two pending in flags, which DLPack drops
        source = source.resolve_conj().resolve_neg()
    try:
        capsule = source.__dlpack__(max_version=_VERSION)
    except TypeError:
        capsule = source.__dlpack__()
    described = _described(capsule)
    if is_bfloat := (described.code, described.bits) == (_BFLOAT, 16):
        described.code = _UINT
    try:
        array = np.from_dlpack(_Exported(capsule))
    except RuntimeError as error:
        raise TypeError(f"a Tensor cannot hold values of dtype {getattr(source, 'dtype', '?')}") from error
    return array.view(BF16) if is_bfloat else array


class _Exported:
    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, /, **options: Any) -> Any:
        return self._capsule

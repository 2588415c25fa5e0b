"""DLPack for host memory. NumPy does the work, but lacks bfloat16: that passes through it as uint16."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from plait.base.dtypes import BF16, U16
from plait.driver.arrays import DeviceArray
from plait.driver.dlpack import BFLOAT, CUDA, HOST, UINT, VERSION, offered, opened, requested
from plait.streams.host import Array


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
    if not array.flags.writeable and (max_version is None or max_version < VERSION):
        # The old capsule cannot say "read-only". JAX asks for no other, and never writes.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    capsule = array.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)
    if is_bfloat:
        opened(capsule)[0].code = BFLOAT
    return capsule


def view(source: Any) -> Array:
    """An ndarray on the host memory of anything with `__dlpack__`."""
    if hasattr(source, "resolve_conj"):  # PyTorch keeps these two pending in flags, which DLPack drops
        source = source.resolve_conj().resolve_neg()
    capsule = requested(source)
    described = opened(capsule)[0]
    if is_bfloat := (described.code, described.bits) == (BFLOAT, 16):
        described.code = UINT
    try:
        array = np.from_dlpack(_Exported(capsule))
    except (RuntimeError, BufferError) as error:
        raise TypeError(f"a Tensor cannot hold values of dtype {getattr(source, 'dtype', '?')}") from error
    return array.view(BF16) if is_bfloat else array


class _Exported:
    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, /, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, number = opened(self._capsule)[0].device
        return kind, number


def export_from_gpu(
    array: DeviceArray, stream: Any, max_version: tuple[int, int] | None, dl_device: Any, copy: bool | None
) -> Any:
    """As `export`. A consumer may ask for a copy on the host."""
    if dl_device is not None and tuple(dl_device) != (CUDA, array.device.ordinal):
        if tuple(dl_device) != (HOST, 0) or copy is False:
            raise BufferError(f"a tensor on {array.device.name} can go elsewhere only as a copy on the host")
        return export(array.download(), None, max_version, None, None)
    if min(array.strides, default=0) < 0:
        if copy is False:
            raise BufferError("a tensor with negative strides cannot be exported without a copy")
        copy = True
    return offered(array.copy("K") if copy else array, stream, max_version)

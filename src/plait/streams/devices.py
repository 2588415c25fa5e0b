"""The devices that tensors and streams can be on. Each is known by its name."""

from __future__ import annotations

import re

from plait.base.errors import DeviceError
from plait.base.source import user_line
from plait.driver import device as gpus
from plait.driver.arrays import DeviceArray
from plait.runtime.targets import CPU as CPU
from plait.runtime.targets import mixed as mixed

_ALIASES = {"cpu": CPU, "cpu:0": CPU}
# Kinds 3 and 11 are pinned memory.
_DLPACK_NAMES = {1: "cpu", 2: "cuda", 3: "cpu", 8: "metal", 10: "rocm", 11: "cpu", 13: "cuda"}


def checked_device(device: object) -> str:
    """The name of a device that Plait has. PyTorch's device objects print as their names."""
    if (name := _ALIASES.get(str(device))) is not None:
        return name
    if (found := re.fullmatch(r"cuda(?::([0-9]+))?", str(device))) is None:
        remedy = 'The devices are "cpu", "cuda" for the current GPU, and "cuda:0", "cuda:1" and so on.'
        raise DeviceError(f"there is no device {str(device)!r}", user_line(), remedy)
    return (gpus.numbered(int(found[1])) if found[1] else gpus.current()).name


def is_gpu(device: str) -> bool:
    return device.startswith("cuda:")


def device_of(array: object) -> str:
    """Where an array of any library is. That may be a device which Plait does not have."""
    if type(array) is DeviceArray:
        return array.device.name
    try:
        kind, number = array.__dlpack_device__()  # type: ignore[attr-defined]
    except (AttributeError, ValueError, BufferError):  # DLPack has no number for PyTorch's "meta"
        name = str(getattr(array, "device", CPU)) if hasattr(array, "__dlpack__") else CPU
        return _ALIASES.get(name, name)
    name = _DLPACK_NAMES.get(int(kind), f"DLPack device {int(kind)}")
    return name if name == CPU else f"{name}:{number}"


def require_device(array: object, device: str) -> None:
    if (found := device_of(array)) != device:
        raise mixed(device, found)

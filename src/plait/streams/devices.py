"""The devices that tensors and streams can be on. Each is known by its name."""

from __future__ import annotations

from plait.base.errors import DeviceError
from plait.base.source import user_line

CPU = "cpu"

_ALIASES = {"cpu": CPU, "cpu:0": CPU}
DLPACK_DEVICES = {CPU: (1, 0)}
_DLPACK_NAMES = {
    1: "cpu",
    2: "cuda",
    3: "cpu",
    8: "metal",
    10: "rocm",
    11: "cpu",
    13: "cuda",
}  # 3, 11: pinned


def checked_device(device: object) -> str:
    """The name of a device that Plait has. PyTorch's and JAX's device objects print as their names."""
    if (name := _ALIASES.get(str(device))) is None:
        raise DeviceError(f"there is no device {str(device)!r}", user_line(), 'The only device is "cpu".')
    return name


def device_of(array: object) -> str:
    """Where an array of any library is. That may be a device which Plait does not have."""
    try:
        kind, number = array.__dlpack_device__()  # type: ignore[attr-defined]
    except (AttributeError, ValueError, BufferError):  # DLPack has no number for PyTorch's "meta"
        name = str(getattr(array, "device", CPU)) if hasattr(array, "__dlpack__") else CPU
        return _ALIASES.get(name, name)
    name = _DLPACK_NAMES.get(int(kind), f"DLPack device {int(kind)}")
    return name if name == CPU else f"{name}:{number}"


def require_device(array: object, device: str) -> None:
    if (found := device_of(array)) != device:
        raise DeviceError(
            f"a tensor on {found!r} cannot be used on {device!r}",
            user_line(),
            "Move it with its own library first, as with tensor.cpu().",
        )

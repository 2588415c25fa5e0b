"""The driver's functions, each of which raises a `DeviceError` that says what to do about its failure."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from plait.base.errors import DeviceError
from plait.base.source import user_line
from plait.driver import nvrtc

_OLDEST_DRIVER = (12, 5)  # for cuCtxRecordEvent
_WITHOUT_A_GPU = 'Without a GPU, "cuda-emu" runs the same code on the CPU, and "cuda-sm90" compiles it.'
_UPGRADE = "Upgrade the NVIDIA driver."
_FAULT = (
    "A kernel has faulted, which may have been an earlier one, or another library's. CUDA cannot recover: "
    'restart the process. CUDA_LAUNCH_BLOCKING=1 finds the launch, and the target "cuda-emu" the access.'
)
_CAPTURE = "Make one call before capturing a CUDA graph, and capture only calls on PyTorch's tensors."
AFTER_FORK = (
    'CUDA does not survive a fork. Use the start method "spawn", or fork before the first use of a GPU.'
)
FREE_MEMORY = "Drop arrays that are no longer needed, call torch.cuda.empty_cache(), or use smaller ones."
_REMEDIES = {
    "NO_DEVICE": f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {_WITHOUT_A_GPU}",
    "STUB_LIBRARY": "Take the toolkit's `stubs` folder out of LD_LIBRARY_PATH.",
    "SYSTEM_DRIVER_MISMATCH": "The driver's library and its kernel module differ. Reboot, or reinstall it.",
    "NOT_INITIALIZED": AFTER_FORK,
    "DEVICE_UNAVAILABLE": "Another process has the GPU in exclusive mode. End it, or choose another GPU.",
    "OUT_OF_MEMORY": FREE_MEMORY,
    "LAUNCH_OUT_OF_RESOURCES": "Use fewer threads in a block, or smaller tiles.",
    "COOPERATIVE_LAUNCH_TOO_LARGE": "Use fewer blocks. Under MPS, a process may have only a part of the GPU.",
    "LAUNCH_TIMEOUT": "A GPU that drives a display ends long kernels. Restart the process, and use another.",
    "SYSTEM_NOT_READY": "Start the driver's daemons, such as the fabric manager.",
    "COMPAT_NOT_SUPPORTED_ON_DEVICE": f"Take the `compat` folder out of LD_LIBRARY_PATH. {_UPGRADE}",
    "CONTEXT_IS_DESTROYED": "Another library has reset the GPU. Restart the process.",
    **dict.fromkeys(("INVALID_IMAGE", "NO_BINARY_FOR_GPU", "CALL_REQUIRES_NEWER_DRIVER"), _UPGRADE),
    **dict.fromkeys(("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "INVALID_PC"), _FAULT),
    **dict.fromkeys(("ILLEGAL_INSTRUCTION", "HARDWARE_STACK_ERROR", "ASSERT", "LAUNCH_FAILED"), _FAULT),
    **{f"STREAM_CAPTURE_{how}": _CAPTURE for how in ("UNSUPPORTED", "INVALIDATED", "IMPLICIT")},
}


class OutOfMemoryError(DeviceError, MemoryError):
    """The GPU has not the memory."""


@functools.cache
def bindings() -> Any:
    """For its constants and structures. Functions are called through `cu`."""
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise DeviceError(f"cuda-bindings cannot be imported: {error}", user_line(), nvrtc.INSTALL) from error


class _Checked:
    """`cu.cuInit(0)` calls that function, and returns its last result."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name.startswith("cu"):
            raise AttributeError(name)
        function = getattr(bindings(), name)

        def checked(*args: Any) -> Any:
            results = function(*args)
            if results[0]:
                raise _failure(name, results[0].name)
            return results[-1]

        setattr(self, name, checked)
        return checked


cu = _Checked()


def _failure(function: str, status: str) -> DeviceError:
    kind = OutOfMemoryError if status == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
    remedy = _REMEDIES.get(status.removeprefix("CUDA_ERROR_"))
    return kind(f"{function} failed with {status}", user_line(), remedy)


@functools.cache
def start() -> None:
    """Initialise the driver, and see that it can load what NVRTC makes."""
    bindings()
    try:
        cu.cuInit(0)
    except (RuntimeError, OSError) as error:  # the bindings load libcuda at their first call
        remedy = f"Install the NVIDIA driver; in a container, pass --gpus all. {_WITHOUT_A_GPU}"
        raise DeviceError(f"the CUDA driver cannot be loaded: {error}", user_line(), remedy) from error
    # Machine code loads on every driver of its compiler's major version, unlike PTX.
    number, needed = cu.cuDriverGetVersion(), max(_OLDEST_DRIVER, (nvrtc.version()[0], 0))
    if (found := (number // 1000, number % 1000 // 10)) < needed:
        problem = "the driver supports CUDA {}.{}, but Plait with this NVRTC needs {}.{}".format(
            *found, *needed
        )
        raise DeviceError(problem, user_line(), f"{_UPGRADE} CUDA 13 needs release 580.")

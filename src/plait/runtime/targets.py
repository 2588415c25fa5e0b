"""The targets that users name, and the machine that each stands for."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

from plait.base.errors import DeviceError
from plait.cpu.target import Target, host_target
from plait.cuda.target import EMULATED, SM80, SM90, Gpu

Machine: TypeAlias = Target | Gpu

_DESCRIBED = {gpu.name: gpu for gpu in (SM80, SM90, EMULATED)}
CUDA_TARGETS = ("cuda", *_DESCRIBED)
TARGETS = ("cpu", "sim", "eager", *CUDA_TARGETS)


def named_target(name: str) -> Machine:
    """Only "cuda" needs a driver: it is the GPU that is current. "eager" compiles as "cpu" does."""
    if name == "cuda":
        raise DeviceError("there is no CUDA driver", remedy='Use "cuda-emu".')
    if name in _DESCRIBED:
        return _DESCRIBED[name]
    return replace(host_target(), simulated=True) if name == "sim" else host_target()


def listed(names: tuple[str, ...]) -> str:
    *others, last = (f'"{name}"' for name in names)
    return f"{', '.join(others)} and {last}"

"""The targets that users name, and the machine that each stands for."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

from plait.base.errors import DeviceError
from plait.base.source import user_line
from plait.cpu.target import Target, host_target
from plait.cuda.target import EMULATED, SM80, SM90, Gpu
from plait.driver import device as devices

Machine: TypeAlias = Target | Gpu

_DESCRIBED = {gpu.name: gpu for gpu in (SM80, SM90, EMULATED)}
CUDA_TARGETS = ("cuda", *_DESCRIBED)
TARGETS = ("cpu", "sim", "eager", *CUDA_TARGETS)
AUTOMATIC = "automatic"
"""Stands for the target if nobody has named one: "cpu" for host arrays, and "cuda" for those on a GPU."""
CPU = "cpu"  # as a device


def named_target(name: str) -> Machine:
    """Only "cuda" needs a driver: it is the GPU that is current. "eager" compiles as "cpu" does."""
    if name == "cuda":
        return devices.current().gpu
    if name in _DESCRIBED:
        return _DESCRIBED[name]
    return replace(host_target(), simulated=True) if name == "sim" else host_target()


def machine_for(target: str, device: str) -> Machine:
    """For arrays on a device: "cpu", or one such as "cuda:0"."""
    if device == CPU:
        return named_target(target)
    if target in (AUTOMATIC, "cuda", "eager"):
        return devices.named(device).gpu
    if not is_real_gpu(machine := named_target(target)):
        raise DeviceError(
            f'the target "{target}" takes host arrays, but got one on {device!r}',
            user_line(),
            'Use the target "cuda", which is the default unless PLAIT_TARGET is set, or move the arrays.',
        )
    return machine


def is_real_gpu(machine: Machine) -> bool:
    return isinstance(machine, Gpu) and not machine.emulated


def mixed(device: str, other: str) -> DeviceError:
    return DeviceError(
        f"a tensor on {other!r} cannot be used on {device!r}",
        user_line(),
        "Move it first, as with tensor.to(device) or plait.tensor(array, device).",
    )


def listed(names: tuple[str, ...]) -> str:
    *others, last = (f'"{name}"' for name in names)
    return f"{', '.join(others)} and {last}"

"""Compiles CUDA C++ with NVRTC, which needs neither a GPU nor a toolkit."""

from __future__ import annotations

import functools
import importlib
import json
import re
from dataclasses import dataclass
from typing import Any

from plait.base import disk
from plait.base.errors import DeviceError, PlaitError
from plait.cuda.module import ENTRY, INCLUDE

INSTALL = "Install the CUDA packages: pip install 'plait[cuda]'."

# Plait writes each FMA that it wants, and division, square roots and subnormals must give NumPy's bits.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_REMEDIES = {
    "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE": (
        "NVRTC needs the libnvrtc-builtins of its own version. Reinstall it, or check LD_LIBRARY_PATH."
    ),
    "NVRTC_ERROR_OUT_OF_MEMORY": "Free some of the host's memory.",
}
_HAS_CACHE = (12, 9)
_FRAME = re.compile(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads")
_REGISTERS = re.compile(rf"entry function '{ENTRY}'.*?Used (\d+) registers", re.DOTALL)


@dataclass(frozen=True)
class Binary:
    """The figures are for one thread, as ptxas reports them. They include the functions that it calls."""

    cubin: bytes
    ptx: str
    registers: int
    spill_bytes: int  # stores and loads
    local_bytes: int  # the stack frame


@functools.cache
def _library() -> tuple[Any, tuple[int, int]]:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        status, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:  # the latter two if libnvrtc is missing
        raise DeviceError(f"NVRTC, the CUDA compiler, cannot be loaded: {error}", None, INSTALL) from error
    if status:
        raise DeviceError(f"nvrtcVersion failed with {status.name}", None, INSTALL)
    return nvrtc, (major, minor)


def version() -> tuple[int, int]:
    return _library()[1]


def _call(name: str, *args: Any) -> Any:
    status, *results = getattr(_library()[0], name)(*args)
    if status:
        raise DeviceError(f"{name} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _headers() -> dict[str, str]:
    """NVRTC gets their text. With an include path, it would look in the working directory first."""
    return {path.name: path.read_text("utf-8") for path in sorted(INCLUDE.glob("*.cuh"))}


@functools.lru_cache(512)
def build(source: str, arch: int, unmet: int = 0) -> Binary:
    """Machine code for a compute capability, such as 90. `unmet` picks the variant, as `cuda.module` says."""
    key = disk.key("nvrtc", repr((version(), arch, unmet)), source, *_headers().values())
    if (entry := disk.read(key)) is not None:
        head, _, cubin = entry.partition(b"\n")
        return Binary(cubin, *json.loads(head))
    made = _compile(source, arch, unmet)
    head = json.dumps([made.ptx, made.registers, made.spill_bytes, made.local_bytes]).encode()
    disk.write(key, head + b"\n" + made.cubin)
    return made


def _compile(source: str, arch: int, unmet: int) -> Binary:
    if arch not in (known := _call("nvrtcGetSupportedArchs")):
        raise DeviceError(
            f"NVRTC {'.'.join(map(str, version()))} compiles for sm_{min(known)} to sm_{max(known)}, "
            f"and does not know sm_{arch}",
            remedy="Upgrade it: pip install --upgrade nvidia-cuda-nvrtc.",
        )
    options = [*_OPTIONS, f"--gpu-architecture=sm_{arch}", f"-DPLAIT_UNMET={unmet}ull"]
    options += ["--ptxas-options=--verbose"]
    # NVRTC's own cache starts the driver, which a later fork cannot use, and a hit there reports no figures.
    options += ["--no-cache"] * (version() >= _HAS_CACHE)
    texts, names = ([each.encode() for each in part] for part in (_headers().values(), _headers()))
    program = _call("nvrtcCreateProgram", source.encode(), b"plait.cu", len(names), texts, names)
    try:
        (status,) = _library()[0].nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _text(program, "ProgramLog")
        if status:
            problem = f"NVRTC could not compile a kernel ({status.name}):\n{log}"
            if status.name in _REMEDIES:
                raise DeviceError(problem, remedy=_REMEDIES[status.name])
            raise PlaitError(problem, remedy="This is a fault in Plait. Please report it.")
        cubin, ptx = _fetch(program, "CUBIN"), _text(program, "PTX")
    finally:
        _call("nvrtcDestroyProgram", program)
    frames = _FRAME.findall(log)
    if not frames or (registers := _REGISTERS.search(log)) is None:
        raise PlaitError(f"NVRTC's log does not tell the resources of `{ENTRY}`:\n{log}")
    spills = sum(int(stores) + int(loads) for _, stores, loads in frames)
    return Binary(cubin, ptx, int(registers[1]), spills, max(int(frame) for frame, *_ in frames))


def _fetch(program: Any, what: str) -> bytes:
    data = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, data)
    return bytes(data)


def _text(program: Any, what: str) -> str:
    return _fetch(program, what).rstrip(b"\0").decode(errors="replace")

"""`plait doctor`: what Plait finds on this machine, and whether it works here."""

from __future__ import annotations

import importlib
import importlib.util
import os
import platform
import secrets
import shlex
import time
from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm
import ml_dtypes
import numpy as np

import plait
from plait.base import disk
from plait.cli.cache import described, in_units
from plait.cli.status import Status, in_one_line
from plait.cpu.target import host_target
from plait.driver import device as devices
from plait.driver import nvrtc
from plait.emulator import build
from plait.program import default_target
from plait.runtime import cores, openmp, threads

_FEATURES = ("sse4.2", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "neon")


def _versions() -> str:
    libraries = f"NumPy {np.__version__}, ml_dtypes {ml_dtypes.__version__}, llvmlite {llvmlite.__version__}"
    compiler = ".".join(map(str, llvm.llvm_version_info))
    return f"Plait {plait.__version__}, Python {platform.python_version()}, {libraries} (LLVM {compiler})"


def _processor() -> str:
    target = host_target()
    vectors = f"{target.registers} registers of {target.vector_bytes} bytes"
    features = " ".join(filter(target.has, _FEATURES)) or target.name  # LLVM may find none on Arm
    return f"{target.cpu}, with code for {target.name} ({vectors}): {features}"


def _threads() -> str:
    count, reason = threads.explained()
    return f"{count}, from {reason} (cores: {cores.available()} usable of {os.cpu_count()})"


def _settings() -> str:
    default_target()
    names = sorted(name for name in os.environ if name.startswith("PLAIT_") or name == "OMP_NUM_THREADS")
    return " ".join(f"{name}={shlex.quote(os.environ[name])}" for name in names) or "none"


def _compile() -> str:
    """A constant that no cache has seen makes it real."""
    shift, x = float(secrets.randbits(40)), np.arange(float(1 << 18)).reshape(256, -1) % 7

    def probe(x: np.typing.NDArray[np.float64]) -> object:
        return (np.sqrt(x * x) + shift).sum(axis=-1)  # whole numbers, so every order of sums is exact

    start = time.perf_counter()
    found = plait.fuse(probe, strict=True).on("cpu").compile(x)(x)
    seconds = time.perf_counter() - start
    if not np.array_equal(np.asarray(found), np.asarray(probe(x))):
        raise ArithmeticError("a compiled kernel gave another result than NumPy")
    return f"a kernel was compiled and run in {seconds * 1e3:.0f} ms, with NumPy's result"


def _cache() -> str:
    if (most := disk.limit()) == 0:
        return "switched off"
    usage, key, data = disk.usage(), disk.key("doctor"), secrets.token_bytes(8)
    disk.write(key, data)
    if disk.read(key) != data:
        raise OSError(f"nothing can be kept in {disk.folder()}, so every process compiles anew")
    return f"{disk.folder()}: {described(usage)}, at most {in_units(most)}"


def _gpu() -> str:
    device = devices.current()
    return f"{device.name} is a {device.model}, sm_{device.gpu.arch}, with {in_units(device.total_bytes)}"


def _pytorch() -> str:
    if importlib.util.find_spec("torch") is None:
        return "not installed"
    version = importlib.import_module("torch").__version__
    if openmp.find() is None:
        return f"{version}; beside it, kernels run on threads of their own"
    return f"{version}; beside it, kernels run on its OpenMP team (threads: {threads.num_threads()})"


# Whether Plait needs each. PyTorch comes last, since importing it changes whose threads are used.
_CHECKS: tuple[tuple[str, Callable[[], str], bool], ...] = (
    ("versions", _versions, True),
    ("settings", _settings, True),
    ("processor", _processor, True),
    ("threads", _threads, True),
    ("compile", _compile, True),
    ("cache", _cache, False),
    ("emulator", lambda: f"compiles with {shlex.join(build.compiler())}", False),
    ("NVRTC", lambda: "{}.{}".format(*nvrtc.version()), False),
    ("GPU", _gpu, False),
    ("PyTorch", _pytorch, False),
)


def run() -> Status:
    status = Status.OK
    for name, check, is_needed in _CHECKS:
        try:
            text = check()
        except Exception as error:
            text = f"{'FAILED' if is_needed else 'unavailable'}: {in_one_line(error) or repr(error)}"
            status = Status.FAILED if is_needed else status
        print(f"{name:<11}{text}", flush=True)
    return status

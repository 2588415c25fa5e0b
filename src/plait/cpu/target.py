"""An explicit description of the CPU that code is generated for."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cache, cached_property

import llvmlite.binding as llvm

from plait.base.errors import DeviceError

LINE = 64  # bytes in a line of the caches
PAGE = 4096  # bytes: the hardware prefetches within one, and the first-level cache's sets repeat after one


@dataclass(frozen=True)
class Target:
    """`triple`, `cpu` and `features` are LLVM's. `features` names every extension that `has` is asked about.

    `registers` counts the vector registers, each of `vector_bytes`. A `simulated` machine gets the same
    loops, which are then interpreted.
    """

    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    simulated: bool = False

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(feature[1:] for feature in self.features.split(",") if feature.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self._enabled

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

SSE4 = Target("sse4", _X86, "x86-64-v2", "+sse4.2", 16, 16)
AVX2 = Target("avx2", _X86, "x86-64-v3", ",".join(f"+{name}" for name in _AVX2), 32, 16)
AVX512 = Target("avx512", _X86, "x86-64-v4", ",".join(f"+{name}" for name in _AVX512), 64, 32)
NEON = Target("neon", "aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32)
TARGETS: dict[str, Target] = {target.name: target for target in (SSE4, AVX2, AVX512, NEON)}


def host_target() -> Target:
    """This machine. Tests set PLAIT_VECTOR_BYTES to force a vector width, and the code still runs here."""
    forced = os.environ.get("PLAIT_VECTOR_BYTES")
    if forced and forced not in ("16", "32", "64"):
        raise ValueError(f"PLAIT_VECTOR_BYTES must be 16, 32 or 64, not {forced!r}")
    return _host(int(forced) if forced else None)


@cache
def _host(vector_bytes: int | None) -> Target:
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        found = dict(llvm.get_host_cpu_features())
    except RuntimeError:
        found = {}
    if triple.startswith(("aarch64-", "arm64-")):
        level = NEON
    elif not triple.startswith("x86_64"):
        raise DeviceError(f"Plait generates code for x86-64 and 64-bit Arm, but this machine is {triple}")
    elif not found:  # The processor's name would turn on extensions that the system may not have enabled.
        return replace(SSE4, triple=triple)
    elif all(found.get(name) for name in _AVX512):
        level = AVX512
    else:
        level = AVX2 if all(found.get(name) for name in _AVX2) else SSE4
        found["avx512f"], found["avx2"] = False, level is AVX2  # a level is used whole or not at all
    if vector_bytes and vector_bytes < level.vector_bytes:
        return replace(AVX2 if vector_bytes == 32 else SSE4, triple=triple)
    # LLVM applies features in order, and one that is on turns on those it builds on.
    ordered = sorted(found.items(), key=lambda feature: (not feature[1], feature[0]))
    features = ",".join("-+"[on] + name for name, on in ordered)
    return Target(level.name, triple, cpu, features, vector_bytes or level.vector_bytes, level.registers)

"""Compiles kernels and the engine with the host's C++ compiler, and loads them."""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from plait.base import disk
from plait.base.errors import DeviceError
from plait.cuda.module import INCLUDE

OWN_INCLUDE = Path(__file__).parent / "include"
KERNEL_FILE = "kernel.cu"
LOADED_KERNELS = 256
LOCAL_BYTES = 512 << 10  # what CUDA allows a thread
_TEMPORARIES = 128 << 10  # Unoptimised code keeps on its stack what a GPU has in registers.

# Protected control flow would object to a return on another stack, and signs return addresses.
_UNPROTECTED = "-fcf-protection=none" if platform.machine() == "x86_64" else "-mbranch-protection=none"
_COMMON = (
    *("-std=c++17", "-fPIC", "-pipe", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing"),
    _UNPROTECTED,
)
# The engine tells a barrier's call sites apart, and puts lanes back in step, by addresses in the code. Those
# follow the source only without optimisation, which is also the quickest to compile.
_KERNEL = (
    *("-O0", "-fno-omit-frame-pointer", "-fno-exceptions", "-fno-rtti", "-fno-asynchronous-unwind-tables"),
    *("-fno-stack-protector", "-fstack-usage", "-nostdinc", "-Werror=return-type"),
    "-fsanitize=integer-divide-by-zero,signed-integer-overflow,shift-exponent,float-cast-overflow,bounds",
)
# A kernel needs only the mathematical library, and the linker is slow to read the others.
_LINK = ("-shared",) if sys.platform == "darwin" else ("-shared", "-nostdlib", "-lm")


class Kernel:
    """A kernel's library, which is unloaded when the last reference to this goes."""

    def __init__(self, source: str, unmet: int, counting: bool) -> None:
        self.source = source
        self._lines: dict[int, int | None] = {}
        self._flags = (*_COMMON, *_KERNEL, f"-DPLAIT_UNMET={unmet}ull", *(_tracing() if counting else ()))
        entry = _cached(self._build, source, *self._flags)
        self.frame_bytes = int.from_bytes(entry[:8], "little")
        if self.frame_bytes > LOCAL_BYTES + _TEMPORARIES:
            raise DeviceError(
                f"a thread needs {self.frame_bytes:,} bytes of its own, but a GPU allows {LOCAL_BYTES:,}",
                remedy="Spread the work over more threads, or keep less of it in registers.",
            )
        library = _load(entry[8:])
        # At exit a daemon thread may still be running it.
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        self.entry = ctypes.addressof(ctypes.c_char.in_dll(library, "plait_entry"))
        self.parameters = ctypes.c_uint64.in_dll(library, "plait_parameters").value

    def _compile(self, folder: Path, *more: str) -> Path:
        text = f"{self.source}\n#include <entry.h>\n"
        (folder / KERNEL_FILE).write_text(text, encoding="utf-8", errors="replace")
        includes = (f"-I{OWN_INCLUDE}", f"-I{INCLUDE}")
        _run(folder, *self._flags, *more, *includes, "-c", "-x", "c++", KERNEL_FILE, "-o", "kernel.o")
        # Apart, or it would link the sanitiser's library.
        _run(folder, "kernel.o", *_LINK, "-o", "kernel.so")
        return folder / "kernel.so"

    def _build(self, folder: Path) -> bytes:
        image = self._compile(folder).read_bytes()
        # Nothing recurses, so all the frames together bound the stack.
        frames = (folder / "kernel.su").read_text(errors="replace").splitlines()
        return sum(int(frame.split("\t")[-2]) for frame in frames).to_bytes(8, "little") + image

    def own_lines(self, calls: Iterable[Sequence[int]]) -> list[int | None]:
        """For each chain of return addresses, the line of the first that is in the kernel's own file."""
        chains = list(calls)
        if unknown := {address for chain in chains for address in chain if address} - self._lines.keys():
            self._lines |= dict.fromkeys(unknown) | self._look_up(sorted(unknown))
        return [next(filter(None, map(self._lines.get, chain)), None) for chain in chains]

    def _look_up(self, addresses: Sequence[int]) -> dict[int, int]:
        """Only errors and counts pay for debugging information. Without binutils and ELF there is none."""
        lines = {}
        with contextlib.suppress(DeviceError, subprocess.SubprocessError), _folder() as folder:
            library = self._compile(folder, "-g1")
            symbols = [line.split() for line in _output("nm", library).splitlines()]
            base = self.entry - sum(int(symbol[0], 16) for symbol in symbols if symbol[-1] == "plait_entry")
            calls = [hex(max(address - base - 1, 0)) for address in addresses]
            places = _output("addr2line", "-s", "-e", library, *calls).splitlines()
            for address, place in zip(addresses, places, strict=False):
                file, _, line = place.partition(" ")[0].rpartition(":")
                if file == KERNEL_FILE and line.isdigit():
                    lines[address] = int(line)
        return lines


kernel = functools.lru_cache(LOADED_KERNELS)(Kernel)


def engine() -> ctypes.CDLL:
    def build(folder: Path) -> bytes:
        source = Path(__file__).parent / "engine" / "engine.cpp"
        _run(folder, *_COMMON, "-O2", "-shared", str(source), "-o", "engine.so")
        return (folder / "engine.so").read_bytes()

    return _load(_cached(build, "engine"))


def compiler() -> list[str]:
    if named := os.environ.get("CXX", "").strip():
        with contextlib.suppress(ValueError):
            command, *rest = shlex.split(named)
            if found := shutil.which(command):
                return [os.path.abspath(found), *rest]
        raise DeviceError(
            f"CXX is {named!r}, which is no program", remedy="Name a C++ compiler, or unset it."
        )
    for command in ("c++", "g++", "clang++"):
        if found := shutil.which(command):
            return [os.path.abspath(found)]
    raise DeviceError(
        '"cuda-emu" needs a C++ compiler, and none of c++, g++ and clang++ is on the PATH',
        remedy="Install one (`apt install g++`, or `xcode-select --install` on macOS), or name one in CXX.",
    )


def _tracing() -> tuple[str, ...]:
    """Flags for a call in every basic block. Clang would leave out those that others imply."""
    with _folder() as folder:
        is_clang = "__clang__" in _run(folder, "-dM", "-E", "-x", "c++", os.devnull)
    return "-DPLAIT_COUNTING", "-fsanitize-coverage=trace-pc" + ",no-prune" * is_clang


def _run(folder: Path, *arguments: str) -> str:
    command = compiler()
    done = subprocess.run(
        [*command, *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if done.returncode:
        raise DeviceError(
            f"{shlex.join(command)} could not compile for the emulator:\n{done.stderr[:4000].rstrip()}"
        )
    return done.stdout


def _output(*command: str | Path) -> str:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
    ).stdout


@contextlib.contextmanager
def _folder() -> Iterator[Path]:
    # Not TemporaryDirectory, whose finaliser would let a forked child remove it.
    try:
        folder = tempfile.mkdtemp(prefix="plait-")
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise DeviceError(
            f"the emulator could not build or load a library: {error}",
            remedy="Set TMPDIR to a folder that has room, and from which programs may run.",
        ) from error


def _cached(build: Callable[[Path], bytes], *parts: str) -> bytes:
    # A home folder may be shared by machines with different processors or C libraries.
    key = disk.key("emulator", platform.machine(), *platform.libc_ver(), *compiler(), *parts)
    if (data := disk.read(key)) is None:
        with _folder() as folder:
            data = build(folder)
        disk.write(key, data)
    return data


def _load(image: bytes) -> ctypes.CDLL:
    with _folder() as folder:
        # The loader knows libraries by name, and a folder's name may come up again.
        path = folder / f"{os.urandom(16).hex()}.so"
        path.write_bytes(image)
        return ctypes.CDLL(str(path))

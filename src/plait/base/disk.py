"""The disk cache: bytes under a key. Any trouble with it is a miss, never an error.

An entry is one file, named by its key: 32 bytes of SHA-256 over the key and the data, then the data.
Entries hold machine code, so they are only ever read from a folder that nobody else can write.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import llvmlite
import ml_dtypes
import numpy as np

_CHECKSUM_BYTES = 32
_LARGEST_ENTRY = 1 << 28
_SOURCES = (".py", ".ll", ".cuh", ".cpp", ".h")


def _digest(parts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.digest()


def _compiler() -> Iterator[bytes]:
    """Everything but the key's own parts that decides what gets compiled."""
    yield repr((sys.version, np.__version__, llvmlite.__version__, ml_dtypes.__version__)).encode()
    package = os.path.dirname(os.path.dirname(__file__))
    found = 0
    for parent, folders, files in os.walk(package):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(name for name in files if name.endswith(_SOURCES)):
            with contextlib.suppress(OSError), open(os.path.join(parent, name), "rb", buffering=0) as file:
                yield os.fsencode(file.name[len(package) :])
                yield file.read()
                found += 1
    if not found:  # Without source, as in a zip file, one version cannot be told from another.
        yield os.urandom(16)


# Taken at import: later, the files may have been upgraded under the code that is running.
_COMPILER = _digest(_compiler())


def key(*parts: str) -> str:
    """A file name that stands for `parts`, this compiler's source and its libraries' versions."""
    return _digest([_COMPILER, *(part.encode(errors="surrogatepass") for part in parts)]).hex()


def folder() -> Path:
    """Where entries are kept. Each user has a folder, so that `PLAIT_CACHE_DIR` may be a shared one."""
    root = os.environ.get("PLAIT_CACHE_DIR") or _default_root()
    return Path(os.path.expanduser(root), f"user-{os.geteuid()}")


def _default_root() -> str:
    try:
        import platformdirs
    except ImportError:  # Plait also runs from its source tree, with only what compiling needs installed
        return os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plait")
    return platformdirs.user_cache_dir("plait")


@contextlib.contextmanager
def _private(path: Path) -> Iterator[int]:
    """A descriptor of the folder, so that the one that was checked is the one that is used."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_ours(os.fstat(descriptor)):
            raise PermissionError(f"others can write to {path}")
        yield descriptor
    finally:
        os.close(descriptor)


def _is_ours(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, data: bytes) -> bytes:
    return _digest([key.encode(), data])


def read(key: str) -> bytes | None:
    """What was written under `key`, if it is there and whole."""
    try:
        with _private(folder()) as inside:

            def opener(name: str, flags: int) -> int:  # A named pipe must not block us.
                return os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=inside)

            with open(key, "rb", opener=opener) as file:
                status = os.fstat(file.fileno())
                if not (stat.S_ISREG(status.st_mode) and _is_ours(status)) or status.st_size > _LARGEST_ENTRY:
                    return None
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except (OSError, RuntimeError):  # platformdirs raises the latter for a user without a home
        return None
    return data if checksum == _checksum(key, data) else None


def write(key: str, data: bytes) -> None:
    """Keep `data` if that is possible. Readers see the whole entry or none of it."""
    with contextlib.suppress(OSError, RuntimeError):
        path = folder()
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        draft = f"{key}.{os.urandom(8).hex()}.tmp"
        with _private(path) as inside:

            def opener(name: str, flags: int) -> int:
                return os.open(name, flags, 0o600, dir_fd=inside)

            try:
                # No fsync: an entry torn by a power cut fails its checksum.
                with open(draft, "xb", opener=opener) as file:
                    file.write(_checksum(key, data) + data)
                with contextlib.suppress(OSError):
                    os.rmdir(key, dir_fd=inside)  # the one kind of damage that a rename cannot replace
                os.replace(draft, key, src_dir_fd=inside, dst_dir_fd=inside)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(draft, dir_fd=inside)
                raise

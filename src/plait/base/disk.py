"""The disk cache: bytes under a key. Any trouble with it is a miss, never an error.

An entry is one file, named by its key: 32 bytes of SHA-256 over the key and the data, then the data.
Entries hold machine code, so they are only ever read from a folder that nobody else can write.

A file's time of modification is that of its last use. Each write appends to a ledger, a byte for each block,
so that its length bounds the size of the cache: that takes no lock, and no look at the other entries.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import llvmlite
import ml_dtypes
import numpy as np

DEFAULT_LIMIT = 512 << 20
LEDGER = "plait-ledger"

_BLOCK_BYTES = 4096
_KEPT_SHARE = 0.8  # of the limit, after a write has passed it, so that the next few need not trim again
_ABANDONED_SECONDS = 3600
_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.tmp)?")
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


def limit() -> int:
    """The most bytes that the entries may take."""
    text = os.environ.get("PLAIT_CACHE_SIZE", "").strip()
    return parse_size(text, "PLAIT_CACHE_SIZE") if text else DEFAULT_LIMIT


def parse_size(text: str, what: str) -> int:
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.lower(), re.ASCII)
    if found is None:
        raise ValueError(f"{what} must be a number of bytes, or one such as 500M or 2G, not {text!r}")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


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
            if (data := _read(inside, key)) is not None:
                _note_use(inside, key)
            return data
    except (OSError, RuntimeError):  # platformdirs raises the latter for a user without a home
        return None


def _read(inside: int, key: str) -> bytes | None:
    def opener(name: str, flags: int) -> int:  # A named pipe must not block us.
        return os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=inside)

    with open(key, "rb", opener=opener) as file:
        status = os.fstat(file.fileno())
        if not (stat.S_ISREG(status.st_mode) and _is_ours(status)) or status.st_size > _LARGEST_ENTRY:
            return None
        checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    return data if checksum == _checksum(key, data) else None


def _note_use(inside: int, key: str) -> None:
    with contextlib.suppress(OSError):  # The file system's own clock ticks only every few milliseconds.
        os.utime(key, ns=(time.time_ns(),) * 2, dir_fd=inside, follow_symlinks=False)


def write(key: str, data: bytes) -> None:
    """Keep `data` if that is possible. Readers see the whole entry or none of it."""
    most, blocks = limit(), _blocks(_CHECKSUM_BYTES + len(data))
    if blocks * _BLOCK_BYTES > most:
        return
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
            _note_use(inside, key)
            with _ledger(inside) as ledger:
                os.write(ledger, bytes(blocks))
                length = os.fstat(ledger).st_size
            if length * _BLOCK_BYTES > most:
                _trim(inside, max(int(most * _KEPT_SHARE), blocks * _BLOCK_BYTES))
            elif length == blocks:  # A new ledger knows nothing of the entries that were there before.
                _trim(inside, most)


class Usage(NamedTuple):
    entries: int
    bytes: int  # in whole blocks, as a disk holds them


def usage() -> Usage:
    """What the whole entries take. Unlike `read` and `write`, it raises OSError if the folder is unusable."""
    with contextlib.suppress(FileNotFoundError), _private(folder()) as inside:
        sizes = [size for _, name, size in _listing(inside) if _is_entry(inside, name)]
        return Usage(len(sizes), sum(sizes))
    return Usage(0, 0)


def trim(most: int) -> Usage:
    """Delete the least recently used entries until the rest take `most` bytes. Gives what it has deleted."""
    with contextlib.suppress(FileNotFoundError), _private(folder()) as inside:
        return _trim(inside, most)
    return Usage(0, 0)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)


@contextlib.contextmanager
def _ledger(inside: int) -> Iterator[int]:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    descriptor = os.open(LEDGER, flags, 0o600, dir_fd=inside)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _listing(inside: int) -> list[tuple[int, str, int]]:
    """The last use, name and size of each file that is named as ours are, the oldest first."""
    found = []
    for name in filter(_NAME.fullmatch, os.listdir(inside)):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(name, dir_fd=inside, follow_symlinks=False)
            if stat.S_ISREG(status.st_mode):
                found.append((status.st_mtime_ns, name, _blocks(status.st_size) * _BLOCK_BYTES))
    return sorted(found)


def _is_entry(inside: int, name: str) -> bool:
    """Other programs name files by their hashes too. Only the checksum proves that one is ours."""
    try:
        return _read(inside, name) is not None
    except OSError:
        return False


def _trim(inside: int, most: int) -> Usage:
    """Processes that do this at once choose the same files, and a reader keeps the one that it has open."""
    with contextlib.ExitStack() as stack:
        ledger = None
        with contextlib.suppress(OSError):  # A disk that is too full for it needs trimming most.
            ledger = stack.enter_context(_ledger(inside))
        before = 0 if ledger is None else os.fstat(ledger).st_size
        listing, abandoned = _listing(inside), time.time_ns() - _ABANDONED_SECONDS * 10**9
        total, deleted = sum(size for _, name, size in listing if not name.endswith(".tmp")), []
        for used, name, size in listing:
            with contextlib.suppress(FileNotFoundError):
                if name.endswith(".tmp"):
                    if used < abandoned:
                        os.unlink(name, dir_fd=inside)
                elif total > most:
                    total -= size
                    if _is_entry(inside, name):
                        os.unlink(name, dir_fd=inside)
                        deleted.append(size)
        if ledger is not None:
            meanwhile = max(os.fstat(ledger).st_size - before, 0)
            os.ftruncate(ledger, _blocks(total) + meanwhile)
    return Usage(len(deleted), sum(deleted))

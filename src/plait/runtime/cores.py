"""How many cores this process may use, and how many processes it shares them with."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath

_FLAGS, _CPU_TIMES, _STARTED, _MAPPED_BYTES = 6, slice(11, 13), 19, 20  # among the fields of `_status`
_FORKED_WITHOUT_EXEC = 0x40  # among the flags
_TRACKER = "resource_tracker import main"  # in the command of multiprocessing's helper, and of loky's
_REMEMBERED = 1024  # processes

_asleep: dict[Path, tuple[str, ...]] = {}


def available() -> int:
    """The cores in the CPU affinity mask, or fewer if a cgroup's quota pays for fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *quotas(Path("/proc/self"))])


def is_worker() -> bool:
    """Whether `multiprocessing` started this process, as it does for its pools, loky's and Dask's."""
    if (module := sys.modules.get("multiprocessing.process")) is None:
        return False
    # While a spawned process imports the main module, it does not know its parent yet.
    return module.parent_process() is not None or getattr(module.current_process(), "_inheriting", False)


def fellow_workers() -> int | None:
    """How many children of this process's parent want cores, itself included. None if that is not known."""
    tasks = Path(f"/proc/{os.getppid()}/task").glob("*/children")
    try:
        children = {child for listing in tasks for child in _read(listing).split()}
    except OSError:  # the parent or one of its threads has just ended
        return None
    if str(os.getpid()) not in children:
        return None
    return 1 + sum(_wants_cores(Path("/proc", child)) for child in children - {str(os.getpid())})


def _wants_cores(process: Path) -> bool:
    """Whether it runs now, or has loaded Plait: an idle worker of a pool may get a task at any moment."""
    command, status = _read(process / "cmdline"), _status(process)  # empty for one that has ended
    if not command or len(status) <= _MAPPED_BYTES or _TRACKER in command:
        return False
    if _may_run_kernels(process, status[_STARTED], status[_MAPPED_BYTES]):
        return True
    return _is_running(process, status[_STARTED], *status[_CPU_TIMES])


def _is_running(process: Path, *version: str) -> bool:
    """Its threads may be many. Once all were asleep, they are not read until it has used more CPU time."""
    if _asleep.get(process) == version:
        return False
    with suppress(OSError):  # it has just ended
        if any(_status(thread)[:1] == ["R"] for thread in (process / "task").iterdir()):
            return True
    if len(_asleep) >= _REMEMBERED:
        _asleep.clear()
    _asleep[process] = version
    return False


@lru_cache(maxsize=_REMEMBERED)
def _may_run_kernels(process: Path, *version: str) -> bool:
    """The map of a process's memory is long, so it is read again only when its `version` has changed."""
    mapped = _read(process / "maps")
    return not mapped or "libllvmlite" in mapped


def _status(process: Path) -> list[str]:
    """The fields of its `stat` after its name."""
    return _read(process / "stat").rpartition(")")[2].split()


def is_forked() -> bool:
    """Whether this process is a copy of another, even if Plait was not there to see the fork (Linux only)."""
    fields = _status(Path("/proc/self"))
    return len(fields) > _FLAGS and bool(int(fields[_FLAGS]) & _FORKED_WITHOUT_EXEC)


def quotas(process: Path) -> Iterator[int]:
    """The quota, in cores rounded up, of each cgroup around the process whose /proc folder is given."""
    for folder in _cgroups(process):
        # Version 2 has one file, and version 1 two. No limit is written "max" or -1.
        numbers = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us")
        match (numbers + " " + _read(folder / "cpu.cfs_period_us")).split():
            case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
                yield max(1, -(-int(quota) // int(period)))


def _cgroups(process: Path) -> Iterator[Path]:
    """The folders of the process's CPU cgroups and of their ancestors, as far up as they are mounted."""
    paths = {}
    for line in _read(process / "cgroup").splitlines():
        match line.split(":", 2):
            case [_, "", path]:
                paths["cgroup2"] = PurePosixPath(path)
            case [_, controllers, path] if "cpu" in controllers.split(","):
                paths["cgroup"] = PurePosixPath(path)
    for line in _read(process / "mountinfo").splitlines():
        match line.split():
            case [_, _, _, root, mount, *_, "-", kind, _, options] if kind in paths:
                if kind == "cgroup2" or "cpu" in options.split(","):
                    root, mount = _unescape(root), _unescape(mount)
                    # In a container the process's own cgroup is often the root of the mount.
                    inner = paths[kind].relative_to(root if paths[kind].is_relative_to(root) else paths[kind])
                    yield from (Path(mount, folder) for folder in (inner, *inner.parents))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field) if "\\" in field else field


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""

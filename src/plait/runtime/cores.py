"""How many cores this process may use, and how many processes it shares them with."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat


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
    """The live children of this process's parent, itself included. None if the system does not tell."""
    tasks = Path(f"/proc/{os.getppid()}/task").glob("*/children")
    try:
        children = {child for listing in tasks for child in _read(listing).split()}
    except OSError:  # the parent or one of its threads has just ended
        return None
    if str(os.getpid()) not in children:
        return None
    commands = [_read(Path("/proc", child, "cmdline")) for child in children]  # empty for one that has ended
    return sum(bool(command) and "resource_tracker" not in command for command in commands) or None


def is_forked() -> bool:
    """Whether this process is a copy of another, even if Plait was not there to see the fork (Linux only)."""
    fields = _read(Path("/proc/self/stat")).rpartition(")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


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

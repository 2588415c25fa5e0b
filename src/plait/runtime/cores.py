"""How many cores this process may use."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def available() -> int:
    """The cores in the CPU affinity mask, or fewer if a cgroup's quota pays for fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *quotas(Path("/proc/self"))])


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

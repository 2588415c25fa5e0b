"""`plait cache`: what the disk cache holds, and making it smaller."""

from __future__ import annotations

import sys

from plait.base import disk
from plait.cli.status import Status, UsageError


def run(action: str, size: str | None) -> Status:
    if size is not None and action != "trim":
        raise UsageError(f"only `trim` takes a size, and not `{action}`")
    try:
        most = disk.limit() if size is None else disk.parse_size(size, "the size")
    except ValueError as error:
        raise UsageError(error) from error
    try:
        if action != "info":
            print(f"deleted  {described(disk.trim(0 if action == 'clear' else most))}")
        usage = disk.usage()
        print(f"folder   {disk.folder()}\nholds    {described(usage)}\nlimit    {in_units(disk.limit())}")
    except BrokenPipeError:
        raise
    except (OSError, RuntimeError) as error:
        print(f"plait: error: the cache cannot be used: {error}", file=sys.stderr)
        return Status.FAILED
    return Status.OK


def described(usage: disk.Usage) -> str:
    return f"{usage.entries:,} {'entry' if usage.entries == 1 else 'entries'}, {in_units(usage.bytes)}"


def in_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"

"""Quotes the place of a fault: the generated line, and the user's line that it came from."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from plait.emulator.build import KERNEL_FILE, Kernel

_ORIGIN = re.compile(r"\s*// (\S.*?:\d+(?:\s.*)?)$")


class Site(NamedTuple):
    """`callers` are the return addresses that led to a line of a header."""

    file: str
    line: int
    callers: tuple[int, ...]


def own_lines(kernel: Kernel, sites: Sequence[Site]) -> list[int | None]:
    """The lines of the kernel's own source that reached these sites, where that can be told."""
    found = kernel.own_lines(site.callers for site in sites)
    return [site.line if site.file == KERNEL_FILE else line for site, line in zip(sites, found, strict=True)]


def quote(kernel: Kernel, sites: Sequence[Site]) -> Iterator[str]:
    for site, line in zip(sites, own_lines(kernel, sites), strict=True):
        if line is not None:
            yield from _quote_own(kernel.source, line)
        if site.file != KERNEL_FILE:
            text = ""
            with contextlib.suppress(OSError, IndexError):
                text = Path(site.file).read_text(encoding="utf-8").split("\n")[site.line - 1].strip()
            yield f"{'  ' if line is None else '    in '}{os.path.basename(site.file)}:{site.line}    {text}"


def _quote_own(source: str, line: int) -> Iterator[str]:
    above = source.split("\n")[:line]
    yield f"  {KERNEL_FILE}:{line}    {above[-1].strip()}"
    if origin := next((found for text in reversed(above) if (found := _ORIGIN.match(text))), None):
        yield f"    from {origin[1]}"

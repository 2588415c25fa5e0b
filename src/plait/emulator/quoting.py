"""Quotes the place of a fault: the generated line, and the user's line that it came from."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from plait.emulator.build import KERNEL_FILE, Kernel

_ORIGIN = re.compile(r"\s*// (\S.*?:\d+(?:\s.*)?)$")


class Site(NamedTuple):
    """`callers` are the return addresses that led to a line of a header."""

    file: str
    line: int
    callers: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def quote(kernel: Kernel, site: Site) -> str:
    if site.file == KERNEL_FILE:
        return _quote_own(kernel.source, site.line)
    text = ""
    with contextlib.suppress(OSError, IndexError):
        text = Path(site.file).read_text(encoding="utf-8").split("\n")[site.line - 1].strip()
    inner = f"{site.name}    {text}"
    line = kernel.own_line(site.callers)
    return f"  {inner}" if line is None else f"{_quote_own(kernel.source, line)}\n    in {inner}"


def _quote_own(source: str, line: int) -> str:
    above = source.split("\n")[:line]
    quoted = f"  {KERNEL_FILE}:{line}    {above[-1].strip()}"
    origin = next((found for text in reversed(above) if (found := _ORIGIN.match(text))), None)
    return f"{quoted}\n    from {origin[1]}" if origin else quoted

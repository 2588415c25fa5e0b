"""Positions in the user's source, carried by every node, statement and error."""

from __future__ import annotations

import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

import numpy as np

_PLAIT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_PLAIT, os.path.dirname(np.__file__) + os.sep)
_COMMAND = _PLAIT + "cli" + os.sep  # it uses Plait as any program does


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"

    def quote(self) -> str:
        """The position, followed by the text there if the file can be read."""
        return f"{self}    {linecache.getline(self.file, self.number).strip()}".rstrip()


def user_line() -> Line | None:
    """The innermost line on the stack that is neither Plait's nor NumPy's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES) or file.startswith(_COMMAND):
            return Line(file, frame.f_lineno)
        frame = frame.f_back
    return None

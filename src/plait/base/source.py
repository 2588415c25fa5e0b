"""Positions in the user's source, carried by every node, statement and error."""

from __future__ import annotations

import linecache
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

PLAIT_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
NUMPY_FOLDER = os.path.dirname(np.__file__) + os.sep
_LIBRARIES = (PLAIT_FOLDER, NUMPY_FOLDER, threading.__file__)
_COMMAND = PLAIT_FOLDER + "cli" + os.sep  # it uses Plait as any program does


def printable(name: str) -> str:
    """With escapes for line breaks and the like, so that it can stand in a comment or on a terminal."""
    return name if name.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{printable(os.path.basename(self.file))}:{self.number}"

    def quote(self) -> str:
        """The position, followed by the text there if the file can be read."""
        return f"{self}    {linecache.getline(self.file, self.number).strip()}".rstrip()

    def assigned(self) -> str | None:
        """The variable that the text there assigns to."""
        found = re.match(r"\s*([A-Za-z]\w*)\s*=[^=]", linecache.getline(*self), re.ASCII)
        return found[1] if found else None


_no_user: ContextVar[bool] = ContextVar("no_user", default=False)


@contextmanager
def without_lines() -> Iterator[None]:
    """For tracing Plait's own kernels, whose text must not depend on who asks for it."""
    token = _no_user.set(True)
    try:
        yield
    finally:
        _no_user.reset(token)


def user_line() -> Line | None:
    """The innermost line on the stack that is neither Plait's nor NumPy's, nor the start of a thread."""
    if _no_user.get():
        return None
    frame = user_frame(2)
    return None if frame is None else Line(frame.f_code.co_filename, frame.f_lineno)


def user_frame(depth: int) -> FrameType | None:
    """The frame of `user_line`. `depth` frames, this one included, are known not to be the user's."""
    try:
        frame: FrameType | None = sys._getframe(depth)
    except ValueError:  # the thread began in Plait
        return None
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES) or file.startswith(_COMMAND):
            break
        frame = frame.f_back
    return frame


def line_at(code: CodeType, instruction: int) -> Line:
    """For a frame's `f_code` and `f_lasti`, which are quicker to note than its line."""
    numbers = (number for start, end, number in code.co_lines() if start <= instruction < end)
    return Line(code.co_filename, next(numbers, None) or code.co_firstlineno)

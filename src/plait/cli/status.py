"""How a command ends: its exit status, and the one line that stands for an exception."""

from __future__ import annotations

import enum
import os
import traceback

from plait.base.errors import DeviceError, PlaitError, TraceError
from plait.base.source import NUMPY_FOLDER, PLAIT_FOLDER, Line

_NOT_THE_USERS = (PLAIT_FOLDER, NUMPY_FOLDER, os.path.dirname(enum.__file__) + os.sep, "<")
_MISTAKES = (PlaitError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, MemoryError)


class Status(enum.IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    NOT_FUSED = 3
    RAISED = 4
    FAULT = 70  # as in sysexits.h
    INTERRUPTED = 130  # these two are what a shell reports for the signal
    BROKEN_PIPE = 141


class UsageError(Exception):
    """A bad file, name, argument or setting."""


def diagnosed(error: BaseException) -> tuple[Status, str]:
    if isinstance(error, UsageError):
        return Status.USAGE, in_one_line(error)
    if isinstance(error, TraceError):
        return Status.NOT_FUSED, f"the function cannot be fused, and would fall back to NumPy: {error}"
    if isinstance(error, DeviceError):
        return Status.FAILED, in_one_line(error)
    places = [Line(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(error.__traceback__)]
    line = _users_line(places)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        line, text = Line(error.filename, error.lineno), error.msg
    elif isinstance(error, PlaitError):
        line, text = error.line or line, in_one_line(error).rstrip(".")
    elif line is None and not isinstance(error, (*_MISTAKES, SyntaxError)):  # as for null bytes
        return Status.FAULT, "this is a fault in Plait. Please report it, with the traceback above"
    else:
        text = str(error)
    said = ": ".join(filter(None, [type(error).__name__, in_one_line(text)]))
    return Status.RAISED, f"{said}, at {line.quote().replace('    ', ': ', 1)}" if line else said


def _users_line(places: list[Line]) -> Line | None:
    """The innermost one outside all libraries, or failing that in an installed package."""
    installed = [line for line in places if f"-packages{os.sep}" in line.file]
    own = [line for line in places if line not in installed and not line.file.startswith(_NOT_THE_USERS)]
    foreign = [line for line in installed if not line.file.startswith((PLAIT_FOLDER, NUMPY_FOLDER))]
    return next(reversed(own or foreign), None)


def in_one_line(error: object) -> str:
    if isinstance(error, PlaitError):
        error = f"{error.problem.rstrip('.')}. {error.remedy}" if error.remedy else error.problem
    return " ".join(str(error).split())

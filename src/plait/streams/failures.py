"""The exception of a launch, from the device thread to whoever raises it."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from typing import NoReturn

from plait.base.errors import LaunchError, ShapeError
from plait.base.source import Line, user_line

READ_ONLY = "A launch gets its arguments read-only. Compute a new array instead, as in x = x + 1."
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class WriteError(LaunchError, ShapeError):
    """A launch would write an argument. It is a `ValueError` too, as for any read-only array."""


def refuse_write(what: str) -> WriteError:
    return WriteError(f"{what} would write an argument of a launch", user_line(), READ_ONLY)


class Failure:
    """All results that depend on the launch share it. Their streams list it until it has been raised."""

    __slots__ = ("_lists", "_released", "_traceback", "error", "line", "mentioned", "raised")

    def __init__(self, error: BaseException, line: Line | None) -> None:
        self.error, self.line, self._traceback = error, line, error.__traceback__
        self.raised = self.mentioned = self._released = False
        self._lists: list[dict[Failure, None]] = []
        if line is not None:
            _add_note(error, f"The launch came from {line.quote()}")

    def release_locals(self) -> None:
        """A traceback would keep the launch's arguments and temporaries for as long as any result lives."""
        pending = [] if self._released else [self.error]  # Later, it may have the frames of who raised it.
        self._released, seen = True, set()
        while pending:
            if id(error := pending.pop()) in seen:
                continue
            seen.add(id(error))
            for frame, _ in traceback.walk_tb(error.__traceback__):
                if not frame.f_code.co_flags & _SUSPENDS:  # clearing would close the generator
                    with contextlib.suppress(RuntimeError):  # it is still running, on another thread
                        frame.clear()
            pending += [cause for cause in (error.__cause__, error.__context__) if cause is not None]
            pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()

    def enlist(self, unraised: dict[Failure, None]) -> None:
        if self in unraised or self.raised:
            return
        unraised[self] = None
        self._lists.append(unraised)
        if self.raised:  # by another thread, just now
            unraised.pop(self, None)

    def throw(self) -> NoReturn:
        self.raised = True
        for unraised in tuple(self._lists):
            unraised.pop(self, None)
        raise self.error.with_traceback(self._traceback)

    def mention(self, beside: BaseException) -> None:
        """Show it in the notes of another exception, which is being raised in its stead."""
        summary = traceback.format_exception_only(self.error)[0].strip()
        _add_note(beside, f"The launch from {self.line or 'this stream'} failed too, with {summary}")

    def __str__(self) -> str:
        return "".join(traceback.format_exception(type(self.error), self.error, self._traceback))


def _add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(AttributeError, TypeError):  # a frozen dataclass takes none
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)

"""The errors and the warning that users see."""

from __future__ import annotations

from plait.base.source import Line


class PlaitError(Exception):
    """The base of Plait's errors: what went wrong, the user's line, and what to do about it."""

    def __init__(self, problem: str, line: Line | None = None, remedy: str | None = None) -> None:
        super().__init__(problem, line, remedy)
        self.problem, self.line, self.remedy = problem, line, remedy

    def __str__(self) -> str:
        parts = [self.problem, self.line and f"  {self.line.quote()}", self.remedy]
        return "\n".join(part for part in parts if part)


class TraceError(PlaitError):
    """A function does something that a graph cannot express."""


class ShapeError(PlaitError, ValueError):
    """Shapes or dtypes do not fit together, or are not those that a program was compiled for."""


class ScheduleError(PlaitError):
    """A scheduling call would change what a fusion computes."""


class RaceError(PlaitError):
    """A result would depend on when asynchronous work finishes, or on the order of a grid's programs."""


class LaunchError(PlaitError):
    """A stream is used in a way that could hang, or could change a value that a launch owns."""


class DeviceError(PlaitError):
    """A device is unknown or has failed, or tensors that must share one do not."""


class FallbackWarning(UserWarning):
    """A fused function could not be traced, and runs as plain NumPy."""

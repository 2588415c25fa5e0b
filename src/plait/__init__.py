"""Plait runs NumPy functions as fused, vectorised, threaded native code."""

from plait.base.errors import FallbackWarning, PlaitError, ScheduleError, ShapeError, TraceError
from plait.fuse import fuse, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "FallbackWarning",
    "PlaitError",
    "ScheduleError",
    "ShapeError",
    "TraceError",
    "__version__",
    "fuse",
    "set_num_threads",
]

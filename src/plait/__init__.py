"""Plait runs NumPy functions as fused, vectorised, threaded native code."""

from plait.base.errors import FallbackWarning, PlaitError, ScheduleError, ShapeError, TraceError
from plait.capture.spec import Spec
from plait.fuse import fuse
from plait.program import Program
from plait.runtime.threads import set_num_threads

__version__ = "0.1.0"

__all__ = [
    "FallbackWarning",
    "PlaitError",
    "Program",
    "ScheduleError",
    "ShapeError",
    "Spec",
    "TraceError",
    "__version__",
    "fuse",
    "set_num_threads",
]

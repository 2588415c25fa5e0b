"""Plait runs NumPy functions as fused, vectorised, threaded native code."""

from plait.base.errors import (
    DeviceError,
    FallbackWarning,
    LaunchError,
    PlaitError,
    RaceError,
    ScheduleError,
    ShapeError,
    TraceError,
)
from plait.capture.spec import Spec
from plait.fuse import fuse
from plait.hand.fusion import Fusion
from plait.hand.schedule import Schedule
from plait.hand.welford import welford
from plait.program import Program
from plait.runtime.threads import set_num_threads
from plait.schedule.schedule import Stage

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "FallbackWarning",
    "Fusion",
    "LaunchError",
    "PlaitError",
    "Program",
    "RaceError",
    "Schedule",
    "ScheduleError",
    "ShapeError",
    "Spec",
    "Stage",
    "TraceError",
    "__version__",
    "fuse",
    "set_num_threads",
    "welford",
]

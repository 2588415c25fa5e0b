"""Plait runs NumPy functions as fused, vectorised, threaded native code."""

from plait import dynamo as _dynamo
from plait import operations  # noqa: F401 (it gives Tensor and TensorAsync their operators)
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
from plait.formulas import attention
from plait.fuse import fuse
from plait.hand.fusion import Fusion
from plait.hand.schedule import Schedule
from plait.hand.welford import welford
from plait.kernels.kernel import autotune, kernel
from plait.profiling import Profile, profile
from plait.program import Program
from plait.runtime import controller as _controller
from plait.runtime.threads import set_num_threads
from plait.schedule.schedule import Stage
from plait.sim.timeline import Timeline
from plait.simulation import simulate
from plait.streams.op import launch_op, op
from plait.streams.promise import TensorAsync
from plait.streams.stream import Stream
from plait.streams.tensor import Tensor, tensor

__version__ = "0.1.0"

_controller.register()
_dynamo.register()

__all__ = [
    "DeviceError",
    "FallbackWarning",
    "Fusion",
    "LaunchError",
    "PlaitError",
    "Profile",
    "Program",
    "RaceError",
    "Schedule",
    "ScheduleError",
    "ShapeError",
    "Spec",
    "Stage",
    "Stream",
    "Tensor",
    "TensorAsync",
    "Timeline",
    "TraceError",
    "__version__",
    "attention",
    "autotune",
    "fuse",
    "kernel",
    "launch_op",
    "op",
    "profile",
    "set_num_threads",
    "simulate",
    "tensor",
    "welford",
]

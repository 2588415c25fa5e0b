"""`plait.simulate`: run on the "sim" target, and keep what happened."""

from __future__ import annotations

from typing import Any

from plait.hand.schedule import Schedule
from plait.sim.code import recording
from plait.sim.timeline import Timeline
from plait.streams.dispatch import first_promise


def simulate(fn_or_schedule: Any, /, *args: Any, **constants: Any) -> Timeline:
    """Call a fused function, a kernel or a schedule on the "sim" target. A race raises `RaceError`."""
    if isinstance(fn_or_schedule, Schedule):
        function, name = fn_or_schedule.compile(target="sim"), "schedule"
    elif hasattr(fn_or_schedule, "on") and callable(fn_or_schedule):
        function, name = fn_or_schedule.on("sim"), getattr(fn_or_schedule, "__name__", "function")
    else:
        raise TypeError(
            f"simulate takes a fused function, a kernel or a Schedule, but got {fn_or_schedule!r}. "
            "Wrap a NumPy function in plait.fuse."
        )
    if first_promise((args, constants)) is not None:
        raise TypeError("simulate runs here and now, so it takes no TensorAsync. Pass its .result().")
    with recording() as launches:
        result = function(*args, **constants)
    return Timeline(name, result, launches)

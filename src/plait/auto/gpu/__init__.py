"""Schedules a fusion for a GPU, by calling the primitives.

`layout.py` has what is decided for a kernel, and `choose.py` decides it. `nests.py` gives one stage the loops
of a layout, and `heuristics.py` does that for all of them. `loads.py` finds the inputs to cache.
"""

from plait.auto.gpu.heuristics import gpu_schedule

__all__ = ["gpu_schedule"]

"""Runs generated CUDA on the CPU, as unkindly as the PTX manual allows.

The host's C++ compiler builds a kernel against `include/hardware.cuh`, whose primitives call the engine in
`engine/`. That runs each CUDA thread as a fibre, and checks every access.
"""

from plait.emulator.calls import Region
from plait.emulator.counts import Counts, counting
from plait.emulator.launching import launch, launch_source, region_of, run

__all__ = ["Counts", "Region", "counting", "launch", "launch_source", "region_of", "run"]

"""The last steps from vectorised loops to what a target takes, which fusions and tile kernels share."""

from __future__ import annotations

from plait.cpu.target import Target
from plait.cpu.tiles import expand_tiles
from plait.loops.ir import Kernel
from plait.loops.verify import verify_kernel
from plait.tiles.ir import TileKernel
from plait.tiles.lower import lower_tiles


def tile_loops(kernel: TileKernel, target: Target) -> Kernel:
    return for_target(lower_tiles(kernel, target, in_place=not target.simulated), target)


def for_target(kernel: Kernel, target: Target) -> Kernel:
    if not target.simulated:
        kernel = expand_tiles(kernel, target)
    verify_kernel(kernel)
    return kernel

"""Finds the machine code for a kernel of the tile language."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from plait.base import disk
from plait.base.sizes import Size
from plait.compiler.backend import tile_loops
from plait.compiler.kernels import load
from plait.cpu import jit
from plait.cuda.target import Gpu
from plait.graph.ir import Node, Scatter
from plait.library.scatter import scatter_kernel
from plait.loops.ir import Kernel
from plait.runtime.targets import Machine
from plait.sim.code import simulated_code
from plait.tiles.ir import Arange, TileKernel, walk
from plait.tiles.printer import format_tiles


@dataclass(frozen=True)
class TileCode:
    """Code from a cache is lowered only if somebody asks for its text."""

    kernel: TileKernel
    target: Machine
    loaded: jit.Loaded
    lower: Callable[[], Kernel]

    @property
    def loops(self) -> Kernel:
        return self.lower()


def tile_code(kernel: TileKernel, target: Machine) -> TileCode:
    """Its buffers are the kernel's arrays, and its sizes the kernel's."""

    @cache
    def lowered() -> Kernel:
        return tile_loops(kernel, target)

    # The text leaves out the user's lines, which the errors of "sim" and of the emulator quote.
    if not isinstance(target, Gpu) and target.simulated:
        return TileCode(kernel, target, simulated_code(lowered()), lowered)
    steps = walk(kernel.body.steps) if isinstance(target, Gpu) and target.emulated else ()
    lines = [str(step.line) for step in steps if not isinstance(step, Arange)]
    key = disk.key("tiles", format_tiles(kernel), repr(target), *lines)
    return TileCode(kernel, target, load(key, lowered, target), lowered)


def scatter_code(routine: Scatter, arrays: Sequence[Node], target: Machine) -> tuple[Any, tuple[Size, ...]]:
    kernel, sizes = scatter_kernel(routine, arrays)
    return tile_code(kernel, target), sizes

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
from plait.cpu.target import Target
from plait.graph.ir import Node, Scatter
from plait.library.scatter import scatter_kernel
from plait.loops.ir import Kernel
from plait.runtime.targets import Machine
from plait.sim.code import simulated_code
from plait.tiles.ir import TileKernel
from plait.tiles.printer import format_tiles


@dataclass(frozen=True)
class TileCode:
    """Code from a cache is lowered, or even traced, only if somebody asks for its text."""

    target: Machine
    loaded: jit.Loaded
    trace: Callable[[], TileKernel]
    lower: Callable[[], Kernel]

    @property
    def text(self) -> str:
        return format_tiles(self.trace())

    @property
    def loops(self) -> Kernel:
        return self.lower()


def tile_code(kernel: TileKernel, target: Machine) -> TileCode:
    """Its buffers are the kernel's arrays, and its sizes the kernel's."""
    return described_code(format_tiles(kernel), lambda: kernel, target)


def scatter_code(routine: Scatter, arrays: Sequence[Node], target: Machine) -> tuple[Any, tuple[Size, ...]]:
    kernel, sizes = scatter_kernel(routine, arrays)
    return tile_code(kernel, target), sizes


def described_code(description: str, trace: Callable[[], TileKernel], target: Machine) -> TileCode:
    """The same, where equal descriptions mean equal kernels, so that a cache can save the trace too."""
    traced = cache(trace)

    @cache
    def lowered() -> Kernel:
        return tile_loops(traced(), target)

    if isinstance(target, Target) and target.simulated:
        # It is not cached: its errors quote lines, which the description leaves out.
        return TileCode(target, simulated_code(lowered()), traced, lowered)
    return TileCode(
        target, load(disk.key("tiles", description, repr(target)), lowered, target), traced, lowered
    )

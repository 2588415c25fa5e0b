"""From lowered loops to what a target takes: pipelining, the passes, and the target's own lowering."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType

from plait.auto.gpu import gpu_schedule
from plait.auto.heuristics import auto_schedule
from plait.auto.scans import scan_of, scan_schedule
from plait.base.sizes import Shape
from plait.cpu.prefetch import lower_async, spread_prefetches
from plait.cpu.target import Target
from plait.cpu.tiles import expand_tiles
from plait.cuda.backend import prepare
from plait.cuda.target import Gpu
from plait.cuda.tiles import distribute
from plait.graph.ir import Graph, Node
from plait.loops.ir import For, Kernel, walk
from plait.loops.passes import run_passes
from plait.loops.passes.bound import bound_loops
from plait.loops.passes.privatize import privatize_accumulators
from plait.loops.verify import verify_kernel
from plait.pipeline import inline_iterations, run_pipelines
from plait.runtime.targets import Machine
from plait.schedule.lower import lower
from plait.schedule.schedule import Scheduler
from plait.schedule.threads import lower_to_threads
from plait.tiles.ir import TileKernel
from plait.tiles.lower import lower_tiles


def choose_schedule(fusion: Graph, target: Machine) -> Scheduler:
    if (scan := scan_of(fusion)) is not None:
        return scan_schedule(fusion, scan, target)
    if isinstance(target, Gpu):
        return gpu_schedule(fusion, target)
    return auto_schedule(fusion, target)


def tile_loops(kernel: TileKernel, target: Machine) -> Kernel:
    if isinstance(target, Gpu):
        return prepare(distribute(run_pipelines(lower_tiles(kernel, target, in_place=False))), target)
    loops = lower_tiles(kernel, target, in_place=not target.simulated)
    return _for_target(loops, target, lambda k: k if target.simulated else expand_tiles(k, target))


def fusion_loops(
    schedule: Scheduler, target: Machine, strides: Mapping[Node, Shape] = MappingProxyType({})
) -> Kernel:
    """`strides` take the place of some inputs' own."""
    if isinstance(target, Gpu):
        return prepare(lower_to_threads(schedule.flow, strides), target)
    kernel = lower(schedule.flow, strides)
    if not any(isinstance(s, For) and s.pipeline for s in walk(kernel.body)):
        kernel = run_passes(kernel)
        verify_kernel(kernel)
        return kernel
    # The first passes come early, so that the pipeline of a partial tile has that tile's trip count.
    kernel = replace(kernel, body=bound_loops(privatize_accumulators(kernel.body)))
    return _for_target(kernel, target, run_passes)


def _for_target(kernel: Kernel, target: Target, shape_loops: Callable[[Kernel], Kernel]) -> Kernel:
    kernel = run_pipelines(kernel)
    if target.simulated:
        kernel = shape_loops(inline_iterations(kernel))
    else:
        kernel = spread_prefetches(shape_loops(lower_async(kernel, target)), target)
    verify_kernel(kernel)
    return kernel

"""From lowered loops to what a back end takes: every pass, in order, with the reason for its place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from plait.loops.ir import Block, Kernel
from plait.loops.passes.bound import bound_loops
from plait.loops.passes.folds import expand_folds
from plait.loops.passes.interleave import interleave_accesses
from plait.loops.passes.privatize import privatize_accumulators
from plait.loops.passes.unroll import unroll
from plait.loops.passes.unswitch import unswitch
from plait.loops.passes.vectorize import vectorize

PASSES: tuple[Callable[[Block], Block], ...] = (
    privatize_accumulators,  # first: it adds statements that no predicate may cover
    bound_loops,  # predicates become trip counts, which the next pass tests
    unswitch,  # full tiles get constant trip counts, which the next two need
    vectorize,  # before unrolling, so that each body is widened once
    unroll,
    expand_folds,  # after unrolling, which would bind its variables twice
    interleave_accesses,  # last: it looks for neighbours among unrolled vector accesses
)


def run_passes(kernel: Kernel) -> Kernel:
    for apply in PASSES:
        kernel = replace(kernel, body=apply(kernel.body))
    return kernel

"""Asynchronous statements on a CPU, where the memory system is the engine.

`lower_async` runs on the output of pipelining, while copies are whole. It leaves an `Issue` that holds only
prefetches at the top of each loop, and `spread_prefetches` deals these out once all loops have their shape.
A kernel that is left without any prefetch gets those of `prefetch_runs`, as its code is written.
"""

from plait.cpu.prefetch.issues import lower_async
from plait.cpu.prefetch.runs import prefetch_runs
from plait.cpu.prefetch.spreading import spread_prefetches

__all__ = ["lower_async", "prefetch_runs", "spread_prefetches"]

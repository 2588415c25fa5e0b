"""Asynchronous statements on a CPU, where the memory system is the engine.

`lower_async` runs on the output of pipelining, while copies are whole. It leaves an `Issue` that holds only
prefetches at the top of each loop, and `spread_prefetches` deals these out once all loops have their shape.
"""

from plait.cpu.prefetch.issues import lower_async
from plait.cpu.prefetch.spreading import spread_prefetches

__all__ = ["lower_async", "spread_prefetches"]

"""From a graph to a plan of compiled kernels, through the caches."""

from plait.compiler.compiled import Compiled, compile_graph, compile_schedule
from plait.compiler.generated import Kernel
from plait.compiler.kernels import clear_memory, counts

__all__ = ["Compiled", "Kernel", "clear_memory", "compile_graph", "compile_schedule", "counts"]

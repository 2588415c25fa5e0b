"""The tile language, for the functions that `plait.kernel` decorates. Import it as `pl`."""

from plait.lang import indexing  # noqa: F401 (it gives tiles their run-time indices)
from plait.lang.asynchronous import async_commit, async_scope, async_wait, stage
from plait.lang.control import cond, for_loop, while_loop
from plait.lang.memory import Buffer, alloc, atomic_add, gather, load, scatter, store
from plait.lang.values import arange, cdiv, constant, dot, num_programs, program_id
from plait.lang.vector import Vector

__all__ = [
    "Buffer",
    "Vector",
    "alloc",
    "arange",
    "async_commit",
    "async_scope",
    "async_wait",
    "atomic_add",
    "cdiv",
    "cond",
    "constant",
    "dot",
    "for_loop",
    "gather",
    "load",
    "num_programs",
    "program_id",
    "scatter",
    "stage",
    "store",
    "while_loop",
]

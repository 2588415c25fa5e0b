"""Pipelining across rows: the next rows are loaded while this one is worked on.

A kernel that goes over each row several times leaves the memory idle in all passes but the first, and the
hardware's prefetchers cannot know what comes next.
"""

from __future__ import annotations

from plait.auto.anchors import elements
from plait.auto.groups import ENOUGH_TASKS, Group, volume
from plait.auto.tiling import CACHE_BYTES, Tiling
from plait.base.sizes import dense_strides
from plait.graph.ir import Graph, Input, Node
from plait.schedule.schedule import Scheduler, Stage

ROWS = 4  # of one task, whose last tick prefetches past its end: there the thread's next task begins
_SHORTEST_ROW = 512  # bytes. The pauses between shorter ones are too brief to stop the hardware
_LEAST_BYTES = 2 << 20  # less is likely to be in the nearer caches


def rows_to_load_ahead(fusion: Graph, group: Group, tiling: Tiling) -> list[Node]:
    """The inputs of which each shared iteration reads a contiguous row of its own."""
    rows, length = volume(group.shared), volume(group.private[group.largest.node])
    if not tiling.outer or group.vector is not None or group.passes < 2 or rows < ROWS * ENOUGH_TASKS:
        return []
    inputs = [node for node in fusion.inputs if _has_rows(node, rows, length) and node not in group.tables]
    row_bytes = sum(length * node.dtype.itemsize for node in inputs)
    fits = _SHORTEST_ROW <= row_bytes <= CACHE_BYTES // 2
    return inputs if fits and rows * row_bytes >= _LEAST_BYTES else []


def _has_rows(node: Node, rows: int, length: int) -> bool:
    assert isinstance(node.op, Input)
    axes = [(n, stride) for n, stride in zip(node.shape, node.op.strides, strict=True) if n != 1]
    shape, strides = tuple(n for n, _ in axes), tuple(stride for _, stride in axes)
    cut = next((k for k in range(len(shape)) if elements(shape[k:]) == length), 0)
    return elements(shape[:cut]) == rows and 0 not in strides and strides[cut:] == dense_strides(shape[cut:])


def load_ahead(s: Scheduler, cache: Stage, position: int, lanes: int, *, is_row: bool) -> None:
    """Make a cache a circular buffer at `position`, or do without it if its consumers' loops forbid that."""
    with s.attempt():
        cache.compute_at(cache.consumers[0], position).circular_buffer(2)
        for _ in cache.axes[position + 1 :] if is_row else ():  # padding must not break a row up
            cache.merge(position)
        if all(axis.kind != "vector" for axis in cache.axes):
            cache.split(-1, lanes).parallelize(-1, "vector")
        return
    cache.recompute()

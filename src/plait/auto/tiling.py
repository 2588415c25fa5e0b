"""The decisions for one kernel on a CPU: vector widths, tiles, and which loops go to the threads."""

from __future__ import annotations

from dataclasses import dataclass

from plait.auto.anchors import SMALL
from plait.auto.groups import SHORT, Group, Run, volume
from plait.auto.segment import ENOUGH_TASKS
from plait.cpu.target import Target

CACHE_BYTES = 1 << 19  # what a core can count on keeping between two passes
_WIDE_TILE = 1024  # columns: enough of each row for the hardware to prefetch along it
_TALL = 2048  # rows: more cannot be walked down in narrow tiles without missing the TLB
_LIGHT = 40  # the cost up to which a body is cheap enough to repeat


@dataclass(frozen=True, slots=True)
class Tiling:
    native: int  # lanes in a register
    widest: int  # lanes in a vector of several registers, whose chains of instructions overlap
    tile: int  # elements of the shared vector loop that the members finish together; 0 for one vector
    transposed: Run | None  # a shared loop along which an input is contiguous, though vectors are not
    outer: bool  # threads share the shared loops, rather than each member's own
    unroll: bool  # short loops are worth writing out

    def lanes(self, run: Run) -> int:
        if self.transposed is not None:
            return self.native
        return min(self.widest, max(self.native, 1 << (run.length - 1).bit_length()))


def choose_tiling(group: Group, target: Target) -> Tiling:
    itemsize = max(node.dtype.itemsize for member in group.members.values() for node in member.cone)
    native = min(target.vector_bytes // itemsize, 32)
    size, vector = group.largest.size, group.vector
    own = volume(group.private[group.largest.node])
    across_short_rows = vector is not None and vector.distance > 0.9 and own > 1
    widest = native * (1 if group.cost > 200 else 2 if group.cost > _LIGHT or across_short_rows else 4)
    tasks = volume(run for run in group.shared if run is not vector)
    tile = 0
    if vector is not None:
        if own > 2 * SHORT and _streams(group):
            fitting = [
                columns
                for columns in (_WIDE_TILE, 256, widest)
                if tasks * vector.length >= ENOUGH_TASKS * columns
                and (group.passes < 2 or own * columns * itemsize <= CACHE_BYTES)
            ]
            tile = fitting[0] if fitting and own <= _TALL else _WIDE_TILE
        tasks *= -(-vector.length // (tile or widest))
    transposed = _transposed(group)
    unroll = size > SMALL // 8 and (group.cost <= _LIGHT or transposed is None)
    return Tiling(native, widest, tile, transposed, tasks >= ENOUGH_TASKS or own <= SMALL // 8, unroll)


def _streams(group: Group) -> bool:
    """Whether the largest member walks through an array of its own size, rather than reusing small ones."""
    largest = group.largest
    return any(access.weight >= largest.size for access in group.accesses[largest.node])


def _transposed(group: Group) -> Run | None:
    vector = group.vector
    if vector is None or any(group.private.values()) or vector.length <= SHORT:
        return None
    for node, accesses in group.accesses.items():
        for access in accesses:
            if access.weight >= group.largest.size and access.stride(vector.factors(node)[-1]) not in (
                0,
                1,
                -1,
            ):
                for run in group.shared:
                    if run.length > SHORT and access.stride(run.factors(node)[-1]) == 1:
                        return run
    return None

"""Gives each shared and global buffer its bytes. Shared ones that are never needed together share them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from plait.base.sizes import Size, at_most, cdiv
from plait.cuda.ir import ThreadProgram, block_symbol, fits_registers, thread_symbol
from plait.cuda.module import COUNTER_BYTES
from plait.loops.expr import Buffer
from plait.loops.ir import Allocate, Block, For, Issue, Statement, map_blocks, state_parts, walk, written
from plait.loops.lifetimes import lifetimes
from plait.loops.substitute import relocate
from plait.pipeline.rings import Ring

_ALIGNMENT = 128  # bytes: a row of the banks
_LARGEST_FRAME = 4 << 10  # bytes. The driver reserves local memory for every thread that could be resident
_PLENTY = 16 << 10  # bytes of shared memory, up to which sharing is not worth the barriers that it costs


@dataclass(frozen=True)
class Placement:
    offsets: dict[Buffer, Size]
    shared_bytes: Size
    workspace_bytes: Size

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        if a is b or not a.memory == b.memory == "shared":
            return a is b
        return not any(at_most(self.offsets[x] + _bytes(x), self.offsets[y]) for x, y in ((a, b), (b, a)))


def _bytes(buffer: Buffer) -> Size:
    return cdiv((buffer.size or 0) * buffer.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT


def _allocations(body: Block, memory: str) -> list[Buffer]:
    found = (b for s in walk(body) if isinstance(s, Allocate) for b in s.buffers if b.memory == memory)
    return list(dict.fromkeys(found))


def evict_locals(program: ThreadProgram) -> ThreadProgram:
    """Moves the local buffers that a thread's stack frame should not hold to slices of the workspace."""
    body = program.kernel.body
    thread = block_symbol(program.blocks).size * program.threads + thread_symbol(program.threads).size
    places: dict[Buffer, tuple[Buffer, Size]] = {}
    room, parts = _LARGEST_FRAME, state_parts(body)
    vectors = [s for s in walk(body) if isinstance(s, For) and s.kind == "vector"]
    lanes = {b: loop.var.limit or 1 for loop in vectors for b in _allocations(loop.body, "local")}
    for state in dict.fromkeys(parts.get(buffer, (buffer,)) for buffer in _allocations(body, "local")):
        widened = [replace(b, size=(b.size or 0) * lanes.get(b, 1)) for b in state]
        needed = sum((b.size or 0) * b.dtype.itemsize for b in widened if not fits_registers(b))
        if isinstance(needed, int) and needed <= room:
            room -= needed
            continue
        for buffer in state:
            size = buffer.size or 0
            whole = size * program.threads * program.blocks
            places[buffer] = Buffer(buffer.name, buffer.dtype, "global", whole), thread * size
    if not places:
        return program

    def without_lanes(statement: Statement) -> Statement:
        """A thread has one slice, so the iterations of a vector loop that each need it must take turns."""
        match statement:
            case For(kind="vector") if places.keys() & set(_allocations(statement.body, "local")):
                return replace(statement, kind="unroll")
        return map_blocks(statement, lambda block: tuple(map(without_lanes, block)))

    moved = tuple(buffer for buffer, _ in places.values())
    body = relocate(tuple(map(without_lanes, body)), places)
    kernel = replace(program.kernel, body=(Allocate(moved, body),))
    return replace(program, kernel=kernel, scopes={**program.scopes, **dict.fromkeys(moved, "thread")})


def place(body: Block) -> Placement:
    shared = _allocations(body, "shared")
    fixed = {buffer: size for buffer in shared if isinstance(size := _bytes(buffer), int)}
    lives = lifetimes(body) if sum(fixed.values()) > _PLENTY else {}
    # A copy may land after the last statement that names its buffer.
    issued = {b for s in walk(body) if isinstance(s, Issue) for t in walk(s.body) for b in written(t)}
    last_wait = max((life.stop for life in lives.values()), default=0) + 1
    for buffer in issued & lives.keys():
        if not isinstance(buffer, Ring):  # whose pipeline ends with a wait
            lives[buffer] = range(lives[buffer].start, last_wait)
    starts: dict[Buffer, int] = {}
    for buffer in sorted(fixed, key=lambda buffer: -fixed[buffer]):
        start = 0
        for other in sorted(starts, key=starts.__getitem__):
            ours, theirs = lives.get(buffer), lives.get(other)
            apart = ours and theirs and (ours.stop <= theirs.start or theirs.stop <= ours.start)
            if not apart and starts[other] < start + fixed[buffer]:
                start = max(start, starts[other] + fixed[other])
        starts[buffer] = start
    offsets: dict[Buffer, Size] = {buffer: starts[buffer] for buffer in fixed}
    ends: dict[str, Size] = {"shared": max((starts[b] + fixed[b] for b in fixed), default=0), "global": 0}
    for buffer in [*[b for b in shared if b not in fixed], *_allocations(body, "global")]:
        offsets[buffer] = ends[buffer.memory] + COUNTER_BYTES * (buffer.memory == "global")
        ends[buffer.memory] += _bytes(buffer)
    return Placement(offsets, ends["shared"], ends["global"] and ends["global"] + COUNTER_BYTES)

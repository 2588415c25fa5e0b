"""Where a kernel's scratch buffers live: on the stack, or in the workspace that the caller passes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from plait.base.sizes import Size, cdiv, maximum
from plait.cpu.target import LINE
from plait.loops.expr import Buffer
from plait.loops.ir import Allocate, Block, For, If, Nested, Statement, is_block, walk
from plait.loops.lifetimes import share_memory

_STACK_BUFFER_BYTES = 16 << 10
_STACK_BYTES = 64 << 10
_UNSHARED_BYTES = 4 << 20  # up to here, the search for buffers that can share memory is not worth its time
_WORKER_GAP = 4096  # hardware prefetchers run on to the end of a page, and would take a neighbour's lines

Scratch: TypeAlias = tuple[Buffer, bool]
"""A buffer, and whether it is allocated inside a block loop, which gives each worker a copy."""


@dataclass(frozen=True)
class Storage:
    """The workspace holds `shared_bytes`, and then `worker_bytes` for each worker.

    `offsets` count from the start of either part. `stack` has the size in bytes of every other buffer.
    A buffer in `hosts` lies in the memory of another, at times when that one does not need it.
    """

    stack: dict[Scratch, int]
    offsets: dict[Scratch, Size]
    shared_bytes: Size
    worker_bytes: Size
    hosts: dict[Buffer, Buffer]


def is_block_loop(statement: Statement) -> bool:
    return isinstance(statement, For) and is_block(statement.kind)


def plan_storage(body: Block) -> Storage:
    sizes: dict[Scratch, Size] = {}
    seen_by_workers: set[Scratch] = set()
    for allocate, inside in _allocations(body, False):
        for buffer in allocate.buffers:
            assert buffer.size is not None
            sizes[buffer, inside] = maximum(buffer.size, 0) * buffer.dtype.itemsize
        if not inside and any(map(is_block_loop, walk(allocate.body))):
            seen_by_workers.update((buffer, inside) for buffer in allocate.buffers)

    stack: dict[Scratch, int] = {}
    fixed = {key: size for key, size in sizes.items() if isinstance(size, int) and key not in seen_by_workers}
    room = _STACK_BYTES
    for key in sorted(fixed, key=lambda key: fixed[key]):  # accumulators first: they become registers
        room -= -(-fixed[key] // LINE) * LINE
        if fixed[key] <= _STACK_BUFFER_BYTES and room >= 0:
            stack[key] = fixed[key]

    private = {key[0]: size for key, size in fixed.items() if key[1] and key not in stack}
    hosts = share_memory(body, private) if sum(private.values()) > _UNSHARED_BYTES else {}
    guests = {(guest, True): (host, True) for guest, host in hosts.items()}
    offsets: dict[Scratch, Size] = {}
    ends: list[Size] = [0, 0]
    for key, size in sizes.items():
        if key not in stack and key not in guests:
            offsets[key] = ends[key[1]]
            ends[key[1]] += cdiv(size, LINE) * LINE
    offsets |= {guest: offsets[host] for guest, host in guests.items()}
    return Storage(stack, offsets, ends[0], 0 if ends[1] == 0 else ends[1] + _WORKER_GAP, hosts)


def _allocations(block: Block, inside: bool) -> Iterator[tuple[Allocate, bool]]:
    for statement in block:
        if isinstance(statement, Allocate):
            yield statement, inside
        if isinstance(statement, Nested):
            yield from _allocations(statement.body, inside or is_block_loop(statement))
        if isinstance(statement, If):
            yield from _allocations(statement.otherwise, inside)

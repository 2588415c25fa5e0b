"""From a thread program to a device kernel: every step, in order, with the reason for its place."""

from __future__ import annotations

from dataclasses import replace

from plait.base.errors import ScheduleError
from plait.base.sizes import bounds
from plait.cuda.banks import choose_swizzles
from plait.cuda.barriers import insert_barriers
from plait.cuda.ir import DeviceKernel, ThreadProgram, block_symbol, thread_symbol
from plait.cuda.module import COUNTER_BYTES, check_resources
from plait.cuda.placement import evict_locals, place
from plait.cuda.queues import map_queues
from plait.cuda.target import Gpu
from plait.loops.expr import Intrinsic, subexpressions
from plait.loops.ir import (
    Accumulate,
    Allocate,
    Barrier,
    Block,
    For,
    If,
    Kernel,
    Statement,
    Store,
    expressions,
    map_blocks,
    walk,
)
from plait.loops.passes.bound import bound_loops
from plait.loops.passes.folds import expand_folds
from plait.loops.passes.unswitch import unswitch
from plait.loops.passes.vectorize import vectorize
from plait.loops.verify import verify_kernel


def prepare(program: ThreadProgram, gpu: Gpu) -> DeviceKernel:
    """Raises `ScheduleError` if the GPU has not the resources, whatever the run-time sizes are."""
    program = evict_locals(program)
    kernel, threads, blocks = program.kernel, program.threads, program.blocks
    body = map_queues(kernel.body, program.writes_once)  # first: a copy that is in flight keeps its memory
    placement = place(body)  # before the barriers: buffers that share memory need them too
    body = insert_barriers(replace(program, kernel=replace(kernel, body=body)), placement.overlap)
    body = bound_loops(body)  # after the barriers: no predicate is lifted past one
    body = expand_folds(vectorize(_unswitch(_unroll_mixed_vectors(body))))
    verify_kernel(Kernel(kernel.buffers, (*kernel.sizes, thread_symbol(threads), block_symbol(blocks)), body))

    cooperative = any(isinstance(s, Barrier) and s.grid for s in walk(body))
    least = [int(max(bounds(size)[0], 1)) for size in (blocks, threads, placement.shared_bytes)]
    check_resources(least[0], least[1], least[2], cooperative, gpu, ScheduleError)
    resident = -(-least[0] // gpu.processors) if cooperative else 1
    return DeviceKernel(
        kernel.buffers,
        kernel.sizes,
        body,
        threads=threads,
        blocks=blocks,
        blocks_per_processor=resident,
        offsets=placement.offsets,
        swizzles=choose_swizzles(body, thread_symbol(threads)),
        shared_bytes=placement.shared_bytes,
        workspace_bytes=placement.workspace_bytes or COUNTER_BYTES * cooperative,
        cooperative=cooperative,
    )


def _is_collective(statement: Statement) -> bool:
    return any(
        isinstance(s, Barrier) or any(isinstance(e, Intrinsic) for e in subexpressions(*expressions(s)))
        for s in walk((statement,))
    )


def _unswitch(block: Block) -> Block:
    """Threads may disagree on whether their tile is full, so nothing that they do together is tested."""
    result: list[Statement] = []
    for statement in block:
        if _is_collective(statement):
            result.append(map_blocks(statement, _unswitch))
        else:
            result += unswitch((statement,))
    return tuple(result)


def _unroll_mixed_vectors(block: Block) -> Block:
    """Only arithmetic and plain accesses have lanes."""

    def is_plain(s: Statement) -> bool:
        private = isinstance(s, Allocate) and all(buffer.memory == "local" for buffer in s.buffers)
        return private or isinstance(s, For | If | Store | Accumulate)

    def visit(s: Statement) -> Statement:
        if isinstance(s, For) and s.kind == "vector":
            plain = all(map(is_plain, walk(s.body))) and not _is_collective(s)
            return s if plain else visit(replace(s, kind="unroll"))
        return map_blocks(s, _unroll_mixed_vectors)

    return tuple(map(visit, block))

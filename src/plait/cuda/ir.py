"""A thread program: the loop IR as one GPU thread runs it. Schedules and tiles are both lowered to this.

It has no block or thread loops. Two symbols say which thread it is, and a buffer's memory says who sees it:

| memory | one for each | |
|---|---|---|
| "local" | thread | in registers if its indices are constant after unrolling |
| "shared" | block | the same memory in every iteration of the loops around its `Allocate` |
| "global" | launch | likewise |

It has no barriers yet. So that any statement can get one, a loop's trip count is the same in all threads,
and a test that depends on the thread or the block has only `Store`s, `Accumulate`s and `Let`s under it,
which do not depend on each other through memory that is not local. The passes lift such tests afterwards.
An `Intrinsic` is evaluated by all threads of a warp together, so none lies under such a test.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from plait.base.sizes import Size, Symbol, at_most
from plait.cuda.target import MOST_REGISTERS
from plait.loops.expr import Buffer
from plait.loops.ir import Allocate, Kernel

Scope: TypeAlias = Literal["thread", "block", "grid"]


@dataclass(frozen=True, slots=True)
class Parallel(Allocate):
    """No thread touches in here what another one writes in here, so it gets no barrier, whatever it tests."""


@dataclass(frozen=True, slots=True)
class Swizzle:
    """Element `i` lies at `i ^ ((i >> shift & mask) * chunk)`, where a chunk has the elements of 16 bytes."""

    shift: int
    mask: int


@dataclass(frozen=True)
class ThreadProgram:
    """`scopes` say among whom a buffer's elements pass, if that is not a block for shared memory and
    outputs, or the grid for global memory.

    If it `writes_once`, no element is written twice in the life of its buffer.
    """

    kernel: Kernel
    threads: Size
    blocks: Size
    writes_once: bool
    scopes: Mapping[Buffer, Scope] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceKernel(Kernel):
    """A thread program after the passes, with its barriers, and with each buffer's first byte in `offsets`.

    Only the operations that may be `cp.async` are still an `Issue`.
    """

    threads: Size
    blocks: Size
    blocks_per_processor: int  # that must fit in its registers
    offsets: Mapping[Buffer, Size]
    swizzles: Mapping[Buffer, Swizzle]
    shared_bytes: Size
    workspace_bytes: Size
    cooperative: bool


def fits_registers(buffer: Buffer) -> bool:
    return buffer.memory == "local" and at_most(
        (buffer.size or 0) * buffer.dtype.itemsize, 4 * MOST_REGISTERS
    )


def thread_symbol(threads: Size) -> Symbol:
    return Symbol("thread", 0, threads)


def block_symbol(blocks: Size) -> Symbol:
    return Symbol("block", 0, blocks)

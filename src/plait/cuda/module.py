"""A generated kernel as data: its source, and what a launcher must know. Both launchers take this.

The entry is `extern "C" __global__ void kernel(pointers..., long long sizes..., unsigned char* workspace)`,
on a one-dimensional grid of one-dimensional blocks, with dynamic shared memory. The workspace is aligned to
256 bytes, and for a cooperative kernel its first `COUNTER_BYTES` are zero.

The source assumes some *facts*: that indices fit in 32 bits, and that an array's vectors are aligned. Each
is a bit, and a launch for which some do not hold needs the *variant* that is compiled with those bits in the
macro `PLAIT_UNMET`. All variants give the same results.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from plait.base.errors import DeviceError, PlaitError
from plait.base.sizes import Apply, Atom, Poly, Size, Symbol, evaluate, terms
from plait.cuda.target import MOST_BLOCKS, MOST_THREADS, Gpu

ENTRY = "kernel"
INCLUDE = Path(__file__).parent / "include"
"""`plait.cuh`, which the source includes, and `hardware.cuh`, for which the emulator has its own."""
COUNTER_BYTES = 256
NARROW_INDICES = 1  # the bit of the first fact


class Fact(NamedTuple):
    """It holds if each size is a multiple of its number, and the address of `pointer` one of `alignment`."""

    bit: int
    pointer: int | None
    alignment: int
    multiples: tuple[tuple[Size, int], ...]


class Configuration(NamedTuple):
    """One launch in plain numbers. With no blocks or no threads there is nothing to launch."""

    blocks: int
    threads: int
    shared_bytes: int
    workspace_bytes: int
    unmet: int  # by the sizes
    alignments: tuple[tuple[int, int, int], ...]  # a pointer, what it should be a multiple of, and the bit

    def variant(self, addresses: Sequence[int]) -> int:
        unmet = self.unmet
        for pointer, alignment, bit in self.alignments:
            if addresses[pointer] % alignment:
                unmet |= bit
        return unmet


@dataclass(frozen=True)
class Module:
    """No index exceeds the greatest of `reach`, with each symbol taken by its magnitude."""

    source: str
    pointers: int
    sizes: tuple[Symbol, ...]
    blocks: Size
    threads: Size
    shared_bytes: Size = 0
    workspace_bytes: Size = 0
    cooperative: bool = False
    facts: tuple[Fact, ...] = ()
    reach: tuple[Size, ...] = ()

    def configure(self, sizes: Sequence[int], gpu: Gpu) -> Configuration:
        """Raises `DeviceError` if the GPU has not the resources."""
        values = dict(zip(self.sizes, sizes, strict=True))
        blocks, threads, shared, workspace = (
            max(evaluate(size, values), 0)
            for size in (self.blocks, self.threads, self.shared_bytes, self.workspace_bytes)
        )
        if blocks and threads:
            check_resources(blocks, threads, shared, self.cooperative, gpu, DeviceError)
        magnitudes = {symbol: abs(value) for symbol, value in values.items()}
        unmet = NARROW_INDICES * any(evaluate(size, magnitudes) >= 2**31 for size in self.reach)
        for fact in self.facts:
            if any(evaluate(size, values) % number for size, number in fact.multiples):
                unmet |= fact.bit
        alignments = tuple((f.pointer, f.alignment, f.bit) for f in self.facts if f.pointer is not None)
        return Configuration(blocks, threads, shared, workspace, unmet, alignments)

    def to_bytes(self) -> bytes:
        def spell(size: Size) -> Any:
            return [[c, *map(atom, monomial)] for monomial, c in terms(size).items()]

        def atom(of: Atom) -> Any:
            return (
                self.sizes.index(of) if isinstance(of, Symbol) else [of.op, spell(of.left), spell(of.right)]
            )

        launch = [spell(n) for n in (self.blocks, self.threads, self.shared_bytes, self.workspace_bytes)]
        facts = [[*fact[:3], [[spell(size), n] for size, n in fact.multiples]] for fact in self.facts]
        reach = [spell(size) for size in self.reach]
        parts = [self.source, self.pointers, len(self.sizes), launch, self.cooperative, facts, reach]
        return json.dumps(parts).encode()

    @staticmethod
    def from_bytes(data: bytes) -> Module:
        source, pointers, count, launch, cooperative, facts, reach = json.loads(data)
        sizes = tuple(Symbol(f"size{k}", None) for k in range(count))

        def read(spelled: Any) -> Size:
            total: Size = 0
            for c, *atoms in spelled:
                for of in atoms:
                    c *= Poly(
                        {(sizes[of] if type(of) is int else Apply(of[0], read(of[1]), read(of[2])),): 1}
                    )
                total += c
            return total

        blocks, threads, shared, workspace = map(read, launch)
        found = tuple(Fact(a, b, c, tuple((read(size), n) for size, n in rest)) for a, b, c, rest in facts)
        reach = tuple(map(read, reach))
        return Module(source, pointers, sizes, blocks, threads, shared, workspace, cooperative, found, reach)


def check_resources(
    blocks: int, threads: int, shared_bytes: int, cooperative: bool, gpu: Gpu, error: type[PlaitError]
) -> None:
    if threads > MOST_THREADS:
        raise error(
            f"a block would have {threads:,} threads, but a GPU allows {MOST_THREADS:,}",
            remedy="Split the thread axes so that their extents multiply to no more; leave the rest serial.",
        )
    if shared_bytes > gpu.shared_per_block:
        raise error(
            f"a block needs {shared_bytes:,} bytes of shared memory, but sm_{gpu.arch} allows "
            f"{gpu.shared_per_block:,}",
            remedy="Use smaller tiles or fewer stages; in a schedule, inline the shared stages further.",
        )
    if blocks > MOST_BLOCKS:
        raise error(
            f"the grid would have {blocks:,} blocks, but a GPU allows {MOST_BLOCKS:,}",
            remedy="Give each block more work.",
        )
    if cooperative and blocks > (most := gpu.resident_blocks(threads, shared_bytes)):
        raise error(
            f"{blocks:,} blocks of {threads} threads wait for each other, but only {most:,} can run at once",
            remedy="Split the block axis with inner=False by a number of blocks, and leave the rest serial.",
        )

"""An explicit description of the GPU that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass, replace

WARP = 32
WIDEST_ACCESS = 16  # bytes
MOST_THREADS = 1024  # of a block
MOST_BLOCKS = 2**31 - 1
MOST_REGISTERS = 255  # of a thread
RESERVED_SHARED = 1024  # bytes that the system takes for each resident block


@dataclass(frozen=True)
class Gpu:
    """`name` is the target's, and `arch` the compute capability, such as 80. Code for an `emulated` one is
    the same, and runs on the CPU.
    """

    name: str
    arch: int
    processors: int  # streaming multiprocessors
    threads_per_processor: int
    blocks_per_processor: int
    registers_per_processor: int
    shared_per_processor: int  # bytes
    shared_per_block: int  # bytes, for a kernel that asks for the most
    l2_bytes: int
    emulated: bool = False

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """How many blocks can run at once, if their registers allow it."""
        each = min(
            self.blocks_per_processor,
            self.threads_per_processor // (-(-threads // WARP) * WARP),
            self.shared_per_processor // (shared_bytes + RESERVED_SHARED),
        )
        return each * self.processors


# An A100 and an H100 SXM.
SM80 = Gpu("cuda-sm80", 80, 108, 2048, 32, 65536, 164 << 10, 163 << 10, 40 << 20)
SM90 = Gpu("cuda-sm90", 90, 132, 2048, 32, 65536, 228 << 10, 227 << 10, 50 << 20)
EMULATED = replace(SM80, name="cuda-emu", emulated=True)

"""Additions to memory that other threads may add to at the same time."""

from __future__ import annotations

from plait.base.dtypes import BOOL, F32, FLOATS, HALVES, DType
from plait.cpu.builder import ELEMENTS, Builder, Value
from plait.cpu.casts import cast


def atomic_add(b: Builder, pointer: Value, x: Value, dtype: DType) -> None:
    b.work += 20  # a locked instruction takes about as long as this many others
    if dtype not in HALVES:
        op = "or" if dtype == BOOL else "fadd" if dtype in FLOATS else "add"
        x = b.convert("zext", x, "i8") if dtype == BOOL else x
        b.pinned(x.element, 1, f"atomicrmw {op} {pointer}, {x} monotonic")
        return
    bits = ELEMENTS[dtype]
    with b.repeat() as go_on_if:
        old = b.pinned(bits, 1, f"load atomic {bits}, {pointer} monotonic, align 2")
        total = b.binary("fadd", cast(b, old, dtype, F32), cast(b, x, dtype, F32))
        new = cast(b, total, F32, dtype)
        pair = b.pinned(bits, 1, f"cmpxchg {pointer}, {old}, {new} monotonic monotonic")
        go_on_if(b.invert(b.pinned("i1", 1, f"extractvalue {{{bits}, i1}} {pair.name}, 1")))

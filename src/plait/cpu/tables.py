"""Look-ups in constant tables: by permuting registers if the table fits in a few, else from memory."""

from __future__ import annotations

from plait.base.dtypes import BOOL, I32, I64, U8, DType
from plait.cpu.builder import BYTES, Builder, Value, constant, integers, vector
from plait.cpu.casts import cast
from plait.cpu.memory import Access, Memory
from plait.loops.expr import Lookup

_MOST_PERMUTES = 4  # with more, and the blends between them, a gather is as fast


def lookup(b: Builder, memory: Memory, expr: Lookup, at: Value) -> Value:
    stored, index_dtype = U8 if expr.dtype == BOOL else expr.dtype, expr.args[0].dtype
    entries = [constant(entry, stored) for entry in expr.table]
    result = _permute(b, entries, at, index_dtype) or _from_memory(b, memory, entries, at, index_dtype)
    return cast(b, result, stored, expr.dtype)


def _from_memory(b: Builder, memory: Memory, entries: list[Value], at: Value, index_dtype: DType) -> Value:
    element = entries[0].element
    array = f"[{len(entries)} x {element}] [{', '.join(map(str, entries))}]"
    name = b.module.once(
        array, "table", lambda name: b.module.add(f"{name} = private constant {array}, align 64")
    )
    at = cast(b, at, index_dtype, I64 if index_dtype.itemsize == 8 else I32)
    table = Value("ptr", 1, name)
    if at.lanes == 1:
        return memory.load(Access(b.offset(table, element, at), element, 1, 1, None, "", None))
    return memory.load(Access(table, element, at.lanes, at, None, "", None))


def _permute(b: Builder, entries: list[Value], at: Value, index_dtype: DType) -> Value | None:
    element = entries[0].element
    size = BYTES[element]
    if at.lanes == 1 or size < 4:
        return None
    if b.target.has("avx512f"):
        width, registers, permute = 64 // size, 1 if len(entries) * size <= 64 else 2, _avx512
    elif b.target.has("avx2"):
        width, registers, permute = 32 // size, 1, _avx2
    elif not b.target.is_x86:
        width, registers, permute = 16 // size, min(4, -(-len(entries) * size // 16)), _neon
    else:
        return None
    reach = width * registers
    if len(entries) > reach * (_MOST_PERMUTES if b.target.is_x86 else 1):
        return None
    entries = entries + entries[-1:] * (-len(entries) % reach)
    rows = [vector(entries[first : first + width]) for first in range(0, len(entries), width)]

    def one_register(part: Value) -> Value:
        result = permute(b, rows[:registers], part)
        for first in range(registers, len(rows), registers):
            later = b.binary("icmp sge", part, first * width)
            result = b.select(later, permute(b, rows[first : first + registers], part), result)
        return result

    return b.by_register(width, one_register, cast(b, at, index_dtype, I64 if size == 8 else I32))


def _avx512(b: Builder, rows: list[Value], at: Value) -> Value:
    row = rows[0]
    one, two = {"float": ("sf", "ps"), "double": ("df", "pd"), "i32": ("si", "d"), "i64": ("di", "q")}[
        row.element
    ]
    if len(rows) == 1:
        return b.call(row, f"x86.avx512.permvar.{one}.512", row, at)
    return b.call(row, f"x86.avx512.vpermi2var.{two}.512", row, at, rows[1])


def _avx2(b: Builder, rows: list[Value], at: Value) -> Value:
    row = rows[0]
    if at.element == "i64":  # an entry is two words
        words = b.shuffle([lane & ~1 for lane in range(8)], b.convert("bitcast", at, "i32", 8))
        at = b.binary("add", b.binary("add", words, words), integers([0, 1] * 4, "i32"))
    table = b.convert("bitcast", row, "float", 8)
    return b.convert("bitcast", b.call(table, "x86.avx2.permps", table, at), row.element, row.lanes)


def _neon(b: Builder, rows: list[Value], at: Value) -> Value:
    row, size = rows[0], BYTES[at.element]
    firsts = b.convert("bitcast", b.binary("shl", at, size.bit_length() - 1), "i8", 16)
    starts = b.shuffle([byte - byte % size for byte in range(16)], firsts)
    places = b.binary("add", starts, integers([byte % size for byte in range(16)], "i8"))
    tables = [b.convert("bitcast", each, "i8", 16) for each in rows]
    found = b.call(places, f"aarch64.neon.tbl{len(rows)}.v16i8", *tables, places)
    return b.convert("bitcast", found, row.element, row.lanes)

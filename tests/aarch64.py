"""Runs a kernel's NEON code under qemu, as an executable that needs no linker and no C library."""

import shutil
import struct
import subprocess
from collections import namedtuple
from itertools import zip_longest

import numpy as np
from numpy.lib.array_utils import byte_bounds

from plait.cpu import jit
from plait.cpu.target import NEON

QEMU = shutil.which("qemu-aarch64")

BASE = 0x400000  # where the executable is mapped
TABLE, SYSTEM = 0x100, 0x140  # where `start` finds its arguments in it, and the code for a system call
SYSTEM_CALL = 0xAA0303E8, 0xD4000001, 0xD65F03C0  # mov x8, x3; svc 0; ret
Section = namedtuple("Section", "name kind flags address offset size link info align entry_size")
# ELF relocations of the low 12 bits of an address, with the log2 of the access's size.
LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
PAGE, CALLS = 275, (282, 283)

# It calls the kernel with a team of two, who work in turn, and prints the whole image.
START = f"""
define void @start() nounwind {{
  %table = load [3 x i64], ptr inttoptr (i64 {BASE + TABLE} to ptr)
  %first = extractvalue [3 x i64] %table, 0
  %second = extractvalue [3 x i64] %table, 1
  %length = extractvalue [3 x i64] %table, 2
  %buffers = inttoptr i64 %first to ptr
  %sizes = inttoptr i64 %second to ptr
  %bytes = call i64 @workspace_bytes(ptr %sizes, i64 2)
  %workspace = alloca i8, i64 %bytes, align 64
  %team = alloca {{ptr, i64}}
  store {{ptr, i64}} {{ptr @in_turn, i64 2}}, ptr %team
  call void @kernel(ptr %buffers, ptr %sizes, ptr %workspace, ptr %team)
  %system = inttoptr i64 {BASE + SYSTEM} to ptr
  call void %system(i64 1, i64 {BASE}, i64 %length, i64 64)  ; write
  call void %system(i64 0, i64 0, i64 0, i64 93)  ; exit
  unreachable
}}

define internal void @in_turn(ptr %team, ptr %task, ptr %context, i64 %count, i64 %cost) nounwind {{
  %half = lshr i64 %count, 1
  call void %task(ptr %context, i64 %half, i64 %count, i64 1)
  call void %task(ptr %context, i64 0, i64 %half, i64 0)
  ret void
}}
"""


def append(image, data):
    image += bytes(-len(image) % 64)
    image += data
    return BASE + len(image) - len(data)


def link(obj):
    """An image that holds the object's sections, and the address of `start` in it."""
    table, count = struct.unpack_from("<Q12xH", obj, 40)
    sections = [Section(*struct.unpack_from("<IIQQQQIIQQ", obj, table + 64 * k)) for k in range(count)]
    contents = [obj[section.offset : section.offset + section.size] for section in sections]
    image = bytearray(2 * TABLE)
    starts = [append(image, data) for data in contents]
    names = next(k for k, section in enumerate(sections) if section.kind == 2)
    symbols = [
        (
            contents[sections[names].link][name:].split(b"\0")[0],
            starts[home] + value if 0 < home < count else 0,
        )
        for name, home, value in struct.iter_unpack("<I2xHQ8x", contents[names])
    ]
    for section, data in zip(sections, contents, strict=True):
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", data if section.kind == 4 else b""):
            assert symbols[symbol][1] > BASE + TABLE, f"there is no C library for {symbols[symbol][0]}"
            place, to = starts[section.info] + offset, symbols[symbol][1] + addend
            if kind == PAGE:
                pages = (to >> 12) - (place >> 12)
                field = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
            else:
                field = (
                    (to - place) >> 2 & 0x3FFFFFF if kind in CALLS else (to & 0xFFF) >> LOW_BITS[kind] << 10
                )
            (word,) = struct.unpack_from("<I", image, place - BASE)
            struct.pack_into("<I", image, place - BASE, word | field)
    return image, dict(symbols)[b"start"]


def compile_for_qemu(llvm_text):
    return jit.compile_object(llvm_text + START, NEON)


def run_object(obj, folder, arrays, sizes, offsets=()):
    """The arrays, which must not overlap, travel in the image. `offsets` are bytes into the first ones."""
    image, entry = link(obj)

    def like(array, memory, place):
        start = place - BASE + array.ctypes.data - byte_bounds(array)[0]
        return np.ndarray(array.shape, array.dtype, memory, start, array.strides), BASE + start

    places, pointers = [], []
    for array, offset in zip_longest(arrays, offsets, fillvalue=0):
        low, high = byte_bounds(array)
        places.append(append(image, bytes(high - low)))
        copy, pointer = like(array, image, places[-1])
        copy[...] = array
        pointers.append(pointer + offset)
        del copy  # or the image could not grow
    tables = [append(image, np.array(numbers, np.int64).tobytes()) for numbers in (pointers, sizes)]
    struct.pack_into("<3Q", image, TABLE, *tables, len(image))
    struct.pack_into("<3I", image, SYSTEM, *SYSTEM_CALL)
    struct.pack_into("<16sHHIQQQIHHH", image, 0, b"\x7fELF\2\1\1", 2, 183, 1, entry, 64, 0, 0, 64, 56, 1)
    struct.pack_into("<IIQQQQQQ", image, 64, 1, 7, 0, BASE, BASE, len(image), len(image), 0x10000)
    (path := folder / "kernel").write_bytes(image)
    path.chmod(0o700)
    after = subprocess.run([QEMU, path], capture_output=True, check=True, timeout=60).stdout
    for array, place in zip(arrays, places, strict=True):
        if array.flags.writeable:
            array[...] = like(array, after, place)[0]

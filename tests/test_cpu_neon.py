"""NEON code, run by qemu on a host of another architecture."""

import itertools
import shutil
import struct
import subprocess
from collections import namedtuple

import numpy as np
import pytest
from loop_runner import elementwise_kernel, run_elementwise
from test_cpu_memory import access_kernel, check_access
from test_ops import EITHER_ZERO, ROUNDED, assert_same_bits, cast_inputs, loops, operands

import plait.lang as pl
from plait.base.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, I16, I32, SHORT_NAMES, U64
from plait.compiler.backend import tile_loops
from plait.cpu import jit
from plait.cpu.codegen import emit
from plait.cpu.target import NEON
from plait.graph.ops import OPS, scalar_form
from plait.lang.arguments import Argument
from plait.lang.recording import trace_kernel
from plait.loops.expr import lookup

QEMU = shutil.which("qemu-aarch64")
pytestmark = [
    pytest.mark.skipif(QEMU is None, reason="needs qemu-aarch64"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

BASE, CODE = 0x400000, 0x100  # where the executable is mapped, and where its first instruction is in it
Section = namedtuple("Section", "name kind flags address offset size link info align entry_size")
# ELF relocations of the low 12 bits of an address, with the log2 of the access's size.
LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
PAGE, CALL = 275, 283


def append(image, data):
    image += bytes(-len(image) % 64)
    image += data
    return BASE + len(image) - len(data)


def link(obj):
    """An image that holds the object's sections, and the address of `kernel` in it."""
    table, count = struct.unpack_from("<Q12xH", obj, 40)
    sections = [Section(*struct.unpack_from("<IIQQQQIIQQ", obj, table + 64 * k)) for k in range(count)]
    contents = [obj[section.offset : section.offset + section.size] for section in sections]
    image = bytearray(2 * CODE)
    starts = [append(image, data) for data in contents]
    names = next(k for k, section in enumerate(sections) if section.kind == 2)
    symbols = [
        (contents[sections[names].link][name:].split(b"\0")[0], starts[home] + value if home < count else 0)
        for name, home, value in struct.iter_unpack("<I2xHQ8x", contents[names])
    ]
    for section, data in zip(sections, contents, strict=True):
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", data if section.kind == 4 else b""):
            place, to = starts[section.info] + offset, symbols[symbol][1] + addend
            if kind == PAGE:
                pages = (to >> 12) - (place >> 12)
                field = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
            else:
                field = (
                    (to - place) >> 2 & 0x3FFFFFF if kind == CALL else (to & 0xFFF) >> LOW_BITS[kind] << 10
                )
            (word,) = struct.unpack_from("<I", image, place - BASE)
            struct.pack_into("<I", image, place - BASE, word | field)
    return image, dict(symbols)[b"kernel"]


def emulated(kernel, folder):
    """Like `CompiledKernel`, for one-dimensional packed arrays, without block loops or the C library."""
    linked, entry = link(jit.compile_object(emit(kernel, NEON), NEON))

    def run(*arrays, sizes):
        image = bytearray(linked)
        places = [append(image, array.tobytes()) for array in arrays]
        arguments = [append(image, np.array(numbers, np.int64).tobytes()) for numbers in (places, sizes)]
        literals = [*arguments, entry, 1, BASE, len(image), 64, 0, 93]
        # kernel(buffers, sizes); write(1, image, length); exit(0). A number loads the next literal there.
        blr_x4, svc = 0xD63F0080, 0xD4000001
        words, used = [], itertools.count()
        for at, step in enumerate([0, 1, 4, blr_x4, 0, 1, 2, 8, svc, 0, 8, svc]):
            words.append(step if step > 31 else 0x58000000 | (12 + 2 * next(used) - at) << 5 | step)
        struct.pack_into("<12I9Q", image, CODE, *words, *literals)
        struct.pack_into(
            "<16sHHIQQQIHHH", image, 0, b"\x7fELF\2\1\1", 2, 183, 1, BASE + CODE, 64, 0, 0, 64, 56, 1
        )
        struct.pack_into("<IIQQQQQQ", image, 64, 1, 7, 0, BASE, BASE, len(image), len(image), 0x10000)
        (path := folder / "kernel").write_bytes(image)
        path.chmod(0o700)
        after = subprocess.run([QEMU, path], capture_output=True, check=True, timeout=60).stdout
        for array, place in zip(arrays, places, strict=True):
            array[...] = np.frombuffer(after, array.dtype, array.size, place - BASE)

    return run


def run_emulated(build, arrays, folder, lanes=8):
    kernel = elementwise_kernel(build, [array.dtype for array in arrays], lanes)
    outputs = [np.zeros(arrays[0].size, buffer.dtype) for buffer in kernel.buffers[len(arrays) :]]
    emulated(kernel, folder)(*arrays, *outputs, sizes=[arrays[0].size])
    return outputs


@pytest.mark.parametrize("dtype", [BOOL, I16, I32, U64, F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("arity", [1, 2])
def test_exact_rows(dtype, arity, tmp_path):
    arrays = operands(*[dtype] * arity)
    # The float remainders call the C library, and what an integer 1 / 0 gives depends on the architecture.
    skipped = ROUNDED | ({"fmod", "remainder", "floor_divide"} if dtype in FLOATS else {"reciprocal"})
    rows = [row for row in loops((dtype,) * arity) if row[0] not in skipped]
    results = run_emulated(lambda *args: [scalar_form(name, args, to) for name, to in rows], arrays, tmp_path)
    for (name, _), actual in zip(rows, results, strict=True):
        assert_same_bits(actual, OPS[name].ufunc(*arrays), name, arrays, name in EITHER_ZERO)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_elementary_functions_give_the_hosts_bits(dtype, tmp_path):
    def build(a):
        return [scalar_form(name, (a,), dtype) for name in ("exp", "log", "sin", "tanh", "erf")]

    (x,) = operands(dtype)
    for actual, expected in zip(run_emulated(build, [x], tmp_path), run_elementwise(build, x), strict=True):
        assert_same_bits(actual, expected, dtype, [x])


@pytest.mark.parametrize("dtype", SHORT_NAMES, ids=str)
def test_casts_of_values_in_range(dtype, tmp_path):
    x = cast_inputs(dtype)
    results = run_emulated(lambda a: [a.cast(to) for to in SHORT_NAMES], [x], tmp_path)
    for to, actual in zip(SHORT_NAMES, results, strict=True):
        fits = np.ones(x.size, bool)
        if dtype in FLOATS and to.kind in "iu":
            fits = (x.astype(F64) >= np.iinfo(to).min) & (x.astype(F64) < np.iinfo(to).max)
        assert_same_bits(actual[fits], x.astype(to)[fits], to, [x[fits]])


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_lookups(dtype, tmp_path):
    tables = [np.arange(size, dtype=dtype) / 7 for size in (2, 5, 8, 12, 16, 40)]
    places = [np.arange(50, dtype=I32) % len(table) for table in tables]

    def build(*ats):
        return [lookup(table, dtype, at) for table, at in zip(tables, ats, strict=True)]

    for table, at, actual in zip(tables, places, run_emulated(build, places, tmp_path), strict=True):
        np.testing.assert_array_equal(actual, table[at])


@pytest.mark.parametrize(("stride", "mask"), [(1, "prefix"), (-1, "data"), (3, "none"), ("vector", "suffix")])
def test_accesses(stride, mask, tmp_path):
    check_access(emulated(access_kernel(F32, 8, stride, mask), tmp_path), F32, 8, stride, mask)


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
@pytest.mark.parametrize(("rows", "transposed"), [(20, False), (20, True), (3, True)])
def test_products_and_atomics(dtype, rows, transposed, tmp_path):
    def kernel(a, b, c):
        product = pl.dot(pl.load(a, (0, 0), (rows, 32)), pl.load(b, (0, 0), (32, 24)))
        pl.atomic_add(c, (0, 0), product.astype(dtype))

    a, b, c = (np.arange(size).astype(dtype) % 5 for size in (rows * 30, 30 * 21, rows * 21))
    expected = c + (a.reshape(rows, 30) @ (b.reshape(21, 30).T if transposed else b.reshape(30, 21))).ravel()
    arguments = [
        Argument("a", dtype, (rows, 30)),
        Argument("b", dtype, (30, 21), (1, 30) if transposed else None),
        Argument("c", dtype, (rows, 21), writable=True),
    ]
    emulated(tile_loops(trace_kernel(kernel, arguments, ()), NEON), tmp_path)(a, b, c, sizes=[])
    np.testing.assert_array_equal(c, expected)

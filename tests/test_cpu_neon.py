"""Single operations in NEON code, run by qemu. Whole kernels are in test_other_processors."""

import numpy as np
import pytest
from aarch64 import QEMU, compile_for_qemu, run_object
from loop_runner import elementwise_kernel, run_elementwise
from test_cpu_memory import access_kernel, check_access
from test_ops import EITHER_ZERO, ROUNDED, assert_same_bits, cast_inputs, loops, operands

import plait.lang as pl
from plait.base.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, I16, I32, SHORT_NAMES, U64
from plait.compiler.backend import tile_loops
from plait.cpu.codegen import emit
from plait.cpu.target import NEON
from plait.graph.ops import OPS, scalar_form
from plait.lang.arguments import Argument
from plait.lang.recording import trace_kernel
from plait.loops.expr import lookup

pytestmark = [
    pytest.mark.skipif(QEMU is None, reason="needs qemu-aarch64"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def emulated(kernel, folder):
    """Like `CompiledKernel`, for a kernel that needs no C library."""
    obj = compile_for_qemu(emit(kernel, NEON))
    return lambda *arrays, sizes: run_object(obj, folder, arrays, sizes)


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

"""What `fuse` chooses for a GPU: each kind of kernel on the emulator, and the workloads at full size."""

import importlib.util
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from emulating import aligned
from numpy.testing import assert_allclose, assert_array_equal
from scheduling import normal

import plait
from plait import compiler
from plait.auto.gpu import heuristics
from plait.cuda.target import EMULATED
from plait.emulator import counting
from plait.runtime import targets

EMU = "cuda-emu"
_spec = importlib.util.spec_from_file_location(
    "workloads", Path(__file__).parents[1] / "benchmarks/workloads.py"
)
workloads = sys.modules["workloads"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(workloads)


@pytest.fixture(autouse=True)
def _small_gpu(monkeypatch):
    """With four processors, arrays that are quick to emulate are large ones."""
    monkeypatch.setitem(targets._DESCRIBED, EMU, replace(EMULATED, processors=4, shared_per_block=99 << 10))
    compiler.clear_memory()


@pytest.fixture
def chosen(monkeypatch):
    """The layouts of the kernels that are scheduled."""
    layouts, schedule = {}, heuristics._schedule

    def noting(fusion, group, layout, *, cached):
        layouts[id(fusion)] = layout, fusion
        return schedule(fusion, group, layout, cached=cached)

    monkeypatch.setattr(heuristics, "_schedule", noting)
    return lambda: [(each.form, each.keep, each.parts > 1) for each, _ in layouts.values()]


def fused(function, target=EMU):
    return plait.fuse(function, strict=True).on(target)


def check(function, *arguments, tolerance=2e-6):
    """What the launches did, once they have given NumPy's result in float64."""
    with counting() as counts:
        results = fused(function)(*map(aligned, arguments))
    expected = function(*[x.astype(np.float64) for x in arguments])
    for got, wanted in zip(*[r if type(r) is tuple else (r,) for r in (results, expected)], strict=True):
        assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * np.abs(wanted).max())
    return counts


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def normalise(x, axis=0):
    wide = x.astype(np.promote_types(x.dtype, np.float32))
    unit = (wide - wide.mean(axis, keepdims=True)) / np.sqrt(wide.var(axis, keepdims=True) + 1e-5)
    return unit.astype(x.dtype)


def moved(counts, operation):
    return sum(counts.bytes_by_width(operation).values())


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_broadcasting_map_moves_whole_vectors_in_whole_sectors(dtype, chosen):
    x, bias = normal(130, 256, dtype=dtype), normal(256, dtype=dtype)
    counts = check(lambda x, bias: np.maximum(x + bias, 0), x, bias, tolerance=np.finfo(dtype).eps)
    assert chosen() == [("map", "nothing", False)]
    assert counts.bytes_by_width("global_store") == {16: x.nbytes}
    assert set(counts.bytes_by_width("global_load")) == {16}
    assert counts.sectors("global_store") == x.nbytes // 32


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_transpose_is_coalesced_on_both_sides_without_bank_conflicts(dtype, chosen):
    a, b = normal(128, 192, dtype=dtype), normal(192, 128, dtype=dtype)
    counts = check(lambda a, b: a + b.T, a, b, tolerance=np.finfo(dtype).eps)
    assert chosen() == [("transpose", "nothing", False)]
    assert counts.bytes_by_width("global_load", "global_store") == {16: 3 * a.nbytes}
    assert counts.sectors("global_load", "global_store") == 3 * a.nbytes // 32
    assert moved(counts, "shared_store") == b.nbytes
    assert counts.bank_conflicts() == 0


def test_a_ragged_batch_is_transposed():
    a, b = normal(3, 70, 45), normal(3, 45, 70)
    check(lambda a, b: a * b.swapaxes(1, 2), a, b)


@pytest.mark.parametrize(
    ("shape", "keep", "across", "barriers"),
    [
        ((300, 50), "registers", False, False),  # several rows a warp
        ((70, 1000), "registers", False, False),  # a warp a row
        ((5, 5000), "registers", False, True),  # a block a row
        ((3, 17001), "shared", False, True),
        ((1, 40_000), "registers", True, True),
    ],
)
def test_a_row_that_is_kept_is_read_once(shape, keep, across, barriers, chosen):
    x = normal(*shape)
    counts = check(softmax, x)
    assert chosen() == [("rows", keep, across)]
    assert x.nbytes <= moved(counts, "global_load") < x.nbytes * 1.01
    assert (counts.instructions("barrier") > 0) == barriers
    assert counts.instructions("grid_barrier") == 2 * across


@pytest.mark.parametrize(
    ("shape", "keep", "reads"), [((5, 40_000), "shared", 1), ((1, 150_000), "nothing", 3)]
)
def test_a_long_row_is_kept_by_several_blocks_or_else_read_again(shape, keep, reads, chosen):
    x = normal(*shape)
    counts = check(softmax, x)
    assert chosen() == [("rows", keep, True)]
    assert counts.bytes_by_width("global_load")[16] == reads * x.nbytes


@pytest.mark.parametrize(
    ("shape", "axis", "layout"),
    [
        ((1 << 18,), 0, ("rows", "nothing", True)),
        ((2, 1 << 17), 1, ("rows", "nothing", True)),
        ((1 << 16, 3), 0, ("rows", "nothing", True)),
        ((1 << 14, 16), 0, ("columns", "nothing", True)),
        ((40, 8192), 0, ("columns", "nothing", False)),
    ],
)
def test_a_long_sum_keeps_six_digits(shape, axis, layout, chosen):
    check(lambda x: x.sum(axis), np.full(shape, 0.1, np.float32), tolerance=3e-7)
    assert chosen() == [layout]


@pytest.mark.parametrize(("shape", "axis"), [((30_001,), 0), ((2000, 40), 0), ((900, 33), 0), ((700, 8), 1)])
def test_argmax_gives_the_first_of_equals(shape, axis):
    x = np.random.default_rng(0).integers(0, 50, shape).astype(np.float32)
    assert_array_equal(fused(lambda x: x.argmax(axis))(x), x.argmax(axis), strict=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "keep", "grid_barriers"),
    [
        ((200, 64), "float32", "registers", 0),
        ((2400, 64), "float32", "shared", 2),  # all blocks hold half of the columns at a time
        ((2200, 128), "float16", "shared", 2),
        ((4500, 32), "float32", "nothing", 1),
    ],
)
def test_columns_stay_on_the_chip_across_the_grid_if_they_fit(shape, dtype, keep, grid_barriers, chosen):
    x = (normal(*shape) + 10).astype(dtype)
    counts = check(normalise, x, tolerance=max(np.finfo(dtype).eps, 2e-6))
    assert chosen() == [("columns", keep, grid_barriers > 0)]
    assert counts.bytes_by_width("global_load")[16] == x.nbytes * (2 if keep == "nothing" else 1)
    assert counts.instructions("grid_barrier") == grid_barriers
    assert ("compute_with" in fused(normalise).explain(x)) == (keep != "nothing")


def test_an_offset_costs_a_variance_no_digits_and_an_outlier_in_first_place_at_most_two():
    x = normal(4500, 32) + np.float32(1e5)
    x[0, ::2] = 1e8
    errors = abs(fused(lambda x: x.var(0))(x) / x.var(0, dtype=np.float64) - 1)
    assert errors[1::2].max() < 5e-7
    assert errors[::2].max() < 100 * np.finfo(np.float32).eps


@pytest.mark.parametrize("shape", [(300, 192), (1100, 33)])
def test_sums_across_the_rows_ride_along_with_their_normalisation(shape):
    dy, x, weight = normal(*shape), normal(*shape)[::-1].copy(), normal(shape[1])
    counts = check(lambda *arrays: workloads.layer_norm_backward(np, *arrays), dy, x, weight)
    assert (counts.launches, counts.instructions("grid_barrier")) == (1, 1)


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (lambda x: x.sum(1).max(), (4096, 4096), "a reduction that takes many blocks"),
        (lambda x: (y := softmax(x), y.sum(0)), (4096, 16384), "too many for one block to carry"),
    ],
)
def test_a_gpu_cuts_where_one_kernel_would_have_few_blocks_or_spill(function, shape, reason):
    spec = plait.Spec(shape, "float32")
    assert len(fused(function, "cpu").compile(spec).kernels) == 1
    assert reason in fused(function, "cuda-sm90").explain(spec)


@pytest.mark.parametrize("axis", [0, 1])
def test_one_program_takes_any_sizes(axis):
    program = fused(lambda x: normalise(x, axis)).compile(plait.Spec((None, None), "float32"))
    for shape in [(2, 3), (37, 129), (3, 9000), (2500, 4)]:
        x = normal(*shape)
        assert_allclose(program(x), normalise(x.astype(np.float64), axis), atol=2e-5)


def test_many_lengths_cost_a_handful_of_compiles_and_change_no_bit():
    function, lengths = fused(softmax), range(900, 1000)
    before = compiler.counts["compiles"] + compiler.counts["disk_hits"]
    results = {n: function(normal(5, n)) for n in lengths}
    assert compiler.counts["compiles"] + compiler.counts["disk_hits"] - before <= 6
    for n in (997, 998, 996):
        x = normal(5, n)
        assert_array_equal(function.compile(x)(x), results[n], strict=True)


def test_a_general_kernel_keeps_its_row_in_registers():
    history, gpu = compiler.kernels.History(), targets.named_target("cuda-sm90")
    for length in (1000, 1004, 1008):
        fusion = fused(softmax, "cuda-sm90").compile(plait.Spec((4096, length), "float32"))._compiled.graph
        code, sizes = compiler.kernels.code_for(fusion, gpu, history)
    assert 1008 in sizes
    assert (code.loaded.module.workspace_bytes, code.loaded.binary().local_bytes) == (0, 0)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(lambda x: x.sum(0), (1 << 22, 7)), (lambda x: np.square(x).sum(2).min(1), (2048, 4096, 30))],
)
def test_loops_inside_a_step_take_no_local_memory(function, shape):
    (kernel,) = fused(function, "cuda-sm90").compile(plait.Spec(shape, "float32")).kernels
    assert (kernel.spill_bytes, ".local" in kernel.source("ptx")) == (0, False)


_NARROW = {
    "softmax_short": ".v2",
    "log_sum_exp": "",
    "tiny": "",
}
"""Their rows do not start at multiples of 16 bytes, or are too few to matter."""


@pytest.mark.parametrize("target", ["cuda-sm80", "cuda-sm90"])
@pytest.mark.parametrize(
    "workload", [w for w in workloads.WORKLOADS if w.group != "dot"], ids=lambda w: w.name
)
def test_a_workload_is_one_kernel_in_registers_with_wide_loads(workload, target):
    specs = [plait.Spec(shape, workload.dtype) for shape in workload.shapes]
    (kernel,) = fused(lambda *arrays: workload.formula(np, *arrays), target).compile(*specs).kernels
    ptx = kernel.source("ptx")
    assert kernel.spill_bytes == 0
    assert ".local" not in ptx
    loads = re.findall(r"ld\.global\.nc\S*", ptx)
    wide = [load for load in loads if re.search(r"\.(v4\..32|v2\..64)$", load)]
    if workload.name in _NARROW:
        assert {load[:-4] for load in loads} == {"ld.global.nc" + _NARROW[workload.name]}
    else:  # a stencil's neighbours are not aligned, and cold functions have tables
        assert len(wide) == len(loads) or (wide and workload.dtype == "float64")
    if workload.name.startswith("batch_norm"):
        assert kernel.shared_bytes > 100_000  # it is persistent
        assert ".f64" not in ptx


@pytest.mark.parametrize("cuts", [True, False])
def test_a_sum_across_and_along_the_rows_of_a_variance(cuts, monkeypatch):
    """Without the cut, the factors of the best layouts would be too many for one nest."""
    if not cuts:
        monkeypatch.setattr("plait.auto.segment._gpu_objection", lambda *_: None)

    def function(y):
        return y.var((1, 2)), y.sum((0, 2))

    fused = plait.fuse(function, strict=True)
    assert len(fused.on("cuda-sm90").compile(plait.Spec((600, 1024, 16), "f4")).kernels) == 1 + cuts
    y = np.random.default_rng(0).standard_normal((70, 64, 16), np.float32)
    for found, wanted in zip(fused.on("cuda-emu")(y), function(y.astype("f8")), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-4)

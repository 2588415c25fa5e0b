"""Tiles on a GPU: layouts, products on tensor cores, pipelines, and the library's kernels."""

import os
import random
import runpy
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from fusing import strict
from gpu_kernels import shared_buffers, whole_numbers
from kernel_helpers import gemm
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import plait
import plait.lang as pl
from plait import Spec, emulator

RACE = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/workloads.py"))
EXAMPLES = int(os.environ.get("PLAIT_TEST_EXAMPLES", "30"))
SHARED = ("shared_load", "shared_store", "ldmatrix", "cp.async")


def whole(buffer):
    return pl.load(buffer, (0,) * buffer.ndim, buffer.shape)


def compare_with_eager(function, *arrays):
    """`function` of whole arrays as tiles, whose arithmetic is exact. It gives the emulator's counts."""
    specs = []
    inputs = ",".join(f"({','.join(map(str, array.shape))})" for array in arrays)

    @plait.kernel(f"{inputs}->()")
    def probe(*buffers):
        specs.append(function(*map(whole, buffers[:-1])))

    probe.on("eager")(*arrays)
    out = Spec(specs[0].shape, specs[0].dtype)

    @plait.kernel(f"{inputs}->({','.join(map(str, out.shape))})", out=out)
    def kernel(*buffers):
        pl.store(buffers[-1], (0,) * len(out.shape), function(*map(whole, buffers[:-1])))

    with emulator.counting() as counts:
        assert_array_equal(kernel.on("cuda-emu")(*arrays), kernel.on("eager")(*arrays), strict=True)
    return counts


# Layouts


def test_broadcasts_and_row_reductions_need_no_shared_memory():
    x, bias = whole_numbers((32, 64), "f4"), whole_numbers((64,), "f4")
    counts = compare_with_eager(lambda x, b: x * b - (x + b).max(1, keepdims=True), x, bias)
    assert counts.instructions(*SHARED, "barrier") == 0 < counts.instructions("shuffle")
    assert set(counts.bytes_by_width("global_load", "global_store")) == {16}


def test_a_transpose_is_converted_so_that_both_sides_are_coalesced():
    x = whole_numbers((64, 64), "f4")
    counts = compare_with_eager(lambda x, y: x + y.T, x, x)
    assert counts.sectors("global_load", "global_store") == 3 * x.nbytes // 32
    assert counts.instructions("shared_store")


def random_step(rng, shape):
    axis, rank = rng.randrange(len(shape)), len(shape)
    start = rng.randrange(shape[axis])
    part = (slice(None),) * axis + (slice(start, rng.randint(start + 1, shape[axis]), rng.choice([1, 1, 2])),)
    order = rng.sample(range(rank), rank)
    return rng.choice(
        [
            lambda x: x + x.max(axis, keepdims=True),
            lambda x: x - x.sum(axis, keepdims=True) % 7,
            lambda x: x.sum(axis) % 5 if rank > 1 else x,
            lambda x: x + x.argmin(axis, keepdims=True).astype(x.dtype),
            lambda x: x * 2 + x.min(),
            lambda x: x[part],
            lambda x: x + np.flip(x, axis),
            lambda x: x.transpose(order),
            lambda x: x.reshape(-1, *x.shape[axis + 1 :]),
            lambda x: x.reshape(x.shape[::-1]),
            lambda x: np.concatenate([x[part], -x], axis),
            lambda x: x + pl.arange(x.shape[-1]).astype(x.dtype),
            lambda x: pl.for_loop(3, init_args=[x])(
                lambda i, y: np.flip(y, axis) - y.min(axis, keepdims=True)
            )[0],
            lambda x: pl.cond(x[(0,) * rank] > 0, lambda: x + 1, lambda: x - x.max()),
            lambda x: pl.dot(x % 3, x.T % 2) if rank == 2 and shape[0] <= 64 else x,
            lambda x: (
                pl.dot((x.T % 3).astype("f2"), (x % 2).astype("f2")) if rank == 2 and shape[1] <= 64 else x
            ),
        ]
    )


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_operations_on_tiles_that_span_several_warps(seed):
    rng = random.Random(seed)
    sides = rng.choice(
        [[(5, 100, 768, 2048)], [(3, 16, 24, 64), (8, 17, 32, 64)], [(2, 3, 8), (4, 16), (6, 32)]]
    )
    x = whole_numbers([rng.choice(side) for side in sides], "f4", seed)
    seeds = [rng.getrandbits(30) for _ in range(rng.randint(2, 5))]

    def function(x):
        for each in seeds:
            x = random_step(random.Random(each), x.shape)(x) % 64
        return x

    compare_with_eager(function, x)


# Products


@pytest.mark.parametrize("dtype", ["f2", bfloat16, "f4", "f8", "i4"])
@pytest.mark.parametrize("shape", [(64, 32, 48), (2, 16, 2), (17, 9, 33), (40, 48, 24), (1, 20, 70)])
def test_products_of_any_shape_and_order(dtype, shape):
    m, k, n = shape
    a, b = whole_numbers((m, k), dtype), whole_numbers((k, n), dtype, 1)

    def function(a, b, across, down):
        return pl.dot(across.T, down.T, pl.dot(a, b))

    counts = compare_with_eager(function, a, b, a.T.copy(), b.T.copy())
    assert bool(counts.instructions("mma")) == (np.dtype(dtype).itemsize == 2 and m > 1)


@pytest.mark.parametrize(("dtype", "form"), [("f2", "mma"), (bfloat16, "mma"), ("f4", "shuffle")])
def test_a_result_is_the_next_factor_without_leaving_the_registers(dtype, form):
    a = whole_numbers((64, 64), dtype)
    counts = compare_with_eager(lambda a, b, c: pl.dot((pl.dot(a, b) % 8).astype(dtype), c), a, a, a)
    assert counts.instructions(form)
    assert sum(counts.bytes_by_width("shared_store").values()) == 3 * a.nbytes


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("depth", [32, 64])
def test_the_half_precision_gemm_has_no_bank_conflicts(orders, depth):
    a, b = (whole_numbers((128, 128), "f2", k).copy(order) for k, order in enumerate(orders))
    with emulator.counting() as counts:
        assert_array_equal(gemm.on("cuda-emu")(a, b, bm=128, bn=128, bk=depth), a @ b)
    assert counts.instructions("mma") == 128**3 // (16 * 8 * 16)
    assert counts.instructions("ldmatrix") and counts.bank_conflicts(*SHARED) == 0
    assert counts.bytes_by_width("cp.async", "global_load") == {16: a.nbytes + b.nbytes}


def test_without_its_swizzle_the_gemm_would_have_them(monkeypatch, tmp_path):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(plait.cuda.backend, "choose_swizzles", lambda *_: {})
    a = whole_numbers((128, 64), "f2")
    with emulator.counting() as counts:
        gemm.on("cuda-emu")(a, a.T.copy(), bm=128, bn=128, bk=16)
    assert counts.bank_conflicts("ldmatrix") >= counts.instructions("ldmatrix")


def test_the_librarys_gemm_has_no_bank_conflicts_at_its_full_tiles():
    a, b = whole_numbers((81, 128, 128), "f2"), whole_numbers((128, 128), "f2", 1)
    product = strict(lambda a, b: a @ b).on("cuda-emu")
    assert "rows=128, columns=128" in product.explain(a, b)
    with emulator.counting() as counts:
        assert_array_equal(product(a, b)[::20], a[::20].astype("f4") @ b)
    assert counts.instructions("ldmatrix") and counts.bank_conflicts(*SHARED) == 0


def test_a_pipeline_by_hand_copies_asynchronously_and_multiplies_in_its_ring():
    @plait.kernel("(32,k),(k,32)->(32,32)", out=Spec((32, 32), "float32"))
    def kernel(a, b, c):
        left, right = pl.alloc((2, 32, 16), "float16"), pl.alloc((2, 16, 32), "float16")

        def fetch(step):
            with pl.async_scope(0):
                pl.store(left, (step % 2, 0, 0), pl.load(a, (0, step * 16), (32, 16)))
            with pl.async_scope(0):
                pl.store(right, (step % 2, 0, 0), pl.load(b, (step * 16, 0), (16, 32)))
            pl.async_commit(0)

        fetch(0)

        @pl.for_loop(pl.cdiv(a.shape[1], 16), init_args=[pl.constant((32, 32), "float32", 0)])
        def loop(step, acc):
            fetch(step + 1)
            pl.async_wait(0, in_flight=1)
            at = step % 2, 0, 0
            return pl.dot(pl.load(left, at, (32, 16)), pl.load(right, at, (16, 32)), acc)

        pl.async_wait(0, in_flight=0)
        pl.store(c, (0, 0), loop[0])

    a, b = whole_numbers((32, 72), "f2"), whole_numbers((72, 32), "f2", 1)
    with emulator.counting() as counts:
        assert_array_equal(kernel.on("cuda-emu")(a, b), a @ b)
    assert counts.instructions("cp.async") and counts.instructions("ldmatrix")
    assert counts.instructions("global_load", "shared_load", "shared_store") == 0


# The library


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("features", [64, 128])
def test_attention_keeps_its_scores_and_its_accumulator_out_of_shared_memory(dtype, features):
    """With more keys, nothing more is written there but the keys and the values."""
    attention, written = strict(partial(RACE["attention"], np)).on("cuda-emu"), []
    for keys in (128, 256):
        q, k, v = (
            np.random.default_rng(n).standard_normal((n, features)).astype(dtype) for n in (64, keys, keys)
        )
        with emulator.counting() as counts:
            result = attention(q, k, v)
        expected = RACE["attention"](np, *[x.astype("f8") for x in (q, k, v)])
        assert_allclose(result, expected, atol=4e-3 if dtype == "f2" else 5e-6)
        written.append(sum(counts.bytes_by_width("shared_store").values()))
        assert sum(counts.bytes_by_width("cp.async").values()) == k.nbytes + v.nbytes
    assert written[0] == written[1] < q.nbytes + 64


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("workload", [w for w in RACE["WORKLOADS"] if w.group == "dot"], ids=lambda w: w.name)
def test_the_products_of_the_race_compile_without_spills(workload, dtype, arch):
    function = strict(partial(workload.formula, np)).on(f"cuda-sm{arch}")
    program = function.compile(*[Spec(shape, dtype) for shape in workload.shapes])
    (kernel,), ptx = program.kernels, program.source("ptx")
    assert kernel.spill_bytes == kernel._code.loaded.binary().local_bytes == 0
    assert ("mma.sync" in ptx) == ("ldmatrix" in ptx) == (dtype == "float16") and "tf32" not in ptx
    if workload.name != "matmul_ragged":  # whose rows are not aligned
        assert "cp.async.cg.shared.global" in ptx and "cp.async.wait_group" in ptx
    assert {kind for kind, size in shared_buffers(program) if size > 64} == {dtype.replace("loat", "")}


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_large_product_fits_two_blocks_on_a_processor(dtype, arch):
    a = Spec((4096, 4096), dtype)
    (kernel,) = strict(lambda a, b: (a @ b).astype(dtype)).on(f"cuda-sm{arch}").compile(a, a).kernels
    code = kernel._code.loaded
    assert kernel.spill_bytes == 0 and 2 * kernel.registers * code.module.threads <= 1 << 16
    assert code.gpu.resident_blocks(code.module.threads, kernel.shared_bytes) >= 2 * code.gpu.processors


@pytest.mark.parametrize("mask", ["causal", "bias"])
@pytest.mark.parametrize(("dtype", "features"), [("float16", 64), ("float16", 128), ("float32", 64)])
def test_masked_attention_compiles_without_spills(dtype, features, mask):
    def function(q, k, v, given):
        scores = q @ k.mT / 8
        return (
            RACE["softmax"](np, np.where(given, scores, -np.inf) if mask == "causal" else scores + given) @ v
        )

    x, given = Spec((12, 1024, features), dtype), Spec((1024, 1024), "bool" if mask == "causal" else dtype)
    (kernel,) = strict(function).on("cuda-sm90").compile(x, x, x, given).kernels
    assert kernel.spill_bytes == 0


@pytest.mark.parametrize(
    "shapes", [[(70, 50), (50, 90)], [(3, 5), (5, 2)], [(70, 50), (50,)], [(9, 9000), (9000, 9)]]
)
def test_a_fused_product_of_bfloat16_gives_numpys_float32(shapes):
    a, b = (whole_numbers(shape, bfloat16, k) for k, shape in enumerate(shapes))
    with emulator.counting() as counts:
        assert_array_equal(
            strict(lambda a, b: a[::-1] @ b + 1).on("cuda-emu")(a, b), a[::-1] @ b + 1, strict=True
        )
    assert counts.instructions("mma") or b.shape != (50, 90)


def test_a_long_product_with_a_small_result_has_blocks_for_every_processor():
    x = Spec((1_000_000, 64), "float32")
    program = strict(lambda x, y: x.T @ y).on("cuda-sm90").compile(x, x)
    assert program.kernels[0]._code.loaded.module.blocks >= 132
    a = whole_numbers((33_001, 20), "f4")
    assert_array_equal(strict(lambda x, y: x.T @ y).on("cuda-emu")(a, a[::-1]), a.T @ a[::-1])


def test_an_edge_ends_no_loop_whose_offset_does_not_move():
    @plait.kernel("(n),(k)->(n)")
    def spaced(x, step, y):
        value = pl.load(x, (0,), ())
        pl.for_loop(10)(lambda i: pl.atomic_add(y, (i * step.shape[0],), value))

    for step, expected in ((0, [10, 0, 0]), (2, [1, 0, 1])):
        assert spaced.on("cuda-emu")(np.ones(3, "f4"), np.ones(step, "f4")).tolist() == expected


@pytest.mark.parametrize("far", [2**62, -(2**63)])
def test_a_pipelined_load_from_far_outside_gives_zeros(far):
    @plait.kernel("(n),(m,8)->(8)", out=Spec((8,), "float32"))
    def kernel(rows, x, y):
        first = pl.load(rows, (0,), ())

        @pl.for_loop(rows.shape[0], init_args=[pl.constant((8,), "float32", 0)], stages=2)
        def loop(i, total):
            return total + pl.load(x, (first + i, 0), (8,))

        pl.store(y, (0,), loop[0])

    x = whole_numbers((3, 8), "f4")
    assert_array_equal(kernel.on("cuda-emu")(np.array([1, 0]), x), x[1:].sum(0))
    assert not kernel.on("cuda-emu")(np.array([far, 0]), x).any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("features", "causal"), [(64, False), (128, True)])
def test_plaits_own_attention_has_both_products_on_tensor_cores(dtype, features, causal):
    q, k, v = (np.random.default_rng(n).standard_normal((n, 64, features)).astype(dtype) for n in (2, 1, 1))
    with emulator.counting() as counts:
        result = plait.attention.on("cuda-emu")(q, k, v, causal=causal)
    expected = plait.attention.on("eager")(*[x.astype("f8") for x in (q, k, v)], causal=causal)
    eps = float(ml_dtypes.finfo(dtype).eps)
    assert_allclose(result.astype("f8"), expected, rtol=eps, atol=eps / 100)
    assert counts.instructions("mma") == 3 * (2 * 64 * 64 * features) // (16 * 8 * 16)
    large, shared = Spec((2, 16, 4096, features), dtype), Spec((2, 4, 4096, features), dtype)
    program = plait.attention.on("cuda-sm90").compile(large, shared, shared, causal=causal)
    assert "cp.async.cg" in program.source("ptx") and "mma.sync" in program.source("ptx")
    assert [kernel.spill_bytes for kernel in program.kernels] == [0]


@pytest.mark.parametrize(("dtype", "gap"), [("float16", 40), ("bfloat16", 100)])
def test_a_weight_too_small_for_half_precision_still_carries_an_infinity(dtype, gap):
    q, k, v = np.ones((32, 1), dtype), np.zeros((32, 1), dtype), np.ones((32, 16), dtype)
    k[5], v[5, 0] = -gap, np.inf
    result = plait.attention.on("cuda-emu")(q, k, v).astype("f4")
    assert_array_equal(result, plait.attention.on("eager")(q, k, v).astype("f4"))
    assert np.isposinf(result[:, 0]).all()


def test_equal_kernels_each_have_their_own_line_in_a_race():
    def first(x, y):
        pl.store(y, (0,), whole(x))

    def second(x, y):
        pl.store(y, (0,), whole(x))

    for function in (first, second):
        line = f"test_cuda_tiles.py:{function.__code__.co_firstlineno + 1}"
        with pytest.raises(plait.RaceError, match=line):
            plait.kernel("(32)->(32)", grid=2)(function).on("cuda-emu")(np.ones(32))

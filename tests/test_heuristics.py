"""What the segmenter and the heuristics make of each kind of fusion: few kernels, vectors, little scratch."""

import re
import tracemalloc

import numpy as np
import pytest
from fusing import strict
from guard_pages import guarded
from numpy.testing import assert_allclose, assert_array_equal

import plait
from plait.auto.heuristics import auto_schedule
from plait.auto.segment import segment
from plait.compiler.backend import fusion_loops
from plait.cpu import codegen, jit
from plait.cpu.target import TARGETS


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def normalise(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def group_norm(x, weight):
    return normalise(x.reshape(x.shape[0], 8, -1)).reshape(x.shape) * weight[:, None, None]


def layer_norm_backward(dy, x, weight):
    scale = 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    unit, g = (x - x.mean(-1, keepdims=True)) * scale, dy * weight
    dx = (g - g.mean(-1, keepdims=True) - unit * (g * unit).mean(-1, keepdims=True)) * scale
    return dy.sum(0), dx, (dy * unit).sum(0)


def dear_batch_norm(x):
    return normalise(np.tanh(x) * np.exp(-x * x), (0, 1))


def arrays(shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [guarded(rng.standard_normal(shape, np.float32).astype(dtype)) for shape in shapes]


def listed(result):
    return result if isinstance(result, tuple) else (result,)


ONE_KERNEL = {
    "pointwise": (lambda x, b: np.tanh(x + b), [(300, 501), (501,)]),
    "several results": (lambda x, y: (x + y, x * y, (x + y) * 2), [(70_001,)] * 2),
    "transposing": (lambda a, b: a + b.T, [(531, 270), (270, 531)]),
    "rotating halves": (lambda x: np.concatenate([-x[..., 64:], x[..., :64]], -1) * x, [(40, 30, 128)]),
    "stencil": (lambda u: u[1:-1, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:], [(300, 300)]),
    "channels": (lambda x: np.stack([x[..., 2], x[..., 0] * x[..., 1], x[..., 0]], -1), [(200, 201, 3)]),
    "colour matrix": (lambda x, m: np.maximum(x @ m, 0), [(200, 201, 3), (3, 3)]),
    "inner reduction": (lambda x: x.sum(1), [(500, 1001)]),
    "outer reduction": (lambda x: x.mean(0), [(5000, 201)]),
    "wide outer reduction": (lambda x: x.max(0), [(40, 20_001)]),
    "inner and outer axes": (lambda x: x.sum((0, 2)), [(30, 3, 4001)]),
    "whole array": (lambda x: (x.min(), x.sum(), x.argmax()), [(700, 701)]),
    "nested reductions": (lambda p, c: ((p[:, None] - c) ** 2).sum(-1).min(-1), [(3001, 8), (50, 8)]),
    "small matrices": (lambda a, b: a @ b + a.mT, [(20_001, 3, 3)] * 2),
    "rows of 3": (softmax, [(50_001, 3)]),
    "rows of 50": (softmax, [(3000, 50)]),
    "rows of 1000": (softmax, [(300, 1000)]),
    "rows of a million": (softmax, [(2, 1_000_000)]),
    "many long rows": (normalise, [(9, 200_001)]),
    "one row": (normalise, [(1_000_000,)]),
    "columns": (lambda x: softmax(x, 0), [(200, 3001)]),
    "columns of 3": (lambda x: normalise(x, 0), [(200_001, 3)]),
    "batch norm, channels last": (lambda x: normalise(x, (0, 1, 2)), [(20, 14, 14, 200)]),
    "batch norm, channels first": (lambda x: normalise(x, (0, 2, 3)), [(6, 20, 30, 30)]),
    "group norm": (group_norm, [(4, 32, 30, 30), (32,)]),
    "layer norm backward": (layer_norm_backward, [(1001, 300), (1001, 300), (300,)]),
}


@pytest.mark.parametrize("width", ["16", "32", "64"])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_vectorised_threaded_kernel(name, width, monkeypatch):
    monkeypatch.setenv("PLAIT_VECTOR_BYTES", width)
    function, shapes = ONE_KERNEL[name]
    arguments = arrays(shapes)
    program = strict(function).compile(*arguments)
    loops = program.source("loops")
    assert len(program.kernels) == 1
    assert "block.x" in loops
    assert re.search(r"v0\[ramp\([^\]]*, 1, \d+\)", loops), "the first input is not read by whole vectors"
    expected = function(*[x.astype(np.float64) for x in arguments])
    for got, wanted in zip(listed(program(*arguments)), listed(expected), strict=True):
        assert_allclose(got, wanted, rtol=0, atol=1e-6 * np.abs(wanted).max())


@pytest.mark.parametrize("width", ["16", "32", "64"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a * b.T).sum(0),
        lambda a, b: (a * a * b.T).sum(1),
        lambda a, b: ((a - b.T) ** 2).sum(),
        lambda a, b: (a - b.T).max(1),
        lambda a, b: (a * b.T).sum(1) / (b * b).sum(0),
        lambda a, b: (a * a * b.T).sum(1)[:256] + a.sum(0)[:256],
        lambda a, b: softmax(a + b.T),
        lambda a, b: normalise(a + b.T, 0),
    ],
)
def test_reductions_do_not_gather_an_operand_that_lies_across_them(function, width, monkeypatch):
    monkeypatch.setenv("PLAIT_VECTOR_BYTES", width)
    fused = strict(function)
    for rows, columns in (512, 256), (531, 270), (529, 275):
        a, b = arrays([(rows, columns), (columns, rows)])
        expected = function(a.astype(np.float64), b.astype(np.float64))
        assert_allclose(fused(a, b), expected, rtol=0, atol=1e-6 * np.abs(expected).max())
    for rows, columns in (512, 256), (512, 512):
        loops = strict(function).compile(*arrays([(rows, columns), (columns, rows)])).source("loops")
        assert set(re.findall(r"v[01]\[ramp\([^\]]*, (\d+), \d+\)\]", loops)) == {"1"}


@pytest.mark.parametrize("shape", [(531, 270), (300, 300)])
def test_an_array_that_is_reduced_as_it_is_and_transposed_is_read_once(shape):
    def cosine(a, b):
        return (a * b.T).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(0))

    a, b = arrays([shape, shape[::-1]])
    program = strict(cosine).compile(a, b)
    assert len(program.kernels) == 1
    assert_allclose(program(a, b), cosine(a.astype(np.float64), b.astype(np.float64)), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "shapes", "fetched"),
    [
        (lambda a, b: a + b, [(600, 501), (501,)], ["load", "store"]),
        (lambda a: a[2:] + a[1:-1] + a[:-2], [(600, 501)], ["load", "store"]),
        (lambda a: a.sum(), [(600, 501)], ["load"]),
        (lambda a: a[:, :100] * 2, [(600, 501)], []),
        (lambda a: a * 2, [(60, 501)], []),
    ],
)
def test_only_long_runs_of_memory_are_prefetched(function, shapes, fetched):
    arguments = arrays(shapes)
    program = strict(function).compile(*arguments)
    writes = re.findall(r"call void @llvm.prefetch.p0\(ptr \S+, i32 (\d)", program.source("llvm"))
    assert [("load", "store")[int(write)] for write in sorted(set(writes))] == fetched
    assert writes.count("0") <= 4, "one run of loads, of four lines a step at most"
    assert_allclose(program(*arguments), function(*arguments), rtol=1e-5)


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_allocates_its_outputs_and_little_else(name):
    function, shapes = ONE_KERNEL[name]
    arguments = arrays(
        [(shape[0] * 4, *shape[1:]) if shape[0] == shapes[0][0] else shape for shape in shapes]
    )
    if name == "transposing":
        arguments[1] = arguments[0].T.copy()
    program = strict(function).compile(*arguments)
    program(*arguments)
    tracemalloc.start()
    try:
        results = listed(program(*arguments))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < peak < sum(result.nbytes for result in results) + arguments[0].nbytes / 8


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["rows of 50", "transposing", "batch norm, channels last"])
def test_every_target_gets_vectors_of_its_own_width(name, target):
    function, shapes = ONE_KERNEL[name]
    (part,) = segment(strict(function).compile(*arrays(shapes))._compiled.graph)
    machine = TARGETS[target]
    assembly = jit.assembly(
        codegen.emit(fusion_loops(auto_schedule(part.fusion, machine), machine), machine), machine
    )
    assert {"sse4": "xmm", "avx2": "ymm", "avx512": "zmm", "neon": ".4s"}[target] in assembly


def test_a_variance_takes_one_pass_only_where_a_second_would_miss_the_cache():
    fused = strict(lambda x: ((x - x.mean(0)) ** 2).mean(0))
    assert "welford" in fused.explain(plait.Spec((50_000, 512), "float32"))
    assert "welford" not in fused.explain(plait.Spec((50, 512), "float32"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ((x - x.sum(0) / 7) ** 2).sum(0),
        lambda x: ((x - x.mean(1)) ** 2).sum(1),
        lambda x: ((x - x.mean(1, keepdims=True)) ** 2).sum(0),
        lambda x: ((x - (x + 1).mean(0)) ** 2).sum(0),
        lambda x: ((x - x.mean(0)) * (x + x.mean(0))).sum(0),
        lambda x: ((x - x.mean(0)) ** 2).max(0),
    ],
)
def test_what_only_looks_like_a_variance_is_left_alone(function):
    (x,) = arrays([(1000, 1000)])
    assert "welford" not in strict(function).explain(x)
    assert_allclose(strict(function)(x), function(x.astype(np.float64)), rtol=1e-6)


def test_a_row_that_is_dear_to_recompute_is_kept_and_computed_within_its_first_pass():
    text = strict(softmax).explain(plait.Spec((4096, 1024), "float32"))
    assert text.count("compute_with") == 1
    assert strict(softmax).compile(plait.Spec((4096, 1024), "float32")).source("loops").count("exp") == 1


def test_outer_normalisation_of_a_dear_value_uses_welford_and_compute_with():
    (x,) = arrays([(64, 100, 200)])
    text = strict(dear_batch_norm).explain(x)
    assert " in 1 kernel" in text
    assert "welford" in text
    assert "compute_with" in text
    assert_allclose(strict(dear_batch_norm)(x), dear_batch_norm(x.astype(np.float64)), atol=2e-6)


def test_layer_norm_backward_takes_all_its_sums_in_one_parallel_loop():
    specs = [plait.Spec(shape, "float32") for shape in [(8192, 768), (8192, 768), (768,)]]
    loops = strict(layer_norm_backward).compile(*specs).source("loops")
    assert loops.count(" in block.") == 1
    assert max(int(size) for size in re.findall(r"allocate .*\[(\d+)\]", loops)) <= 32 * 1024


@pytest.mark.parametrize("special", [0.0, np.inf, np.nan, 1e-30, 1e18])
def test_dividing_by_a_norm_keeps_special_values(special):
    def unit(x):
        return x / np.sqrt((x * x).sum(-1, keepdims=True))

    x = np.zeros((600, 100), np.float32)
    x[:, ::7] = special
    assert "reciprocal" in strict(unit).explain(x)
    with np.errstate(all="ignore"):
        assert_allclose(strict(unit)(x), unit(x), rtol=3e-7)


@pytest.mark.parametrize("function", [softmax, normalise])
@pytest.mark.parametrize("shape", [(4003, 10), (7, 3, 97, 50)])
def test_brief_rows_go_through_each_pass_together(function, shape):
    (x,) = arrays([shape])
    program = strict(function).compile(x)
    assert len(re.findall(r"for i\d+ in range\(min\(.*, 8\)\)", program.source("loops"))) >= 3
    assert_allclose(program(x), function(x.astype(np.float64)), rtol=0, atol=2e-6)


def test_only_large_outputs_are_streamed():
    fused = strict(lambda x: x + 1)
    assert "!nontemporal" not in fused.compile(plait.Spec((100_000,), "float32")).source("llvm")
    (x,) = arrays([(8_000_003,)])
    program = fused.compile(x)
    assert re.search(r"movnt|stnp", program.source("asm"))
    assert_array_equal(program(x), x + 1)
    pixels, colour = x[:7_999_998].reshape(-1, 3), np.float32([1, 2, 3])
    program = strict(lambda a: a * colour).compile(pixels)
    assert re.search(r"movnt|stnp", program.source("asm"))
    assert_array_equal(program(pixels), pixels * colour)


def test_explain_says_why_it_cut():
    text = strict(lambda x: softmax(softmax(x, 1), 0)).explain(plait.Spec((1000, 1000), "float32"))
    assert " in 2 kernels" in text
    assert "cut because it runs across the rows" in text
    assert "reads 4,012,000 bytes, writes 4,000,000 bytes" in text


def repeated(step, times):
    def function(x):
        y = x
        for k in range(times):
            y = step(y, x, k)
        return y

    return function


@pytest.mark.parametrize(
    "function",
    [
        repeated(lambda y, x, k: np.abs(y * 0.75 + x) - 0.5, 2500),
        repeated(lambda y, x, k: y.T.reshape(6, 10), 60),
        repeated(lambda y, x, k: np.concatenate([y[1:], y[:1]]) + 1, 200),
        repeated(lambda y, x, k: np.concatenate([y[:1], (y[2:] + y[:-2]) * 0.5, y[-1:]]), 100),
        repeated(lambda y, x, k: y - y.max(k % 2, keepdims=True) + x, 100),
        lambda x: np.stack([x[k % 6] * (k + 2) for k in range(300)]),
    ],
)
def test_long_programs_are_cut_into_kernels_of_bounded_size(function):
    (x,) = arrays([(6, 10)])
    program = strict(function).compile(x)
    assert max(len(kernel.source("graph").splitlines()) for kernel in program.kernels) < 1000
    assert_array_equal(program(x), function(x))


@pytest.mark.parametrize("shape", [(5, 0, 2), (0, 3, 2), (2, 3, 0)])
def test_empty_arrays_reshape_and_need_no_kernel(shape):
    def function(x, y):
        return x.reshape(-1) + y.max(), x.T.ravel() * 2, np.concatenate([x, x], None)

    arguments = np.ones(shape, np.float32), np.ones(9, np.float32)
    program = strict(function).compile(*arguments)
    assert not program.kernels
    for got, expected in zip(program(*arguments), function(*arguments), strict=True):
        assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("shape", [(None,), (None, 3), (None, None), (None, None, 100)])
def test_run_time_sizes_are_scheduled_as_large_ones(shape):
    program = strict(softmax).compile(plait.Spec(shape, "float32"))
    assert "block.x" in program.source("loops")
    for extent in (1, 70):
        (x,) = arrays([[n or extent for n in shape]])
        assert_allclose(program(x), softmax(x.astype(np.float64)), rtol=1e-6)


def test_a_welford_across_rows_rides_along_with_a_row_kernel():
    def function(x):
        return softmax(x, (1, 2)), *plait.welford(x, (0, 2))[:2]

    (x,) = arrays([(100, 20, 400)])
    program = strict(function).compile(x)
    assert program.source("loops").count(" in block.") == 1
    for got, wanted in zip(program(x), function(x.astype(np.float64)), strict=True):
        assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


def test_a_reduction_across_a_stack_is_written_out():
    def across(x, y, w):
        return (
            np.dot(w[:3], np.array([x.ravel(), y.ravel(), (x * y).ravel()])),
            (np.stack([x, y, x * y, x**0, -y], 1) * w[:, None]).sum(1, keepdims=True),
            np.moveaxis(np.stack([x - y, y], -1), -1, 1).max(1),
            np.stack([x > 0, y > 0]).all(0),
            np.signbit(np.stack([-0.0 * abs(y), -0.0 * y * y]).sum(0)),
        )

    x, y, w = (np.rint(4 * each) for each in arrays([(100, 200), (100, 200), (5,)]))
    x, y = x.copy(), y[::-1]
    x[0, :3] = np.nan, np.inf, -0.0
    program = strict(across).compile(x, y, w)
    assert "concatenate" not in strict(across).explain(x, y, w)
    with np.errstate(all="ignore"):
        for got, wanted in zip(program(x, y, w), across(x, y, w), strict=True):
            assert_array_equal(got, wanted, strict=True)


def test_both_sides_of_a_cut_share_a_dear_value():
    def series(x):
        base, total = np.tanh(np.log(x * x + 1)), 0
        for k in range(1, 300):
            total = total + k * base
        return total

    text = strict(series).explain(plait.Spec((100_000,), "float64"))
    assert "kernel1" in text
    assert text.count("np.tanh") == 1

"""Faults that users of similar compilers have met, each with its right value.

Others stand with their subjects:

- layouts, indices and output memory in test_calling, test_indexing and test_memory;
- products, online softmax and Welford's form in test_products, test_attention and test_welford;
- `cdiv`, loops and tuning in test_lang_tiles, test_lang_control, test_pipelines and test_autotune;
- captured state in test_capture and test_fallback;
- the disk cache, the thread pool and streams in test_disk, test_threads and test_streams;
- those of a back end for `torch.compile` in test_torch_backend.
"""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fusing import assert_same, strict
from ml_dtypes import bfloat16
from targets import COMPILED

import plait
from plait import compiler
from plait.runtime import threads

INF, NAN = np.inf, np.nan
# It runs on threads or several blocks, is too long for a row in the cache, and ends in a part of a vector.
LARGE = (1 << (17 if COMPILED == "cuda-emu" else 20)) + 3
sizes = pytest.mark.parametrize("size", [3, LARGE])


@pytest.fixture(params=[16, 32, 64] if COMPILED == "cpu" else [16])
def width(request, monkeypatch):
    monkeypatch.setenv("PLAIT_VECTOR_BYTES", str(request.param))


each_width = pytest.mark.usefixtures("width")


def run(function, *args):
    return strict(function)(*args)


def repeated(values, size, dtype="f4"):
    return np.resize(np.array(values, dtype), size)


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


# Values


@each_width
@sizes
def test_extremes_find_nan_and_the_first_of_a_tie(size):
    extremes = strict(lambda x: (x.max(), x.min(), x.argmax(), x.argmin()))
    for place in (0, size // 2, size - 1):
        x = repeated([INF, 6, 8], size)
        x[place] = x[-1] = NAN
        np.testing.assert_array_equal(extremes(x), [NAN, NAN, place, place])
    assert extremes(repeated([5, 7, 7], size)) == (7, 5, 1, 0)
    assert extremes(repeated([-INF], size)) == (-INF, -INF, 0, 0)


@each_width
@pytest.mark.parametrize(("shape", "axis"), [((2, 3), 1), ((2, 5000), 1), ((2, LARGE), 1), ((LARGE, 2), 0)])
def test_softmax_of_minus_infinity(shape, axis):
    x = np.full(shape, -INF, "f4")
    np.moveaxis(x, axis, 1)[1, -1] = 0
    masked, last = np.moveaxis(run(softmax, x, axis), axis, 1)
    assert np.isnan(masked).all()
    assert last[-1] == 1
    assert not last[:-1].any()


@each_width
@sizes
def test_nothing_is_contracted_or_replaced_by_a_reciprocal(size):
    x = np.random.default_rng(0).uniform(1, 2, (2, size)).astype("f4")
    weights = run(lambda x, s: softmax(x * s), x, 1.1e10)
    assert np.isfinite(weights).all()
    np.testing.assert_allclose(weights.sum(-1), 1, rtol=1e-6)
    assert not run(lambda a, b: np.sqrt(a * a - b * b), x, x.copy()).any()
    scaled = strict(lambda x: x / x.max())
    for top in (41, 47, 55):  # in float32, each times its reciprocal is below 1
        x[1, -1] = top
        assert scaled(x)[1, -1] == 1


@each_width
@pytest.mark.parametrize(("shape", "axis"), [((2,), 0), ((LARGE,), 0), ((2, LARGE), 1), ((1 << 15, 70), 0)])
def test_an_infinite_mean_beside_its_variance(shape, axis):
    moments = strict(lambda x: (x.mean(axis), x.var(axis)))
    for place in (0, -1):
        x = np.ones(shape, "f4")
        np.moveaxis(x, axis, 0)[place] = INF
        mean, variance = moments(x)
        assert (mean == INF).all()
        assert np.isnan(variance).all()


@each_width
@sizes
def test_float16_overflows_between_operations(size):
    assert_same(run(lambda x: x * x / x, repeated([300], size, "f2")), repeated([INF], size, "f2"))


@each_width
@pytest.mark.parametrize(("count", "others"), [(4096, 1), (4096, 600), (1 << 21, 1), (1 << 20, 3)])
@pytest.mark.parametrize("axis", [0, 1])
def test_variance_of_values_far_from_zero(count, others, axis):
    x = np.moveaxis(np.tile(repeated([99_999, 100_001], count), (others, 1)), 1, axis).copy()
    np.testing.assert_allclose(run(lambda x: x.var(axis), x), 1, rtol=1e-6)


@each_width
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1 << 20,), 0),
        ((3, 1 << 20), 1),
        ((1 << 20, 3), 0),
        ((1 << 20, 17), 0),
        ((2, 1 << 20, 2), 1),
        ((1 << 10, 3, 1 << 10), (0, 2)),
    ],
)
def test_a_long_sum_keeps_six_digits(shape, axis):
    np.testing.assert_allclose(run(lambda x: x.sum(axis), np.full(shape, 0.1, "f4")), 104_857.6, rtol=1e-6)


@each_width
@sizes
@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "f4"])
def test_division_rounds_down(size, dtype):
    a, b = repeated([-7, 7, -7], size, dtype), repeated([2, -2, -2], size, dtype)
    expected = repeated([-4, -4, 3], size, dtype), repeated([1, -1, -1], size, dtype)
    assert_same(run(lambda a, b: (a // b, a % b), a, b), expected)


@each_width
def test_division_rounds_down_in_index_arithmetic():
    program = strict(lambda x: x[-x.shape[0] // 2 :] + (-x.shape[0]) % 4).compile(plait.Spec((None,), "i8"))
    assert program(np.arange(7)).tolist() == [4, 5, 6, 7]


@each_width
@sizes
@pytest.mark.parametrize("dtype", ["i1", "i4", "i8"])
def test_integer_division_never_traps(size, dtype):
    least = np.iinfo(dtype).min
    a, b = repeated([7, least, least], size, dtype), repeated([0, 0, -1], size, dtype)
    zeros = np.zeros(size, dtype)
    results = run(lambda a, b: (a // b, a % b, a // 0, a % 0, a // -1), a, b)
    assert_same(
        results,
        (
            repeated([0, 0, least], size, dtype),
            zeros,
            zeros,
            zeros,
            repeated([-7, least, least], size, dtype),
        ),
    )


@each_width
@sizes
def test_int8_wraps_before_it_is_widened(size):
    result = run(lambda x: (x * 30 + 30).astype("i4"), repeated([4], size, "i1"))
    assert_same(result, repeated([-106], size, "i4"))


@each_width
@sizes
def test_python_numbers_take_the_dtype_of_the_array(size):
    results = run(lambda x, y, s: (x + 0.5, x**3, y * s), repeated([2], size), np.ones(size), 1 / 3)
    assert_same(results, (repeated([2.5], size), repeated([8], size), np.full(size, 1 / 3)))


@each_width
@sizes
@pytest.mark.parametrize("half", [bfloat16, np.float16])
def test_a_cast_to_half_precision_and_back_rounds(size, half):
    result = run(lambda x: x.astype(half).astype("f4"), repeated([1 + 2**-12], size))
    assert_same(result, np.ones(size, "f4"))


@each_width
@sizes
def test_bfloat16_rounds_to_nearest_and_ties_to_even(size):
    result = run(lambda x: x.astype(bfloat16), repeated([3.14, 1 + 2**-8, 1 + 3 * 2**-8], size))
    assert_same(result.astype("f4"), repeated([3.140625, 1, 1 + 2**-6], size))


@each_width
@pytest.mark.parametrize(("rows", "columns", "size"), [(3, 4, 10), (LARGE, 3, LARGE), (3, LARGE, 1001)])
def test_padding_lanes_never_count(rows, columns, size):
    assert_same(run(lambda x: x.max(1), np.full((rows, columns), -1, "f4")), np.full(rows, -1, "f4"))
    assert run(lambda x: np.exp(x).sum(), np.zeros(size, "f4")) == size


# Shapes and memory


def test_empty_arrays():
    assert_same(run(lambda x: x.sum(1), np.ones((0, 10))), np.zeros(0))
    assert_same(run(lambda a, b: (a * b).sum(1), np.ones((10, 0)), np.ones(0)), np.zeros(10))
    with pytest.raises(ValueError, match="zero-size array"):
        run(lambda x: x.max(), np.ones(0))


@pytest.mark.parametrize(("to", "source"), [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:])])
def test_a_large_array_is_shifted_within_itself(to, source):
    def shift(x):
        x[to] = x[source]
        return x

    assert_same(run(shift, np.arange(LARGE)), shift(np.arange(LARGE)))


def test_one_large_array_as_input_and_as_output():
    def mirror(x, out):
        return np.subtract(x, x[::-1], out=out)

    fused, x = strict(mirror), np.arange(LARGE)
    expected = fused(x, np.empty_like(x))
    assert fused(x, x) is x
    assert_same((x, expected), (2 * np.arange(LARGE) - (LARGE - 1),) * 2)


@pytest.fixture(scope="module")
def zero_pages():
    """Bytes that take memory only where they are written."""
    return np.frombuffer(mmap.mmap(-1, (1 << 32) + (1 << 20), mmap.MAP_PRIVATE), np.uint8)


@each_width
@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[::-1, ::-2], lambda x: x.T], ids=["rows", "back", "T"]
)
def test_offsets_past_31_bits(zero_pages, dtype, view):
    whole = zero_pages.view(dtype)
    x = np.lib.stride_tricks.as_strided(whole, (17, 70), (1 << 28, whole.itemsize))
    x[...] = np.random.default_rng(0).integers(1, 200, x.shape)

    def function(x):
        return x + 1, x.sum(0), x.max(1), x.argmax(), x[-1] * 2, x - x.min(-1, keepdims=True)

    assert_same(run(function, view(x)), function(view(x)))


def test_a_slice_that_starts_past_31_bits(zero_pages):
    zero_pages[-100:] = np.arange(100)

    def function(x):
        return x[-100:] * 2, x[:: 1 << 28].sum(), x.reshape(-1, 1 << 20)[-1, -3:] + 1

    assert_same(run(function, zero_pages), function(zero_pages))


@pytest.mark.large
def test_a_position_past_31_bits():
    x = np.frombuffer(mmap.mmap(-1, (1 << 31) + 100, mmap.MAP_PRIVATE), np.uint8)
    x[-2] = 3
    assert run(lambda x: (x.argmax(), x.sum()), x) == ((1 << 31) + 98, 3)


# Caches and threads


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """A function that gives the number of compiles since both caches were emptied."""
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    compiler.clear_memory()
    before = compiler.counts["compiles"]
    return lambda: compiler.counts["compiles"] - before


@pytest.mark.parametrize(
    "function", [lambda x: x * 2 + 1, lambda x: x.sum(), softmax], ids=["map", "sum", "softmax"]
)
@pytest.mark.parametrize("sliced", ["outside", "inside"])
def test_sliding_windows_and_then_lengths_cost_a_handful_of_compiles(function, sliced, compiles):
    x = np.random.default_rng(0).uniform(1, 2, 300).astype("f4")
    fused = strict(function if sliced == "outside" else lambda x, start, stop: function(x[start:stop]))
    for start, stop in [(i, i + 64) for i in range(100)] + [(0, n) for n in range(1, 101)]:
        result = fused(x[start:stop]) if sliced == "outside" else fused(x, start, stop)
        np.testing.assert_allclose(result, function(x[start:stop]), rtol=1e-6, strict=True)
    assert 1 <= compiles() <= 6


@pytest.mark.parametrize("pool", [1, 4])
def test_threads_that_make_the_first_call_at_once_share_one_compile(pool, compiles):
    fused, start = strict(lambda x: x * 3 + 1), threading.Barrier(6)

    def call(value):
        start.wait()
        return fused(np.full(LARGE, value))

    before = threads.num_threads()
    plait.set_num_threads(pool)
    try:
        with ThreadPoolExecutor(6) as callers:
            results = list(callers.map(call, range(6)))
    finally:
        plait.set_num_threads(before)
    assert_same(results, [np.full(LARGE, value * 3 + 1) for value in range(6)])
    assert compiles() == 1

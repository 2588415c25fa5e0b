"""The elementary functions: errors against mpmath, special values against NumPy, and exact cases."""

import runpy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
from loop_runner import compile_elementwise

from plait.cpu.target import host_target
from plait.elementary import function

ROOT = Path(__file__).parents[1]
accuracy = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/accuracy.py")))

each_name = pytest.mark.parametrize("name", accuracy.TRUTH)
each_dtype = pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)


@cache
def compiled(name, dtype, lanes=None, target=None):
    formula = function(name, dtype)
    return compile_elementwise(formula, *formula.param_dtypes, lanes=lanes, target=target)


def run(name, dtype, *arguments):
    return compiled(name, dtype)(*[np.atleast_1d(np.asarray(x, dtype)) for x in arguments])


@cache
def inputs_for(name, dtype):
    random = accuracy.random_inputs(name, dtype, 1 << 15, np.random.default_rng(1))
    return [np.concatenate(pair) for pair in zip(accuracy.hard_inputs(name, dtype), random, strict=True)]


def special_inputs(name, dtype):
    info = np.finfo(dtype)
    largest_odd = 2.0 ** (info.nmant + 1) - 1
    sizes = [
        0,
        info.smallest_subnormal,
        info.smallest_normal,
        0.5,
        1 - info.epsneg,
        1,
        1 + info.eps,
        2,
        2.5,
        3,
    ]
    sizes += [largest_odd / 2, largest_odd, largest_odd + 1, info.max, np.inf, np.nan]
    sizes = np.array(sizes, dtype)
    # The formulas do integer arithmetic on floats, which must not turn a NaN's payload into a number.
    unsigned = f"u{dtype.itemsize}"
    payloads = sizes[-1:].view(unsigned) + np.array([1, 127, 1954, 2 ** (info.nmant - 1) - 1], unsigned)
    values = np.concatenate([sizes, payloads.view(dtype)])
    values = np.concatenate([values, -values])
    return [side.ravel() for side in np.meshgrid(*[values] * accuracy.ufunc(name).nin)]


def assert_same(actual, expected):
    """The same floats: zeros have signs, and NaNs are all alike."""
    expected = np.broadcast_to(np.asarray(expected, actual.dtype), actual.shape)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@each_dtype
@each_name
def test_within_two_ulp(name, dtype):
    inputs = inputs_for(name, dtype)
    error, arguments = accuracy.worst_error(name, inputs, run(name, dtype, *inputs), confirm=200)
    assert error <= 2, arguments


@each_dtype
@pytest.mark.parametrize("name", ["exp", "erf", "power"])
def test_the_measure_finds_one_bad_result(name, dtype):
    inputs = [np.linspace(0.6, 0.65, 100, dtype=dtype)] * accuracy.ufunc(name).nin
    results = run(name, dtype, *inputs)
    results[37] += 4 * np.spacing(results[37])
    error, arguments = accuracy.worst_error(name, inputs, results)
    assert 2 < error < 6 and arguments[0] == inputs[0][37]
    results[37] = np.nan
    assert accuracy.worst_error(name, inputs, results)[0] == np.inf


@each_dtype
@each_name
def test_special_values(name, dtype):
    inputs = special_inputs(name, dtype)
    results = run(name, dtype, *inputs)
    with np.errstate(all="ignore"):
        expected = accuracy.ufunc(name)(*inputs)
    special = (
        ~np.isfinite(expected) | (expected == 0) | np.any([np.isinf(x) | (x == 0) for x in inputs], axis=0)
    )
    if name.startswith("logaddexp"):  # a zero is an operand like any other
        special = ~np.isfinite(inputs).all(axis=0)
    assert_same(results[special], expected[special])
    error, arguments = accuracy.worst_error(name, inputs, results)
    assert error <= 2, arguments


@each_dtype
@each_name
def test_a_lane_depends_on_neither_its_neighbours_nor_the_width(name, dtype, monkeypatch):
    pairs = zip(inputs_for(name, dtype), special_inputs(name, dtype), strict=True)
    inputs = [np.concatenate([ordinary[::4], special]) for ordinary, special in pairs]
    alone = compiled(name, dtype, lanes=1)(*inputs)
    order = np.random.default_rng(2).permutation(len(alone))
    for width in ("16", "32", "64"):
        monkeypatch.setenv("PLAIT_VECTOR_BYTES", width)
        wide = compiled(name, dtype, target=host_target())
        assert_same(wide(*inputs), alone)
        assert_same(wide(*[x[order] for x in inputs]), alone[order])


@each_dtype
@pytest.mark.parametrize(
    ("name", "least", "greatest"),
    [
        ("sin", -1, 1),
        ("cos", -1, 1),
        ("tanh", -1, 1),
        ("erf", -1, 1),
        ("erfc", 0, 2),
        ("ndtr", 0, 1),
        ("expit", 0, 1),
        ("exp", 0, np.inf),
        ("expm1", -1, np.inf),
        ("cosh", 1, np.inf),
        ("arccosh", 0, np.inf),
        ("arcsin", -np.pi / 2, np.pi / 2),
        ("arccos", 0, np.pi),
        ("arctan", -np.pi / 2, np.pi / 2),
        ("arctan2", -np.pi, np.pi),
    ],
)
def test_results_span_the_range_and_stay_in_it(name, least, greatest, dtype):
    pairs = zip(inputs_for(name, dtype), special_inputs(name, dtype), strict=True)
    results = run(name, dtype, *map(np.concatenate, pairs))
    assert (np.nanmin(results), np.nanmax(results)) == (dtype.type(least), dtype.type(greatest))


@each_dtype
def test_odd_and_even_functions_are_exactly_so(dtype):
    odd = ["sin", "tan", "arcsin", "arctan", "sinh", "tanh", "arcsinh", "arctanh", "erf", "cbrt"]
    for name in [*odd, "cos", "cosh"]:
        (x,) = inputs_for(name, dtype)
        results = run(name, dtype, x)
        assert_same(run(name, dtype, -x), -results if name in odd else results)


@each_dtype
def test_powers_of_two_are_exact(dtype):
    info = np.finfo(dtype)
    k = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(dtype.type(1), k)
    assert_same(run("exp2", dtype, k), powers)
    assert_same(run("log2", dtype, powers), k)
    assert_same(run("power", dtype, 2, k), powers)
    assert_same(run("power", dtype, 0.5, -k), powers)
    assert_same(run("cbrt", dtype, powers[k % 3 == 0]), 2.0 ** (k[k % 3 == 0] // 3))


@each_dtype
def test_log10_counts_digits(dtype):
    precision = np.finfo(dtype)
    k = range(int(np.log10(precision.smallest_normal)), int(np.log10(precision.max)) + 1)
    assert_same(run("log10", dtype, [float(f"1e{i}") for i in k]), k)


@each_dtype
def test_whole_powers_and_roots_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(b, k, b**k) for b in range(-1000, 1001) for k in range(54) if b and abs(b**k) <= limit]
    base, exponent, exact = np.array(cases).T
    assert_same(run("power", dtype, base, exponent), exact)
    assert_same(run("cbrt", dtype, exact[exponent == 3]), base[exponent == 3])
    assert_same(run("power", dtype, exact[exponent == 2], 0.5), abs(base[exponent == 2]))

    (x,) = inputs_for("exp", dtype)
    assert_same(run("power", dtype, x, 1), x)


@each_dtype
def test_pythagorean_triples_are_exact_at_any_scale(dtype):
    info = np.finfo(dtype)
    m, n = np.tril_indices(40, -1)
    for exponent in (info.minexp - info.nmant, info.minexp // 2, 0, info.maxexp // 2, info.maxexp - 12):
        a, b, c = (
            np.ldexp(side.astype(dtype), exponent) for side in (m * m - n * n, 2 * m * n, m * m + n * n)
        )
        assert_same(run("hypot", dtype, a, -b), c)
    (x,) = inputs_for("exp", dtype)
    assert_same(run("hypot", dtype, x, 0), abs(x))


@each_dtype
@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("exp", [1], np.e),
        ("log", [2], np.log(2)),
        ("sin", [np.pi / 2], 1),
        ("cos", [np.pi], -1),
        ("cos", [1e-9], 1),
        ("arcsin", [1], np.pi / 2),
        ("arccos", [-1], np.pi),
        ("arctan", [1], np.pi / 4),
        ("arctan2", [5, 5], np.pi / 4),
        ("arctan2", [5, -5], 3 * np.pi / 4),
        ("tanh", [20], 1),
        ("erf", [6], 1),
        ("expm1", [-40], -1),
        ("erfc", [0], 1),
        ("ndtr", [0], 0.5),
        ("expit", [0], 0.5),
        ("logit", [0.5], 0),
        ("logaddexp", [0, 0], np.log(2)),
        ("logaddexp2", [[-1, 0, 7], [-1, 0, 7]], [0, 1, 8]),
        ("exp10", [range(11)], 10.0 ** np.arange(11)),
        ("sindg", [[90, 180, 270, 360, -180]], [1, -0.0, -1, 0, 0]),
        ("cosdg", [[90, 180, 270, 360, -90]], [-0.0, -1, 0, 1, -0.0]),
    ],
)
def test_familiar_values_are_correctly_rounded(name, arguments, expected, dtype):
    assert_same(run(name, dtype, *arguments), expected)


def test_equal_requests_give_one_function():
    assert function("exp", np.dtype("float32")) is function("exp", np.dtype("f4"))


@pytest.mark.host
def test_the_coefficients_are_what_the_script_writes():
    script = runpy.run_path(str(ROOT / "tools/fit_coefficients.py"))
    assert script["source"]() == script["OUTPUT"].read_text()


@each_dtype
def test_a_softmax_weight_is_a_scaled_exp_that_keeps_its_digits_where_exp_is_denormal(dtype):
    info = np.finfo(dtype)
    x = np.linspace(np.log(info.smallest_subnormal), 0, 2001).astype(dtype)
    expected = [float(mpmath.ldexp(mpmath.exp(float(each)), info.nmant + 1)) for each in x]
    np.testing.assert_allclose(run("weight", dtype, x), expected, 2 * info.eps)
    assert_same(run("weight", dtype, [x[0] - 2, info.min, -np.inf, np.nan]), [0, 0, 0, np.nan])


def test_float32_tanh_keeps_its_bound_at_every_input_where_it_comes_closest():
    x = np.arange(*np.float32([0.17, 0.26]).view("int32"), dtype="int32").view("float32")
    true = np.tanh(x.astype("float64"))
    error = np.abs(run("tanh", x.dtype, x) - true) / np.ldexp(1.0, np.frexp(true)[1] - 24)
    assert error.max() < 2


@each_dtype
def test_exp_of_a_nonpositive_number_has_the_bits_of_exp(dtype):
    (x,) = inputs_for("exp", dtype)
    underflow = np.log(np.finfo(dtype).smallest_subnormal)
    x = -np.abs(np.concatenate([x, np.linspace(0, 2 * underflow, 100_001), [np.inf, np.nan]], dtype=dtype))
    np.testing.assert_array_equal(run("exp_of_nonpositive", dtype, x), run("exp", dtype, x), strict=True)

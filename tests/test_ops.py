"""Every row of the op table, and every cast, against NumPy."""

import itertools
import platform
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from loop_runner import run_elementwise
from targets import COMPILED

from plait.base.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, HALVES, I64, SHORT_NAMES, U32, U64
from plait.cpu.target import host_target
from plait.graph.ops import OPS, row_of, scalar_form
from plait.loops.expr import const

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROUNDED = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "logaddexp2"),
    *("power", "float_power", "cbrt", "hypot"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
}
SPECIAL = {name: getattr(scipy.special, name) for name, op in OPS.items() if op.special and not op.ufunc}
# Which of two zeros these give depends on the element's position, or on the architecture.
EITHER_ZERO = {"fmax", "fmin"} | ({"maximum", "minimum"} if platform.machine() != "x86_64" else set())
INTEGERS = [dtype for dtype in SHORT_NAMES if dtype.kind in "iu"]
each_dtype = pytest.mark.parametrize("dtype", SHORT_NAMES, ids=SHORT_NAMES.get)


@pytest.fixture(params=["scalar", "16", "32", "64"] if COMPILED == "cpu" else ["scalar"])
def lanes(request, monkeypatch):
    if request.param == "scalar":
        return 1
    monkeypatch.setenv("PLAIT_VECTOR_BYTES", request.param)
    return host_target().vector_bytes // 4


def special(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        values = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 300, 2**24, np.inf, np.nan, 1 - float(info.epsneg)]
        values = np.array([*values, info.max, info.tiny, info.smallest_subnormal], np.float64).astype(dtype)
        return np.concatenate([values, -values])
    info = np.iinfo(dtype)
    values = [
        0,
        1,
        2,
        3,
        7,
        30,
        63,
        64,
        65,
        info.bits - 1,
        info.bits,
        info.max,
        info.max - 1,
        info.max // 2 + 1,
    ]
    values = np.array(values, dtype)
    return np.concatenate([values, -values, np.array([info.min], dtype)])


def random(dtype, rng, count=1500):
    """Random bits, and numbers of every size that an integer can have."""
    bits = rng.integers(0, 2 if dtype == BOOL else 256, count * dtype.itemsize, np.uint8).view(dtype)
    if dtype in FLOATS:
        bits[np.isnan(bits)] = np.nan  # C libraries disagree about signalling NaNs
        sized = rng.normal(size=count) * 2.0 ** rng.integers(-8, 30, count)
    else:
        sized = rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)
    return np.concatenate([bits, sized.astype(dtype), (rng.normal(size=count) * 9).astype(I64).astype(dtype)])


def operands(*dtypes):
    rng = np.random.default_rng(0)
    grid = np.meshgrid(*map(special, dtypes))
    return [np.concatenate([axis.ravel(), random(axis.dtype, rng)]) for axis in grid]


def assert_same_bits(actual, expected, name, inputs, either_zero=False):
    assert actual.dtype == expected.dtype, name
    wrong = actual.view(f"u{actual.itemsize}") != expected.view(f"u{actual.itemsize}")
    if actual.dtype in FLOATS:
        wrong &= ~(np.isnan(actual) & np.isnan(expected)) & ~(either_zero & (actual == expected))
    assert not wrong.any(), (name, [array[wrong][:4] for array in (*inputs, actual, expected)])


def loops(dtypes):
    """The rows that NumPy has a loop of for `dtypes`, with the dtype of the result."""
    for name, op in OPS.items():
        if op.ufunc is not None and op.ufunc.nin == len(dtypes):
            try:
                *inputs, output = op.ufunc.resolve_dtypes((*dtypes, None))
            except TypeError:
                continue
            if tuple(inputs) == dtypes:
                yield name, output


def run_rows(rows, arrays, lanes):
    results = run_elementwise(
        lambda *args: [scalar_form(name, args, output) for name, output in rows], *arrays, lanes=lanes
    )
    return zip([name for name, _ in rows], results if rows[1:] else [results], strict=True)


def check_exact_rows(dtypes, lanes):
    arrays = operands(*dtypes)
    rows = [row for row in loops(dtypes) if row[0] not in ROUNDED]
    for name, actual in run_rows(rows, arrays, lanes):
        assert_same_bits(actual, OPS[name].ufunc(*arrays), name, arrays, name in EITHER_ZERO)


@each_dtype
@pytest.mark.parametrize("arity", [1, 2])
def test_exact_rows_give_numpys_bits(dtype, arity, lanes):
    check_exact_rows((dtype,) * arity, lanes)


@pytest.mark.parametrize("dtypes", [(I64, U64), (U64, I64)], ids=str)
def test_signed_compares_with_unsigned(dtypes, lanes):
    assert len(list(loops(dtypes))) >= 6
    check_exact_rows(dtypes, lanes)


def test_every_row_is_named_after_its_ufunc_and_has_a_loop_that_is_tested():
    assert all(op.ufunc is None or op.ufunc is getattr(np, name) for name, op in OPS.items())
    tested = {name for dtype in SHORT_NAMES for arity in (1, 2) for name, _ in loops((dtype,) * arity)}
    assert OPS.keys() - tested == {"where", "clip", "weight", "ldexp", *SPECIAL}


def test_a_row_is_found_by_identity():
    assert row_of(scipy.special.erfc) is OPS["erfc"]
    assert row_of(scipy.special.expm1) is row_of(np.expm1) is OPS["expm1"]
    assert row_of(scipy.special.erfcx) is None
    assert row_of(SimpleNamespace(__name__="expm1")) is None


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
@pytest.mark.parametrize("whole", [np.dtype("i4"), I64], ids=str)
def test_ldexp_rounds_once(dtype, whole, lanes):
    x, n = operands(dtype, whole)
    x, n = np.tile(x, 2), np.concatenate([n, n % 4400 - 2200 >> 8 - dtype.itemsize])
    ((_, actual),) = run_rows([("ldexp", dtype)], (x, n), lanes)
    assert_same_bits(actual, np.ldexp(x, n), "ldexp", [x, n])


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("arity", [1, 2])
def test_rounded_rows_call_the_right_function(dtype, arity):
    """Their accuracy over the whole range is measured with the elementary functions."""
    arrays = [np.random.default_rng(k).uniform(-1, 3, 200).astype(dtype) for k in range(arity)]
    rows = [row for row in loops((dtype,) * arity) if row[0] in ROUNDED]
    if dtype != F64:  # SciPy's own float64 is not that accurate
        rows += [(name, dtype) for name, ufunc in SPECIAL.items() if ufunc.nin == arity]
    for name, actual in run_rows(rows, arrays, 4):
        expected = (OPS[name].ufunc or SPECIAL[name])(*[array.astype(F64) for array in arrays])
        assert actual.dtype == dtype
        tolerance = float(ml_dtypes.finfo(dtype).eps) * (1 if dtype in HALVES else 4)
        np.testing.assert_allclose(
            actual.astype(F64), expected.astype(dtype).astype(F64), tolerance, err_msg=name
        )


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_powers_wrap(dtype, lanes):
    base, exponent = operands(dtype, dtype)
    ((_, actual),) = run_rows([("power", dtype)], (base, exponent), lanes)
    valid = exponent >= 0
    np.testing.assert_array_equal(actual[valid], np.power(base[valid], exponent[valid]))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_rows_with_a_constant_operand(dtype):
    (x,) = operands(dtype)
    cases = [(name, n) for name in ("floor_divide", "remainder", "fmod") for n in (0, 1, -1, 7, -8, 16)]
    cases += [(name, n) for name in ("power", "left_shift", "right_shift") for n in (0, 1, 5, 100)]
    results = run_elementwise(lambda a: [scalar_form(op, (a, const(n, dtype)), dtype) for op, n in cases], x)
    for (name, n), actual in zip(cases, results, strict=True):
        assert_same_bits(actual, OPS[name].ufunc(x, np.array(n).astype(dtype)), (name, n), [x])


@each_dtype
def test_where_and_clip(dtype):
    x, low, high = [axis.ravel() for axis in np.meshgrid(*[special(dtype)] * 3, indexing="ij")]
    pick = np.random.default_rng(0).random(x.size) < 0.5
    where, clip = run_elementwise(
        lambda c, *args: [scalar_form("where", (c, *args[:2]), dtype), scalar_form("clip", args, dtype)],
        *(pick, x, low, high),
    )
    assert_same_bits(where, np.where(pick, x, low), "where", [x, low])
    columns = [np.clip(special(dtype), *bounds) for bounds in itertools.product(special(dtype), repeat=2)]
    assert_same_bits(clip, np.stack(columns, axis=1).ravel().astype(dtype), "clip", [x, low, high])


def cast_inputs(dtype):
    if dtype.itemsize == 2:
        return np.arange(1 << 16, dtype=np.uint16).view(dtype)
    (x,) = operands(dtype)
    if dtype == BOOL:
        return x
    if dtype.kind != "f":  # just beside the ties of narrower floats
        ties = [(1 << top) + (1 << top - bits) for top in range(25, 64) for bits in (8, 24)]
        return np.concatenate(
            [x, np.array([tie + step for tie in ties for step in (-1, 0, 1)], U64).astype(dtype)]
        )
    edges = [
        sign * 2.0**bits + step
        for sign in (1, -1)
        for bits in (7, 8, 15, 16, 31, 32, 63, 64)
        for step in (-1, 0)
    ]
    halves = [np.sort(np.arange(1 << 16, dtype=np.uint16).view(half).astype(F64)) for half in (F16, BF16)]
    ties = np.concatenate([edges, [65520], *[(half[1:] + half[:-1])[::7] / 2 for half in halves]]).astype(
        dtype
    )
    return np.concatenate([x, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])


@each_dtype
def test_casts_give_numpys_bits(dtype, lanes):
    x = cast_inputs(dtype)
    results = run_elementwise(lambda a: [a.cast(to) for to in SHORT_NAMES], x, lanes=lanes)
    for to, actual in zip(SHORT_NAMES, results, strict=True):
        defined = np.ones(x.size, bool)
        if dtype in FLOATS and to in INTEGERS:
            wide = x.astype(F64)
            if platform.machine() != "x86_64":  # C leaves it open, and compilers differ
                defined = (wide >= np.iinfo(to).min) & (wide < np.iinfo(to).max)
            elif to == U32:  # NumPy's vector loop and its scalar remainder disagree beyond these
                defined = (wide >= -(2**31)) & (wide < 2**32)
        assert_same_bits(actual[defined], x.astype(to)[defined], to, [x[defined]])


def test_rounding_to_half_precision_is_not_optimised_away(lanes):
    x = np.array([1 + 2**-12, 300], F32)
    for half in HALVES:
        assert run_elementwise(lambda a, half=half: a.cast(half).cast(F32), x, lanes=lanes).tolist() == [
            1,
            300,
        ]

    def square_then_divide(a):
        return scalar_form("divide", (scalar_form("multiply", (a, a), F16), a), F16)

    assert run_elementwise(square_then_divide, x.astype(F16), lanes=lanes).tolist() == [1, np.inf]


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize("number", [0.0, -0.0, np.nan])
def test_float_rows_with_a_constant_operand(dtype, number):
    """LLVM simplifies around constants, and must keep the signs of zeros and every NaN."""
    (x,) = operands(dtype)
    cases = [(*row, way) for row in loops((dtype, dtype)) for way in (1, -1) if row[0] not in ROUNDED]
    results = run_elementwise(
        lambda a: [scalar_form(name, (a, const(number, dtype))[::way], to) for name, to, way in cases], x
    )
    for (name, _, way), actual in zip(cases, results, strict=True):
        expected = OPS[name].ufunc(*(x, np.full_like(x, number))[::way])
        assert_same_bits(actual, expected, name, [x], name in EITHER_ZERO)


def test_products_are_not_contracted(lanes):
    x = np.random.default_rng(0).normal(size=100).astype(F32)
    assert not run_elementwise(lambda a, b: a * a - b * b, x, x, lanes=lanes).any()

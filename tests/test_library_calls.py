"""Operations without a fused form, which run between kernels: NumPy's, SciPy's, and complex arithmetic."""

import importlib
import inspect
import warnings

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.ndimage
import scipy.signal
import scipy.special
from fusing import falls_back, strict, traces  # noqa: F401
from tracing import agree, assert_same, compiled, sample

import plait
from plait.trace.libraries import SHAPE_STATIC

A, V = sample((4, 4), "f8") + 20 * np.eye(4), sample(4, "f8", 1)
Z = A + 1j * A.T


def cases(text, parameters):
    scope = {"np": np, "scipy": scipy}
    lines = map(str.strip, text.strip().splitlines())
    return [pytest.param(eval(f"lambda {parameters}: ({line})", scope), id=line) for line in lines]


@pytest.mark.parametrize(
    "function",
    cases(
        """
        np.sort(a * 2, axis=0) + 1, a.argsort(), np.partition(v, 2), np.sort(a.T), np.lexsort((v, -v))
        np.median(a), np.nanmedian(a, axis=1), np.percentile(a, [10, 50], axis=0), np.quantile(v, 0.3)
        np.linalg.solve(a, v), np.linalg.inv(a.T), np.linalg.det(a), np.linalg.cholesky(a + a.T)
        *np.linalg.eigh(a), *np.linalg.svd(a[:, :2]), *np.linalg.slogdet(a), np.linalg.matrix_rank(a)
        np.convolve(v, [1, 2], "same"), np.interp(a, np.sort(v), v, left=0), np.searchsorted(np.sort(v), a)
        np.isin(a.astype(int), [1, 2]), np.cov(a), np.corrcoef(v, v * v), *np.histogram(a, 3)
        scipy.special.j0(a.T), scipy.special.jv(v, a), *scipy.special.fresnel(v), scipy.special.j1(v[0])
        np.gcd(a.astype(int), 6), np.gcd.reduce(a.astype(int)), np.add.reduceat(v, [0, 2]), *np.frexp(a)
        np.hypot.accumulate(a, 1), np.gcd.outer(v.astype(int), [2, 3]), scipy.special.j0(v, out=v * 2)
        scipy.linalg.expm(a / 20), scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), v), scipy.fft.dct(a)
        scipy.ndimage.gaussian_filter(a, 1.0), scipy.signal.lfilter(*scipy.signal.butter(2, 0.3), v)
        np.fft.rfft(a), np.fft.irfft(np.fft.rfft(v) * 2j), np.fft.fft2(a.T.astype("f4")), np.fft.fft(v)[1]
        np.exp(1j * a), (a + 1j).imag, v.astype(complex), v[0] * 1j, np.conj(v * 1j)
        np.sort(a, axis=2)
        np.linalg.solve(a, v[:3])
        np.linalg.inv(a * 0)
        np.percentile(a, v * 100)
        """,
        "a, v",
    ),
)
def test_calls_give_numpys_results_and_errors(function):
    agree(function, A, V, how=compiled)


@pytest.mark.parametrize(
    "function",
    cases(
        """
        z * z - a, a / z, z**2, -z, z == a, z @ a, np.sqrt(z), z.conj(), z.sum(0), z.mean()
        z.real, z.imag * 2, z.T, z[1:, ::2], z[0, 0], z.reshape(2, 8), z[..., None].squeeze(), z
        np.where(a > 0, z, 0), np.concatenate([z, a]), np.linalg.solve(z, a), z.astype("c8"), z.copy()
        z.shape, z.size, np.iscomplexobj(z), isinstance(z, np.ndarray), len(z), z[[1, 0]]
        """,
        "z, a",
    ),
)
def test_complex_arguments(function):
    def flat(*args):
        return [x for item in function(*args) for x in (item if type(item) is tuple else [item])]

    assert agree(flat, Z, A, how=compiled)
    assert agree(flat, Z.T[::-1], A, how=compiled)


def test_complex_values_lead_back_into_kernels():
    def power(x, w):
        return np.abs(np.fft.rfft(x * w)) ** 2

    x, w = sample((8, 64)), sample(64, seed=1)
    assert agree(power, x, w, how=compiled, ulps=4)
    text = strict(power).explain(x, w)
    assert "2 kernels and 1 library call" in text and "np.fft.rfft" in text


def test_writes_reach_arguments_and_views():
    def change(z, a):
        z *= 2j
        z[0], z[1, 1:] = a[0], 3 + 1j
        z.imag[2] = 0
        a[1:].sort(axis=0)
        np.gcd.at(b := a.astype(int), [0, 0], 4)
        np.median(z.real, axis=0, out=a[0])
        return b

    ours, theirs = (Z.copy(), A.copy()), (Z.copy(), A.copy())
    assert_same([strict(change)(*ours), *ours], [change(*theirs), *theirs])


def test_named_results_keep_their_class():
    assert type(strict(lambda a: np.linalg.qr(a))(A)) is type(np.linalg.qr(A))
    assert agree(lambda a: np.linalg.eigh(a).eigenvalues * 2, A, how=compiled)


def test_a_new_float_costs_no_trace(traces):  # noqa: F811
    fused = strict(lambda a, q: np.quantile(a.astype("f4"), q))
    for q in (0.1, 0.7):
        assert_same(fused(A, q), np.quantile(A.astype("f4"), q))
    assert len(traces) == 1


def test_the_function_may_catch_the_librarys_error():
    def is_definite(a):
        try:
            np.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            return a * 0
        return a * 2

    fused = plait.fuse(is_definite)
    with pytest.warns(plait.FallbackWarning, match="catches an error"):
        assert_same(fused(-A), A * -0.0)
    assert_same(fused(A), A * 2)


def test_made_up_data_that_the_library_rejects_are_not_the_users_mistake():
    sections = scipy.signal.butter(4, 0.2, output="sos")
    assert_same(strict(lambda a: scipy.signal.sosfilt(sections, a))(A), scipy.signal.sosfilt(sections, A))

    def counts(a):
        return np.histogram(a, 4, (a.min() - 9, 0.1))[0]

    with pytest.warns(plait.FallbackWarning, match="needs real values"):
        assert_same(plait.fuse(counts)(A), counts(A))
    with pytest.raises(ValueError, match="Percentiles must be"):
        strict(lambda a: np.percentile(a, 200))(A)


def test_an_error_leaves_the_arguments_as_numpy_does():
    def step(a):
        a[0] = a[1]
        a[:] = np.linalg.inv(a)

    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        strict(step)(a := np.eye(3))
    assert a.tolist() == [[0, 1, 0], [0, 1, 0], [0, 0, 1]]


def test_the_functions_own_warning_filters_hold():
    def quiet(a):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return np.nanmedian(a)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert np.isnan(strict(quiet)(A * np.nan)) and not caught
        assert np.isnan(strict(lambda a: np.nanmedian(a))(A * np.nan)) and caught


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda a: np.linalg.eigvals(a), "no fused form"),
        (lambda a: np.unique(a), "no fused form"),
        (lambda a: np.fft.fft(a, (a > 0).sum()), "needs the value of `n`"),
        (lambda a: np.histogram(a, "auto")[0], "depends on the data"),
        (lambda a: np.linalg.matrix_power(a, 1), "view of its argument"),
    ],
)
def test_what_depends_on_the_data_falls_back(function, problem):
    assert_same(falls_back(function, A, match=problem)[0], function(A))


def test_only_ufuncs_do_with_open_extents():
    spec = plait.Spec((None, 4), "f8")
    assert_same(strict(lambda a: scipy.special.j0(a)).compile(spec)(A[:3]), scipy.special.j0(A[:3]))
    with pytest.raises(plait.TraceError, match="every extent"):
        strict(lambda a: np.sort(a)).compile(spec)


@pytest.mark.parametrize("row", SHAPE_STATIC, ids=lambda row: row.module)
def test_the_table_names_real_functions_and_parameters(row):
    functions = [getattr(importlib.import_module(row.module), name) for name in row.names.split()]
    parameters = {name for function in functions for name in inspect.signature(function).parameters}
    assert set(row.data.split()) <= parameters

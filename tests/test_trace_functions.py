"""NumPy's functions that are built from simpler rules, against NumPy in values, layouts and errors."""

import numpy as np
import pytest
import scipy.special
from tracing import agree, assert_same, cases, compiled, evaluated, layouts, sample

import plait
from plait import Spec


def whole(shape, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    return sample(shape, "i1").astype(dtype)


def with_nans(dtype):
    x = whole((3, 4, 5), dtype)
    if x.dtype.kind == "f":
        x[sample(x.shape, "?", 1) & sample(x.shape, "?", 2)] = x[1, 2] = np.nan
    return x


REARRANGING = cases("""
    np.roll(x, 1), np.roll(x, -7, 1), np.roll(x, (1, 2), (0, -1)), np.roll(x, 0, 0), np.roll(x, (1, 1), 2)
    np.roll(x[:0], 3, 0), np.roll(x[0, 0, 0], 1)
    np.fliplr(x), np.flipud(x), np.rot90(x), np.rot90(x, 2), np.rot90(x, -1, (2, 1)), np.rot90(x, 4)
    np.tile(x, 2), np.tile(x, (2, 1, 1, 3)), np.tile(x, 1), np.tile(x, (0, 2)), np.tile(x[0, 0, 0], 3)
    np.pad(x, 1), np.pad(x, (0, 2), constant_values=(3, 4)), np.pad(x, 0), np.pad(x[:0], 1)
    np.pad(x, [(1, 0), (2, 1), (0, 3)], constant_values=[(1, 2), (3, 4), (5, 6.5)])
    np.pad(x, 2, "edge"), np.pad(x[:1], 2, "reflect"), np.pad(x[:0], [(0, 0), (1, 1), (2, 2)], "wrap")
    [np.pad(x, (n, n + 1), mode) for n in (0, 2, 11) for mode in ("reflect", "symmetric", "wrap")]
    [np.pad(x, (1, 0), mode, reflect_type="odd") for mode in ("reflect", "symmetric")]
    np.pad(x, 1, "maximum"), np.pad(x, (1, 2), "minimum", stat_length=(1, 2))
    np.pad(x, 2, "mean", stat_length=2)
    np.tril(x), np.triu(x, 1), np.tril(x, -2), np.triu(x[0, 0]), np.tril(x, 9)
    np.diagonal(x), x.diagonal(1, 1, 2), x.diagonal(-1, 2, 0), x.diagonal(9), np.linalg.diagonal(x, offset=1)
    np.diag(x[0]), np.diag(x[0], -1), np.diag(x[0, 0]), np.diag(x[0, 0], 2), np.diagflat(x[0], -1)
    np.trace(x // 1), (x // 1).trace(1, 1, 2, "f8"), np.linalg.trace(x // 1), np.trace(x[0] // 1)
    np.dstack([x, x]), np.dstack((x[0], x[1])), np.atleast_3d(x[0]), np.atleast_3d(x[0, 0], 1.0)[0]
    np.append(x, x), np.append(x, x, 1), np.append(x[0, 0], [1, 2]), np.append(1, x), np.resize(x, (5, 7))
    np.block([[x[0], x[1]], [x[1, :1], x[0, :1]]]), np.block([x[0, 0], 1, 2.5]), np.block(x), np.block([[x]])
    np.meshgrid(x[0, 0], x[0, :, 0])
    np.meshgrid(x[0, 0], x[0, :, 0], [1, 2], indexing="ij", sparse=True)
    np.kron(x, x[0]), np.kron(x[0, 0], x), np.kron(x, 2), np.kron(2, x), np.kron(x[0], np.eye(2))
    np.diff(x, prepend=0), np.diff(x, 2, 1, x[:, :1], 1.5), np.diff(x, 0), np.diff(x, axis=0, append=x)
    np.ediff1d(x), np.ediff1d(x, x[0, 0, 0], x[1]), np.ediff1d(x[:0], to_begin=True)
    np.lib.stride_tricks.sliding_window_view(x, 2, 1), np.lib.stride_tricks.sliding_window_view(x, (1, 3, 2))
    np.lib.stride_tricks.sliding_window_view(x + x, (2, 2), (2, 2))
""")


@pytest.mark.parametrize("fn", REARRANGING)
def test_rearranging(fn):
    for x in layouts()[::2]:
        assert agree(fn, x)
    for dtype in ("?", "u1", "i4", "f2"):
        agree(fn, sample((2, 3, 4), dtype))


FORMULAS = cases("""
    np.select([x > 2, x < 0], [x, 7]), np.select([x[0] > 0], [1.5], x), np.select([x > 0], [1], 2.0)
    np.select(np.stack([x > 2, x > 1]), np.stack([x, x + x]), np.float64(3))
    np.nan_to_num(x), np.nan_to_num(x / 0, nan=1, posinf=2, neginf=x[0]), np.nan_to_num(x[1, 2, 0])
    np.sinc(x // 4), np.angle(x), np.angle(x, True), np.isreal(x), np.iscomplex(x), np.real_if_close(x)
    np.polyval([1, 2, 3], x), np.polyval(x[0, 0], x), np.polyval(x[0, 0], 2), np.poly1d([1.5, 2])(x)
    np.polynomial.polynomial.polyval(x, [1, 2, 3])
    np.cross(x[..., :3], x[..., 2:]), np.cross(x, [1, 2, 3], axisa=0, axisc=1)
    np.linalg.cross(x, x[::-1], axis=0)
    np.gradient(x)
    np.gradient(x, 2.0, axis=1, edge_order=2), np.gradient(x, [0, 1, 3], axis=0)
    np.trapezoid(x), np.trapezoid(x, dx=0.5, axis=0), np.trapezoid(x, x[0, 0]), np.trapezoid(x, x, axis=1)
    np.modf(x / 4)
    np.frexp(x)
    np.ldexp(x, 3), np.ldexp(x, np.arange(5) - 2)
    np.nansum(x), np.nansum(x, 1, "f8", keepdims=True), np.nanprod(x // 4, -1), np.nansum(x, where=x > 0)
    np.nanmin(x), np.nanmax(x, -1), np.nanmin(x, (0, 1), keepdims=True), np.nanmax(x, 2, initial=3)
    np.nanmax(np.tile(x, 5), -1), np.nanmin(np.tile(x, 5), -1, where=np.arange(25) > 3, initial=2)
    np.nanmean(x), np.nanmean(x, -1), np.nanmean(x, 0, keepdims=True, where=x[0] > 0)
    np.nanvar(x), np.nanstd(x, -1, ddof=3), np.nanvar(x, 0, keepdims=True, correction=1)
    np.nanargmax(x), np.nanargmin(x[0], 0, keepdims=True)
    np.nanargmax(x, -1)
    np.average(x[0] > 0), np.average(x, 1), np.average(x, 0, [1, 2, 5], keepdims=True)
    np.average(x, (2, 0), np.ones((5, 3), "i1"), True)
    np.average(x, returned=True)
    np.average(x, -1, abs(x) + 1, True)
    [np.linalg.norm(x, p, 1) for p in (None, 0, 1, 2, 3, 0.5, np.inf, -np.inf)]
    [np.linalg.norm(x, p, (2, 0), k) for p in ("fro", 1, -1, np.inf, -np.inf) for k in (False, True)]
    np.linalg.norm(x), np.linalg.norm(x[0], 1), np.linalg.norm(x[:0], np.inf, 0), np.linalg.matrix_norm(x)
    np.linalg.vector_norm(x), np.linalg.vector_norm(x, axis=(0, 2), ord=1, keepdims=True)
    np.einsum("ijk,jk,k->i", x, x[0], x[0, 0]), np.einsum("ij,jk,lk,l", x[0].T, x[0], x[2], x[0, :, 0])
    np.einsum("...k,...k,k->...", x, x[0], x[0, 0]), np.einsum("i,j,k", x[0, 0], x[0, 1], x[0, 2])
    np.linalg.multi_dot([x[0], x[0].T, x[2], x[0, 0]])
""")


@pytest.mark.parametrize("fn", FORMULAS)
def test_formulas(fn):
    results = [agree(fn, with_nans(dtype), ulps=4) for dtype in ("?", "i4", "f4", "f8")]
    results.append(agree(fn, np.asfortranarray(whole((3, 4, 5), "f8")), ulps=4))
    assert any(results)


@pytest.mark.parametrize(
    "fn",
    cases("""
        np.roll(x, 1, 3)
        np.tile(x, -1)
        np.pad(x, -1)
        np.pad(x, 1.0)
        np.pad(x, [(1, 1)] * 2)
        np.pad(x[:0], 1, "edge")
        np.pad(x, 1, "edge", constant_values=1)
        np.pad(x.astype("i4"), 1, constant_values=np.nan)
        np.diag(x)
        x.diagonal(0, 1, 1)
        np.block([x, [x]])
        np.block([(x, x)])
        np.select([x], [x])
        np.select([x > 0], [x, x])
        np.meshgrid(x, indexing="yx")
        np.ediff1d(x.astype("i4"), 0.5)
        np.average(x, weights=x[0])
        np.average(x, 0, x[0, 0])
        np.average(x, 0, x - x)
        np.nanmean(x, dtype="i4")
        np.nanmax(x[:0], 0)
        np.nanargmin(x * np.nan, 0)
        np.linalg.norm(x, 1)
        np.linalg.norm(x, "fro", 0)
        np.gradient(x, x[0, 0], axis=0)
        np.subtract.reduce(x, None)
        np.fmax.reduce(x, where=x > 0)
        np.lib.stride_tricks.sliding_window_view(x, 5, 2)
        np.sum(x, 0, out=np.empty((1, 3, 4), "f4"))
        np.dot(x[0], x[0].T, out=np.empty((3, 3), "f4").T)
    """),
)
def test_mistakes_raise_numpys_errors(fn):
    assert not agree(fn, sample((2, 3, 4)), how=compiled)


ORDERLESS = "fmax fmin logaddexp logaddexp2 hypot logical_xor bitwise_and bitwise_or bitwise_xor subtract"


@pytest.mark.parametrize("name", [*ORDERLESS.split(), "divide", "floor_divide", "equal", "remainder"])
def test_reduce(name):
    ufunc, results = getattr(np, name), []
    for length in (0, 1, 5, 40)[: 4 if name in ORDERLESS else 3]:
        for dtype in ("?", "i2", "f8"):
            x = whole((2, length), dtype)
            for fn in (
                lambda x: ufunc.reduce(x, 1),
                lambda x: ufunc.reduce(x, None, keepdims=True),
                lambda x: ufunc.reduce(x, -1, initial=1, where=x > 0),
                lambda x: ufunc.reduce(x, ()),
            ):
                results.append(
                    agree(fn, x, how=compiled if name.startswith("bitwise") else evaluated, ulps=8)
                )
    assert any(results)


@pytest.mark.parametrize("ufunc", [np.fmax, np.logaddexp, np.hypot])
def test_long_reductions_at_the_ends_of_the_range(ufunc):
    special = [0, -40, 1e300, 1e-300, np.inf, -np.inf, np.nan]
    x = np.array([[a] + [b] * 19 for a in special for b in special])
    assert agree(lambda x: ufunc.reduce(x, 1), x, how=compiled, ulps=8)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_frexp_and_modf_give_numpys_bits(dtype):
    info = np.finfo(dtype)
    powers = np.ldexp(np.ones((), dtype), np.arange(info.minexp - info.nmant, info.maxexp))
    x = np.concatenate(
        [powers, np.nextafter(powers, 0), np.nextafter(powers, np.inf), [np.inf, np.nan]], dtype=dtype
    )
    assert agree(lambda x: (*np.frexp(x), *np.modf(x)), np.concatenate([x, -x]), how=compiled)


def with_out(fn, shape, dtype):
    def function(x):
        out = np.zeros((2, *shape), dtype)
        view = out[1, ...]
        return out, view, fn(x, view)

    return function


@pytest.mark.parametrize(
    ("fn", "shape", "dtype"),
    [
        *[
            (lambda x, out, f=f: f(x, 0, out=out), (4,), "f4")
            for f in (np.sum, np.max, np.mean, np.ptp, np.nanmax, np.std, np.nanvar)
        ],
        *[(lambda x, out, f=f: f(x, out=out), (), "f8") for f in (np.sum, np.mean, np.nanmean, np.trace)],
        (lambda x, out: x.argmax(1, out), (3,), "i8"),
        (lambda x, out: x.any(1, out=out), (3,), "?"),
        (lambda x, out: np.dot(x, x.T, out), (3, 3), "f4"),
        (lambda x, out: np.outer(x[0], x[1], out), (4, 4), "f8"),
        (lambda x, out: np.einsum("ij,ij->i", x, x, out=out), (3,), "f4"),
        (lambda x, out: np.round(x, -1, out), (3, 4), "f4"),
        (lambda x, out: scipy.special.expit(x, out=out), (3, 4), "f4"),
    ],
)
def test_out(fn, shape, dtype):
    assert agree(
        with_out(fn, shape, dtype),
        whole((3, 4), "f4"),
        how=compiled,
        ulps=3,
    )


def test_an_out_that_would_round_partial_sums_is_left_to_numpy():
    with pytest.raises(plait.TraceError, match="`out=` of dtype int32"):
        compiled(with_out(lambda x, out: x.sum(0, out=out), (4,), "i4"))(sample((3, 4)))


POLYNOMIAL = np.poly1d([1.0, -2.0, 0.5])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, s: (np.r_[x[0], 0, s, 1:3], np.c_[x, x[:, 0]], np.r_["0,2", x[0], x[1]], x[0] + np.r_[:40]),
        lambda x, s: np.polynomial.polynomial.polyval(x, (s, 2, x[0, 0])),
        lambda x, s: (POLYNOMIAL(x), np.polyval([s, 1], x)),
        lambda x, s: (np.pad(x, 1, constant_values=s), np.pad(x, 2, constant_values=(x.max(), s))),
        lambda x, s: (np.roll(x, 3, 1) - np.pad(x, 1, "reflect")[2:, :-2], np.tril(x), np.tile(x, (2, 2))),
        lambda x, s: (np.diag(x[0]), np.trace(x), np.lib.stride_tricks.sliding_window_view(x, 7, 1).max(-1)),
        lambda x, s: (np.nanmean(x, 0), np.nanargmax(x, 1), np.average(x, 1, abs(x[0]))),
        lambda x, s: [u.reduce(x.astype("i4"), 1) for u in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)],
        lambda x, s: (np.gradient(x, np.arange(40) * s, axis=1), np.cross(x[:, :3], x[:, 3:6])),
        lambda x, s: [np.gradient(x, np.arange(40) * 64 + x[0], axis=1, edge_order=k) for k in (1, 2)],
        lambda x, s: np.piecewise(x, [x < -2, x > s], [-1, 1, s]),
        lambda x, s: np.nan_to_num(x / (x > 0), copy=False),
        lambda x, s: (
            scipy.special.softmax(x, 1),
            scipy.special.log_softmax(x, 1),
            scipy.special.logsumexp(x, 1),
        ),
    ],
)
def test_compiled(fn):
    assert agree(fn, whole((20, 40), "f8"), 2.0, how=compiled, ulps=16)


def test_nan_to_num_changes_its_argument_without_copy():
    x = np.array([np.nan, np.inf, 1])
    assert compiled(lambda x: np.nan_to_num(x, copy=False, posinf=9))(x) is x
    assert x.tolist() == [0, 9, 1]


def test_a_view_as_another_dtype_is_left_to_numpy():
    with pytest.raises(plait.TraceError, match="another dtype"):
        compiled(lambda x: x.view("i4"))(sample(3))


def test_extents_that_are_known_only_at_run_time():
    def fn(x):
        return (
            np.roll(x, 1, 0),
            np.pad(x, 2, "reflect"),
            np.tril(x),
            np.tile(x, 2),
            np.average(x, 0),
            np.diff(x, prepend=0),
        )

    program = compiled(fn).compile(Spec((None, None), "f8"))
    for shape in [(3, 5), (8, 4)]:
        assert_same(program(whole(shape, "f8")), fn(whole(shape, "f8")))


def test_errstate_as_a_context_and_as_a_decorator():
    @np.errstate(divide="ignore")
    def fn(x):
        with np.errstate(all="ignore"):
            return np.log(x) + 1 / x

    assert agree(fn, whole(20, "f4"), how=compiled, ulps=3)


def test_flags_follow_the_argument():
    def fn(x):
        return x.flags.c_contiguous, x.T.flags["F"], x.flags.writeable, x[:, ::2].flags.forc, x.view()

    fused, frozen = compiled(fn), sample((2, 3, 4))
    frozen.flags.writeable = False
    for x in (*layouts(), frozen):
        assert_same(fused(x), fn(x), [x])


UNARY = """
    abs acos acosh asin asinh atan atanh ceil conj cos cosh exp expm1 floor imag isfinite isinf isnan log
    log2 log10 logical_not negative positive real reciprocal round sign signbit sin sinh square sqrt tan tanh
    trunc all any argmax argmin count_nonzero diff flip matrix_transpose max mean min prod squeeze std sum var
    log1p tril triu ones_like zeros_like
"""
BINARY = """
    add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp
    logical_and logical_or logical_xor maximum minimum multiply nextafter not_equal pow remainder subtract
"""


def test_every_function_of_the_array_api_standard():
    """But for those whose result has a shape that depends on the data, and those that sort."""

    def fn(x):
        xp = x.__array_namespace__()
        whole, mask, square = xp.astype(x, xp.int32), xp.astype(x, xp.bool), x[:, :3]
        results = [
            *[getattr(xp, name)(x) for name in UNARY.split()],
            *[getattr(xp, name)(abs(x), x) for name in BINARY.split()],
            *[
                getattr(xp, f"bitwise_{name}")(whole, 2)
                for name in ("and", "or", "xor", "left_shift", "right_shift")
            ],
            *[getattr(xp, name)([x, x], axis=1) for name in ("concat", "stack")],
            *[xp.bitwise_invert(whole), xp.where(mask, x, 0), xp.clip(x, min=0), xp.permute_dims(x, (1, 0))],
            *[xp.asarray(x, dtype=xp.float32, device=x.device), xp.full_like(x, 2), xp.reshape(x, (-1,))],
            *[xp.roll(x, 1), xp.tile(x, (2, 1)), xp.repeat(x, 2), xp.moveaxis(x, 0, 1), *xp.unstack(x)],
            *[xp.expand_dims(x, axis=0), xp.broadcast_to(x, (2, 3, 4)), *xp.broadcast_arrays(x, x[0])],
            *[xp.take(x, xp.asarray([2, 0]), axis=0), xp.take_along_axis(x, whole * 0, axis=1)],
            *[xp.cumulative_sum(x, axis=1), xp.cumulative_prod(x, axis=0), *xp.meshgrid(x[0], x[1])],
            *[xp.matmul(square, x), xp.tensordot(x, x), xp.vecdot(x, x), xp.searchsorted(xp.arange(9.0), x)],
            *[x + make(4) for make in (xp.zeros, xp.ones, xp.arange)],
            *[square + xp.eye(3), x + xp.linspace(0, 1, 4), x + xp.full((4,), 2.0), x.to_device(x.device)],
            *[xp.linalg.vector_norm(x), xp.linalg.matrix_norm(x), xp.linalg.cross(square, square.mT)],
        ]
        return *results, xp.result_type(x, whole), xp.can_cast(x, xp.int8), xp.isdtype(x.dtype, "numeric")

    assert agree(fn, whole((3, 4), "f8"), how=compiled, ulps=4)

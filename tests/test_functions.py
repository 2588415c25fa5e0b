"""NumPy's composite functions, compiled. test_trace_functions.py has many more cases, as graphs."""

import re

import numpy as np
import pytest
from tracing import agree, assert_same, cases, compiled, layouts, sample, whole

import plait
from plait import Spec
from plait.compiler import kernels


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
        np.concatenate([x, x], out=np.empty((4, 3, 4), "i4"))
        np.concatenate([x, x], out=np.empty((2, 6, 4), "f4"))
        np.stack([x], out=np.empty((1, 2, 3, 4), "f4"), dtype="f4")
        np.add.reduce([x, x[0]])
        np.dot(x[0], x[0].T, out=np.empty((3, 3), "f4").T)
    """),
)
def test_mistakes_raise_numpys_errors(fn):
    assert not agree(fn, sample((2, 3, 4)), how=compiled)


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
        (lambda x, out: np.concatenate([x, x[:1]], out=out), (4, 4), "f8"),
        (lambda x, out: np.concatenate([x, [1]], None, out), (13,), "f2"),
        (lambda x, out: np.stack([x[0], x[1]], 1, out), (4, 2), "f4"),
        (lambda x, out: np.add.reduce([x, x], out=out), (3, 4), "f4"),
    ],
)
def test_out(fn, shape, dtype):
    assert agree(with_out(fn, shape, dtype), whole((3, 4), "f4"), how=compiled, ulps=3)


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
            np.unwrap(x, period=8),
            np.vander(x[0], 3),
            np.repeat(x, 3, 1),
            np.select([x > s], [x]),
        ),
        lambda x, s: (np.linalg.norm(x), np.einsum("ij,ij,j->i", x, x, x[0]), np.subtract.outer(x[0], x[1])),
    ],
)
def test_compiled(fn):
    assert agree(fn, whole((20, 40), "f8"), 2.0, how=compiled, ulps=16)


def test_scipys_special_functions():
    special = pytest.importorskip("scipy.special")

    def fn(x, out):
        special.expit(x, out=out)
        return np.c_[special.softmax(x, 1), special.log_softmax(x, 1), special.logsumexp(x, 1)]

    assert agree(with_out(fn, (20, 40), "f8"), whole((20, 40), "f8"), how=compiled, ulps=16)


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


@pytest.mark.parametrize(
    "fn",
    cases("""
    np.concatenate([x[5:], x[:5]], out=x)
    np.ptp(x.reshape(4, 2), 0, out=x[:2])
"""),
)
def test_an_out_that_numpy_reads_after_writing_is_left_to_it(fn):
    with pytest.raises(plait.TraceError, match="shares memory with an operand"):
        compiled(fn)(sample(8))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2"])
def test_extremes_that_skip_nans(dtype):
    x = whole((70, 131), dtype)
    if x.dtype.kind == "f":
        x[sample(x.shape, "?", 1)] = x[3] = x[:, 130] = np.nan
        x[4] = [np.nan, -np.inf] * 65 + [np.nan]
    x[x == 0] = 1  # which of 0.0 and -0.0 is the larger depends on the order
    assert agree(
        lambda x: [f(x, axis) for f in (np.nanmax, np.nanmin) for axis in (0, 1, None)], x, how=compiled
    )


@pytest.mark.parametrize(
    "fn",
    cases("""
    np.float32(x), np.float64(x), np.int8(x), np.bool_(x), np.float16([x[0, 0], 2]), np.int32([x, x])
    np.float32(x.sum()), np.float32(x[0, 0, ...]), np.int64(x.argmax()), np.float64(x.T), x * np.float32(0.1)
    np.add.reduce([x, x]), np.maximum.reduce((x, -x, x * x), axis=0), np.logical_or.reduce([x > 2, x < 0])
    np.add.reduce([x[0], [1, 2, 3, 4]], 1, "f4"), np.multiply.reduce(x, 1), x + np.add.reduce([1, 2])
    x.dtype.type is np.float64, np.float64 in {x.dtype.type}, isinstance(x.sum(), np.float64), x + 1
    (np.float64 if x.ndim else abs) is x.dtype.type, (np.float64 or abs(x)) is x.dtype.type, x + 1
    np.add.reduce.__self__ is np.add, np.float64.mro()[0] is x.dtype.type, np.add.reduce(x), np.add.nin
"""),
)
def test_scalar_types_and_reduce_convert_when_called_and_are_themselves_otherwise(fn):
    assert agree(fn, whole((3, 4), "f8"), how=compiled)


@pytest.mark.parametrize(
    "fn",
    cases("""
    np.abs([x, -x]), np.maximum(0, (x, -x)), np.add.outer([x[0, 0], 1], x), np.add.accumulate([x, x])
    np.clip([x, x], 0, 1), np.diff([x, -x], axis=0), np.reshape([x, x], -1), np.where(True, [x, x], 0)
    np.concatenate(([x[0, 0]], [x[1, 1], 2])), np.vstack([[x[0, 0], 1], [2, 3]]), np.sort([x, -x], 0)
    np.take([1.5, 2.5], x.argmax(0) % 2), np.hanning(3)[x.argmax(0)], x[np.ix_([2, 0], x.argmin(1))]
    np.cross(x[0, :3], x[1, :3]), np.cross(x[0, :3], [0, 0, 1]), x[np.triu_indices_from(x, 1)]
    np.insert(x, [0, 2], x[0, 0], 1), np.delete(x, 1, 0), np.linspace(x.min(), x.max(), 5), np.polyder(x[0])
    np.add(x[0, 0], 1, out=...), np.add.reduce(x[0], out=...), *np.modf(x[0, 0], out=...)
"""),
)
def test_calls_that_numpys_dispatch_does_not_hand_over_whole(fn):
    assert agree(fn, whole((3, 4), "f8"), how=compiled)


@pytest.mark.parametrize(
    "make", cases("np.hanning(4)\nnp.mgrid[:4.0]\nnp.r_[:4.0]\nnp.pad([1.0, 2], 1)\nnp.exp([1, 2, 3, 4])", "")
)
def test_an_array_that_numpy_makes_from_constants_can_be_written(make):
    def fn(x):
        made = make()
        view = np.flip(made)
        made *= x
        return view + 1

    assert agree(fn, whole(4, "f8"), how=compiled)


def test_atleast_gives_a_view_of_an_array_that_the_function_made():
    def fn(x):
        made = np.zeros(3)
        np.atleast_2d(made, x)[0][0] = x
        return made

    assert agree(fn, whole(3, "f8"), how=compiled)


def test_the_other_paddings_are_library_calls():
    def fn(x):
        return np.pad(x + 1, 2, "median"), np.pad(x, 2, "linear_ramp", end_values=3)

    assert agree(fn, whole((3, 4), "f8"), how=compiled)


@pytest.mark.parametrize(
    "fn",
    cases("""
    np.roll(x, 4), np.roll(x, (3, -2), (0, 1)), np.tile(x, (2, 2, 1)), np.concatenate([x, x[:, 5:] + 1], 1)
    [np.pad(x, [(1, 2), (2, 3), (0, 0)], mode) for mode in ("constant", "edge", "reflect", "wrap")]
"""),
)
def test_images_with_short_pixels(fn):
    for shape in [(5, 150, 3), (6, 131, 3), (4, 177, 3), (7, 163, 3)]:  # the last share a general kernel
        assert agree(fn, sample(shape), how=compiled)


@pytest.mark.host
@pytest.mark.parametrize(
    "fn",
    cases("""
    np.tile(x, (2, 2, 1))
    np.roll(x, 3, 1)
    np.roll(x, 4)
    np.ediff1d(x)
    np.pad(x, [(1, 1), (2, 2), (0, 0)])
"""),
)
def test_images_are_copied_in_whole_vectors(fn):
    loops = compiled(fn).compile(Spec((577, 577, 3), "f4")).source("loops")
    assert set(re.findall(r", (-?\d+), \d+\)", loops)) <= {"1", "-1"}  # the strides of ramps
    assert "ramp" in loops
    assert " / " not in loops


@pytest.mark.host
@pytest.mark.parametrize(
    "fn",
    cases("""
    np.pad(x, 2, "reflect")
    np.roll(x, 3, 1)
    np.tile(x, 2)
    np.tril(x)
    np.nanmean(x, 0)
"""),
)
def test_new_sizes_soon_stop_compiling(fn):
    fused, counts = compiled(fn), []
    for n in range(20, 50):
        assert agree(fn, whole((n, n + 3), "f4"), how=lambda _: fused, ulps=2)
        counts.append(kernels.counts["compiles"])
    assert counts[-1] - counts[0] <= 6

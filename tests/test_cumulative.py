"""Cumulative operations, compiled."""

import numpy as np
import pytest
from fusing import strict
from guard_pages import guarded
from tracing import agree, cases, compiled, sample

import plait
from plait.compiler.kernels import counts
from plait.runtime import threads as pool


def whole(shape, dtype="f4"):
    """Sums of these are exact in any order."""
    return sample(shape, "f8").round().astype(dtype)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((5001,), 0),
        ((70, 45), 0),
        ((70, 45), 1),
        ((1100, 3), 0),
        ((300, 3), 1),
        ((3, 21, 4, 5), 1),
        ((5, 2100), 0),
        ((2, 1300), 1),
        ((8, 1, 1), 0),
        ((1, 70, 1), 1),
        ((40, 1, 45, 1), 2),
    ],
)
def test_every_form_with_work_before_and_after(shape, axis):
    def fn(x):
        total = np.cumsum(x * 2 - 1, axis)
        return total, total * x

    assert agree(fn, guarded(whole(shape)), how=compiled)


@pytest.mark.parametrize(
    "fn",
    cases(
        """
        x.T.cumsum()
        x[::-1, ::2].cumsum(1)[:, ::-1]
        x.T.cumsum(0) + x[0, :, None]
        x.cumsum(0).cumsum(1)
        x.cumsum(1) / x.cumsum(1)[:, -1:]
        x.cumsum(1).max(0)
        x.cumsum(1) - x[::-1]
        (x > 0).cumsum(1), np.logical_or.accumulate(x > 8), np.logical_and.accumulate(x > -8, 1)
        np.cumprod(x.astype("i1") | 1, 1, "i1")
        np.cumprod(x / 3, 1)
        np.maximum.accumulate(np.where(x == 9, np.nan, x), 1), np.fmin.accumulate(np.where(x > 0, np.nan, x))
        np.nancumsum(np.where(x > 5, np.nan, x).astype("f2"), 1)
        np.cumsum(x * -0.0 * x, 0), np.cumsum(x * -0.0 * x, 1)
        """
    ),
)
def test_gives_what_numpy_gives(fn):
    assert agree(fn, whole((19, 45)), how=compiled)


def test_pointwise_work_is_fused():
    program = strict(lambda x, w: np.exp(np.cumsum(np.log(x) * w, 1)) + 1).compile(
        sample((50, 900)), sample(900)
    )
    assert len(program.kernels) == 1


@pytest.mark.host
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_the_bits_are_numpys_for_any_number_of_threads(axis, threads):
    before = pool._chosen
    plait.set_num_threads(threads)
    try:
        assert agree(lambda x: x.cumsum(axis), sample((200, 3000)), how=compiled)
    finally:
        pool._chosen = before
        pool.connect()


def test_a_long_vector_is_as_accurate_as_numpys_and_rises():
    x = abs(sample(50_000))
    exact, found = x.cumsum(dtype="f8"), strict(lambda x: x.cumsum())(x)
    assert abs(found - exact).max() <= abs(x.cumsum() - exact).max()
    assert (np.diff(found) >= 0).all()


def test_a_product_overflows_only_where_numpys_does():
    x = np.ones(3000)
    x[[0, 1500, 1501]] = 1e-300, 1e300, 1e300
    assert agree(np.cumprod, x, how=lambda fn: compiled(lambda x: fn(x)))


def test_new_sizes_need_no_new_kernels():
    fused, compiles = strict(lambda x: x.cumsum(1) + 3), []
    for n in range(40, 48):
        x = whole((n, 2 * n + 1))
        np.testing.assert_array_equal(fused(x), x.cumsum(1) + 3)
        compiles.append(counts["compiles"])
    assert compiles[-1] == compiles[2]

"""`x[mask]` as selects: assigned, computed with and reduced, against NumPy."""

import ctypes
import mmap
import warnings

import numpy as np
import pytest
import scipy.special
from fusing import falls_back
from tracing import assert_same, sample

import plait


def statements(text):
    """A test parameter for each line: a function of `x`, `y` and `m` that runs it, and returns `r`."""
    found = []
    for line in map(str.strip, text.strip().splitlines()):
        scope = {"np": np, "special": scipy.special}
        exec(f"def run(x, y, m):\n r = None\n {line}\n return r", scope)
        found.append(pytest.param(scope["run"], id=line))
    return found


def arguments(shape=(5, 4, 3), dtype="f8", share=0.5):
    mask = np.random.default_rng(2).random(shape) < share
    return sample(shape, dtype), sample(shape, dtype, 1), mask


def check(function, args, fused=None, ulps=0):
    """The result and the arguments afterwards are NumPy's, or else the class of the error is."""
    ours, theirs = ([array.copy("K") for array in args] for _ in range(2))
    fused = fused or plait.fuse(function, strict=True)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            expected = function(*theirs)
    except (ValueError, TypeError, IndexError) as error:
        with pytest.raises(type(error)):
            fused(*ours)
        return False
    assert_same(fused(*ours), expected, ulps=ulps)
    assert_same(ours, theirs, ulps=ulps)
    return True


@pytest.mark.parametrize(
    "function",
    statements("""
    x[m] = 2; y[~m] = x.max()
    x[m] = y[m] * 2 - x[m]; y[m] += 1; y[~m] /= x[~m]
    x[x > 0] = np.sqrt(x[x > 0])
    x[m] = np.where(y[m] > 0, np.clip(x[m], -1, 1), np.round(y[m]).astype(int))
    x[m[..., 0]] = [1, 2, 3]; y[m[:, 0, 0]] *= x[0]
    k = m[..., 0]; x[k, 0] = y[k, 1] - y[k, 2]; x[k, 1:] = y[k][:, :1]
    x[:, m[0]] = y[:, m[0]] + x[:, :1, 0]; x[..., m[0, 0]] = 7
    k = m[0, 0]; x[1, :, k] = y[2, :, k] * y[0, :, 0]
    k = m[..., 0]; x[k, 0] = y[k].max(axis=1); y[k] = np.stack([x[k, 2], x[k, 1], x[k][:, 0]], -1)
    i = np.where(m); x[i] = y[i] + 1; y[m[:, 0, 0].nonzero()] = 3; y[:, np.flatnonzero(m[0, :, 0])] -= 1
    i, j, k = np.nonzero(m); x[m] = i + 10 * j + y[j % 2, 0, k]
    v = x[m]; x[...] = 0; k = m.copy(); y[k] = v
    v = x[m]; k = m.copy(); m[...] = True; y[k] = v
    v = x[m]; v[v < 0] = 0; v[v > 3] *= y[m][v > 3]; np.negative(v, out=v); y[m] = v
    r = np.zeros(x.shape, np.float32); r[m] = np.asarray(x[m], int); r.T[m.T] += 1
    np.putmask(x, m, y); np.putmask(y, x > 0, 1); np.place(x, y < 0, [4]); np.place(y, m, x[m])
    r = np.piecewise(x, [x < -1, x > 4], [lambda t: -t, 5, np.square])
    x[0, 0, 0, ...][x[0, 0, 0] > 0] = 1
    x[m] = special.j0(y[m])
    r = x[m].max(), x[m].min(initial=0), np.ptp(x[m]), np.count_nonzero(x[m] > 0), (x[m] > 8).any()
    r = x[m[..., 0]].min(0), x[:, m[0]].max(1, keepdims=True), np.extract(m, x).all()
    r = np.median(x[m]), np.percentile(y[m], [10, 90]), x[m].argmax()
    k = m[..., 0]; x[k] = np.cumsum(np.flip(y[k], 1), axis=-1) + np.linalg.norm(x[k], np.inf, 1)[:, None]
    k = m[0, :, 0]; x[0, k, 0] = np.sort(y[:, k], 0).argmax(2).argmin(0); r = np.logical_or.reduce(x[m] > 8)
    k = m[..., 0]; a, b, c = x[k].T; y[k] = np.column_stack([b, a * c, a])
    z = x + 1j * y; z[m] = 2j; z[:, m[0, :, 0]] = x[0, 0, 0]; z[m[..., 0], 1] = 0; r = z.real, z.imag
    x[m[:2]] = 1
    x[m[..., 0]] = [1, 2]
    x[m] = np.ones((1, 1))
    x[m, 0] = 1
    """),
)
def test_selects_are_numpys(function):
    fused = plait.fuse(function, strict=True)
    for share in (0.5, 0, 1):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            check(function, arguments(share=share), fused)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_reductions_see_only_what_is_selected(dtype):
    def reduce(x, y, m):
        v = x[m]
        spread = v.sum(), v.mean(), v.var(ddof=1), np.std(v), np.nansum(v), np.nanmean(v), np.nanmax(v)
        return *spread, v.min(), np.add.reduce(x[m[..., 0]][:, 0] > 0)

    x, y, m = arguments(dtype=dtype)
    if dtype == "f4":
        x[~m] = np.nan
    assert check(reduce, (x, y, m), ulps=16)


def test_an_empty_selection_has_no_mean_and_no_maximum():
    x = sample(9)
    assert np.isnan(plait.fuse(lambda x: x[x > 99].mean(), strict=True)(x))
    with pytest.raises(ValueError, match="zero-size array"):
        plait.fuse(lambda x: x[x > 99].max(), strict=True)(x)


def test_elements_that_are_not_selected_raise_nothing():
    def powers(x, y, m):
        x[y >= 0] **= y[y >= 0]
        fits = (y >= 0) & (y < 3)
        y[fits] = x[0, 0][y[fits]]

    x, y, m = arguments(dtype="i8")
    assert check(powers, (x, y, m))
    assert not check(lambda x, y, m: (x[m] ** y[m]).sum(), (x, y, m))


def test_other_layouts_and_open_extents():
    def gamma(x, y, m):
        x[m] = y[m] ** 2
        return x[x < 0].min(initial=0)

    x, y, m = arguments()
    assert check(gamma, (np.asfortranarray(x), y[::-1], m))
    specs = [plait.Spec((None, 4, None), array.dtype) for array in (x, y, m)]
    assert check(gamma, (x, y, m), plait.fuse(gamma).compile(*specs))


def test_a_masked_update_is_one_kernel():
    def decode(x):
        x = x.copy()
        x[x > 0.04] = ((x[x > 0.04] + 0.055) / 1.055) ** 2.4
        return x

    assert len(plait.fuse(decode).compile(sample((300, 300, 3))).kernels) == 1


@pytest.mark.parametrize(
    "function",
    statements("""
    r = x[m]
    r = len(x[m])
    r = x[m].size
    r = np.where(m)
    r = x[m][0]
    r = np.cumsum(x[m[..., 0]], axis=0).sum()
    r = sum(x[m[..., 0]])
    r = np.cumsum(x[m]).sum()
    r = np.ones_like(x[m], float, "K", True, x.size).sum()
    r = np.clip(x[x == x.max()], 0, 1, np.zeros(1)).sum()
    r = x[x == x.max()].round(0, np.zeros(1)).sum()
    r = np.polyval([[1, 2], [3, 4]], x[x == x.max()]).sum()
    v = x[x > 99]; r = (v + y[y > 99]).sum()
    k = x > 0; v = x[k]; x += 0; x[x > 0] = v
    x[x < 99] = y.ravel()
    """),
)
def test_other_uses_fall_back(function):
    x, y, m = arguments()
    expected = function(x.copy(), y, m)
    for result in falls_back(function, x, y, m, match="number of elements that a mask selects"):
        np.testing.assert_equal(result, expected)


@pytest.mark.parametrize("share", [0, 0.002, 0.05, 1])
@pytest.mark.parametrize(
    "function",
    statements("""
        x[m] = 0
        x[m] = y[m] * 2; x[y > 3] = 1
        x[m] = 0; y[~m] = x[~m]; r = x + y
        x[1:][m[1:]] = x[:-1][m[1:]]
    """),
)
def test_sparse_and_dense_masks(function, share):
    assert check(function, arguments((41, 203), share=share))


@pytest.mark.host
def test_a_write_skips_the_memory_where_its_mask_is_false():
    page = mmap.PAGESIZE
    x, mask = np.frombuffer(mmap.mmap(-1, 64 * page), np.uint8), np.zeros(64 * page, bool)
    mask[5 * page + 7] = True

    @plait.fuse(strict=True)
    def mark(x, mask):
        x[mask] = 1

    mark(x, mask)
    resident = np.zeros(64, np.uint8)
    assert (
        ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, (x.ctypes.data, x.size, resident.ctypes.data))) == 0
    )
    assert np.flatnonzero(resident & 1).size * page <= max(page, 64 << 10)
    assert np.array_equal(x, mask)

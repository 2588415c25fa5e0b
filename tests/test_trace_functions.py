"""NumPy's functions that are built from simpler rules, against NumPy in values, layouts and errors."""

import numpy as np
import pytest
from tracing import agree, cases, layouts, sample, whole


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
                results.append(agree(fn, x, ulps=8))
    assert any(results)

"""The functions of NumPy and SciPy that may run as library calls, besides every ufunc.

Each is pure, and the shapes and dtypes of its results follow from those of its `data` parameters and from the
values of the others. So `np.unique`, `np.linalg.lstsq` and `np.bincount` are not here, nor are those that are
complex only for some data: `np.linalg.eig`, `np.roots`, `np.emath`, `scipy.linalg.sqrtm`.
"""

from __future__ import annotations

import sys
from typing import NamedTuple


class Row(NamedTuple):
    module: str
    names: str
    data: str


_FFT = "fft ifft rfft irfft hfft ihfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn fftshift ifftshift"

SHAPE_STATIC = (
    Row("numpy", "sort argsort partition argpartition lexsort sort_complex", "a keys"),
    Row(
        "numpy",
        "median nanmedian percentile nanpercentile quantile nanquantile nanargmin nanargmax",
        "a q weights",
    ),
    Row("numpy", "cov corrcoef polyfit", "m x y w fweights aweights"),
    Row("numpy", "convolve correlate searchsorted", "a v sorter"),
    Row("numpy", "interp digitize", "x xp fp left right period bins"),
    Row("numpy", "isin", "element test_elements"),
    Row("numpy", "histogram histogram2d", "a x y weights range"),
    Row("numpy", "i0 sinc angle unwrap vander packbits unpackbits", "x z p a discont period"),
    Row("numpy", "gradient trapezoid ediff1d", "f varargs y x dx ary to_end to_begin"),
    Row("numpy", "cross kron trace diagflat nancumsum nancumprod", "a b v"),
    Row("numpy", "pad", "array"),
    Row("numpy", "insert delete", "arr values"),
    Row("numpy", "linspace logspace geomspace", "start stop base"),
    Row("numpy", "polyadd polysub polyder", "a1 a2 p"),
    Row("numpy", "unravel_index ravel_multi_index", "indices multi_index"),
    Row("numpy.fft", _FFT, "a x"),
    Row(
        "numpy.linalg",
        "solve inv pinv det slogdet cholesky qr svd svdvals eigh eigvalsh cond matrix_rank matrix_power "
        "norm matrix_norm vector_norm multi_dot tensorinv tensorsolve cross trace",
        "a b A x x1 x2 arrays rcond rtol tol",
    ),
    Row("scipy.fft", f"{_FFT} dct idct dst idst dctn idctn dstn idstn next_fast_len", "x"),
    Row(
        "scipy.special",
        "logsumexp softmax log_softmax lambertw polygamma zeta multigammaln sinc spherical_jn spherical_yn",
        "a b x z n q k",
    ),
    Row(
        "scipy.linalg",
        "solve solve_triangular solve_banded solveh_banded solve_toeplitz solve_sylvester inv pinv pinvh det "
        "cholesky cho_solve lu lu_factor lu_solve qr rq svd svdvals eigvalsh_tridiagonal expm polar "
        "toeplitz circulant hankel block_diag khatri_rao",
        "a b q A ab c r d e c_or_cr c_and_lower lu_and_piv arrs",
    ),
    Row(
        "scipy.ndimage",
        "convolve convolve1d correlate correlate1d gaussian_filter gaussian_filter1d gaussian_laplace "
        "gaussian_gradient_magnitude uniform_filter uniform_filter1d median_filter minimum_filter "
        "minimum_filter1d maximum_filter maximum_filter1d percentile_filter rank_filter laplace sobel "
        "prewitt binary_erosion binary_dilation binary_opening binary_closing binary_fill_holes "
        "grey_erosion grey_dilation grey_opening grey_closing map_coordinates affine_transform shift "
        "spline_filter zoom rotate generate_binary_structure",
        "input weights cval sigma structure footprint mask coordinates matrix offset shift",
    ),
    Row(
        "scipy.signal",
        "convolve correlate fftconvolve oaconvolve convolve2d correlate2d lfilter filtfilt sosfilt "
        "sosfiltfilt savgol_filter medfilt medfilt2d detrend hilbert resample resample_poly decimate welch "
        "periodogram butter cheby1 bessel firwin get_window",
        "in1 in2 a b x zi sos volume input data",
    ),
    Row("scipy.integrate", "trapezoid cumulative_trapezoid simpson", "y x dx"),
    Row("scipy.interpolate", "splev", "x"),
)

_ROWS: dict[str, list[Row]] = {}
for _row in SHAPE_STATIC:
    for _name in _row.names.split():
        _ROWS.setdefault(_name, []).append(_row)


def row_of(function: object, name: str) -> Row | None:
    """Nothing is imported to find out: whoever holds one of these functions has imported its module."""
    for row in _ROWS.get(name, ()):
        if getattr(sys.modules.get(row.module), name, None) is function:
            return row
    return None

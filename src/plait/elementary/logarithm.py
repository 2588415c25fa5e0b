"""The logarithms: x = 2**k (1 + f) with 1 + f between sqrt(1/2) and sqrt(2)."""

from __future__ import annotations

import math
from collections.abc import Callable

from plait.base.dtypes import F32, I32
from plait.elementary.floats import (
    bits,
    constants,
    format_of,
    in_pairs,
    ordered_sum,
    polynomial,
    sign_of,
)
from plait.loops.expr import Expr, Operand, const, fma, lookup, select

_TABLE_START = 47 / 64  # as in tools/fit_coefficients.py. It puts 1 in the middle of a row.


def _split_at(x: Expr, least: float) -> tuple[Expr, Expr, Expr]:
    """k and m, where x = 2**k m and least <= m < 2 least, and how far the bits of x are above `least`."""
    form = format_of(x)
    above = bits(x) - form.bits_of(least)
    m = ((above & form.fraction_mask) + form.bits_of(least)).bitcast(x.dtype)
    if x.dtype == F32:
        return (above.bitcast(I32) >> form.fraction_bits).cast(F32), m, above
    # AVX2 can neither shift a signed 64-bit integer nor convert one, so k + bias goes in a float's low bits.
    field = (above + form.bits_of(1)) >> form.fraction_bits
    return (field | form.bits_of(form.rounder)).bitcast(x.dtype) - (form.rounder + form.bias), m, above


def split(x: Expr) -> tuple[Expr, Expr]:
    """k and f, both exact, for a positive normal x. For any other x they are finite and mean nothing."""
    k, m, _ = _split_at(x, math.sqrt(0.5))
    return k, m - 1


def split_any(x: Expr) -> tuple[Expr, Expr]:
    """As `split`, for denormals too."""
    form = format_of(x)
    denormal = x < form.least_normal
    k, f = split(select(denormal, x * 2.0**form.width, x))
    return select(denormal, k - form.width, k), f


def is_unusual(x: Expr) -> Expr:
    """Whether x is anything but positive, normal and finite."""
    form = format_of(x)
    least = form.bits_of(form.least_normal)
    return bits(x) - least >= form.bits_of(math.inf) - least


def or_special(x: Expr, result: Expr) -> Expr:
    """`result` where x is positive and finite. Elsewhere log(x), which is the same in any base."""
    pole = const(-math.inf, x.dtype)
    return select(x > 0, select(x < math.inf, result, x), select(x.eq(0), pole, math.nan))


def _beyond_linear(f: Expr) -> tuple[Expr, Expr]:
    """Two factors of log(1 + f) - f."""
    if f.dtype == F32:
        return f * f, polynomial(f, constants("log", f))
    # A division saves 13 terms. With 2 s = f - s f, its rounding reaches only the smaller part of the result.
    s = f / (f + 2)
    z = s * s
    return s, fma(z, polynomial(z, constants("log_ratio", f)), -f)


def _natural(k: Expr, f: Expr) -> Expr:
    if f.dtype == F32:  # float32's log(2) happens to be good to 28 bits
        return fma(k, math.log(2), fma(*_beyond_linear(f), f))
    high, low = constants("ln2", f)
    return fma(k, high, f + fma(*_beyond_linear(f), k * low))


def _binary(k: Expr, f: Expr) -> Expr:
    high, low = constants("log2_e", f)
    a, b = _beyond_linear(f)
    return k + fma(f, high, fma(a * b, high, f * low))


def _decimal(k: Expr, f: Expr) -> Expr:
    high, low = constants("log10_e", f)
    octave, octave_low = constants("log10_2", f)
    a, b = _beyond_linear(f)
    return fma(k, octave, fma(f, high, fma(a * b, high, fma(f, low, k * octave_low))))


def _logarithm(x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Zeros are too common, in data and in masked tails, for a cold function: they get an inline branch."""
    form = format_of(x)
    usual = combine(*split(x))
    k, f = split(x * 2.0**form.width)
    unusual = or_special(x, select(x < form.least_normal, combine(k - form.width, f), usual))
    return select(is_unusual(x), unusual, usual, lazy=True)


def log(x: Expr) -> Expr:
    return _logarithm(x, _natural)


def log2(x: Expr) -> Expr:
    return _logarithm(x, _binary)


def log10(x: Expr) -> Expr:
    return _logarithm(x, _decimal)


def corrected(k: Expr, f: Expr, correction: Expr) -> Expr:
    """log(2**k (1 + f)) + correction, where that is the relative error of a rounded argument."""
    high, low = constants("ln2", f)
    return fma(k, high, f + fma(*_beyond_linear(f), fma(k, low, correction)))


def corrected_as_sum(k: Expr, f: Expr, correction: Operand) -> tuple[Expr, Expr]:
    """`corrected` before its last two roundings, for a caller that has some of its own to add."""
    high, low = constants("ln2", f)
    head, lost = ordered_sum(k * high, f)
    return head, lost + fma(*_beyond_linear(f), fma(k, low, correction))


def log1p(x: Expr) -> Expr:
    rounded = x + 1
    result = or_special(rounded, corrected(*split(rounded), (x - (rounded - 1)) / rounded))
    return (bits(result) | sign_of(x)).bitcast(x.dtype)  # for -0


def log_as_sum(x: Expr, octaves: int) -> tuple[Expr, Expr]:
    """log(x 2**octaves) for a positive normal x, as a sum of two floats, to 10 bits more than one holds.

    A table has a short c near the inverse of the significand m, and log(c). Then r = m c - 1 is exact and
    small, and only its square needs its rounding error carried along.
    """
    form = format_of(x)
    k, m, above = _split_at(x, _TABLE_START)
    row = above >> form.fraction_bits - 4 & 15
    c, log_c, log_c_low = (lookup(constants("log_table", x)[i::3], x.dtype, row) for i in range(3))
    r = fma(m, c, -1)
    high, low = constants("ln2", x)
    k = k + octaves if octaves else k
    linear, linear_low = ordered_sum(fma(k, high, -log_c), r)
    half = r * -0.5
    total = fma(half, r, linear)
    lost = fma(half, r, linear - total) + (linear_low + fma(k, low, -log_c_low))
    square = r * r
    return ordered_sum(total, fma(square * r, in_pairs(r, constants("log_precise", x)), lost))

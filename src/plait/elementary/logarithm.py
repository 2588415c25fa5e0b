"""The logarithms: x = 2**k (1 + f) with 1 + f between sqrt(1/2) and sqrt(2)."""

from __future__ import annotations

import math
from collections.abc import Callable

from plait.base.dtypes import F32, I32
from plait.elementary.floats import (
    bits,
    constants,
    exact_product,
    format_of,
    ordered_sum,
    polynomial,
    sign_of,
)
from plait.loops.expr import Expr, Operand, const, fma, select


def split(x: Expr) -> tuple[Expr, Expr]:
    """k and f, both exact, for a positive normal x. For any other x they are finite and mean nothing."""
    form = format_of(x)
    least = form.bits_of(math.sqrt(0.5))
    above = bits(x) - least
    f = ((above & form.fraction_mask) + least).bitcast(x.dtype) - 1
    if x.dtype == F32:
        return (above.bitcast(I32) >> form.fraction_bits).cast(F32), f
    # AVX2 can neither shift a signed 64-bit integer nor convert one, so k + bias goes in a float's low bits.
    field = (above + form.bits_of(1)) >> form.fraction_bits
    return (field | form.bits_of(form.rounder)).bitcast(x.dtype) - (form.rounder + form.bias), f


def split_any(x: Expr) -> tuple[Expr, Expr]:
    """As `split`, for denormals too."""
    form = format_of(x)
    denormal = x < form.least_normal
    k, f = split(select(denormal, x * 2.0**form.width, x))
    return select(denormal, k - form.width, k), f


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
    least = form.bits_of(form.least_normal)
    return select(bits(x) - least >= form.bits_of(math.inf) - least, unusual, usual, lazy=True)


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


def log_as_sum(x: Expr) -> tuple[Expr, Expr]:
    """log(x) as a sum of two floats, to 8 bits more than float32 holds, or 11 more than float64.

    With s = f / (2 + f), log(1 + f) = 2 s + s**3 (2/3 + ...). Both terms carry their rounding errors along.
    """
    k, f = split_any(x)
    inverse = 1 / (f + 2)
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2, f)) * inverse

    z, z_low = exact_product(s, s)
    cube, cube_low = exact_product(z, s)
    two_thirds, two_thirds_low = constants("two_thirds", x)
    series = fma(z, polynomial(z, constants("log_precise", x)), two_thirds_low)
    factor, factor_low = ordered_sum(two_thirds, series)
    term, term_low = exact_product(cube, factor)
    term_low = fma(fma(z_low, s, cube_low), factor, fma(cube, factor_low, term_low))
    slope = fma(fma(z, 2, 2), z, 2)

    high, low = constants("ln2", x)
    linear, linear_low = ordered_sum(k * high, s + s)
    total, total_low = ordered_sum(linear, term)
    return or_special(x, total), fma(k, low, fma(s_low, slope, term_low) + (linear_low + total_low))

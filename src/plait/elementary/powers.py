"""power, cbrt and hypot."""

from __future__ import annotations

import math

from plait.elementary.exponential import exp_of_sum
from plait.elementary.floats import (
    at_least,
    at_most,
    bits,
    constants,
    exact_product,
    flip,
    format_of,
    nearest,
    polynomial,
    power_of_two,
    sign_of,
)
from plait.elementary.logarithm import log_as_sum, split_any
from plait.loops.expr import Expr, fma, prim, select


def _is_whole(x: Expr) -> Expr:
    return prim("rint", x).eq(x)


def power(x: Expr, y: Expr) -> Expr:
    """exp(y log|x|). Zeros and infinities need no cases of their own: they saturate the exponential."""
    base = abs(x)
    log, log_low = log_as_sum(base)
    exponent, exponent_low = exact_product(y, log)
    size = select(y.eq(0) | base.eq(1), 1, exp_of_sum(exponent, fma(y, log_low, exponent_low)))
    whole = _is_whole(y)
    signed = select(whole & ~_is_whole(y * 0.5), flip(size, sign_of(x)), size)
    return select(~whole & (x < 0) & (x > -math.inf), math.nan, signed)


def cbrt(x: Expr) -> Expr:
    """|x| = 8**n m. A polynomial guesses the root of m, and one third-order step finishes it."""
    size = abs(x)
    k, f = split_any(size)
    n, _ = nearest(k, 1 / 3)
    left = fma(n, -3, k)  # -1, 0 or 1
    m = (f + 1) * power_of_two(left)
    up, down = 2 ** (1 / 3), 2 ** (-1 / 3)
    guess = polynomial(f, constants("cbrt", x)) * polynomial(left, (1, (up - down) / 2, (up + down) / 2 - 1))

    # The root is guess * (1 - shortfall)**(-1/3).
    square, square_low = exact_product(guess, guess)
    shortfall = fma(-square_low, guess, fma(-square, guess, m)) / m
    root = fma(guess * shortfall, fma(shortfall, 2 / 9, 1 / 3), guess)
    return select((size > 0) & (size < math.inf), flip(root * power_of_two(n), sign_of(x)), x)


def hypot(x: Expr, y: Expr) -> Expr:
    """Scaled by the larger operand's power of two, so that squares neither overflow nor vanish."""
    form = format_of(x)
    a, b = abs(x), abs(y)
    large, small = prim("max", a, b), prim("min", b, a)  # a NaN in either operand reaches one of these
    held = at_most(at_least(large, form.least_normal), 1 / form.least_normal)
    unit = bits(held) & form.bits_of(math.inf)
    inverse = (2 * form.bits_of(1) - unit).bitcast(x.dtype)
    large, small = large * inverse, small * inverse
    length = prim("sqrt", fma(large, large, small * small)) * unit.bitcast(x.dtype)
    return select(a.eq(math.inf) | b.eq(math.inf), math.inf, length)

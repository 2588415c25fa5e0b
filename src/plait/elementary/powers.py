"""power, cbrt and hypot."""

from __future__ import annotations

import math

from plait.elementary.exponential import exp_of_moderate_sum, exp_of_sum
from plait.elementary.floats import (
    at_least,
    at_most,
    bits,
    cold,
    constants,
    exact_product,
    flip,
    format_of,
    in_pairs,
    sign_of,
)
from plait.elementary.logarithm import is_unusual, log_as_sum
from plait.loops.expr import Expr, const, fma, prim, select


def _is_whole(x: Expr) -> Expr:
    return prim("rint", x).eq(x)


def _exponent(x: Expr, y: Expr, octaves: int = 0) -> tuple[Expr, Expr]:
    """y log(x 2**octaves) for a positive normal x, as a sum of two floats."""
    log, log_low = log_as_sum(x, octaves)
    exponent, exponent_low = exact_product(y, log)
    return exponent, fma(y, log_low, exponent_low)


def _power_of_denormal(x: Expr, y: Expr) -> Expr:
    width = format_of(x).width
    return exp_of_sum(*_exponent(x * 2.0**width, y, -width))


_POWER_OF_DENORMAL = cold("power_of_denormal", _power_of_denormal, arity=2)


def power(x: Expr, y: Expr) -> Expr:
    """exp(y log|x|). Signs, zeros and infinities are put right afterwards, in a vector that has some."""
    form, base = format_of(x), abs(x)
    exponent, exponent_low = _exponent(base, y)
    usual, moderate = exp_of_moderate_sum(exponent, exponent_low), abs(exponent) < form.bias
    limit = select(x.ne(x) | y.ne(y), x + y, select((y > 0).eq(base > 1), const(math.inf, x.dtype), 0))
    size = select(moderate & ~is_unusual(base), usual, limit)
    denormal = (base > 0) & (base < form.least_normal)
    size = select(denormal, _POWER_OF_DENORMAL[x.dtype](base, y), size, lazy=True)
    size = select(y.eq(0) | base.eq(1), 1, size)
    whole = _is_whole(y)
    signed = select(whole & ~_is_whole(y * 0.5), flip(size, sign_of(x)), size)
    unusual = select(~whole & (x < 0) & (x > -math.inf), math.nan, signed)
    return select(is_unusual(x) | ~moderate, unusual, usual, lazy=True)


def cbrt(x: Expr) -> Expr:
    """A third of the bits guesses a**(-1/3) to 4%. A polynomial mends that, and Newton's step finishes."""
    form, size = format_of(x), abs(x)
    half, tiny = form.width // 2, size < form.least_normal * 2.0**form.width
    a = select(tiny, size * 2.0 ** (3 * form.fraction_bits), size)  # or the residual would underflow
    third = (bits(a) >> half) * ((1 << half) // 3)
    guess = (int((4 * form.bias / 3 - 0.062) * 2**form.fraction_bits) - third).bitcast(x.dtype)
    squared = guess * guess
    slope = squared * in_pairs(fma(-(a * guess), squared, 1), constants("cbrt", x))
    root = a * slope
    square, square_low = exact_product(root, root)
    root = fma(fma(-square_low, root, fma(-square, root, a)), slope * (1 / 3), root)
    return select(size.eq(math.inf), x, flip(select(tiny, root * 2.0**-form.fraction_bits, root), sign_of(x)))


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

"""sinh, cosh, tanh and their inverses."""

from __future__ import annotations

import math

from plait.base.dtypes import F32
from plait.elementary.exponential import LN2, reduce, saturate
from plait.elementary.floats import (
    at_least,
    at_most,
    constants,
    exact_product,
    exact_sum,
    exponent_from,
    flip,
    format_of,
    nearest,
    ordered_sum,
    polynomial,
    power_of_two,
    scale,
    sign_of,
)
from plait.elementary.logarithm import corrected, or_special, split
from plait.loops.expr import Expr, fma, prim, select


def _parts(x: Expr) -> tuple[Expr, Expr, Expr, Expr, Expr]:
    """n, g = 4**-n, the head of r, sinh(r) less that head, and cosh(r) - 1, where |x| = n log(2) + r.

    exp(x) +- exp(-x) is 2**n (exp(r) +- g exp(-r)), so neither sum needs a division or overflows early.
    """
    n, head, rest = reduce(saturate(abs(x)))
    r = head + rest
    z = r * r
    series = constants("exp", x)
    odd = fma(r * z, polynomial(z, series[1::2]), rest)
    even = z * polynomial(z, series[::2])
    return n, power_of_two(-2 * at_most(n, format_of(x).fraction_bits)), head, odd, even


def sinh(x: Expr) -> Expr:
    n, g, head, odd, even = _parts(x)
    less, more = 1 - g, 1 + g
    return flip(scale(fma(more, head, less) + fma(less, even, more * odd), n - 1), sign_of(x))


def cosh(x: Expr) -> Expr:
    n, g, head, odd, even = _parts(x)
    return scale(1 + fma(1 - g, head + odd, fma(1 + g, even, g)), n - 1)


def tanh(x: Expr) -> Expr:
    """a - a**3 / d with a = min(|x|, 1). d is a polynomial below 1, and (exp(2 |x|) + 1) / 2 above."""
    form = format_of(x)
    if x.dtype == F32:
        return _tanh_from_expm1(x)
    size = abs(x)
    held = at_most(size, form.fraction_bits / 2)
    n, shifted = nearest(held, 2 / LN2, offset=form.bias - 1)
    r = fma(n, -LN2 / 2, held)  # n is small wherever the error of this one float of log(2) would show
    far = fma(polynomial(r, (1, *constants("tanh_exp", x))), exponent_from(shifted), 0.5)
    a = at_most(size, 1)
    z = a * a
    divisor = select(size < 1, polynomial(z, constants("tanh", x)), far)
    return flip(fma(-a, z / divisor, a), sign_of(x))


def _tanh_from_expm1(x: Expr) -> Expr:
    """a - a**2 / (1 + h) with h = expm1(2 |x|) / 2 and a = min(h, 1): one polynomial instead of two.

    Its error comes close to the bound, so it serves only float32, where every input can be tried.
    """
    held = at_most(abs(x), format_of(x).fraction_bits / 2)
    n, shifted = nearest(held, 2 / LN2, offset=format_of(x).bias)
    r, power = fma(n, -LN2 / 2, held), exponent_from(shifted)
    series = polynomial(r, [c * 2 ** (k + 1) for k, c in enumerate(constants("exp", x))])
    h = fma(power, fma(r * r, series, r), fma(power, 0.5, -0.5))
    a = at_most(h, 1)
    return flip(fma(-a, a / (1 + h), a), sign_of(x))


def _or_itself(size: Expr, result: Expr) -> Expr:
    """`result`, or `size` where that is so small that an odd function's cubic term rounds away."""
    return select(size < 2.0 ** -(format_of(size).fraction_bits // 2 + 2), size, result)


def _area(a: Expr, one: int) -> Expr:
    """log(a + sqrt(a**2 + one)), carrying the rounding errors of the argument into the logarithm."""
    form = format_of(a)
    square, square_low = exact_product(a, a)
    radicand, radicand_low = exact_sum(square, one)
    root = prim("sqrt", fma(a, a, one))
    residual = fma(-root, root, radicand) + (radicand_low + square_low)
    total, total_low = ordered_sum(root, a) if one > 0 else ordered_sum(a, root)
    slope = at_least(root + root, form.least_normal)
    correction = fma(total_low, slope, residual) / (slope * total)

    large = a > 2.0**form.fraction_bits  # the argument is 2 a, which may overflow
    argument = select(large, a, total)
    k, f = split(argument)
    result = corrected(select(large, k + 1, k), f, select(large, 0, correction))
    return select(argument < math.inf, result, argument)


def arcsinh(x: Expr) -> Expr:
    size = abs(x)
    return flip(_or_itself(size, _area(size, 1)), sign_of(x))


def arccosh(x: Expr) -> Expr:
    return select(x >= 1, _area(x, -1), math.nan)


def arctanh(x: Expr) -> Expr:
    """log((1 + x) / (1 - x)) / 2, carrying the rounding errors of the quotient into the logarithm."""
    size = abs(x)
    above, above_low = ordered_sum(1, size)
    below, below_low = ordered_sum(1, -size)
    ratio = above / below
    correction = (fma(-ratio, below, above) + fma(-ratio, below_low, above_low)) / above
    result = or_special(ratio, 0.5 * corrected(*split(ratio), correction))
    return flip(_or_itself(size, result), sign_of(x))

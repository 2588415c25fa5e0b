"""sin, cos and tan: x = n pi/2 + r with |r| <= pi/4, and the last two bits of n say what to do with r."""

from __future__ import annotations

import math
from itertools import zip_longest

from plait.base.dtypes import F32, F64
from plait.elementary.floats import (
    bits,
    cold,
    constants,
    exact_product,
    exact_sum,
    flip,
    format_of,
    nearest,
    ordered_sum,
    polynomial,
    sign_of,
)
from plait.loops.expr import Expr, const, fma, lookup, prim, select

# Up to here, three floats of pi/2 give even the smallest r in full, and the third is too small to add a
# rounding error to the larger ones.
_MODERATE = {F32: 2.0**17, F64: 2.0**32}
# As in tools/fit_coefficients.py: the octaves that share a row of "quarter_turns", and the first such group.
_ROWS = {F32: (8, 17), F64: (32, 32)}
_MOST_DEGREES = 1e14  # beyond this SciPy gives 0


def _reduce_huge(x: Expr) -> tuple[Expr, Expr, Expr]:
    """A float with n in its low bits, and r as a sum of two floats, for any x that is not moderate.

    This is Payne and Hanek's idea. x is a whole number times 2**s, so only 2**s * 2/pi modulo 4 matters, and
    the table has that to four times the precision. r is NaN if x is not finite.
    """
    form = format_of(x)
    octaves, first_row = _ROWS[x.dtype]
    group = bits(abs(x)) >> form.fraction_bits + octaves.bit_length() - 1
    row = prim("max", group, first_row) - first_row
    pieces = [lookup(constants("quarter_turns", x)[i::4], x.dtype, row) for i in range(4)]
    kept = form.sign_bit | ((octaves << form.fraction_bits) - 1)
    whole = ((bits(x) & kept) + form.bits_of(2.0**form.fraction_bits)).bitcast(x.dtype) + (x - x)
    (first, first_low), (second, second_low), (third, third_low) = (
        exact_product(whole, piece) for piece in pieces[:3]
    )

    # The first piece is in fixed point, which makes every step exact until the loop.
    turns = fma(prim("rint", first * 0.25), -4, first) + first_low
    n, shifted = nearest(turns + second, 1)
    high, low = turns - n, fma(whole, pieces[3], third_low)
    for term in (second, second_low, third):
        high, lost = exact_sum(high, term)
        low = low + lost

    half_pi, half_pi_low, _ = constants("half_pi", x)
    r, r_low = exact_product(high, half_pi)
    return shifted, *ordered_sum(r, fma(low, half_pi, fma(high, half_pi_low, r_low)))


def _sine_in_quadrant(quadrant: Expr, r: Expr) -> Expr:
    """sin(quadrant pi/2 + r). Choosing coefficients costs less than evaluating both polynomials."""
    form = format_of(r)
    odd = (quadrant & 1).ne(0)
    pairs = zip_longest(constants("cos", r), constants("sin", r), fillvalue=0.0)
    coefficients = [select(odd, const(cosine, r.dtype), sine) for cosine, sine in pairs]
    z = r * r
    first = select(odd, 1, r)
    # Adding +0 makes the product -0 when r is either zero, so that the sum keeps the sign of r.
    value = fma(fma(first, z, 0), polynomial(z, coefficients), first)
    return flip(value, quadrant << form.width - 2 & form.sign_bit)


def _sine_of_huge(x: Expr, quarter_turns: Expr) -> Expr:
    shifted, r, _ = _reduce_huge(x)
    return _sine_in_quadrant(bits(shifted + quarter_turns), r)


_SINE_OF_HUGE = cold("sin_huge", _sine_of_huge, arity=2)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns pi/2)."""
    n, shifted = nearest(x, 2 / math.pi)
    r = x
    for part in constants("half_pi", x):  # they are positive, which keeps -0 as it is
        r = fma(n, -part, r)
    huge = _SINE_OF_HUGE[x.dtype](x, const(quarter_turns, x.dtype))
    moderate = _sine_in_quadrant(bits(shifted) + quarter_turns, r)
    return select(abs(x) > _MODERATE[x.dtype], huge, moderate, lazy=True)


def sin(x: Expr) -> Expr:
    return _sine(x, 0)


def cos(x: Expr) -> Expr:
    return _sine(x, 1)


def _sine_of_degrees(size: Expr, quarter_turns: int) -> Expr:
    """sin(size + 90 quarter_turns) for size >= 0, in degrees. The reduction is exact, in float64."""
    wide = size.cast(F64)
    n, shifted = nearest(wide, 1 / 90)
    rest = fma(n, -90, wide).cast(size.dtype)
    high, low = constants("degree", size)
    quadrant = bits(shifted).cast(format_of(size).unsigned) + quarter_turns
    return _sine_in_quadrant(quadrant, fma(rest, high, rest * low))


def sindg(x: Expr) -> Expr:
    value = _sine_of_degrees(abs(x), 0)
    return select(abs(x) > _MOST_DEGREES, 0, select(x < 0, -value, value))


def cosdg(x: Expr) -> Expr:
    return select(abs(x) > _MOST_DEGREES, 0, _sine_of_degrees(abs(x), 1))


def _tangent_in_quadrant(shifted: Expr, r: Expr, r_low: Expr) -> Expr:
    """tan(r) or -1 / tan(r). The tangent is kept as a sum of two floats until the last step."""
    z = r * r
    tangent, low = ordered_sum(r, r * z / polynomial(z, constants("tan", r)))
    low = fma(r_low, fma(tangent, tangent, 1), low)
    inverse = -1 / tangent
    refined = fma(inverse, fma(inverse, low, fma(inverse, tangent, 1)), inverse)
    return select((bits(shifted) & 1).ne(0), refined, tangent + low)


_TANGENT_OF_HUGE = cold("tan_huge", lambda x: _tangent_in_quadrant(*_reduce_huge(x)))


def tan(x: Expr) -> Expr:
    size = abs(x)
    n, shifted = nearest(size, 2 / math.pi)
    first, second, third = constants("half_pi", x)
    step, step_low = exact_product(n, -second)
    r, r_low = ordered_sum(fma(n, -first, size), step)
    moderate = _tangent_in_quadrant(shifted, *ordered_sum(r, fma(n, -third, r_low + step_low)))
    value = select(size > _MODERATE[x.dtype], _TANGENT_OF_HUGE[x.dtype](size), moderate, lazy=True)
    return flip(value, sign_of(x))

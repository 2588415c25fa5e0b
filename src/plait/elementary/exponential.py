"""The exponentials: x = n log(2) + r with |r| <= log(2) / 2, so exp(x) = 2**n exp(r)."""

from __future__ import annotations

import math

from plait.elementary.floats import (
    at_least,
    at_most,
    bits,
    constants,
    exact_product,
    exponent_from,
    format_of,
    nearest,
    ordered_sum,
    polynomial,
    power_of_two,
    scale,
)
from plait.loops.expr import Expr, fma, lookup, prim, select

LN2 = math.log(2)


def saturate(x: Expr, octave: float = LN2) -> Expr:
    """`x` held to where its exponential is just past overflow, or well past underflow.

    A result that underflows all the way to 0 is never a denormal on the way, which some processors take
    a hundred cycles over. So -inf and very negative inputs cost what any other does.
    """
    form = format_of(x)
    return at_most(at_least(x, -1.5 * form.bias * octave), (form.bias + 3) * octave)


def reduce(x: Expr) -> tuple[Expr, Expr, Expr]:
    """n, an exact head of r, and the small rest of r."""
    n, _ = nearest(x, 1 / LN2)
    high, low = constants("ln2", x)
    return n, fma(n, -high, x), n * -low


def beyond_linear(head: Expr, rest: Expr) -> Expr:
    """exp(head + rest) - 1 - head."""
    r = head + rest
    return fma(r * r, polynomial(r, constants("exp", r)), rest)


def exp(x: Expr) -> Expr:
    n, head, _ = reduce(saturate(x))
    r = fma(n, -constants("ln2", x)[1], head)
    return scale(polynomial(r, (1, 1, *constants("exp", x))), n)


def weight(x: Expr) -> Expr:
    """exp(x) 2**p for x <= 0, where p is the precision: a softmax's weight, before it is normalised.

    That factor lifts every denormal exp(x) into the normal range, so it takes a third fewer instructions.
    """
    return _lifted(x, format_of(x).fraction_bits + 1, 1)


def exp_of_nonpositive(x: Expr) -> Expr:
    """The very bits of `exp`, as cheaply as a weight: the polynomial takes the factor out again."""
    lift = 2 * format_of(x).fraction_bits
    return _lifted(x, lift, 2.0**-lift)


def _lifted(x: Expr, lift: int, gain: float) -> Expr:
    """exp(x) 2**lift gain for x <= 0, where the gain is a power of two."""
    offset = format_of(x).bias + lift
    x = at_least(x, -offset * LN2)  # where the exponent field, and so the result, is 0
    n, shifted = nearest(x, 1 / LN2, offset)
    high, low = constants("ln2", x)
    r = fma(n, -low, fma(n, -high, x))
    return polynomial(r, [c * gain for c in (1, 1, *constants("exp", x))]) * exponent_from(shifted)


def exp2(x: Expr) -> Expr:
    x = saturate(x, 1)
    n, _ = nearest(x, 1)
    return scale(polynomial(x - n, (1, *constants("exp2", x))), n)


def exp_parts(high: Expr, low: Expr) -> tuple[Expr, Expr, Expr]:
    """n, and two floats whose sum is exp(high + low) / 2**n."""
    held = saturate(high)
    n, head, rest = reduce(held)
    rest = rest + select(held.eq(high), low, 0)
    linear, lost = ordered_sum(1, head)
    return n, linear, lost + beyond_linear(head, rest)


def exp_of_sum(high: Expr, low: Expr) -> Expr:
    """exp(high + low), so close before its last rounding that a result which is a float comes out exact."""
    n, linear, rest = exp_parts(high, low)
    return scale(linear + rest, n)


def exp_of_moderate_sum(high: Expr, low: Expr) -> Expr:
    """As `exp_of_sum`, with a shorter polynomial, for |high| below the exponent bias. n is in sixteenths."""
    rounder = format_of(high).rounder / 16
    shifted = fma(high, 1 / LN2, rounder)
    n, row = shifted - rounder, bits(shifted) & 15
    ln2, ln2_low = constants("ln2_full", high)
    r = fma(n, -ln2, high) + fma(n, -ln2_low, low)
    step, step_low = (lookup(constants("exp_table", r)[i::2], r.dtype, row) for i in range(2))
    growth = fma(r * r, polynomial(r, constants("exp_short", r)), r)
    return scale(step + fma(step, growth, step_low), prim("floor", n))


def exp10(x: Expr) -> Expr:
    high, low = constants("ln10", x)
    product, lost = exact_product(x, high)
    return exp_of_sum(product, fma(x, low, lost))


def expm1(x: Expr) -> Expr:
    """2**n ((1 - 2**-n) + r + ...), summed so that the terms which cancel are exact."""
    form = format_of(x)
    negligible = form.fraction_bits + 8
    n, head, rest = reduce(at_most(at_least(x, -negligible * LN2), (form.bias + 3) * LN2))
    constant, lost = ordered_sum(1, -power_of_two(-at_most(n, negligible)))
    result = scale((constant + head) + (lost + beyond_linear(head, rest)), n)
    return select(x.eq(0), x, result)

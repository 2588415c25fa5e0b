"""The logistic function and its kin, sums of exponentials, and the terms of entropies."""

from __future__ import annotations

import math

from plait.elementary.exponential import exp_of_nonpositive, exp_parts
from plait.elementary.floats import constants, exact_product, exact_sum, ordered_sum, scale
from plait.elementary.logarithm import corrected, corrected_as_sum, or_special, split, split_any
from plait.loops.expr import Expr, const, fma, prim, select


def expit(x: Expr) -> Expr:
    """1 / (1 + e) or e / (1 + e), with e = exp(-|x|). One more step takes out the rounding of the sum."""
    e = exp_of_nonpositive(-abs(x))
    top, inverse = select(x < 0, e, 1), 1 / (1 + e)
    guess = top * inverse
    return fma(fma(-guess, e, top - guess), inverse, guess)


def logit(p: Expr) -> Expr:
    """log(p / (1 - p)), carrying the rounding errors of the quotient into the logarithm."""
    below, below_low = ordered_sum(1, -p)
    ratio = p / below
    correction = fma(-ratio, below_low, fma(-ratio, below, p)) / p
    return or_special(ratio, corrected(*split_any(ratio), correction))


def _softplus(high: Expr, low: Expr) -> tuple[Expr, Expr]:
    """log(1 + exp(high + low)) for high <= 0, as a sum of two floats."""
    n, linear, rest = exp_parts(high, low)
    e, e_low = (scale(part, n) for part in ordered_sum(linear, rest))
    total, lost = ordered_sum(1, e)
    return corrected_as_sum(*split(total), (lost + e_low) / total)


def log_expit(x: Expr) -> Expr:
    head, tail = _softplus(-abs(x), const(0, x.dtype))
    return prim("min", -0.0, x) - (head + tail)


def _gap(x: Expr, y: Expr) -> tuple[Expr, Expr, Expr]:
    """The larger, and the smaller less that, as a sum of two floats. Equal infinities are 0 apart."""
    large, small = prim("max", x, y), prim("min", y, x)  # a NaN in either operand reaches one of these
    gap, gap_low = exact_sum(small, -large)
    return large, select(x.eq(y), 0, gap), select(x.eq(y), 0, gap_low)


def logaddexp(x: Expr, y: Expr) -> Expr:
    large, gap, gap_low = _gap(x, y)
    head, tail = _softplus(gap, gap_low)
    return large + (head + tail)


def logaddexp2(x: Expr, y: Expr) -> Expr:
    large, gap, gap_low = _gap(x, y)
    high, low = constants("ln2_full", x)
    natural, natural_low = exact_product(gap, high)
    head, tail = _softplus(natural, fma(gap_low, high, fma(gap, low, natural_low)))
    high, low = constants("log2_e", x)
    return large + fma(head, high, fma(tail, high, head * low))


def _times_log(x: Expr, argument: Expr, head: Expr, tail: Expr) -> Expr:
    """x log(argument), where the logarithm of a positive and finite one is head + tail."""
    plain = x * or_special(argument, head + tail)
    return select((abs(plain) < math.inf) & plain.ne(0), fma(x, head, x * tail), plain)


def _x_log_y(x: Expr, y: Expr) -> Expr:
    return _times_log(x, y, *ordered_sum(*corrected_as_sum(*split_any(y), 0)))


def xlogy(x: Expr, y: Expr) -> Expr:
    return select(x.eq(0) & y.eq(y), 0, _x_log_y(x, y))


def xlog1py(x: Expr, y: Expr) -> Expr:
    total = y + 1
    head, tail = ordered_sum(*corrected_as_sum(*split(total), (y - (total - 1)) / total))
    return select(x.eq(0) & y.eq(y), 0, select(y.eq(0), x * y, _times_log(x, total, head, tail)))


def entr(x: Expr) -> Expr:
    return select(x.eq(0), 0, select(x < 0, -math.inf, _x_log_y(-x, x)))


def rel_entr(x: Expr, y: Expr) -> Expr:
    """x log(x / y). The quotient is that of the significands, so it neither overflows nor underflows."""
    (k_x, f_x), (k_y, f_y) = split_any(x), split_any(y)
    top, bottom = 1 + f_x, 1 + f_y
    ratio = top / bottom
    k, f = split(ratio)
    head, tail = ordered_sum(*corrected_as_sum(k + (k_x - k_y), f, fma(-ratio, bottom, top) / top))
    usual = _times_log(x, select((x < math.inf) & (y < math.inf), 1, x / y), head, tail)
    edge = select(x.eq(0) & (y >= 0), 0, select(x.ne(x) | y.ne(y), x + y, math.inf))
    return select((x > 0) & (y > 0), usual, edge)

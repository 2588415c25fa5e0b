"""erf, erfc and the normal distribution's integral."""

from __future__ import annotations

from plait.base.dtypes import F32, F64
from plait.elementary.exponential import beyond_linear, reduce
from plait.elementary.floats import (
    at_most,
    constants,
    exact_product,
    flip,
    ordered_sum,
    polynomial,
    scale,
    sign_of,
)
from plait.loops.expr import Expr, fma, select

# Where "erf_tail" ends, and erf has rounded to 1.
_FLAT = {F32: 4, F64: 6}
# As in tools/fit_coefficients.py: the centre and the base of a tail's fit, and its end, where it is 0.
_TAILS = {"erfc": (2.5, 1.5, {F32: 10.25, F64: 27.5}), "ndtr": (3.5, 1.0625, {F32: 14.5, F64: 39})}


def erf(x: Expr) -> Expr:
    """Above 1, the fourth root of 1 - erf(x) falls gently enough for a short polynomial."""
    size = at_most(abs(x), _FLAT[x.dtype])
    near = fma(size, polynomial(size * size, constants("erf", x)), size)
    root = polynomial(size - 1, constants("erf_tail", x))
    square = root * root
    return flip(select(size < 1, near, fma(-square, square, 1)), sign_of(x))


def _tail(name: str, x: Expr, rate: float) -> tuple[Expr, Expr]:
    """m and n, where m 2**n is erfc(sqrt(rate) a), and a = |x|.

    That is exp(-rate a**2) / (1 + a g), with a g that grows only by half from 0 to infinity. What rounding
    takes from the square and from the divisor is put back into the exponential.
    """
    centre, base, ends = _TAILS[name]
    a = at_most(abs(x), ends[x.dtype])
    g, g_low = ordered_sum(base, polynomial((a - centre) / (a + centre), constants(name, x)))
    divisor = fma(a, g, 1)
    inverse = 1 / divisor
    shortfall = fma(-inverse, fma(a, g_low, fma(a, g, 1 - divisor)), fma(-inverse, divisor, 1))
    exponent, exponent_low = exact_product(a * -rate, a)
    n, head, rest = reduce(exponent)
    growth = head + fma(shortfall, 1 + head, beyond_linear(head, rest + exponent_low))
    return fma(inverse, growth, inverse), n


def erfc(x: Expr) -> Expr:
    tail = scale(*_tail("erfc", x, 1))
    return select(x < 0, 2 - tail, tail)


def ndtr(x: Expr) -> Expr:
    m, n = _tail("ndtr", x, 0.5)
    tail = scale(m, n - 1)
    return select(x > 0, 1 - tail, tail)

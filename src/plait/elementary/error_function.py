"""erf, from two polynomials and no exponential."""

from __future__ import annotations

from plait.base.dtypes import F32, F64
from plait.elementary.floats import at_most, constants, flip, polynomial, sign_of
from plait.loops.expr import Expr, fma, select

# Where "erf_tail" ends, and erf has rounded to 1.
_FLAT = {F32: 4, F64: 6}


def erf(x: Expr) -> Expr:
    """Above 1, the fourth root of 1 - erf(x) falls gently enough for a short polynomial."""
    size = at_most(abs(x), _FLAT[x.dtype])
    near = fma(size, polynomial(size * size, constants("erf", x)), size)
    root = polynomial(size - 1, constants("erf_tail", x))
    square = root * root
    return flip(select(size < 1, near, fma(-square, square, 1)), sign_of(x))

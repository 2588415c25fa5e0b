"""arcsin, arccos, arctan and arctan2: some quarter turns, plus an odd polynomial of a small argument."""

from __future__ import annotations

from plait.elementary.floats import bits, constants, flip, polynomial, sign_of
from plait.loops.expr import Expr, const, fma, prim, select


def _angle(quarters: Expr, w: Expr, excess: Expr) -> Expr:
    """quarters pi/2 + w (1 + excess).

    pi/2 is split as 1.5 + 0.07. The first sum is then exact wherever it cancels, and where it rounds it is
    below the result, so that it never rounds in a coarser octave.
    """
    high, low = constants("half_pi_short", w)
    return fma(quarters, high, w) + fma(w, excess, quarters * low)


def _arcsine_parts(size: Expr) -> tuple[Expr, Expr]:
    """s = sqrt((1 - size) / 2), and arcsin(t) / t - 1, where t is `size` up to 1/2 and s beyond."""
    z = prim("min", size * size, fma(size, -0.5, 0.5))
    return prim("sqrt", z), z * polynomial(z, constants("arcsin", size))


def arcsin(x: Expr) -> Expr:
    """Beyond 1/2, arcsin(x) = pi/2 - 2 arcsin(s), with pi/2 split as in `_angle`."""
    size = abs(x)
    s, excess = _arcsine_parts(size)
    high, low = constants("half_pi_short", x)
    far = fma(fma(s, excess, -low / 2), -2, fma(s, -2, high))
    return flip(select(size <= 0.5, fma(size, excess, size), far), sign_of(x))


def arccos(x: Expr) -> Expr:
    """pi/2 - arcsin(x) in the middle, 2 arcsin(s) above 1/2, and pi - 2 arcsin(s) below -1/2."""
    size = abs(x)
    s, excess = _arcsine_parts(size)
    middle = size <= 0.5
    quarters = select(middle, 1, select(x < 0, const(2, x.dtype), 0))
    return _angle(quarters, select(middle, -x, flip(s + s, sign_of(x))), excess)


def _arctangent(quarters: Expr, t: Expr) -> Expr:
    """quarters pi/2 + arctan(t), for |t| <= 1."""
    z = t * t
    return _angle(quarters, t, z * polynomial(z, constants("arctan", t)))


def arctan(x: Expr) -> Expr:
    size = abs(x)
    steep = size > 1
    angle = _arctangent(select(steep, const(1, x.dtype), 0), select(steep, -1 / size, size))
    return flip(angle, sign_of(x))


def arctan2(y: Expr, x: Expr) -> Expr:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = select(steep, -run, rise) / select(steep, rise, run)
    ratio = select(rise.eq(run), select(run.eq(0), run, 1), ratio)  # 0 / 0 and inf / inf
    leftward = bits(x).ne(bits(run))
    quarters = select(steep, 1, select(leftward, const(2, x.dtype), 0))
    return flip(_arctangent(quarters, flip(ratio, sign_of(x))), sign_of(y))

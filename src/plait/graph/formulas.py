"""The op table's longer formulas. Each gives the bits of NumPy's loop for its dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from plait.base.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, HALVES, I32, U64, DType
from plait.loops.expr import Const, Expr, Function, const, fma, prim, select


def widen(a: Expr) -> Expr:
    return a.cast(F32) if a.dtype in HALVES else a


def _bits(a: Expr) -> Expr:
    return a.bitcast(np.dtype(f"i{a.dtype.itemsize}"))


def _sign_bit(a: Expr) -> int:
    return 1 << a.dtype.itemsize * 8 - 1


def signbit(a: Expr) -> Expr:
    return _bits(a) < 0


def copysign(a: Expr, b: Expr) -> Expr:
    return (_bits(a) & _sign_bit(a) - 1 | _bits(b) & _sign_bit(a)).bitcast(a.dtype)


def sign(a: Expr) -> Expr:
    x = widen(a)
    if x.dtype not in FLOATS:
        return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    # ml_dtypes keeps the sign of a zero. NumPy does not, and -0.0 + 0.0 is 0.0.
    return select(x > 0, 1, select(x < 0, -1, x if a.dtype == BF16 else x + 0))


def heaviside(a: Expr, at_zero: Expr) -> Expr:
    return select(a.eq(0), at_zero, select(a > 0, 1, select(a < 0, 0, a)))


def nextafter(a: Expr, b: Expr) -> Expr:
    x, y, bits = widen(a), widen(b), _bits(a)
    moved = select((x < y).ne(x < 0), bits + 1, bits - 1)
    moved = select(x.eq(0), _bits(b) & _sign_bit(a) | 1, moved).bitcast(a.dtype)
    return select(x.ne(x) | y.ne(y), math.nan, select(x.eq(y), a if a.dtype == F16 else b, moved))


def ldexp(a: Expr, n: Expr) -> Expr:
    """The exponent of `a` moves into `n` first, so that only the last multiplication rounds."""
    info = np.finfo(a.dtype)
    denormal = abs(a) < float(info.smallest_normal)
    bits = _bits(select(denormal, a * 2.0**info.bits, a))
    field, one = (2 * info.maxexp - 1) << info.nmant, (info.maxexp - 1) << info.nmant
    exponent = (((bits & field) - one) >> info.nmant).cast(I32).cast(a.dtype)
    total = select(denormal, exponent - info.bits, exponent) + n.cast(a.dtype)
    held = prim("max", prim("min", total, 1.5 * info.maxexp), -1.5 * info.maxexp)
    scaled = prim("scale", (bits & ~field | one).bitcast(a.dtype), held)
    return select(a.ne(0) & (abs(a) < math.inf), scaled, a)


def compare(name: str, a: Expr, b: Expr) -> Expr:
    if a.dtype == b.dtype:
        return prim(name, a, b)
    # int64 beside uint64: a negative one is the lesser, and any other compares as unsigned.
    signed, outcome = (a, name != "eq") if b.dtype == U64 else (b, name == "ne")
    unsigned = prim(name, a.cast(U64), b.cast(U64))
    return (signed < 0) | unsigned if outcome else (signed >= 0) & unsigned


# Extremes. Of two zeros NumPy's loops on x86 give the second, and those for float16 the first.


def extreme(name: str, a: Expr, b: Expr) -> Expr:
    """The "min" or "max", or NaN if either is."""
    if a.dtype not in FLOATS:
        return prim(name, a, b)
    a, b = (widen(b), widen(a)) if a.dtype == F16 else (widen(a), widen(b))
    return select(a.ne(a), a, prim(name, a, b))


def extreme_number(name: str, a: Expr, b: Expr) -> Expr:
    """The "min" or "max", which is NaN only if both are."""
    if a.dtype not in FLOATS:
        return prim(name, a, b)
    a, b = (widen(b), widen(a)) if a.dtype == F16 else (widen(a), widen(b))
    return select(b.ne(b), a, prim(name, a, b))


def clip(x: Expr, low: Expr, high: Expr) -> Expr:
    """A zero that equals a bound keeps its sign, as it does in NumPy when the bounds are scalars."""
    return extreme("min", high, extreme("max", low, x))


# Shifts by the width or more, negative counts included, move every bit out.


def _in_width(count: Expr) -> Expr:
    return count.bitcast(np.dtype(f"u{count.dtype.itemsize}")) < count.dtype.itemsize * 8


def left_shift(a: Expr, count: Expr) -> Expr:
    return select(_in_width(count), a << (count & a.dtype.itemsize * 8 - 1), 0)


def right_shift(a: Expr, count: Expr) -> Expr:
    most = a.dtype.itemsize * 8 - 1
    if a.dtype.kind == "i":
        return a >> select(_in_width(count), count, most)
    return select(_in_width(count), a >> (count & most), 0)


# Division


def _truncated(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """C's integer quotient and remainder. Both are 0 for a divisor of 0, and the quotient by -1 wraps."""
    if isinstance(b, Const) and b.value not in (0, -1):
        return a / b, prim("rem", a, b)
    signed = a.dtype.kind == "i"
    divisor = select(b.eq(0) | b.eq(-1) if signed else b.eq(0), 1, b)
    # Where the divisor was replaced by 1, a * b is the answer: 0 or -a.
    quotient = a / divisor
    return select(divisor.eq(b), quotient, a * b), a - quotient * divisor


@cache
def _slow_fmod(dtype: DType) -> Function:
    return Function("fmod", (dtype, dtype), lambda a, b: prim("rem", a, b), cold=True)


def fmod(a: Expr, b: Expr) -> Expr:
    if a.dtype not in FLOATS:
        return _truncated(a, b)[1]
    # While whole numbers are exact, the rounded quotient is right or one too large, and either
    # leaves a rest that a float holds exactly.
    x, y = abs(a), abs(b)
    quotient = prim("trunc", x / y)
    rest = fma(-quotient, y, x)
    rare = (quotient >= 2.0 ** np.finfo(a.dtype).nmant) | y.eq(math.inf)
    return select(rare, _slow_fmod(a.dtype)(a, b), copysign(select(rest < 0, rest + y, rest), a), lazy=True)


def _overshoots(rest: Expr, b: Expr) -> Expr:
    """Whether truncation rounded the quotient up."""
    return rest.ne(0) & (rest < 0).ne(b < 0)


def remainder(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    if a.dtype.kind == "u":
        return rest
    floored = select(_overshoots(rest, b), rest + b, rest)
    return copysign(floored, b) if a.dtype in FLOATS else floored


def floor_divide(a: Expr, b: Expr) -> Expr:
    if a.dtype not in FLOATS:
        quotient, rest = _truncated(a, b)
        return quotient if a.dtype.kind == "u" else quotient - _overshoots(rest, b).cast(a.dtype)
    rest = fmod(a, b)
    near = (a - rest) / b
    near = select(_overshoots(rest, b), near - 1, near)
    whole = prim("floor", near)
    whole = select(near - whole > 0.5, whole + 1, whole)
    return select(b.eq(0), a / b, select(near.eq(0), copysign(near, a / b), whole))


def reciprocal(a: Expr) -> Expr:
    """For integers too NumPy divides floats, so 0 gives what infinity casts to."""
    return 1 / a if a.dtype in FLOATS else (1 / a.cast(F64)).cast(a.dtype)


# Integer powers, by squaring

_USUAL_EXPONENT_BITS = 6  # a larger exponent overflows for every base but 0, 1 and -1


def _power(base: Expr, bits: int, times: Callable[[int, Expr, Expr], Expr]) -> Expr:
    result: Expr = const(1, base.dtype)
    for bit in range(bits):
        result, base = times(bit, result, base), base * base
    return result


def _power_of_low_bits(base: Expr, exponent: Expr, bits: int) -> Expr:
    return _power(base, bits, lambda bit, x, square: select((exponent & 1 << bit).cast(BOOL), x * square, x))


@cache
def _slow_power(dtype: DType) -> Function:
    return Function(
        "power", (dtype, dtype), lambda a, b: _power_of_low_bits(a, b, dtype.itemsize * 8), cold=True
    )


def integer_power(base: Expr, exponent: Expr) -> Expr:
    """Wraps. A negative exponent, for which NumPy raises, gives a value without meaning."""
    if isinstance(exponent, Const):
        n = int(exponent.value)
        return _power(base, n.bit_length(), lambda bit, x, square: x * square if n >> bit & 1 else x)
    usual = _power_of_low_bits(base, exponent, _USUAL_EXPONENT_BITS)
    rare = (exponent >> _USUAL_EXPONENT_BITS).ne(0)
    return select(rare, _slow_power(base.dtype)(base, exponent), usual, lazy=True)

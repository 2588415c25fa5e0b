"""What the formulas share: the two float formats, bit tricks, polynomials and exact arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from plait.base.dtypes import F32, F64, SHORT_NAMES, U32, U64, DType
from plait.elementary.coefficients import FLOAT32, FLOAT64
from plait.loops.expr import Expr, Function, Operand, fma, prim


@dataclass(frozen=True)
class Format:
    dtype: DType
    unsigned: DType
    width: int
    fraction_bits: int
    bias: int
    constants: Mapping[str, tuple[float, ...]]

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def sign_bit(self) -> int:
        return 1 << self.width - 1

    @property
    def fraction_mask(self) -> int:
        return (1 << self.fraction_bits) - 1

    @property
    def rounder(self) -> float:
        """Adding this rounds a smaller number to a whole one, and leaves that in the low bits of the sum."""
        return 1.5 * 2.0**self.fraction_bits

    def bits_of(self, value: float) -> int:
        return int(np.array(value, self.dtype).view(self.unsigned))


_FORMATS = {F32: Format(F32, U32, 32, 23, 127, FLOAT32), F64: Format(F64, U64, 64, 52, 1023, FLOAT64)}


def format_of(x: Expr) -> Format:
    return _FORMATS[x.dtype]


def constants(name: str, x: Expr) -> tuple[float, ...]:
    """An entry of coefficients.py, in the precision of `x`."""
    return format_of(x).constants[name]


def cold(name: str, formula: Callable[..., Expr], arity: int = 1) -> dict[DType, Function]:
    """`formula` as an out-of-line function, by precision."""
    return {t: Function(f"{name}_{SHORT_NAMES[t]}", (t,) * arity, formula, cold=True) for t in _FORMATS}


def bits(x: Expr) -> Expr:
    return x.bitcast(format_of(x).unsigned)


def sign_of(x: Expr) -> Expr:
    """The bits of `x` with all but the sign cleared."""
    return bits(x) & format_of(x).sign_bit


def flip(x: Expr, sign: Expr) -> Expr:
    """`x`, negated where `sign` is the sign bit and unchanged where it is 0."""
    return (bits(x) ^ sign).bitcast(x.dtype)


def at_most(x: Expr, limit: float) -> Expr:
    """The lesser of the two. NaN stays NaN."""
    return prim("min", limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    """The greater of the two. NaN stays NaN."""
    return prim("max", limit, x)


def nearest(x: Expr, factor: float, offset: int = 0) -> tuple[Expr, Expr]:
    """The whole number n nearest `x * factor`, and a float whose low bits are `n + offset`."""
    rounder = format_of(x).rounder + offset
    shifted = fma(x, factor, rounder)
    return shifted - rounder, shifted


def exponent_from(shifted: Expr) -> Expr:
    """The power of two whose exponent field is the low bits of `shifted`."""
    return (bits(shifted) << format_of(shifted).fraction_bits).bitcast(shifted.dtype)


def power_of_two(n: Expr) -> Expr:
    """2**n for a whole n in the range of normal exponents."""
    form = format_of(n)
    return exponent_from(n + (form.rounder + form.bias))


def scale(x: Expr, n: Expr) -> Expr:
    """x * 2**n for a whole n, each half of which is a normal exponent."""
    return prim("scale", x, n)


def _horner(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    *lower, second, top = coefficients
    total = fma(x, top, second)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


def in_pairs(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """A polynomial with half the latency of Horner's rule, and a little more rounding error."""
    pairs = [coefficients[i : i + 2] for i in range(0, len(coefficients), 2)]
    return _horner(x * x, [_horner(x, pair) if pair[1:] else pair[0] for pair in pairs])


def polynomial(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """The polynomial with these coefficients, lowest first.

    A long one takes its upper terms in pairs, which nearly halves its latency for one more multiplication.
    The lowest terms decide the rounding error, and stay in Horner's order.
    """
    if len(coefficients) < 10:
        return _horner(x, coefficients)
    lowest = 4 - len(coefficients) % 2
    return _horner(x, [*coefficients[:lowest], in_pairs(x, coefficients[lowest:])])


def exact_product(a: Expr, b: Operand) -> tuple[Expr, Expr]:
    """The rounded product, and what rounding lost."""
    product = a * b
    return product, fma(a, b, -product)


def exact_sum(a: Expr, b: Operand) -> tuple[Expr, Expr]:
    """The rounded sum, and what rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def ordered_sum(large: Operand, small: Expr) -> tuple[Expr, Expr]:
    """As `exact_sum` at half the cost, where `large` is the larger, or a multiple of the ULP of `small`."""
    total = large + small
    return total, (large - total) + small

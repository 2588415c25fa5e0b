"""The op table: one row for each elementwise operation."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from plait import elementary
from plait.base.dtypes import BOOL, FLOATS, DType
from plait.graph import formulas
from plait.loops.expr import Expr, const, prim, select


@dataclass(frozen=True)
class Op:
    """`ufunc` defines the operation, its dtype rule included; `scalar` computes one element.

    `cost` is roughly the number of vector instructions, which decides what is worth recomputing.
    Half-precision operands reach `scalar` as float32, unless the row is `narrow`.
    A `special` row is also, or only, the ufunc of its name in scipy.special, which Plait never imports.
    """

    name: str
    ufunc: np.ufunc | None
    scalar: Callable[..., Expr]
    cost: int = 1
    narrow: bool = False
    special: bool = False


def _row(ufunc: np.ufunc, scalar: Callable[..., Expr], cost: int = 1, *, narrow: bool = False) -> Op:
    return Op(ufunc.__name__, ufunc, scalar, cost, narrow)


def _elementary(name: str) -> Callable[..., Expr]:
    return lambda *args: elementary.function(name, args[0].dtype)(*args)


def _floats(formula: Callable[..., Expr], others: Callable[..., Expr] = lambda a: a) -> Callable[..., Expr]:
    """`formula` for floats, and `others` for integers and bool."""
    return lambda *args: (formula if args[0].dtype in FLOATS else others)(*args)


def _scaled(numerator: float, denominator: float) -> Callable[[Expr], Expr]:
    """NumPy works the factor out in the operand's own precision."""
    return lambda a: a * float(a.dtype.type(numerator) / a.dtype.type(denominator))


_ELEMENTARY_COSTS = {
    "exp": 14, "exp2": 14, "expm1": 30, "log": 49, "log2": 55, "log10": 57, "log1p": 35, "cbrt": 30,
    "sin": 26, "cos": 26, "tan": 47, "arcsin": 23, "arccos": 28, "arctan": 25, "arctan2": 36, "hypot": 26,
    "sinh": 32, "cosh": 30, "tanh": 30, "arcsinh": 63, "arccosh": 60, "arctanh": 52,
    "logaddexp": 70, "logaddexp2": 76,
}  # fmt: skip
_ALSO_SPECIAL = ("exp2", "expm1", "log1p", "cbrt")
_SPECIAL_COSTS = {
    "erf": 28, "erfc": 55, "ndtr": 56, "expit": 24, "log_expit": 58, "logit": 52, "exp10": 24,
    "xlogy": 50, "xlog1py": 58, "entr": 52, "rel_entr": 90, "sindg": 30, "cosdg": 30,
}  # fmt: skip

OPS: dict[str, Op] = {
    op.name: op
    for op in (
        # Arithmetic
        _row(np.add, lambda a, b: a | b if a.dtype == BOOL else a + b),
        _row(np.subtract, lambda a, b: a - b),
        _row(np.multiply, lambda a, b: a & b if a.dtype == BOOL else a * b),
        _row(np.divide, lambda a, b: a / b, 5),
        _row(np.floor_divide, formulas.floor_divide, 30),
        _row(np.remainder, formulas.remainder, 20),
        _row(np.fmod, formulas.fmod, 15),
        _row(np.negative, lambda a: -a),
        _row(np.positive, lambda a: a, 0, narrow=True),
        _row(np.conjugate, lambda a: a, 0, narrow=True),
        _row(np.absolute, lambda a: a if a.dtype.kind in "bu" else abs(a)),
        _row(np.fabs, abs),
        _row(np.sign, formulas.sign, 4, narrow=True),
        _row(np.reciprocal, formulas.reciprocal, 5),
        _row(np.square, lambda a: a * a),
        _row(np.sqrt, partial(prim, "sqrt"), 6),
        _row(np.power, _floats(_elementary("power"), formulas.integer_power), 100),
        _row(np.float_power, _elementary("power"), 100),
        _row(np.copysign, formulas.copysign, 2, narrow=True),
        _row(np.heaviside, formulas.heaviside, 6),
        _row(np.nextafter, formulas.nextafter, 12, narrow=True),
        _row(np.ldexp, formulas.ldexp, 16),
        _row(np.deg2rad, _scaled(math.pi, 180)),
        _row(np.radians, _scaled(math.pi, 180)),
        _row(np.rad2deg, _scaled(180, math.pi)),
        _row(np.degrees, _scaled(180, math.pi)),
        # Choosing
        _row(np.maximum, partial(formulas.extreme, "max"), 3, narrow=True),
        _row(np.minimum, partial(formulas.extreme, "min"), 3, narrow=True),
        _row(np.fmax, partial(formulas.extreme_number, "max"), 3, narrow=True),
        _row(np.fmin, partial(formulas.extreme_number, "min"), 3, narrow=True),
        Op("clip", None, formulas.clip, 4),
        Op("where", None, select, narrow=True),
        # Comparison and logic
        _row(np.equal, partial(formulas.compare, "eq")),
        _row(np.not_equal, partial(formulas.compare, "ne")),
        _row(np.less, partial(formulas.compare, "lt")),
        _row(np.less_equal, partial(formulas.compare, "le")),
        _row(np.greater, lambda a, b: formulas.compare("lt", b, a)),
        _row(np.greater_equal, lambda a, b: formulas.compare("le", b, a)),
        _row(np.logical_and, lambda a, b: a.cast(BOOL) & b.cast(BOOL)),
        _row(np.logical_or, lambda a, b: a.cast(BOOL) | b.cast(BOOL)),
        _row(np.logical_xor, lambda a, b: a.cast(BOOL) ^ b.cast(BOOL)),
        _row(np.logical_not, lambda a: ~a.cast(BOOL)),
        # Bits
        _row(np.bitwise_and, lambda a, b: a & b),
        _row(np.bitwise_or, lambda a, b: a | b),
        _row(np.bitwise_xor, lambda a, b: a ^ b),
        _row(np.invert, lambda a: ~a),
        _row(np.left_shift, formulas.left_shift, 3),
        _row(np.right_shift, formulas.right_shift, 3),
        # Rounding and classes of floats
        _row(np.floor, _floats(partial(prim, "floor"))),
        _row(np.ceil, _floats(partial(prim, "ceil"))),
        _row(np.trunc, _floats(partial(prim, "trunc"))),
        _row(np.rint, _floats(partial(prim, "rint"))),
        _row(np.isnan, lambda a: a.ne(a)),
        _row(np.isinf, _floats(lambda a: abs(a).eq(math.inf), lambda a: const(False, BOOL)), 2),
        _row(np.isfinite, _floats(lambda a: abs(a) < math.inf, lambda a: const(True, BOOL)), 2),
        _row(np.signbit, formulas.signbit, narrow=True),
        # Elementary functions
        *[
            Op(name, getattr(np, name), _elementary(name), cost, special=name in _ALSO_SPECIAL)
            for name, cost in _ELEMENTARY_COSTS.items()
        ],
        *[Op(name, None, _elementary(name), cost, special=True) for name, cost in _SPECIAL_COSTS.items()],
        Op("weight", None, _elementary("weight"), 12),  # only attention's kernel has it
    )
}


def row_of(ufunc: np.ufunc) -> Op | None:
    """The row that is `ufunc`. Other libraries have ufuncs with the same names."""
    if (op := OPS.get(ufunc.__name__)) is None or ufunc is op.ufunc:
        return op
    return op if op.special and ufunc is getattr(sys.modules.get("scipy.special"), op.name, None) else None


def module_of(name: str) -> str:
    """The module in which a row's name is its function."""
    return "scipy.special" if OPS[name].special and OPS[name].ufunc is None else "numpy"


def scalar_form(name: str, args: tuple[Expr, ...], dtype: DType) -> Expr:
    """One element of operation `name`, as `dtype`. Half precision computes in float32 and rounds once."""
    op = OPS[name]
    return op.scalar(*(args if op.narrow else map(formulas.widen, args))).cast(dtype)

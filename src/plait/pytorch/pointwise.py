"""Rows for elementwise operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from plait.base.dtypes import BOOL, FLOATS, DType
from plait.base.sizes import Poly
from plait.pytorch.metadata import DTYPES, TORCH_DTYPES, Unsupported
from plait.pytorch.table import Op, known, row
from plait.trace import Traced

_ROOT_HALF, _GELU_SCALE, _GELU_CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


def _in_result_dtype(names: str, formula: Callable[..., Any]) -> None:
    """For an operation whose operands all take the dtype of its result."""
    row(names)(lambda op, *operands: formula(*map(op.promoted, operands)))


def _in_common_dtype(names: str, formula: Callable[..., Any]) -> None:
    def compare(op: Op, *operands: Any) -> Any:
        dtype = _common_dtype(*operands)
        return formula(*[op.cast(operand, dtype) for operand in operands])

    row(names)(compare)


def _common_dtype(a: Any, b: Any) -> DType:
    def example(x: Any) -> Any:
        if isinstance(x, Traced):
            return torch.empty((1,) * min(x.ndim, 1), dtype=TORCH_DTYPES[x.dtype], device="meta")
        return 1 if isinstance(x, Poly) else x

    if (dtype := torch.result_type(example(a), example(b))) not in DTYPES:
        raise Unsupported(f"Plait does not compute with {dtype}")
    return DTYPES[dtype]


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _unless_bool(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: x if x.dtype == BOOL else formula(x)


def _if_float(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: formula(x) if x.dtype in FLOATS else x


_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot")},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
    },
    **{name: getattr(np, name) for name in ("maximum", "minimum", "fmax", "fmin", "reciprocal")},
    **{name: _if_float(getattr(np, name)) for name in ("floor", "ceil", "trunc")},
    "round": _if_float(np.rint),
    "neg": np.negative,
    "abs": np.absolute,
    "sign sgn": _unless_bool(lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)),  # 0 for NaN
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "mul.Tensor mul.Scalar": np.multiply,
    "div.Tensor div.Scalar": np.divide,
    "copysign.Tensor": np.copysign,
    "bitwise_not": np.invert,
    "bitwise_and.Tensor bitwise_and.Scalar": np.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar": np.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar": np.bitwise_xor,
    "bitwise_left_shift.Tensor": np.left_shift,
    "bitwise_right_shift.Tensor": np.right_shift,
    "logical_not": np.logical_not,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "clamp_min clamp_min.Tensor": np.maximum,
    "clamp_max clamp_max.Tensor": np.minimum,
}
for _names, _formula in _FORMULAS.items():
    _in_result_dtype(_names, _formula)

for _name, _ufunc in {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}.items():
    _in_common_dtype(f"{_name}.Tensor {_name}.Scalar", _ufunc)

row("isnan")(lambda op, x: x != x)
row("isinf")(lambda op, x: np.isinf(op.widened(x)))
row("isposinf")(lambda op, x: op.widened(x) == np.inf)
row("isneginf")(lambda op, x: op.widened(x) == -np.inf)
row("erf")(lambda op, x: op.apply("erf", op.promoted(x)))
row("erfc")(lambda op, x: op.apply("erfc", op.promoted(x)))


def scaled(op: Op, x: Any, factor: Any) -> Any:
    """A promoted array times a number, which is usually 1."""
    return x if not isinstance(factor, Traced) and factor == 1 else x * op.cast(factor, x.dtype)


@row("add.Tensor add.Scalar")
def add(op: Op, a: Any, b: Any, alpha: Any = 1) -> Any:
    return op.promoted(a) + scaled(op, op.promoted(b), alpha)


@row("sub.Tensor sub.Scalar")
def sub(op: Op, a: Any, b: Any, alpha: Any = 1) -> Any:
    return op.promoted(a) - scaled(op, op.promoted(b), alpha)


@row("rsub.Tensor rsub.Scalar")
def rsub(op: Op, a: Any, b: Any, alpha: Any = 1) -> Any:
    return sub(op, b, a, alpha)


def _for_division(op: Op, a: Any, b: Any) -> tuple[Any, Any]:
    """PyTorch raises for an integer divisor of 0, where Plait gives 0."""
    divisor = op.promoted(b) if op.dtype not in FLOATS else op.widened(op.cast(b, op.dtype))
    if op.dtype not in FLOATS and not (isinstance(b, int) and b):
        op.leave_if(divisor == 0)
    return op.widened(op.cast(a, op.dtype)), divisor


row("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(
    lambda op, a, b: np.remainder(*_for_division(op, a, b))
)
row("fmod.Tensor fmod.Scalar")(lambda op, a, b: np.fmod(*_for_division(op, a, b)))


@row("div.Tensor_mode floor_divide")
def div(op: Op, a: Any, b: Any, rounding_mode: str | None = "floor") -> Any:
    a, b = (op.promoted(a), op.promoted(b)) if op.dtype in FLOATS else _for_division(op, a, b)
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // b
    return np.trunc(op.cast(a / b, op.dtype)) if op.dtype in FLOATS else (a - np.fmod(a, b)) // b


@row("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(op: Op, base: Any, exponent: Any) -> Any:
    base = op.promoted(base)
    if op.dtype == BOOL:
        raise Unsupported("it is a power of truth values")
    if not isinstance(exponent, Traced | Poly):
        if exponent in (0.5, -0.5):
            return np.sqrt(base) if exponent > 0 else 1 / np.sqrt(base)
        if exponent in (1, 2, 3, 4) or (exponent in (-1, -2) and op.dtype in FLOATS):
            return np.power(base, int(exponent))
    exponent = op.promoted(exponent)
    if op.dtype.kind == "i":
        op.leave_if(exponent < 0)
    return op.apply("power", base, exponent)


@row("clamp clamp.Tensor")
def clamp(op: Op, x: Any, low: Any = None, high: Any = None) -> Any:
    x = op.promoted(x)
    x = x if low is None else np.maximum(x, op.promoted(low))
    return x if high is None else np.minimum(x, op.promoted(high))


row("hardtanh")(lambda op, x, low=-1, high=1: clamp(op, x, low, high))


@row("where.self")
def where(op: Op, condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, op.cast(a, op.dtype), op.cast(b, op.dtype))


row("masked_fill.Scalar masked_fill.Tensor")(lambda op, x, mask, value: where(op, mask, value, x))


@row("gelu")
def gelu(op: Op, x: Any, approximate: str = "none") -> Any:
    x = op.promoted(x)
    if known(approximate) == "tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        return x / (1 + np.exp(-2 * _GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))))
    return 0.5 * x * (1 + op.apply("erf", x * _ROOT_HALF))

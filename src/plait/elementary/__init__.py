"""The elementary functions, as formulas in the loop IR, so that they inline and vectorise on any target.

Each is within 2 ULP of the true value and has the special values of C or SciPy. A lane's result depends on
that lane alone, and any bits are a safe input.
"""

from __future__ import annotations

from collections.abc import Callable

from plait.base.dtypes import F32, F64, SHORT_NAMES, DType
from plait.elementary import (
    error_function,
    exponential,
    hyperbolic,
    inverse_trigonometric,
    logarithm,
    logistic,
    powers,
    trigonometric,
)
from plait.loops.expr import Expr, Function

_UNARY: dict[str, Callable[..., Expr]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "exp10": exponential.exp10,
    "expm1": exponential.expm1,
    "exp_of_nonpositive": exponential.exp_of_nonpositive,
    "weight": exponential.weight,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "cbrt": powers.cbrt,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "sindg": trigonometric.sindg,
    "cosdg": trigonometric.cosdg,
    "arcsin": inverse_trigonometric.arcsin,
    "arccos": inverse_trigonometric.arccos,
    "arctan": inverse_trigonometric.arctan,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "arcsinh": hyperbolic.arcsinh,
    "arccosh": hyperbolic.arccosh,
    "arctanh": hyperbolic.arctanh,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "ndtr": error_function.ndtr,
    "expit": logistic.expit,
    "log_expit": logistic.log_expit,
    "logit": logistic.logit,
    "entr": logistic.entr,
}
_BINARY: dict[str, Callable[..., Expr]] = {
    "power": powers.power,
    "hypot": powers.hypot,
    "arctan2": inverse_trigonometric.arctan2,
    "logaddexp": logistic.logaddexp,
    "logaddexp2": logistic.logaddexp2,
    "xlogy": logistic.xlogy,
    "xlog1py": logistic.xlog1py,
    "rel_entr": logistic.rel_entr,
}

# A Function runs its formula when it is first called, so this table costs next to nothing.
_FUNCTIONS = {
    (name, dtype): Function(f"{name}_{SHORT_NAMES[dtype]}", (dtype,) * arity, formula)
    for arity, formulas in ((1, _UNARY), (2, _BINARY))
    for name, formula in formulas.items()
    for dtype in (F32, F64)
}


def function(name: str, dtype: DType) -> Function:
    """The function that NumPy or SciPy calls `name`, in float32 or float64. Always the same object."""
    return _FUNCTIONS[name, dtype]

"""The elementary functions, as formulas in the loop IR, so that they inline and vectorise on any target.

Each is within 2 ULP of the true value and has C's special values. A lane's result depends on that lane
alone, and any bits are a safe input.
"""

from __future__ import annotations

from collections.abc import Callable

from plait.base.dtypes import F32, F64, SHORT_NAMES, DType
from plait.elementary import exponential
from plait.loops.expr import Expr, Function

_UNARY: dict[str, Callable[..., Expr]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
}
_BINARY: dict[str, Callable[..., Expr]] = {}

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

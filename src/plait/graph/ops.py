"""The op table: one row for each elementwise operation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from plait.base.dtypes import DType
from plait.loops.expr import Expr, prim, select


@dataclass(frozen=True)
class Op:
    """`ufunc` defines the operation, its dtype rule included; `scalar` computes one element.

    `cost` is roughly the number of vector instructions, which decides what is worth recomputing.
    """

    name: str
    ufunc: np.ufunc | None
    scalar: Callable[..., Expr]
    cost: int = 1


OPS: dict[str, Op] = {
    op.name: op
    for op in (
        Op("add", np.add, lambda a, b: a + b),
        Op("subtract", np.subtract, lambda a, b: a - b),
        Op("multiply", np.multiply, lambda a, b: a * b),
        Op("divide", np.divide, lambda a, b: a / b, 5),
        Op("negative", np.negative, lambda a: -a),
        Op("sqrt", np.sqrt, lambda a: prim("sqrt", a), 6),
        Op("where", None, select),
    )
}


def scalar_form(name: str, args: tuple[Expr, ...], dtype: DType) -> Expr:
    """One element of operation `name`, as `dtype`. Half precision computes in float32 and rounds once."""
    return OPS[name].scalar(*args).cast(dtype)

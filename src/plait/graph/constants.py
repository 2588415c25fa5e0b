"""A graph's constants as expressions of the loop IR."""

from __future__ import annotations

import numpy as np

from plait.base.dtypes import BOOL, DType
from plait.graph.ir import Constant
from plait.loops.expr import Expr, const, index


def constant_value(constant: Constant, dtype: DType) -> Expr:
    if isinstance(constant.bits, int):
        return const(constant.value(dtype), dtype)
    whole = index(constant.bits)
    return whole.ne(0) if dtype == BOOL else whole.cast(np.dtype(f"i{dtype.itemsize}")).bitcast(dtype)

"""The op table's reductions: one row for each, giving the state that it carries and how states combine."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from plait.base.dtypes import BOOL, F32, F64, FLOATS, HALVES, I64, U8, DType
from plait.graph.ops import scalar_form
from plait.loops.expr import Expr, Number, Prim, const, fma, select
from plait.loops.ir import Fold, State

SHORT_CHAIN = 32
"""A float32 sum with more additions in a row than this accumulates in float64, or its error would
grow with their number."""


@dataclass(frozen=True)
class Reduction:
    """`neutral` takes the dtype to accumulate in; `start` an element of that dtype and its position."""

    name: str
    neutral: Callable[[DType], State]
    combine: Callable[[State, State], State]
    start: Callable[[Expr, Expr], State] = lambda value, position: (value,)
    results: Callable[[State], State] = lambda state: state
    drifts: bool = False  # rounding errors add up along a chain
    positional: bool = False  # the result depends on where an element is

    def fold(self, dtype: DType, long: bool) -> Fold:
        """How to reduce elements of `dtype`, in chains that may be `long`."""
        if dtype in HALVES:
            dtype = F32
        if dtype == F32 and self.drifts and long:
            dtype = F64
        return Fold(self.name, self.neutral(dtype), self.combine)


def _least(dtype: DType) -> Number:
    return -math.inf if dtype in FLOATS else False if dtype == BOOL else int(np.iinfo(dtype).min)


def _greatest(dtype: DType) -> Number:
    return math.inf if dtype in FLOATS else True if dtype == BOOL else int(np.iinfo(dtype).max)


def _add(a: State, b: State) -> State:
    if isinstance(b[0], Prim) and b[0].name == "mul" and b[0].dtype in FLOATS:
        return (fma(b[0].args[0], b[0].args[1], a[0]),)
    return (a[0] + b[0],)


def _by(name: str, op: str, neutral: Callable[[DType], Number]) -> Reduction:
    """The reduction that repeats an elementwise operation."""
    return Reduction(
        name,
        lambda dtype: (const(neutral(dtype), dtype),),
        lambda a, b: (scalar_form(op, a + b, a[0].dtype),),
    )


def _position_of(
    name: str, beats: Callable[[Expr, Expr], Expr], worst: Callable[[DType], Number]
) -> Reduction:
    """NaN beats every number, and of equals the first wins, in whatever order they are met."""

    def neutral(dtype: DType) -> State:
        dtype = U8 if dtype == BOOL else dtype
        return const(worst(dtype), dtype), const(_greatest(I64), I64)

    def combine(old: State, new: State) -> State:
        (a, i), (b, j) = old, new
        wins = beats(b, a) | (b.eq(a) & (j < i))
        if a.dtype in FLOATS:
            wins = wins | (b.ne(b) & (a.eq(a) | (j < i)))
        return select(wins, b, a), select(wins, j, i)

    return Reduction(name, neutral, combine, lambda value, at: (value, at), lambda s: s[1:], positional=True)


REDUCTIONS: dict[str, Reduction] = {
    row.name: row
    for row in (
        Reduction("sum", lambda dtype: (const(0, dtype),), _add, drifts=True),
        _by("prod", "multiply", lambda dtype: 1),
        _by("max", "maximum", _least),
        _by("min", "minimum", _greatest),
        _by("any", "logical_or", _least),
        _by("all", "logical_and", _greatest),
        _position_of("argmax", lambda a, b: a > b, _least),
        _position_of("argmin", lambda a, b: a < b, _greatest),
    )
}

"""The op table's reductions: one row for each, giving the state that it carries and how states combine."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from plait.base.dtypes import BOOL, F32, F64, FLOATS, I64, U8, DType, wide
from plait.graph.ops import scalar_form
from plait.loops.expr import Const, Expr, Number, Prim, const, fma, prim, select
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
    count: int = 1  # of results
    cost: int = 1  # as for an elementwise operation, for each result
    drifts: bool = False  # rounding errors add up along a chain
    positional: bool = False  # the result depends on where an element is
    integer_result: int | None = None  # which of the results is int64, whatever the elements are
    settles: bool = False  # as in `Fold`
    in_tree: Callable[[State, State], State] | None = None  # keeps float32 accurate over many elements

    def fold(self, dtype: DType, long: bool, tree: bool = False) -> Fold:
        """How to reduce elements of `dtype`, in chains that may be `long`, or be the leaves of a `tree`."""
        dtype = wide(dtype)
        if dtype == F32 and self.drifts and long:
            dtype = F64
        combine = self.in_tree if tree and self.in_tree else self.combine
        return Fold(self.name, self.neutral(dtype), combine, self.settles)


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


def _extreme(name: str, op: str, neutral: Callable[[DType], Number]) -> Reduction:
    """A NaN in the state stays, and a new one sets all its bits, which is cheaper than selecting it."""
    plain = _by(name, op, neutral)

    def combine(old: State, new: State) -> State:
        if old[0].dtype not in (F32, F64):
            return plain.combine(old, new)
        bits = prim(name, new[0], old[0]).bitcast(np.dtype(f"i{old[0].dtype.itemsize}"))
        return (select(new[0].ne(new[0]), -1, bits).bitcast(old[0].dtype),)

    return replace(plain, combine=combine)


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

    return Reduction(
        name, neutral, combine, lambda x, at: (x, at), lambda s: s[1:], positional=True, integer_result=0
    )


def _merge_moments(old: State, new: State, tree: bool = False) -> State:
    """Welford's update. A state is a pivot, the sums of `x - pivot` and of its square, and the count.

    In float64 the pivot follows the running mean, so the squares never cancel. A float32 chain is short,
    and keeps its first element: that takes no division, and a large common offset still costs no digits.
    In a `tree` it follows the mean wherever two chains meet.
    The sum, unlike a running mean alone, comes out right when an element is infinite.
    """
    (pivot, total, squares, count), (their_pivot, their_total, _, their_count) = old, new
    both = count + their_count
    if pivot.dtype == F64 or (tree and not isinstance(their_count, Const)):
        mean = pivot + (fma(their_count, their_pivot - pivot, their_total) + total) / both
        centre = select(their_count.eq(0), pivot, _usable(mean, pivot))
        total, squares = _about(centre, old)
    elif tree:  # one select, since a GPU's compiler makes a branch of two
        centre = select(count.eq(0) & _is_usable(their_pivot), their_pivot, pivot)
    else:
        centre = select(count.eq(0), _usable(their_pivot, pivot), pivot)
    if isinstance(their_count, Const):  # a single element
        gap = their_pivot - centre
        return centre, total + gap, fma(gap, gap, squares), both
    added, their_squares = _about(centre, new)
    return centre, total + added, squares + their_squares, both


def _is_usable(pivot: Expr) -> Expr:
    """A pivot must be so far from overflow that subtracting it is harmless."""
    return abs(pivot) < float(np.finfo(pivot.dtype).max) * 2.0**-28


def _usable(pivot: Expr, otherwise: Expr) -> Expr:
    return select(_is_usable(pivot), pivot, otherwise)


def _about(centre: Expr, state: State) -> tuple[Expr, Expr]:
    """A state's two sums for another pivot."""
    pivot, total, squares, count = state
    gap = pivot - centre
    moved = fma(count, gap, total)
    return moved, fma(gap, moved + total, squares)


def _moments(state: State) -> State:
    pivot, total, squares, count = state
    offset = total / prim("max", count, 1)
    return pivot + total / count, prim("max", 0, fma(-offset, total, squares)) + (total - total), count


_WELFORD = Reduction(
    "welford",
    lambda dtype: (const(0, dtype),) * 4,
    _merge_moments,
    lambda x, at: (x, const(0, x.dtype), const(0, x.dtype), const(1, x.dtype)),
    _moments,
    count=3,
    cost=12,
    drifts=True,
    integer_result=2,
    settles=True,
    in_tree=partial(_merge_moments, tree=True),
)


REDUCTIONS: dict[str, Reduction] = {
    row.name: row
    for row in (
        Reduction("sum", lambda dtype: (const(0, dtype),), _add, drifts=True),
        _by("prod", "multiply", lambda dtype: 1),
        _extreme("max", "maximum", _least),
        _extreme("min", "minimum", _greatest),
        _by("fmax", "fmax", lambda dtype: math.nan),  # these two take only floats
        _by("fmin", "fmin", lambda dtype: math.nan),
        _by("any", "logical_or", _least),
        _by("all", "logical_and", _greatest),
        _by("bitwise_and", "bitwise_and", lambda dtype: -1),
        _by("bitwise_or", "bitwise_or", lambda dtype: 0),
        _by("bitwise_xor", "bitwise_xor", lambda dtype: 0),
        _position_of("argmax", lambda a, b: a > b, _least),
        _position_of("argmin", lambda a, b: a < b, _greatest),
        _WELFORD,
    )
}


SCANS: dict[str, Callable[[DType], Number]] = {
    "add": lambda dtype: -0.0,  # 0.0 would change the sign of a leading -0.0
    "multiply": lambda dtype: 1,
    "maximum": _least,
    "minimum": _greatest,
    "fmax": lambda dtype: math.nan if dtype in FLOATS else _least(dtype),
    "fmin": lambda dtype: math.nan if dtype in FLOATS else _greatest(dtype),
    "logical_and": _greatest,
    "logical_or": _least,
    "logical_xor": _least,
    "bitwise_and": lambda dtype: -1,
    "bitwise_or": lambda dtype: 0,
    "bitwise_xor": lambda dtype: 0,
}
"""The associative operations that a `Scan` may repeat, each with what leaves the first element as it is."""

"""Evaluates sizes and expressions. Each is analysed once, since loops evaluate it again and again."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from plait.base.dag import postorder
from plait.base.sizes import Atom, Size, Symbol, terms
from plait.loops.expr import Buffer, Call, Const, Expr, Holds, Index, Load, Lookup, Prim, Shuffle, Var
from plait.loops.primitives import Value, function_of

Names: TypeAlias = dict[Any, Any]
"""The value of each `Var`, and of each symbol under its key: an int, or a column with a row an iteration."""
Reader: TypeAlias = Callable[[Buffer, Value, Value | None], Value]
_Step: TypeAlias = Callable[..., Value]


def _least(a: Any, b: Any) -> Any:
    return min(a, b) if type(a) is type(b) is int else np.minimum(a, b)


def _greatest(a: Any, b: Any) -> Any:
    return max(a, b) if type(a) is type(b) is int else np.maximum(a, b)


def _atom_text(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return f"names[{atom.key!r}]"
    left, right = _size_text(atom.left), _size_text(atom.right)
    if atom.op in ("min", "max"):
        return f"{atom.op}({left}, {right})"
    return f"(({left}) {atom.op} {right if isinstance(atom.right, int) else f'max({right}, 1)'})"


def _size_text(size: Size) -> str:
    return " + ".join(" * ".join([str(c), *map(_atom_text, m)]) for m, c in terms(size).items()) or "0"


@lru_cache(maxsize=1 << 14)
def size_function(size: Size) -> Callable[[Names], Any]:
    """`sizes.evaluate` simplifies as it goes, which is a hundred times slower, and takes no columns."""
    function: Callable[[Names], Any] = eval(
        f"lambda names: {_size_text(size)}", {"min": _least, "max": _greatest}
    )
    return function


def _is_choice(expr: Expr) -> bool:
    return isinstance(expr, Prim) and expr.name == "choose"


def _eager_operands(expr: Expr) -> tuple[Expr, ...]:
    return expr.args[:1] if _is_choice(expr) else expr.args


def widened(value: Value, lanes: int) -> Value:
    shape = np.shape(value)
    return value if shape[-1:] == (lanes,) else np.broadcast_to(value, (*shape[:-1], lanes))


class Evaluator:
    """`read` serves every `Load`."""

    def __init__(self, names: Names, read: Reader) -> None:
        self.names, self.read = names, read
        self._plans: dict[Expr, list[tuple[Expr, _Step | None]]] = {}

    def size(self, size: Size) -> Any:
        return size if isinstance(size, int) else size_function(size)(self.names)

    def value(self, root: Expr, known: dict[Expr, Value] | None = None) -> Value:
        """`known` holds the nodes that are evaluated already, and gets the others."""
        known = {} if known is None else known
        if (plan := self._plans.get(root)) is None:
            plan = self._plans[root] = [(e, self._step(e)) for e in postorder([root], _eager_operands)]
        for expr, step in plan:
            if expr not in known:
                known[expr] = step(*[known[x] for x in expr.args]) if step else self._choose(expr, known)
        return known[root]

    def stored(self, at: Expr, value: Expr, mask: Expr | None) -> tuple[Value, Value, Value | None] | None:
        """The operands of a store, or nothing if all its lanes are masked off."""
        known: dict[Expr, Value] = {}
        active = None if mask is None else self.value(mask, known)
        if active is not None and not active.any():
            return None
        return widened(self.value(at, known), at.lanes), self.value(value, known), active

    def _choose(self, expr: Expr, known: dict[Expr, Value]) -> Value:
        condition = known[expr.args[0]]
        if condition.all():
            return self.value(expr.args[1], known)
        if not condition.any():
            return self.value(expr.args[2], known)
        return np.where(condition, self.value(expr.args[1], known), self.value(expr.args[2], known))

    def _step(self, expr: Expr) -> _Step | None:
        match expr:
            case Prim():
                return None if _is_choice(expr) else function_of(expr)
            case Const(value=value):
                constant = expr.dtype.type(value)
                return lambda: constant
            case Var():
                return lambda: self.names[expr]
            case Index(base=base, stride=stride):
                return self._ramp(base, stride, expr.lanes)
            case Holds(base=base, stride=stride):
                ramp = self._ramp(base, stride, expr.lanes)
                return lambda: ramp() >= 0
            case Load(buffer=buffer):
                return lambda at, mask=None: self.read(buffer, at, mask)
            case Lookup(table=table):
                entries = np.array(table, expr.dtype)
                return lambda at: entries.take(at.astype(np.intp), mode="clip")  # idle lanes hold anything
            case Shuffle(picks=picks):
                chosen, lanes = np.array(picks), expr.args[0].lanes
                return lambda *args: np.concatenate(
                    np.broadcast_arrays(*[widened(arg, lanes) for arg in args]), -1
                )[..., chosen]
            case Call(function=function):
                params, result = function.definition
                return lambda *args: self.value(result, dict(zip(params, args, strict=True)))
        raise TypeError(f"cannot interpret {type(expr).__name__}")

    def _ramp(self, base: Size, stride: Size, lanes: int) -> _Step:
        start, step, counts = size_function(base), size_function(stride), np.arange(lanes)
        if lanes == 1:
            return lambda: np.asarray(start(self.names), np.int64)
        return lambda: start(self.names) + step(self.names) * counts

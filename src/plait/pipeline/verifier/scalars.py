"""The scalars that decide branches, trip counts and slots: each is a number, or a name for one not known."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from plait.base.dtypes import BOOL
from plait.base.sizes import Size, symbols
from plait.loops.evaluate import Names, size_function
from plait.loops.expr import Buffer, Call, Const, Expr, Holds, Index, Load, Prim, Shuffle, Var, subexpressions
from plait.loops.ir import Bind, Copy, Let, Statement, Store, Window
from plait.loops.primitives import function_of
from plait.pipeline.verifier.outline import Name, Outline
from plait.pipeline.verifier.witnesses import Witness


@dataclass(frozen=True, eq=False, slots=True)
class Unknown:
    """One that is `free` follows the arguments' data, so a branch on it may go either way."""

    free: bool


Scalar: TypeAlias = Any
"""A NumPy scalar, or an `Unknown`."""


@dataclass(frozen=True, eq=False, slots=True)
class _Contents:
    """What is known of a buffer. Its other elements are `rest`: data, or forgotten."""

    known: dict[int, Scalar]
    rest: Unknown


Memory: TypeAlias = dict[Buffer, _Contents]


class Scalars:
    def __init__(self, outline: Outline, witness: Witness) -> None:
        self.outline, self.data = outline, witness.data
        self.names: Names = {size.key: value for size, value in witness.sizes.items()}
        self.memory: Memory = {}
        self._variables: dict[Expr, Scalar] = {}
        self._terms: dict[Hashable, Unknown] = {}

    def size(self, size: Size) -> int | None:
        try:
            return int(size_function(size)(self.names))
        except KeyError:
            return None

    def forget(self, names: Iterable[Name], *, computed: bool) -> None:
        """They are `computed` by statements that are seen whole, or by trips that were skipped."""
        for name in names:
            unknown = Unknown(computed and name in self.outline.from_data)
            if isinstance(name, Buffer):
                self.memory[name] = _Contents({}, unknown)
            elif isinstance(name, Var):
                self._variables[name] = unknown

    def join(self, other: Memory) -> None:
        """Keeps what is also true of the other side of a branch."""
        differing = [b for b in self.memory | other if self.memory.get(b) is not other.get(b)]
        self.forget(differing, computed=False)

    def run(self, statement: Statement) -> None:
        match statement:
            case Let(var, value):
                self._variables[var] = self.value(value)
            case Bind(symbol, value):
                self.names.pop(symbol.key, None)
                if not isinstance(number := self.value(value), Unknown):
                    self.names[symbol.key] = int(number)
            case Store(buffer, at, value, None) if not isinstance(place := self.value(at), Unknown):
                self._put(buffer, int(place), self.value(value))
            case Copy(source, target, fill, None) if None not in (
                ends := (self._find(source), self._find(target))
            ):
                (here, exists), (there, wanted) = ends  # type: ignore[misc]
                if wanted and exists:
                    self._put(target.array.buffer, there, self._get(source.array.buffer, here))
                elif wanted and fill is not None:
                    self._put(target.array.buffer, there, self.value(fill))
            case _:
                self.forget(self.outline.clobbers[id(statement)], computed=True)

    def _find(self, window: Window) -> tuple[int, bool] | None:
        """A window of one element: where it is, and whether it is within its array."""
        sizes = [window.offset, *window.margins]
        if any(symbol.key not in self.names for symbol in symbols(*sizes)):
            return None
        at, *margins = (size_function(size)(self.names) for size in sizes)
        return at, all(margin >= 0 for margin in margins)

    def _contents(self, buffer: Buffer) -> _Contents:
        if buffer not in self.memory:
            self.memory[buffer] = _Contents({}, Unknown(buffer.memory in ("input", "output")))
        return self.memory[buffer]

    def _put(self, buffer: Buffer, at: int, value: Scalar) -> None:
        old = self._contents(buffer)
        self.memory[buffer] = _Contents(old.known | {at: value}, old.rest)

    def _get(self, buffer: Buffer, at: int) -> Scalar:
        contents = self._contents(buffer)
        if at in contents.known:
            return contents.known[at]
        # A count that is computed from a tile may have bounds, and a ring made by hand may rely on them.
        any_count = buffer.memory == "input" or not self.outline.by_hand
        if contents.rest.free and any_count and buffer in self.outline.counting:
            return np.int64(self.data * (at % 64 + 1)).astype(buffer.dtype)
        return self._term((contents.rest, at), contents.rest.free)

    def _term(self, key: Hashable, free: bool) -> Unknown:
        """Equal computations give the same unknown, so that two branches on one condition agree."""
        return self._terms.setdefault(key, Unknown(free))

    def value(self, root: Expr, given: dict[Expr, Scalar] | None = None) -> Scalar:
        known = given or {}
        for expr in subexpressions(root):
            if expr not in known:
                known[expr] = self._node(expr, [known[arg] for arg in expr.args])
        return known[root]

    def _node(self, expr: Expr, args: list[Scalar]) -> Scalar:
        unknowns = [arg for arg in args if isinstance(arg, Unknown)]
        free = bool(unknowns) and all(unknown.free for unknown in unknowns)
        match expr:
            case Var():
                return self._variables.get(expr) if expr in self._variables else Unknown(False)
            case Const(value=value):
                return expr.dtype.type(value)
            case Load(buffer=buffer) if unknowns:
                return Unknown(self._contents(buffer).rest.free)
            case _ if expr.lanes > 1 or isinstance(expr, Shuffle):
                return Unknown(free)
            case Index(base=base) | Holds(base=base) if (number := self.size(base)) is not None:
                return np.int64(number) if isinstance(expr, Index) else np.bool_(number >= 0)
            case Load(buffer=buffer):
                return self._get(buffer, int(args[0])) if all(args[1:]) else expr.dtype.type(0)
            case Call(function=function) if not unknowns:
                params, result = function.definition
                return self.value(result, dict(zip(params, args, strict=True)))
            case Call(function=function):
                return self._term((function, *args), free)
            case Prim() if not unknowns:
                return np.asarray(function_of(expr)(*args))[()]
            case Prim(name="select" | "choose") if not isinstance(args[0], Unknown):
                return args[1] if args[0] else args[2]
            case Prim(name="and" | "or" as name) if expr.dtype == BOOL and len(unknowns) == 1:
                number = args[args[0] is unknowns[0]]
                return unknowns[0] if bool(number) == (name == "and") else number
            case Prim(name=name):
                # A number that is made from a truth value, or clamped, has too few values to be called free.
                narrow = expr.dtype != BOOL and (expr.args[0].dtype == BOOL or name in ("min", "max"))
                return self._term((name, expr.dtype, *args), free and not (narrow and self.outline.by_hand))
        return Unknown(False)

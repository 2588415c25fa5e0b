"""The loop IR's expressions, and the functions that build them.

An expression is a DAG without effects, evaluated when the statement that holds it runs. It has a
dtype and a number of lanes; a one-lane operand of a wider operation is repeated in every lane.
Nodes compare by identity, so equality of values is spelled `eq` and `ne`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from plait.base.dag import postorder
from plait.base.dtypes import BOOL, FLOATS, I64, DType
from plait.base.sizes import Shape, Size, at_most
from plait.base.source import Line

Number: TypeAlias = bool | int | float
Memory: TypeAlias = Literal["input", "output", "global", "shared", "local"]

PRIMITIVES: dict[str, str] = {
    # Operands and result share one dtype unless the row says otherwise. float16 and bfloat16 are
    # only loaded, stored, selected, shuffled, cast and bitcast: arithmetic widens them first.
    "add": "integers wrap; floats round once, and are never contracted or reassociated",
    "sub": "as add",
    "mul": "as add",
    "div": "IEEE for floats; integers truncate, and the divisor is not 0, nor -1 under the least value",
    "rem": "what div leaves, exactly, with the dividend's sign (C's % and fmod)",
    "neg": "flips a float's sign bit; integers wrap",
    "abs": "clears a float's sign bit; integers wrap",
    "min": "a if a < b else b: the second operand when either is NaN",
    "max": "a if a > b else b",
    "fma": "a * b + c, rounded once",
    "sqrt": "correctly rounded",
    "scale": "a * 2**b, rounded once; b is a whole float, and a * 2**floor(b / 2) is exact",
    "floor": "to a whole float",
    "ceil": "to a whole float",
    "trunc": "to a whole float",
    "rint": "to a whole float, ties to even",
    "and": "bitwise, on integers and bool",
    "or": "as and",
    "xor": "as and",
    "not": "as and",
    "shl": "the count is less than the width",
    "shr": "arithmetic for signed integers; the count is less than the width",
    "eq": "gives bool; false if either is NaN",
    "ne": "gives bool; true if either is NaN",
    "lt": "as eq",
    "le": "as eq",
    "select": "(condition, a, b)",
    "choose": "as select, but a side that no lane takes need not be evaluated",
    "cast": "what NumPy's astype gives",
    "bitcast": "the same bits as another dtype of that width",
}


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """Flat memory. Inputs and outputs point at an array's first element, so indices may be negative.

    In a `padded` buffer, an element that a store skips because of a condition is never used, so the
    store may write it after all. Stores to a `streamed` one should bypass the caches.
    """

    name: str
    dtype: DType
    memory: Memory
    size: Size | None = None  # in elements; None for inputs and outputs
    padded: bool = False
    streamed: bool = False
    layout: tuple[Shape, Shape] | None = None  # the shape and strides by which messages name an element
    line: Line | None = None  # where a user allocates it


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Expr:
    dtype: DType
    lanes: int
    args: tuple[Expr, ...]

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value: use select()")

    def __add__(self, other: Operand) -> Expr:
        return prim("add", self, other)

    def __radd__(self, other: Number) -> Expr:
        return prim("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return prim("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return prim("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return prim("mul", self, other)

    def __rmul__(self, other: Number) -> Expr:
        return prim("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return prim("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return prim("div", other, self)

    def __neg__(self) -> Expr:
        return prim("neg", self)

    def __abs__(self) -> Expr:
        return prim("abs", self)

    def __and__(self, other: Operand) -> Expr:
        return prim("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return prim("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return prim("xor", self, other)

    def __invert__(self) -> Expr:
        return prim("not", self)

    def __lshift__(self, other: Operand) -> Expr:
        return prim("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return prim("shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return prim("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return prim("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return prim("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return prim("le", other, self)

    def eq(self, other: Operand) -> Expr:
        return prim("eq", self, other)

    def ne(self, other: Operand) -> Expr:
        return prim("ne", self, other)

    def cast(self, dtype: DType) -> Expr:
        return self if dtype == self.dtype else Prim(dtype, self.lanes, (self,), "cast")

    def bitcast(self, dtype: DType) -> Expr:
        return self if dtype == self.dtype else Prim(dtype, self.lanes, (self,), "bitcast")


Operand: TypeAlias = Expr | Number


@dataclass(frozen=True, eq=False, slots=True)
class Const(Expr):
    """A number that the dtype holds exactly. With several lanes, the same in each."""

    value: Number


@dataclass(frozen=True, eq=False, slots=True)
class Index(Expr):
    """The int64 `base + lane * stride`."""

    base: Size
    stride: Size = 0


@dataclass(frozen=True, eq=False, slots=True)
class Holds(Expr):
    """Whether `base + lane * stride >= 0`. Kept apart from `le` so that passes can reason about it."""

    base: Size
    stride: Size = 0


@dataclass(frozen=True, eq=False, slots=True)
class Var(Expr):
    """What a `Let` bound, or a parameter of a `Function`."""

    name: str


@dataclass(frozen=True, eq=False, slots=True)
class Load(Expr):
    """`args` is `(index,)` or `(index, mask)`. A lane that is masked off touches no memory and is 0."""

    buffer: Buffer


@dataclass(frozen=True, eq=False, slots=True)
class Prim(Expr):
    name: str  # a key of PRIMITIVES


@dataclass(frozen=True, eq=False, slots=True)
class Lookup(Expr):
    """The entry of a constant table at the integer `args[0]`, which is always within the table."""

    table: tuple[Number, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Shuffle(Expr):
    """Chosen lanes of one or two operands of equal width, counted through the first and then the second."""

    picks: tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Intrinsic(Expr):
    """An instruction that a GPU's warp runs together. Its operands have lanes of their own."""

    name: str


@dataclass(frozen=True, eq=False)
class Function:
    """A named formula that works lane by lane. Back ends inline it, unless it is `cold`.

    A cold function is for rare inputs: it is called under `choose`, and kept out of line.
    """

    name: str
    param_dtypes: tuple[DType, ...]
    formula: Callable[..., Expr]
    cold: bool = False

    @cached_property
    def definition(self) -> tuple[tuple[Var, ...], Expr]:
        """The parameters, and the result in terms of them, with one lane."""
        params = tuple(Var(dtype, 1, (), f"p{i}") for i, dtype in enumerate(self.param_dtypes))
        return params, self.formula(*params)

    def __call__(self, *args: Expr) -> Expr:
        return Call(self.definition[1].dtype, max(arg.lanes for arg in args), args, self)


@dataclass(frozen=True, eq=False, slots=True)
class Call(Expr):
    function: Function


def const(value: Number, dtype: DType, lanes: int = 1) -> Const:
    """`value` rounded to a float dtype, or wrapped into an integer one."""
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return Const(dtype, lanes, (), float(dtype.type(value)))
    if dtype == BOOL:
        return Const(dtype, lanes, (), bool(value))
    span = 1 << dtype.itemsize * 8
    least = -span // 2 if dtype.kind == "i" else 0
    return Const(dtype, lanes, (), (int(value) - least) % span + least)


def _alike(operands: Iterable[Operand]) -> tuple[Expr, ...]:
    operands = tuple(operands)
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)


def prim(name: str, *operands: Operand) -> Expr:
    """A primitive. Python numbers take the dtype of the other operands."""
    args = _alike(operands)
    dtype = BOOL if name in ("eq", "ne", "lt", "le") else args[0].dtype
    return Prim(dtype, max(arg.lanes for arg in args), args, name)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return prim("fma", a, b, c)


def select(condition: Expr, a: Operand, b: Operand, *, lazy: bool = False) -> Expr:
    args = (condition, *_alike((a, b)))
    return Prim(args[1].dtype, max(arg.lanes for arg in args), args, "choose" if lazy else "select")


def index(base: Size, stride: Size = 0, lanes: int = 1) -> Index:
    return Index(I64, 1, (), base) if stride == 0 or lanes == 1 else Index(I64, lanes, (), base, stride)


def holds(base: Size, stride: Size = 0, lanes: int = 1) -> Expr:
    """`base + lane * stride >= 0`, as a constant where that can be proved or refuted for all lanes."""
    ends = (base, base + stride * (lanes - 1))
    if all(at_most(0, end) for end in ends):
        return const(True, BOOL)
    if all(at_most(end, -1) for end in ends):
        return const(False, BOOL)
    if stride == 0 or ends[0] // lanes == ends[1] // lanes:  # then no lane is across zero from another
        return Holds(BOOL, 1, (), base)
    return Holds(BOOL, lanes, (), base, stride)


def displacements(at: Expr) -> tuple[Expr, list[Expr]]:
    """An index without the one-lane terms that were added to it last, and those. A table's row has them."""
    terms = []
    while isinstance(at, Prim) and at.name == "add" and at.args[1].lanes == 1 < at.lanes:
        at, term = at.args
        terms.append(term)
    return at, terms


def load(buffer: Buffer, at: Expr, mask: Expr | None = None) -> Load:
    args = (at,) if mask is None else (at, mask)
    return Load(buffer.dtype, max(arg.lanes for arg in args), args, buffer)


def lookup(table: Iterable[Number], dtype: DType, at: Expr) -> Lookup:
    return Lookup(dtype, at.lanes, (at,), tuple(const(entry, dtype).value for entry in table))


def shuffle(picks: Iterable[int], *args: Expr) -> Shuffle:
    picks = tuple(picks)
    return Shuffle(args[0].dtype, len(picks), args, picks)


def subexpressions(*roots: Expr) -> list[Expr]:
    """Every node under `roots`, operands first."""
    return postorder(roots, lambda expr: expr.args)


def rewrite(root: Expr, rule: Callable[[Expr], Expr], done: dict[Expr, Expr]) -> Expr:
    """Apply `rule` bottom-up, to each node with its operands already rewritten.

    `done` holds the results, so that several calls keep what their roots share shared.
    """
    for old in postorder([root], lambda expr: () if expr in done else expr.args):
        if old not in done:
            args = tuple([done[arg] for arg in old.args])
            own = isinstance(old, Shuffle | Intrinsic) or not args
            lanes = old.lanes if own else max([arg.lanes for arg in args])
            done[old] = rule(old if args == old.args else replace(old, args=args, lanes=lanes))
    return done[root]

"""Expressions as C++. A thread has no vector registers, so each lane is a value of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap, Counter
from collections.abc import Sequence
from typing import NamedTuple

from plait.base.dag import postorder
from plait.base.dtypes import BOOL, F32, FLOATS, I64, SHORT_NAMES, DType
from plait.base.sizes import Poly, Size, as_atom, terms
from plait.cuda.indices import Indices
from plait.cuda.text import Names, Text, bare, literal
from plait.loops.expr import (
    Call,
    Const,
    Expr,
    Function,
    Holds,
    Index,
    Intrinsic,
    Load,
    Lookup,
    Prim,
    Shuffle,
    Var,
    subexpressions,
)

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
}  # fmt: skip
_WRAPPING = ("add", "sub", "mul", "shl", "neg", "abs")
_LIBRARY = {name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc", "rint")} | {"rem": "fmod"}
_OWN = {"min": "least", "max": "greatest", "neg": "negated", "abs": "magnitude", "scale": "scale"}
_LONGEST = 70  # characters: a longer value gets a name


class Value(NamedTuple):
    """One text for each lane, or one for all. If it is not `pure`, it reads an array that may change."""

    lanes: list[str]
    pure: bool = True

    def lane(self, k: int) -> str:
        return self.lanes[k % len(self.lanes)]


class Library:
    """The functions and tables that a kernel uses, each after those that it needs."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.definitions: dict[object, str] = {}

    def function(self, function: Function) -> str:
        params, result = function.definition
        name = self.names.of(function, function.name)
        if function not in self.definitions:
            body = _Formula(Text(self.names), Indices((), self.names), self)
            names = [self.names.of(k, f"p{k}") for k in range(len(params))]
            body.variables |= {p: Value([text]) for p, text in zip(params, names, strict=True)}
            body.text.say(f"return {bare(body.evaluate(result)[0].lane(0))};")
            head = ", ".join(f"{SHORT_NAMES[p.dtype]} {text}" for p, text in zip(params, names, strict=True))
            head = (
                f"PLAIT_{'COLD' if function.cold else 'FUNCTION'} {SHORT_NAMES[result.dtype]} {name}({head})"
            )
            self.definitions[function] = "\n".join([head + " {", *body.text.lines, "}"])
        return name

    def table(self, entries: Sequence[bool | int | float], dtype: DType) -> str:
        texts = ", ".join(literal(entry, dtype) for entry in entries)
        name = self.names.of((dtype, texts), "table")
        self.definitions.setdefault(name, f"PLAIT_TABLE {SHORT_NAMES[dtype]} {name}[] = {{{texts}}};")
        return name


def _is_branch(expr: Expr) -> bool:
    return isinstance(expr, Prim) and expr.name == "choose" and expr.args[0].lanes == 1


def _eager_operands(expr: Expr) -> tuple[Expr, ...]:
    """Accesses and intrinsics spell their operands in their own ways."""
    return () if isinstance(expr, Load | Intrinsic) else expr.args[:1] if _is_branch(expr) else expr.args


class Expressions(ABC):
    def __init__(self, text: Text, indices: Indices, library: Library) -> None:
        self.text, self.indices, self.library = text, indices, library
        self.variables: dict[Expr, Value] = {}
        self.values: ChainMap[Expr, Value] = ChainMap()  # of the present statement
        self.uses: Counter[Expr] = Counter()

    @abstractmethod
    def load(self, expr: Load | Intrinsic) -> Value: ...

    def begin(self, *roots: Expr) -> None:
        """Starts a statement."""
        self.values = ChainMap()
        self.uses = Counter([*roots, *[arg for node in subexpressions(*roots) for arg in node.args]])

    def evaluate(self, *roots: Expr) -> list[Value]:
        self.begin(*roots)
        return [self.value(root) for root in roots]

    def value(self, root: Expr) -> Value:
        for expr in postorder([root], lambda e: () if e in self.values else _eager_operands(e)):
            if expr not in self.values:
                value = self.compute(expr)
                cold = isinstance(expr, Call) and expr.function.cold  # it must stay under its choice
                shared = self.uses[expr] > 1 and not isinstance(expr, Const | Var | Load | Shuffle)
                if (shared or max(map(len, value.lanes)) > _LONGEST) and not cold:
                    value = self.named(value, expr.dtype)
                self.values[expr] = value
        return self.values[root]

    def named(self, value: Value, dtype: DType, wish: str = "t") -> Value:
        kind = SHORT_NAMES[dtype]
        names = {
            text: text if text.isidentifier() else self.text.constant(kind, text, pure=value.pure, wish=wish)
            for text in dict.fromkeys(value.lanes)
        }
        return Value([names[text] for text in value.lanes])

    def compute(self, expr: Expr) -> Value:
        match expr:
            case Const(value=number):
                return Value([literal(number, expr.dtype)])
            case Var():
                return self.variables[expr]
            case Index(base=base, stride=stride):
                return Value([self.integer(base + stride * k) for k in range(expr.lanes)])
            case Holds(base=base, stride=stride):
                return Value([self.holds(base + stride * k) for k in range(expr.lanes)])
            case Load() | Intrinsic():
                return self.load(expr)
            case Prim() if _is_branch(expr):
                return self.branch(expr)
        args = [self.values[arg] for arg in expr.args]
        if isinstance(expr, Shuffle):
            width = expr.args[0].lanes
            lanes = [args[pick // width].lane(pick % width) for pick in expr.picks]
        else:
            width = max(len(arg.lanes) for arg in args)
            lanes = [self.apply(expr, [arg.lane(k) for arg in args]) for k in range(width)]
        return Value(lanes, all(arg.pure for arg in args))

    def integer(self, size: Size) -> str:
        if (atom := as_atom(size)) in self.indices.parameters:  # it may be the 64 bits of a constant
            return self.indices.names.of(("given", atom), f"{atom}_64")
        return literal(size, I64) if isinstance(size, int) else f"i64({bare(self.indices.text(size))})"

    def holds(self, margin: Size) -> str:
        self.indices.magnitude(margin)
        below = sum((Poly({m: -c}) for m, c in terms(margin).items() if m and c < 0), 0)

        def side(size: Size) -> str:  # `&` binds less tightly than a comparison
            return self.indices.text(size) if as_atom(size) else bare(self.indices.text(size))

        return f"({side(margin)} >= 0)" if below == 0 else f"({side(below)} < {side(margin + below + 1)})"

    def branch(self, expr: Expr) -> Value:
        names = [self.text.names.fresh("chosen") for _ in range(expr.lanes)]
        self.text.say(f"{SHORT_NAMES[expr.dtype]} {', '.join(names)};")
        heads = f"if ({bare(self.values[expr.args[0]].lane(0))})", "else"
        for head, side in zip(heads, expr.args[1:], strict=True):
            self.values = self.values.new_child()
            with self.text.braces(head):
                value = self.value(side)
                for k, name in enumerate(names):
                    self.text.say(f"{name} = {bare(value.lane(k))};")
            self.values = self.values.parents
        return Value(names)

    def apply(self, expr: Expr, args: list[str]) -> str:
        listed = ", ".join(map(bare, args))
        match expr:
            case Call(function=function):
                return f"{self.library.function(function)}({listed})"
            case Lookup(table=table):
                return f"{self.library.table(table, expr.dtype)}[{listed}]"
        assert isinstance(expr, Prim), expr
        name, dtype, kind = expr.name, expr.args[0].dtype, SHORT_NAMES[expr.dtype]
        if name in ("cast", "bitcast"):
            return f"{name.replace('bit', 'bit_')}<{kind}>({listed})"
        if name in ("select", "choose"):
            return f"({args[0]} ? {args[1]} : {args[2]})"
        if dtype in FLOATS and name in _LIBRARY:
            return f"{_LIBRARY[name]}{'f' * (dtype == F32)}({listed})"
        if dtype not in FLOATS and name in _WRAPPING:
            return f"wrapping_{name}<{kind}>({listed})"
        if name in _OWN:
            return f"{_OWN[name]}({listed})"
        if dtype == BOOL and name in ("not", "and", "or", "xor"):
            if name in ("and", "or"):  # `&&` and `||` would stay branches in the machine code
                return f"bool({args[0]} {_INFIX[name]} {args[1]})"
            return f"({args[0]} != {args[1]})" if name == "xor" else f"(!{args[0]})"
        text = f"(~{args[0]})" if name == "not" else f"({args[0]} {_INFIX[name]} {args[1]})"
        return kind + text if expr.dtype.itemsize < 4 and expr.dtype != BOOL else text  # C++ made it an int


class _Formula(Expressions):
    def load(self, expr: Load | Intrinsic) -> Value:
        raise AssertionError("a function only computes")

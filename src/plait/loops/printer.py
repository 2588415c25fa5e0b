"""The loop IR as text."""

from __future__ import annotations

from collections import Counter
from itertools import count

from plait.base.dtypes import SHORT_NAMES
from plait.base.sizes import terms
from plait.loops.expr import (
    Buffer,
    Call,
    Const,
    Expr,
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
from plait.loops.ir import (
    Accumulate,
    Allocate,
    AtomicAdd,
    Barrier,
    Bind,
    Block,
    Commit,
    Copy,
    Dot,
    For,
    If,
    Issue,
    Kernel,
    Let,
    Prefetch,
    Redirect,
    Staged,
    Statement,
    Store,
    Wait,
    While,
    Window,
    expressions,
)

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
}  # fmt: skip
_LONGEST = 60  # a longer subexpression gets a name


def format_kernel(kernel: Kernel) -> str:
    params = [f"{b.name}: {b.memory} {SHORT_NAMES[b.dtype]}" for b in kernel.buffers]
    printer = _Printer()
    printer.block(kernel.body, "  ")
    return "\n".join([f"kernel({', '.join(params + [str(size) for size in kernel.sizes])}):", *printer.lines])


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.vars: dict[Expr, str] = {}
        self.numbers = count()

    def block(self, block: Block, indent: str) -> None:
        for statement in block:
            self.statement(statement, indent)

    def statement(self, statement: Statement, indent: str) -> None:
        texts = self.operands(expressions(statement), indent)

        def say(text: str) -> None:
            self.lines.append(indent + text + (f"  # {statement.line}" if statement.line else ""))

        match statement:
            case For(var, stop, kind, body, _, pipeline):
                asked = (
                    f", stages={pipeline.versions}, async={list(pipeline.async_stages)}" if pipeline else ""
                )
                say(f"for {var} in {'range' if kind == 'serial' else kind}({stop}{asked}):")
                self.block(body, indent + "  ")
            case While(_, body):
                say(f"while {texts[0]}:")
                self.block(body, indent + "  ")
            case Staged(stage, order, body):
                say(f"stage {list(stage)}{f', order {list(order)}' if order else ''}:")
                self.block(body, indent + "  ")
            case Issue(queue, body):
                say(f"async_scope({queue}):")
                self.block(body, indent + "  ")
            case Commit(queue, group):
                say(f"{group and group + ' = '}async_commit({queue})")
            case Wait(queue, in_flight, engine, needs):
                who = "" if engine is None else f" on queue {engine}"
                say(f"async_wait({queue}, in_flight={in_flight}){who}{needs and ' for ' + needs}")
            case Barrier(grid):
                say("grid barrier" if grid else "barrier")
            case Bind(symbol):
                say(f"{symbol} = {texts[0]}")
            case Redirect(buffer, _, source, offset, otherwise):
                say(f"{buffer.name} is {source.name}[{offset}:] if {texts[0]} else {otherwise.name}")
            case AtomicAdd(buffer):
                say(f"atomic {_access(buffer, texts[:1])} += {texts[1]}")
            case Prefetch(buffer, _, write, level):
                say(f"prefetch {_access(buffer, texts)} into L{level}{' to write' * write}")
            case Copy(source, target, _, mask):
                rest = (f" where {_window(mask)}" if mask else "") + "".join(
                    f" else {text}" for text in texts
                )
                say(f"copy {_window(target)} = {_window(source)}{rest}")
            case Dot(a, b, c, accumulates, rows, columns):
                used = "".join(
                    f", {n} {name}" for n, name in ((rows, "rows"), (columns, "columns")) if n is not None
                )
                say(f"dot {_window(c)} {'+' * accumulates}= {_window(a)} @ {_window(b)}{used}")
            case If(_, body, otherwise):
                say(f"if {texts[0]}:")
                self.block(body, indent + "  ")
                if otherwise:
                    say("else:")
                    self.block(otherwise, indent + "  ")
            case Allocate(buffers, body):
                for buffer in buffers:
                    say(f"allocate {buffer.name}: {buffer.memory} {SHORT_NAMES[buffer.dtype]}[{buffer.size}]")
                self.block(body, indent)
            case Let(var):
                self.vars[var] = f"{var.name}{next(self.numbers)}"
                say(f"{self.vars[var]} = {texts[0]}")
            case Store(buffer):
                say(f"{_access(buffer, texts[:1] + texts[2:])} = {texts[1]}")
            case Accumulate(fold, buffers, _, values):
                where = texts[:1] + texts[1 + len(values) :]
                targets = ", ".join(_access(buffer, where) for buffer in buffers)
                say(f"{targets} {fold.name}= {', '.join(texts[1 : 1 + len(values)])}")

    def operands(self, roots: tuple[Expr, ...], indent: str) -> list[str]:
        """The roots as text, after a line for each subexpression that is shared or long."""
        nodes = subexpressions(*roots)
        uses = Counter(arg for node in nodes for arg in node.args)
        texts: dict[Expr, str] = {}
        for node in nodes:
            text = self.vars.get(node) or _format(node, [texts[arg] for arg in node.args])
            if node.args and (uses[node] > 1 or (uses[node] and len(text) > _LONGEST)):
                name = f"t{next(self.numbers)}"
                self.lines.append(f"{indent}{name} = {text}")
                text = name
            texts[node] = text
        return [texts[root] for root in roots]


def _window(window: Window) -> str:
    """Like `a{(m, k) by (k, 1)}[(i, 0) + (64, 32)]`: shape and strides, then the tile's place and shape."""
    array = window.array
    moved = f" at {array.offset}" if array.offset != 0 else ""
    whole = array.shape == window.shape and all(start == 0 for start in window.starts)
    part = "" if whole else f"[{window.starts} + {window.shape}]"
    return f"{array.buffer.name}{{{array.shape} by {array.strides}{moved}}}{part}"


def _access(buffer: Buffer, operands: list[str]) -> str:
    return f"{buffer.name}[{' if '.join(operands)}]"


def _format(expr: Expr, args: list[str]) -> str:
    match expr:
        case Const(value=value):
            return repr(value)
        case Index(base=base, stride=stride) | Holds(base=base, stride=stride):
            text = str(base) if expr.lanes == 1 else f"ramp({base}, {stride}, {expr.lanes})"
            return text if isinstance(expr, Index) else f"({text} >= 0)"
        case Var(name=name):
            return name
        case Load(buffer=buffer):
            return _access(buffer, args)
        case Prim(name="cast"):
            return f"{SHORT_NAMES[expr.dtype]}({args[0]})"
        case Prim(name="bitcast"):
            return f"bitcast({args[0]}, {SHORT_NAMES[expr.dtype]})"
        case Prim(name=name) if name in _INFIX:
            a, b = (
                f"({text})" if isinstance(arg, Index) and len(terms(arg.base)) > 1 else text
                for arg, text in zip(expr.args, args, strict=True)
            )
            return f"({a} {_INFIX[name]} {b})"
        case Prim(name=name) | Intrinsic(name=name):
            return f"{name}({', '.join(args)})"
        case Call(function=function):
            return f"{function.name}({', '.join(args)})"
        case Lookup(table=table):
            return f"lookup({len(table)} entries, {args[0]})"
        case Shuffle(picks=picks):
            step = picks[1] - picks[0] if len(picks) > 1 else 1
            regular = step > 0 and picks == tuple(range(picks[0], picks[-1] + 1, step))
            chosen = f"{picks[0]}:{picks[-1] + 1}:{step}" if regular else str(list(picks))
            return f"shuffle({', '.join(args)}, {chosen})"
    raise AssertionError(expr)

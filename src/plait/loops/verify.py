"""Checks that a kernel is well formed. A failure is a fault of the compiler, never of the user."""

from __future__ import annotations

from plait.base.dtypes import BOOL, HALVES, I64
from plait.base.sizes import Size, Symbol, symbols
from plait.loops.expr import (
    PRIMITIVES,
    Buffer,
    Call,
    Expr,
    Holds,
    Index,
    Intrinsic,
    Load,
    Prim,
    Shuffle,
    Var,
    subexpressions,
)
from plait.loops.ir import (
    Accumulate,
    Allocate,
    AtomicAdd,
    Bind,
    Block,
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
    Store,
    While,
    Window,
    expressions,
    windows,
    written,
)

_Scope = frozenset[Symbol | Buffer | Var]


class MalformedError(AssertionError):
    """An IR breaks one of its invariants."""


def require(condition: bool, problem: str, *details: object) -> None:
    """`details` fill the `{}` in `problem`, and only on failure: sizes and dtypes are slow to print."""
    if not condition:
        raise MalformedError(problem.format(*details) if details else problem)


def verify_kernel(kernel: Kernel) -> None:
    _block(kernel.body, frozenset([*kernel.buffers, *kernel.sizes]))


def _block(block: Block, scope: _Scope) -> None:
    for statement in block:
        for expr in subexpressions(*expressions(statement)):
            _expr(expr, scope)
        for window in windows(statement):
            _window(window, scope)
        for buffer in written(statement):
            require(buffer.memory != "input", f"input {buffer.name} is written")
        match statement:
            case For(var, stop, _, body):
                require(var not in scope, f"loop variable {var} is bound twice")
                _sizes(scope, stop)
                _block(body, scope | {var})
            case If(condition, body, otherwise):
                require((condition.dtype, condition.lanes) == (BOOL, 1), "a condition is not one bool")
                _block(body, scope)
                _block(otherwise, scope)
            case While(body=body) | Staged(body=body) | Issue(body=body):
                _block(body, scope)
            case Allocate(buffers, body):
                for buffer in buffers:
                    require(buffer.size is not None, f"{buffer.name} has no size")
                    _sizes(scope, buffer.size or 0)
                _block(body, scope | set(buffers))
            case Bind(symbol, value):
                require((value.dtype, value.lanes) == (I64, 1), f"{symbol} is not one int64")
                require(symbol not in scope, f"{symbol} is bound twice")
                scope |= {symbol}
            case Redirect(buffer, _, source, offset, otherwise):
                require(
                    {source, otherwise} <= scope, f"{buffer.name} stands for memory that is not allocated"
                )
                _sizes(scope, offset)
                scope |= {buffer}
            case AtomicAdd(buffer, at, value):
                require(at.lanes == 1, f"an atomic addition to {buffer.name} has several lanes")
                _write(buffer, at, value, None, scope)
            case Prefetch(buffer, at):
                _access(buffer, at, None, scope)
            case Copy(source, target):
                kinds = {(window.shape, window.array.buffer.dtype) for window in (source, target)}
                require(len(kinds) == 1, f"a copy between {kinds}")
            case Dot(a, b, c, _, rows, columns):
                fits = (a.shape[0], a.shape[1], b.shape[1]) == (c.shape[0], b.shape[0], c.shape[1])
                require(fits, f"a product of {a.shape} and {b.shape} into {c.shape}")
                _sizes(scope, rows or 0, columns or 0)
            case Let(var, value):
                require(
                    (var.dtype, var.lanes) == (value.dtype, value.lanes), f"{var.name} has the wrong type"
                )
                scope |= {var}
            case Store(buffer, at, value, mask):
                _write(buffer, at, value, mask, scope)
            case Accumulate(_, buffers, at, values, mask):
                for buffer, value in zip(buffers, values, strict=True):
                    _write(buffer, at, value, mask, scope)


def _sizes(scope: _Scope, *sizes: Size) -> None:
    require(symbols(*sizes) <= scope, "a symbol in {} is not bound", sizes)


def _window(window: Window, scope: _Scope) -> None:
    array = window.array
    require(array.buffer in scope, f"{array.buffer.name} is used outside its allocation")
    fits = len(window.shape) <= len(window.starts) == len(array.shape) == len(array.strides)
    require(fits, f"a window into {array.buffer.name} has the wrong rank")
    _sizes(scope, array.offset, *array.shape, *array.strides, *window.starts)


def _access(buffer: Buffer, at: Expr, mask: Expr | None, scope: _Scope) -> None:
    require(buffer in scope, f"{buffer.name} is used outside its allocation")
    require(at.dtype == I64, f"an index into {buffer.name} is not int64")
    if mask is not None:
        require(mask.dtype == BOOL and mask.lanes in (1, at.lanes), f"a mask on {buffer.name} does not fit")


def _write(buffer: Buffer, at: Expr, value: Expr, mask: Expr | None, scope: _Scope) -> None:
    _access(buffer, at, mask, scope)
    dtype = buffer.dtype
    require(value.dtype == dtype, "{} is stored into {} of {}", value.dtype, buffer.name, dtype)
    require(value.lanes in (1, at.lanes), f"a store into {buffer.name} has the wrong number of lanes")


def _expr(expr: Expr, scope: _Scope) -> None:
    dtypes = [arg.dtype for arg in expr.args]
    if expr.args and not isinstance(expr, Shuffle | Intrinsic):
        require({arg.lanes for arg in expr.args} - {1} == {expr.lanes} - {1}, "operands differ in lanes")
    match expr:
        case Index(base=base, stride=stride) | Holds(base=base, stride=stride):
            _sizes(scope, base, stride)
        case Var(name=name):
            require(expr in scope, f"{name} is used outside its block")
        case Load(buffer=buffer, args=(at, *mask)):
            _access(buffer, at, mask[0] if mask else None, scope)
        case Prim(name="select" | "choose"):
            require(dtypes == [BOOL, expr.dtype, expr.dtype], "select of {}", dtypes)
        case Prim(name="bitcast"):
            require(dtypes[0].itemsize == expr.dtype.itemsize, "bitcast of {} to {}", *dtypes, expr.dtype)
        case Prim(name=name) if name != "cast":
            require(name in PRIMITIVES, f"{name} is no primitive")
            require(len(set(dtypes)) == 1 and dtypes[0] not in HALVES, "{} of {}", name, dtypes)
        case Call(function=function):
            require(tuple(dtypes) == function.param_dtypes, "{} of {}", function.name, dtypes)
        case Shuffle(picks=picks, args=args):
            require(len({(arg.dtype, arg.lanes) for arg in args}) == 1, "shuffled operands differ")
            require(all(0 <= pick < len(args) * args[0].lanes for pick in picks), "a shuffle picks no lane")

"""The loop IR's statements. `expr.py` has its expressions.

kernel := Kernel(buffers, sizes, block)
block  := statement*
statement := For(var, stop, kind, block) | If(condition, block, block) | Allocate(buffer, block)
           | Let(var, value) | Store(buffer, index, value, mask)
           | Accumulate(fold, buffers, index, values, mask)

Lowering gives one-lane code whose meaning is its serial execution. After the passes there is no
`Accumulate`, and every loop is "serial" or a block loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from plait.base.sizes import Size, Symbol
from plait.base.source import Line
from plait.loops.expr import Buffer, Expr, Var

Kind: TypeAlias = Literal[
    "serial", "unroll", "unswitch", "vector",
    "block.x", "block.y", "block.z", "thread.x", "thread.y", "thread.z",
]  # fmt: skip
State: TypeAlias = tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class For:
    """`var` runs from 0 to below `stop`, which may be negative and never exceeds `var.limit`.

    The iterations of a block loop are independent, and all have finished when the loop has.
    """

    var: Symbol
    stop: Size
    kind: Kind
    body: Block
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class If:
    condition: Expr
    body: Block
    otherwise: Block = ()
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Allocate:
    """Uninitialised memory that lives through `body`. Each iteration of a loop around it has its own."""

    buffer: Buffer
    body: Block
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Let:
    """Evaluates `value` now, for the rest of the block. The `Var` object, not its name, is what is bound."""

    var: Var
    value: Expr
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Store:
    """Has the lanes of `index`. A lane that is masked off touches no memory."""

    buffer: Buffer
    index: Expr
    value: Expr
    mask: Expr | None = None
    line: Line | None = None


@dataclass(frozen=True, slots=True)
class Fold:
    """An associative and commutative operation on states, with its neutral state.

    If it `settles`, the state of a single element is fit only to be the second operand.
    """

    name: str
    neutral: State
    combine: Callable[[State, State], State]
    settles: bool = False


@dataclass(frozen=True, slots=True)
class Accumulate:
    """Folds the state `values` into the one that `buffers` hold at `index`."""

    fold: Fold
    buffers: tuple[Buffer, ...]
    index: Expr
    values: State
    mask: Expr | None = None
    line: Line | None = None


Statement: TypeAlias = For | If | Allocate | Let | Store | Accumulate
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class Kernel:
    """`buffers` are the inputs and then the outputs; no output overlaps another buffer."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    body: Block


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, outer ones first."""
    for statement in block:
        yield statement
        if isinstance(statement, For | If | Allocate):
            yield from walk(statement.body)
        if isinstance(statement, If):
            yield from walk(statement.otherwise)


def expressions(statement: Statement) -> tuple[Expr, ...]:
    """The expressions that a statement itself evaluates."""
    match statement:
        case If(condition):
            return (condition,)
        case Let(_, value):
            return (value,)
        case Store(_, index, value, mask):
            return (index, value) if mask is None else (index, value, mask)
        case Accumulate(_, _, index, values, mask):
            return (index, *values) if mask is None else (index, *values, mask)
    return ()


def map_expressions(statement: Statement, change: Callable[[Expr], Expr]) -> Statement:
    """The statement with `change` applied to each of its own expressions."""
    match statement:
        case If(condition):
            return replace(statement, condition=change(condition))
        case Let(var, value, line):
            return Let(var, change(value), line)
        case Store(buffer, index, value, mask, line):
            return Store(buffer, change(index), change(value), None if mask is None else change(mask), line)
        case Accumulate(fold, buffers, index, values, mask, line):
            mask = None if mask is None else change(mask)
            return Accumulate(fold, buffers, change(index), tuple(map(change, values)), mask, line)
    return statement


def map_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """The statement with `change` applied to each block directly inside it."""
    match statement:
        case If(condition, body, otherwise, line):
            return If(condition, change(body), change(otherwise), line)
        case For() | Allocate():
            return replace(statement, body=change(statement.body))
    return statement


def allocate(buffers: Iterable[Buffer], body: Block) -> Block:
    """`body` inside one `Allocate` for each buffer."""
    for buffer in reversed(tuple(buffers)):
        body = (Allocate(buffer, body),)
    return body


def allocated(block: Block) -> tuple[tuple[Buffer, ...], Block]:
    """The inverse of `allocate`: the buffers that span all of `block`, and what is inside them."""
    buffers = []
    while len(block) == 1 and isinstance(block[0], Allocate):
        buffers.append(block[0].buffer)
        block = block[0].body
    return tuple(buffers), block


def is_block(kind: Kind) -> bool:
    return kind.startswith("block")

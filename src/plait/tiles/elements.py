"""Accesses that go element by element: gathers, scatters and atomic additions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from plait.base.dtypes import I64
from plait.base.sizes import Shape, Size, Symbol, cdiv, minimum
from plait.base.source import Line
from plait.graph.ops import scalar_form
from plait.loops.expr import Buffer, Expr, Var, index, load, select
from plait.loops.ir import Array, AtomicAdd, Block, For, If, Let, Statement, Store, Window, map_blocks
from plait.loops.nests import nest, repeat
from plait.loops.passes.vectorize import vectorize
from plait.loops.substitute import all_hold, all_of, both, fold, live


def element(window: Window, point: Shape = ()) -> Expr:
    """One element of a window that lies within its array."""
    return load(window.array.buffer, index(window.at(point)))


def for_all_threads(block: Block) -> Block:
    """On a GPU, marks the loops as ones over a tile, whose iterations the threads share out."""
    inner = (map_blocks(statement, for_all_threads) for statement in block)
    return tuple(replace(s, kind="thread.x") if isinstance(s, For) else s for s in inner)


def gather(
    result: Window, array: Array, indices: Sequence[Window], fill: Expr, lanes: int, line: Line | None
) -> Block:
    def one(point: Shape) -> Block:
        at, inside = _locate(array, [element(window, point) for window in indices])
        value = fold(select(inside, fold(load(array.buffer, at, inside)), fill))
        return (Store(result.array.buffer, index(result.at(point)), value, None, line),)

    if not result.shape or lanes == 1:
        return nest("element", result.shape, one)
    *outer, length = result.shape
    lane = Symbol("lane", 0, lanes)

    def row(point: Shape) -> Block:
        def vector(step: Size) -> Block:
            stop = lanes if length % lanes == 0 else minimum(lanes, length - step * lanes)
            return (For(lane, stop, "vector", one((*point, step * lanes + lane.size)), line),)

        return repeat("vector", cdiv(length, lanes), vector)

    return vectorize(nest("element", tuple(outer), row))


def scatter(array: Array, indices: Sequence[Window], values: Window, add: bool, line: Line | None) -> Block:
    def one(point: Shape) -> Block:
        lets = [Let(Var(I64, 1, (), "index"), element(window, point), line) for window in indices]
        at, inside = _locate(array, [let.var for let in lets])
        value = element(values, point)
        write = _add(array.buffer, at, value, line) if add else Store(array.buffer, at, value, None, line)
        return (*lets, *live(If(inside, (write,))))

    return nest("element", values.shape, one)


def add_tile(target: Window, values: Window, mask: Window | None, line: Line | None) -> Block:
    def one(point: Shape) -> Block:
        inside = all_hold(target.part(point, ()).margins)
        taken = inside if mask is None else both(inside, element(mask, point))
        return live(
            If(taken, (_add(target.array.buffer, index(target.at(point)), element(values, point), line),))
        )

    return nest("element", values.shape, one)


def _locate(array: Array, indices: Sequence[Expr]) -> tuple[Expr, Expr]:
    """An element's place, and whether it exists."""
    axes = list(zip(indices, array.shape, array.strides, strict=True))
    terms = [i if stride == 1 else i * index(stride) for i, _, stride in axes]
    tests = [(i >= 0) & (i < index(extent)) for i, extent, _ in axes]
    return sum(terms, start=index(array.offset)), all_of(tests)


def _add(buffer: Buffer, at: Expr, value: Expr, line: Line | None) -> Statement:
    if buffer.memory == "output":
        return AtomicAdd(buffer, at, value, line)
    # Scratch is private to the program, and one thread does this.
    return Store(buffer, at, scalar_form("add", (load(buffer, at), value), buffer.dtype), None, line)

"""Builds the loops of code that is written by hand and not scheduled: copies, products, gathers."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from plait.base.sizes import Shape, Size, Symbol, bounds
from plait.base.source import Line
from plait.loops.expr import Buffer, Const, index, select
from plait.loops.ir import Array, Bind, Block, For, If, Kind, Redirect, Statement, Window
from plait.loops.substitute import all_hold, live


def repeat(
    name: str, trips: Size, body: Callable[[Size], Iterable[Statement]], kind: Kind = "serial"
) -> Block:
    """`body(i)` for each `i` below `trips`. The name must differ from those of the loops around it."""
    if trips == 1:
        return tuple(body(0))
    most = bounds(trips)[1]
    var = Symbol(name, 0, int(most) if most < 1 << 62 else None)
    return live(For(var, trips, kind, tuple(body(var.size)))) if most > 0 else ()


def nest(name: str, shape: Shape, body: Callable[[Shape], Iterable[Statement]], point: Shape = ()) -> Block:
    """`body(point)` for each point of `shape`, in C order."""
    if len(point) == len(shape):
        return tuple(body(point))
    return repeat(f"{name}{len(point)}", shape[len(point)], lambda i: nest(name, shape, body, (*point, i)))


def when(margins: Iterable[Size], then: Callable[[], Block], otherwise: Callable[[], Block] = tuple) -> Block:
    """`then()` if no margin is negative. A side that is never taken is not built."""
    if isinstance(condition := all_hold(margins), Const):
        return then() if condition.value else otherwise()
    return (If(condition, then(), otherwise()),)


def redirect(window: Window, margins: list[Size], spare: Array, line: Line | None) -> tuple[Block, Array]:
    """An array that is the window's own memory if no margin is negative, and otherwise is `spare`."""
    inside, name = all_hold(margins), spare.buffer.name
    binds, strides = [], list(spare.strides)
    for axis, (extent, stride) in enumerate(zip(window.shape, window.strides, strict=True)):
        if extent != 1 and stride != strides[axis]:
            symbol = Symbol(f"{name}_stride{axis}", None)
            binds.append(Bind(symbol, select(inside, index(stride), index(strides[axis])), line))
            strides[axis] = symbol.size
    alias = Buffer(f"{name}_at", spare.buffer.dtype, "local")
    choice = Redirect(alias, inside, window.array.buffer, window.offset, spare.buffer, line)
    return (*binds, choice), Array(alias, spare.shape, tuple(strides))

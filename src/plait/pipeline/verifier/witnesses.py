"""The values of the run-time sizes for which a kernel is followed: a long loop, and every short one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from plait.base.sizes import Size, Symbol, applications, bounds, symbols
from plait.loops.evaluate import size_function
from plait.loops.expr import Buffer, Call, Const, Prim, subexpressions
from plait.loops.ir import Kernel, expressions, is_block, walk, windows
from plait.pipeline.verifier.outline import Outline, is_scalar

_SHORT = 12  # loops are tried at every length below this
_ANY_EXTENT = 67
_LONG_EXTENT = 4099  # so that a synchronous loop gets to what was issued by hand, anywhere in a ring
_DATA = Symbol("<data>")


class Witness(NamedTuple):
    """Where a trip count is read from memory, element `k` there is taken to be `data * (k + 1)`."""

    sizes: dict[Symbol, int]
    data: int
    when: str  # for messages


def witnesses(kernel: Kernel, outline: Outline) -> Iterator[Witness]:
    control, horizon = outline.control(), outline.horizon
    deciding = [size for size in kernel.sizes if size in outline.steering]
    if any(isinstance(name, Buffer) for name in outline.counting & outline.from_data):
        deciding.append(_DATA)
    steps = {size: _steps(size, control, outline) for size in deciding}
    usual = dict.fromkeys((*kernel.sizes, _DATA), _LONG_EXTENT if outline.by_hand else _ANY_EXTENT)
    usual |= {s: horizon * steps[s][-1] for s in deciding}
    # Strides so far apart, and so unlike, that no two elements of an array can coincide.
    usual |= {s: 3 ** (k % 4 + 20) + 1009**2 * (k + 1) ** 3 for k, s in enumerate(_strides(kernel))}
    lengths = [*range(min(horizon, _SHORT)), horizon + 1]
    tries = [usual] + [usual | {s: n * step} for s in deciding for step in steps[s] for n in lengths]
    seen = set()
    for values in tries:
        sizes = {size: _allowed(size, values[size]) for size in kernel.sizes}
        if (trips := _trips(outline, sizes) or (*sizes.values(), values[_DATA], -1)) not in seen:
            seen.add(trips)
            shown = [
                f"{size.name.removeprefix('size_')} = {sizes[size]}"
                for size in deciding
                if size in outline.counting & sizes.keys()
            ]
            when = f" when {', '.join(shown)}" if shown and values is not usual else ""
            yield Witness(sizes, values[_DATA], when)


def _steps(size: Symbol, control: list[Size], outline: Outline) -> list[int]:
    """By how much a size may have to grow for one more trip: the constants that it is divided by."""
    found = {1}
    for part in (part for each in control for part in applications(each)):
        if part.op == "//" and isinstance(part.right, int) and size in symbols(part.left):
            found.add(part.right)
    for statement in outline.followed:
        if is_scalar(statement) and outline.clobbers[id(statement)] & outline.counting:
            for expr in subexpressions(*expressions(statement)):
                match expr:
                    case (
                        Prim(name="div", args=(_, Const(value=int(by))))
                        | Call(args=(_, Const(value=int(by))))
                    ):
                        found.add(max(abs(by), 1))
    return sorted(found)


def _strides(kernel: Kernel) -> list[Symbol]:
    layouts = [buffer.layout for buffer in kernel.buffers if buffer.layout]
    layouts += [(w.array.shape, w.array.strides) for s in walk(kernel.body) for w in windows(s)]
    extents, strides = (symbols(*[size for layout in layouts for size in layout[k]]) for k in (0, 1))
    return [size for size in kernel.sizes if size in strides - extents]


def _allowed(size: Symbol, value: int) -> int:
    low, high = bounds(size.size)
    return int(max(low, min(value, high)))


def _trips(outline: Outline, sizes: dict[Symbol, int]) -> tuple[int, ...]:
    """A summary that tells runs apart: the loops' first trip counts. Nothing if it may fail to."""
    names = {size.key: value for size, value in sizes.items()} | {loop.var.key: 0 for loop in outline.loops}
    loops = [loop for loop in outline.loops if id(loop) in outline.asynchronous]
    counted = symbols(*[loop.stop for loop in loops])
    if any(symbol.key not in names for symbol in counted):
        return ()
    most = [1 if is_block(loop.kind) else outline.horizon + 1 for loop in loops]
    trips = [min(max(size_function(loop.stop)(names), 0), n) for loop, n in zip(loops, most, strict=True)]
    tested = outline.steering - counted
    return (*trips, *[value for size, value in sizes.items() if size in tested])

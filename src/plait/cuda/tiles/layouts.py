"""Layouts: which thread holds which element of a tile, and in which of its registers.

A block has a power of two of threads. Each bit of a thread's number takes a step along one axis of the tile,
or none, and so does each digit of a register's number. The element is where all those steps lead. If that is
beyond the tile, the register holds nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from plait.base.sizes import (
    Shape,
    Size,
    Symbol,
    dense_strides,
    divide,
    dot,
    evaluate,
    linear,
    modulo,
    product,
)
from plait.cuda.target import WARP
from plait.loops.expr import Holds, Index, subexpressions
from plait.loops.ir import Block, For, Statement, expressions, walk
from plait.loops.substitute import substitute

Extents: TypeAlias = tuple[int, ...]
LANE_BITS = WARP.bit_length() - 1
_MOST_UNROLLED = 16  # other loops are unrolled only if they index registers
_LEAST_LANES = 8  # side by side along the axis that is contiguous in memory


class Step(NamedTuple):
    axis: int
    length: int


class Digit(NamedTuple):
    extent: int
    step: Step


class Access(NamedTuple):
    """How a loop nest reads a tile: the step that each loop takes through it, from an origin."""

    steps: tuple[Step | None, ...]
    origin: Extents

    def moved(self, step: Step | None) -> Step | None:
        own = step and self.steps[step.axis]
        return step and own and Step(own.axis, own.length * step.length)

    def covers(self, nest: Extents, tile: Extents) -> bool:
        """Whether each axis of the tile is just one of the loops."""
        found = sorted((*step, n) for step, n in zip(self.steps, nest, strict=True) if step)
        return found == [(axis, 1, n) for axis, n in enumerate(tile)] and not any(self.origin)

    def matches(self, nest: Extents, tile: Extents) -> bool:
        """Whether the nest meets each element once."""
        return self.covers(nest, tile) and all(
            step or n == 1 for step, n in zip(self.steps, nest, strict=True)
        )

    def inverse(self) -> Access:
        pairs = sorted((step.axis, axis) for axis, step in enumerate(self.steps) if step)
        return Access(tuple(Step(axis, 1) for _, axis in pairs), (0,) * len(self.steps))


def access_of(flat: Size, loops: Sequence[Symbol], tile: Extents) -> Access | None:
    """The access at a flat index into a packed tile, if it is affine and constant."""
    steps: list[Step | None] = [None] * len(loops)
    origin = []
    for axis, (extent, stride) in enumerate(zip(tile, dense_strides(tile), strict=True)):
        at = modulo(divide(flat, stride), extent) if axis else divide(flat, stride)
        for k, loop in enumerate(loops):
            match linear(at, loop):
                case (0, _):
                    pass
                case (int(slope), at) if slope > 0 and steps[k] is None:
                    steps[k] = Step(axis, slope)
                case _:
                    return None
        if not isinstance(at, int) or at < 0:
            return None
        origin.append(at)
    return Access(tuple(steps), tuple(origin))


@dataclass(frozen=True)
class Layout:
    """`bits` begin with the lowest, and `digits` with the highest."""

    bits: tuple[Step | None, ...]
    digits: tuple[Digit, ...]

    @property
    def registers(self) -> int:
        return math.prod(digit.extent for digit in self.digits)

    def through(self, access: Access) -> Layout:
        """The layout in which a tile serves a nest that has this one."""
        moved = [(extent, access.moved(step)) for extent, step in self.digits]
        return Layout(tuple(map(access.moved, self.bits)), tuple(Digit(n, step) for n, step in moved if step))

    def point(self, rank: int, thread: Size, coordinates: Shape) -> Shape:
        point: list[Size] = [0] * rank
        for first, count, step in runs(self.bits):
            point[step.axis] += thread // (1 << first) % (1 << count) * step.length
        for (_, step), coordinate in zip(self.digits, coordinates, strict=True):
            point[step.axis] += coordinate * step.length
        return tuple(point)

    def ownership(self, thread: Size) -> list[Size]:
        """Of the threads that hold one element, these are not negative in just one."""
        idle = [Step(0, 1 << k) if step is None else None for k, step in enumerate(self.bits)]
        return [-(thread // (1 << first) % (1 << count)) for first, count, _ in runs(idle)]

    def register(self, coordinates: Shape) -> Size:
        return dot(coordinates, dense_strides(tuple(digit.extent for digit in self.digits)))

    def serving(self, nest: Layout, access: Access) -> Callable[[Shape], Size] | None:
        """From a nest's coordinates to the register that it reads, if each thread holds what it needs."""
        if tuple(map(access.moved, nest.bits)) != self.bits:
            return None
        strides = dense_strides(tuple(digit.extent for digit in self.digits))
        longest = sorted(range(len(self.digits)), key=lambda k: -self.digits[k].step.length)
        highest, left = [0] * len(self.digits), list(access.origin)
        for k in longest:
            axis, length = self.digits[k].step
            highest[k], left[axis] = divmod(left[axis], length)
        first = dot(highest, strides)
        weights: list[Size] = []
        for extent, step in nest.digits:
            if (moved := access.moved(step)) is None:
                weights.append(0)
                continue
            fitting = (k for k in longest if self.digits[k].step.axis == moved.axis)
            if (k := next((k for k in fitting if moved.length % self.digits[k].step.length == 0), -1)) < 0:
                return None
            times = moved.length // self.digits[k].step.length
            highest[k] += times * (extent - 1)
            weights.append(times * strides[k])
        if any(left) or any(most >= digit.extent for most, digit in zip(highest, self.digits, strict=True)):
            return None
        return lambda coordinates: first + dot(coordinates, weights)

    def run_along(self, axis: int) -> int:
        """How many neighbours along an axis a warp's lanes hold, in one vector each."""
        length = next((extent for extent, step in self.digits if step == (axis, 1)), 1)
        while (axis, length) in self.bits[:LANE_BITS]:
            length *= 2
        return length

    def variable(self, digit: int, name: str = "r") -> Symbol:
        return Symbol(f"{name}{digit}", 0, self.digits[digit].extent)

    def each(
        self, body: Callable[[Shape], Iterable[Statement]], vector: int | None = None, name: str = "r"
    ) -> Block:
        """`body(coordinates)` for every register. The digit `vector` is left as a variable, with no loop."""
        loops = [self.variable(k, name) for k in range(len(self.digits))]
        block = tuple(body(tuple(loop.size for loop in loops)))
        block, loops = _merged(block, [loop for k, loop in enumerate(loops) if k != vector])
        copies = 1
        for loop in reversed(loops if block else ()):
            copies *= (extent := evaluate(loop.limit or 0, {}))
            block = (For(loop, extent, "unroll" if copies <= _MOST_UNROLLED else "serial", block),)
        return block


def _merged(block: Block, loops: list[Symbol]) -> tuple[Block, list[Symbol]]:
    """Loops that only count through one run of indices become one, as they do for arithmetic on registers."""
    found = subexpressions(*[expr for statement in walk(block) for expr in expressions(statement)])
    indices = {expr.base for expr in found if isinstance(expr, Index | Holds)}
    groups: list[list[Symbol]] = []
    for loop in loops:
        lines = (
            [(linear(at, groups[-1][-1]), linear(at, loop)) for at in indices] if groups else [(None, None)]
        )
        if all(outer and inner and outer[0] == inner[0] * (loop.limit or 0) for outer, inner in lines):
            groups[-1].append(loop)
        else:
            groups.append([loop])
    merged = [Symbol(group[0].name, 0, product(loop.limit or 0 for loop in group)) for group in groups]
    values: dict[Symbol, Size] = {}
    for group, loop in zip(groups, merged, strict=True):
        values |= dict.fromkeys(group[:-1], 0) | {group[-1]: loop.size} if group[1:] else {}
    return substitute(block, values) if values else block, merged


def runs(bits: Sequence[Step | None]) -> list[tuple[int, int, Step]]:
    """Neighbouring bits that count along one axis: the first, how many, and the first one's step."""
    found: list[tuple[int, int, Step]] = []
    for k, step in enumerate(bits):
        if (
            found
            and step
            and (last := found[-1])[0] + last[1] == k
            and step == (last[2].axis, last[2].length << last[1])
        ):
            found[-1] = last[0], last[1] + 1, last[2]
        elif step:
            found.append((k, 1, step))
    return found


class Builder:
    """Makes a layout from the inside out."""

    def __init__(self, shape: Extents, threads: int) -> None:
        self.shape, self.count = shape, threads.bit_length() - 1
        self.covered = [1] * len(shape)
        self.bits: list[Step | None] = []
        self.digits: list[Digit] = []

    def left(self, axis: int) -> int:
        return -(-self.shape[axis] // self.covered[axis])

    def digit(self, axis: int, extent: int) -> None:
        if extent > 1:
            self.digits.insert(0, Digit(extent, Step(axis, self.covered[axis])))
            self.covered[axis] *= extent

    def bit(self, axis: int) -> None:
        self.bits.append(Step(axis, self.covered[axis]))
        self.covered[axis] *= 2

    def take(self, axis: int, most: int) -> bool:
        """Gives an axis up to `most` bits, as far as there are any and it needs them. Says if it took one."""
        before = len(self.bits)
        while len(self.bits) < min(self.count, before + most) and self.left(axis) > 1:
            self.bit(axis)
        return len(self.bits) > before

    def finish(self, order: Iterable[int]) -> Layout:
        """The other bits go to the longest axes, and what is left to registers."""
        order = list(order)
        while order and self.take(max(order, key=self.left), 1):
            pass
        for axis in order:
            self.digit(axis, self.left(axis))
        return Layout((*self.bits, *[None] * (self.count - len(self.bits))), tuple(self.digits))


def blocked(shape: Extents, order: Sequence[int], vector: int, threads: int) -> Layout:
    """For accesses to memory, in which the axes lie in `order`, the contiguous one first."""
    builder = Builder(shape, threads)
    if order:
        elements = math.prod(shape)
        while vector > 1 and (shape[order[0]] % vector or vector * threads > elements):
            vector //= 2
        builder.digit(order[0], vector)
        builder.take(order[0], _LEAST_LANES.bit_length() - 1)
    for axis in order:
        while builder.left(axis) % 2 == 0 and builder.take(axis, 1):
            pass
    return builder.finish(order)

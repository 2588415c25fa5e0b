"""How the block and thread loops of a schedule map onto a one-dimensional launch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import NamedTuple

from plait.base.sizes import Size, at_most, dense_strides, divide, dot, maximum, modulo, product
from plait.cuda.ir import block_symbol, thread_symbol
from plait.graph.ir import Node
from plait.loops.ir import Kind
from plait.schedule.flow import Flow

THREAD_KINDS: tuple[Kind, ...] = ("thread.x", "thread.y", "thread.z")
BLOCK_KINDS: tuple[Kind, ...] = ("block.x", "block.y", "block.z")


class Digit(NamedTuple):
    """One kind's part of the number of a thread or a block."""

    value: Size
    stride: Size
    extent: Size


class Launch:
    """Each kind is as long as its longest loop. One whose loops all have one iteration has no digit."""

    def __init__(self, flow: Flow, kinds: Mapping[Node, list[Kind]]) -> None:
        self.flow = flow
        self.loops: dict[Node, dict[Kind, int]] = {}
        """For each stage, the depth of its outermost loop of each kind. Any other is serial."""
        for node, own in kinds.items():
            axes = flow[node].axes
            loops = [(kind, k) for k, kind in enumerate(own) if "." in kind and axes[k].extent != 1]
            self.loops[node] = dict(reversed(loops))
        self.digits: dict[Kind, Digit] = {}
        extents = {kind: self._extent(kind) for kind in THREAD_KINDS + BLOCK_KINDS}
        self.threads = product(extents[kind] for kind in THREAD_KINDS)
        self.blocks = product(extents[kind] for kind in BLOCK_KINDS)
        self.thread, self.block = thread_symbol(self.threads), block_symbol(self.blocks)
        for family, number in ((THREAD_KINDS, self.thread), (BLOCK_KINDS, self.block)):
            stride: Size = 1
            for kind in (kind for kind in family if extents[kind] != 1):
                index, whole = divide(number.size, stride), stride * extents[kind]
                index = index if whole == number.limit else modulo(index, extents[kind])
                self.digits[kind], stride = Digit(index, stride, extents[kind]), whole

    def _extent(self, kind: Kind) -> Size:
        own = [
            self.flow[node].axes[loops[kind]].extent for node, loops in self.loops.items() if kind in loops
        ]
        longest = reduce(maximum, own) if own else 1
        # With no threads nothing runs, which is right only if no output has elements.
        if isinstance(longest, int) or not all(kind in self.spread(node) for node in self.flow.outputs):
            return maximum(longest, 1)
        return longest

    def spread(self, node: Node) -> dict[Kind, int]:
        """The loops along which a stage's elements differ. Along other kinds, all have the same value."""
        axes = self.flow[node].axes
        return {kind: k for kind, k in self.loops.get(node, {}).items() if not axes[k].reduced}

    def reduced(self, node: Node, family: Iterable[Kind]) -> list[Kind]:
        return [kind for kind in self.repeated(node, family) if kind in self.loops[node]]

    def repeated(self, node: Node, family: Iterable[Kind]) -> list[Kind]:
        """The kinds that a stage lacks or reduces."""
        return [kind for kind in family if kind in self.digits and kind not in self.spread(node)]

    def index(self, kind: Kind) -> Size:
        return self.digits[kind].value if kind in self.digits else 0

    def first(self, kinds: Iterable[Kind]) -> list[Size]:
        """Predicates that leave only the first along each of these kinds."""
        return [-self.index(kind) for kind in kinds]

    def number(self, kinds: Iterable[Kind]) -> tuple[Size, Size]:
        """The digits of these kinds as one number, the first being the fastest, and how many there are."""
        digits = [self.digits[kind] for kind in kinds if kind in self.digits][::-1]
        extents = tuple(digit.extent for digit in digits)
        return dot([digit.value for digit in digits], dense_strides(extents)), product(extents)

    def predicates(self, node: Node, skip_reduced: bool) -> list[Size]:
        """What is negative in the threads that a stage's loops are too short for."""
        found = []
        for kind, depth in (self.spread(node) if skip_reduced else self.loops[node]).items():
            extent = self.flow[node].axes[depth].extent
            if not at_most(self.number([kind])[1], extent):
                found.append(extent - 1 - self.index(kind))
        return found

"""What a block of memory holds now: a value, and the patches that were written over it since.

A read takes only the patches that it meets, so a loop that fills an array row by row stays linear.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from plait.graph.ir import Node
from plait.trace.assumptions import typical
from plait.trace.boxes import Box, contains, fills, volume, whole
from plait.trace.patches import Patch, clipped, patched, sliced

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_FEW = 8  # patches: among more, NumPy finds those that are near a box


class Contents:
    def __init__(self, tracer: Tracer, node: Node) -> None:
        self._tracer, self._base = tracer, node
        self._patches: dict[int, Patch] = {}  # by age
        self._bounds = np.empty((0, len(node.shape), 2), np.int64)  # of every patch so far, by age
        self._written = 0
        self._offer: tuple[Node, list[Node]] | None = None  # the whole value, and the reads that do without

    @property
    def box(self) -> Box:
        return whole(self._tracer.assume.resolve_all(self._base.shape))

    def write(self, box: Box, node: Node) -> None:
        self._offer = None
        if fills(self._tracer.assume, box, self.box):
            self._base, self._patches = node, {}
            return
        for age in self._near(box):
            if contains(self._tracer.assume, box, self._patches[age].box):
                del self._patches[age]
        if self._written == len(self._bounds):
            self._bounds = np.resize(self._bounds, (2 * self._written + _FEW, len(box), 2))
        self._bounds[self._written] = _bounds(box)
        self._patches[self._written] = Patch(box, node)
        self._written += 1

    def read(self, box: Box) -> Node:
        tracer, large = self._tracer, 2 * volume(box) >= volume(self.box)
        parts: list[Patch] = []
        for age in reversed(self._near(box)):
            if part := clipped(tracer, self._patches[age], box):
                parts.insert(0, part)
                if fills(tracer.assume, part.box, box):
                    break
        direct = not parts or (len(parts) == 1 and fills(tracer.assume, parts[0].box, box))
        if large and not direct:
            return sliced(tracer, self._merged(), box)
        node = parts[0].node if direct and parts else patched(tracer, sliced(tracer, self._base, box), parts)
        if not direct:
            self.write(box, node)
        elif large and 0 < len(self._patches) <= _FEW:
            # If another read needs the whole value, as a stencil's does, this one had better use it too.
            self._offer = self._offer or (patched(tracer, self._base, [*self._patches.values()]), [])
            self._offer[1].append(read := sliced(tracer, self._offer[0], box))
            tracer.shortcuts[read] = node
            return read
        return node

    def _merged(self) -> Node:
        node, reads = self._offer or (patched(self._tracer, self._base, [*self._patches.values()]), [])
        for read in reads:
            del self._tracer.shortcuts[read]
        self.write(self.box, node)
        return node

    def _near(self, box: Box) -> list[int]:
        """The ages of the patches that may meet the box, oldest first."""
        if len(self._patches) <= _FEW or not all(isinstance(n, int) for n in self._base.shape):
            return [*self._patches]
        first, (low, high) = next(iter(self._patches)), np.transpose(_bounds(box))
        bounds = self._bounds[first : self._written]
        near = np.flatnonzero(((bounds[..., 0] <= high) & (bounds[..., 1] >= low)).all(1)) + first
        return [age for age in near.tolist() if age in self._patches]


def _bounds(box: Box) -> list[tuple[int, int]]:
    return [(typical(span.start), typical(span.last)) for span in box]

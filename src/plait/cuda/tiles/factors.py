"""What the two forms of a product share: where its factors and its result are."""

from __future__ import annotations

from typing import NamedTuple

from plait.base.sizes import Shape, Size
from plait.loops.expr import Buffer, Expr, index, load
from plait.loops.ir import Window
from plait.loops.substitute import all_hold, fold

ROWS, COLUMNS = 0, 1  # the axes of a result
DEPTH = 1  # the summed axis of `a`, and of `b` transposed


class Shared(NamedTuple):
    """A factor in shared memory, with the summed axis last. `window` only says how it lies in `buffer`."""

    buffer: Buffer
    window: Window

    def element(self, point: Shape) -> Expr:
        """Zero beyond the edges."""
        inside = all_hold(n - 1 - at for at, n in zip(point, self.window.shape, strict=True))
        return fold(load(self.buffer, index(self.window.at(point)), inside))

    def stride(self, axis: int) -> Size:
        return self.window.strides[axis]

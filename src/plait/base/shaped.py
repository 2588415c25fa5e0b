"""What follows from an array's shape and dtype."""

from __future__ import annotations

import math
from typing import Any


class Shaped:
    """For a class that has a `shape` and a `dtype`."""

    __slots__ = ()

    @property
    def ndim(self: Any) -> int:
        return len(self.shape)

    @property
    def size(self: Any) -> int:
        return int(math.prod(self.shape))

    @property
    def itemsize(self: Any) -> int:
        return int(self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

"""What is known of a value's range from how it was made."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

import numpy as np

from plait.base.dtypes import BOOL, FLOATS
from plait.base.sizes import Shape, product
from plait.graph.ir import (
    Broadcast,
    Cast,
    Constant,
    Gather,
    Map,
    Node,
    Reduce,
    Reshape,
    SizeValue,
    Slice,
    Transpose,
)


def kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(1 if k in axes else n for k, n in enumerate(shape))


def is_along(result: Node, x: Node, axes: tuple[int, ...]) -> bool:
    """Whether the result of a reduction broadcasts against the very elements of `x` that it came from."""
    return (1,) * (len(x.shape) - len(result.shape)) + result.shape == kept_shape(x.shape, axes)


def shifted_axes(node: Node) -> tuple[int, ...] | None:
    """The axes, if it is `x - x.max(axes)`: NaN aside, that is at most 0, and 0 somewhere along them."""
    if node.op != Map("subtract"):
        return None
    x, centre = node.args
    top = centre.args[0] if isinstance(centre.op, Reshape) else centre
    if isinstance(top.op, Reduce) and top.op.name == "max" and top.args == (x,):
        return top.op.axes if is_along(centre, x, top.op.axes) and node.shape == x.shape else None
    return None


_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
}
"""Operations whose extremes are at the extremes of their operands."""


def integer_range(node: Node, depth: int = 8) -> tuple[int, int]:
    """Bounds on the elements of an integer or a bool, from the last `depth` operations that made it."""
    least, most = (0, 1) if node.dtype == BOOL else (np.iinfo(node.dtype).min, np.iinfo(node.dtype).max)
    found = _made_range(node, depth) if depth and node.dtype != BOOL else None
    return found if found and least <= found[0] and found[1] <= most else (least, most)


def _made_range(node: Node, depth: int) -> tuple[int, int] | None:
    """As if nothing wrapped."""

    def of(arg: Node) -> tuple[int, int]:
        return integer_range(arg, depth - 1)

    match node.op, node.args:
        case Constant(int()) as constant, ():
            return (int(constant.value(node.dtype)),) * 2
        case SizeValue(int(size)), ():
            return size, size
        case Reduce("argmax" | "argmin", axes), (arg,):
            count = product(arg.shape[axis] for axis in axes)
            return (0, count - 1) if isinstance(count, int) else None
        case Cast() | Broadcast() | Reshape() | Transpose() | Slice() | Gather(), (arg, *_):
            return None if arg.dtype in FLOATS else of(arg)
        case Map("where"), (_, a, b):
            ends = (*of(a), *of(b))
            return min(ends), max(ends)
        case Map("clip"), (x, low, high):
            first, last = (min(max(a, b), c) for a, b, c in zip(of(x), of(low), of(high), strict=True))
            return first, last
        case Map("remainder"), (_, divisor) if (span := of(divisor))[0] > 0:
            return 0, span[1] - 1
        case Map("bitwise_and"), args if tops := [high for low, high in map(of, args) if low >= 0]:
            return 0, min(tops)
        case Map(name), (a, b) if name in _ARITHMETIC:
            corners = [_ARITHMETIC[name](*pair) for pair in itertools.product(of(a), of(b))]
            return min(corners), max(corners)
    return None

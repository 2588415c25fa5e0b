"""What is known of a value's range from how it was made."""

from __future__ import annotations

from plait.base.sizes import Shape
from plait.graph.ir import Map, Node, Reduce, Reshape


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

"""Finds the masks that only compare indices with sizes, as in `i + pl.arange(n) < length`.

Such a mask is true throughout on most tiles. One scalar test tells, and then it is not even computed.
"""

from __future__ import annotations

from plait.base.dtypes import I64
from plait.base.sizes import Size, at_most, bounds
from plait.graph.ir import Map, Node, View
from plait.tiles import ir

_FAR = 1 << 61  # within this, neither an element nor a difference of two can wrap
_DEEPEST = 16  # these values are computed again for each use, so they must stay small
_COMPARISONS = {"less": (1, 1), "less_equal": (1, 0), "greater": (-1, 1), "greater_equal": (-1, 0)}


class Ranges:
    """`spans` has bounds on integers. A mask in `margins` is true throughout if none of its is negative."""

    def __init__(self) -> None:
        self.spans: dict[Node, tuple[Size, Size]] = {}
        self.margins: dict[Node, list[Size]] = {}
        self.depths: dict[Node, int] = {}

    def note(self, step: Node | ir.Arange) -> bool:
        """Whether anything is known of the step's value. Its arguments have been noted."""
        node = step.result if isinstance(step, ir.Arange) else step
        depth = 1 + max([self.depths.get(arg, _DEEPEST) for arg in node.args], default=0)
        if depth > _DEEPEST:
            return False
        span = (0, node.shape[0] - 1) if isinstance(step, ir.Arange) else self._span(node)
        if span is not None and all(abs(end) <= _FAR for side in span for end in bounds(side)):
            self.spans[node] = span
        elif (margins := self._margins(node)) is not None:
            self.margins[node] = [margin for margin in dict.fromkeys(margins) if not at_most(0, margin)]
        else:
            return False
        self.depths[node] = depth
        return True

    def _span(self, node: Node) -> tuple[Size, Size] | None:
        if node.dtype != I64 or not all(arg in self.spans for arg in node.args):
            return None
        if (size := ir.as_size(node)) is not None:
            return size, size
        spans = [self.spans[arg] for arg in node.args]
        if isinstance(node.op, View):
            return spans[0]
        match node.op, spans:
            case Map("add"), [(a, b), (c, d)]:
                return a + c, b + d
            case Map("subtract"), [(a, b), (c, d)]:
                return a - d, b - c
            case Map("multiply"), [first, second]:
                for (low, high), (factor, same) in ((first, second), (second, first)):
                    if factor == same and at_most(0, factor):
                        return low * factor, high * factor
        return None

    def _margins(self, node: Node) -> list[Size] | None:
        if isinstance(node.op, View) or node.op in (Map("logical_and"), Map("bitwise_and")):
            known = all(arg in self.margins for arg in node.args)
            return [margin for arg in node.args for margin in self.margins[arg]] if known else None
        if isinstance(node.op, Map) and node.op.name in _COMPARISONS and self.spans.keys() >= set(node.args):
            direction, gap = _COMPARISONS[node.op.name]
            smaller, larger = node.args[::direction]
            return [self.spans[larger][0] - self.spans[smaller][1] - gap]
        return None

"""Boxes: the elements of an array that slicing can reach, as evenly spaced indices along each axis."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

from plait.base.sizes import Shape, Size, cdiv, product
from plait.trace.assumptions import Assumptions, typical


class Span(NamedTuple):
    """`length` indices, at least one, from `start` upwards."""

    start: Size
    length: Size
    step: int = 1

    @staticmethod
    def of(start: Size, length: Size, step: int) -> Span:
        """The indices of a slice, whose step may be negative."""
        return Span(start + (length - 1) * min(step, 0), length, 1 if length == 1 else abs(step))

    @property
    def last(self) -> Size:
        return self.start + (self.length - 1) * self.step


Box: TypeAlias = tuple[Span, ...]


def whole(shape: Shape) -> Box:
    return tuple(Span(0, extent) for extent in shape)


def lengths(box: Box) -> Shape:
    return tuple(span.length for span in box)


def volume(box: Box) -> int:
    return typical(product(lengths(box)))


def common(assume: Assumptions, a: Box, b: Box) -> Box | None:
    """The elements that lie in both, if there are any."""
    spans = []
    for pair in zip(a, b, strict=True):
        if (span := _common(assume, *pair)) is None:
            return None
        spans.append(span)
    return tuple(spans)


def _common(assume: Assumptions, a: Span, b: Span) -> Span | None:
    if a == b:
        return a
    last = a.last if assume.at_most(a.last, b.last) else b.last
    divisor, step = math.gcd(a.step, b.step), math.lcm(a.step, b.step)
    if (gap := settled(assume, (b.start - a.start) % b.step)) % divisor:
        return None
    period = b.step // divisor
    first = a.start + a.step * (gap // divisor * pow(a.step // divisor, -1, period) % period)
    if not assume.at_most(b.start, first):
        first += cdiv(b.start - first, step) * step
    return Span.of(first, (last - first) // step + 1, step) if assume.at_most(first, last) else None


def settled(assume: Assumptions, remainder: Size) -> int:
    """Its value for typical sizes, which the trace then takes for granted."""
    value = typical(remainder := assume.resolve(remainder))
    assume.equate(remainder, value)
    return value


def equal(assume: Assumptions, a: Size, b: Size) -> bool:
    """Whether they are for typical sizes. If so, the trace takes that for granted."""
    return a == b or (typical(assume.resolve(a - b)) == 0 and assume.equate(a, b))


def fills(assume: Assumptions, inner: Box, outer: Box) -> bool:
    """Whether a box is all of one that it lies in."""
    return all(equal(assume, a.length, b.length) for a, b in zip(inner, outer, strict=True))


def within(inner: Box, outer: Box) -> Box:
    """Where `inner` lies in an array that holds just the elements of `outer`."""
    return tuple(
        Span.of((a.start - b.start) // b.step, a.length, a.step // b.step)
        for a, b in zip(inner, outer, strict=True)
    )


def contains(assume: Assumptions, outer: Box, inner: Box) -> bool:
    return (both := common(assume, inner, outer)) is not None and fills(assume, both, inner)


def hull(assume: Assumptions, a: Box, b: Box) -> Box:
    """The least box without gaps that holds both."""
    spans = []
    for x, y in zip(a, b, strict=True):
        start = x.start if assume.at_most(x.start, y.start) else y.start
        spans.append(Span(start, (y.last if assume.at_most(x.last, y.last) else x.last) - start + 1))
    return tuple(spans)

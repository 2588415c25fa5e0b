"""An array with new values in some boxes, written as slices, concatenations and selects."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from plait.base.dtypes import BOOL, DType
from plait.base.sizes import Shape, Size
from plait.graph import ir
from plait.graph.ir import Node
from plait.trace.assumptions import typical
from plait.trace.boxes import Box, Span, common, equal, fills, lengths, settled, volume, whole, within

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


class Patch(NamedTuple):
    box: Box
    node: Node


def sliced(tracer: Tracer, node: Node, box: Box) -> Node:
    if box == whole(node.shape):
        return node
    op = ir.Slice(tuple(span.start for span in box), tuple(span.step for span in box))
    return tracer.emit(op, (node,), lengths(box), node.dtype)


def reshaped(tracer: Tracer, node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else tracer.emit(ir.Reshape(), (node,), shape, node.dtype)


def transposed(tracer: Tracer, node: Node, order: tuple[int, ...]) -> Node:
    if order == tuple(range(len(order))):
        return node
    return tracer.emit(ir.Transpose(order), (node,), tuple(node.shape[k] for k in order), node.dtype)


def clipped(tracer: Tracer, patch: Patch, box: Box) -> Patch | None:
    """The part of a patch that lies in `box`, placed within that box."""
    if (both := common(tracer.assume, patch.box, box)) is None:
        return None
    return Patch(within(both, box), sliced(tracer, patch.node, within(both, patch.box)))


def patched(tracer: Tracer, base: Node, patches: Sequence[Patch]) -> Node:
    """`base` under the patches, of which later ones lie on top."""
    source = base
    while isinstance(source.op, ir.View):
        source = source.args[0]
    if not patches or not source.args or 2 * sum(volume(p.box) for p in patches) >= volume(whole(base.shape)):
        return _tiled(tracer, base, patches)

    # Each slice of a computed value would be computed by code of its own.
    def filled(value: bool, shape: Shape, dtype: DType) -> Node:
        return tracer.emit(ir.Broadcast(), (tracer.node(value, dtype),), shape, dtype)

    marks = [Patch(patch.box, filled(True, patch.node.shape, BOOL)) for patch in patches]
    mask = _tiled(tracer, filled(False, base.shape, BOOL), marks)
    new = _tiled(tracer, filled(False, base.shape, base.dtype), patches)
    return tracer.emit(ir.Map("where"), (mask, new, base), base.shape, base.dtype)


def _tiled(tracer: Tracer, base: Node, patches: Sequence[Patch]) -> Node:
    assume = tracer.assume
    shape = assume.resolve_all(base.shape)
    for k in reversed(range(len(patches))):
        if fills(assume, patches[k].box, whole(shape)):
            base, patches = patches[k].node, patches[k + 1 :]
            break
    if not patches:
        return base
    axis = next(
        k
        for k, extent in enumerate(shape)
        if any(not equal(assume, p.box[k].length, extent) for p in patches)
    )
    spans, extent = [patch.box[axis] for patch in patches], shape[axis]
    if (step := max(span.step for span in spans)) == 1:
        return _cut(tracer, base, patches, axis, [n for span in spans for n in (span.start, span.last + 1)])
    if any(span.step != step and not equal(assume, span.length, extent) for span in spans):
        half = len(patches) // 2
        return _tiled(tracer, _tiled(tracer, base, patches[:half]), patches[half:])
    if rest := settled(assume, extent % step):
        return _cut(tracer, base, patches, axis, [extent - rest])

    # With the axis folded into rows of `step`, each patch is a column, or all columns.
    def folded(patch: Patch) -> Patch:
        span = patch.box[axis]
        parts = whole((extent // step, step))
        if span.step == step:
            parts = Span(span.start // step, span.length), Span(settled(assume, span.start % step), 1)
        box = (*patch.box[:axis], *parts, *patch.box[axis + 1 :])
        return Patch(box, reshaped(tracer, patch.node, lengths(box)))

    below = folded(Patch(whole(shape), base)).node
    return reshaped(tracer, _tiled(tracer, below, [folded(patch) for patch in patches]), shape)


def _cut(tracer: Tracer, base: Node, patches: Sequence[Patch], axis: int, places: list[Size]) -> Node:
    shape = tracer.assume.resolve_all(base.shape)
    distinct: dict[int, Size] = {}
    for place in tracer.assume.resolve_all((0, shape[axis], *places)):
        tracer.assume.equate(distinct.setdefault(typical(place), place), place)
    cuts = [distinct[place] for place in sorted(distinct)]
    for low, high in pairwise(cuts):
        tracer.assume.at_most(low + 1, high)
    bounds = [(typical(patch.box[axis].start), typical(patch.box[axis].last)) for patch in patches]
    pieces = []
    for low, high in pairwise(cuts):
        box = (*whole(shape[:axis]), Span(low, high - low), *whole(shape[axis + 1 :]))
        start, stop = typical(low), typical(high)
        near = [p for p, (first, last) in zip(patches, bounds, strict=True) if first < stop and last >= start]
        parts = [part for patch in near if (part := clipped(tracer, patch, box))]
        pieces.append(_tiled(tracer, sliced(tracer, base, box), parts))
    return tracer.emit(ir.Concat(axis), tuple(pieces), shape, base.dtype)

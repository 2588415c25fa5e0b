"""The primitives that change a stage's axes. Axis numbers here are in range and not negative."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count

from plait.base.errors import ScheduleError
from plait.base.sizes import Size
from plait.graph.ir import Node
from plait.loops.ir import Kind
from plait.schedule import axes
from plait.schedule.axes import Axis, Dim
from plait.schedule.flow import Flow

MAX_LANES = 1024
MAX_STEPS = 80  # splits and merges, one upon another. Merging the axes of an array can take 63.
MAX_PATHS = 128  # to the dimensions. Merging the parts of a split doubles them, and the size of every index.
MAX_TILE = 1 << 30
"""Buffers are padded to whole tiles. With larger ones, their sizes and indices could overflow 64 bits."""


def _pins(flow: Flow, node: Node) -> Iterator[tuple[Node, int, int]]:
    """The stages whose store and compute-with positions count in this one's axes."""
    for sibling in flow[node].siblings:
        nest = flow[sibling]
        yield sibling, nest.store, nest.compute_with
        for producer in flow.producers(sibling) if nest.has_loops else ():
            yield producer, flow[producer].store, flow[producer].compute_with


def _is_tangled(origin: axes.Origin) -> bool:
    level = [origin]
    for _ in range(MAX_STEPS + 1):
        level = [source for each in level for source in axes.sources(each)]
        if not 0 < len(level) <= MAX_PATHS:
            break
    return bool(level)


def set_axes(flow: Flow, node: Node, new: Sequence[Axis]) -> None:
    old = flow[node].axes
    first = next(
        (k for k, (a, b) in enumerate(zip(old, new, strict=False)) if a.origin != b.origin), len(old)
    )
    for holder, store, position in _pins(flow, node):
        if first < position:
            which = "store" if first < store else "compute-with"
            raise flow.error(
                node,
                f"axis {first} is left of the {which} position {store if first < store else position} "
                f"of {flow.describe(holder)}",
                "Transform the axes before setting positions.",
            )
    if any(_is_tangled(axis.origin) for axis in new[first:]):
        problem = f"axis {first} would come of too many splits and merges"
        raise flow.error(node, problem, "Start a new Schedule, and make each loop in a few steps.")
    if (tile := math.prod(axes.least_extent(axis.origin) for axis in new)) > MAX_TILE:
        problem = f"with axis {first} split so, its factors make a tile of {tile:,} elements"
        raise flow.error(node, f"{problem}, and the most is {MAX_TILE:,}")
    flow.update(node, axes=tuple(new))


def _serial(flow: Flow, node: Node, number: int) -> Axis:
    axis = flow[node].axes[number]
    if axis.kind != "serial":
        raise flow.error(
            node, f"axis {number} is already {axis.kind}", "Split and merge before parallelizing."
        )
    return axis


def split(flow: Flow, node: Node, number: int, factor: Size, *, inner: bool, fixed: bool) -> None:
    old, axis = flow[node].axes, _serial(flow, node, number)
    parts = [Axis(part, axis.reduced) for part in axes.split(axis.origin, factor, inner=inner, fixed=fixed)]
    set_axes(flow, node, [*old[:number], *parts, *old[number + 1 :]])


def pad(flow: Flow, node: Node, number: int, extent: int) -> None:
    old, axis = flow[node].axes, _serial(flow, node, number)
    set_axes(
        flow, node, [*old[:number], Axis(axes.pad(axis.origin, extent), axis.reduced), *old[number + 1 :]]
    )


def merge(flow: Flow, node: Node, number: int) -> None:
    old = flow[node].axes
    if number + 1 == len(old):
        raise flow.error(node, f"axis {number} is the last, so there is none to merge it with")
    outer, inner = _serial(flow, node, number), _serial(flow, node, number + 1)
    if outer.reduced != inner.reduced:
        raise flow.error(node, f"only one of axis {number} and axis {number + 1} is reduced")
    merged = Axis(axes.merge(outer.origin, inner.origin), outer.reduced)
    set_axes(flow, node, [*old[:number], merged, *old[number + 2 :]])


def parallelize(flow: Flow, node: Node, number: int, kind: Kind) -> None:
    old = flow[node].axes
    extent = old[number].extent
    if kind not in ("serial", "unroll", "unswitch"):
        for k, other in enumerate(old):
            if k != number and other.kind == kind:
                raise flow.error(node, f"axis {number} cannot be {kind}: axis {k} already is")
    if kind == "vector":
        if not (isinstance(extent, int) and extent <= MAX_LANES):
            problem = f"vector axis {number} has extent {extent}, not a constant of at most {MAX_LANES}"
            raise flow.error(node, problem, "Split it first.")
        for holder, store, position in _pins(flow, node):
            if store < position and number < position:
                problem = f"axis {number} is left of the compute-with position {position}"
                raise flow.error(node, f"{problem} of {flow.describe(holder)}, so it cannot be a vector")
    flow.update(node, axes=(*old[:number], replace(old[number], kind=kind), *old[number + 1 :]))


def replay(
    flow: Flow, reference: Node, node: Node, dims: dict[Dim, Dim], position: int | None = None
) -> None:
    """Give `node` the axes of `reference`, or its first `position`. Axes that stay keep their kinds."""
    nest = flow[node]
    wanted = flow[reference].axes[:position]
    new = axes.replay(wanted, dims, nest.base)
    if position is not None and [a.origin for a in new[:position]] == [
        a.origin for a in nest.axes[:position]
    ]:
        return
    kept = {axis.origin: axis for axis in nest.axes}
    set_axes(flow, node, [kept.get(axis.origin, axis) for axis in new])


def connected(flow: Flow, reference: Node) -> Iterator[tuple[Node, dict[Dim, Dim]]]:
    """Every other stage connected to `reference`, with the dimensions that correspond to the reference's.

    Each is reached by the path that keeps most dimensions: one through a reduction loses some.
    """
    links: dict[Node, list[tuple[Node, dict[Dim, Dim]]]] = {node: [] for node in flow.nests}
    for node, nest in flow.nests.items():
        links[node] += [(sibling, {dim: dim for dim in nest.dims}) for sibling in nest.siblings]
        for read in flow.direct_reads(node):
            pairs = flow.corresponding(node, read)
            links[node].append((read.node, pairs))
            links[read.node].append((node, {theirs: ours for ours, theirs in pairs.items()}))
    tie = count()
    queue = [(0, next(tie), reference, {dim: dim for dim in flow[reference].dims})]
    seen: set[Node] = set()
    while queue:
        _, _, node, dims = heapq.heappop(queue)
        if node not in seen:
            seen.add(node)
            if node not in flow[reference].siblings:
                yield node, dims
            for other, pairs in links[node]:
                onward = {start: pairs[dim] for start, dim in dims.items() if dim in pairs}
                heapq.heappush(queue, (-len(onward), next(tie), other, onward))


def transform_like(flow: Flow, reference: Node) -> None:
    for node, dims in connected(flow, reference):
        if dims:
            with suppress(ScheduleError):
                replay(flow, reference, node, dims)


def parallelize_like(flow: Flow, reference: Node) -> None:
    for node, dims in connected(flow, reference):
        kinds = {axes.translate(axis.origin, dims): axis.kind for axis in flow[reference].axes}
        changes = [(k, kinds[axis.origin]) for k, axis in enumerate(flow[node].axes) if axis.origin in kinds]
        with suppress(ScheduleError), flow.transaction():
            for number, _ in changes:
                parallelize(flow, node, number, "serial")
            for number, kind in changes:
                parallelize(flow, node, number, kind)

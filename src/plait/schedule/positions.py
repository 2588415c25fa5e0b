"""The primitives that move a stage into its consumers' loops, and the rules that limit them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations

from plait.base.dag import postorder
from plait.base.errors import ScheduleError
from plait.graph.ir import Node
from plait.schedule import transforms
from plait.schedule.flow import Flow
from plait.schedule.sorting import sort_stages


def _obstacles(flow: Flow, node: Node) -> Iterator[tuple[int, str]]:
    """Each axis whose loop the stage cannot share with all its consumers, and why."""
    nest = flow[node]
    yield nest.first_reduced, "is reduced"
    for sibling in nest.siblings:
        for consumer in flow.consumers(sibling):
            name = flow.describe(consumer)
            yield flow.matching(sibling, consumer), f"matches no axis of its consumer {name} in that place"
            for k, (ours, theirs) in enumerate(zip(nest.axes, flow[consumer].axes, strict=False)):
                if ours.kind != theirs.kind and "serial" not in (ours.kind, theirs.kind):
                    yield k, f"is {ours.kind}, but {theirs.kind} in its consumer {name}"


def _limit(flow: Flow, node: Node, position: int, best_effort: bool, extra: list[tuple[int, str]]) -> int:
    limit, why = min([*_obstacles(flow, node), *extra], key=lambda obstacle: obstacle[0])
    if position > limit and not best_effort:
        remedy = f"The highest position is {limit}; best_effort=True takes that."
        raise flow.error(node, f"position {position} is too high: axis {limit} {why}", remedy)
    return min(position, limit)


def _stops(flow: Flow, node: Node, kinds: tuple[str, ...]) -> list[tuple[int, str]]:
    """The axes of these kinds, in the stage and in the consumers of its siblings."""
    consumers = [consumer for sibling in flow[node].siblings for consumer in flow.consumers(sibling)]
    return [
        (k, f"is {axis.kind} in {flow.describe(stage)}")
        for stage in (node, *consumers)
        for k, axis in enumerate(flow[stage].axes)
        if axis.kind in kinds
    ]


def _persistence(flow: Flow, node: Node, position: int) -> list[tuple[int, str]]:
    """The first axis along which one consumer leads to a reduction, and another to a use of its result."""
    consumers = flow.consumers(node)
    for k in range(flow[node].store, position) if len(consumers) > 1 else ():

        def along(stage: Node, k: int = k) -> list[Node]:
            return [consumer for consumer in flow.consumers(stage) if flow.matching(stage, consumer) > k]

        for first, second in permutations([set(postorder([consumer], along)) for consumer in consumers], 2):
            for stage in (s for s in flow.stages() if s in first - second and flow[s].first_reduced == k):
                if second.intersection(postorder(flow.consumers(stage), flow.consumers)):
                    return [
                        (k, f"is persistent: {flow.describe(stage)} reduces it, and it is needed afterwards")
                    ]
    return []


def check(flow: Flow) -> None:
    """Raise unless all positions are still legal, after a change in who reads whom."""
    placed = [node for node, nest in flow.nests.items() if nest.compute_with]
    for node in placed:
        nest = flow[node]
        if nest.compute_with > nest.store and not any(map(flow.consumers, nest.siblings)):
            raise flow.error(node, "it would have no consumer left to be computed with", "Clear that first.")
        stops = _stops(flow, node, ("vector",)) if nest.compute_with > nest.store else []
        limit, why = min([*_obstacles(flow, node), *stops], key=lambda obstacle: obstacle[0])
        if limit < nest.compute_with:
            raise flow.error(
                node,
                f"it could not stay at position {nest.compute_with}, because then axis {limit} {why}",
                "Add and remove stages before setting positions.",
            )
    if placed:
        sort_stages(flow, compute_with=False)


def inline_at(flow: Flow, node: Node, position: int, best_effort: bool) -> None:
    nest = flow[node]
    if not nest.has_loops:
        return
    highest = _limit(flow, node, position, best_effort, [])
    for place in range(
        _limit(flow, node, highest, best_effort, _persistence(flow, node, highest)), nest.store, -1
    ):
        try:
            with flow.transaction():
                flow.update(node, store=place, compute_with=max(place, nest.compute_with))
                sort_stages(flow, compute_with=False)
            return
        except ScheduleError as cycle:
            if not best_effort:
                raise flow.error(
                    node,
                    f"axis {place - 1} is persistent, so it cannot be stored inside it\n{cycle.problem}",
                    "Inline it further out, and interleave it with compute_with.",
                ) from None


def inline_most(flow: Flow) -> None:
    for node in reversed(flow.stages()):
        inline_at(flow, node, len(flow[node].axes), best_effort=True)


def compute_at(flow: Flow, node: Node, consumer: Node, position: int) -> None:
    """Inline `node`, and every stage on the way from it to `consumer`, in that one's first loops."""
    between = {node}
    for stage in flow.stages():
        if between.intersection(flow.producers(stage)):
            between.add(stage)
    if consumer is node or consumer not in between:
        raise flow.error(node, f"{flow.describe(consumer)} is not one of its consumers")
    if not flow[node].has_loops:
        return
    path = [consumer]
    for stage in path:
        for read in flow.reads(stage):
            if read.node in between and read.node not in path:
                transforms.replay(flow, stage, read.node, flow.corresponding(stage, read), position)
                path.append(read.node)
    for stage in path[1:]:
        if position > len(flow[stage].axes):
            raise flow.error(stage, f"it has no axis {len(flow[stage].axes)} to share with its consumer")
        inline_at(flow, stage, position, best_effort=False)


def compute_with(flow: Flow, node: Node, position: int, best_effort: bool) -> None:
    nest = flow[node]
    if not nest.has_loops:
        return
    if not any(map(flow.consumers, nest.siblings)):
        raise flow.error(node, "it has no consumer to be computed with")
    if nest.versions > 1:
        raise flow.error(node, "it cannot have both compute_with and circular_buffer")
    if position < nest.store:
        raise flow.error(node, f"position {position} is below its store position {nest.store}")
    extra = _stops(flow, node, ("vector", "unroll") if best_effort else ("vector",))
    if (
        position > nest.compute_with
        and (place := _limit(flow, node, position, best_effort, extra)) > nest.compute_with
    ):
        flow.update(node, compute_with=place, best_effort=best_effort)

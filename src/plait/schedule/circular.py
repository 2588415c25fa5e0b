"""`circular_buffer`: a stage runs some iterations ahead of its consumers, by the pipelining transform."""

from __future__ import annotations

from copy import copy

from plait.base.dag import postorder
from plait.graph.ir import Node
from plait.loops.ir import Kind
from plait.pipeline.units import MOST_STAGES
from plait.schedule.flow import Flow
from plait.schedule.sorting import Loop, Tree

_SEQUENTIAL: tuple[Kind, ...] = ("serial", "unroll", "unswitch")


def circular_buffer(flow: Flow, node: Node, versions: int) -> None:
    nest = flow[node]
    if not 1 <= versions <= MOST_STAGES:
        raise flow.error(node, f"a circular buffer has 1 to {MOST_STAGES} versions, not {versions}")
    if versions > 1:
        if not nest.has_loops:
            raise flow.error(node, "it has no buffer that could be circular", "Use cache_after.")
        if any(sibling in flow.outputs for sibling in nest.siblings):
            raise flow.error(node, "an output cannot be a circular buffer", "Use cache_before.")
        if nest.compute_with > nest.store:
            raise flow.error(node, "it cannot have both compute_with and circular_buffer")
        if not nest.store:
            raise flow.error(
                node,
                "it is stored whole, so there is no loop whose iterations could have versions of it",
                "Inline it first, with inline_at or compute_at.",
            )
    flow.update(node, versions=versions)


def settle(flow: Flow, kinds: dict[Node, list[Kind]]) -> Flow:
    """The flow with each circular stage stored just inside the loop that is pipelined for it.

    That is the innermost sequential one left of its store position, and outside any vector.
    """
    settled = copy(flow)
    settled.nests = dict(flow.nests)
    for node in flow.stages():
        if (nest := flow[node]).versions > 1:
            around = kinds[node][: nest.store]
            around = around[: around.index("vector")] if "vector" in around else around
            loops = [k for k, kind in enumerate(around) if kind in _SEQUENTIAL]
            if not loops:
                raise flow.error(
                    node,
                    f"a circular buffer needs a serial axis left of its store position {nest.store}",
                    "Split the axis, and parallelize only the outer part.",
                )
            if loops := [k for k in loops if nest.axes[k].extent != 1]:
                settled.update(node, store=loops[-1] + 1, compute_with=loops[-1] + 1)
            else:
                settled.update(node, versions=1)
    return settled


def versions_of(flow: Flow, tree: Tree, depth: int) -> dict[Loop | Node, int]:
    """The items of a loop's body that run ahead, each with one more than the iterations that it leads by."""
    members = {item: item.stages if isinstance(item, Loop) else (item,) for item in tree}
    own = {n: flow[n].versions for each in members.values() for n in each if flow[n].store == depth}
    found: dict[Loop | Node, int] = {}
    for item, stages in members.items():
        for node in (node for node in stages if own.get(node, 1) > 1):
            for other in stages:
                if other in flow.outputs or min(flow[other].store, flow[other].first_reduced) < depth:
                    raise flow.error(
                        node,
                        f"it shares the loop over axis {depth} with {flow.describe(other)}, "
                        "which cannot run ahead with it",
                        "Inline its producers no further than itself.",
                    )
            # It must be ready for whatever runs ahead and needs it.
            found[item] = max(own.get(user, 1) for user in postorder(stages, flow.consumers))
    return found

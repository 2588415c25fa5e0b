"""The primitives that add and remove stages."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import zip_longest

from plait.base.dag import postorder
from plait.base.errors import ScheduleError
from plait.graph.indexing import Element, dimension_symbols
from plait.graph.ir import Cast, Input, Node, Reduce
from plait.schedule import axes, positions
from plait.schedule.flow import Flow, Nest
from plait.schedule.sorting import sort_stages


def _fresh(flow: Flow, node: Node, suffix: str) -> tuple[Node, str]:
    taken = {nest.name for nest in flow.nests.values()}
    stem = f"{flow[node].name}_{suffix}"
    name = next(name for k in range(len(taken) + 1) if (name := f"{stem}{k or ''}") not in taken)
    return replace(node), name


def _insert(flow: Flow, changes: dict[Node, list[tuple[Node, Nest]]]) -> None:
    """Put in the place of each key's nest the listed ones, and keep the order written."""
    nests: dict[Node, Nest] = {}
    for node, nest in flow.nests.items():
        nests.update(changes.get(node, [(node, nest)]))
    flow.rewire(nests)


def _copy_of(flow: Flow, source: Node, node: Node) -> None:
    """Give the copy `node` the loops that its source has, apart from the reduced ones."""
    point = tuple(symbol.size for symbol in dimension_symbols(node.shape))
    dims = {theirs: ours for ours, theirs in flow.corresponding(node, Element(source, point)).items()}
    kinds = {axes.translate(axis.origin, dims): axis.kind for axis in flow[source].axes}
    replayed = axes.replay(flow[source].axes, dims, flow[node].base)
    flow.update(node, axes=tuple(replace(axis, kind=kinds.get(axis.origin, "serial")) for axis in replayed))


def _refuse_partial(flow: Flow, node: Node) -> None:
    if flow[node].partial:
        raise flow.error(node, "it holds an unfinished reduction, which cannot be cached")


def cache_after(flow: Flow, node: Node, consumers: Collection[Node] | None = None) -> Node:
    _refuse_partial(flow, node)
    users = {user for user, nest in flow.nests.items() if node in nest.args}
    if consumers is not None:
        for other in (consumer for consumer in consumers if consumer not in users):
            raise flow.error(node, f"it is not an operand of {flow.describe(other)}")
        users &= {sibling for consumer in consumers for sibling in flow[consumer].siblings}
    if not users:
        raise flow.error(node, "it has no consumer to read a cache", "Use cache_before.")
    cache, name = _fresh(flow, node, "cache")
    if isinstance(node.op, Input):  # whose own line is only that of some call
        cache = replace(cache, line=next(user.line for user in flow.nests if user in users))
    changes = {
        user: [(user, replace(nest, args=tuple(cache if arg is node else arg for arg in nest.args)))]
        for user, nest in flow.nests.items()
        if user in users
    }
    changes[node] = [(node, flow[node]), (cache, Nest.plain(cache, name, Cast(), (node,), node.shape))]
    _insert(flow, changes)
    _copy_of(flow, node, cache)
    positions.check(flow)
    return cache


def cache_before(flow: Flow, node: Node) -> Node:
    _refuse_partial(flow, node)
    nest = flow[node]
    if not nest.has_loops:
        raise flow.error(node, "it has no loops whose result could be cached", "Use cache_after.")
    cache, name = _fresh(flow, node, "cache")
    siblings = tuple(cache if sibling is node else sibling for sibling in nest.siblings)
    copy = Nest.plain(node, nest.name, Cast(), (cache,), node.shape)
    changes = {other: [(other, replace(flow[other], siblings=siblings))] for other in nest.siblings}
    changes[node] = [
        (cache, replace(nest, name=name, siblings=siblings, memory=None, streamed=False)),
        (
            node,
            replace(
                copy, memory=nest.memory, streamed=nest.streamed, store=nest.store, compute_with=nest.store
            ),
        ),
    ]
    _insert(flow, changes)
    _copy_of(flow, cache, node)
    positions.check(flow)
    return cache


def rfactor(flow: Flow, node: Node, numbers: Collection[int]) -> Node:
    nest = flow[node]
    if not isinstance(nest.op, Reduce):
        raise flow.error(node, "rfactor needs a reduction")
    for k in numbers:
        if not nest.axes[k].reduced:
            raise flow.error(node, f"axis {k} is not reduced")
    if not 0 < len(numbers) < sum(axis.reduced for axis in nest.axes):
        raise flow.error(node, f"rfactor of axes {sorted(numbers)} must take one reduced axis and leave one")
    theirs = tuple(replace(axis, reduced=k in numbers) for k, axis in enumerate(nest.axes))
    ours = tuple(axis for k, axis in enumerate(nest.axes) if k not in numbers)
    fresh = {sibling: _fresh(flow, sibling, "partial") for sibling in nest.siblings}
    siblings = tuple(new for new, _ in fresh.values())
    changes = {}
    for old, (new, name) in fresh.items():
        partial = Nest(name, flow[old].op, flow[old].args, nest.dims, theirs, theirs, siblings, partial=True)
        changes[old] = [(new, partial), (old, replace(flow[old], args=(new,), base=ours, axes=ours))]
    _insert(flow, changes)
    positions.check(flow)
    return fresh[node][0]


def recompute(flow: Flow, node: Node) -> None:
    nest = flow[node]
    if isinstance(nest.op, Input | Reduce) or node in flow.outputs:
        raise flow.error(node, "an input, an output or a reduction cannot be recomputed")
    flow.rewire(flow.nests | {node: replace(nest, recomputed=True, store=0, compute_with=0, versions=1)})
    positions.check(flow)


def group_reductions(flow: Flow, nodes: Sequence[Node]) -> None:
    """Make independent reductions with equal loops siblings."""
    chosen = {sibling for node in nodes for sibling in flow[node].siblings}
    group = tuple(node for node in flow.nests if node in chosen)
    for node in group:
        if not isinstance(flow[node].op, Reduce):
            raise flow.error(node, "only reductions can be grouped")
        for other in postorder(flow[node].args, lambda stage: flow[stage].args):
            if other in chosen:
                raise flow.error(node, f"it depends on {flow.describe(other)}, so they cannot be grouped")
        if difference := _difference(flow, node, group[0]):
            raise flow.error(node, f"it cannot be grouped with {flow.describe(group[0])}: {difference}")
    best_effort = all(flow[node].best_effort for node in group)
    for node in nodes:
        flow.update(node, siblings=group, best_effort=best_effort)
    try:
        sort_stages(flow, compute_with=False)
    except ScheduleError as cycle:
        raise flow.error(nodes[0], f"grouping it closes a cycle\n{cycle.problem}") from None


def _difference(flow: Flow, node: Node, other: Node) -> str | None:
    ours, theirs = flow[node], flow[other]
    for k, (a, b) in enumerate(zip_longest(ours.axes, theirs.axes)):
        if a != b:
            return f"axis {k} differs, in its extent, its kind, being reduced, or how it was made"
    if ours.dims != theirs.dims or set(ours.base) != set(theirs.base) or ours.partial != theirs.partial:
        return "they differ in what rfactor took of their axes"
    if ours.store != theirs.store:
        return f"their store positions are {ours.store} and {theirs.store}"
    if ours.versions != theirs.versions:
        return f"they have {ours.versions} and {theirs.versions} versions"
    if ours.compute_with != theirs.compute_with:
        return f"their compute-with positions are {ours.compute_with} and {theirs.compute_with}"
    first, second = ({c for s in nest.siblings for c in flow.consumers(s)} for nest in (ours, theirs))
    if ours.compute_with > ours.store and first != second:
        return "with compute_with set, they must have the same consumers"
    return None

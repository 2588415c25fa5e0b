"""Schedules all stages of a fusion by one layout, and falls back to a plainer one where that fails."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from plait.auto.gpu.choose import BLOCK, layouts
from plait.auto.gpu.layout import Layout, is_regular
from plait.auto.gpu.loads import Load, read_again, whole_loads
from plait.auto.gpu.nests import Nest
from plait.auto.groups import Group
from plait.auto.heuristics import batches_of, group_of
from plait.auto.turning import transposed_run
from plait.base.errors import ScheduleError
from plait.base.sizes import at_most
from plait.cuda.placement import place
from plait.cuda.target import RESERVED_SHARED, Gpu
from plait.graph.ir import Graph
from plait.schedule.lower import kinds_of
from plait.schedule.schedule import Scheduler, Stage
from plait.schedule.sorting import sort_stages
from plait.schedule.threads import lower_to_threads


def gpu_schedule(fusion: Graph, gpu: Gpu) -> Scheduler:
    group = group_of(fusion)
    *better, plain = layouts(group, gpu)
    for layout in better:
        with suppress(ScheduleError):
            if _fits(s := _schedule(fusion, group, layout, cached=True), layout, gpu):
                return s
    # If it cannot be proved that each block reads only its own results, all must be resident.
    resident = replace(plain, blocks=plain.blocks or gpu.processors)
    for layout, cached in ((plain, True), (plain, False), (resident, False)):
        with suppress(ScheduleError):
            return _schedule(fusion, group, layout, cached=cached)
    with suppress(ScheduleError):
        return _nests(fusion, group, resident, [])[0]
    # Its factors multiply to more than a nest may have. These cannot.
    least = Layout(plain.form, 1, BLOCK, blocks=min(resident.blocks, gpu.processors))
    return _nests(fusion, group, least, [])[0]


def _fits(s: Scheduler, layout: Layout, gpu: Gpu) -> bool:
    each = max(-(-layout.blocks * layout.parts // gpu.processors), 1)
    most = min(gpu.shared_per_block, gpu.shared_per_processor // each - RESERVED_SHARED)
    return at_most(place(lower_to_threads(s.flow).kernel.body).shared_bytes, most)


def _loads(group: Group, layout: Layout) -> list[Load]:
    """Those that get a stage: to turn a tile, to be in flight together, or to be kept for a later pass."""
    if layout.form == "transpose" and (run := transposed_run(group)):
        return [load for load in whole_loads(group) if load.access.stride(run.factors(load.member)[-1]) == 1]
    if not is_regular(group):
        return []
    if layout.keep == "shared":
        return read_again(group)[0]
    once = group.passes < 2 and layout.unroll > 1 and layout.form in ("rows", "columns")
    return whole_loads(group) if once or layout.keep == "registers" else []


def _inline(s: Scheduler, caches: list[Stage]) -> None:
    """Caches stay outside their unrolled loops, since the C++ compiler moves no load past a branch."""
    if not caches:
        s.inline_most()
        return
    for stage in [s[node] for node in reversed(s.flow.stages())]:
        unrolled = [k for k, axis in enumerate(stage.axes) if axis.kind == "unroll" and stage in caches]
        if stage is stage.siblings[0]:
            stage.inline_at(min(unrolled, default=-1), best_effort=True)


def _nests(fusion: Graph, group: Group, layout: Layout, loads: list[Load]) -> tuple[Scheduler, list[Stage]]:
    """Every stage in a nest of its own, and the caches of `loads`."""
    s = Scheduler(fusion)
    for node in fusion.nodes:
        if node.args and node not in group.members:
            s[node].recompute()
    caches = [s[load.node].cache_after() for load in loads]
    for load, cache in zip(loads, caches, strict=True):
        Nest(cache, [load.member], group, layout).schedule(transposed=True)
    for batch in batches_of(group):
        if len(batch) > len(s[batch[0]].siblings):
            s.group_reductions(s[node] for node in batch)
        if group.members[batch[0]].size:
            Nest(s[batch[0]], batch, group, layout).schedule()
    return s, caches


def _schedule(fusion: Graph, group: Group, layout: Layout, *, cached: bool) -> Scheduler:
    """Raises `ScheduleError` if blocks would have to wait for each other, but may be too many for that."""
    s, caches = _nests(fusion, group, layout, _loads(group, layout) if cached else [])
    _inline(s, caches)
    if group.shared:
        # These change nothing, but a general kernel in which they fail is not used.
        for stage in (*caches, *([] if layout.is_bounded else map(s.__getitem__, group.members))):
            if stage.consumers:
                stage.inline_at(1)
    kept = list(caches) if layout.keep != "nothing" else []
    if layout.keep == "shared":
        kept += [s[node] for node in read_again(group)[1] if node not in s.flow.outputs]
        for stage in kept:
            stage.set_memory("shared")
    # What is kept is loaded within the first pass, so that its loads overlap that one's arithmetic.
    for stage in kept if layout.keep == "shared" or (layout.form == "columns" and group.passes > 1) else ():
        stage.compute_with(-1, best_effort=True)
    kinds_of(s.flow, sort_stages(s.flow)[0])  # raises if stages that share a loop disagree on its kind
    return s

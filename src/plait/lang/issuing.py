"""Turns the stores of a recorded kernel's async scopes into operations, and checks its queues and tokens."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any

from plait.base.dag import postorder
from plait.base.errors import ScheduleError, TraceError
from plait.base.source import Line
from plait.graph.ir import Node
from plait.lang.tracer import AsyncScope
from plait.loops.ir import Array
from plait.tiles import ir
from plait.tiles.rebuild import rebuilt
from plait.tiles.tokens import count_tokens

_Reads = ir.Load | ir.Gather


def issue_stores(
    kernel: ir.TileKernel, scopes: Sequence[AsyncScope], own: Collection[Array]
) -> ir.TileKernel:
    """Stores to the arrays that are Plait's `own` stay synchronous."""
    _check_queues(kernel, scopes)
    issues: dict[ir.Step, ir.Step] = {}
    feeders: dict[ir.Step, None] = {}
    for scope in scopes:
        steps = list(ir.walk(scope.steps))
        makers: dict[Node, ir.Step] = {
            ir.defines(step)[0]: step
            for step in steps
            if isinstance(step, Node | ir.Arange | ir.Dot | ir.Pick | _Reads)
        }
        feeders.update(dict.fromkeys(makers.values()))
        for step in steps:
            if isinstance(step, ir.Store | ir.Scatter) and step.array not in own:
                issues[step] = _operation(step, makers, scope, steps)
            elif isinstance(step, ir.Loop) and step.pipeline is not None:
                remedy = "Give the loop async_stages, and leave out the scope."
                raise ScheduleError("a pipelined loop is inside an async_scope", step.line, remedy)
    if scopes:
        body = rebuilt(kernel.body, lambda step: issues.get(step, step))
        needed = _still_needed(body, feeders)
        body = rebuilt(body, lambda step: step if step in needed or step not in feeders else None)
        kernel = replace(kernel, body=body)
    return count_tokens(kernel)


def _check_queues(kernel: ir.TileKernel, scopes: Sequence[AsyncScope]) -> None:
    steps = list(ir.walk(kernel.body.steps))
    known = {scope.queue for scope in scopes}
    for step in steps:
        if isinstance(step, ir.Loop) and step.pipeline is not None:
            known.update(step.pipeline.async_stages, [0] * (step.pipeline.versions > 1))
    known = known or {step.queue for step in steps if isinstance(step, ir.Commit)}
    for step in steps:
        numbered = isinstance(step, ir.Commit) or (isinstance(step, ir.Wait) and step.token is None)
        if isinstance(step, ir.Commit | ir.Wait) and numbered and step.queue not in known:
            raise ScheduleError(
                f"queue {step.queue} is unknown: no async_scope of the kernel issues on it",
                step.line,
                f"Its queues are {sorted(known)}." if known else "Issue stores with pl.async_scope(queue).",
            )


def _operation(
    store: ir.Store | ir.Scatter, makers: dict[Node, ir.Step], scope: AsyncScope, steps: list[ir.Step]
) -> ir.Issue:
    """The store, with its own copy of the steps of the scope that feed it."""
    needed: list[ir.Step] = postorder(
        [store], lambda step: [makers[value] for value in ir.uses(step) if value in makers]
    )
    copies: dict[Node, Node] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, tuple) and not isinstance(value, Line):
            return tuple(map(copied, value))
        return copies.get(value, value) if isinstance(value, Node) else value

    body: list[ir.Step] = []
    for step in needed:
        if isinstance(step, Node):
            copies[step] = replace(step, args=copied(step.args))
            body.append(copies[step])
            continue
        if isinstance(step, _Reads) and step.array.buffer.memory != "input":
            _check_no_wait(step, store, steps)
        copies.update({value: replace(value) for value in ir.defines(step)})
        body.append(replace(step, **{part.name: copied(getattr(step, part.name)) for part in fields(step)}))
    return ir.Issue(scope.queue, ir.region((), body, ()), store.line)


def _check_no_wait(load: _Reads, store: ir.Step, steps: list[ir.Step]) -> None:
    """A load runs with the store that it feeds, so after a wait it could see what was written meanwhile."""
    between = steps[steps.index(load) : steps.index(store)]
    for step in ir.walk(between):
        if isinstance(step, ir.Wait):
            raise ScheduleError(
                f"a wait comes between the load of `{load.array.buffer.name}` at {load.line} and the store "
                "that it feeds, which are one operation",
                step.line,
                "Wait before the load.",
            )


def _still_needed(body: ir.Region, feeders: Collection[ir.Step]) -> set[ir.Step]:
    """The steps of scopes whose values more than their stores use. These also run where they stand."""
    users: dict[Node, Line | None] = {}
    needed = set()
    steps = list(ir.walk(body.steps))
    for step in steps:
        if step not in feeders and not isinstance(step, ir.Arange):
            results = [value for inner in ir.regions(step) for value in inner.results]
            users.update(dict.fromkeys((*ir.operands(step), *results), step.line))
    for step in reversed(steps):
        if step in feeders and (value := ir.defines(step)[0]) in users:
            needed.add(step)
            users.update(dict.fromkeys(ir.operands(step), users[value]))
            if isinstance(step, _Reads) and step.array.buffer.memory != "input":
                raise TraceError(
                    f"what the async_scope loads from `{step.array.buffer.name}` at {step.line} is used by "
                    "more than the scope's stores, and nobody can tell when it is read",
                    users[value],
                    "Load it outside the scope, or store it and load that after a wait.",
                )
    return needed

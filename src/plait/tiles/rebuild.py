"""Replaces or drops steps of the tile IR, at any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from plait.tiles.ir import Cond, Issue, Loop, Region, Stage, Step, While, region


def rebuilt(body: Region, change: Callable[[Step], Step | None]) -> Region:
    """`change` gives what takes a step's place, outer steps first. Captures are found anew."""

    def inside(step: Step) -> Step:
        match step:
            case Stage():
                return replace(step, steps=each(step.steps))
            case Loop() | Issue():
                return replace(step, body=rebuilt(step.body, change))
            case While():
                return replace(step, test=rebuilt(step.test, change), body=rebuilt(step.body, change))
            case Cond(if_true=first, if_false=second):
                return replace(step, if_true=rebuilt(first, change), if_false=rebuilt(second, change))
        return step

    def each(steps: Iterable[Step]) -> tuple[Step, ...]:
        return tuple(inside(step) for step in map(change, steps) if step is not None)

    return region(body.params, each(body.steps), body.results)

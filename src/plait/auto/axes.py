"""A stage's axes for the heuristics, which name them by their origin because their numbers keep changing."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate

from plait.auto.anchors import elements
from plait.auto.groups import ENOUGH_TASKS, Run
from plait.auto.spaces import Factor
from plait.loops.ir import Kind
from plait.schedule.axes import Origin
from plait.schedule.schedule import Stage

_BLOCK_KINDS: tuple[Kind, ...] = ("block.x", "block.y", "block.z")


class Axes:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def number(self, origin: Origin) -> int:
        return [axis.origin for axis in self.stage.axes].index(origin)

    def reduced(self, origin: Origin) -> bool:
        """Whether the stage reduces it itself, rather than not at all or through an `rfactor`."""
        return any(axis.reduced and axis.origin == origin for axis in self.stage.axes)

    def volume(self, origins: Sequence[Origin]) -> int:
        return elements(tuple(origin.extent for origin in origins))

    def expose(self, factors: Sequence[Factor], runs: dict[Run, list[Factor]]) -> dict[Run, Origin]:
        """One axis for each run."""
        origins: dict[Factor, Origin] = {}
        rest = {k: axis.origin for k, axis in enumerate(self.stage.axes)}
        for factor in factors:
            origins[factor] = rest[factor.dim]
            if factor.step != 1:
                at = self.number(rest[factor.dim])
                origins[factor], rest[factor.dim] = self._pair(self.stage.unflatten(at, factor.step), at)
        if any(len(run) > 1 for run in runs.values()):
            self.order([origins[factor] for run in runs.values() for factor in run])
        return {run: self.merge([origins[factor] for factor in own]) for run, own in runs.items()}

    def split(self, origin: Origin, factor: int, inner: bool = True) -> tuple[Origin, Origin]:
        at = self.number(origin)
        return self._pair(self.stage.split(at, factor, inner), at)

    def pad(self, origin: Origin, extent: int) -> Origin:
        at = self.number(origin)
        return self.stage.pad(at, extent).axes[at].origin

    def merge(self, neighbours: Sequence[Origin]) -> Origin:
        at = self.number(neighbours[0])
        for _ in neighbours[1:]:
            self.stage.merge(at)
        return self.stage.axes[at].origin

    def order(self, first: Sequence[Origin]) -> None:
        """Axes that are not listed have extent 1, and go last."""
        numbers = [self.number(origin) for origin in first]
        numbers += [k for k in range(len(self.stage.axes)) if k not in numbers]
        if numbers != sorted(numbers):
            self.stage.reorder(numbers)

    def mark(self, origins: Sequence[Origin], kinds: Iterable[Kind]) -> None:
        for origin, kind in zip(origins, kinds, strict=False):
            self.stage.parallelize(self.number(origin), kind)

    def share(self, origins: Sequence[Origin]) -> Sequence[Origin]:
        """Give the threads as many of these loops as make plenty of tasks. Some may come back merged."""
        tasks = accumulate((o.extent if isinstance(o.extent, int) else 1 for o in origins), operator.mul)
        needed = next((k for k, count in enumerate(tasks, 1) if count >= 8 * ENOUGH_TASKS), len(origins))
        if (extra := needed - len(_BLOCK_KINDS)) > 0:
            origins, needed = [self.merge(origins[: extra + 1]), *origins[extra + 1 :]], len(_BLOCK_KINDS)
        self.mark(origins[:needed], _BLOCK_KINDS)
        return origins

    def rfactor(self, origins: Sequence[Origin]) -> Stage | None:
        """Reduce first those of `origins` that the stage still reduces, unless they are none or all."""
        numbers = [k for k, axis in enumerate(self.stage.axes) if axis.reduced and axis.origin in origins]
        some = 0 < len(numbers) < sum(axis.reduced for axis in self.stage.axes)
        return self.stage.rfactor(numbers) if some else None

    @staticmethod
    def _pair(stage: Stage, at: int) -> tuple[Origin, Origin]:
        return stage.axes[at].origin, stage.axes[at + 1].origin

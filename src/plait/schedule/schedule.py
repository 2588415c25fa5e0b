"""`Schedule` and `Stage`: the primitives as methods, with their arguments checked and their calls recorded.

A call either keeps what the fusion computes, or raises `ScheduleError` and changes nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, get_args

from plait.base.errors import ScheduleError
from plait.base.sizes import Poly, Size, exact_quotient
from plait.graph.ir import Graph, Node
from plait.loops.expr import Memory
from plait.loops.ir import Kind
from plait.schedule import positions, staging, transforms
from plait.schedule.axes import Axis
from plait.schedule.flow import Flow
from plait.schedule.memory import SPACES


class Named(NamedTuple):
    """A stage in a recorded call."""

    name: str


class Step(NamedTuple):
    """One recorded call: on a stage, or on the schedule if `stage` is `None`."""

    stage: str | None
    method: str
    args: tuple[Any, ...]
    result: str | None = None  # the stage that it made


class Schedule:
    def __init__(self, fusion: Graph) -> None:
        self.flow = Flow(fusion)
        self.steps: list[Step] = []
        self._stages: dict[Node, Stage] = {}

    def __getitem__(self, value: Node) -> Stage:
        if value not in self.flow.nests:
            raise ScheduleError("this value is not part of the schedule's fusion")
        return self._stages.setdefault(value, Stage(self, value))

    def transform_like(self, stage: Stage) -> None:
        """Replay the stage's splits, merges and order onto every connected stage that may take them."""
        with self.step(None, "transform_like", stage):
            transforms.transform_like(self.flow, self.node_of(stage))

    def parallelize_like(self, stage: Stage) -> None:
        """Give the stage's parallel kinds to the matching axes of every connected stage."""
        with self.step(None, "parallelize_like", stage):
            transforms.parallelize_like(self.flow, self.node_of(stage))

    def inline_most(self) -> None:
        """Inline every stage as far in as is legal."""
        with self.step(None, "inline_most"):
            positions.inline_most(self.flow)

    def replay(self, steps: Iterable[Step]) -> None:
        """Make the calls that were recorded on a fusion of the same structure."""
        by_name = {nest.name: self[node] for node, nest in self.flow.nests.items()}
        for step in steps:
            args = [by_name[arg.name] if isinstance(arg, Named) else arg for arg in step.args]
            result = getattr(self if step.stage is None else by_name[step.stage], step.method)(*args)
            if step.result is not None:
                by_name[step.result] = result

    def node_of(self, stage: Stage) -> Node:
        if not isinstance(stage, Stage) or stage.schedule is not self:
            raise ScheduleError(f"expected a stage of this schedule, such as s[value], but got {stage!r}")
        return stage.node

    @contextmanager
    def step(self, stage: Stage | None, method: str, *args: Any) -> Iterator[None]:
        with self.flow.transaction():
            yield
        plain = tuple(Named(arg.name) if isinstance(arg, Stage) else arg for arg in args)
        self.steps.append(Step(stage.name if stage else None, method, plain))


class Stage:
    """One value's loop nest."""

    def __init__(self, schedule: Schedule, node: Node) -> None:
        self.schedule, self.node, self._flow = schedule, node, schedule.flow

    def __repr__(self) -> str:
        return f"<Stage {self._flow.describe(self.node)} [{', '.join(map(str, self.axes))}]>"

    @property
    def name(self) -> str:
        return self._flow[self.node].name

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self._flow[self.node].axes

    @property
    def store_position(self) -> int:
        return self._flow[self.node].store

    def split(self, axis: int, factor: int, inner: bool = True) -> Stage:
        """Cut an axis in two, the inner one of extent `factor`; or the outer one, if not `inner`."""
        axis, factor = self._axis(axis), self._integer(factor, "factor")
        if not 0 < factor < 1 << 31:
            raise self._error(f"axis {axis} cannot be split by {factor}: a factor is from 1 to 2**31 - 1")
        with self.schedule.step(self, "split", axis, factor, *([] if inner else [False])):
            transforms.split(self._flow, self.node, axis, factor, inner=inner, fixed=True)
        return self

    def unflatten(self, axis: int, extent: Size) -> Stage:
        """Split an axis as a reshape does: `extent` divides it, and comes from the shapes."""
        axis = self._axis(axis)
        extent = extent if isinstance(extent, Poly) else self._integer(extent, "extent")
        if (isinstance(extent, int) and extent < 1) or exact_quotient(self.axes[axis].extent, extent) is None:
            raise self._error(f"{extent} does not divide axis {axis} of extent {self.axes[axis].extent}")
        with self.schedule.step(self, "unflatten", axis, extent):
            transforms.split(self._flow, self.node, axis, extent, inner=True, fixed=False)
        return self

    def merge(self, axis: int) -> Stage:
        """Join an axis with the next."""
        axis = self._axis(axis)
        with self.schedule.step(self, "merge", axis):
            transforms.merge(self._flow, self.node, axis)
        return self

    def reorder(self, order: Iterable[int]) -> Stage:
        """Permute the axes, as `np.transpose` does."""
        order = self._axes(order)
        if sorted(order) != list(range(len(self.axes))):
            raise self._error(f"{list(order)} is not a permutation of its {len(self.axes)} axes")
        with self.schedule.step(self, "reorder", order):
            transforms.set_axes(self._flow, self.node, [self.axes[k] for k in order])
        return self

    def parallelize(self, axis: int, kind: Kind) -> Stage:
        axis = self._axis(axis)
        if kind not in get_args(Kind):
            raise self._error(f"axis {axis} cannot be {kind!r}: the kinds are {', '.join(get_args(Kind))}")
        with self.schedule.step(self, "parallelize", axis, kind):
            transforms.parallelize(self._flow, self.node, axis, kind)
        return self

    def set_memory(self, memory: Memory) -> Stage:
        if memory not in SPACES:
            raise self._error(f"there is no {memory!r} memory, only {', '.join(SPACES)}")
        if memory != "global" and (self.node in self._flow.outputs or self.node in self._flow.graph.inputs):
            raise self._error("an input or output is in global memory: cache it")
        with self.schedule.step(self, "set_memory", memory):
            self._flow.update(self.node, memory=memory)
        return self

    def inline_at(self, pos: int, best_effort: bool = False) -> Stage:
        """Store and compute the stage inside its first `pos` loops, which its consumers then share."""
        pos = self._position(pos)
        with self.schedule.step(self, "inline_at", pos, *([True] if best_effort else [])):
            positions.inline_at(self._flow, self.node, pos, best_effort)
        return self

    def compute_at(self, consumer: Stage, pos: int) -> Stage:
        """Take the first `pos` axes of `consumer`, and inline the stage there."""
        target, pos = self.schedule.node_of(consumer), consumer._position(pos)
        with self.schedule.step(self, "compute_at", consumer, pos):
            positions.compute_at(self._flow, self.node, target, pos)
        return self

    def compute_with(self, pos: int, best_effort: bool = False) -> Stage:
        """Compute the stage in the first `pos` loops of its first consumer, but store it where it is."""
        pos = self._position(pos)
        with self.schedule.step(self, "compute_with", pos, *([True] if best_effort else [])):
            positions.compute_with(self._flow, self.node, pos, best_effort)
        return self

    def recompute(self) -> Stage:
        """Store nothing: each consumer evaluates the stage again."""
        with self.schedule.step(self, "recompute"):
            staging.recompute(self._flow, self.node)
        return self

    def cache_after(self) -> Stage:
        """A new stage that copies this one, and that its consumers read instead."""
        with self.schedule.step(self, "cache_after"):
            made = staging.cache_after(self._flow, self.node)
        return self._made(made)

    def cache_before(self) -> Stage:
        """A new stage that does this one's work, which becomes a copy of it."""
        with self.schedule.step(self, "cache_before"):
            made = staging.cache_before(self._flow, self.node)
        return self._made(made)

    def rfactor(self, axes: Iterable[int]) -> Stage:
        """A new producer that reduces `axes`, and leaves the other reduced axes to this stage."""
        axes = tuple(sorted(set(self._axes(axes))))
        with self.schedule.step(self, "rfactor", axes):
            made = staging.rfactor(self._flow, self.node, axes)
        return self._made(made)

    def _made(self, node: Node) -> Stage:
        stage, steps = self.schedule[node], self.schedule.steps
        steps[-1] = steps[-1]._replace(result=stage.name)
        return stage

    def _error(self, problem: str) -> ScheduleError:
        return self._flow.error(self.node, problem)

    def _integer(self, value: Any, what: str) -> int:
        try:
            return operator.index(value)
        except TypeError:
            raise self._error(f"the {what} must be an integer, not {value!r}") from None

    def _wrapped(self, value: int, what: str, count: int) -> int:
        if not -count <= (value := self._integer(value, what)) < count:
            raise self._error(f"{what} {value} is out of range for its {len(self.axes)} axes")
        return value % count

    def _axis(self, axis: int) -> int:
        return self._wrapped(axis, "axis", len(self.axes))

    def _axes(self, axes: Iterable[int]) -> tuple[int, ...]:
        if not isinstance(axes, Iterable):
            raise self._error(f"expected a list of axes, not {axes!r}")
        return tuple(map(self._axis, axes))

    def _position(self, pos: int) -> int:
        return self._wrapped(pos, "position", len(self.axes) + 1)

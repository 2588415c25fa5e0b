"""The primitives as methods, with their arguments checked and their calls recorded.

A call either keeps what the fusion computes, or raises `ScheduleError` and changes nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from plait.base.errors import ScheduleError
from plait.base.sizes import Poly, Size, at_most, exact_quotient
from plait.graph.ir import Graph, Node
from plait.loops.expr import Memory
from plait.loops.ir import Kind
from plait.schedule import circular, positions, staging, transforms
from plait.schedule.axes import Axis
from plait.schedule.flow import Flow
from plait.schedule.memory import SPACES
from plait.schedule.sorting import sort_stages


class Named(NamedTuple):
    """A stage in a recorded call."""

    name: str


class Step(NamedTuple):
    """One recorded call: on a stage, or on the schedule if `stage` is `None`."""

    stage: str | None
    method: str
    args: tuple[Any, ...]
    result: str | None = None  # the stage that it made


class Scheduler:
    """A schedule as the compiler sees it: on a graph, with a record of the calls that made it."""

    def __init__(self, fusion: Graph) -> None:
        self.flow = Flow(fusion)
        self.steps: list[Step] = []
        self.size_of: Callable[[Any], Any] = lambda value: value  # for extents as the user holds them
        self.trusting = False
        """The same calls are accepted for the real sizes before each use, so `pad` need prove nothing."""
        self._stages: dict[Node, Stage] = {}

    def __getitem__(self, node: Node) -> Stage:
        return self._stages.setdefault(node, Stage(self, node))

    def transform_like(self, stage: Stage) -> None:
        with self.step(None, "transform_like", stage):
            transforms.transform_like(self.flow, self.node_of(stage))

    def parallelize_like(self, stage: Stage) -> None:
        with self.step(None, "parallelize_like", stage):
            transforms.parallelize_like(self.flow, self.node_of(stage))

    def inline_most(self) -> None:
        with self.step(None, "inline_most"):
            positions.inline_most(self.flow)

    def group_reductions(self, stages: Iterable[Stage]) -> None:
        if not isinstance(stages, Iterable) or not (stages := tuple(stages)):
            raise ScheduleError(f"group_reductions takes a list of stages, not {stages!r}")
        with self.step(None, "group_reductions", stages):
            staging.group_reductions(self.flow, [self.node_of(stage) for stage in stages])

    def replay(self, steps: Iterable[Step]) -> None:
        """Make the calls that were recorded on a fusion of the same structure."""

        def actual(arg: Any) -> Any:
            if isinstance(arg, Named):
                return self[next(node for node, nest in self.flow.nests.items() if nest.name == arg.name)]
            return tuple(map(actual, arg)) if isinstance(arg, tuple) else arg

        for step in steps:
            getattr(self if step.stage is None else actual(Named(step.stage)), step.method)(
                *actual(step.args)
            )

    def node_of(self, stage: Stage) -> Node:
        if not isinstance(stage, Stage) or stage._scheduler is not self:
            given = "one of another schedule" if isinstance(stage, Stage) else type(stage).__name__
            raise ScheduleError(f"expected a stage of this schedule, such as s[value], but got {given}")
        return stage._node

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Calls that take effect together, or not at all if one of them is refused."""
        count = len(self.steps)
        try:
            with self.flow.transaction():
                yield
        except ScheduleError:
            del self.steps[count:]

    @contextmanager
    def step(self, stage: Stage | None, method: str, *args: Any) -> Iterator[None]:
        with self.flow.transaction():
            yield
        self.steps.append(Step(stage.name if stage else None, method, _named(args)))


def _named(arg: Any) -> Any:
    return (
        Named(arg.name) if isinstance(arg, Stage) else tuple(map(_named, arg)) if type(arg) is tuple else arg
    )


class Stage:
    """One value's loop nest. `schedule[value]` gives it."""

    def __init__(self, scheduler: Scheduler, node: Node) -> None:
        self._scheduler, self._node, self._flow = scheduler, node, scheduler.flow

    def __repr__(self) -> str:
        return f"<Stage {self._flow.describe(self._node)} {list(self.axes)}>"

    @property
    def name(self) -> str:
        """As errors and the printed loops call it."""
        return self._flow[self._node].name

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The loops, outermost first. Each has an `extent`, a `kind`, and says if it is `reduced`."""
        return self._flow[self._node].axes

    @property
    def store_position(self) -> int:
        return self._flow[self._node].store

    @property
    def compute_with_position(self) -> int:
        return self._flow[self._node].compute_with

    @property
    def has_compute_with(self) -> bool:
        return self.compute_with_position > self.store_position

    @property
    def siblings(self) -> tuple[Stage, ...]:
        """The stages that share this nest, this one included."""
        return self._stages(self._flow[self._node].siblings)

    @property
    def consumers(self) -> tuple[Stage, ...]:
        """The stages that read it, directly or through recomputed ones, in the order written."""
        return self._stages(self._flow.users(self._node))

    @property
    def producers(self) -> tuple[Stage, ...]:
        """The stages and inputs that it reads, directly or through recomputed ones."""
        return self._stages(self._flow.producers(self._node))

    def compute_position(self, consumer: Stage) -> int:
        """How many loops it shares with `consumer`: more than the store position for its target."""
        node = self._scheduler.node_of(consumer)
        if not any(node in self._flow.users(sibling) for sibling in self._flow[self._node].siblings):
            raise self._error(f"{self._flow.describe(node)} is not one of its consumers")
        target, position = sort_stages(self._flow)[1].get(self._node, (None, 0))
        return position if target in self._flow[node].siblings else self.store_position

    def split(self, axis: int, factor: int, inner: bool = True) -> Stage:
        """Cut an axis in two, the inner one of extent `factor`; or the outer one, if not `inner`."""
        axis, factor = self._axis(axis), self._integer(factor, "factor")
        if factor < 1:
            raise self._error(f"axis {axis} cannot be split by {factor}: a factor is at least 1")
        with self._scheduler.step(self, "split", axis, factor, *([] if inner else [False])):
            transforms.split(self._flow, self._node, axis, factor, inner=inner, fixed=True)
        return self

    def unflatten(self, axis: int, extent: Size) -> Stage:
        """Split an axis as a reshape does: `extent` divides it, and comes from the shapes."""
        axis, extent = self._axis(axis), self._scheduler.size_of(extent)
        extent = extent if isinstance(extent, Poly) else self._integer(extent, "extent")
        if (isinstance(extent, int) and extent < 1) or exact_quotient(self.axes[axis].extent, extent) is None:
            raise self._error(f"{extent} does not divide axis {axis} of extent {self.axes[axis].extent}")
        with self._scheduler.step(self, "unflatten", axis, extent):
            transforms.split(self._flow, self._node, axis, extent, inner=True, fixed=False)
        return self

    def pad(self, axis: int, extent: int) -> Stage:
        """Lengthen an axis to `extent`, with iterations that do nothing."""
        axis, extent = self._axis(axis), self._integer(extent, "extent")
        if extent < 1 or not (self._scheduler.trusting or at_most(self.axes[axis].extent, extent)):
            raise self._error(f"axis {axis} of extent {self.axes[axis].extent} cannot be padded to {extent}")
        with self._scheduler.step(self, "pad", axis, extent):
            transforms.pad(self._flow, self._node, axis, extent)
        return self

    def merge(self, axis: int) -> Stage:
        """Join an axis with the next."""
        axis = self._axis(axis)
        with self._scheduler.step(self, "merge", axis):
            transforms.merge(self._flow, self._node, axis)
        return self

    def reorder(self, order: Iterable[int]) -> Stage:
        """Permute the axes, as `np.transpose` does."""
        order = self._axes(order)
        if sorted(order) != list(range(len(self.axes))):
            raise self._error(f"{list(order)} is not a permutation of its {len(self.axes)} axes")
        with self._scheduler.step(self, "reorder", order):
            transforms.set_axes(self._flow, self._node, [self.axes[k] for k in order])
        return self

    def parallelize(self, axis: int, kind: Kind) -> Stage:
        """Map an axis to the machine: to blocks, threads or vector lanes, or unroll or unswitch it."""
        axis = self._axis(axis)
        if kind not in get_args(Kind):
            raise self._error(f"axis {axis} cannot be {kind!r}: the kinds are {', '.join(get_args(Kind))}")
        with self._scheduler.step(self, "parallelize", axis, kind):
            transforms.parallelize(self._flow, self._node, axis, kind)
        return self

    def set_memory(self, memory: Memory) -> Stage:
        """Ask for "local", "shared" or "global" memory. By default lowering takes the nearest that serves."""
        if memory not in SPACES:
            raise self._error(f"there is no {memory!r} memory, only {', '.join(SPACES)}")
        if memory != "global" and (self._node in self._flow.outputs or self._node in self._flow.graph.inputs):
            raise self._error("an input or output is in global memory: cache it")
        with self._scheduler.step(self, "set_memory", memory):
            self._flow.update(self._node, memory=memory)
        return self

    def inline_at(self, pos: int, best_effort: bool = False) -> Stage:
        """Store and compute the stage inside its first `pos` loops, which its consumers then share."""
        pos = self._position(pos)
        with self._scheduler.step(self, "inline_at", pos, *([True] if best_effort else [])):
            positions.inline_at(self._flow, self._node, pos, best_effort)
        return self

    def compute_at(self, consumer: Stage, pos: int) -> Stage:
        """Take the first `pos` axes of `consumer`, and inline the stage there."""
        target, pos = self._scheduler.node_of(consumer), consumer._position(pos)
        with self._scheduler.step(self, "compute_at", consumer, pos):
            positions.compute_at(self._flow, self._node, target, pos)
        return self

    def compute_with(self, pos: int, best_effort: bool = False) -> Stage:
        """Compute the stage in the first `pos` loops of its first consumer, but store it where it is."""
        pos = self._position(pos)
        with self._scheduler.step(self, "compute_with", pos, *([True] if best_effort else [])):
            positions.compute_with(self._flow, self._node, pos, best_effort)
        return self

    def clear_compute_with(self) -> Stage:
        with self._scheduler.step(self, "clear_compute_with"):
            self._flow.update(self._node, compute_with=self.store_position, best_effort=False)
        return self

    def circular_buffer(self, stages: int) -> Stage:
        """Keep `stages` versions, and compute it asynchronously, `stages - 1` iterations before its use."""
        stages = self._integer(stages, "number of stages")
        with self._scheduler.step(self, "circular_buffer", stages):
            circular.circular_buffer(self._flow, self._node, stages)
        return self

    def stream_stores(self) -> Stage:
        """Write an output past the caches. That saves reading its memory first, if nobody needs it soon."""
        if self._node not in self._flow.outputs:
            raise self._flow.error(
                self._node,
                "only an output can be streamed: other values are read again at once",
                "The stage of a mean or a variance is its sum, whose consumer writes the output.",
            )
        with self._scheduler.step(self, "stream_stores"):
            self._flow.nests[self._node] = replace(self._flow[self._node], streamed=True)
        return self

    def recompute(self) -> Stage:
        """Store nothing: each consumer evaluates the stage again."""
        with self._scheduler.step(self, "recompute"):
            staging.recompute(self._flow, self._node)
        return self

    def cache_after(self, consumers: Iterable[Stage] | None = None) -> Stage:
        """A new stage that copies this one, and that its consumers read instead: all, or those given."""
        if consumers is not None and not isinstance(consumers, Iterable):
            raise self._error(f"expected a list of stages, not {consumers!r}")
        chosen = None if consumers is None else tuple(consumers)
        with self._scheduler.step(self, "cache_after", *([] if chosen is None else [chosen])):
            nodes = None if chosen is None else [self._scheduler.node_of(stage) for stage in chosen]
            made = staging.cache_after(self._flow, self._node, nodes)
        return self._made(made)

    def cache_before(self) -> Stage:
        """A new stage that does this one's work, which becomes a copy of it."""
        with self._scheduler.step(self, "cache_before"):
            made = staging.cache_before(self._flow, self._node)
        return self._made(made)

    def rfactor(self, axes: Iterable[int]) -> Stage:
        """A new producer that reduces `axes`, and leaves the other reduced axes to this stage."""
        axes = tuple(sorted(set(self._axes(axes))))
        with self._scheduler.step(self, "rfactor", axes):
            made = staging.rfactor(self._flow, self._node, axes)
        return self._made(made)

    def _stages(self, nodes: Iterable[Node]) -> tuple[Stage, ...]:
        return tuple(self._scheduler[node] for node in nodes)

    def _made(self, node: Node) -> Stage:
        stage, steps = self._scheduler[node], self._scheduler.steps
        steps[-1] = steps[-1]._replace(result=stage.name)
        return stage

    def _error(self, problem: str) -> ScheduleError:
        return self._flow.error(self._node, problem)

    def _integer(self, value: Any, what: str) -> int:
        try:
            return operator.index(self._scheduler.size_of(value))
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

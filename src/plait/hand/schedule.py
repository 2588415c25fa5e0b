"""`Schedule`: one way to run a fusion."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from plait.auto.rewrites import rewrite_for_speed
from plait.auto.segment import segment
from plait.base.errors import PlaitError, ScheduleError
from plait.base.source import user_line
from plait.capture import arrays
from plait.capture.spec import Spec
from plait.compiler.backend import choose_schedule
from plait.cuda.target import Gpu
from plait.graph.ir import Graph, Input, Node
from plait.graph.printer import op_name
from plait.graph.rewrites import simplify, substitute_sizes
from plait.hand.fusion import Fusion, definition_of, size_in
from plait.hand.program import ScheduledProgram, bind_sizes
from plait.program import Program, default_target
from plait.runtime.targets import AUTOMATIC, CPU, CUDA_TARGETS, listed, machine_for
from plait.schedule.printer import format_nests
from plait.schedule.schedule import Scheduler, Stage
from plait.streams.gpu import common_device, is_on_gpu
from plait.trace import Traced


class Schedule:
    """The loop nests of a fusion's values. It starts plain: each value in its own nest, stored whole.

    A call changes how fast the fusion runs and never what it computes, apart from the association of
    reductions. One that cannot keep that raises `ScheduleError` and changes nothing.
    """

    def __init__(self, fusion: Fusion) -> None:
        self._definition = definition = definition_of(fusion)
        self._scheduler = Scheduler(definition.trace.graph)
        self._scheduler.size_of = partial(size_in, fusion)
        self._became: dict[Node, Node] = {}
        self._target: str | None = None  # those that `auto` chose for
        self._device = CPU
        for node in definition.trace.graph.nodes:
            if node in definition.inner:
                self._scheduler[node].recompute()

    @classmethod
    def auto(cls, fusion: Fusion, *args: Any, target: str | None = None) -> Schedule:
        """What `fuse` would choose for arguments like these arrays or Specs; by default, for any sizes.

        Like `fuse` it first merges equal operations, drops unused ones, and may use Welford for a variance.
        The target is by default that of the arrays' device, and it becomes the default of `compile`.
        """
        schedule = cls(fusion)
        definition, schedule._target = schedule._definition, target
        for arg in args:
            if not (type(arg) is Spec or arrays.is_array(arg)):
                raise TypeError(f"Schedule.auto takes arrays or Specs, not {type(arg).__name__}")
        schedule._device = common_device(args)
        machine = machine_for(_checked(target), schedule._device)
        sizes = bind_sizes(definition, args) if args else {}
        simpler: dict[Node, Node] = {}
        fewer: dict[Node, Node] = {}
        graph = rewrite_for_speed(simplify(definition.trace.graph, simpler), sizes, fewer)
        schedule._became = {old: fewer.get(new, new) for old, new in simpler.items()}
        feeds = definition.trace.feeds
        layouts = {
            feeds.index(source): arg for source, arg in zip(definition.trace.sources, args, strict=False)
        }
        typical = _with_strides(substitute_sizes(graph, sizes), layouts)
        if len(parts := segment(typical, gpu=machine if isinstance(machine, Gpu) else None)) > 1:
            first = parts[1].outputs[0]
            raise ScheduleError(
                f"fuse would cut this fusion into {len(parts)} kernels. The second computes "
                f"{op_name(first)}, and is cut off because {parts[1].reason}",
                first.line,
                "Make a fusion of each part, or schedule this one by hand.",
            )
        schedule._scheduler = Scheduler(graph)
        try:
            schedule._scheduler.replay(choose_schedule(typical, machine).steps)
        except ScheduleError:  # it rests on how these very sizes divide
            schedule._scheduler = choose_schedule(graph, machine)
        schedule._scheduler.size_of = partial(size_in, fusion)
        return schedule

    def __getitem__(self, value: Any) -> Stage:
        """The stage of a value of the fusion."""
        node = self._definition.nodes.get(value.node) if isinstance(value, Traced) else None
        if node is None:
            given = "one of another fusion" if isinstance(value, Traced) else type(value).__name__
            raise ScheduleError(f"s[...] takes a value of the schedule's fusion, not {given}", user_line())
        for candidate in (self._definition.heads.get(node, node), node):
            if (candidate := self._became.get(candidate, candidate)) in self._scheduler.flow.nests:
                return self._scheduler[candidate]
        raise ScheduleError("this value has no stage: no output needs it, so auto dropped it", node.line)

    def __str__(self) -> str:
        """The loop nests, with allocations, positions and parallel kinds."""
        return format_nests(self._scheduler.flow)

    def transform_like(self, stage: Stage) -> None:
        """Replay a stage's splits, merges and order onto every connected stage that may take them."""
        self._scheduler.transform_like(stage)

    def parallelize_like(self, stage: Stage) -> None:
        """Give a stage's parallel kinds to the matching axes of every connected stage."""
        self._scheduler.parallelize_like(stage)

    def inline_most(self) -> None:
        """Inline every stage as far in as is legal."""
        self._scheduler.inline_most()

    def group_reductions(self, stages: Iterable[Stage]) -> None:
        """Run independent reductions with equal loops in one nest. They become siblings."""
        self._scheduler.group_reductions(stages)

    def compile(self, target: str | None = None) -> Program[Any]:
        """A program that takes the inputs in order, and returns the output, or a tuple of several.

        Without a target it runs where its arrays are, unless `PLAIT_TARGET` names one of CUDA's.
        """
        name = _checked(target or self._target)
        device = self._device if name in (AUTOMATIC, "cuda") else CPU
        return ScheduledProgram(self._definition, self._scheduler, name, device)


def _checked(target: str | None) -> str:
    if target is None:
        return default if (default := default_target()) in CUDA_TARGETS else AUTOMATIC
    if target not in (names := ("cpu", "sim", *CUDA_TARGETS)):
        raise PlaitError(
            f"there is no target {target!r} for schedules", remedy=f"The targets are {listed(names)}."
        )
    return target


def _with_strides(graph: Graph, arguments: dict[int, Any]) -> Graph:
    """The graph with the strides of the arrays that are given for some of its inputs."""
    new: dict[Node, Node] = {}
    for k, array in arguments.items():
        if type(array) is not Spec and not arrays.obstacle(array):
            view = arrays.view_of(array) if is_on_gpu(array) else arrays.prepared(array)
            strides = tuple(stride // view.itemsize for stride in arrays.byte_strides(view))
            new[graph.inputs[k]] = replace(graph.inputs[k], op=Input(strides))
    for node in graph.nodes:
        new.setdefault(node, replace(node, args=tuple(new[arg] for arg in node.args)))
    return graph.rebuilt(new)

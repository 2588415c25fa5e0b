"""The program that a schedule compiles to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NoReturn

import numpy as np

from plait.base import events
from plait.base.errors import ScheduleError, ShapeError
from plait.base.sizes import Symbol, evaluate
from plait.base.source import user_line
from plait.capture import arrays
from plait.capture.spec import Spec
from plait.compiler import Compiled, compile_schedule
from plait.driver.arrays import DeviceArray
from plait.graph.ir import Graph, Node
from plait.hand.fusion import Definition
from plait.program import Program, check_arrays
from plait.runtime.interpreted import is_interpreted
from plait.runtime.launch import runner_on
from plait.runtime.observe import name_kernels
from plait.runtime.targets import CPU, Machine, is_real_gpu, machine_for
from plait.schedule.schedule import Scheduler, Stage, Step
from plait.schedule.sorting import sort_stages
from plait.streams import gpu
from plait.streams.dispatch import first_promise, has_tensors, on_tensors, require_ours_on
from plait.streams.generated import Generated
from plait.streams.promise import TensorAsync
from plait.streams.results import layouts
from plait.streams.tensor import Tensor
from plait.trace import is_traced
from plait.trace.dispatch import refuse

_Layout = tuple[np.dtype[Any], tuple[int, ...], tuple[int, ...] | None]
"""An argument's dtype and shape, and its strides unless it is packed in C order."""
_PLAIN = frozenset({np.ndarray})


def _not_traceable(*args: Any) -> NoReturn:
    raise refuse("a scheduled program cannot be called in a fused function")


def _compile(fusion: Graph, steps: tuple[Step, ...], target: Machine, strides: Any) -> Compiled:
    with events.span("compile", "program"):
        compiled = compile_schedule(fusion, steps, target, dict(strides))
    name_kernels(compiled.plan, "program")
    return compiled


class ScheduledProgram(Program[Any]):
    """It keeps the calls made so far, so the schedule may change afterwards."""

    def __init__(self, definition: Definition, scheduler: Scheduler, target: str, device: str) -> None:
        flow, steps = scheduler.flow, tuple(scheduler.steps)
        self._definition, self._scheduler, self._inlined = definition, scheduler, _not_traceable
        self._inputs = [flow.graph.inputs[definition.trace.feeds.index(s)] for s in definition.trace.sources]
        self._targets: dict[Node, tuple[Node, ...]] = dict.fromkeys(flow.nests, ()) | {
            node: flow[target].siblings for node, (target, _) in sort_stages(flow)[1].items()
        }
        self._target, self._device = target, device
        self._variant = cache(partial(_compile, flow.graph, steps))
        self._runner, self._work = lru_cache(256)(self._bind), lru_cache(256)(self._launched)
        self._compiled = self._variant(machine_for(target, device), ())

    def __repr__(self) -> str:
        return f"<plait.Program ({', '.join(map(repr, self._definition.specs))})>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        specs = self._definition.specs
        if kwargs or len(args) != len(specs):
            got = f"the keyword `{next(iter(kwargs))}`" if kwargs else len(args)
            raise TypeError(f"the program takes its {len(specs)} inputs by position, but got {got}")
        if not (is_plain := _PLAIN.issuperset(map(type, args))):
            if has_tensors(args) and (first := first_promise(args)) is not None:
                return self._launch(first, args)
            if any(map(gpu.is_on_gpu, args)):
                gpu.common_device(args)  # before anything asks the driver
                return gpu.on_gpu(self._on_gpu, args, [*map(_ready, args, specs)])
            if has_tensors(args):
                return on_tensors(self, *args)
        given = [_ready(arg, spec) for arg, spec in zip(args, specs, strict=True)]
        key = [(a.dtype, a.shape, None if a.flags.c_contiguous else a.strides) for a in given]
        results = self._runner(CPU, *key)(*given)
        if not is_plain and any(map(arrays.is_tensor, args)):
            results = [arrays.to_torch(result) for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    def _on_gpu(self, *given: Any) -> Any:
        """Host arrays, as a launch has them, are copied with their strides."""
        key = [(x.dtype, x.shape, None if _is_packed(x) else x.strides) for x in given]
        results = self._runner(gpu.device_among(given), *key)(*given)
        return results[0] if len(results) == 1 else tuple(results)

    def _launch(self, first: TensorAsync, args: Sequence[Any]) -> Any:
        require_ours_on(first.device, args)
        pairs = zip(args, self._definition.specs, strict=True)
        arriving = [x if type(x) is TensorAsync else _ready(x, spec) for x, spec in pairs]
        work = self._work(first.device, *[(x.shape, x.dtype) for x in arriving])
        return work.call(
            first.stream, [x if type(x) is Tensor else y for x, y in zip(args, arriving, strict=True)]
        )

    def _launched(self, device: str, *inputs: tuple[tuple[int, ...], np.dtype[Any]]) -> Generated:
        sizes = bind_sizes(self._definition, [Spec(shape, dtype) for shape, dtype in inputs])
        results = [output.node for output in self._definition.trace.graph.outputs]
        out = [Spec([evaluate(size, sizes) for size in node.shape], node.dtype) for node in results]
        native = not is_interpreted(self._compiled.plan)
        run = (
            self
            if device == CPU
            else lambda *given: self._on_gpu(*map(_ready, given, self._definition.specs))
        )
        return Generated("program", layouts(out, device), lambda inputs: run, native)

    def computed_with(self, stage: Stage) -> tuple[Stage, ...]:
        if (node := self._scheduler.node_of(stage)) not in self._targets:
            raise ScheduleError(f"stage {stage.name} was made after this program was compiled")
        return tuple(self._scheduler[target] for target in self._targets[node])

    def _bind(self, device: str, *layouts: _Layout) -> Callable[..., Sequence[Any]]:
        sizes = bind_sizes(self._definition, [Spec(shape, dtype) for dtype, shape, _ in layouts])
        general = []  # inputs that are not packed get a kernel that takes their strides at run time
        for k, (node, (dtype, _, strides)) in enumerate(zip(self._inputs, layouts, strict=True)):
            if strides is not None:
                steps = {Symbol(f"s{k}_{axis}", None): s // dtype.itemsize for axis, s in enumerate(strides)}
                general.append((node, tuple(1 if step == 1 else s.size for s, step in steps.items())))
                sizes |= steps
        machine = self._compiled.target if device == self._device else machine_for(self._target, device)
        trace, plan = self._definition.trace, self._variant(machine, tuple(general)).plan
        run = runner_on(machine, plan, sizes, True, trace.constants)
        return trace.bind(run, sizes, gpu.taken if is_real_gpu(machine) else None)


def _is_packed(array: Any) -> bool:
    return bool(array.is_contiguous if type(array) is DeviceArray else array.flags.c_contiguous)


def _ready(value: Any, spec: Spec) -> Any:
    if type(value) is np.ndarray and value.dtype == spec.dtype and arrays.is_ready(value):
        return value
    if type(value) in (bool, int, float) and np.result_type(spec.dtype, value) == spec.dtype:
        return np.asarray(value, spec.dtype)
    if is_traced(value):
        raise refuse("a scheduled program takes real arrays, not the values of a trace or a Fusion")
    value = np.asarray(value) if isinstance(value, np.generic) else value
    if found := arrays.obstacle(value) if arrays.is_array(value) else (f"a {type(value).__name__}", None):
        raise ShapeError(f"the program was compiled for {spec}, but got {found[0]}", user_line(), found[1])
    return (
        arrays.view_of(value)
        if type(value) is DeviceArray or gpu.is_on_gpu(value)
        else arrays.prepared(value)
    )


def bind_sizes(definition: Definition, given: Sequence[Any]) -> dict[Symbol, int]:
    """The run-time extents of these arrays or Specs, if they are what the fusion takes."""
    names = [f"input {k}" for k in range(max(len(given), len(definition.specs)))]
    check_arrays(dict(zip(names, definition.specs, strict=False)), dict(zip(names, given, strict=False)))
    sizes = {
        symbol: extent
        for symbols, array in zip(definition.symbols, given, strict=True)
        for symbol, extent in zip(symbols, array.shape, strict=True)
        if symbol is not None and extent is not None
    }
    condition, complete = definition.trace.condition, all(None not in array.shape for array in given)
    if condition is not None and complete and not condition(given, sizes):
        raise ShapeError(
            f"the fusion cannot take the shapes {', '.join(str(tuple(array.shape)) for array in given)}",
            user_line(),
            "Run-time extents that meet in an operation must be equal, as they never broadcast. One that is "
            "reshaped must divide, one that is indexed must reach the index, and min and max need data.",
        )
    return sizes

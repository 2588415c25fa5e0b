"""For each target, a function from the arrays that a call passes to all of the kernel's outputs."""

from __future__ import annotations

import contextlib
import copy
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plait.base.errors import PlaitError
from plait.base.sizes import Size, evaluate, product
from plait.capture import arrays, mirror
from plait.capture.guards import Source
from plait.cpu.target import host_target
from plait.kernels.signature import Binding, Definition
from plait.kernels.variants import Variant, generalised
from plait.lang.eager import run_eagerly
from plait.lang.recording import Recorder, record_kernel
from plait.lang.tracer import InspectionError, Path
from plait.pipeline.transform import transform_pipelines
from plait.runtime.launch import runner_on
from plait.runtime.plan import Allocation, Launch, Plan, Runner
from plait.runtime.targets import Machine
from plait.tiles import ir
from plait.tiles.lower import lower_tiles

_FEW_PROGRAMS = 16

_WATCHED_EVENTS: tuple[str, ...] = ("PY_START", "PY_RESUME", "PY_THROW", "PY_RETURN", "PY_YIELD", "PY_UNWIND")
_WATCHED_EVENTS += ("LINE", "JUMP", "INSTRUCTION", "RAISE", "STOP_ITERATION")


def _completed(binding: Binding, passed: Sequence[bool], given: Sequence[Any]) -> list[Any]:
    """The arrays of a call, with zeros for those that it left out."""
    values, layouts = iter(given), zip(passed, binding.layouts, strict=True)
    return [next(values) if there else np.zeros(each.shape, each.dtype) for there, each in layouts]


def compiled_runner(
    definition: Definition,
    binding: Binding,
    passed: Sequence[bool],
    variant: Variant,
    sizes: tuple[Size, ...],
    target: Machine,
) -> Runner:
    code, inputs, recording = variant.code(target), definition.inputs, variant.recording
    if 0 in binding.grid:
        return lambda *given: tuple(_completed(binding, passed, given)[inputs:])
    tables, failures = recording.tables, recording.failures
    new = [(each.shape, each.dtype) for there, each in zip(passed, binding.layouts, strict=True) if not there]
    new += [((), np.dtype(np.int64))] * len(failures)
    allocations = tuple(Allocation(shape, dtype, tuple(range(len(shape))), True) for shape, dtype in new)
    taken = sum(passed) + len(tables)  # the plan takes the arrays that are passed, and then the tables
    given, made = iter(range(taken)), iter(range(taken, taken + len(new)))
    slots = [next(given if there else made) for there in passed]
    outputs = (*slots[inputs:], *made)
    loops = any(isinstance(step, ir.Loop | ir.While) for step in ir.walk(recording.kernel.body.steps))
    long = loops or evaluate(product(binding.grid), {}) > _FEW_PROGRAMS
    launch = Launch(code.loaded, (*slots[:inputs], *given, *outputs), sizes, long=long)
    run = runner_on(target, Plan(taken, allocations, (launch,), outputs), {}, True, tables)
    if not tables and not failures:
        return run

    def run_and_check(*given: Any) -> tuple[Any, ...]:
        results, count = run(*given, *tables), len(passed) - inputs
        for failed, error in zip(results[count:], failures, strict=True):
            if failed:
                raise copy.copy(error)
        return results[:count]

    return run_and_check


class _Rehearsal(mirror.Mirror):
    """Keeps a function's prints and stores from happening. Captured arrays stay what they are."""

    def _array(self, value: Any, source: Source) -> Any:
        return super()._array(value, source) if arrays.obstacle(value) else arrays.prepared(value).copy()


def _check_stages(kernel: ir.TileKernel) -> None:
    """Eager runs the plain loop, but refuses the annotations that compiling would."""
    if any(isinstance(step, ir.Loop) and step.pipeline for step in ir.walk(kernel.body.steps)):
        transform_pipelines(lower_tiles(kernel, host_target(), in_place=False))


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """A debugger's breakpoints must stop where there are values."""
    with contextlib.ExitStack() as restore:
        if (watcher := sys.gettrace()) is not None:
            sys.settrace(None)
            restore.callback(sys.settrace, watcher)
        monitoring: Any = getattr(sys, "monitoring", None)  # which pdb uses since Python 3.14
        if monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID):
            for event in _WATCHED_EVENTS:
                tool, number = monitoring.DEBUGGER_ID, getattr(monitoring.events, event)
                if (callback := monitoring.register_callback(tool, number, None)) is not None:
                    restore.callback(monitoring.register_callback, tool, number, callback)
        yield


def rehearse(
    definition: Definition, binding: Binding
) -> tuple[PlaitError | None, Mapping[Path, tuple[bool, ...]]]:
    """Trace as compiling would, unseen, since a run does not reach every branch and body.

    It finds nothing beyond a look at a value, or an effect that cannot be kept from happening.
    """
    arguments, grid, _ = generalised(definition, binding)
    with _unwatched(), (tracer := Recorder(grid)):
        stage = _Rehearsal(tracer, mirror.History(), specs=False, real_numbers=True, overload=None)
        try:
            constants = {name: stage.fixed(value) for name, value in binding.constants.items()}
            _check_stages(
                record_kernel(tracer, stage.fixed(definition.function), arguments, constants).kernel
            )
        except Exception as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            refused = frame.f_globals.get("__package__") == mirror.__package__
            if isinstance(error, PlaitError) and not refused and not isinstance(error, InspectionError):
                return error, tracer.weakness
        finally:
            stage.close()
    return None, tracer.weakness


def eager_runner(definition: Definition, binding: Binding, passed: Sequence[bool]) -> Runner:
    arguments = [
        replace(
            argument,
            shape=layout.shape,
            strides=None,
            variable=tuple(axis for axis, n in enumerate(argument.shape) if not isinstance(n, int)),
        )
        for argument, layout in zip(generalised(definition, binding)[0], binding.layouts, strict=True)
    ]
    grid: Any = binding.grid

    def run(*given: Any) -> tuple[Any, ...]:
        mistake, weakness = rehearse(definition, binding)
        values = _completed(binding, passed, given)
        if mistake is not None:  # it runs all the same, so that its prints can show what led there
            values[definition.inputs :] = [output.copy() for output in values[definition.inputs :]]
        try:
            run_eagerly(definition.function, arguments, grid, binding.constants, values, weakness)
        except Exception as error:  # another one may follow from the mistake
            if mistake is None or str(error) == str(mistake) or isinstance(error, BdbQuit):
                raise
        if mistake is not None:
            raise mistake
        return tuple(values[definition.inputs :])

    return run

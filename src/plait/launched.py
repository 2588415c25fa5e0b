"""A fused function's trace as a launch. The caller has traced and checked the guards; the rest is left to the
device thread, which compiles at its first run."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.base.errors import LaunchError, TraceError
from plait.base.sizes import dense_strides, evaluate
from plait.base.source import user_line
from plait.capture.mirror import Mirror
from plait.capture.results import Results
from plait.capture.spec import Spec
from plait.lang.memory import NO_STORE_TO_INPUT
from plait.streams.dispatch import first_promise, launch
from plait.streams.failures import READ_ONLY
from plait.streams.generated import Generated
from plait.streams.host import Layout, essential_strides, leaves_of, map_leaves
from plait.streams.promise import TensorAsync
from plait.trace import Number, Traced
from plait.trace.dispatch import NO_MUTATION, OUTSIDE
from plait.trace.layout import named_order

_USE_AN_OP = "a plait.op, which is never traced: its `out` gives the shapes that a launch needs."


class MutationError(LaunchError, TraceError):
    """Tracing ended at a write, so the function can be neither traced nor given read-only arguments."""


def refusal(error: TraceError) -> TraceError:
    """Why a function cannot be launched, from why it cannot be traced."""
    if error.remedy == NO_STORE_TO_INPUT:
        return MutationError(error.problem, error.line, error.remedy)
    if error.remedy == NO_MUTATION:
        return MutationError(error.problem, error.line, READ_ONLY)
    start = "Do that in" if error.remedy in (None, OUTSIDE) else f"{error.remedy}\nOr write"
    return TraceError(error.problem, error.line, f"{start} {_USE_AN_OP}")


def body(
    mirror: Mirror,
    results: Results,
    first: TensorAsync,
    args: tuple[Any, ...],
    name: str,
    native: bool,
    compile_and_bind: Callable[[], Callable[..., Sequence[Any]]],
) -> list[str]:
    """The statements that follow the guards."""
    guards = mirror.guards
    layouts = [_layout(leaf, first.device) for leaf in results.leaves]
    stream = f"{_first(mirror, args)}._stream"
    inputs = "".join(
        f"{mirror.at_launch.get(source, '{}').format(source.name)}, " for source in mirror.inputs
    )
    work = Generated(name, layouts, lambda inputs: compile_and_bind(), native)
    call = f"{guards.name(work.launch)}({stream}, ({inputs}))"
    # Such as np.shape(x): there is nothing to compute.
    return [f"out = {call}"] * bool(layouts) + [*results.lines, f"return {results.value}"]


def eager_body(
    mirror: Mirror, results: Results, first: TensorAsync, args: tuple[Any, ...], name: str, function: Any
) -> list[str]:
    """The trace gives only the shapes, and the device thread runs the function itself."""
    guards = mirror.guards
    specs = [Spec(*_layout(leaf, first.device)[:2]) for leaf in results.leaves]
    run = guards.name(functools.partial(_launch_eagerly, function, name, specs))
    lines = [f"out = {guards.name(specs)}", *results.lines]
    return [*lines, f"return {run}({_first(mirror, args)}, {results.value}, args, kwargs)"]


def _launch_eagerly(
    function: Any, name: str, specs: list[Spec], first: TensorAsync, described: Any, args: Any, kwargs: Any
) -> Any:
    places = {k: leaf for k, leaf in enumerate(leaves_of(described)) if type(leaf) is Spec}
    if {*map(id, specs)} - {*map(id, places.values())}:
        problem = 'a launch on the "eager" target returns arrays only in tuples, lists and dicts'
        raise TraceError(problem, user_line(), "Call the function on Tensors.")

    def run(*args: Any, **kwargs: Any) -> list[Any]:
        found = leaves_of(function(*args, **kwargs))
        return [found[k] for k in places]

    if not places:
        return described
    made = iter(launch(first.stream, name, run, args, kwargs, [*places.values()], as_tensors=False))
    return map_leaves(lambda leaf: next(made) if type(leaf) is Spec else leaf, described)


def _first(mirror: Mirror, args: tuple[Any, ...]) -> str:
    """The expression for the first TensorAsync. The guards pin the types of arguments, not of all items."""
    for k, value in enumerate(args):
        if type(value) is TensorAsync:
            return mirror.guards.let(f"args[{k}]")
        if isinstance(value, tuple | list | dict):
            break
    first = mirror.guards.let(f"{mirror.guards.name(first_promise)}((args, kwargs))")
    mirror.guards.require(f"{first}.device == {mirror.guards.name(mirror.device)}")
    return first


def _layout(leaf: Any, device: str) -> Layout:
    """The strides are those of a call on Tensors, so that what follows gives the same bits either way."""
    if type(leaf) is not Traced:
        example = np.asarray(leaf.example if type(leaf) is Number else leaf)
        shape, dtype, strides = example.shape, example.dtype, example.strides
    else:
        shape, steps = (tuple(evaluate(size, {}) for size in sizes) for sizes in leaf.layout)
        has_gaps = sum(abs(step) * (n - 1) for n, step in zip(shape, steps, strict=True)) >= math.prod(shape)
        if has_gaps and (leaf.memory is None or leaf.memory.source is None):  # a slice is computed alone
            steps = tuple(evaluate(size, {}) for size in dense_strides(shape, named_order("K", leaf.layout)))
        dtype, strides = leaf.dtype, tuple(step * leaf.dtype.itemsize for step in steps)
    return Layout(
        shape, dtype, essential_strides(shape, strides if all(shape) else None, dtype.itemsize), device
    )

"""A kernel's traces: one for each set of dtypes, constants and unit strides, whatever the sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from plait.base import events
from plait.base.errors import ShapeError
from plait.base.sizes import Size, Symbol, dense_strides, evaluate, symbols
from plait.base.source import user_line
from plait.capture.copies import likeness
from plait.capture.reachable import Reach
from plait.compiler.tiles import TileCode, tile_code
from plait.kernels.signature import PROGRAM_LIMIT, Binding, Definition
from plait.lang.arguments import Argument
from plait.lang.recording import Recorder, Recording, record_kernel, with_strides
from plait.lang.tracer import SIZE_LIMIT
from plait.runtime.targets import Machine

_MOST_VARIANTS = 256


def generalised(
    definition: Definition, binding: Binding
) -> tuple[tuple[Argument, ...], tuple[Size, ...], dict[Symbol, Size]]:
    """The arguments and the grid in symbols, and the value of each symbol in this call."""
    values: dict[Symbol, Size] = {}

    def symbol(name: str, low: int, limit: int, value: Size) -> Size:
        values[made := Symbol(name, low, limit)] = value
        return made.size

    def extent(axis: str | int) -> Size:
        if isinstance(axis, int) or axis in binding.constants:
            return axis if isinstance(axis, int) else binding.sizes[axis]
        return symbol(f"size_{axis}", 0, SIZE_LIMIT, binding.sizes[axis])

    arguments = []
    for k, (name, layout) in enumerate(zip(definition.names, binding.layouts, strict=True)):
        given = dense_strides(layout.shape) if layout.strides is None else layout.strides
        # No element depends on the stride of an axis of 1, nor on any of an empty array's.
        idle = [n == 1 or 0 in layout.shape for n in layout.shape]
        given = tuple(0 if unused else step for unused, step in zip(idle, given, strict=True))
        if any(isinstance(step, int) and abs(step) >= SIZE_LIMIT for step in given):
            raise ShapeError(f"a stride of `{name}` is 2**40 elements or more", user_line(), "Pass a copy.")
        unit = (
            len(given) - 1 if any(idle[-1:]) else max((a for a, s in enumerate(given) if s == 1), default=-1)
        )
        strides = tuple(
            1 if axis == unit else symbol(f"stride{k}_{axis}", -SIZE_LIMIT, SIZE_LIMIT, step)
            for axis, step in enumerate(given)
        )
        shape, scalar = tuple(map(extent, definition.axes[k])), definition.scalar(k, layout)
        arguments.append(Argument(name, layout.dtype, shape, strides, k >= definition.inputs, scalar))
    grid = binding.grid
    if callable(definition.grid):  # an empty grid is never launched
        grid = tuple(symbol(f"grid{axis}", 1, PROGRAM_LIMIT, n) for axis, n in enumerate(grid))
    return tuple(arguments), tuple(n or 1 for n in grid), values


def _launched(
    definition: Definition, grid: tuple[Size, ...], constants: Mapping[str, Any], sizes: Mapping[Symbol, int]
) -> dict[Symbol, int] | None:
    """The grid of a call with these sizes, so that the verifier blames no program that never runs."""
    named = {s.name.removeprefix("size_"): n for s, n in sizes.items() if s.name.startswith("size_")}
    try:
        extents = definition.grid_for(named, constants)
    except Exception:  # so would that call
        return None
    if 0 in extents or len(extents) != len(grid):
        return None
    return {
        symbol: evaluate(n, {}) for size, n in zip(grid, extents, strict=True) for symbol in symbols(size)
    }


@dataclass(frozen=True, slots=True)
class Variant:
    """`is_fresh` says whether all that the function could read besides its arguments is as it was."""

    name: str
    recording: Recording
    is_fresh: Callable[[], bool]
    _codes: dict[Machine, TileCode]

    def code(self, target: Machine) -> TileCode:
        if target not in self._codes:
            with events.span("compile", self.name):
                self._codes[target] = tile_code(self.recording.kernel, target)
            events.name_kernel(self._codes[target].loaded, self.name)
        return self._codes[target]


def _unplaced(arguments: tuple[Argument, ...]) -> tuple[Argument, ...]:
    return tuple(replace(argument, strides=None) for argument in arguments)


_of_copies: dict[Hashable, Variant] = {}
"""A worker unpickles a kernel anew for each task. These are earlier copies' traces, by their likeness."""


class Variants:
    def __init__(self, definition: Definition, is_copy: bool = False) -> None:
        self._definition, self.is_copy = definition, is_copy
        self._known: dict[Hashable, Variant] = {}
        self._pinned: dict[Hashable, Variant] = {}

    def find(self, binding: Binding) -> tuple[Variant, tuple[Size, ...]]:
        """The trace for a call, and the values of its sizes."""
        arguments, grid, values = generalised(self._definition, binding)
        key = arguments, grid, binding.key
        if (variant := self._known.get(key)) is None or not variant.is_fresh():
            if len(self._known) >= _MOST_VARIANTS:
                self._known.clear()
            variant = self._known[key] = self._trace(arguments, grid, binding)
        return variant, tuple(values[symbol] for symbol in variant.recording.kernel.sizes)

    def pinned(self, bindings: Sequence[Binding]) -> tuple[Variants, Callable[[], bool]]:
        """The present traces for these calls, which serve any strides, and a test that they are fresh.

        It is for code that is made later, on a device thread, when the function might read other values.
        """
        kept = Variants(self._definition)
        for binding in bindings:
            arguments, grid, _ = generalised(self._definition, binding)
            kept._pinned[_unplaced(arguments), grid, binding.key] = self.find(binding)[0]
        tests = [variant.is_fresh for variant in kept._pinned.values()]
        return kept, tests[0] if len(tests) == 1 else lambda: all(test() for test in tests)

    def _trace(self, arguments: Any, grid: Any, binding: Binding) -> Variant:
        definition, constants = self._definition, binding.constants
        if pinned := self._pinned.get((_unplaced(arguments), grid, binding.key)):
            return Variant(definition.name, with_strides(pinned.recording, arguments), lambda: True, {})
        reach = definition.reach(constants)
        if not self.is_copy:
            return self._record(arguments, grid, constants, reach)
        own = definition.function, definition.signature, definition.grid, definition.out
        key = likeness((own, sorted(constants.items()))), arguments, grid
        # The earlier copy's guards cover the insides of what the two share, such as a module's settings.
        if (earlier := _of_copies.get(key)) is not None and earlier.is_fresh():
            mine = reach.guard()
            return replace(earlier, is_fresh=lambda: mine() and earlier.is_fresh())
        if len(_of_copies) >= _MOST_VARIANTS:
            _of_copies.clear()
        variant = _of_copies[key] = self._record(arguments, grid, constants, reach)
        return variant

    def _record(self, arguments: Any, grid: Any, constants: Mapping[str, Any], reach: Reach) -> Variant:
        definition = self._definition
        with events.span("trace", definition.name), (tracer := Recorder(grid)):
            recording = record_kernel(tracer, definition.function, arguments, constants)
        if callable(definition.grid):
            kernel = replace(recording.kernel, grid=partial(_launched, definition, grid, dict(constants)))
            recording = replace(recording, kernel=kernel)
        return Variant(definition.name, recording, reach.guard(), {})

"""The program that a kernel compiles to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from plait.base.errors import ShapeError
from plait.base.source import user_line
from plait.capture import trust
from plait.capture.spec import Spec
from plait.compiler import Kernel
from plait.compiler.tiles import TileCode
from plait.graph.ir import Graph
from plait.kernels import operands
from plait.kernels.constants import frozen
from plait.kernels.signature import Binding, Definition
from plait.program import Program, dtype_name, spec_of
from plait.streams.promise import TensorAsync
from plait.tiles.printer import format_tiles

_ANY_SIZE = 64


def examples(definition: Definition, given: Sequence[Any], constants: Mapping[str, Any]) -> list[Any]:
    """The arguments of `compile`, with a number for each None in a Spec. No trace depends on that number."""
    values = [
        spec_of(x)
        if type(x) in (Spec, TensorAsync)
        else operands.usable(operands.viewed(definition, k, x), False)
        for k, x in enumerate(given)
    ]
    known: dict[Any, Any] = {
        name: n for name, n in definition.with_defaults(constants).items() if n is not None
    }
    for axes, value in zip(definition.axes, values, strict=True):
        known = {
            a: n for a, n in zip(axes, getattr(value, "shape", ()), strict=False) if n is not None
        } | known

    def extent(axis: str | int) -> Any:
        if axis in definition.constants and axis not in known:
            problem = f"the size {axis} is a constant of `{definition.name}`, and cannot be left open"
            raise ShapeError(problem, user_line(), f"Give the extent in the Spec, or pass {axis}=...")
        return axis if isinstance(axis, int) else known.get(axis, _ANY_SIZE)

    for k, (axes, spec) in enumerate(zip(definition.axes, values, strict=True)):
        if type(spec) is Spec and len(axes) == len(spec.shape):
            shape = [extent(axis) if n is None else n for axis, n in zip(axes, spec.shape, strict=True)]
            values[k] = Spec(shape, spec.dtype)
    return values


class _Generated(Kernel):
    """Its "graph" is the tile IR."""

    def __init__(self, name: str, code: Any) -> None:
        super().__init__(name, code, (), Graph((), (), ()))
        self._tiles: TileCode = code

    def source(self, stage: str) -> str:
        if stage == "graph":
            return f"# {self.name}\n{format_tiles(self._tiles.kernel)}"
        return super().source(stage)


class KernelProgram(Program[Any], trust.SelfGuarding):
    """It fixes the dtypes and the constants. Other sizes, and strides, may be any."""

    def __init__(
        self, kernel: Callable[..., Any], definition: Definition, binding: Binding, code: TileCode
    ) -> None:
        self._kernel, self._definition, self._binding = kernel, definition, binding
        self._generated = _Generated(definition.name, code)
        self._inlined = kernel

    @property
    def kernels(self) -> Sequence[Kernel]:
        return (self._generated,)

    def source(self, stage: str) -> str:
        return self._generated.source(stage)

    def __repr__(self) -> str:
        return f"<plait.Program {self._definition.name} {self._definition.signature}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        definition, fixed = self._definition, self._binding.constants
        given, constants = definition.arrange(args, kwargs)
        for name, value in constants.items():
            if name not in fixed or frozen(value) != frozen(fixed[name]):
                self._refuse(f"{name}={fixed.get(name)!r}", repr(value))
        for k, (layout, value) in enumerate(zip(self._binding.layouts, given, strict=True)):
            if value is None or (type(value) is np.ndarray and value.dtype == layout.dtype):
                continue
            if type(value) in operands.NUMBERS and np.result_type(layout.dtype, value) == layout.dtype:
                given[k] = layout.dtype.type(value).item() if layout.weak else layout.dtype.type(value)
            elif (
                dtype := dtype_name(value if hasattr(value, "dtype") else np.asarray(value))
            ) != layout.dtype.name:
                self._refuse(f"{layout.dtype} as `{definition.names[k]}`", dtype)
        return self._kernel(*given, **fixed)

    def _refuse(self, wanted: str, found: str) -> None:
        problem = f"the program was compiled for {wanted}, but got {found}"
        raise ShapeError(problem, user_line(), "Compile another, or call the kernel itself.")

"""The arrays that a kernel is traced for, and what its function gets for each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from plait.base.dtypes import DType
from plait.base.errors import TraceError
from plait.base.sizes import Shape, dense_strides
from plait.base.source import Line
from plait.lang.memory import Buffer, load, new_array
from plait.lang.tracer import KernelTracer
from plait.lang.vector import node_of, wrap
from plait.loops.ir import Array


@dataclass(frozen=True, slots=True)
class Argument:
    """Strides count elements, and are those of C order if not given.

    An input of shape () may arrive as a `scalar` in place of a buffer: a "weak" one promotes like a Python
    number. The kernel sees an extent that is an int as a constant, unless its axis is `variable`.
    """

    name: str
    dtype: DType
    shape: Shape
    strides: Shape | None = None
    writable: bool = False
    scalar: Literal["weak", "strong"] | None = None
    variable: tuple[int, ...] = ()

    def array(self) -> Array:
        strides = dense_strides(self.shape) if self.strides is None else self.strides
        return new_array(self.name, self.dtype, "output" if self.writable else "input", self.shape, strides)


def run_body(
    tracer: KernelTracer,
    function: Callable[..., object],
    given: Sequence[tuple[Argument, Array]],
    constants: Mapping[str, object],
) -> None:
    """Call a kernel's function, for one program."""
    values: list[Any] = []
    for argument, array in given:
        known = [isinstance(n, int) and axis not in argument.variable for axis, n in enumerate(array.shape)]
        values.append(Buffer(array, tracer.root, known))
        if argument.scalar:
            values[-1] = wrap(tracer, node_of(load(values[-1], (), ())), argument.scalar == "weak")
    try:
        returned = function(*values, **constants)
        tracer.root.finish()
    finally:
        tracer.root.open = False
    items = returned if isinstance(returned, tuple) else (returned,)
    if not all(item is None or isinstance(item, Buffer) for item in items):
        code = getattr(function, "__code__", None)
        raise TraceError(
            "a kernel returns a value, which would be lost",
            code and Line(code.co_filename, code.co_firstlineno),
            "Write results into the outputs with pl.store. The call returns those.",
        )

"""A kernel on a stream. The caller binds and traces, so a launch computes what a call just then would."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plait.capture.spec import Spec
from plait.driver.arrays import DeviceArray
from plait.driver.libraries import library_of
from plait.kernels import operands
from plait.kernels.signature import Binding, Definition
from plait.streams.dispatch import refuse_write, require_ours_on
from plait.streams.generated import Generated
from plait.streams.promise import TensorAsync
from plait.streams.results import layouts
from plait.streams.tensor import Tensor, array_for


def kind_of(value: Any) -> object:
    """What a call's key holds for an argument that is not an ndarray."""
    if (kind := type(value)) is TensorAsync:
        return value._layout
    if kind is Tensor:
        return kind, value.shape, value.dtype, value._array.strides, value._array.device
    if kind is DeviceArray:
        return value.device, value.shape, value.dtype, value.strides, value.writeable
    return kind if kind in operands.NUMBERS else library_of(value) or kind


def inputs_of(definition: Definition, given: Sequence[Any], device: str) -> list[Any]:
    """The inputs as numbers, arrays that kernels can read, Tensors and TensorAsyncs."""
    if any(value is not None for value in given[definition.inputs :]):
        raise refuse_write(f"the kernel `{definition.name}`")
    inputs = list(given[: definition.inputs])
    require_ours_on(device, inputs)
    for k, value in enumerate(inputs):
        if type(value) in (Tensor, TensorAsync):
            operands.viewed(definition, k, np.empty(0, value.dtype))  # raises for a dtype that is not fused
        else:
            foreign = hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)
            view = operands.viewed(definition, k, array_for(value, device) if foreign else value)
            inputs[k] = operands.usable(view, False)
    return inputs


def described(inputs: Sequence[Any]) -> list[Any]:
    """The inputs as `out=` sees them."""
    return [x if operands.is_number(x) else Spec(x.shape, x.dtype) for x in inputs]


def placed(binding: Binding, values: Sequence[Any]) -> Binding:
    """With the strides that the arrays have, once they are there. None stands for a new output."""
    pairs = zip(values, binding.layouts, strict=True)
    return replace(binding, layouts=tuple(old if x is None else operands.layout_of(x) for x, old in pairs))


def by_strides(prepare: Callable[[Sequence[Any]], Callable[..., Any]]) -> Callable[..., Any]:
    """The function that `prepare` gives for its arguments, which differ in nothing else from call to call."""
    known: dict[Hashable, Callable[..., Any]] = {}

    def call(*values: Any) -> Any:
        key = tuple([(getattr(x, "strides", None), getattr(x, "device", None)) for x in values])
        if key not in known:
            known[key] = prepare(values)
        return known[key](*values)

    return call


def launcher(
    definition: Definition,
    binding: Binding,
    inputs: Sequence[Any],
    prepare: Callable[[Sequence[Any]], Callable[..., Any]],
    native: bool,
) -> Callable[..., Any]:
    """The function for calls on inputs like these. `prepare` compiles, on the device thread, given data."""
    first = next(k for k, value in enumerate(inputs) if type(value) is TensorAsync)
    out = layouts(binding.layouts[definition.inputs :], inputs[first].device)
    call = Generated(definition.name, out, prepare, native).call
    return lambda *args: call(args[first]._stream, args)

"""A kernel on a stream. The caller binds and traces, so a launch computes what a call just then would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plait.capture.spec import Spec
from plait.kernels import operands
from plait.kernels.signature import Binding, Definition
from plait.streams.dispatch import launch, refuse_write
from plait.streams.promise import TensorAsync
from plait.streams.tensor import Tensor, host_array


def kind_of(value: Any) -> object:
    """What a call's key holds for an argument that is not an ndarray."""
    if (kind := type(value)) is TensorAsync:
        return value._layout
    return (kind, value.shape, value.dtype, value._array.strides) if kind is Tensor else kind


def inputs_of(definition: Definition, given: Sequence[Any], device: str) -> list[Any]:
    """The inputs as numbers, ndarrays that kernels can read, Tensors and TensorAsyncs."""
    if any(value is not None for value in given[definition.inputs :]):
        raise refuse_write(f"the kernel `{definition.name}`")
    inputs = list(given[: definition.inputs])
    for k, value in enumerate(inputs):
        if type(value) in (Tensor, TensorAsync):
            operands.viewed(
                definition, k, np.empty(0, value.dtype)
            )  # it raises for a dtype that is not fused
        else:
            foreign = hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)
            view = operands.viewed(definition, k, host_array(value, device) if foreign else value)
            inputs[k] = operands.usable(view, False)
    return inputs


def described(inputs: Sequence[Any]) -> list[Any]:
    """The inputs as `out=` sees them."""
    return [x if operands.is_number(x) else Spec(x.shape, x.dtype) for x in inputs]


def placed(binding: Binding, inputs: Sequence[Any]) -> Binding:
    """With the strides that the inputs will have on the device thread."""
    layouts = list(binding.layouts)
    for k, x in enumerate(inputs):
        if type(x) is TensorAsync:
            strides = x._layout.strides
        elif type(x) is Tensor or type(x) is np.ndarray:
            strides = (x._array if type(x) is Tensor else np.empty_like(x)).strides
        else:
            continue
        layouts[k] = replace(layouts[k], strides=tuple(stride // x.itemsize for stride in strides))
    return replace(binding, layouts=tuple(layouts))


def launcher(
    definition: Definition,
    binding: Binding,
    inputs: Sequence[Any],
    prepare: Callable[[Sequence[Any]], Callable[..., Any]],
) -> Callable[..., Any]:
    """The function for calls on inputs like these. `prepare` compiles, on the device thread, given data."""
    first = next(k for k, value in enumerate(inputs) if type(value) is TensorAsync)
    specs = [Spec(each.shape, each.dtype) for each in binding.layouts[definition.inputs :]]  # type: ignore[arg-type]
    out, name = specs[0] if len(specs) == 1 else tuple(specs), definition.name
    call: Callable[..., Any] | None = None

    def run(*arrays: Any) -> Any:
        nonlocal call
        call = call or prepare(arrays)
        return call(*arrays)

    return lambda *args: launch(args[first]._stream, name, run, args, {}, out, False)

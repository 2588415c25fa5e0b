"""The arguments' types choose between running here and launching: for ops, kernels and programs.

A fused function makes the same choice in its guards. Every launch then takes one road, `stream.submit`: from
`launch` here for Python, and from `Generated` for generated code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextvars import copy_context
from types import MethodType
from typing import Any

import numpy as np

from plait.base.errors import ShapeError
from plait.driver.arrays import DeviceArray
from plait.streams import results
from plait.streams.devices import CPU, mixed, require_device
from plait.streams.failures import READ_ONLY, WriteError
from plait.streams.failures import refuse_write as refuse_write
from plait.streams.host import CONTAINERS, DEEPEST, frozen, leaves_of, map_leaves, read_only
from plait.streams.promise import TensorAsync
from plait.streams.stream import Stream, Work, snapshot, submit
from plait.streams.tensor import Tensor, array_for, computed, holding, tensor, uploaded

_PLACE = object()  # of an array in a container
_OURS = frozenset({Tensor, TensorAsync})
_AS_THEY_ARE = frozenset({*_OURS, float, int, bool, str, type(None)})


def first_promise(values: Iterable[Any], outer: tuple[int, ...] = ()) -> TensorAsync | None:
    """The first TensorAsync among `values`, or inside their tuples, lists and dicts."""
    for value in values:
        if type(value) is TensorAsync:
            return value
        if isinstance(value, CONTAINERS) and id(value) not in outer and len(outer) < DEEPEST:
            found = first_promise(value.values() if isinstance(value, dict) else value, (*outer, id(value)))
            if found is not None:
                return found
    return None


def has_tensors(args: Iterable[Any]) -> bool:
    """Whether one of these very values is a Tensor or a TensorAsync."""
    return not _OURS.isdisjoint(map(type, args))


def is_host_array(value: Any) -> bool:
    """Whether it is an array of NumPy or of another library."""
    return hasattr(type(value), "__dlpack__") and type(value) is not Tensor


def on_tensors(function: Callable[..., Any], /, *args: Any) -> Any:
    """The overload that runs here, for a function on ndarrays. A Tensor that is passed returns as itself."""
    views = list(args)
    for k, arg in enumerate(args):
        if type(arg) is Tensor:
            views[k] = arg._array.view()
        elif type(arg) is not np.ndarray and is_host_array(arg):
            require_device(arg, CPU)

    def as_tensor(result: Any) -> Any:
        for view, arg in zip(views, args, strict=True):
            if result is view:
                return tensor(arg)
        return computed(result) if type(result) is np.ndarray or not is_host_array(result) else tensor(result)

    return map_leaves(as_tensor, function(*views))


def launch(
    stream: Stream,
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
    as_tensors: bool = True,
) -> Any:
    """Call `function` on the device thread, with a read-only Tensor, or else ndarray, for each array."""
    device, inputs, tree, outline = stream._device, args, None, None
    try:
        layouts = [results.packed(out.shape, out.dtype, device)]
    except (AttributeError, TypeError):
        layouts, outline = results.layouts(out, device), results.outline(out)
    for value in args:
        if type(value) not in _AS_THEY_ARE:
            inputs, tree = _flat(args, kwargs, device)
            break
    else:
        if kwargs:
            inputs, tree = _flat(args, kwargs, device)
    call = (copy_context(), function, as_tensors, tree, outline, layouts)
    work: Work = MethodType(_run, call)
    if device != CPU:
        require_ours_on(device, leaves_of((args, kwargs)))
        work = functools.partial(_run_on_gpu, device, as_tensors, work)
    made = submit(stream, name, work, inputs, layouts, False)
    return made[0] if outline is None else results.filled(outline, made)


def require_ours_on(device: str, values: Iterable[Any]) -> None:
    for value in values:
        if type(value) in _OURS and value.device != device:
            raise mixed(device, value.device)


def _flat(args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> tuple[tuple[Any, ...], Any]:
    """The arguments as the queue holds them: from the first container on, the arrays and their places."""
    inputs: list[Any] = []
    for value in args:
        if kwargs or isinstance(value, CONTAINERS):
            break
        inputs.append(kept(value, device))
    if not kwargs and len(inputs) == len(args):
        return tuple(inputs), None
    start = len(inputs)

    def taken(leaf: Any) -> Any:
        if type(leaf) not in _OURS and not is_host_array(leaf):
            return leaf
        inputs.append(kept(leaf, device))
        return _PLACE

    containers = map_leaves(taken, (args[start:], kwargs))
    return tuple(inputs), (start, containers)


def kept(value: Any, device: str) -> Any:
    """An argument as the queue holds it: another library's array is copied."""
    copied = type(value) not in _AS_THEY_ARE and (is_host_array(value) or type(value) is DeviceArray)
    return snapshot(array_for(value, device)) if copied else value


def _run_on_gpu(device: str, as_tensors: bool, run: Callable[[list[Any]], Any], args: list[Any]) -> Any:
    for k, value in enumerate(args):
        value = value._array if type(value) is Tensor else value
        if type(value) is np.ndarray and as_tensors:
            value = uploaded(value, device)
        if type(value) is DeviceArray:
            args[k] = value.view(writeable=False) if as_tensors else frozen(value.download())
    return run(args)


def _run(call: tuple[Any, ...], args: list[Any]) -> list[Any]:
    context, function, as_tensors, tree, outline, layouts = call
    for k, value in enumerate(args):
        if type(value) is Tensor:
            if type(value._array) is DeviceArray:  # on a GPU's stream it has been taken out
                raise mixed(CPU, value.device)
            value = read_only(value._array)
        if type(value) is np.ndarray:
            args[k] = holding(value) if as_tensors else value.view()
        elif type(value) is DeviceArray:
            args[k] = holding(value)
    kwargs = {}
    if tree is not None:
        start, containers = tree
        arrays = iter(args[start:])
        args[start:], kwargs = map_leaves(lambda leaf: next(arrays) if leaf is _PLACE else leaf, containers)
    try:
        found = results.flattened(context.run(function, *args, **kwargs), outline)
    except ValueError as error:
        if type(error) in (ValueError, ShapeError) and "read-only" in str(error):
            raise WriteError(f"the launch wrote to a read-only array: {error}", None, READ_ONLY) from error
        raise
    return results.settled(found, layouts)

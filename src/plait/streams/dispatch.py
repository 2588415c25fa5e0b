"""The arguments' types choose between running here and launching: for ops, kernels and programs.

A fused function makes the same choice in its guards, and then takes the same road, `stream.submit`.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from plait.base import events
from plait.base.errors import ShapeError
from plait.streams import results
from plait.streams.failures import READ_ONLY, WriteError
from plait.streams.failures import refuse_write as refuse_write
from plait.streams.host import DEEPEST, Array, map_leaves, read_only
from plait.streams.promise import TensorAsync
from plait.streams.stream import Stream, snapshot, submit
from plait.streams.tensor import Tensor, holding, host_array, unwrapped, wrapped

_CONTAINERS = (tuple, list, dict)
_SCALARS = frozenset({float, int, bool, str, type(None)})


def first_promise(values: Iterable[Any], depth: int = DEEPEST) -> TensorAsync | None:
    """The first TensorAsync among `values`, or inside their tuples, lists and dicts."""
    for value in values:
        if type(value) is TensorAsync:
            return value
        if depth and isinstance(value, _CONTAINERS):
            found = first_promise(value.values() if isinstance(value, dict) else value, depth - 1)
            if found is not None:
                return found
    return None


def has_tensors(args: Iterable[Any]) -> bool:
    """Whether one of these very values is a Tensor or a TensorAsync."""
    return any(type(value) is Tensor or type(value) is TensorAsync for value in args)


def is_host_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (hasattr(type(value), "__dlpack__") and type(value) is not Tensor)


def dispatch(
    function: Callable[..., Any],
    prepare: Callable[..., tuple[Any, Callable[..., Any]]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    name: str | None = None,
) -> Any:
    """Both overloads for a function on ndarrays.

    For a launch, `prepare(*args, **kwargs)` gives its `out`, and what the device thread is to call.
    """
    if (first := first_promise((args, kwargs))) is None:
        views = [unwrapped(arg) for arg in args]
        given = {id(view): arg for view, arg in zip(views, args, strict=True) if type(arg) is Tensor}
        result = function(*views, **kwargs)
        return map_leaves(lambda leaf: given[id(leaf)] if id(leaf) in given else _as_tensor(leaf), result)
    out, run = prepare(*args, **kwargs)
    name = name or events.name_of(getattr(function, "__self__", function))
    return launch(first._stream, name, run, args, kwargs, out, np.ndarray.view)


def _as_tensor(value: Any) -> Any:
    return holding(host_array(value, "cpu").view()) if is_host_array(value) else wrapped(value)


def launch(
    stream: Stream,
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
    present: Callable[[Array], Any] = holding,
) -> Any:
    """Call `function` on the device thread, with `present(array)` for each array among its arguments."""
    device = stream._device
    layouts = results.layouts(out, device)
    inputs: list[Any] = []
    for value in args:
        kind = type(value)
        if kind is TensorAsync or kind in _SCALARS:
            inputs.append(value)
        elif isinstance(value, _CONTAINERS):
            break
        else:
            inputs.append(_kept(value, device))
    tree = None
    if kwargs or len(inputs) < len(args):
        rest = args[len(inputs) :], kwargs
        tree = len(inputs), map_leaves(lambda leaf: inputs.append(_kept(leaf, device)), rest, copy=True)
    shape = None if len(layouts) == 1 and not isinstance(out, _CONTAINERS) else results.outline(out)
    work = functools.partial(_run, contextvars.copy_context(), function, present, tree, shape, layouts)
    made = submit(stream, name, work, inputs, layouts)
    return made[0] if shape is None else results.filled(shape, made)


def _kept(value: Any, device: str) -> Any:
    """An argument as the queue holds it."""
    if type(value) is Tensor:
        return read_only(value._array)
    return snapshot(host_array(value, device)) if is_host_array(value) else value


def _run(
    context: contextvars.Context,
    function: Callable[..., Any],
    present: Callable[[Array], Any],
    tree: tuple[int, Any] | None,
    outline: Any,
    layouts: list[Any],
    values: list[Any],
) -> list[Array]:
    args = [present(value) if type(value) is np.ndarray else value for value in values]
    kwargs = {}
    if tree is not None:
        leaves = iter(args[tree[0] :])
        rest, kwargs = map_leaves(lambda _: next(leaves), tree[1], copy=True)
        args[tree[0] :] = rest
    try:
        found = results.flattened(context.run(function, *args, **kwargs), outline)
    except ValueError as error:
        if type(error) in (ValueError, ShapeError) and "read-only" in str(error):
            raise WriteError(f"the launch wrote to a read-only array: {error}", None, READ_ONLY) from error
        raise
    return results.settled(found, layouts)

"""What `out` promises of a function's results, and holding the function to it."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait.base.errors import LaunchError, ShapeError
from plait.base.source import user_line
from plait.driver.arrays import PLAIT, DeviceArray, empty
from plait.driver.memory import Block
from plait.runtime import memory
from plait.streams.devices import CPU
from plait.streams.host import (
    CONTAINERS,
    Array,
    Layout,
    byte_strides,
    essential_strides,
    frozen,
    is_frozen,
    is_numeric,
    laid_out,
    leaves_of,
    map_leaves,
    read_only,
)
from plait.streams.promise import TensorAsync
from plait.streams.tensor import Tensor, array_for, uploaded

_describe = operator.attrgetter("shape", "dtype", "strides")
_REMEDY = "Return what `out` says, or correct `out`."


def layouts(out: Any, device: str) -> list[Layout]:
    """One for each result. They are packed in C order."""
    return [_layout(spec, device) for spec in leaves_of(out)]


def _layout(spec: Any, device: str) -> Layout:
    try:
        shape, dtype = spec.shape, spec.dtype
    except AttributeError:
        raise TypeError(
            f"`out` gives a Spec, anything with a shape and a dtype, or a tuple of those, but got {spec!r}"
        ) from None
    return packed(tuple(shape), dtype, device)


@functools.lru_cache(maxsize=1024)
def packed(shape: tuple[Any, ...], dtype: Any, device: str) -> Layout:
    if any(extent is None or operator.index(extent) < 0 for extent in shape):
        problem = f"`out` has the shape {shape}, but a result's extents must be known at the launch"
        raise ShapeError(problem, user_line(), "Work them out from the shapes of the arguments.")
    dtype = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    if not is_numeric(dtype):
        raise TypeError(f"a Tensor holds bools and numbers, but `out` has the dtype {dtype}")
    shape = tuple(map(operator.index, shape))
    return Layout(shape, dtype.newbyteorder("="), essential_strides(shape, None, dtype.itemsize), device)


def outline(out: Any) -> Any:
    """The containers of `out` around None. Its leaves may be arrays, which must not be kept alive."""
    return map_leaves(lambda _: None, out)


def filled(outline: Any, leaves: Sequence[Any]) -> Any:
    rest = iter(leaves)
    return map_leaves(lambda _: next(rest), outline)


def flattened(result: Any, outline: Any) -> list[Any]:
    """The leaves of a result, in the order of the outline's."""
    if outline is None:
        return [result]
    if not outline and result is None:
        return []
    if isinstance(outline, dict):
        if not isinstance(result, dict) or result.keys() != outline.keys():
            raise _contradiction(f"a dict with the keys {list(outline)}", result)
        return [leaf for key, inner in outline.items() for leaf in flattened(result[key], inner)]
    if not isinstance(result, tuple | list) or len(result) != len(outline):
        raise _contradiction(f"{len(outline)} results", result)
    return [leaf for item, inner in zip(result, outline, strict=True) for leaf in flattened(item, inner)]


def _contradiction(promised: str, result: Any) -> ShapeError:
    if isinstance(result, dict):
        found = f"a dict with the keys {list(result)}"
    elif isinstance(result, CONTAINERS):
        found = f"a {type(result).__name__} of {len(result)}"
    elif hasattr(result, "shape") and hasattr(result, "dtype"):
        found = f"shape {tuple(result.shape)} and dtype {result.dtype}"
    else:
        found = "None" if result is None else f"a value of type {type(result).__name__}"
    return ShapeError(f"`out` promised {promised}, but the function returned {found}", None, _REMEDY)


def checked(value: Any, layout: Layout) -> Any:
    """A result as an array on the layout's device, if it is what the layout promised."""
    if type(value) is TensorAsync:
        problem = "the function returned a TensorAsync, which it did not get as an argument"
        raise LaunchError(problem, None, "Pass it to the launch as an argument, and it arrives as a Tensor.")
    array: Any = None
    if type(value) in (bool, int, float, complex):
        array = np.asarray(value, np.result_type(layout.dtype, value))
    elif (
        is_numeric(value.dtype)
        if isinstance(value, np.ndarray | np.generic)
        else hasattr(value, "__dlpack__") or type(value) is DeviceArray
    ):
        array = array_for(value, layout.device)
    if array is None or array.shape != layout.shape or array.dtype != layout.dtype:
        raise _contradiction(f"shape {layout.shape} and dtype {layout.dtype}", value)
    return array if layout.device == CPU or type(array) is DeviceArray else uploaded(array, layout.device)


def settled(values: list[Any], layouts: Sequence[Layout]) -> list[Any]:
    """Turn a launch's results, of which this list has the caller's only references, into frozen arrays.

    A value must never change, so one is copied if anybody could still write to its memory: the function
    may have returned a buffer that it fills again, or a view of the caller's Tensor.
    """
    for k, layout in enumerate(layouts):
        if type(values[k]) is Tensor:
            values[k] = values[k]._array
        if layout.device != CPU:
            _settle_on_gpu(values, k, layout)
            continue
        if type(values[k]) is not np.ndarray or _describe(values[k]) != layout[:3]:
            values[k] = laid_out(checked(values[k], layout), layout)
        if _is_private(values, k):
            frozen(values[k])
        elif is_frozen(values[k]):
            values[k] = read_only(values[k])
        else:
            values[k] = frozen(laid_out(memory.aligned_copy(values[k]), layout))
    return values


def _settle_on_gpu(values: list[Any], k: int, layout: Layout) -> None:
    values[k] = checked(values[k], layout)
    is_private = sys.getrefcount(values[k]) == 2 and sys.getrefcount(values[k].memory) == 2
    array = values[k].view(PLAIT)
    owned = array.memory.frozen or (is_private and type(array.memory) is Block)
    if owned and byte_strides(array) == layout.strides:
        with array.device:  # it may be an argument that nothing has read, which is not there yet
            array.memory.use(array.queue())
        values[k] = array
    else:
        values[k] = empty(array.queue(), layout.shape, layout.dtype, layout.strides)
        values[k].assign(array)
    values[k].memory.frozen = True


def _is_private(arrays: list[Array], k: int) -> bool:
    """Whether the list is the only way to this array's memory. `getrefcount` counts its own argument too."""
    if sys.getrefcount(arrays[k]) > 2:
        return False
    if arrays[k].base is None:
        return bool(arrays[k].flags.owndata)
    return sys.getrefcount(arrays[k].base) == 2 and _owns_its_data(arrays[k].base)


def _owns_its_data(owner: object) -> bool:
    return type(owner) is np.ndarray and owner.flags.owndata

"""Calls on arrays that are on a GPU: which device they share, and how results return as the caller's kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.driver.arrays import PLAIT, DeviceArray, Library
from plait.driver.libraries import Foreign, library_of
from plait.streams.devices import CPU, device_of, is_gpu, mixed
from plait.streams.host import is_numeric, made_ready, map_leaves
from plait.streams.promise import TensorAsync
from plait.streams.tensor import Tensor, holding, uploaded


def is_on_gpu(value: Any) -> bool:
    """For a Tensor, and an array of PyTorch or CuPy."""
    return type(value._array) is DeviceArray if type(value) is Tensor else library_of(value) is not None


def common_device(values: Iterable[Any]) -> str:
    """That of the arrays among these. It asks the driver nothing.

    A host array goes with any device if it is a single number, and so it does in a launch, which copies it.
    """
    values, found = list(values), None
    launching = TensorAsync in map(type, values)
    for value in sorted(values, key=lambda value: type(value) not in (Tensor, TensorAsync)):
        if (kind := type(value)) is Tensor or kind is TensorAsync:
            device = value.device
        elif kind is DeviceArray:
            device = value.device.name
        elif (library := library_of(value)) is not None:
            device = library.device_name(value)
        elif not hasattr(kind, "__dlpack__") or (
            not is_gpu(device := device_of(value))
            and (launching or device != CPU or not getattr(value, "shape", ()))
        ):
            continue
        if (found := found or device) != device:
            raise mixed(found, device)
    return found or CPU


@dataclass(frozen=True, slots=True)
class Exporter:
    """Makes a result an array of `library` on `device`; without a library, a `DeviceArray`."""

    device: str
    library: Library | None

    def __call__(self, value: Any) -> Any:
        if type(value) is not DeviceArray:
            if not isinstance(value, np.ndarray | np.generic) or not is_numeric(value.dtype):
                return value
            value = uploaded(made_ready(np.asarray(value)), self.device)
        if isinstance(library := self.library, Foreign):
            return library.export(value)
        return value if library is None else holding(value if value.library is PLAIT else value.view(PLAIT))


def exporter_for(device: str, args: Sequence[Any]) -> Exporter:
    """A Tensor among the arguments makes the results Tensors. Otherwise the first array on a GPU decides."""
    if Tensor in map(type, args):
        return Exporter(device, PLAIT)
    return Exporter(device, next(filter(None, map(library_of, args)), None))


def on_gpu(function: Callable[..., Any], args: Sequence[Any], views: Sequence[Any]) -> Any:
    """Call a function on `views`, which stand for `args`. An argument that is returned stays itself."""
    export = exporter_for(common_device(args), args)
    if export.library is PLAIT:
        views = [view.view(PLAIT) if type(view) is DeviceArray else view for view in views]

    def result(value: Any) -> Any:
        for view, arg in zip(views, args, strict=True):
            if value is view and (type(arg) is Tensor or export.library is not PLAIT):
                return arg
        return export(value)

    found = function(*views)
    return result(found) if type(found) is DeviceArray else map_leaves(result, found)


def device_among(values: Iterable[Any]) -> str:
    """For arguments that have been checked, and converted to `DeviceArray`s."""
    return next((value.device.name for value in values if type(value) is DeviceArray), CPU)


def taken(take: Callable[[Any, Any], Any], array: Any, how: Any) -> Any:
    """The view `take(array, how)`, wherever the array is."""
    return array.viewed(take, how) if type(array) is DeviceArray else take(array, how)

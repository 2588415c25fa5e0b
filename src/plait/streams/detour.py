"""Runs NumPy code on arrays that are on a GPU, by way of copies on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from plait.base.dtypes import U8
from plait.cuda.target import WIDEST_ACCESS
from plait.driver.arrays import DeviceArray, upload
from plait.streams.gpu import common_device, exporter_for
from plait.streams.host import Array, leaves_of, map_leaves
from plait.streams.tensor import Tensor, device_array


class _Region:
    """Arrays whose bounds overlap, and one copy of all their bytes, so that they still alias."""

    def __init__(self, members: list[DeviceArray]) -> None:
        self.members, first = members, members[0]
        self._low, high = first.bounds()[0], max(member.bounds()[1] for member in members)
        with first.device:
            for member in members[1:]:
                member.memory.use(first.queue())
        self._before = DeviceArray(
            self._low, (high - self._low,), U8, (1,), first.memory, first.library
        ).download()
        skipped = self._low % WIDEST_ACCESS
        self._bytes = np.empty(skipped + high - self._low, U8)[skipped:]
        self._bytes[:] = self._before

    def on_host(self, array: DeviceArray) -> Array:
        view: Array = np.ndarray(
            array.shape, array.dtype, self._bytes, array.address - self._low, array.strides
        )
        view.setflags(write=array.writeable)
        return view

    def on_device(self, view: Array) -> DeviceArray | None:
        """The array that a view of the copy stands for."""
        (low, high), (start, end) = byte_bounds(view), byte_bounds(self._bytes)
        like = next((member for member in self.members if member.dtype == view.dtype), None)
        if like is None or not (view.size and view.flags.aligned and start <= low and high <= end):
            return None
        layout = self._low + view.ctypes.data - start, view.shape, view.dtype, view.strides
        return DeviceArray(*layout, like.memory, like.library, view.flags.writeable)

    def write_back(self) -> None:
        for array in self.members:
            part = slice(*[bound - self._low for bound in array.bounds()])
            if array.writeable and not np.array_equal(self._bytes[part], self._before[part]):
                array.assign(upload(array.queue(), self.on_host(array)))


def _regions(arrays: Iterable[DeviceArray]) -> list[_Region]:
    groups: list[list[DeviceArray]] = []
    end = 0
    for array in sorted((array for array in arrays if array.size), key=DeviceArray.bounds):
        low, high = array.bounds()
        if low >= end:
            groups.append([])
        groups[-1].append(array)
        end = max(end, high)
    return [_Region(group) for group in groups]


def via_host(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What it changes in its arguments goes back to the GPU, and results that are views of them stay so."""
    leaves = leaves_of((args, kwargs))
    export = exporter_for(common_device(leaves), leaves)
    arrays = {id(leaf): array for leaf in leaves if (array := device_array(leaf, own=False)) is not None}
    regions = _regions(arrays.values())
    copies = {id(array): region.on_host(array) for region in regions for array in region.members}
    views = {key: copies[id(x)] if x.size else np.empty(x.shape, x.dtype) for key, x in arrays.items()}
    stays = [
        leaf
        for leaf in leaves
        if id(leaf) in views and (type(leaf) is Tensor or Tensor not in map(type, leaves))
    ]
    given = {id(views[id(leaf)]): leaf for leaf in stays}

    def result(value: Any) -> Any:
        if id(value) in given:
            return given[id(value)]
        for region in regions if type(value) is np.ndarray else ():
            if (view := region.on_device(value)) is not None:
                return export(view)
        return export(value)

    args, kwargs = map_leaves(lambda leaf: views.get(id(leaf), leaf), (args, kwargs))
    try:
        found = function(*args, **kwargs)
    finally:
        for region in regions:
            region.write_back()
    return map_leaves(result, found)

"""`Tensor`: data that is there."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, final

import numpy as np

from plait.base.dtypes import BF16, DType
from plait.streams import dlpack, operators
from plait.streams.devices import CPU, DLPACK_DEVICES, checked_device, require_device
from plait.streams.host import Array, is_numeric, made_ready, map_leaves
from plait.streams.operators import Operators

_new = object.__new__


@final
class Tensor(Operators):
    """An array on a device, ready to be read. Operations on it run in the calling thread.

    `plait.tensor` makes one. It speaks DLPack and `__array__`, and takes NumPy's operators and functions.
    """

    __slots__ = ("_array",)
    _array: Array  # never handed out, so nobody can change its shape or its flags

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make a Tensor with plait.tensor(array)")

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self._array.shape
        return shape

    @property
    def dtype(self) -> DType:
        dtype: DType = self._array.dtype
        return dtype

    @property
    def device(self) -> str:
        return CPU

    def numpy(self) -> Array:
        """An ndarray that shares its memory."""
        return self._array.view()

    def item(self) -> Any:
        return self._array.item()

    def tolist(self) -> Any:
        return self._array.tolist()

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self._array, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_DEVICES[self.device]

    if not TYPE_CHECKING:  # or, without plait.mypy, NumPy's annotations would call np.exp(tensor) an ndarray

        def __array__(self, dtype=None, copy=None):
            return np.array(self._array.view(), dtype, copy=copy)

        def __getitem__(self, key):
            if (index := _on_host(key)) is None:
                return super().__getitem__(key)
            return wrapped(self._array[index[0]])

        __hash__ = None

    def __setitem__(self, key: Any, value: Any) -> None:
        if (parts := _on_host((key, value))) is None:
            operators.fused_form(operator.setitem)(self, key, value)  # a launch, which refuses to write
        else:
            self._array.__setitem__(*parts[0])

    def _update(self, function: Callable[[Any, Any], Any], other: Any) -> Self:
        operators.fused_form(function)(self, other)
        return self

    def __bool__(self) -> bool:
        return bool(self._array)

    def __int__(self) -> int:
        return int(self._array)

    def __float__(self) -> float:
        return float(self._array)

    def __complex__(self) -> complex:
        return complex(self._array)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __index__(self) -> int:
        return operator.index(self._array)

    def __contains__(self, value: object) -> bool:
        return unwrapped(value) in self._array

    def __format__(self, spec: str) -> str:
        return format(self._array[()], spec) if spec else repr(self)

    def __repr__(self) -> str:
        values = np.array2string(self._array, separator=", ", prefix="tensor(")
        return f"tensor({values}, shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __reduce__(self) -> Any:
        return tensor, (self._array, self.device)

    def __copy__(self) -> Tensor:
        return holding(self._array.copy("K"))


def holding(array: Array) -> Tensor:
    """The Tensor for an ndarray that is ready for kernels, and that the user does not have."""
    made = _new(Tensor)
    made._array = array
    return made


def wrapped(value: Any) -> Any:
    """An array or a NumPy scalar as a Tensor. Other values pass."""
    if type(value) is np.ndarray or issubclass(type(value), np.generic | np.memmap):
        return holding(made_ready(np.asarray(value).view())) if is_numeric(value.dtype) else value
    return value


def computed(value: Any) -> Any:
    """As `wrapped`, and quicker, for what a trace has computed."""
    if type(value) is not np.ndarray or value.base is not None:
        return wrapped(value)
    made = _new(Tensor)
    made._array = value
    return made


def unwrapped(value: Any) -> Any:
    return value._array.view() if type(value) is Tensor else value


def to_torch(value: Any) -> Any:
    """An array or a NumPy scalar as PyTorch's tensor, sharing its memory if it can. Other values pass."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    torch, array = sys.modules["torch"], np.asarray(value)
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _on_host(tree: Any) -> tuple[Any] | None:
    """The tree with ndarrays for its Tensors, in a tuple. None if some of it is not there yet."""
    promised = []

    def change(leaf: Any) -> Any:
        if isinstance(leaf, Operators) and type(leaf) is not Tensor:
            promised.append(leaf)
        return unwrapped(leaf)

    changed = map_leaves(change, tree)
    return None if promised else (changed,)


def host_array(data: Any, device: str) -> Array:
    """An ndarray on the memory of any library's array if that can be, or else made from `data`."""
    if type(data) is Tensor:
        return data._array
    if isinstance(data, np.ndarray) and hasattr(data, "mask"):
        raise TypeError("a Tensor has no mask: pass array.filled(value), and the mask as an array of its own")
    if not isinstance(data, np.ndarray):
        require_device(data, device)
        data = dlpack.view(data) if hasattr(data, "__dlpack__") else data
    array = np.asarray(data)
    if not is_numeric(array.dtype):
        found = f"dtype {array.dtype}" if array is data or array.ndim else f"type {type(data).__name__}"
        raise TypeError(f"a Tensor holds bools and numbers, but got values of {found}")
    return made_ready(array)


def tensor(array: Any, device: str | None = None) -> Tensor:
    """A `Tensor` from an ndarray, anything with `__dlpack__`, or anything that `np.asarray` takes.

    It shares the array's memory, unless that is unaligned or byte-swapped.
    """
    device = CPU if device is None else checked_device(device)
    return array if type(array) is Tensor else holding(host_array(array, device).view())

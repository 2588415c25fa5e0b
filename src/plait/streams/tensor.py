"""`Tensor`: data that is there."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, final

import numpy as np

from plait.base.dtypes import BF16, DType
from plait.driver import dlpack as capsules
from plait.driver.arrays import PLAIT, DeviceArray, upload
from plait.driver.device import named
from plait.driver.libraries import TORCH, library_of
from plait.driver.queues import current_queue
from plait.streams import dlpack, operators
from plait.streams.devices import CPU, checked_device, device_of, is_gpu, mixed, require_device
from plait.streams.host import Array, frozen, is_numeric, leaves_of, made_ready, map_leaves
from plait.streams.operators import Operators

_new = object.__new__


@final
class Tensor(Operators):
    """An array on a device, ready to be read. Operations on it run in the calling thread.

    `plait.tensor` makes one. It speaks DLPack and `__array__`, and takes NumPy's operators and functions.
    """

    __slots__ = ("_array",)
    _array: Any  # an ndarray or a DeviceArray; never handed out, so nobody can change its shape or its flags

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
        return self._array.device.name if type(self._array) is DeviceArray else CPU

    def numpy(self) -> Array:
        """An ndarray that shares its memory. From a GPU, a copy: read-only, since writes would not arrive."""
        array: Array = (
            frozen(self._array.download()) if type(self._array) is DeviceArray else self._array.view()
        )
        return array

    def item(self) -> Any:
        return self._array.item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        export = dlpack.export_from_gpu if type(self._array) is DeviceArray else dlpack.export
        return export(self._array, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        if type(array := self._array) is DeviceArray:
            return capsules.CUDA, array.device.ordinal
        device: tuple[int, int] = array.__dlpack_device__()  # as in the capsule: it may be pinned memory
        return device

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        is_bare = type(result) is np.ndarray and is_numeric(result.dtype)  # NumPy does not pass `like=` on
        return tensor(result, self.device) if is_bare else result

    if not TYPE_CHECKING:  # or, without plait.mypy, NumPy's annotations would call np.exp(tensor) an ndarray

        def __array__(self, dtype=None, copy=None):
            if copy is False and self.device != CPU:
                raise ValueError(f"a tensor on {self.device} becomes an ndarray only by a copy")
            return np.array(self.numpy(), dtype, copy=copy)

        def __getitem__(self, key):
            if (index := _on_host(key)) is None:
                return super().__getitem__(key)
            if type(self._array) is DeviceArray:
                return holding(_elements(self._array, index[0]))
            return wrapped(self._array[index[0]])

        __hash__ = None

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(self._array) is DeviceArray and not _has_promise((key, value)):
            _assign(self._array, map_leaves(unwrapped, key), value)
        elif (parts := _on_host((key, value))) is None:
            operators.fused_form(operator.setitem)(self, key, value)  # a launch, which refuses to write
        else:
            self._array.__setitem__(*parts[0])

    def _update(self, function: Callable[[Any, Any], Any], other: Any) -> Self:
        if type(self._array) is not DeviceArray or _has_promise(other):
            updated: Self = operators.fused_form(function)(self, other)
            return updated  # another object if NumPy has deferred to the other operand
        result = operators.fused_form(getattr(operator, f"__{function.__name__[1:]}__"))(self, other)
        if result.shape != self.shape:
            raise ValueError(
                f"a result of shape {result.shape} cannot replace a tensor of shape {self.shape}"
            )
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(
                f"cannot cast a result from {result.dtype} to {self.dtype} by the rule 'same_kind'"
            )
        self[...] = result
        return self

    def __bool__(self) -> bool:
        return bool(self._array)

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __complex__(self) -> complex:
        return complex(self.numpy())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __index__(self) -> int:
        return operator.index(self.numpy())

    def __contains__(self, value: object) -> bool:
        return unwrapped(value) in self.numpy()

    def __format__(self, spec: str) -> str:
        return format(self.numpy()[()], spec) if spec else repr(self)

    def __repr__(self) -> str:
        values = np.array2string(self.numpy(), separator=", ", prefix="tensor(")
        return f"tensor({values}, shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __reduce__(self) -> Any:
        return tensor, (self._array.download() if self.device != CPU else self._array, self.device)

    def __copy__(self) -> Tensor:
        return holding(self._array.copy("K"))


def holding(array: Array | DeviceArray) -> Tensor:
    """The Tensor for an array that is ready for kernels, and that the user does not have."""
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
    return value.numpy() if type(value) is Tensor else value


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


def _has_promise(tree: Any) -> bool:
    return any(isinstance(leaf, Operators) and type(leaf) is not Tensor for leaf in leaves_of(tree))


def _basic(key: Any) -> tuple[Any, ...] | None:
    """The index as a tuple, if NumPy would give a view or one element for it."""
    parts = key if isinstance(key, tuple) else (key,)
    kinds = int | np.integer | slice | None
    is_basic = all(part is ... or (isinstance(part, kinds) and type(part) is not bool) for part in parts)
    return parts if is_basic else None


def _elements(array: DeviceArray, key: Any) -> DeviceArray:
    if (parts := _basic(key)) is None:
        return uploaded(np.asarray(array.download()[key]), array.device.name)
    view = array[parts]
    return view if view.ndim or any(part is ... for part in parts) else view.copy()


def _assign(array: DeviceArray, key: Any, value: Any) -> None:
    device = array.device.name
    if not array.writeable:
        raise ValueError("assignment destination is read-only")
    if (source := device_array(value)) is not None and source.device is not array.device:
        raise mixed(device, source.device.name)
    if (parts := _basic(key)) is None:
        changed = array.download()
        changed[key] = unwrapped(value) if source is None else source.download()
        array.assign(uploaded(changed, device))
        return
    if source is None:
        cast = np.empty(np.shape(value := unwrapped(value)), array.dtype)
        cast[...] = value
        source = uploaded(cast, device)
    elif source.dtype != array.dtype:
        source = holding(source).astype(array.dtype)._array
    view = array[parts]
    while source.ndim > view.ndim and source.shape[0] == 1:
        source = source[0,]
    view.assign(source.viewed(np.broadcast_to, view.shape))


def uploaded(array: Array, device: str) -> DeviceArray:
    return upload(current_queue(named(device)), array)


def device_array(data: Any, own: bool = True) -> DeviceArray | None:
    """The memory of any library's array, if that is on a GPU. Unless it is to be Plait's `own`, it stays that
    library's, which is right only for the call that it was passed to.
    """
    if type(data) is Tensor or type(data) is DeviceArray:
        array = data._array if type(data) is Tensor else data
        return array if type(array) is DeviceArray else None
    if (library := library_of(data)) is not None:
        if library is TORCH and data.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise BufferError("a tensor that requires grad cannot be shared: pass tensor.detach()")
        if not own:
            return library.view(data)
        # A tensor of its own keeps the storage, whatever is assigned to the `data` of the caller's.
        return library.view(data.detach() if library is TORCH else data).view(PLAIT)
    if isinstance(data, np.ndarray) or not hasattr(type(data), "__dlpack__"):
        return None
    return capsules.view(data, current_queue(named(name)), PLAIT) if is_gpu(name := device_of(data)) else None


def array_for(data: Any, device: str) -> Array | DeviceArray:
    """The memory of an array on that device, or else on the host. One on any other is refused."""
    if device == CPU or (found := device_of(data)) == CPU:
        return host_array(data)
    if found != device or (array := device_array(data)) is None:
        raise mixed(device, found)
    return array


def host_array(data: Any) -> Array:
    """An ndarray on the memory of any library's array if that can be, or else made from `data`."""
    if type(data) is Tensor and type(own := data._array) is np.ndarray:
        return own
    if isinstance(data, np.ndarray) and hasattr(data, "mask"):
        raise TypeError("a Tensor has no mask: pass array.filled(value), and the mask as an array of its own")
    if not isinstance(data, np.ndarray):
        require_device(data, CPU)
        data = dlpack.view(data) if hasattr(data, "__dlpack__") else data
    array = np.asarray(data)
    if not is_numeric(array.dtype):
        found = f"dtype {array.dtype}" if array is data or array.ndim else f"type {type(data).__name__}"
        raise TypeError(f"a Tensor holds bools and numbers, but got values of {found}")
    return made_ready(array)


def tensor(array: Any, device: str | None = None) -> Tensor:
    """A `Tensor` from an ndarray, anything with `__dlpack__`, or anything that `np.asarray` takes.

    It shares the array's memory, unless that is unaligned or byte-swapped, or on another device than
    `device`: "cpu", "cuda" or one such as "cuda:1". By default it stays where the array is.
    """
    if device is None and (kind := type(array)) in (Tensor, np.ndarray):
        return array if kind is Tensor else holding(host_array(array).view())
    device = None if device is None else checked_device(device)
    if type(array) is Tensor and array.device == device:
        return array
    if (found := device_array(array)) is not None and device in (None, found.device.name):
        return holding(found)
    host = host_array(array).view() if found is None else found.download()
    if device is None or device == CPU:
        return holding(host)
    is_packed = host.flags.c_contiguous or host.flags.f_contiguous
    return holding(uploaded(host if is_packed else host.copy("K"), device))

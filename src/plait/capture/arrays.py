"""Arrays as users hold them, and as kernels need them: aligned ndarrays in native byte order."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.base.dtypes import BF16, SHORT_NAMES, SUPPORTED, DType
from plait.driver.arrays import DeviceArray
from plait.driver.libraries import is_cupy, library_of
from plait.streams.detour import via_host
from plait.streams.gpu import is_on_gpu
from plait.streams.host import byte_strides, is_ready, leaves_of, made_ready, map_leaves
from plait.streams.tensor import Tensor, tensor, to_torch, wrapped

__all__ = [
    "byte_strides",
    "is_array",
    "is_ready",
    "is_tensor",
    "is_transformed",
    "note_write",
    "obstacle",
    "prepared",
    "run_plain",
    "to_torch",
    "view_of",
]

_OURS = (np.ndarray, Tensor, DeviceArray)


def is_tensor(value: object) -> bool:
    """Whether it is one of PyTorch's."""
    torch = sys.modules.get("torch")  # nobody has a tensor without having imported it
    return torch is not None and issubclass(type(value), getattr(torch, "Tensor", ()))


def is_array(value: object) -> bool:
    return issubclass(type(value), _OURS) or is_tensor(value) or is_cupy(value)


def _needs_grad(tensor: Any) -> bool:
    return bool(tensor.requires_grad and sys.modules["torch"].is_grad_enabled())


def is_transformed(tensor: Any) -> bool:
    """Whether it is more than its memory: batched, wrapped by `torch.func`, or with a forward gradient."""
    torch = sys.modules["torch"]
    wrappers, forward = torch._C._functorch, torch.autograd.forward_ad
    if wrappers.is_functorch_wrapped_tensor(tensor) or wrappers.is_legacy_batchedtensor(tensor):
        return True
    return bool(forward._current_level >= 0 and forward.unpack_dual(tensor).tangent is not None)


def note_write(output: Any) -> None:
    """PyTorch then refuses a backward pass that needs the tensor's old values."""
    if is_tensor(output) and not output.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(output)


def _tensor_obstacle(tensor: Any) -> tuple[str, str] | None:
    torch = sys.modules["torch"]
    if _needs_grad(tensor):
        return (
            "a tensor that requires grad",
            "Call the function under torch.no_grad(), or pass tensor.detach().",
        )
    if is_transformed(tensor):
        return (
            "a tensor of vmap, torch.func or forward-mode autograd",
            "Call the function from a torch.autograd.Function that has a `vmap` or a `jvp`.",
        )
    if not (tensor.is_cpu or is_on_gpu(tensor)):
        return f"a tensor on {tensor.device}", "Pass tensor.cpu()."
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not plain or tensor.is_nested or tensor.is_quantized or str(tensor.dtype).startswith("torch.float8"):
        return "a tensor that NumPy cannot view", "Pass a plain, dense tensor."
    return None


def view_of(array: Any) -> Any:
    """An ndarray that shares its memory, or on a GPU a `DeviceArray`."""
    if isinstance(array, np.ndarray):
        return array.view(np.ndarray)
    if type(array) is Tensor:
        return array._array.view()
    if type(array) is DeviceArray:
        return array
    if (library := library_of(array)) is not None:
        return library.view(array)
    torch = sys.modules["torch"]
    if array.dtype is torch.bfloat16:
        return array.detach().resolve_neg().view(torch.int16).numpy().view(BF16)
    return array.numpy(force=True)


def obstacle(array: Any) -> tuple[str, str] | None:
    """What keeps an array or a tensor from being fused, and the remedy."""
    if not isinstance(array, np.ndarray):
        if is_tensor(array) and (found := _tensor_obstacle(array)):
            return found
        if (library := library_of(array)) is not None:
            return _dtype_obstacle(library.dtype(array))
        array = view_of(array)
    if type(array) not in (np.ndarray, np.memmap, DeviceArray):
        return f"a {type(array).__name__}", "Pass a plain ndarray, and a mask as an array of its own."
    return _dtype_obstacle(array.dtype)


def _dtype_obstacle(dtype: DType) -> tuple[str, str] | None:
    if (dtype if dtype.isnative else dtype.newbyteorder()) not in SHORT_NAMES:
        return f"an array of dtype {dtype}", SUPPORTED
    return None


def prepared(array: Any) -> Any:
    """A view that kernels can read, or else a copy. It raises for a tensor that must not be fused."""
    if not isinstance(array, np.ndarray | Tensor) and (
        not array.is_cpu or _needs_grad(array) or is_transformed(array)
    ):
        raise LookupError
    return made_ready(view_of(array))


def run_plain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The function as NumPy runs it: on ndarrays in place of tensors, if all of them allow that."""
    leaves = leaves_of((args, kwargs))
    theirs = [leaf for leaf in leaves if is_tensor(leaf)]
    found = next(filter(None, map(_tensor_obstacle, theirs)), None)
    if not found and any(map(is_on_gpu, leaves)):
        return via_host(function, *args, **kwargs)
    if Tensor in map(type, leaves):
        if found and all(leaf.is_cpu or leaf.is_cuda for leaf in theirs):
            raise TypeError(f"{found[0]} cannot be used with a plait.Tensor. {found[1]}")
        return _run_on_tensors(function, leaves, args, kwargs)
    if found or not theirs:
        return function(*args, **kwargs)
    views = {id(leaf): view_of(leaf) for leaf in theirs}
    args, kwargs = map_leaves(lambda leaf: views.get(id(leaf), leaf), (args, kwargs))
    return map_leaves(to_torch, function(*args, **kwargs))


def _run_on_tensors(function: Callable[..., Any], leaves: list[Any], args: Any, kwargs: Any) -> Any:
    """Beside a Tensor, any other library's array counts as one. One that is returned stays itself."""
    shared = [x for x in leaves if hasattr(type(x), "__dlpack__") and not isinstance(x, np.ndarray)]
    tensors = {id(leaf): tensor(leaf) for leaf in shared}
    views = {key: each.numpy() for key, each in tensors.items()}
    given = {id(views[key]): each for key, each in tensors.items()}
    args, kwargs = map_leaves(lambda leaf: views.get(id(leaf), leaf), (args, kwargs))
    return map_leaves(lambda x: given[id(x)] if id(x) in given else wrapped(x), function(*args, **kwargs))

"""Arrays as users hold them, and as kernels need them: aligned ndarrays in native byte order."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.base.dtypes import BF16, SHORT_NAMES

_DEEPEST = 32  # ends the walk of a container that holds itself


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # nobody has a tensor without having imported it
    return torch is not None and issubclass(type(value), getattr(torch, "Tensor", ()))


def is_array(value: object) -> bool:
    return issubclass(type(value), np.ndarray) or is_tensor(value)


def _needs_grad(tensor: Any) -> bool:
    return bool(tensor.requires_grad and sys.modules["torch"].is_grad_enabled())


def _tensor_obstacle(tensor: Any) -> tuple[str, str] | None:
    torch = sys.modules["torch"]
    if _needs_grad(tensor):
        return (
            "a tensor that requires grad",
            "Call the function under torch.no_grad(), or pass tensor.detach().",
        )
    if not tensor.is_cpu:
        return f"a tensor on {tensor.device}", "Pass tensor.cpu()."
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not plain or tensor.is_nested or tensor.is_quantized or str(tensor.dtype).startswith("torch.float8"):
        return "a tensor that NumPy cannot view", "Pass a plain, dense tensor."
    return None


def _view(array: Any) -> Any:
    """An ndarray that shares its memory."""
    if isinstance(array, np.ndarray):
        return array.view(np.ndarray)
    torch = sys.modules["torch"]
    if array.dtype is torch.bfloat16:
        return array.detach().resolve_neg().view(torch.int16).numpy().view(BF16)
    return array.numpy(force=True)


def obstacle(array: Any) -> tuple[str, str] | None:
    """What keeps an array or a tensor from being fused, and the remedy."""
    if not isinstance(array, np.ndarray):
        if found := _tensor_obstacle(array):
            return found
        array = _view(array)
    if type(array) not in (np.ndarray, np.memmap):
        return f"a {type(array).__name__}", "Pass a plain ndarray, and a mask as an array of its own."
    if (array.dtype if array.dtype.isnative else array.dtype.newbyteorder()) not in SHORT_NAMES:
        remedy = "Fused code computes with bool, integers, float16, bfloat16, float32 and float64."
        return f"an array of dtype {array.dtype}", remedy
    return None


def is_ready(array: Any) -> bool:
    """Whether a kernel can read it where it is."""
    if type(array) is not np.ndarray or not (array.dtype.isnative and array.flags.aligned):
        return False
    return array.flags.c_contiguous or all(
        s % array.itemsize == 0 for n, s in zip(array.shape, array.strides, strict=True) if n > 1
    )


def prepared(array: Any) -> Any:
    """A view that kernels can read, or else a copy. It raises for a tensor that must not be fused."""
    if not isinstance(array, np.ndarray) and (not array.is_cpu or _needs_grad(array)):
        raise LookupError
    view = _view(array)
    return view if is_ready(view) else view.astype(view.dtype.newbyteorder("="), order="K")


def byte_strides(array: Any) -> tuple[int, ...]:
    """Its strides, with those that no element depends on replaced by what C order would give."""
    strides, packed, empty = [], array.itemsize, not array.size
    for extent, stride in zip(reversed(array.shape), reversed(array.strides), strict=True):
        strides.append(packed if empty or extent == 1 else stride)
        packed = strides[-1] * max(extent, 1)
    return tuple(reversed(strides))


def to_tensor(value: Any) -> Any:
    """An array or a NumPy scalar as a tensor, sharing its memory if PyTorch can. Other values pass."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    torch, array = sys.modules["torch"], np.asarray(value)
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _map(change: Callable[[Any], Any], tree: Any, depth: int = _DEEPEST) -> Any:
    """Containers in which nothing changes stay the very same, so that stores into them arrive."""
    if not isinstance(tree, tuple | list | dict) or not depth:
        return change(tree)
    old = list(tree.values() if isinstance(tree, dict) else tree)
    new = [_map(change, item, depth - 1) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return tree
    if isinstance(tree, dict):
        return dict(zip(tree, new, strict=True))
    return list(new) if isinstance(tree, list) else tuple.__new__(type(tree), new)


def run_plain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The function as NumPy runs it: on ndarrays in place of tensors, if all of them allow that."""
    tensors: dict[int, Any] = {}
    if "torch" in sys.modules:
        _map(lambda leaf: tensors.setdefault(id(leaf), leaf) if is_tensor(leaf) else leaf, (args, kwargs))
    if not tensors or any(map(_tensor_obstacle, tensors.values())):
        return function(*args, **kwargs)
    views = {key: _view(tensor) for key, tensor in tensors.items()}
    args, kwargs = _map(lambda leaf: views.get(id(leaf), leaf), (args, kwargs))
    return _map(to_tensor, function(*args, **kwargs))

"""Calls of ATen's operations, recorded while PyTorch's own operator samples run forward and backward."""

import contextlib
import warnings
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from plait.pytorch.compiler import DECOMPOSED, decompositions
from plait.pytorch.table import TABLE

aten = torch.ops.aten
TRANSLATED = [*TABLE, *decompositions()]

# An OpInfo is used if it has the name of a translated operation, or is among these.
_OTHERS = """
    __getitem__ __rmod__ __rpow__ __rsub__ to contiguous linalg.vector_norm softmax log_softmax max min
    _native_batch_norm_legit torch.ops.aten._safe_softmax.default logsigmoid group_norm nll_loss
    scaled_dot_product_attention
"""
_NAMES = {op.overloadpacket.__name__ for op in TRANSLATED} | set(DECOMPOSED) | set(_OTHERS.split())
INFOS = [info for info in op_db if info.name.removeprefix("nn.functional.") in _NAMES]


_WITH_A_NUMBER = {
    aten.pow.Tensor_Tensor: aten.pow.Scalar,
    aten.remainder.Tensor: aten.remainder.Scalar_Tensor,
}
_BY_NUMBER = dict.fromkeys(("clamp", "clamp_min", "clamp_max"), "default")


class Call(NamedTuple):
    """`reference` is a call with the same results, if the operation itself has no kernel for the CPU."""

    op: object
    args: tuple
    kwargs: dict
    reference: object = None

    def __repr__(self):
        shown = tree_map_only(
            torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}{list(x.stride())}", (self.args, self.kwargs)
        )
        return f"{self.op}{shown}"

    @property
    def tensors(self):
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, torch.Tensor)]


def _with_a_number(op, args, kwargs, *places):
    """The first elements of these arguments take their places."""
    numbers = {k: args[k].flatten()[0].item() for k in places if torch.is_tensor(args[k]) and args[k].numel()}
    args = tuple(numbers.get(k, arg) for k, arg in enumerate(args))
    try:
        op(*args, **kwargs)
    except RuntimeError:
        return None
    return Call(op, args, kwargs)


def _relatives(op, args, kwargs):
    """The same call in forms that only compiled graphs have."""
    name, overload = op.overloadpacket.__name__, op._overloadname
    if name in ("copy_", "fill_"):
        yield Call(getattr(getattr(aten, name[:-1]), overload), args, kwargs)
    if op is aten.fill_.Scalar:
        yield Call(aten.fill.Tensor, (args[0], torch.tensor(args[1])), kwargs)
    if op in _WITH_A_NUMBER:
        yield _with_a_number(_WITH_A_NUMBER[op], args, kwargs, 0)
    other = getattr(op.overloadpacket, _BY_NUMBER.get(name, "Scalar"), None)
    if overload == "Tensor" and other in TABLE:
        yield _with_a_number(other, args, kwargs, *range(1, len(args)))
    if op is aten.clone.default:
        yield from (Call(other.default, args, {}) for other in (aten.lift_fresh_copy, aten.alias))
    if op is aten.arange.start_step and args[1] > 0:
        yield Call(aten.arange.default, args[1:2], kwargs)
    if name in ("any", "all"):
        yield Call(op.overloadpacket.default, args[:1], {})
    if op is aten._to_copy.default and "dtype" in kwargs and args[0].is_contiguous():
        yield Call(torch.ops.prims.convert_element_type.default, (args[0], kwargs["dtype"]), {})
    if op is aten.view.default:
        yield Call(aten._unsafe_view.default, args, kwargs)
    if op is aten._native_batch_norm_legit.default:
        yield Call(aten._native_batch_norm_legit_functional.default, args, kwargs)
        yield Call(aten._native_batch_norm_legit_no_training.default, (*args[:5], *args[6:]), kwargs)
    if op is aten.threshold_backward.default:
        yield Call(aten.native_dropout_backward.default, (args[0], args[1] > 0, 1.25), {})
    if (
        op is aten._scaled_dot_product_flash_attention_for_cpu.default
        and args[0].shape[1] == args[1].shape[1]
    ):
        mask, scale, same = kwargs.get("attn_mask"), {"scale": kwargs.get("scale")}, Call(op, args, kwargs)
        biased = (*args[:3], mask, False, *args[3:])
        yield Call(aten._scaled_dot_product_efficient_attention.default, biased, scale, same)
        yield Call(aten._scaled_dot_product_cudnn_attention.default, biased, scale, same)
        if mask is None and (args[0].shape == args[1].shape or not any(args[4:])):
            yield Call(aten._scaled_dot_product_flash_attention.default, args, scale, same)


def _snapshot(tensor):
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.detach()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone(), *layout)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.wanted = defaultdict(dict), set(TRANSLATED)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        saved = tree_map_only(torch.Tensor, _snapshot, (args, kwargs or {}))
        result = op(*args, **(kwargs or {}))
        for call in (Call(op, *saved), *_relatives(op, *saved)):
            if call and call.op in self.wanted:
                self.calls[call.op].setdefault(repr(call), call)
        return result


def _cases(dtypes, few):
    for info in INFOS:
        own = [dtype for dtype in dtypes if info.supports_dtype(dtype, "cpu")]
        if few and len(own) > 2:
            own = own[0], own[1 + len(info.name) % (len(own) - 1)]
        yield from ((info, dtype) for dtype in own)


def recorded(dtypes, most=None):
    """For each operation its distinct calls.

    With `most`, each OpInfo gives so many samples, in the first dtype that it supports and in one other.
    """
    recorder = _Recorder()
    for info, dtype in _cases(dtypes, most):
        grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        grad = grad and dtype.is_floating_point
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", dtype, requires_grad=grad, set_seed=False))
        for sample in spread(samples, None if "attention" in info.name else most):
            with warnings.catch_warnings(action="ignore"), recorder:
                results = tree_leaves(info(sample.input, *sample.args, **sample.kwargs))
                results = [x for x in results if getattr(x, "requires_grad", False)]
                seeds = [torch.randn(x.shape, dtype=x.dtype) for x in results]
                with contextlib.suppress(RuntimeError):  # not every sample has a derivative
                    torch.autograd.backward(results, seeds)
    return {op: list(calls.values()) for op, calls in recorder.calls.items()}


def spread(items, most):
    """So many of them, from all over the list."""
    if most is None or len(items) <= most:
        return items
    return [items[(2 * k + 1) * len(items) // (2 * most)] for k in range(most)]

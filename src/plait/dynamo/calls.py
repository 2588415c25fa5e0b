"""What Dynamo sees of a call of a fused function, a kernel or a program.

A call that only computes new tensors from its arguments is one operation of the graph, `plait::call`. Any
other is a graph break, and runs as it would outside the model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy  # type: ignore[attr-defined]
from torch._dynamo.types import FrameAction, FrameExecStrategy  # type: ignore[attr-defined]
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import has_static_value

from plait.base.errors import ShapeError
from plait.dynamo.outlines import TENSOR, Outline, outline
from plait.fuse import Fused
from plait.kernels.kernel import Kernel
from plait.program import Program
from plait.streams.op import Op

_NOT_TRACED = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)  # nor is anything that it calls
_ONE, _SEVERAL, _REFUSED = "tensor", "tuple", "refused"

_outlines: dict[str, Outline] = {}
_LIBRARY = torch.library.Library("plait", "FRAGMENT")  # type: ignore[no-untyped-call]


def install() -> None:
    _LIBRARY.define("call(str name, Tensor[] tensors) -> Tensor[]")  # type: ignore[no-untyped-call]
    _LIBRARY.impl("call", _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake("plait::call", _described, lib=_LIBRARY)
    for function in (_run, _described, Fused.__get__):
        set_code_exec_strategy(function.__code__, _NOT_TRACED)
    for kind in (Kernel, Op, *Program.__subclasses__()):
        kind.__call__ = _traceable(vars(kind)["__call__"].__get__)  # type: ignore[method-assign]
    slot = vars(Fused)["__call__"]
    Fused._go_to = lambda self, function: slot.__set__(self, function)  # type: ignore[method-assign]
    Fused.__call__ = _traceable(slot.__get__)  # type: ignore[method-assign]


def _traceable(bound: Callable[[Any], Any]) -> Any:
    """Dynamo reads it as a part of its caller. If that fails, the caller runs it, with Dynamo turned off."""
    is_traced = torch.compiler.is_dynamo_compiling

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return _in_graph(self, args, kwargs)
        return bound(self)(*args, **kwargs)

    set_code_exec_strategy(__call__.__code__, _NOT_TRACED)
    return __call__


def _in_graph(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = (*args, *kwargs.values())
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    if torch.is_grad_enabled() and any([x.requires_grad for x in tensors]):
        torch._dynamo.graph_break("Plait has no gradients")
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        torch._dynamo.graph_break("Plait has no rules for vmap, torch.func or forward-mode autograd")
    if not all([type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors]):
        torch._dynamo.graph_break("Plait takes plain tensors")
    kinds = [(x.dtype, tuple([n if has_static_value(n) else None for n in x.shape])) for x in tensors]
    constants = [TENSOR if isinstance(x, torch.Tensor) else x for x in values]
    name = _named(function, tuple(constants), tuple(kwargs), tuple(kinds))
    if name.startswith(_REFUSED):
        torch._dynamo.graph_break(name)
    results = torch.ops.plait.call(name, tensors)
    return results[0] if name.startswith(_ONE) else tuple(results)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _named(function: Any, constants: tuple[Any, ...], keywords: tuple[str, ...], kinds: Any) -> str:
    """The name spells the results' layouts, since Inductor keeps graphs on disk under their text."""
    if isinstance(found := outline(function, constants, keywords, kinds), str):
        return f"{_REFUSED} as an operation of the graph: {found}"
    name = f"{_ONE if found.single else _SEVERAL} {len(_outlines)} {found.results}"
    _outlines[name] = found
    return name


def _described(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Comparing symbolic sizes makes guards of what the trace assumed."""
    if (layouts := _outlines[name].layouts(tensors)) is None:
        raise DynamicOutputShapeException(torch.ops.plait.call.default)  # Dynamo makes a graph break of it
    device = next((x.device for x in tensors if x.ndim), tensors[0].device)
    return [torch.empty_strided(shape, steps, dtype=dtype, device=device) for shape, steps, dtype in layouts]


def _run(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The graph's other kernels rely on the layouts that were promised, and on new memory."""
    known = _outlines[name]
    with torch.no_grad():
        found = known.call(tensors)
    results, layouts = [found] if known.single else list(found), known.layouts(tensors)
    if [(x.shape, x.dtype) for x in results] != [(shape, dtype) for shape, _, dtype in layouts or ()]:
        raise ShapeError(
            f"{known.function!r} gives other shapes or dtypes than when the model was compiled",
            remedy="Pass what decides them as an argument, or call torch.compiler.reset().",
        )
    return [
        x if x.stride() == steps and not x.storage_offset() else x.new_empty_strided(shape, steps).copy_(x)
        for x, (shape, steps, _) in zip(results, layouts or (), strict=True)
    ]

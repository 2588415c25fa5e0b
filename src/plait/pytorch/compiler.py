"""The back end. AOTAutograd gives graphs of ATen's operations, and each becomes regions and what is left."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad

from plait.base.errors import TraceError
from plait.capture.arrays import is_transformed
from plait.program import checked_target, default_target
from plait.pytorch import report as reporting
from plait.pytorch.cutting import Cut, cut
from plait.pytorch.metadata import SYMBOLIC, TORCH_DTYPES, value_of
from plait.pytorch.region import Region
from plait.pytorch.report import Report, warn_of_failure
from plait.pytorch.translate import Translator
from plait.runtime.addressed import evaluator

DECOMPOSED = """
    addcdiv addcmul lerp celu elu hardsigmoid hardswish leaky_relu log_sigmoid_forward mish softplus threshold
    glu nan_to_num logsumexp mse_loss roll nll_loss_forward
    elu_backward gelu_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward
    log_sigmoid_backward mish_backward mse_loss_backward sigmoid_backward silu_backward softplus_backward
    tanh_backward threshold_backward _softmax_backward_data _log_softmax_backward_data select_backward
    slice_backward native_batch_norm_backward native_dropout_backward native_group_norm_backward
    native_layer_norm_backward
""".split()  # noqa: SIM905
"""PyTorch's own decompositions turn these into rows of the table. All else stays whole."""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Any] = get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED])
    return {op: function for op, function in found.items() if not op._schema.is_mutable}


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(..., backend="plait")` calls. Every `mode` gives the same code.

    The option "target" names one of Plait's targets. With "strict", an operation that would be left to
    PyTorch is a `TraceError`.
    """
    options = dict(options or {})
    target = checked_target(options.pop("target")) if "target" in options else default_target()
    compile_as = partial(compile_aten, target=target, strict=bool(options.pop("strict", False)))
    if options:
        warnings.warn(
            f'Plait has the options "target" and "strict", and ignores {sorted(options)}', stacklevel=2
        )
    return aot_autograd(
        inference_compiler=partial(compile_as, kind="inference"),
        fw_compiler=partial(compile_as, kind="forward"),
        bw_compiler=partial(compile_as, kind="backward"),
        decompositions=decompositions(),
    )(module, example_inputs)


def compile_aten(
    module: fx.GraphModule, example_inputs: object, *, kind: str, target: str, strict: bool = False
) -> Callable[[list[Any]], Any]:
    """A function of the list of the graph's inputs. It empties the list, so that each can be freed early."""
    report = Report(kind)
    try:
        forward = _compiled(module, report, target, strict)
    except Exception as error:
        if strict:
            raise
        reason, report = warn_of_failure(error), Report(kind)
        report.left.update((str(x.target), reason) for x in module.graph.nodes if x.op.startswith("call_"))
        forward = lambda inputs: module(*inputs)  # noqa: E731
    reporting.recent.append(report)
    reporting.log.info("%s", report)

    def run(inputs: list[Any]) -> Any:
        # Dynamo keeps batched tensors from the other graphs, but does not see a backward pass.
        if (kind == "backward" or forward_ad._current_level >= 0) and any(
            isinstance(x, torch.Tensor) and is_transformed(x) for x in inputs
        ):
            report._note_rerun("all", "a tensor is batched, or has a forward gradient")
            return module(*inputs)
        return forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _compiled(
    module: fx.GraphModule, report: Report, target: str, strict: bool
) -> Callable[[list[Any]], Any]:
    translator = Translator(module.graph, target)
    steps = [
        made for step in cut(module.graph, translator) for made in _built(step, translator, report, strict)
    ]
    for step in steps:
        if isinstance(step, Region):
            work = [node for node in step.cut.nodes if node.target is not operator.getitem]
            report.fused.update(str(node.target) for node in work)
        elif (step.target is not operator.getitem and not isinstance(value_of(step), SYMBOLIC)) or hasattr(
            step.target, "_schema"
        ):
            report.left[str(step.target), translator.left[step]] += 1
    if strict and report.left:
        name, reason = next(iter(report.left))
        raise TraceError(f"{name} would be left to PyTorch: {reason}", None, 'Leave out the option "strict".')
    return fx.GraphModule(module, _assembled(module.graph, steps, translator)).forward


def _built(
    step: Cut | fx.Node, translator: Translator, report: Report, strict: bool
) -> Sequence[Region | fx.Node]:
    """A region that fails to compile gives its operations back to PyTorch."""
    if not isinstance(step, Cut):
        return [step]
    try:
        return [Region(step, translator, report)]
    except Exception as error:
        if strict:
            raise
        reason = warn_of_failure(error)
    work = [node for node in step.nodes if not translator.taken[node].view]
    translator.left |= dict.fromkeys(work, reason)
    return work


def _assembled(old: fx.Graph, steps: Sequence[Region | fx.Node], translator: Translator) -> fx.Graph:
    graph, metadata = fx.Graph(), translator.metadata
    given = graph.placeholder("inputs")
    inputs = old.find_nodes(op="placeholder")
    new = {node: graph.call_function(operator.getitem, (given, k)) for k, node in enumerate(inputs)}
    graph.call_method("clear", (given,))
    sizes = tuple(
        graph.call_method(method, (new[node], axis)) if method else new[node]
        for node, method, axis, _ in metadata.sources.values()
    )

    def value(node: fx.Node) -> fx.Node:
        """Views, sizes and constants are made where they are first needed."""
        if node not in new:
            if (size := metadata.size_of(node)) is None:
                new[node] = graph.node_copy(node, value)
            else:
                new[node] = graph.call_function(
                    _named(evaluator(list(metadata.sources), size), "size"), sizes
                )
        return new[node]

    def tensor(node: fx.Node) -> fx.Node:
        if not isinstance(value_of(node), SYMBOLIC):
            return value(node)
        options: dict[str, Any] = {"dtype": TORCH_DTYPES[translator.layout(node).dtype], "device": "cpu"}
        return graph.call_function(torch.tensor, (value(node),), options)

    for step in steps:
        if isinstance(step, Region):
            call = graph.call_function(_named(step, step.name), (list(map(tensor, step.cut.inputs)), sizes))
            for k, node in enumerate(step.cut.outputs):
                new[node] = graph.call_function(operator.getitem, (call, k))
        else:
            value(step)
    graph.output(fx.node.map_arg(old.output_node().args[0], value))
    return graph


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The generated code calls it by this name, which tracebacks then show."""
    named = partial(function)
    vars(named).update(__name__=name, __qualname__=name, __module__=__name__)
    return named

"""Applies the table: to one node, to learn whether it can be taken, and then to a whole region."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import fx

from plait.base.dag import postorder
from plait.base.dtypes import BOOL, F64, I64
from plait.base.errors import DeviceError, TraceError
from plait.base.sizes import Symbol, dense_strides
from plait.base.source import without_lines
from plait.graph import ir
from plait.pytorch import pointwise, products, reductions, shapes  # noqa: F401 (they register rows)
from plait.pytorch.metadata import SYMBOLIC, Layout, Metadata, Unsupported, essential, value_of
from plait.pytorch.report import warn_of_failure
from plait.pytorch.table import TABLE, Op
from plait.runtime.targets import Machine, machine_for
from plait.trace import Trace, Tracer

_HOST = torch.device("cpu")
_NUMBERS = {torch.SymFloat: F64, torch.SymInt: I64, torch.SymBool: BOOL}


@dataclass(frozen=True, slots=True)
class Taken:
    """A node that the table covers, with the nodes whose elements it reads. A `view` shares their memory."""

    reads: tuple[fx.Node, ...]
    device: torch.device
    view: bool


def _computes(node: fx.Node) -> bool:
    """Whether the table has it, and it is no view."""
    target: Any = node.target
    return target in TABLE and not target.is_view and target is not torch.ops.aten._unsafe_view.default


class Translator:
    """For one graph. A node is `taken`, or a size that the symbols give, or an input, or `left`."""

    def __init__(self, graph: fx.Graph, target: str) -> None:
        self.metadata, self.target = Metadata(graph), target
        self.taken: dict[fx.Node, Taken] = {}
        self.left: dict[fx.Node, str] = {}
        self._trials: dict[Hashable, tuple[int, ...] | str] = {}
        for node in graph.nodes:
            if node.op.startswith("call_") and self.metadata.size_of(node) is None:
                try:
                    self.taken[node] = self._take(node)
                except Unsupported as reason:
                    self.left[node] = str(reason)

    def machine(self, device: torch.device) -> Machine:
        return machine_for(self.target, "cpu" if device.type == "cpu" else f"cuda:{device.index or 0}")

    def layout(self, node: fx.Node) -> Layout:
        """A number that is known only at run time is passed as a tensor of shape ()."""
        if isinstance(value := value_of(node), SYMBOLIC):
            return Layout((), (), _NUMBERS[type(value)], _HOST, ())
        if not isinstance(value, torch.Tensor):
            raise Unsupported("it has an argument that is neither a tensor nor a number")
        layout = self.metadata.layout(value)
        if layout.order is None and all(map(_computes, (node, *node.users))):
            # As for a store into a slice: it has the slice's strides, which none of its readers can show.
            return layout._replace(strides=dense_strides(layout.shape), order=tuple(range(value.ndim)))
        return layout

    def _results(self, node: fx.Node) -> list[Layout | None]:
        if isinstance(values := value_of(node), torch.Tensor):
            return [self.layout(node)]
        users = [user for user in node.users if user.users]
        if not users or any(user.target is not operator.getitem for user in users):
            raise Unsupported("its results are not used one by one")
        used = {user.args[1]: user for user in users}
        return [self.layout(used[k]) if k in used else None for k in range(len(values))]

    def _operands(self, node: fx.Node) -> list[fx.Node]:
        return [arg for arg in node.all_input_nodes if self.metadata.size_of(arg) is None]

    def _take(self, node: fx.Node) -> Taken:
        if node.target is operator.getitem and (whole := self.taken.get(node.all_input_nodes[0])):
            return replace(whole, reads=(node.all_input_nodes[0],))
        if node.target not in TABLE:
            raise Unsupported("it has no translation")
        results, operands = self._results(node), self._operands(node)
        layouts, made = list(map(self.layout, operands)), list(filter(None, results))
        view = not _computes(node)
        if any(0 in each.shape for each in made):
            raise Unsupported("its result is empty")
        if not view and any(each.order is None for each in made):
            raise Unsupported("its result is not packed")
        device = made[0].device
        if any(x.device != device and (x.shape or x.device != _HOST) for x in (*layouts, *made)):
            raise Unsupported("its tensors are on several devices")
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda arg: self._named(arg, operands))
        key = node.target, repr(arguments), *layouts, *results
        if key not in self._trials:
            self._trials[key] = self._trial(node, operands, device)
        if isinstance(outcome := self._trials[key], str):
            raise Unsupported(outcome)
        return Taken(tuple(operands[k] for k in outcome), device, view)

    def _named(self, arg: fx.Node, operands: list[fx.Node]) -> Any:
        return f"operand {operands.index(arg)}" if arg in operands else self.metadata.size_of(arg)

    def _trial(self, node: fx.Node, operands: list[fx.Node], device: torch.device) -> tuple[int, ...] | str:
        """Which of its operands it reads, or why it cannot be taken."""
        try:
            self.machine(device)
            with without_lines(), Tracer() as tracer:
                op = Op(tracer, (), self.metadata.examples)
                values = {arg: self._input(op, arg) for arg in operands}
                found = self._apply(op, node, values)
        except (TraceError, DeviceError) as error:
            return error.problem
        except Unsupported as reason:
            return str(reason)
        except Exception as error:
            return warn_of_failure(error)
        if tracer.assume.facts:  # where one fails PyTorch runs the node, and may read any operand
            return tuple(k for k, arg in enumerate(operands) if 0 not in self.layout(arg).shape)
        roots = [
            x.node for x in (*(found if isinstance(found, list) else [found]), *op.failures) if x is not None
        ]
        needed = set(postorder([*roots, *[check.failed for check in tracer.checks]], lambda each: each.args))
        return tuple(k for k, arg in enumerate(operands) if values[arg].node in needed)

    def _input(self, op: Op, node: fx.Node) -> Any:
        layout = self.layout(node)
        if 0 in layout.shape:
            return self._unread(op, node)
        return op.array(
            op.tracer.array(layout.shape, layout.dtype, essential(layout.shape, layout.strides)).node
        )

    def _unread(self, op: Op, node: fx.Node) -> Any:
        layout = self.layout(node)
        return op.emit(ir.Broadcast(), op.cast(0, layout.dtype), layout.shape)

    def _apply(self, op: Op, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        def argument(arg: fx.Node) -> Any:
            if (size := self.metadata.size_of(arg)) is not None:
                return op.tracer.assume.resolve(size)
            return values[arg] if arg in values else self._unread(op, arg)

        def conformed(value: Any, layout: Layout | None) -> Any:
            return layout and op.array(op.stretched(op.cast(value, layout.dtype), layout.shape).node)

        if node.target is operator.getitem:
            return values[node.all_input_nodes[0]][node.args[1]]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
        op = replace(op, results=self._results(node))
        found = TABLE[node.target](op, *args, **kwargs)
        if isinstance(value_of(node), torch.Tensor):
            return conformed(found, op.first)
        return [conformed(value, layout) for value, layout in zip(found, op.results, strict=True)]

    def trace(
        self,
        inputs: Sequence[fx.Node],
        nodes: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        equal: Iterable[Sequence[Symbol]],
    ) -> Translation:
        """Each group of symbols in `equal` is taken to have one value."""
        with without_lines(), Tracer() as tracer:
            for first, *others in equal:
                for other in others:
                    tracer.assume.equate(first.size, other.size)
            op = Op(tracer, (), self.metadata.examples)
            values = {node: self._input(op, node) for node in inputs}
            for node in nodes:
                values[node] = self._apply(op, node, values)
            failures = [x.any() for x in op.failures] + [op.array(check.failed) for check in tracer.checks]
            tracer.checks.clear()
            leaves = [op.array(values[node].node) for node in outputs]
            trace = tracer.finish(
                [*leaves, *([op.array(reduce(np.logical_or, failures).node)] if failures else [])]
            )
        orders = [*[self.layout(node).order or () for node in outputs], ()]
        results = tuple(
            replace(out, order=order) for out, order in zip(trace.graph.outputs, orders, strict=False)
        )
        trace = replace(trace, graph=replace(trace.graph, outputs=results))
        return Translation(
            trace if tracer.guards else replace(trace, condition=None),
            tuple(tracer.assume.facts),
            bool(failures),
        )


@dataclass(frozen=True, slots=True)
class Translation:
    """Each of the `facts` compares a size with 0. If it `checks`, its last output says that a call failed."""

    trace: Trace
    facts: tuple[tuple[Callable[[int, int], bool], Any], ...]
    checks: bool

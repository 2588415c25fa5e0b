"""A kernel that is called from a fused function: one node of its graph, between the generated kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plait.base.dtypes import BOOL, I64
from plait.base.errors import TraceError
from plait.base.sizes import dense_strides
from plait.base.source import user_line
from plait.capture.spec import Spec
from plait.graph.ir import Library, Native, Node
from plait.kernels.operands import NUMBERS
from plait.kernels.signature import Binding, Definition, Layout
from plait.kernels.variants import Variants
from plait.lang.tracer import KernelTracer
from plait.trace import Number, Traced, Tracer
from plait.trace.binding import Check
from plait.trace.calls import call_kernel, call_library, check_outputs
from plait.trace.elementwise import fill
from plait.trace.writes import store


def spelled(constants: Mapping[str, Any]) -> str:
    """Constants as the keyword arguments that give them."""

    def spell(value: Any) -> str:
        if isinstance(value, np.dtype | np.generic):
            return repr(value.name if isinstance(value, np.dtype) else value.item())
        name = getattr(value, "__name__", None)
        return repr(value) if name is None else f"np.{name}" if getattr(np, name, None) is value else name

    return ", ".join(f"{name}={spell(value)}" for name, value in constants.items())


class TracedCall:
    def __init__(
        self, tracer: Tracer, definition: Definition, arrays: Sequence[Any], constants: Mapping[str, Any]
    ) -> None:
        if isinstance(tracer, KernelTracer):
            raise TraceError(
                f"the kernel `{definition.name}` is called inside another kernel",
                user_line(),
                "Share code between kernels as a plain Python function, without @plait.kernel.",
            )
        self.tracer, self.definition = tracer, definition
        lifts = [tracer.lift if k < definition.inputs else tracer.shared for k in range(len(arrays))]
        self.values = [
            None if value is None else lift(value) for lift, value in zip(lifts, arrays, strict=True)
        ]
        self.inputs = [value for value in self.values[: definition.inputs] if value is not None]
        weak = [type(x.example if type(x) is Number else x) in NUMBERS for x in arrays]
        layouts = [
            None if x is None else Layout(x.extents, x.dtype, x.layout[1], flag)
            for x, flag in zip(self.values, weak, strict=True)
        ]
        planned = None
        if any(value is None for value in arrays):
            planned = definition.planned([*map(_for_out, arrays[: definition.inputs])], constants)
        self.binding = definition.bind(layouts, constants, planned)

    def _zeros(self, layout: Layout) -> Traced:
        node = fill(self.tracer, self.tracer.node(0, layout.dtype), layout.shape)
        return Traced(self.tracer, node, dense_strides(layout.shape))

    def _outputs(self) -> list[tuple[Traced | None, Layout]]:
        return list(zip(self.values, self.binding.layouts, strict=True))[self.definition.inputs :]

    def compiled(self, variants: Variants) -> tuple[Traced, ...]:
        tracer, binding, count = self.tracer, self.binding, self.definition.inputs
        line, variant = tracer.line, variants.find(binding)[0]
        pinned = variants.pinned([binding])[0]
        tracer.line, tracer.guards[tracer.term(variant.is_fresh)] = line, True
        if not all(tracer.assume.at_most(1, extent) for extent in binding.grid):
            return tuple(self._zeros(layout) if x is None else x for x, layout in self._outputs())
        tables, failures = variant.recording.tables, variant.recording.failures

        def build(nodes: Sequence[Node], target: Any) -> Any:
            own = [*nodes[:count], *nodes[count + len(tables) : len(nodes) - len(failures)]]
            found, sizes = pinned.find(_placed(binding, own, tracer))
            return found.code(target), sizes

        outputs = [(layout.shape, layout.dtype) if x is None else x for x, layout in self._outputs()]
        results = call_kernel(
            tracer,
            Native(f"{self.definition.name}({spelled(binding.constants)})", build),
            [*self.inputs, *map(tracer.lift, tables)],
            [*outputs, *[((), I64)] * len(failures)],
        )
        for failed, error in zip(results[len(outputs) :], failures, strict=True):
            tracer.checks.append(Check(tracer.cast(failed.node, BOOL), error.problem, error.line))
        return results[: len(outputs)]

    def at_run_time(self, call: Callable[..., Any]) -> tuple[Traced, ...]:
        """As a library call, for a kernel that needs its data before it can be compiled."""
        outputs, weak = self._outputs(), [layout.weak for layout in self.binding.layouts]
        given = [x for x, _ in outputs if x is not None]
        check_outputs(self.tracer, self.definition.name, given)
        passed, count = [value is not None for value in self.values], self.definition.inputs

        def run(*arrays: Any) -> Any:
            found = iter(arrays)
            values: list[Any] = [next(found) if there else None for there in passed]
            inputs = [x.item() if flag else x for x, flag in zip(values[:count], weak, strict=False)]
            return call(*inputs, *[None if x is None else x.copy() for x in values[count:]])

        run.takes_device_arrays = True  # type: ignore[attr-defined]
        kinds = [(layout.shape, layout.dtype) for _, layout in outputs]
        results = call_library(self.tracer, Library(self.definition.name, run), self.inputs + given, kinds)
        pairs = zip(outputs, results, strict=True)
        return tuple(new if old is None else store(old, new.node) for (old, _), new in pairs)


def _for_out(value: Any) -> Any:
    """A Spec holds no symbols, so `out=` sees None for an extent that is known only at run time."""
    if type(value) is Traced and not all(isinstance(n, int) for n in value.extents):
        return Spec([n if isinstance(n, int) else None for n in value.extents], value.dtype)
    return value


def _placed(binding: Binding, nodes: Sequence[Any], tracer: Tracer) -> Binding:
    """The binding with the strides that the compiler chose, and with all that the trace assumed later."""
    layouts = zip(binding.layouts, nodes, strict=True)
    return replace(
        binding,
        layouts=tuple(replace(each, shape=node.shape, strides=node.op.strides) for each, node in layouts),
        sizes={name: tracer.assume.resolve(size) for name, size in binding.sizes.items()},
        grid=tracer.assume.resolve_all(binding.grid),
    )

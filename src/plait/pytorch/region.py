"""One compiled region, called on PyTorch's tensors."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from plait.auto.narrowing import narrow_factors
from plait.base import events
from plait.base.dtypes import BOOL
from plait.base.sizes import Symbol, evaluate
from plait.capture.arrays import to_torch, view_of
from plait.compiler import compile_graph
from plait.cuda.target import Gpu
from plait.driver.arrays import DeviceArray
from plait.driver.libraries import TORCH
from plait.pytorch.cutting import Cut
from plait.pytorch.metadata import SYMBOLIC, TORCH_DTYPES, Layout, value_of
from plait.pytorch.report import Report, warn_of_failure
from plait.pytorch.translate import Translator
from plait.runtime.addressed import AddressedPlan, evaluator, is_native
from plait.runtime.launch import runner_on
from plait.runtime.observe import name_kernels
from plait.trace.host import SIZES, replay

_Tensors = Sequence[torch.Tensor]
_Groups = list[list[Symbol]]

_REMEMBERED = 64  # sets of sizes
_ADDRESS, _STRIDES = torch.Tensor.data_ptr, torch.Tensor.stride
_KIND = operator.attrgetter("shape", "dtype", "device")


class _Bound(NamedTuple):
    """For one set of sizes: what the inputs must be like, and what runs. It gives None if a check fails."""

    kinds: list[tuple[Any, ...]]
    strides: list[tuple[int, ...]]
    run: Callable[[_Tensors], _Tensors | None]


class Region:
    """Symbols that have always been equal, as the lengths of a model's caches are, are compiled as one.

    That is what lets repeated layers share their kernels.
    """

    def __init__(self, cut: Cut, translator: Translator, report: Report) -> None:
        self.cut, self.translator, self.report = cut, translator, report
        self.inputs, self.outputs = (list(map(translator.layout, each)) for each in (cut.inputs, cut.outputs))
        examples = translator.metadata.examples
        self.symbols = list(examples)
        self.name = f"region{len(report._regions)}"
        self._program = _Program(self, _refined([self.symbols], examples))
        self._bound = lru_cache(_REMEMBERED)(self._bind)
        report._regions.append(self._program.compiled)

    def __call__(self, tensors: _Tensors, sizes: tuple[int, ...]) -> _Tensors:
        """Nothing is kept of a tensor, so a weight may change in place, or get other memory."""
        if (bound := self._bound(sizes)) is None:
            return self._in_pytorch(
                tensors, sizes, "its sizes do not fit together as they did when it was compiled"
            )
        given: _Tensors | None = tensors
        # Kernels check no bounds, and PyTorch's guards and metadata are not always right.
        if list(map(_KIND, tensors)) != bound.kinds or list(map(_STRIDES, tensors)) != bound.strides:
            given = self._conformed(tensors, bound)
        if given is None:
            return self._in_pytorch(tensors, sizes, "a tensor is not like the one that it was compiled for")
        results = bound.run(given)
        return self._in_pytorch(tensors, sizes, "a value is out of range") if results is None else results

    def _bind(self, sizes: tuple[int, ...]) -> _Bound | None:
        program = self._program
        if not program.holds(sizes):
            groups = _refined(program.groups, dict(zip(self.symbols, sizes, strict=True)))
            if groups == program.groups:
                return None
            try:
                self._program = program = _Program(self, groups)
            except Exception as error:
                warn_of_failure(error)
                return None
            if not program.holds(sizes):
                return None
        return program.bind(sizes)

    def _conformed(self, tensors: _Tensors, bound: _Bound) -> _Tensors | None:
        """With copies of those whose strides alone are wrong."""
        if list(map(_KIND, tensors)) != bound.kinds:
            return None
        found = list(tensors)
        for k, (tensor, strides) in enumerate(zip(tensors, bound.strides, strict=True)):
            if any(n > 1 and a != b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
                if self.inputs[k].order is None:
                    return None
                found[k] = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        return found

    def _in_pytorch(self, tensors: _Tensors, sizes: tuple[int, ...], reason: str) -> _Tensors:
        self.report._note_rerun(self.name, reason)
        translator, known = self.translator, dict(zip(self.symbols, sizes, strict=True))
        values: dict[fx.Node, Any] = {
            node: tensor.item() if isinstance(value_of(node), SYMBOLIC) else tensor
            for node, tensor in zip(self.cut.inputs, tensors, strict=True)
        }

        def argument(node: fx.Node) -> Any:
            if node in values:
                return values[node]
            if (size := translator.metadata.size_of(node)) is not None:
                return evaluate(size, known)
            layout = translator.layout(node)  # no element of it is read
            shape = [evaluate(size, known) for size in layout.shape]
            return torch.empty(shape, dtype=TORCH_DTYPES[layout.dtype], device=layout.device)

        for node in self.cut.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return [values[node] for node in self.cut.outputs]


def _refined(groups: _Groups, values: dict[Symbol, int]) -> _Groups:
    parts: dict[tuple[int, int], list[Symbol]] = defaultdict(list)
    for number, group in enumerate(groups):
        for symbol in group:
            parts[number, values[symbol]].append(symbol)
    return list(parts.values())


class _Program:
    """A region's kernels, for the sizes at which the symbols of each group are equal."""

    def __init__(self, region: Region, groups: _Groups) -> None:
        cut, self.symbols, self.groups = region.cut, region.symbols, groups
        self.machine = region.translator.machine(cut.device)
        with events.span("trace", region.name):
            translation = region.translator.trace(cut.inputs, cut.nodes, cut.outputs, groups)
        self.trace, self.checks = translation.trace, translation.checks
        with events.span("compile", region.name):
            # BLAS's threads would take the cores from PyTorch's.
            self.compiled = compile_graph(narrow_factors(self.trace.graph), self.machine)
        name_kernels(plan := self.compiled.plan, region.name)
        bounds = [(operator.ge, x.size - x.low) for x in self.symbols if x.low is not None]
        facts = [*bounds, *translation.facts]
        self._comparisons = [compare for compare, _ in facts]
        self._facts = evaluator(self.symbols, [size for _, size in facts])
        self._inputs, self._outputs = (
            _Layouts(self.symbols, each) for each in (region.inputs, region.outputs)
        )
        # The table's own arrays, such as ranges, come after the tensors.
        self._tables = replay((SIZES,), self.trace.feeds[len(cut.inputs) :], {})
        native = not isinstance(self.machine, Gpu) and is_native(plan)
        self._addressed = AddressedPlan(plan, self.symbols) if native else None
        self._device = cut.device

    def holds(self, sizes: tuple[int, ...]) -> bool:
        if not all(compare(n, 0) for compare, n in zip(self._comparisons, self._facts(*sizes), strict=True)):
            return False
        condition, unknown = self.trace.condition, [None] * len(self.trace.sources)
        return condition is None or condition(unknown, dict(zip(self.symbols, sizes, strict=True)))

    def bind(self, sizes: tuple[int, ...]) -> _Bound:
        known = dict(zip(self.symbols, sizes, strict=True))
        tables, outputs = self._tables(known), list(zip(*self._outputs.at(sizes), strict=True))
        if self._addressed is not None:
            run = _by_address(self._addressed.bind(*sizes), tables, outputs, self.checks)
        else:
            runner = runner_on(self.machine, self.compiled.plan, known, True, tables)
            run = _by_arrays(runner, tables, outputs, self.checks, self._device)
        return _Bound(*self._inputs.at(sizes), run)


class _Layouts:
    def __init__(self, symbols: Sequence[Symbol], layouts: Sequence[Layout]) -> None:
        distinct = {layout: k for k, layout in enumerate(dict.fromkeys(layouts))}
        self._picks = [distinct[layout] for layout in layouts]
        self._rest = [(TORCH_DTYPES[layout.dtype], layout.device) for layout in distinct]
        self._sizes = evaluator(symbols, ([x.shape for x in distinct], [x.strides for x in distinct]))

    def at(self, sizes: tuple[int, ...]) -> tuple[list[tuple[Any, ...]], list[tuple[int, ...]]]:
        """The shape, dtype and device of each, and its strides."""
        shapes, strides = self._sizes(*sizes)
        kinds = [(shape, *rest) for shape, rest in zip(shapes, self._rest, strict=True)]
        return [kinds[k] for k in self._picks], [strides[k] for k in self._picks]


def _by_address(
    launch: Callable[..., object], tables: Sequence[Any], outputs: Sequence[Any], checks: bool
) -> Callable[[_Tensors], _Tensors | None]:
    """The fast road: the launcher gets bare addresses, and the results are PyTorch's own allocations."""

    def run(tensors: _Tensors) -> _Tensors | None:
        if 0 in (addresses := list(map(_ADDRESS, tensors))) and any(
            x.numel() and not x.data_ptr() for x in tensors
        ):
            return None
        made = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for (shape, dtype, device), strides in outputs
        ]
        failed = [np.zeros((), BOOL)] if checks else []
        launch(*addresses, *tables, *map(_ADDRESS, made), *failed)
        return None if checks and failed[0] else made

    return run


def _by_arrays(
    runner: Callable[..., Sequence[Any]],
    tables: Sequence[Any],
    outputs: Sequence[Any],
    checks: bool,
    device: torch.device,
) -> Callable[[_Tensors], _Tensors | None]:
    """For a GPU, an interpreter, or a plan with library calls."""

    def exported(array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
        tensor = TORCH.export(array) if type(array) is DeviceArray else to_torch(array)
        tensor = tensor if tensor.device == device else tensor.to(device)  # no input was on the GPU
        return tensor.detach().as_strided_(shape, strides)  # type: ignore[no-any-return]

    def run(tensors: _Tensors) -> _Tensors | None:
        arrays = runner(*map(view_of, tensors), *tables)
        if checks and arrays[-1]:
            return None
        return [exported(x, kind[0], strides) for x, (kind, strides) in zip(arrays, outputs, strict=False)]

    return run

"""What PyTorch knows of a node's value before it runs, in Plait's terms: sizes, dtypes and layouts."""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import fx

from plait.base.dtypes import SHORT_NAMES, DType
from plait.base.sizes import Shape, Size, Symbol, at_most, dense_strides, maximum, minimum, product

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.name): dtype for dtype in SHORT_NAMES}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Unsupported(Exception):
    """The reason why an operation stays with PyTorch."""


class Layout(NamedTuple):
    """A dense tensor. `order` has its axes, outermost first, or is None unless it is packed."""

    shape: Shape
    strides: Shape
    dtype: DType
    device: torch.device
    order: tuple[int, ...] | None


class Source(NamedTuple):
    """Where a call has a symbol's value: in a placeholder, or in its `size` or `stride` along an axis."""

    node: fx.Node
    method: str | None
    axis: int
    example: int


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


class Metadata:
    """Of one graph. Its symbols are those whose values can be read off the graph's inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        self.sources: dict[Symbol, Source] = {}
        self._sizes: dict[Any, Size] = {}
        self._layouts: dict[int, tuple[Layout, torch.Tensor]] = {}
        inputs = graph.find_nodes(op="placeholder")
        for node in inputs:
            self._note(value_of(node), node, None, 0)
        for node in inputs:
            if isinstance(value := value_of(node), torch.Tensor) and _is_dense(value):
                for method in ("size", "stride"):
                    for axis, size in enumerate(getattr(value, method)()):
                        self._note(size, node, method, axis)
        self.examples = {symbol: source.example for symbol, source in self.sources.items()}

    def _note(self, size: Any, node: fx.Node, method: str | None, axis: int) -> None:
        if not isinstance(size, torch.SymInt) or size.node.hint is None or size.node.shape_env is None:
            return
        expression, ranges = size.node.expr, size.node.shape_env.var_to_range  # a ragged size has no range
        if expression.is_Symbol and expression in ranges and expression not in self._sizes:
            low = ranges[expression].lower
            symbol = Symbol(f"s{len(self.sources)}", min(int(low), 2) if low >= 0 else None)
            self._sizes[expression] = symbol.size
            self.sources[symbol] = Source(node, method, axis, size.node.hint)

    def size(self, value: int | torch.SymInt) -> Size:
        if isinstance(value, int):
            return value
        if value.node.is_nested_int():
            raise Unsupported("it has a ragged size")
        return self._converted(value.node.expr)

    def _converted(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._sizes:
            if expression.is_Symbol:
                raise Unsupported("it has a size that depends on the data")
            self._sizes[expression] = _applied(expression, [self._converted(arg) for arg in expression.args])
        return self._sizes[expression]

    def size_of(self, node: fx.Node) -> Size | None:
        """The integer that a node is, if the symbols tell."""
        try:
            return self.size(value) if isinstance(value := value_of(node), torch.SymInt) else None
        except Unsupported:
            return None

    def layout(self, tensor: torch.Tensor) -> Layout:
        if id(tensor) not in self._layouts:
            self._layouts[id(tensor)] = self._described(tensor), tensor
        return self._layouts[id(tensor)][0]

    def _described(self, tensor: torch.Tensor) -> Layout:
        if not _is_dense(tensor) or tensor.is_neg():
            raise Unsupported("it has a tensor that is not plain and dense")
        if tensor.dtype not in DTYPES:
            raise Unsupported(f"Plait does not compute with {tensor.dtype}")
        if tensor.device.type not in ("cpu", "cuda") or (tensor.is_cuda and torch.version.hip):
            raise Unsupported(f"Plait has no target for the device {tensor.device}")
        shape, strides = tuple(map(self.size, tensor.shape)), tuple(map(self.size, tensor.stride()))
        order = packed_order(shape, strides) if self.size(tensor.storage_offset()) == 0 else None
        return Layout(shape, strides, DTYPES[tensor.dtype], tensor.device, order)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _applied(expression: Any, args: list[Size]) -> Size:
    match type(expression).__name__, args:
        case "Add", _:
            return sum(args)
        case "Mul", _:
            return product(args)
        case "Pow", [base, int(exponent)] if exponent >= 0:
            return product([base] * exponent)
        case "FloorDiv" | "CleanDiv", [a, b] if at_most(1, b):
            return a // b
        case "Mod" | "PythonMod", [a, b] if at_most(1, b):
            return a % b
        case "Max", _:
            return reduce(maximum, args)
        case "Min", _:
            return reduce(minimum, args)
    raise Unsupported(f"Plait cannot express the size {expression}")


def packed_order(shape: Shape, strides: Shape) -> tuple[int, ...] | None:
    """The order of axes that gives these strides. Axes of extent 1 stay in their places."""
    waiting, found = [axis for axis, extent in enumerate(shape) if extent != 1], []
    step: Size = 1
    while waiting:
        axis = next((axis for axis in reversed(waiting) if strides[axis] == step), None)
        if axis is None:
            return None
        waiting.remove(axis)
        found.append(axis)
        step *= shape[axis]
    return tuple(axis if extent == 1 else found.pop() for axis, extent in enumerate(shape))


def essential(shape: Shape, strides: Shape) -> Shape:
    """The strides, with C order's for axes of extent 1, so that equal layouts share their kernels."""
    return tuple(p if n == 1 else s for n, s, p in zip(shape, strides, dense_strides(shape), strict=True))

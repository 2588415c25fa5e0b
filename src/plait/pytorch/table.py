"""The table from ATen's operations to functions over the tracer's arrays, and what those functions share.

A row takes an `Op` and then the operation's own arguments. Tensors are traced arrays, integers may be
symbolic sizes, and a number that is known only at run time is an array of shape (). A row raises
`Unsupported` for a case that it leaves to PyTorch. Its results are then cast and stretched to the dtypes and
shapes that PyTorch has worked out.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from plait.base.dtypes import BOOL, FLOATS, I64, DType, wide
from plait.base.sizes import Poly, Shape, Size, Symbol, at_most, dense_strides, evaluate, product
from plait.graph import ir
from plait.pytorch.metadata import Layout, Unsupported
from plait.trace import Traced, Tracer
from plait.trace.elementwise import apply

F = TypeVar("F", bound=Callable[..., Any])

TABLE: dict[object, Callable[..., Any]] = {}


def row(names: str) -> Callable[[F], F]:
    """For overloads such as "add.Tensor", or "relu" for the default one."""

    def register(function: F) -> F:
        for name in names.split():
            packet, _, overload = name.partition(".")
            TABLE[getattr(getattr(torch.ops.aten, packet), overload or "default")] = function
        return function

    return register


def known(value: Any) -> Any:
    """An argument whose value the row must see."""
    if isinstance(value, Traced | Poly):
        raise Unsupported("it needs the value of a number that changes between calls")
    return value


def axis_of(x: Any, dim: Any) -> int:
    return int(known(dim) % max(x.ndim, 1))


def axes_of(x: Any, dims: Any) -> tuple[int, ...]:
    """For a reduction, to which no dimension means all."""
    dims = dims if isinstance(dims, Sequence | None) else [dims]
    return tuple(sorted(axis_of(x, dim) for dim in dims)) if dims and x.ndim else tuple(range(x.ndim))


@dataclass(frozen=True)
class Op:
    """One operation that is being traced. `results` has None for those that nothing uses.

    The other fields are shared by a region. `guarded` has, for the weights of an attention that PyTorch has
    dissolved, the plain softmax and the mask that was added to its scores.
    """

    tracer: Tracer
    results: Sequence[Layout | None]
    examples: Mapping[Symbol, int]
    failures: list[Any] = field(default_factory=list)
    guarded: dict[ir.Node, tuple[Any, Any]] = field(default_factory=dict)
    _ranges: dict[tuple[Size, DType], Any] = field(default_factory=dict)

    @property
    def first(self) -> Layout:
        return next(filter(None, self.results))

    @property
    def shape(self) -> Shape:
        return self.tracer.assume.resolve_all(self.first.shape)

    @property
    def dtype(self) -> DType:
        return self.first.dtype

    def array(self, node: ir.Node) -> Any:
        return Traced(self.tracer, node, dense_strides(node.shape))

    def emit(self, operation: ir.Operation, x: Any, shape: Sequence[Size]) -> Any:
        return self.array(
            self.tracer.emit(operation, (x.node,), self.tracer.assume.resolve_all(shape), x.dtype)
        )

    def apply(self, name: str, *args: Any) -> Any:
        """A row of Plait's op table that NumPy has no name for."""
        return self.array(apply(self.tracer, name, *[arg.node for arg in args]))

    def cast(self, value: Any, dtype: DType) -> Any:
        """An array, a size or a number, as an array of this dtype."""
        if isinstance(value, Traced):
            return value if value.dtype == dtype else self.array(self.tracer.cast(value.node, dtype))
        if isinstance(value, Poly):
            return self.cast(self.array(self.tracer.emit(ir.SizeValue(value), (), (), I64)), dtype)
        if not isinstance(value, int | float) or not _fits(value, dtype):
            raise Unsupported(f"the number {value!r} does not fit in {dtype}")
        return self.array(
            self.tracer.emit(ir.Constant.of(np.asarray(value).astype(dtype), dtype), (), (), dtype)
        )

    def promoted(self, value: Any, dtype: DType | None = None) -> Any:
        """An operand, as PyTorch computes with it for a result of this dtype. A number is rounded once."""
        dtype = self.dtype if dtype is None else dtype
        return self.cast(self.cast(value, dtype) if getattr(value, "ndim", 0) else value, wide(dtype))

    def widened(self, x: Any) -> Any:
        return self.cast(x, wide(x.dtype))

    def at_most(self, a: Size, b: Size) -> bool:
        """Whether `a <= b` now. PyTorch's guards usually keep it so. A call that differs is left to it."""
        answer = evaluate(b - a, self.examples) >= 0
        if not at_most(0, fact := b - a if answer else a - b - 1):
            self.tracer.assume.facts[operator.ge, fact] = None
        return answer

    def equate(self, a: Size, b: Size) -> None:
        """PyTorch has checked as much, or would raise. A call with other sizes is left to it."""
        if not self.tracer.assume.equate(a, b):
            raise Unsupported(f"the sizes {a} and {b} differ")

    def reshaped(self, x: Any, shape: Sequence[Size]) -> Any:
        if x.extents == tuple(shape):
            return x
        self.equate(product(x.extents), product(shape))
        return self.emit(ir.Reshape(), x, shape)

    def stretched(self, x: Any, shape: Sequence[Size]) -> Any:
        if x.extents == tuple(shape):
            return x
        for own, extent in zip(reversed(x.extents), reversed(shape), strict=False):
            if own != 1:
                self.equate(own, extent)
        return self.emit(ir.Broadcast(), x, shape)

    def along(self, x: Any, axis: int, ndim: int) -> Any:
        """A vector that broadcasts along one of `ndim` axes."""
        return self.reshaped(x, (product(x.extents), *[1] * (ndim - axis - 1)))

    def sliced(self, x: Any, axis: int, start: Size, length: Size, step: Size = 1) -> Any:
        def put(others: Sequence[Size], size: Size) -> Shape:
            return (*others[:axis], size, *others[axis + 1 :])

        ends = start, start + (length - 1) * step
        if not all(self.at_most(0, end) and self.at_most(end + 1, x.extents[axis]) for end in ends):
            raise Unsupported("it takes no elements, or some that are not there")
        return self.emit(
            ir.Slice(put([0] * x.ndim, start), put([1] * x.ndim, step)), x, put(x.extents, length)
        )

    def positions(self, count: Size, dtype: DType = I64) -> Any:
        """`np.arange(count)`. Equal ones are one array, so that what is computed from them is shared."""
        made, count = self._ranges, self.tracer.assume.resolve(count)
        if (count, dtype) not in made:
            made[count, dtype] = self.tracer.host_array(
                lambda n: np.arange(n, dtype=dtype), (count,), dtype, (1,)
            )
        return made[count, dtype]

    def leave_if(self, condition: Any) -> None:
        """A call in which this holds anywhere is run again by PyTorch, which raises its own error."""
        self.failures.append(condition)


def _fits(number: float, dtype: DType) -> bool:
    """Where it does not, some of PyTorch's operations raise, and others wrap or round to infinity."""
    if dtype in FLOATS:
        with np.errstate(all="ignore"):
            return bool(np.isfinite(np.asarray(float(number)).astype(dtype)) == np.isfinite(float(number)))
    return dtype == BOOL or np.iinfo(dtype).min <= number <= np.iinfo(dtype).max

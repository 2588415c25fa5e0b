"""Buffers, and the operations that read and write them. None can reach beyond a buffer's edges."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from plait.base.dtypes import BOOL, FLOATS, I64, DType
from plait.base.errors import ShapeError, TraceError
from plait.base.sizes import Shape, Size, dense_strides, product
from plait.base.source import Line, user_line
from plait.graph.ir import Node
from plait.lang.tracer import SIZE_LIMIT, KernelTracer, KindError, Scope, active, check_scope
from plait.lang.values import constant, element_type, stretched, tile_shape
from plait.lang.vector import Vector, as_vector, is_weak, node_of, type_name, wrap
from plait.loops import expr
from plait.loops.ir import Array
from plait.tiles import ir
from plait.trace.dispatch import record
from plait.trace.elementwise import broadcast_shapes

NO_STORE_TO_INPUT = (
    "Make it an output, after the arrow of the signature. Outputs may be read as well as written."
)


class Buffer:
    """An array that a kernel was given, or scratch from `pl.alloc`. `pl.load` and `pl.store` reach it."""

    __slots__ = ("_array", "_scope", "_shape")

    def __init__(self, array: Array, scope: Scope, constant: Sequence[bool]) -> None:
        extents = zip(array.shape, constant, strict=True)
        self._array, self._scope = array, scope
        self._shape: tuple[Any, ...] = tuple(
            n if known else Vector(n, scope, weak=True) for n, known in extents
        )

    @property
    def shape(self) -> tuple[Any, ...]:
        """Each extent is an int if it is a constant of the kernel, and otherwise a run-time scalar."""
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._array.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Any:
        return product(self._shape)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("len() of a buffer without axes")
        return operator.index(self._shape[0])

    def __bool__(self) -> bool:
        self._refuse()

    def __getattr__(self, name: str) -> NoReturn:
        hint = ": read a tile with pl.load first" if hasattr(np.ndarray, name) else ""
        raise AttributeError(f"a Buffer has no attribute {name!r}{hint}")

    def __repr__(self) -> str:
        return f"<Buffer {self._array.buffer.name}: {self.dtype}[{', '.join(map(str, self._array.shape))}]>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        what = f"using the buffer `{self._array.buffer.name}` as an array, without pl.load,"
        return np.array(self._scope.tracer.value_of(self._array, what, "Read a tile with pl.load."), dtype)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise KindError(
            f"`{self._array.buffer.name}` is a buffer, which has no operators and no indexing",
            user_line(),
            "Read a tile with pl.load(buffer, index, shape), and write one with pl.store.",
        )

    def __eq__(self, other: object) -> bool:
        """Python would say False, which a kernel could take for a mask. Among buffers it is identity."""
        if isinstance(other, Vector | int | float | np.generic | np.ndarray):
            self._refuse()
        return self is other

    __hash__ = object.__hash__
    __getitem__ = __setitem__ = __array_ufunc__ = __neg__ = __pos__ = __abs__ = __invert__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = _refuse
    __matmul__ = __rmatmul__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def new_array(
    name: str, dtype: DType, memory: expr.Memory, shape: Shape, strides: Shape, line: Line | None = None
) -> Array:
    size = product(shape) if memory == "shared" else None
    return Array(expr.Buffer(name, dtype, memory, size, layout=(shape, strides), line=line), shape, strides)


def _array_of(tracer: KernelTracer, buffer: Buffer, writes: bool = False) -> Array:
    if isinstance(buffer, np.ndarray) and not writes:
        return tracer.table(np.array(buffer, element_type(tracer, buffer.dtype), order="C"))
    if not isinstance(buffer, Buffer):
        raise KindError(
            f"a buffer is needed here, but this is a {type(buffer).__name__}",
            tracer.line,
            "Pass the array as an argument of the kernel, or use pl.alloc. A `()` input is a scalar already.",
        )
    check_scope(buffer._scope, "buffer")
    if writes and buffer._array.buffer.memory == "input":
        raise TraceError(
            f"the kernel stores to `{buffer._array.buffer.name}`, which is an input",
            tracer.line,
            NO_STORE_TO_INPUT,
        )
    return buffer._array


def integer(tracer: KernelTracer, value: Any, what: str) -> Vector:
    vector = as_vector(tracer, value, what)
    if vector.dtype.kind not in "iu":
        remedy = 'Divide with //, or cast it with .astype("int64").'
        raise KindError(f"{what} must be an integer, but is {type_name(vector)}", tracer.line, remedy)
    return vector


def scalar_integer(tracer: KernelTracer, value: Any, what: str) -> Vector:
    if (vector := integer(tracer, value, what)).shape:
        remedy = "Reduce it, as with .max(), or pick an element."
        raise ShapeError(f"{what} must be a scalar, but is {type_name(vector)}", tracer.line, remedy)
    return vector


def _indices(tracer: KernelTracer, array: Array, index: Any) -> list[Node]:
    parts = index if isinstance(index, tuple | list) else (index,)
    if len(parts) != len(array.shape):
        raise ShapeError(
            f"`{array.buffer.name}` has {len(array.shape)} axes, but the index has {len(parts)}",
            tracer.line,
            "Give a tuple with one part for each axis of the buffer.",
        )
    far = 2 * SIZE_LIMIT  # a constant may be any Python int, and beyond this all are equally outside
    parts = [max(-far, min(int(p), far)) if type(p) is int or isinstance(p, np.integer) else p for p in parts]
    return [tracer.cast(node_of(integer(tracer, part, "an index")), I64) for part in parts]


def _starts(tracer: KernelTracer, array: Array, index: Any, shape: Shape) -> ir.Values:
    starts = _indices(tracer, array, index)
    if tiles := [start for start in starts if start.shape]:
        raise ShapeError(
            f"an index holds scalar offsets, but one is a tile of shape {tiles[0].shape}",
            tracer.line,
            "Use pl.gather or pl.scatter for a tile of indices.",
        )
    if len(shape) > len(starts):
        raise ShapeError(
            f"a tile of shape {shape} has more axes than `{array.buffer.name}`, which has {len(starts)}",
            tracer.line,
            "A tile covers the last axes of its buffer. Reshape it, or reduce it without keepdims.",
        )
    return tuple(starts)


def _mask(tracer: KernelTracer, mask: Any) -> Node | None:
    node = None if mask is None else node_of(as_vector(tracer, mask, "a mask"))
    if node is not None and node.dtype != BOOL:
        raise KindError(
            f"a mask must be bool, but is {type_name(node)}", tracer.line, "Compare, as in x != 0."
        )
    return node


def _rank(dtype: DType) -> int:
    """A cast is of the `same_kind` if it does not go down in this order."""
    return 3 if dtype in FLOATS else "bui".index(dtype.kind)


def _element(tracer: KernelTracer, array: Array, value: Any, what: str) -> Node:
    dtype = array.buffer.dtype
    vector = None if type(value) is int else as_vector(tracer, value, what)
    given = I64 if vector is None else vector.dtype
    if (1 if given == I64 and is_weak(value) else _rank(given)) > _rank(dtype):
        raise KindError(
            f"{what} is {given}, which cannot be cast to `{array.buffer.name}`'s {dtype} under the rule "
            "'same_kind'",
            tracer.line,
            f'Cast it yourself, with .astype("{dtype}").',
        )
    if vector is None:
        node: Node = record(tracer, KernelTracer.node, value, dtype)  # it must fit
        return node
    return tracer.cast(node_of(vector), dtype)


def _fill(tracer: KernelTracer, array: Array, fill: Any) -> Node:
    if type(fill) in (int, float) and fill in (0, 1):
        return tracer.node(fill, array.buffer.dtype)
    if (node := _element(tracer, array, fill, "`fill`")).shape:
        remedy = "Choose between tiles with np.where."
        raise ShapeError(f"`fill` must be a scalar, but is {type_name(node)}", tracer.line, remedy)
    return node


def _together(tracer: KernelTracer, nodes: Sequence[Node]) -> Any:
    return record(tracer, broadcast_shapes, [node.shape for node in nodes])


def load(buffer: Buffer, index: Any, shape: Any, fill: Any = 0, mask: Any = None) -> Vector:
    """The tile that starts at `index` and covers the buffer's last axes.

    Elements outside the buffer, or where `mask` is false, read as `fill`. Negative offsets never wrap.
    """
    tracer = active("pl.load")
    array = _array_of(tracer, buffer)
    extents = tile_shape(tracer, shape, dtype := array.buffer.dtype)
    starts, other = _starts(tracer, array, index, extents), _fill(tracer, array, fill)
    if (chosen := _mask(tracer, mask)) is not None:
        chosen = stretched(tracer, chosen, extents, "the mask")
    if 0 in extents:
        return constant(extents, dtype, 0)
    tracer.add(ir.Load(result := tracer.leaf(extents, dtype), array, starts, other, chosen, tracer.line))
    return wrap(tracer, result)


def _store(tracer: KernelTracer, buffer: Buffer, index: Any, value: Any, mask: Any, add: bool) -> None:
    array = _array_of(tracer, buffer, writes=True)
    node = _element(tracer, array, value, "the value")
    if (chosen := _mask(tracer, mask)) is not None:
        node = node if node.shape else stretched(tracer, node, _together(tracer, [chosen]), "the value")
        chosen = stretched(tracer, chosen, _together(tracer, [node]), "the mask")
    starts = _starts(tracer, array, index, node.shape)
    if 0 not in node.shape:
        tracer.add(ir.Store(array, starts, node, chosen, add, tracer.line))


def store(buffer: Buffer, index: Any, value: Any, mask: Any = None) -> None:
    """Write a tile over the buffer's last axes, from `index` on, cast under NumPy's `same_kind` rule.

    Elements outside the buffer, or where `mask` is false, are dropped.
    """
    _store(active("pl.store"), buffer, index, value, mask, add=False)


def atomic_add(buffer: Buffer, index: Any, value: Any, mask: Any = None) -> None:
    """As `store`, but it adds, and other programs may add to the same elements meanwhile."""
    _store(active("pl.atomic_add"), buffer, index, value, mask, add=True)


def gather(buffer: Buffer, indices: Any, fill: Any = 0) -> Vector:
    """The elements at `indices`: an integer tile for each axis, broadcast together. Outside lies `fill`."""
    tracer = active("pl.gather")
    array = _array_of(tracer, buffer)
    parts, other = _indices(tracer, array, indices), _fill(tracer, array, fill)
    shape = tile_shape(tracer, _together(tracer, parts), dtype := array.buffer.dtype)
    if 0 in shape:
        return constant(shape, dtype, 0)
    where = tuple(stretched(tracer, part, shape, "an index") for part in parts)
    tracer.add(ir.Gather(result := tracer.leaf(shape, dtype), array, where, other, tracer.line))
    return wrap(tracer, result)


def scatter(buffer: Buffer, indices: Any, value: Any, add: bool = False) -> None:
    """Write `value` at `indices`, as for `gather`. Elements outside the buffer are dropped.

    Of repeated indices the last wins. With `add` they all accumulate, atomically.
    """
    tracer = active("pl.scatter")
    array = _array_of(tracer, buffer, writes=True)
    parts = [*_indices(tracer, array, indices), _element(tracer, array, value, "the value")]
    if 0 not in (shape := _together(tracer, parts)):
        *where, node = (stretched(tracer, part, shape, "an index") for part in parts)
        tracer.add(ir.Scatter(array, tuple(where), node, bool(add), tracer.line))


def alloc(shape: Any, dtype: DTypeLike) -> Buffer:
    """Scratch that is private to the program, and lasts to the end of the enclosing body or branch.

    An element holds nothing until it is written.
    """
    tracer = active("pl.alloc")
    kind = element_type(tracer, dtype)
    extents: tuple[Size, ...] = tile_shape(tracer, shape, kind, "buffer")
    array = new_array(tracer.scratch_name(), kind, "shared", extents, dense_strides(extents), tracer.line)
    tracer.add(ir.Alloc(array, tracer.line))
    return Buffer(array, tracer.scope, [True] * len(extents))

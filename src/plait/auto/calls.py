"""The arrays that a call is given, and the products that are left to BLAS."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from plait.auto.products import Fused
from plait.auto.windows import Reader, Storage, Window, axis_symbols
from plait.base.dtypes import F32, F64
from plait.base.sizes import Shape, Symbol, dense_strides
from plait.graph.indexing import Element, operands
from plait.graph.ir import Call, Graph, Input, Library, Node, Output
from plait.runtime.blas import gram

_GRAM = Library("BLAS syrk", gram, "a matrix times its own transpose is symmetric, which saves half the work")
_GRAM_SIDE, _GRAM_TERMS = 256, 512  # the least for which that outweighs the call


def fuse_call(storage: Storage, args: Sequence[Node], results: Sequence[Node]) -> Fused:
    """Its arguments are read where they are, with whatever strides."""
    inputs = []
    for arg in args:
        loops, point = axis_symbols(arg.shape)
        window = Reader(storage, loops).load(Element(arg, point))
        assert window is not None  # at the worst, from a packed copy
        if 0 in arg.shape:  # its offset may lie anywhere
            window = replace(window, offset=0)
        steps, packed = iter(window.strides.values()), dense_strides(arg.shape)
        inputs.append(
            (
                window,
                arg.shape,
                tuple(s if n == 1 else next(steps) for n, s in zip(arg.shape, packed, strict=True)),
            )
        )
    return _called(inputs, results)


def _called(inputs: Sequence[tuple[Window, Shape, Shape]], results: Sequence[Node]) -> Fused:
    args = tuple(Node(Input(strides), (), shape, window.node.dtype) for window, shape, strides in inputs)
    calls = tuple(replace(node, args=args) for node in results)
    orders = [tuple(range(len(node.shape))) for node in results]
    fusion = Graph(args, args + calls, tuple(map(Output, calls, orders)))
    return Fused(fusion, tuple(window for window, _, _ in inputs), dict(zip(results, orders, strict=True)))


def as_blas_call(storage: Storage, root: Element, loops: Sequence[Symbol]) -> Fused | None:
    """`x @ x.T` for a large matrix that BLAS can read in place."""
    node = root.node
    if len(loops) != 2 or node.dtype not in (F32, F64):
        return None
    (i, j), k = loops, Symbol("k", 0, node.args[0].shape[-1])
    factors = operands(node.op, node.args, Element(node, (*root.point, k.size)))
    a, b = map(Reader(storage, [i, j, k]).load, factors)
    if a is None or b is None or (a.node, a.offset, i.limit) != (b.node, b.offset, j.limit):
        return None
    if a.strides[j] != 0:
        a, b = b, a
    shape, strides = (i.limit or 0, k.limit or 0), (a.strides[i], a.strides[k])
    if (b.strides[j], b.strides[k], a.strides[j], b.strides[i]) != (*strides, 0, 0):
        return None
    (rows, terms), (across, along) = shape, strides
    if not (
        isinstance(rows, int)
        and isinstance(terms, int)
        and isinstance(across, int)
        and isinstance(along, int)
    ):
        return None
    in_place = (along == 1 and across >= terms) or (across == 1 and along >= rows)
    if not in_place or rows < _GRAM_SIDE or terms < _GRAM_TERMS:
        return None
    result = Node(Call(_GRAM, (((rows, rows), node.dtype),)), (), (rows, rows), node.dtype, node.line)
    # The result is symmetric, so it lies in either order.
    return replace(_called([(a, shape, strides)], [result]), writes={node: storage.order(node)})

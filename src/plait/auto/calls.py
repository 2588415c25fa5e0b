"""The arrays that a call is given, and the products that are left to BLAS."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from plait.auto.anchors import SMALL, elements, guess
from plait.auto.products import LARGE_MATRIX, Fused
from plait.auto.windows import Order, Reader, Storage, Window, axis_symbols
from plait.base.dtypes import F32, F64
from plait.base.sizes import Shape, Symbol, at_most, dense_strides, symbols
from plait.graph.indexing import Element, domain, operands
from plait.graph.ir import Call, Contract, Graph, Input, Library, Node, Output, View
from plait.runtime import blas

# The least sizes at which OpenBLAS is faster. NumPy mirrors syrk's triangle on one thread: short sums lose.
_SYRK_SIDE, _SYRK_RATIO = 192, 8
_GEMV_SIDE = 512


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
    return _called(inputs, results, [storage.order(node) for node in results])


def _called(
    inputs: Sequence[tuple[Window, Shape, Shape]], results: Sequence[Node], orders: Sequence[Order]
) -> Fused:
    args = tuple(Node(Input(strides), (), shape, window.node.dtype) for window, shape, strides in inputs)
    calls = tuple(replace(node, args=args) for node in results)
    fusion = Graph(args, args + calls, tuple(map(Output, calls, orders)))
    return Fused(fusion, tuple(window for window, _, _ in inputs), dict(zip(results, orders, strict=True)))


def leaves_cores_to_blas(storage: Storage) -> bool:
    """Whether all that is worth threads could be BLAS calls.

    BLAS's threads spin for milliseconds after a call, and would take the cores from any kernel that follows.
    So the two pools never both work in one plan.
    """
    calls = {x: as_blas_call(storage, x) for x in storage.graph.nodes if isinstance(x.op, Contract)}

    def is_light(node: Node) -> bool:
        if isinstance(node.op, Contract):
            work = elements(node.shape) * guess(node.args[0].shape[-1])
            return work <= SMALL or calls[node] is not None
        return isinstance(node.op, Input | View) or (
            not isinstance(node.op, Call) and elements(domain(node)) <= SMALL
        )

    copies = [node for node in storage.returned if isinstance(node.op, View)]
    return all(map(is_light, storage.graph.nodes)) and all(elements(node.shape) <= SMALL for node in copies)


def as_blas_call(storage: Storage, node: Node) -> Fused | None:
    """The products at which BLAS is faster, if it can read their matrix in place."""
    (loops, point), k = axis_symbols(node.shape), Symbol("k", 0, node.args[0].shape[-1])
    if node.args[0].dtype not in (F32, F64) or len(loops) not in (1, 2) or symbols(*node.shape, k.limit or 0):
        return None
    i, rows, terms = loops[0], guess(loops[0].limit or 0), guess(k.limit or 0)
    a, b = map(
        Reader(storage, [*loops, k]).load, operands(node.op, node.args, Element(node, (*point, k.size)))
    )
    if a is None or b is None or storage.order(node) != tuple(range(len(node.shape))):
        return None
    a, b = (b, a) if a.strides[i] == 0 else (a, b)
    across, along = strides = a.strides[i], a.strides[k]
    in_place = (along == 1 and at_most(terms, across)) or (across == 1 and at_most(rows, along))
    if not in_place or not isinstance(a.node.op, Input) or b.strides[i] != 0:
        return None
    inputs: list[tuple[Window, Shape, Shape]] = [(a, (rows, terms), strides)]
    if len(loops) == 1:
        if along == 1 or min(rows, terms) < _GEMV_SIDE or rows * terms < LARGE_MATRIX or b.strides[k] != 1:
            return None
        inputs.append((b, (terms,), (1,)))
        name, reason = "BLAS gemv", "it adds up the rows of a large matrix faster"
    else:
        j = loops[1]
        mirrored = (b.node, b.offset, b.strides[j], b.strides[k], j.limit) == (
            a.node,
            a.offset,
            *strides,
            rows,
        )
        if not mirrored or a.strides[j] != 0 or rows < _SYRK_SIDE or terms < _SYRK_RATIO * rows:
            return None
        name, reason = "BLAS syrk", "it is faster for a very wide matrix times its own transpose"
    routine = Library(name, partial(blas.product, tuple(map(guess, node.shape))), reason)
    call = replace(node, op=Call(routine, ((node.shape, node.dtype),)))
    return replace(_called(inputs, [call], [storage.order(node)]), writes={node: storage.order(node)})

"""Matrix products. Each is a sum over labelled axes, as `einsum` spells it, and becomes one `Contract`.

NumPy runs the same call on miniatures of the operands, for its errors, its dtype and its memory order.
"""

from __future__ import annotations

import itertools
import operator
import string
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from plait.base.dtypes import BOOL, DType, wide
from plait.base.sizes import Size, dense_strides, product
from plait.graph import ir
from plait.graph.ir import Node
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.assumptions import typical
from plait.trace.dispatch import RULES, rule
from plait.trace.elementwise import apply, call_ufunc, fill, spell
from plait.trace.number import pinned
from plait.trace.reductions import into
from plait.trace.views import ravel, transpose, view_of
from plait.trace.writes import target

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

Labels: TypeAlias = Sequence[Hashable]
"""A name for each axis. Axes that broadcast against each other are numbered from the right: -1, -2."""

_CORES: dict[Any, tuple[str, str, str]] = {
    np.matmul: ("ik", "kj", "ij"),
    np.vecdot: ("k", "k", ""),
    np.matvec: ("ik", "k", "i"),
    np.vecmat: ("k", "kj", "j"),
}


def _miniature(array: Traced) -> Any:
    """Real zeros with the array's dtype and order in memory, and extents of 2 where its own are not 1."""
    extents, strides = array.layout
    shape = [1 if n == 1 else 2 for n in extents]
    order = layout.named_order("K", array.layout)
    distinct = [1 if strides[axis] == 0 else shape[axis] for axis in order]
    return np.broadcast_to(np.zeros(distinct, array.dtype).transpose(np.argsort(order)), shape)


def _laid_out(tracer: Tracer, node: Node, like: Any) -> Traced:
    """A result whose axes lie in memory as those of NumPy's miniature do."""
    order = layout.named_order("K", (like.shape, tuple(s // like.itemsize for s in like.strides)))
    return Traced(tracer, node, dense_strides(node.shape, order), isinstance(like, np.generic))


def _extents(
    tracer: Tracer, name: str, arrays: Sequence[Traced], labels: Sequence[Labels], exact: Labels
) -> dict[Hashable, Size]:
    """The extent of each label. An extent of 1 stretches, unless its label is among `exact`."""
    found: dict[Hashable, Size] = {}
    for array, own in zip(arrays, labels, strict=True):
        for axis, (label, extent) in enumerate(zip(own, array.extents, strict=True)):
            known = found.setdefault(label, extent)
            if 1 in (known, extent) and label not in exact and label not in own[:axis]:
                found[label] = known if extent == 1 else extent
            elif label in own[:axis] and not tracer.assume.equate(array.extents[own.index(label)], extent):
                raise ValueError(f"{name}: the axes of a diagonal differ in shape {spell(array.extents)}")
            elif label not in own[:axis] and not tracer.assume.equate(known, extent):
                shapes = " and ".join(spell(each.extents) for each in arrays)
                raise ValueError(
                    f"{name}: shapes {shapes} do not fit: size {extent} is different from {known}"
                )
    return {label: tracer.assume.resolve(extent) for label, extent in found.items()}


def _arranged(
    tracer: Tracer, node: Node, labels: Labels, kept: Labels, summed: Labels, extents: dict[Hashable, Size]
) -> Node:
    """An operand with an axis for each of `kept`, and a last one for all of `summed`."""

    def view(op: ir.Operation, shape: Sequence[Size]) -> Node:
        return tracer.emit(op, (node,), tracer.assume.resolve_all(shape), node.dtype)

    def permuted(order: Sequence[int]) -> Node:
        return view(ir.Transpose(tuple(order)), [node.shape[axis] for axis in order])

    labels = list(labels)
    while repeated := [axis for axis, label in enumerate(labels) if label in labels[:axis]]:
        pair = [labels.index(labels[repeated[0]]), repeated[0]]
        order = [axis for axis in range(len(labels)) if axis not in pair] + pair
        node, labels = permuted(order), [labels[axis] for axis in order[:-1]]
        *rest, n, _ = node.shape
        node = view(ir.Reshape(), [*rest, n * n])
        node = view(ir.Slice((0,) * len(labels), (*[1] * len(rest), n + 1)), [*rest, n])
    own = dict(zip(labels, tracer.assume.resolve_all(node.shape), strict=True))
    node = permuted([labels.index(label) for label in (*kept, *summed) if label in own])
    outer = [own.get(label, 1) for label in kept]
    if any(own.get(label, 1) != extents[label] for label in summed):
        node = view(ir.Reshape(), [*outer, *[own.get(label, 1) for label in summed]])
        node = view(ir.Broadcast(), [*outer, *[extents[label] for label in summed]])
    return view(ir.Reshape(), [*outer, product(extents[label] for label in summed)])


def _contract(
    tracer: Tracer,
    name: str,
    arrays: Sequence[Traced],
    labels: Sequence[Labels],
    kept: Labels,
    ask_numpy: Callable[..., Any],
    broadcasts: bool = False,
) -> Traced:
    """The sum over the labels that are not `kept`. With `broadcasts`, even those may stretch from 1."""
    summed = [label for label in dict.fromkeys(x for own in labels for x in own) if label not in kept]
    extents = _extents(tracer, name, arrays, labels, () if broadcasts else summed)
    like = ask_numpy(*map(_miniature, arrays))
    dtype, shape = tracer.supported(like.dtype), tuple(extents.get(label, 1) for label in kept)
    # Summed axes merge into one without a copy only in the order in which they lie in memory.
    largest = max(range(len(arrays)), key=lambda k: typical(product(arrays[k].extents)))
    steps = dict(zip(labels[largest], arrays[largest].layout[1], strict=True))
    summed.sort(key=lambda label: -abs(typical(steps.get(label, 0))))
    if 0 in shape or any(extents[label] == 0 for label in summed):
        node = fill(tracer, tracer.node(0, dtype), shape)
    else:
        nodes = [
            _arranged(tracer, tracer.node(array, dtype), own, kept, summed, extents)
            for array, own in zip(arrays, labels, strict=True)
        ]
        node = tracer.product(nodes[0], nodes[1], shape) if nodes[1:] else _total(tracer, nodes[0], dtype)
    return _laid_out(tracer, node, like)


def _total(tracer: Tracer, node: Node, dtype: DType) -> Node:
    op = ir.Reduce("any" if dtype == BOOL else "sum", (len(node.shape) - 1,))
    terms = tracer.cast(node, wide(dtype))
    return tracer.cast(tracer.emit(op, (terms,), node.shape[:-1], terms.dtype), dtype)


def _placed(core: Labels, axes: Any, ndim: int) -> list[Hashable]:
    """Labels for `ndim` axes, with those of `core` at `axes` and the others broadcasting."""
    at = range(ndim - len(core), ndim) if axes is None else normalize_axis_tuple(axes, ndim)
    named, others = dict(zip(at, core, strict=True)), iter(range(len(core) - ndim, 0))
    return [named[axis] if axis in named else next(others) for axis in range(ndim)]


def _generalised(ufunc: np.ufunc, tracer: Tracer, x1: Any, x2: Any, **options: Any) -> Traced:
    arrays, options = [tracer.lift(x1), tracer.lift(x2)], pinned(options)
    ufunc(*[np.zeros((1,) * array.ndim, array.dtype) for array in arrays], **options)
    *cores, core = _CORES[ufunc]
    if ufunc is np.matmul:  # it takes a vector on either side
        cores = ["k" if array.ndim == 1 else own for array, own in zip(arrays, cores, strict=True)]
        core = "".join(label for label in core if label in "".join(cores))
    core = "1" if options.get("keepdims") else core
    axes = [*options.get("axes", [options.get("axis")] * (2 + len(core))), None]
    labels = [_placed(own, at, array.ndim) for own, at, array in zip(cores, axes, arrays, strict=False)]
    batch = max(array.ndim - len(own) for array, own in zip(arrays, cores, strict=True))
    kept = _placed(core, axes[2] if core else None, batch + len(core))
    return _contract(tracer, ufunc.__name__, arrays, labels, kept, partial(ufunc, **options))


RULES.update({ufunc: partial(_generalised, ufunc) for ufunc in _CORES})


def _over(
    tracer: Tracer, name: str, a: Traced, b: Traced, pairs: Sequence[tuple[int, int]], ask: Callable[..., Any]
) -> Traced:
    """The sum over pairs of axes. The result has the other axes of `a`, and then those of `b`."""
    labels: list[list[Hashable]] = [[(k, axis) for axis in range(x.ndim)] for k, x in enumerate((a, b))]
    for i, j in pairs:
        labels[0][i] = labels[1][j] = (i, j, name)
    kept = [label for label in (*labels[0], *labels[1]) if label not in labels[0] or label not in labels[1]]
    return _contract(tracer, name, (a, b), labels, kept, ask)


def _dot_like(function: Any, axis: int, tracer: Tracer, a: Any, b: Any, out: Any = None) -> Traced:
    if out is not None:
        if not layout.is_packed(target(tracer, out, "output array").layout, "C"):
            raise ValueError("output array is not acceptable: it must be a C-Array")
        return into(tracer, out, _dot_like(function, axis, tracer, a, b), exactly=True)
    x, y = tracer.lift(a), tracer.lift(b)
    if x.ndim and y.ndim:
        return _over(tracer, function.__name__, x, y, [(-1, max(axis, -y.ndim))], function)
    like = function(_miniature(x), _miniature(y))
    dtype = tracer.supported(like.dtype)
    node = apply(tracer, "multiply", tracer.node(x, dtype), tracer.node(y, dtype))
    return _laid_out(tracer, node, like)


rule(np.dot, "ndarray.dot")(partial(_dot_like, np.dot, -2))
rule(np.inner)(partial(_dot_like, np.inner, -1))


@rule(np.vdot)
def vdot(tracer: Tracer, a: Any, b: Any) -> Traced:
    return _over(tracer, "vdot", ravel(tracer, a), ravel(tracer, b), [(0, 0)], np.vdot)


@rule(np.outer)
def outer(tracer: Tracer, a: Any, b: Any, out: Any = None) -> Traced:
    column, row = ravel(tracer, a)[:, None], ravel(tracer, b)
    result: Traced = call_ufunc(
        tracer, np.multiply, "__call__", column, row, out=None if out is None else (out,), order="C"
    )
    return result


@rule(np.tensordot, np.linalg.tensordot)
def tensordot(tracer: Tracer, a: Any, b: Any, axes: Any = 2) -> Traced:
    x, y, axes = tracer.lift(a), tracer.lift(b), pinned(axes)
    np.tensordot(np.zeros((1,) * x.ndim), np.zeros((1,) * y.ndim), axes)
    sides = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = (list(map(operator.index, side if np.iterable(side) else [side])) for side in sides)
    pairs = list(zip(left, right, strict=True))
    return _over(tracer, "tensordot", x, y, pairs, lambda p, q: np.tensordot(p, q, (left, right)))


@rule(np.linalg.matmul)
def linalg_matmul(tracer: Tracer, x1: Any, x2: Any) -> Traced:
    return _generalised(np.matmul, tracer, x1, x2)


@rule(np.linalg.vecdot)
def linalg_vecdot(tracer: Tracer, x1: Any, x2: Any, axis: Any = -1) -> Traced:
    return _generalised(np.vecdot, tracer, x1, x2, axis=axis)


@rule(np.linalg.outer)
def linalg_outer(tracer: Tracer, x1: Any, x2: Any) -> Traced:
    np.linalg.outer(tracer.lift(x1).dummy(), tracer.lift(x2).dummy())
    return outer(tracer, x1, x2)


def _subscripts(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the operands, also where lists of numbers stand between the operands."""
    if isinstance(arguments[0], str | bytes):
        return arguments[0].decode() if isinstance(arguments[0], bytes) else arguments[0], arguments[1:]

    def letters(numbers: Any) -> str:
        if not all(n is ... or 0 <= operator.index(n) < 52 for n in numbers):
            raise ValueError("subscript is not within the valid range [0, 52)")
        return "".join("..." if n is ... else string.ascii_letters[n].swapcase() for n in pinned(numbers))

    result = f"->{letters(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(letters, arguments[1::2])) + result, arguments[:-1:2]


def _spelled(term: str, ndim: int) -> list[Hashable]:
    before, dots, after = term.partition("...")
    return [*before, *range(len(before + after) - ndim if dots else 0, 0), *after]


def _viewed_by_einsum(array: Any, text: str) -> Any:
    return np.einsum(text, array)


def _diagonal(tracer: Tracer, array: Traced, labels: Labels, kept: Labels, text: str) -> Traced:
    extents = _extents(tracer, "einsum", [array], [labels], ())
    column = _arranged(tracer, array.node, labels, kept, (), extents)
    node = tracer.emit(ir.Reshape(), (column,), column.shape[:-1], array.dtype)
    steps = list(zip(labels, array.element_strides, strict=True))
    strides = tuple(sum(stride for own, stride in steps if own == label) for label in kept)
    return view_of(array, node, strides, _viewed_by_einsum, text)


def _in_pairs(
    tracer: Tracer, arrays: Sequence[Traced], labels: Sequence[Labels], kept: Labels, like: Any
) -> Traced:
    """Two operands at a time, each time those whose product shrinks them most. `like` is NumPy's result."""
    extents, dtype = _extents(tracer, "einsum", arrays, labels, ()), wide(tracer.supported(like.dtype))
    terms = [(array.astype(like.dtype).astype(dtype), own) for array, own in zip(arrays, labels, strict=True)]

    def size(own: Labels) -> int:
        return typical(product(extents[label] for label in set(own)))

    def needed(pair: tuple[int, int]) -> list[Hashable]:
        elsewhere = {*kept, *[label for k, (_, own) in enumerate(terms) if k not in pair for label in own]}
        return [label for label in dict.fromkeys(x for k in pair for x in terms[k][1]) if label in elsewhere]

    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        i, j = min(pairs, key=lambda pair: size(needed(pair)) - sum(size(terms[k][1]) for k in pair))
        result = needed((i, j)) if terms[2:] else kept
        (b, right), (a, left) = terms.pop(j), terms.pop(i)
        zeros = np.zeros((1,) * len(result), dtype)
        total = _contract(tracer, "einsum", (a, b), (left, right), result, lambda *_, z=zeros: z, True)
        terms.append((total, result))
    return _laid_out(tracer, tracer.cast(total.node, like.dtype), like)


@rule(np.einsum)
def einsum(tracer: Tracer, *arguments: Any, out: Any = None, optimize: Any = False, **options: Any) -> Traced:
    if out is not None:
        return into(tracer, out, einsum(tracer, *arguments, optimize=optimize, **options), exactly=True)
    text, operands = _subscripts(arguments)
    arrays = [tracer.lift(operand) for operand in operands]
    ask_numpy = partial(np.einsum, text, optimize=optimize, **options)
    ask_numpy(*[np.zeros((1,) * array.ndim, array.dtype) for array in arrays])
    terms, arrow, result = text.replace(" ", "").partition("->")
    labels = [_spelled(term, array.ndim) for term, array in zip(terms.split(","), arrays, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    stretching = max(sum(isinstance(label, int) for label in own) for own in labels)
    kept = _spelled(result, len(result.replace("...", "")) + stretching)
    if len(arrays) == 1 and set(kept) == set(labels[0]) and kept:  # NumPy gives a view
        if len(kept) < len(labels[0]):
            return _diagonal(tracer, arrays[0], labels[0], kept, text)
        return transpose(tracer, arrays[0], [labels[0].index(label) for label in kept])
    if len(arrays) > 2:
        like = ask_numpy(*map(_miniature, arrays))
        return _in_pairs(tracer, arrays, labels, kept, like)
    return _contract(tracer, "einsum", arrays, labels, kept, ask_numpy, broadcasts=True)

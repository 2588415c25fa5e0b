"""Recognises a product whose one factor is a softmax along the summed axis.

The match is on elements at a symbolic point, so it sees through any transposes, reshapes and `keepdims`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from plait.base.dtypes import F16, FLOATS
from plait.base.sizes import Symbol, symbols
from plait.graph.indexing import Element, operands
from plait.graph.ir import Cast, Constant, Contract, Map, Node, Reduce, View


class Weighted(NamedTuple):
    """The sum of `softmax(scores) * values` along `key`, the last axis of `product`'s arguments."""

    scores: Element
    values: Element
    key: Symbol
    softmax: Literal["shifted", "plain"]
    product: Node


def weighted_sum(result: Element) -> Weighted | None:
    """What `result` is, if it is `softmax(scores) @ values`, or `(e @ values) / e.sum()`."""
    forms: list[tuple[Element, Element | None]] = [(result, None), *_quotients(result)]
    for numerator, divisor in forms:
        if not isinstance((whole := _rounded(numerator)).node.op, Contract):
            continue
        product = whole.node
        index = Symbol("j", 0, product.args[0].shape[-1])
        factors = operands(product.op, product.args, Element(product, (*whole.point, index.size)))
        for weights, values in (factors, factors[::-1]):
            options = _weights(weights, index) if divisor is None else _normalised(weights, divisor, index)
            for exponent in options:
                scores = _unshifted(exponent, index)
                return Weighted(scores or exponent, values, index, "shifted" if scores else "plain", product)
    return None


def keeps_precision(weighted: Weighted, softmax: Collection[Node]) -> bool:
    """Whether the result stays the same, up to its rounding, if these nodes have the precision of the scores.

    Half precision counts as float32 there.
    """
    scores, result = weighted.scores.node.dtype, weighted.product.dtype
    exponents = {node.dtype for node in softmax if node.op == Map("exp")}
    if weighted.softmax == "plain" and F16 in exponents:  # it overflows from 11 on
        return False
    others = {node.dtype for node in softmax} - {scores, result}
    wider = all(dtype.itemsize > min(scores.itemsize, result.itemsize) for dtype in others)
    return wider and all(dtype.itemsize <= max(scores.itemsize, 4) for dtype in exponents)


def _weights(p: Element, j: Symbol) -> Iterator[Element]:
    """`x`, if `p` is `exp(x) / sum(exp(x))`, or the `exp` of a log-softmax."""
    for e, total in _quotients(p):
        yield from _normalised(e, total, j)
    for (logarithm,) in _args(p, "exp"):
        for x, offset in _args(logarithm, "subtract"):
            if (found := _log_sum_exp(offset, j)) is not None and _same(found, x) and _unshifted(x, j):
                yield x
            for first, second in _either(offset, "add"):
                found = _log_sum_exp(first, j)
                for y, top in _args(found, "subtract") if found else ():
                    if found and _same(y, x) and _same(top, second) and _unshifted(found, j):
                        yield found


def _normalised(e: Element, total: Element, j: Symbol) -> Iterator[Element]:
    if (term := _row(total, "sum", j)) is not None and _rounded(term) == _rounded(e):
        yield from (x for (x,) in _args(e, "exp"))


def _log_sum_exp(element: Element, j: Symbol) -> Element | None:
    terms = [term for (total,) in _args(element, "log") if (term := _row(total, "sum", j))]
    return next((x for term in terms for (x,) in _args(term, "exp")), None)


def _unshifted(x: Element, j: Symbol) -> Element | None:
    """`s`, if `x` is `s - max(s)`."""
    for s, top in _args(x, "subtract"):
        tops = [top, *[rest for rest, initial in _either(top, "maximum") if _number(initial) == -math.inf]]
        if any((row := _row(each, "max", j, exact=True)) and _same(row, s) for each in tops):
            return s
    return None


def _row(element: Element, name: str, j: Symbol, exact: bool = False) -> Element | None:
    """Term `j` of the reduction that `element` is, if that is the same for all `j`."""
    node, point, _ = _past(element, widening_only=exact)
    if not isinstance(op := node.op, Reduce) or op.name != name or j in symbols(*point):
        return None
    source = node.args[0]
    if [source.shape[axis] for axis in op.axes if source.shape[axis] != 1] != [j.limit]:
        return None
    kept = iter(n for axis, n in enumerate(point) if len(point) < len(source.shape) or axis not in op.axes)
    index = [
        (0 if n == 1 else j.size) if axis in op.axes else next(kept) for axis, n in enumerate(source.shape)
    ]
    return Element(source, tuple(index))


def _quotients(element: Element) -> Iterator[tuple[Element, Element]]:
    for a, b in _args(element, "divide"):
        yield a, b
    for a, inverse in _either(element, "multiply"):
        yield from ((a, b) for (b,) in _args(inverse, "reciprocal"))
        yield from ((a, b) for one, b in _args(inverse, "divide") if _number(one) == 1)


def _args(element: Element, name: str) -> list[list[Element]]:
    """The arguments, as the only item of a list, if this operation gives the element."""
    core = _rounded(element)
    return [operands(core.node.op, core.node.args, core)] if core.node.op == Map(name) else []


def _either(element: Element, name: str) -> list[tuple[Element, Element]]:
    return [pair for a, b in _args(element, name) for pair in ((a, b), (b, a))]


def _number(element: Element) -> float | None:
    node = _past(element, widening_only=True).node
    return node.op.value(node.dtype) if isinstance(node.op, Constant) else None


def _same(a: Element, b: Element) -> bool:
    return _past(a, widening_only=True) == _past(b, widening_only=True)


def _rounded(element: Element) -> Element:
    return _past(element, widening_only=False)


def _past(element: Element, widening_only: bool) -> Element:
    """The element behind views, and behind casts between floats."""
    while True:
        node = element.node
        cast = isinstance(node.op, Cast) and {node.dtype, node.args[0].dtype} <= FLOATS
        if not isinstance(node.op, View) and not (
            cast and (not widening_only or node.dtype.itemsize > node.args[0].dtype.itemsize)
        ):
            return element
        (element,) = operands(node.op, node.args, element)

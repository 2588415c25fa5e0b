"""Ufuncs, operators and `where`. NumPy chooses every dtype, and each cast becomes a node."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.dtypes import BF16, BOOL, FLOATS, I64, DType, wide
from plait.base.sizes import Shape, Size, dense_strides, product
from plait.graph import ir
from plait.graph.ir import Node
from plait.graph.ops import row_of
from plait.trace import layout
from plait.trace.array import COMPARISONS, Traced
from plait.trace.binding import Check
from plait.trace.dispatch import RULES, rule, unfused
from plait.trace.number import Number, classify

if TYPE_CHECKING:
    from plait.trace.tracer import Operand, Tracer

_COMPARISONS = frozenset(COMPARISONS.values())
_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."

_CHAINS: dict[float, tuple[str, ...]] = {
    0: (),  # 1, whatever the base
    1: (),
    2: ("square",),
    3: ("square", "multiply"),
    4: ("square", "square"),
    -1: ("reciprocal",),
    -2: ("reciprocal", "square"),
    0.5: ("sqrt",),
}
"""Powers that have a cheaper form within 2 ULP: the worst, for 4 and -2, is 1/2 + sqrt(2)."""


def row_name(ufunc: np.ufunc) -> str | None:
    """The row of the op table that is `ufunc`. Other libraries have ufuncs with the same names."""
    return ufunc.__name__ if ufunc is CLIP or row_of(ufunc) else None


CLIP: np.ufunc = sys.modules["numpy._core.umath"].clip  # np.clip is a function around this


def example(operand: Operand) -> Any:
    """A real value that NumPy promotes as it would the operand."""
    if isinstance(operand, Traced):
        return operand.dummy()
    if isinstance(operand, Number):
        return type(operand.example)(1) if operand.symbolic else operand.example
    return operand


def _kind(operand: Operand) -> Any:
    """A dtype, or `int` or `float` for a weak scalar."""
    if type(operand) is Traced:
        return operand.dtype
    value: Any = operand.example if type(operand) is Number else operand
    return type(value) if type(value) in (int, float) else np.asarray(value).dtype


@lru_cache(maxsize=4096)
def _loop(ufunc: np.ufunc, kinds: tuple[Any, ...], signature: Any, casting: Any) -> tuple[DType, ...]:
    # A dtype equals the Python type that it stands for, so the cache's key holds the kinds' types too.
    options: dict[str, Any] = {} if signature is None else {"signature": signature}
    return ufunc.resolve_dtypes(kinds[: ufunc.nin] + (None,) * ufunc.nout, casting=casting, **options)


def loop_for(
    ufunc: np.ufunc, operands: Sequence[Operand], signature: Any = None, casting: Any = "same_kind"
) -> tuple[DType, ...]:
    kinds = [_kind(operand) for operand in operands]
    return _loop(ufunc, (*kinds, *map(type, kinds)), signature, casting)


def spell(shape: Shape) -> str:
    """A shape as NumPy's messages have it."""
    return str(shape).replace(", ", ",")


def broadcast_shapes(tracer: Tracer, shapes: Sequence[Shape]) -> Shape:
    longest = max(shapes, key=len, default=())
    if all(shape == longest or not shape for shape in shapes):
        return longest
    result = list(longest)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]) and not tracer.assume.equate(result[axis], extent):
                listed = " ".join(map(spell, shapes))
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
    return tracer.assume.resolve_all(result)


def result_layout(tracer: Tracer, operands: Sequence[Operand], order: str = "K") -> layout.Layout:
    layouts = tuple([operand.layout for operand in operands if type(operand) is Traced])
    shape = broadcast_shapes(tracer, [shape for shape, _ in layouts])
    if order == "K":
        return shape, layout.elementwise_strides(shape, layouts)
    fortran = order == "F" or (order == "A" and all(layout.is_packed(one, "F") for one in layouts))
    return shape, dense_strides(shape, range(len(shape))[:: -1 if fortran else 1])


def fill(tracer: Tracer, node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else tracer.emit(ir.Broadcast(), (node,), shape, node.dtype)


def apply(tracer: Tracer, name: str, *args: Node, dtype: DType | None = None) -> Node:
    """A row of the op table, on nodes that have its dtypes. The result's is the last one's by default."""
    shape = broadcast_shapes(tracer, [tracer.assume.resolve_all(arg.shape) for arg in args])
    return tracer.emit(ir.Map(name), args, shape, args[-1].dtype if dtype is None else dtype)


def order_letter(order: Any, default: str) -> str:
    if order is None:
        return default
    np.empty(0).copy(order)  # raises for what is no order
    return str(order.decode() if isinstance(order, bytes) else order).upper()


@rule(np.ufunc)
def call_ufunc(tracer: Tracer, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    out = options.pop("out", None)
    if method in ("__call__", "outer"):
        if out is not None or options.get("where", True) is not True:
            return RULES["out"](tracer, ufunc, method, inputs, out or (None,) * ufunc.nout, **options)
    elif out is not None:  # it has a say in the dtype that a reduction computes in
        options["out"] = out[0] if (ufunc, method) in RULES else out
    if (ufunc, method) in RULES:
        return RULES[ufunc, method](tracer, *inputs, **({} if method == "at" else {"axis": 0}) | options)
    if method == "outer" and ufunc.signature is None:
        a, b = map(tracer.lift, inputs)
        return call_ufunc(tracer, ufunc, "__call__", a[(..., *[None] * b.ndim)], b, **options)
    if method != "__call__":
        return RULES["library"](tracer, getattr(ufunc, method), *inputs, **options)
    if ufunc in RULES:  # a product
        return RULES[ufunc](tracer, *inputs, **options)
    if ufunc is np.divmod:
        return tuple(
            call_ufunc(tracer, part, method, *inputs, **options) for part in (np.floor_divide, np.mod)
        )
    if row_name(ufunc) is None or ufunc.nout != 1:
        return RULES["library"](tracer, ufunc, *inputs, **options)
    return map_ufunc(tracer, ufunc, *inputs, **options)


def map_ufunc(
    tracer: Tracer,
    ufunc: np.ufunc,
    *inputs: Any,
    dtype: Any = None,
    signature: Any = None,
    casting: Any = "same_kind",
    order: Any = None,
    subok: bool = True,
    where: Any = True,
) -> Traced:
    if (name := row_name(ufunc)) is None or ufunc.nout != 1:
        raise unfused(ufunc.__name__)
    operands = [tracer.operand(value) for value in inputs]
    if dtype is not None:
        signature = (None,) * ufunc.nin + (np.dtype(dtype),)
    loop = [tracer.supported(each) for each in loop_for(ufunc, operands, signature, casting)]
    shape, strides = result_layout(tracer, operands, order_letter(order, "K"))
    node = None
    if ufunc in _COMPARISONS and all(_kind(x) is int or np.dtype(_kind(x)).kind in "iu" for x in operands):
        node = _compare_integers(tracer, ufunc, operands, loop[0], shape)
    elif ufunc is np.power:
        node = _power(tracer, operands[0], operands[1], loop, shape)
    elif ufunc is CLIP and any(isinstance(x, Traced) and product(x.extents) != 1 for x in operands[1:]):
        # NumPy's loop for whole arrays of bounds breaks a tie between 0.0 and -0.0 the other way.
        x, low, high = (tracer.node(operand, loop[0]) for operand in operands)
        node = apply(tracer, "minimum", apply(tracer, "maximum", x, low), high)
    if node is None:
        args = tuple([tracer.node(operand, each) for operand, each in zip(operands, loop, strict=False)])
        node = tracer.emit(ir.Map(name), args, shape, loop[-1])
    return Traced(tracer, node, strides, not shape)


def _compare_integers(
    tracer: Tracer, ufunc: np.ufunc, operands: Sequence[Operand], dtype: DType, shape: Shape
) -> Node | None:
    """A Python int that the dtype cannot hold is above or below every element."""
    if dtype.kind not in "iu":
        return None
    limits = np.iinfo(dtype)
    for operand in operands:
        if _kind(operand) is not int:
            continue
        if isinstance(operand, Number) and operand.symbolic and dtype.itemsize < 8:
            return apply(tracer, ufunc.__name__, *[tracer.node(x, I64) for x in operands], dtype=BOOL)
        if side := classify(lambda value: (value > limits.max) - (value < limits.min), operand):
            outcome = ufunc(*[side if x is operand else 0 for x in operands])
            return fill(tracer, tracer.node(outcome, BOOL), shape)
    return None


@lru_cache(maxsize=64)
def _takes_root(dtype: DType) -> bool:
    """Whether np.power's loop uses sqrt for a single exponent of 0.5. They differ at -inf and -0.0."""
    with np.errstate(all="ignore"):
        return bool(np.isnan(np.power(np.full(2, -np.inf, dtype), dtype.type(0.5))[0]))


def _power(
    tracer: Tracer, base: Operand, exponent: Operand, loop: Sequence[DType], shape: Shape, roots: bool = True
) -> Node | None:
    dtype = loop[-1]
    roots = roots and dtype in FLOATS and _takes_root(dtype)
    if isinstance(exponent, Traced):
        x, e = tracer.node(base, loop[0]), tracer.node(exponent, loop[1])
        if dtype.kind == "i" and exponent.dtype.kind == "i" and tracer.assume.at_most(1, product(shape)):
            negative = apply(tracer, "less", e, tracer.node(0, e.dtype), dtype=BOOL)
            if e.shape:
                negative = tracer.emit(ir.Reduce("any", tuple(range(len(e.shape)))), (negative,), (), BOOL)
            tracer.checks.append(Check(negative, _NEGATIVE_POWER, tracer.line))
        general = apply(tracer, "power", x, e)
        if not roots or product(e.shape) != 1 or (e.shape and product(shape) == 1):
            return general
        is_half = apply(tracer, "equal", e, tracer.node(0.5, dtype), dtype=BOOL)
        return apply(tracer, "where", is_half, apply(tracer, "sqrt", x), general)

    def special(value: Any) -> float | None:
        if dtype not in FLOATS:
            return -1.0 if int(value) < 0 else float(int(value)) if int(value) in _CHAINS else None
        with np.errstate(all="ignore"):
            value = float(np.asarray(value, dtype))
        return value if value in _CHAINS and (roots or value != 0.5) else None

    known = classify(special, exponent)
    if known is not None and known < 0 and dtype not in FLOATS:
        tracer.node(exponent, dtype)  # an unsigned dtype raises OverflowError first
        if tracer.assume.at_most(1, product(shape)):
            raise ValueError(_NEGATIVE_POWER)
        return None
    if known is None:
        return None
    x = result = tracer.cast(tracer.node(base, dtype), wide(dtype))
    if known == 0:
        return fill(tracer, tracer.node(1, dtype), x.shape)
    for name in _CHAINS[known]:
        result = apply(tracer, name, *((result, x) if name == "multiply" else (result,)))
    return tracer.cast(result, dtype)


@rule(operator.pow)
def power_operator(tracer: Tracer, base: Any, exponent: Any) -> Traced:
    """`**`, which for an array and a few Python numbers is another ufunc than np.power."""
    base, exponent = tracer.operand(base), tracer.operand(exponent)
    if isinstance(base, Traced) and not base.scalar:
        if _kind(exponent) is int and base.dtype == BOOL and classify(lambda e: e == 2, exponent):
            return map_ufunc(tracer, np.square, base)
        if _kind(exponent) is float and base.dtype.kind == "f" and classify(lambda e: e == 0.5, exponent):
            return map_ufunc(tracer, np.sqrt, base)
    elif not any(isinstance(x, Traced) and not x.scalar for x in (base, exponent)):
        # Between scalars of its own types NumPy calls the C library, and takes no root.
        loop = [tracer.supported(each) for each in loop_for(np.power, (base, exponent))]
        dtypes = [kind for kind in map(_kind, (base, exponent)) if isinstance(kind, np.dtype)]
        roots = BF16 in dtypes or loop[-1] not in dtypes
        if (node := _power(tracer, base, exponent, loop, (), roots)) is None:
            node = apply(tracer, "power", tracer.node(base, loop[0]), tracer.node(exponent, loop[1]))
        return Traced(tracer, node, (), scalar=True)
    return map_ufunc(tracer, np.power, base, exponent)


def same_shape(tracer: Tracer, a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(tracer.assume.equate, a, b))


def _as_where_does(value: Any, dtype: DType) -> Any:
    return np.where(True, value, np.zeros((), dtype)).astype(dtype)


@rule(np.where)
def where(tracer: Tracer, condition: Any, *choices: Any) -> Any:
    if not choices:
        return RULES[np.nonzero](tracer, condition)
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    mask, a, b = map(tracer.operand, (condition, *choices))
    with np.errstate(all="ignore"):
        dtype = tracer.supported(np.where(True, example(a), example(b)).dtype)
    shape, strides = result_layout(tracer, (mask, a, b))
    args = (
        tracer.node(mask, BOOL),
        tracer.node(a, dtype, _as_where_does),
        tracer.node(b, dtype, _as_where_does),
    )
    return Traced(tracer, tracer.emit(ir.Map("where"), args, shape, dtype), strides)

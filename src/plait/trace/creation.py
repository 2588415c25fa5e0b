"""Substitutes for the NumPy functions that make arrays, which NumPy's dispatch protocols do not see.

The traced function's view of `np` has them in the place of the real ones. NumPy itself is never changed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.dtypes import SHORT_NAMES, DType
from plait.base.sizes import dense_strides
from plait.graph import ir
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.dispatch import RULES, current, map_nested, nested, record, rule
from plait.trace.elementwise import example, order_letter, same_shape
from plait.trace.local import forward, present
from plait.trace.number import Number
from plait.trace.patches import reshaped
from plait.trace.views import as_shape
from plait.trace.writes import require_fit

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


def _gathered(tracer: Tracer, items: Any, dtype: DType) -> ir.Node:
    """Nested sequences as one value."""
    if not isinstance(items, list | tuple):
        return tracer.node(tracer.operand(items), dtype)
    if not any(map(_is_traced, nested(items))):
        return tracer.lift(np.array(items, dtype)).node
    for item in items:
        require_fit(tracer, item, dtype)
    nodes = [_gathered(tracer, item, dtype) for item in items]
    shapes = [tracer.assume.resolve_all(node.shape) for node in nodes]
    if not all(same_shape(tracer, shapes[0], shape) for shape in shapes):
        raise ValueError("setting an array element with a sequence. The sequence has an inhomogeneous shape.")
    shape = tracer.assume.resolve_all(shapes[0])
    rows = tuple(reshaped(tracer, node, (1, *shape)) for node in nodes)
    return tracer.emit(ir.Concat(0), rows, (len(rows), *shape), dtype)


@rule(np.array)
def array(
    tracer: Tracer,
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
    device: Any = None,
) -> Traced:
    copy = {"ALWAYS": True, "IF_NEEDED": None, "NEVER": False}.get(getattr(copy, "name", ""), copy)
    result: Traced
    if type(object) is Traced and not object.scalar:
        result = object.astype(object.dtype if dtype is None else dtype, order, copy=bool(copy))
    else:
        leaves = nested(object)
        tracer.holds_numbers |= any(type(leaf) is Number for leaf in leaves)
        if dtype is None:
            kinds = [np.asarray(example(x) if _is_traced(x) else x).dtype for x in leaves]
            dtype = functools.reduce(np.promote_types, kinds)
        node = _gathered(tracer, object, tracer.supported(np.dtype(dtype)))
        axes = range(len(node.shape))[:: -1 if order_letter(order, "K") == "F" else 1]
        result = Traced(tracer, node, dense_strides(node.shape, axes))
    if copy is False and result is not object:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return result[(None,) * (ndmin - result.ndim)] if result.ndim < ndmin else result


@rule(np.asarray, np.asanyarray)
def asarray(
    tracer: Tracer, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None, **options: Any
) -> Traced:
    return array(tracer, a, dtype, copy=copy, order=order_letter(order, "K"), **options)


def _packed(order: str, tracer: Tracer, a: Any, dtype: Any = None, *, like: Any = None) -> Traced:
    return array(tracer, a, dtype, copy=None, order=order, ndmin=1)


rule(np.ascontiguousarray)(functools.partial(_packed, "C"))
rule(np.asfortranarray)(functools.partial(_packed, "F"))


@rule(np.full)
def full(
    tracer: Tracer, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", **options: Any
) -> Traced:
    np.empty(0, None, order, **options)
    tracer.holds_numbers |= type(fill_value) is Number
    extents = as_shape(shape)
    like = Traced(tracer, tracer.node(0, tracer.lift(fill_value).dtype), ())
    result: Traced = RULES[np.full_like](tracer, like, fill_value, dtype, shape=shape)
    result.element_strides = dense_strides(
        extents, layout.named_order(order_letter(order, "C"), result.layout)
    )
    return result


def _filled(value: int, tracer: Tracer, shape: Any, dtype: Any = None, *args: Any, **options: Any) -> Traced:
    return full(tracer, shape, value, np.dtype(dtype), *args, **options)


rule(np.zeros, np.empty)(functools.partial(_filled, 0))
rule(np.ones)(functools.partial(_filled, 1))


def _is_traced(value: object) -> bool:
    return type(value) is Traced or type(value) is Number


def _needs_rule(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether the result depends on what is known only at run time."""
    leaves = nested(map_nested(present, (args, {k: v for k, v in kwargs.items() if k != "like"})))
    if function in _BY_SHAPE:  # a number in the shape is needed now, unless it is an extent
        fill = nested((args[1:2], kwargs.get("fill_value"))) if function is np.full else ()
        symbolic = any(type(x) is Number and x.extent is not None for x in leaves)
        return symbolic or any(_is_traced(present(x)) for x in fill)
    return any(map(_is_traced, leaves))


def _making(function: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def substitute(*args: Any, **kwargs: Any) -> Any:
        if (tracer := current()) is None:
            return function(*args, **kwargs)
        if function in _CONVERTING + _BY_SHAPE:
            kwargs.pop("like", None)
            if args and hasattr(type(args[0]), "defers_traced"):
                return args[0].__array_function__(function, (), args, kwargs)
            if _needs_rule(function, args, kwargs):
                return record(tracer, RULES[function], *args, **kwargs)
        result = forward(tracer, function, *args, **kwargs)
        if function in (np.empty, np.empty_like) and type(real := present(result)) is np.ndarray:
            real[...] = np.zeros((), real.dtype) if real.dtype in SHORT_NAMES else real  # every trace alike
        return result

    return substitute


def taking_lists(function: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def substitute(*args: Any, **kwargs: Any) -> Any:
        def joined(arg: Any) -> Any:
            held = nested(map_nested(present, arg)) if type(arg) in (list, tuple) else ()
            return SUBSTITUTES[id(np.array)](arg) if any(type(x) is Traced for x in held) else arg

        return function(*map(joined, args[:1]), *args[1:], **kwargs)

    return substitute


def converting(kind: Any) -> Callable[..., Any]:
    """The substitute for a call of a scalar type, which makes an array of anything that has axes."""

    def substitute(*args: Any, **kwargs: Any) -> Any:
        leaves = nested(map_nested(present, args)) if len(args) == 1 and not kwargs else []
        if Traced not in map(type, leaves):
            return kind(*args, **kwargs)
        # A single number that an integer type cannot hold may raise, where an array's would wrap.
        singles = [x.dtype for x in leaves if type(x) is Traced and x.scalar]
        if issubclass(kind, np.integer) and not all(np.can_cast(dtype, kind) for dtype in singles):
            return kind(*args)
        result = SUBSTITUTES[id(np.asarray)](args[0], kind)
        return result if result.ndim else result[()]

    return substitute


def _named(names: str) -> tuple[Any, ...]:
    return tuple(functools.reduce(getattr, name.split("."), np) for name in names.split())


_CONVERTING = _named("array asarray asanyarray ascontiguousarray asfortranarray")
_BY_SHAPE = _named("zeros empty ones full")
_OF_CONSTANTS = _named("""
    zeros_like empty_like ones_like full_like eye identity tri diag arange linspace logspace geomspace
    indices meshgrid atleast_1d atleast_2d atleast_3d copy tile repeat concatenate stack hstack vstack
""")
_OF_LISTS = _named("""
    sum prod mean var std min max amin amax ptp argmin argmax any all average median sort transpose squeeze
    nansum nanprod nanmean nanvar nanstd nanmin nanmax cumsum dot moveaxis linalg.norm
""")

SUBSTITUTES: dict[int, Callable[..., Any]] = {
    **{id(function): _making(function) for function in (*_CONVERTING, *_BY_SHAPE, *_OF_CONSTANTS)},
    **{id(function): taking_lists(function) for function in _OF_LISTS},
}
"""By the id of the real function."""

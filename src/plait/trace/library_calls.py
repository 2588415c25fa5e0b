"""Operations without a fused form, as calls between kernels.

Their results' shapes, dtypes and layouts are found by making the call once, on harmless made-up data.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.dtypes import BOOL, DType
from plait.base.sizes import Shape, symbols
from plait.graph.ir import Library
from plait.trace import layout
from plait.trace.array import Traced
from plait.trace.binding import Check
from plait.trace.calls import call_library
from plait.trace.deferred import Deferred, leaves, mapped
from plait.trace.dispatch import RULES, check_owner, refuse, rule, unfused
from plait.trace.elementwise import broadcast_shapes
from plait.trace.libraries import row_of
from plait.trace.number import Number, pinned
from plait.trace.pairs import PART_OF, as_complex, as_pairs
from plait.trace.views import transpose
from plait.trace.writes import target

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_PLAIN = (bool, int, float, complex, str, bytes, range, slice, type, np.dtype, np.generic, type(None))
_ATTEMPTS = 3


class TrialError(ValueError):
    """Not a `ShapeError`, since the made-up data may be to blame: only the plain function can tell."""


@dataclass(frozen=True, slots=True)
class _Form:
    """How a value crosses between kernels and a library: as a real array whose axes are in memory order."""

    shape: Shape
    dtype: DType
    order: tuple[int, ...]
    scalar: bool
    weak: bool = False  # a Python number

    @property
    def packed_order(self) -> tuple[int, ...]:
        return (*self.order, len(self.order)) if self.dtype in PART_OF else self.order

    @property
    def stored(self) -> tuple[Shape, DType]:
        shape = tuple(self.shape[axis] for axis in self.order)
        return ((*shape, 2), PART_OF[self.dtype]) if self.dtype in PART_OF else (shape, self.dtype)

    def store(self, value: Any) -> Any:
        array = np.asarray(value).transpose(self.order)
        return as_pairs(array) if self.dtype in PART_OF else array

    def restore(self, array: Any) -> Any:
        array = as_complex(array) if self.dtype in PART_OF else array
        if self.scalar:
            return array.item() if self.weak else array[()]
        return array.transpose(layout.undone(self.order))


def _is_stand_in(value: Any) -> bool:
    return isinstance(value, Traced | Number | Deferred)


def _argument(tracer: Tracer, value: Any) -> tuple[Traced, _Form]:
    check_owner(value.tracer)
    if isinstance(value, Number):
        array = tracer.lift(value)
        return array, _Form((), array.dtype, (), True, not isinstance(value.example, np.generic))
    if isinstance(value, Deferred) and value.dtype not in PART_OF:  # type: ignore[attr-defined]
        value.unknown("a library call")
    held = value.held if isinstance(value, Deferred) else value
    shape, strides = (part[: value.ndim] for part in held.layout)
    form = _Form(shape, value.dtype, layout.named_order("K", (shape, strides)), value.scalar)
    return transpose(tracer, held, form.packed_order), form


def _made_up(form: _Form, shape: tuple[int, ...], attempt: int) -> Any:
    """Data that few functions mind: identity matrices, rising fractions, the index 0. Then, more ones."""
    stored = [shape[axis] for axis in form.order]
    if form.dtype == BOOL or attempt > (form.dtype.kind not in "iu"):
        array = np.ones(stored, form.dtype)
    elif form.dtype.kind in "iu" or (len(shape) > 1 and not attempt):
        array = np.zeros(stored, form.dtype)
    else:
        array = np.linspace(0.25, 0.75, math.prod(shape)).astype(form.dtype, copy=False).reshape(stored)
    array = array.transpose(layout.undone(form.order))
    if len(shape) > 1 and form.dtype.kind not in "biu" and attempt < 2:
        diagonal = np.arange(min(shape[-2:]))
        array[..., diagonal, diagonal] += 1
    return array[()] if form.scalar else array


def _constant(name: str, value: Any) -> Any:
    """What the call keeps of an argument that is not traced."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    if not issubclass(type(value), _PLAIN) and value is not vars(np)["_NoValue"]:
        getattr(value, "dtype", None)  # the stand-in for a captured object refuses in its own words
        raise refuse(f"{name} is given a {type(value).__name__}, whose effects cannot be followed")
    return value


def _own_filters(tracer: Tracer) -> Callable[[], Any]:
    """The warning filters that the function has set up around the call, if it has."""
    filters = list(warnings.filters)

    @contextlib.contextmanager
    def in_force() -> Any:
        with warnings.catch_warnings():
            warnings.filters[:] = filters  # type: ignore[index]
            yield

    return contextlib.nullcontext if filters == tracer.filters else in_force


def call(tracer: Tracer, name: str, function: Callable[..., Any], *args: Any, pointwise: bool = False) -> Any:
    """Stand-ins for `function(*args)`. The arguments and the result may be nested in tuples and lists.

    A `pointwise` function broadcasts its arguments and never raises, so it is tried on single elements.
    If any other raises at run time, or gives other shapes after all, the plain function takes over.
    """
    if not tracer.whole_graph:
        raise unfused(name)
    given = [leaf for leaf in leaves(args) if _is_stand_in(leaf)]
    inputs, forms = zip(*[_argument(tracer, value) for value in given], strict=True)
    template = mapped(lambda leaf: _Form if _is_stand_in(leaf) else _constant(name, leaf), args)
    filters = _own_filters(tracer)

    def apply(values: Sequence[Any], template: Any = template) -> Any:
        rest = iter(values)
        with filters():
            return function(*mapped(lambda leaf: next(rest) if leaf is _Form else leaf, template))

    found, results = (_try_one if pointwise else _try_all)(tracer, name, apply, given, forms, args)
    structure = mapped(lambda leaf: leaf if leaf is None else _Form, found)
    expected = [(form.shape, form.dtype) for form in results]

    def run(*arrays: Any) -> tuple[Any, ...]:
        try:
            found = apply([form.restore(x) for form, x in zip(forms, arrays, strict=True)])
        except ValueError as error:
            if "read-only" not in str(error):  # some of SciPy's Cython asks to write what it only reads
                raise
            found = apply([form.restore(x.copy()) for form, x in zip(forms, arrays, strict=True)])
        values = [value for value in leaves(found) if value is not None]
        if not pointwise and [(value.shape, value.dtype) for value in values] != expected:
            raise ValueError
        return tuple([form.store(value) for form, value in zip(results, values, strict=True)])

    kinds: list[tuple[Any, DType]] = [form.stored for form in results]

    def run_and_tell(*arrays: Any) -> tuple[Any, ...]:
        try:
            return (*run(*arrays), np.zeros((), BOOL))
        except Exception:
            return (*[np.zeros(*kind) for kind in kinds], np.ones((), BOOL))

    if pointwise:
        outputs = call_library(tracer, Library(name, run), inputs, kinds)
    else:
        *others, failed = call_library(tracer, Library(name, run_and_tell), inputs, [*kinds, ((), BOOL)])
        kind = np.linalg.LinAlgError if ".linalg." in name else ValueError
        tracer.checks.append(Check(failed.node, f"{name} failed on these values", tracer.line, kind))
        outputs = tuple(others)
    made = iter([_result(tracer, form, output) for form, output in zip(results, outputs, strict=True)])
    return mapped(lambda leaf: leaf and next(made), structure)


def _result(tracer: Tracer, form: _Form, array: Traced) -> Any:
    if form.order != tuple(range(len(form.order))):
        array = transpose(tracer, array, layout.undone(form.packed_order))
    if form.dtype in PART_OF:
        return RULES[complex](array, form.scalar)
    return Traced(tracer, array.node, (), scalar=True) if form.scalar else array


def _example(value: Any, otherwise: Callable[[], Any]) -> Any:
    return value.example if isinstance(value, Number) and not value.symbolic else otherwise()


def _try_one(
    tracer: Tracer, name: str, apply: Any, given: list[Any], forms: Sequence[_Form], args: Any
) -> tuple[Any, list[_Form]]:
    """The result for single elements, and the forms that it has for the real arguments."""
    args = [np.asarray(x) if type(x) in (list, tuple, range) else x for x in args]
    constants = [x for x in args if type(x) is np.ndarray]
    arrays = [(x.held if isinstance(x, Deferred) else x, x.ndim) for x in given if type(x) is not Number]
    layouts = [(x.extents[:ndim], x.layout[1][:ndim]) for x, ndim in arrays]
    layouts += [(x.shape, x.strides) for x in constants]
    shape = broadcast_shapes(tracer, [shape for shape, _ in layouts])
    order = layout.iteration_order(len(shape), tuple(layouts))
    ones = [_example(x, lambda: 1) if type(x) is Number else x.dummy() for x in given]
    small = [np.ones((1,) * x.ndim, x.dtype) if type(x) is np.ndarray else x for x in args]
    with np.errstate(all="ignore"):
        found = apply(ones, [_Form if _is_stand_in(x) else x for x in small])
    return found, [_Form(shape, x.dtype, order, isinstance(x, np.generic)) for x in _arrays(name, found)]


def _try_all(
    tracer: Tracer, name: str, apply: Any, given: list[Any], forms: Sequence[_Form], args: Any
) -> tuple[Any, list[_Form]]:
    if any(symbols(*form.shape) for form in forms):
        raise refuse(
            f"{name} runs as a library call, which needs to know every extent", "Give the extent in the Spec."
        )
    for attempt in range(_ATTEMPTS):
        data = [
            _example(value, partial(_made_up, form, form.shape, attempt))  # type: ignore[arg-type]
            for value, form in zip(given, forms, strict=True)
        ]
        try:
            with np.errstate(all="ignore"):
                found = apply(data)
            break
        except Exception as error:
            if attempt == _ATTEMPTS - 1:
                # The function may catch this, although only the made-up data are to blame.
                tracer.checks.append(Check(tracer.node(True, BOOL), f"{name} failed", tracer.line))
                if type(error) is ValueError:
                    raise TrialError(error) from None
                raise
    results = _arrays(name, found)
    if any(np.may_share_memory(result, argument) for result in results for argument in data):
        raise refuse(f"{name} gives a view of its argument here, which a library call cannot")
    orders = [layout.named_order("K", (x.shape, tuple(s // x.itemsize for s in x.strides))) for x in results]
    pairs = zip(results, orders, strict=True)
    return found, [_Form(x.shape, x.dtype, order, isinstance(x, np.generic)) for x, order in pairs]


def _arrays(name: str, found: Any) -> list[Any]:
    results = [leaf for leaf in leaves(found) if leaf is not None]
    for result in results:
        if type(result) is not np.ndarray and not isinstance(result, np.generic):
            raise refuse(f"{name} gives a {type(result).__name__}, and a library call only arrays")
    return results


def name_of(function: Any) -> str:
    row = row_of(function, function.__name__)
    module = row.module if row else getattr(function, "__module__", None)
    return ".".join(filter(None, [module and module.replace("numpy", "np"), function.__name__]))


def call_function(tracer: Tracer, function: Any, data: Sequence[str], args: Any, options: Any) -> Any:
    """Only the parameters in `data` may be traced: another's value may decide a shape."""
    name, bound = name_of(function), inspect.signature(function).bind(*args, **options)
    values = bound.arguments
    out = values.pop("out", None)
    for key, value in values.items():
        if key.startswith("overwrite_"):  # it only permits
            values[key] = False
        elif key == "output" and isinstance(value, np.ndarray):
            raise refuse(f"{name} writes into `output`", "Use the array that it returns.")
        elif key == "bins" and isinstance(value, str):
            raise refuse(f"the number of {name}'s bins depends on the data", "Give a number of bins.")
        elif key not in data:
            values[key] = value = pinned(value)
            items = leaves(list(value.values()) if isinstance(value, dict) else value)
            if any(map(_is_stand_in, items)):
                raise refuse(
                    f"{name} needs the value of `{key}`, which is not known while tracing",
                    "Pass it as Python numbers.",
                )
    count, keys = len(bound.args), list(bound.kwargs)

    def by_position(*given: Any) -> Any:
        return function(*given[:count], **dict(zip(keys, given[count:], strict=True)))

    given = (*bound.args, *bound.kwargs.values())
    if not any(isinstance(leaf, Traced | Deferred) for leaf in leaves(given)):
        mapped(partial(_constant, name), given := pinned(given))
        return _delivered(tracer, out, by_position(*given))
    return _delivered(tracer, out, call(tracer, name, by_position, *given))


def _delivered(tracer: Tracer, out: Any, result: Any) -> Any:
    if out is None:
        return result
    out = out if _is_stand_in(out) or type(result) is np.ndarray else target(tracer, out, "output array")
    if out.shape != result.shape or out.dtype != result.dtype:
        raise refuse("a library call's `out=` must have the shape and the dtype of its result")
    out[...] = result
    return out


def call_ufunc(tracer: Tracer, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = name_of(ufunc) + ("" if method == "__call__" else f".{method}")
    function, out = getattr(ufunc, method), options.pop("out", None)
    if method == "at":
        return _in_place(tracer, name, function, *inputs)
    traced: dict[str, Any] = {key: options.pop(key) for key in ("where", "initial") if key in options}
    options = {key: _fixed(name, key, value) for key, value in options.items()}
    count = 2 if method in ("outer", "reduceat") else ufunc.nin if method == "__call__" else 1
    inputs = (*inputs[:count], *[_fixed(name, "axis", value) for value in inputs[count:]])
    if out is not None:
        return _into(tracer, name, partial(function, **options), inputs, out, traced)

    def by_position(*given: Any) -> Any:
        return function(
            *given[: len(inputs)], **dict(zip(traced, given[len(inputs) :], strict=True)), **options
        )

    flat = not any(_is_stand_in(leaf) for x in inputs if not _is_stand_in(x) for leaf in leaves(x))
    pointwise = (
        method == "__call__" and not ufunc.signature and flat and not traced and "order" not in options
    )
    return call(tracer, name, by_position, *inputs, *traced.values(), pointwise=pointwise)


def _fixed(name: str, key: str, value: Any) -> Any:
    return mapped(partial(_constant, f"`{key}` of {name}"), pinned(value))


def _into(tracer: Tracer, name: str, function: Any, inputs: Any, out: Any, traced: dict[str, Any]) -> Any:
    """A ufunc with `out=`: it writes into copies, which are then assigned."""

    def on_copies(inputs: Any, out: Any, values: Any) -> Any:
        copies = tuple(None if array is None else np.array(array) for array in out)
        return function(*inputs, out=copies, **dict(zip(traced, values, strict=True)))

    found = call(tracer, name, on_copies, inputs, tuple(out), tuple(traced.values()))
    pairs = zip(out, found if len(out) > 1 else (found,), strict=True)
    results = tuple(_delivered(tracer, *pair) for pair in pairs)
    return results if len(out) > 1 else results[0]


def _in_place(tracer: Tracer, name: str, function: Any, array: Any, *args: Any) -> None:
    def on_a_copy(array: Any, *args: Any) -> Any:
        function(copy := np.array(array), *args)
        return copy

    _delivered(tracer, array, call(tracer, name, on_a_copy, array, *args))


def _method_in_place(function: Any, tracer: Tracer, array: Any, *args: Any, **options: Any) -> None:
    if "axis" in options and options["axis"] is None:
        raise TypeError("'NoneType' object cannot be interpreted as an integer")
    array[...] = library(tracer, function, array, *args, **options)


@rule("library")
def library(tracer: Tracer, function: Any, *args: Any, **options: Any) -> Any:
    if isinstance(ufunc := getattr(function, "__self__", function), np.ufunc):
        return call_ufunc(
            tracer, ufunc, "__call__" if ufunc is function else function.__name__, *args, **options
        )
    if getattr(function, "__objclass__", None) is np.ndarray:
        if (name := function.__name__) in ("sort", "partition"):
            return _method_in_place(getattr(np, name), tracer, *args, **options)
        if row_of(function := getattr(np, name, None), name) is None:
            raise unfused(f"ndarray.{name}")
    if (row := row_of(function, function.__name__)) is None:
        raise unfused(name_of(function))
    return call_function(tracer, function, row.data.split(), args, options)

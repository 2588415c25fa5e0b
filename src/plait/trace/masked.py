"""The stand-in for `x[mask]`, whose length depends on the data.

It holds a value for every element of the mask, in place of the selected ones. What is computed for the others
is dropped when the value is assigned through the same mask, or reduced.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from plait.base.dtypes import BOOL, FLOATS, DType
from plait.base.errors import ShapeError, TraceError
from plait.graph import ir
from plait.trace import library_calls
from plait.trace.array import Traced
from plait.trace.binding import Check
from plait.trace.deferred import Deferred, leaves, mapped
from plait.trace.dispatch import ABOUT_DTYPES, CONVERTING, RULES, check_owner, named, refuse
from plait.trace.elementwise import row_name
from plait.trace.number import pinned

_POINTWISE = named("""
    where clip round around fix nan_to_num isclose isposinf isneginf real imag astype copy select sinc
    zeros_like ones_like empty_like full_like atleast_1d
""")
_POINTWISE_IN = {np.polyval: 1, np.interp: 0, np.digitize: 0, np.searchsorted: 1, np.isin: 0}  # one argument
_SHAPED_BY = {
    **{"zeros_like": 4, "ones_like": 4, "empty_like": 4, "full_like": 5, "clip": 3, "round": 2, "around": 2},
    **dict.fromkeys(("fix", "isposinf", "isneginf", "conj", "conjugate"), 1),
}
"""The position of `shape` or `out`, for the pointwise functions and methods that take it by position too."""
_EXTREMES = named("min max amin amax nanmin nanmax")
_REDUCTIONS = _EXTREMES | named("""
    sum prod any all mean var std ptp count_nonzero nansum nanprod nanmean nanvar nanstd
""")
_OF_SAMPLES = named("""
    median percentile quantile nanmedian nanpercentile nanquantile average argmin argmax
    dot corrcoef cov polyfit linalg.norm
""")
"""Given vectors, these have results whose shapes do not depend on their length. They are library calls."""

_ALONG_AN_AXIS = named("""
    cumsum cumprod nancumsum nancumprod diff flip roll sort argsort argmin argmax median nanmedian linalg.norm
""")
"""Along another axis than the mask's, these treat each selected row alone, and raise for none."""

_FOLDS: dict[np.ufunc, Any] = {
    **{np.add: np.sum, np.multiply: np.prod, np.minimum: np.min, np.maximum: np.max},
    **{np.logical_and: np.all, np.logical_or: np.any},
}


def varying(what: str) -> TraceError:
    return refuse(
        f"{what} needs the number of elements that a mask selects, which depends on the data",
        "Assign x[mask] through the same mask, or reduce it, or keep the shape with np.where(mask, x, 0).",
    )


def same_mask(a: Traced, b: Traced) -> bool:
    """Whether they are computed in the same way from the same values, as two of `x > 0` are."""
    pending, seen = [(ir.behind_reshapes(a.node), ir.behind_reshapes(b.node))], set()
    while pending:
        x, y = pair = pending.pop()
        if x is y or pair in seen:
            continue
        seen.add(pair)
        alike = (x.op, x.shape, x.dtype, len(x.args)) == (y.op, y.shape, y.dtype, len(y.args))
        if not alike or isinstance(x.op, ir.Input):
            return False
        pending += zip(x.args, y.args, strict=True)
    return True


class Masked(Deferred):
    """`mask` is flat, and runs along the axis `axis` of `held`, which counts from the end."""

    __slots__ = ("axis", "mask")

    def __init__(self, held: Traced, mask: Traced, axis: int) -> None:
        self.held, self.mask, self.axis = held, mask, axis

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def tracer(self) -> Any:
        return self.mask.tracer

    @property
    def dtype(self) -> DType:
        return self.held.dtype

    @property
    def ndim(self) -> int:
        return self.held.ndim

    @property
    def kept(self) -> Any:
        """The mask, as it broadcasts against `held`."""
        return self.mask[(..., *[None] * (-1 - self.axis))]

    def dummy(self) -> Any:
        return self.held.dummy()

    def unknown(self, what: str) -> NoReturn:
        check_owner(self.tracer)
        raise varying(what)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute '{name}'")
        match name:
            case "itemsize" | "device":
                return getattr(self.held, name)
            case "real" | "imag":
                return getattr(np, name)(self)
            case "T":
                return Masked(self.held.T, self.mask, -1 - self.ndim - self.axis)
            case "astype" | "copy" | "clip" | "round" | "conj" | "conjugate":
                return partial(self.recorded, self.pointwise, _method(name), self)
        methods = _REDUCTIONS | _OF_SAMPLES | {np.cumsum, np.cumprod, np.argsort}
        if (function := getattr(np, name, None)) in methods:
            return partial(function, self)
        self.unknown(f"`.{name}`")

    def __len__(self) -> int:
        if self.ndim + self.axis == 0:
            self.unknown("`len`, like iterating,")
        return len(self.held)

    def __iter__(self) -> Iterator[Masked]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.dtype}, selected by a mask>"

    def spread(self, value: Any) -> Any:
        """An operand beside this value, with an element for each of the mask's, or one for all."""
        if isinstance(value, Masked):
            if value.axis != self.axis or not same_mask(value.mask, self.mask):
                self.unknown("combining what different masks select")
            return value.held
        if isinstance(value, Deferred):
            value.unknown("a mask")
        if isinstance(value, np.ndarray | list | tuple | range):
            array = self.tracer.lift(value)
            if array.ndim >= -self.axis and array.extents[self.axis] != 1:
                self.unknown("combining a selection with a whole array")
        return value

    def pointwise(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        def operand(value: Any) -> Any:
            holds = any(isinstance(leaf, Masked) for leaf in leaves(value))
            return mapped(self.spread, value) if holds and function is np.select else self.spread(value)

        out, at = options.pop("out", None), _SHAPED_BY.get(getattr(function, "__name__", ""), len(args))
        if "shape" in options or not all(isinstance(x, Masked | None) for x in (out, *args[at : at + 1])):
            self.unknown("giving a selection another shape")
        given, keywords = [operand(x) for x in args], {key: operand(x) for key, x in options.items()}
        keywords |= {} if out is None else {"out": self.spread(out)}
        checks = self.tracer.checks
        before, first = len(checks), [x.node if isinstance(x, Traced) else None for x in given]
        result = function(*given, **keywords)
        if len(checks) > before and function in (np.power, operator.pow, operator.ipow):
            # A negative power of an element that is not selected must not raise.
            exponent: Any = Traced(self.tracer, first[1] or given[1].node, given[1].element_strides)
            del checks[before:]
            checks.append(Check(((exponent < 0) & self.kept).any().node, "negative powers", self.tracer.line))
        known = {id(x.held): x for x in leaves((args, out)) if isinstance(x, Masked)}
        return mapped(lambda x: known[id(x)] if id(x) in known else self._like(x), result)

    def _like(self, held: Any, axis: int | None = None) -> Masked:
        if not isinstance(held, Traced):
            self.unknown("a complex result")
        return Masked(held, self.mask, self.axis if axis is None else axis)

    def update(self, function: Callable[..., Any], other: Any) -> Any:
        return self.pointwise(function, self, other)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if len(options.get("out", ())) == 1:
            (options["out"],) = options["out"]
        if method == "reduce" and ufunc in _FOLDS:
            return _FOLDS[ufunc](*inputs, **{"axis": 0} | options)
        if ufunc is np.matmul and not options:
            return self.recorded(self._product, *inputs)
        if method != "__call__" or ufunc.signature:
            self.unknown(f"{ufunc.__name__}.{method}")
        if row_name(ufunc) or ufunc in RULES or ufunc is np.divmod or options or self.ndim > 1:
            return self.recorded(self.pointwise, ufunc, *inputs, **options)
        return self.recorded(self._on_selected, ufunc, inputs)

    def _product(self, a: Any, b: Any) -> Any:
        if a is not self or self.axis == -1 or isinstance(b, Deferred) or np.ndim(b) not in (1, 2):
            return self._of_samples(np.matmul, (a, b), {})
        return self._like(self.held @ b, self.axis + 2 - np.ndim(b))

    def _on_selected(self, ufunc: np.ufunc, inputs: Any) -> Any:
        """A library's ufunc may be slow, and so is spared the elements that are not selected."""
        selected = [isinstance(x, Masked) for x in inputs]
        if any(not flag and np.ndim(x) for flag, x in zip(selected, inputs, strict=True)):
            return self.pointwise(ufunc, *inputs)

        def scattered(mask: Any, values: Any) -> Any:
            result = np.zeros(mask.shape, values.dtype)
            result[mask] = values
            return result

        def run(mask: Any, *given: Any) -> Any:
            found = ufunc(*[x[mask] if flag else x for flag, x in zip(selected, given, strict=True)])
            return mapped(partial(scattered, mask), found)

        name = library_calls.name_of(ufunc)
        return mapped(
            self._like, library_calls.call(self.tracer, name, run, self.mask, *map(self.spread, inputs))
        )

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return self.recorded(self._function, function, args, options)

    def _function(self, function: Any, args: Any, options: Any) -> Any:
        first: Any = args[0] if args else None
        if function in ABOUT_DTYPES or function is np.ndim:
            return function(*[x.dummy() if isinstance(x, Traced | Masked) else x for x in args], **options)
        if function in CONVERTING:  # these do not dispatch
            return self.pointwise(partial(RULES[function], self.tracer), *args, **options)
        if function is np.place and not isinstance(first, Masked):
            return RULES[function](self.tracer, *args, **options)
        if function in _POINTWISE and (function is not np.where or len(args) == 3):
            return self.pointwise(function, *args, **options)
        if function in _REDUCTIONS and first is self:
            return self._reduce(function, inspect.signature(function).bind(*args, **options).arguments)
        if function is np.average and len(args) == 1 and {"axis", "keepdims"} >= options.keys():
            return np.mean(self, **options)
        if function is np.stack and all(isinstance(x, Masked) for x in first) and "out" not in options:
            held = np.stack([self.spread(x) for x in first], *args[1:], **options)
            axis = normalize_axis_index(args[1] if args[1:] else options.get("axis", 0), held.ndim)
            return self._like(held, self.axis - (axis > self.ndim + self.axis))
        if function is np.column_stack and all(isinstance(x, Masked) and x.ndim == 1 for x in first):
            return np.stack(first, 1)
        others = [x for x in leaves((args, list(options.values()))) if isinstance(x, Masked)]
        place = _POINTWISE_IN.get(function, len(args))
        if len(others) == 1 and place < len(args) and args[place] is self:
            for coefficient in args[0] if function is np.polyval else ():
                self.spread(coefficient)  # each is an operand beside the selection
            return self._like(function(*args[:place], self.held, *args[place + 1 :], **options))
        if function in _ALONG_AN_AXIS and first is self and len(others) == 1:
            given = inspect.signature(function).bind(*args, **options)
            given.apply_defaults()
            if (rows := self._row_by_row(function, given.arguments, args[1:], options)) is not None:
                return rows
        if function in _OF_SAMPLES:
            return self._of_samples(function, args, options)
        self.unknown(library_calls.name_of(function))

    def _row_by_row(self, function: Any, given: dict[str, Any], args: Any, options: Any) -> Masked | None:
        own, axis = self.ndim + self.axis, pinned(given["axis"])
        if type(axis) is not int or (axis := normalize_axis_index(axis, self.ndim)) == own:
            return None
        if any(isinstance(given.get(name), np.ndarray) for name in ("out", "prepend", "append")):
            return None
        held = function(self.held, *args, **options)
        return self._like(held, self.axis + (held.ndim < self.ndim and axis > own))

    def _of_samples(self, function: Any, args: Any, options: Any) -> Any:
        name, given = library_calls.name_of(function), (args, tuple(options.values()))
        selections = [x for x in leaves(given) if isinstance(x, Masked)]
        if any(x.ndim != 1 for x in selections) or "out" in options or options.get("overwrite_input"):
            self.unknown(name)
        selected = [isinstance(x, Masked) for x in leaves(given)]

        def run(masks: Any, given: Any) -> Any:
            masks, flags = iter(masks), iter(selected)
            args, values = mapped(lambda x: x[next(masks)] if next(flags) else x, given)
            return function(*args, **dict(zip(options, values, strict=True)))

        whole = mapped(lambda x: x.held if isinstance(x, Masked) else x, given)
        return library_calls.call(self.tracer, name, run, [x.mask for x in selections], whole)

    def _reduce(self, function: Any, given: dict[str, Any]) -> Any:
        options = {key: pinned(x) if key in ("axis", "keepdims") else x for key, x in given.items()}
        del options["a"]
        if options.pop("out", None) is not None or "where" in options or "mean" in options:
            self.unknown(f"np.{function.__name__} with `out`, `where` or `mean`")
        axis, own = options.get("axis"), self.ndim + self.axis
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        held, kept = self.held, self.kept
        if own not in axes:
            dropped = 0 if options.get("keepdims") else sum(each > own for each in axes)
            return self._like(function(held, **options), self.axis + dropped)
        if function is np.ptp:
            return np.subtract(np.max(self, **options), np.min(self, **options))
        if function is np.count_nonzero:
            return function(held.astype(BOOL) & kept, **options)
        if function in _EXTREMES and "initial" not in options:
            problem = f"zero-size array to reduction operation {function.__name__}, which has no identity"
            self.tracer.checks.append(Check((~self.mask.any()).node, problem, self.tracer.line, ShapeError))
        if (name := function.__name__).startswith("nan") and held.dtype.kind == "f":
            return function(np.where(kept, held, np.nan), **options)
        if function in _EXTREMES:
            options.setdefault("initial", _limit(held.dtype, highest="min" in name))
        return getattr(np, name.removeprefix("nan"))(held, where=kept, **options)

    def _place(self, key: Any) -> Any:
        """What an index selects, as a view of `held`."""
        key = list(key) if type(key) is tuple else [key]
        rest = [slice(None)] * (self.ndim - sum(part is not None and part is not ... for part in key))
        at = next((i for i, part in enumerate(key) if part is ...), len(key))
        key[at : at + 1] = rest
        at = [i for i, part in enumerate(key) if part is not None][self.ndim + self.axis]
        part, others, mask = key[at], key[:at] + key[at + 1 :], self.mask
        if not all(x is None or type(x) in (int, slice) for x in others):
            self.unknown("indexing a selection with an array")
        if isinstance(part, Masked) and part.dtype == BOOL and part.ndim == 1 and same_mask(part.mask, mask):
            if at and any(type(x) is int for x in others):
                self.unknown("indexing a selection with a mask and an integer")
            mask = operator.and_(mask, part.held)
        elif type(part) is not slice or any(x is not None for x in (part.start, part.stop, part.step)):
            self.unknown("indexing a selection")
        key[at] = slice(None)
        return Masked(self.held[tuple(key)], mask, -sum(type(x) is not int for x in key[at:]))

    def __getitem__(self, key: Any) -> Any:
        place = self.recorded(self._place, key)
        return place if place.mask is self.mask else place.copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        place = self.recorded(self._place, key)
        self.recorded(lambda: place.assign(value))

    def assign(self, value: Any) -> None:
        """`self[...] = value`, which leaves the rest of `held` as it is."""
        new: Any = np.empty_like(self.held)
        new[...] = self.spread(value)
        self.held[...] = np.where(self.kept, new, self.held)


def _method(name: str) -> Callable[..., Any]:
    def method(array: Any, /, *args: Any, **options: Any) -> Any:
        return getattr(array, name)(*args, **options)

    method.__name__ = name
    return method


def _limit(dtype: DType, highest: bool) -> Any:
    if dtype in FLOATS:
        return np.inf if highest else -np.inf
    return highest if dtype == BOOL else np.iinfo(dtype).max if highest else np.iinfo(dtype).min

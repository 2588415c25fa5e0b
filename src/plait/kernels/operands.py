"""A call's arrays as users hold them, and as a kernel needs them: aligned, native, and apart from outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from plait.base.dtypes import SHORT_NAMES
from plait.base.errors import ShapeError
from plait.base.source import user_line
from plait.capture import arrays
from plait.capture.aliases import overlaps_itself
from plait.driver.arrays import DeviceArray
from plait.kernels.signature import Definition, Layout
from plait.lang.tracer import KindError
from plait.runtime.plan import Runner

NUMBERS = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64)}
HELD = (np.ndarray, DeviceArray)
"""The arrays that kernels run on."""


def is_number(value: Any) -> bool:
    return type(value) in NUMBERS or (isinstance(value, np.generic) and value.dtype in SHORT_NAMES)


def layout_of(value: Any) -> Layout:
    """Of a number, an array that kernels can read, or anything else with a shape and a dtype."""
    if type(value) in NUMBERS:
        return Layout((), NUMBERS[type(value)], weak=True)
    strides = tuple(step // value.itemsize for step in value.strides) if type(value) in HELD else None
    return Layout(tuple(value.shape), np.dtype(value.dtype.type), strides)


def _repeats_elements(array: Any) -> bool:
    """Whether two of its elements are sure to share memory."""
    axes = [
        (abs(step), extent) for step, extent in zip(array.strides, array.shape, strict=True) if extent > 1
    ]
    span = array.itemsize + sum(step * (extent - 1) for step, extent in axes)
    return bool(array.size) and (span < array.nbytes or any(step == 0 for step, _ in axes))


def viewed(definition: Definition, k: int, value: Any) -> Any:
    """Argument `k` as a number, or as one of `HELD` that shares its memory if it has any."""
    name, output = definition.names[k], k >= definition.inputs
    if value is None or (is_number(value) and not output):
        return value
    if not arrays.is_array(value) and not output and (np.iterable(value) or hasattr(value, "__array__")):
        value = np.asarray(value)
    remedy = "Pass an array, of shape () for a single number." if output else "Pass an array or a number."
    if found := arrays.obstacle(value) if arrays.is_array(value) else (f"a {type(value).__name__}", remedy):
        raise KindError(f"`{definition.name}` cannot take {found[0]} as `{name}`", user_line(), found[1])
    view = value if type(value) is np.ndarray else arrays.view_of(value)
    copied = arrays.is_tensor(value) and value.is_neg()  # NumPy has no view of a lazily negated tensor
    if output and (copied or not (view.writeable if type(view) is DeviceArray else view.flags.writeable)):
        raise ShapeError(
            f"the output `{name}` of `{definition.name}` is read-only",
            user_line(),
            "Pass a writable array, or leave the output out to get a new one.",
        )
    if output and _repeats_elements(view):
        raise ShapeError(
            f"the output `{name}` of `{definition.name}` overlaps itself, as a broadcast array does",
            user_line(),
            "Pass a copy, or leave the output out to get a new one.",
        )
    return view


def is_usable(value: Any, output: bool) -> bool:
    """Whether a kernel can take this result of `viewed` as it is."""
    if type(value) not in HELD:
        return True
    return (type(value) is DeviceArray or arrays.is_ready(value)) and not (output and overlaps_itself(value))


def usable(value: Any, output: bool) -> Any:
    if is_usable(value, output):
        return value
    return (
        value.copy("K")
        if type(value) is DeviceArray
        else value.astype(value.dtype.newbyteorder("="), order="K")
    )


def write_back(view: Any, result: Any) -> None:
    """Into an output for which `usable` made a copy."""
    if type(view) is DeviceArray:
        view.assign(result)
    else:
        view[...] = result


def check_apart(definition: Definition, outputs: Sequence[Any]) -> None:
    for (first, a), (second, b) in combinations(
        zip(definition.names[definition.inputs :], outputs, strict=False), 2
    ):
        if type(a) is DeviceArray and type(b) is DeviceArray:
            a, b = (a.shadow(), b.shadow()) if _may_overlap(a, b) else (None, None)
        if type(a) is type(b) is np.ndarray and np.may_share_memory(a, b) and np.shares_memory(a, b):
            raise ShapeError(
                f"the outputs `{first}` and `{second}` of `{definition.name}` overlap",
                user_line(),
                "Pass separate arrays. An output may overlap inputs.",
            )


def _may_overlap(a: Any, b: Any) -> bool:
    if type(a) is not DeviceArray or type(b) is not DeviceArray:
        return type(a) is type(b) and np.may_share_memory(a, b)
    (low, high), (start, end) = a.bounds(), b.bounds()
    return max(low, start) < min(high, end)


def _as_array(value: Any) -> Any:
    if type(value) is DeviceArray:
        return value
    try:
        return np.asarray(value, NUMBERS.get(type(value)))
    except OverflowError:
        raise ShapeError(f"{value} does not fit in an int64", user_line(), "Pass it as a float.") from None


def caller(
    definition: Definition, given: Sequence[Any], run: Runner, again: Callable[..., Any]
) -> Callable[..., Any]:
    """The function that makes a call on arguments that are like `given`, and gives what the user gets.

    Where an input overlaps an output, a copy of it goes to `again`, since the copy has other strides.
    """
    inputs, single = definition.inputs, len(definition.names) == definition.inputs + 1
    plain = all(type(value) in HELD for value in given)
    if plain and len(given) == inputs:
        return (lambda *args: run(*args)[0]) if single else run
    held = [k for k, value in enumerate(given) if type(value) in HELD]
    pairs = [(i, o) for i in held if i < inputs for o in held if o >= inputs]
    several = sum(k >= inputs for k in held) > 1
    overlap = _may_overlap if DeviceArray in map(type, given) else np.may_share_memory

    def call(*args: Any) -> Any:
        if several:
            check_apart(definition, args[inputs:])
        for i, o in pairs:
            if overlap(args[i], args[o]):
                return again(*args[:i], args[i].copy("K"), *args[i + 1 :])
        results = run(*args) if plain else run(*[_as_array(x) for x in args if x is not None])
        return results[0] if single else results

    return call

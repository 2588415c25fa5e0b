"""A kernel as it was defined, and how the arguments of a call bind its sizes, constants and grid."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from plait.base.dtypes import F64, DType
from plait.base.errors import ShapeError, TraceError
from plait.base.events import name_of
from plait.base.sizes import MOST_AXES, Shape, Size
from plait.base.source import user_line
from plait.capture.reachable import Reach
from plait.capture.spec import Spec
from plait.kernels.constants import key_of
from plait.lang.tracer import SIZE_LIMIT, KindError
from plait.trace import current
from plait.trace.number import Number, as_size

Axes: TypeAlias = tuple[str | int, ...]

PROGRAM_LIMIT = 1 << 32  # along one axis of a grid
_MOST_PROGRAMS = 1 << 50
_AXIS = r"(?:[A-Za-z_]\w*|\d+)"
_ARRAY = rf"\((?:{_AXIS}(?:,{_AXIS})*,?)?\)"
_SIGNATURE = re.compile(rf"((?:{_ARRAY}(?:,{_ARRAY})*)?)->({_ARRAY}(?:,{_ARRAY})*)", re.ASCII)


@dataclass(frozen=True, slots=True)
class Layout:
    """An argument without its data. Strides count elements, and are those of C order if not given."""

    shape: Shape
    dtype: DType
    strides: Shape | None = None
    weak: bool = False  # a Python number


@dataclass(frozen=True, slots=True)
class Binding:
    """A call, checked against the signature. It has a layout for every input and output."""

    layouts: tuple[Layout, ...]
    sizes: Mapping[str, Size]
    constants: Mapping[str, Any]
    grid: Shape
    key: Hashable  # of the constants as they were at the call: a launch looks its trace up later

    @property
    def is_concrete(self) -> bool:
        """Whether it has no size that is known only at run time."""
        return all(isinstance(size, int) for size in (*self.sizes.values(), *self.grid))


def _parse(text: str) -> tuple[tuple[Axes, ...], ...]:
    found = _SIGNATURE.fullmatch(re.sub(r"\s*([(),]|->)\s*", r"\1", text)) if isinstance(text, str) else None
    if found is None:
        raise ShapeError(
            f"{text!r} is not a kernel's signature",
            user_line(),
            'Name the sizes of each input and output, as in @plait.kernel("(m,k),(k,n)->(m,n)").',
        )
    arrays = ([re.findall(r"\w+", axes) for axes in re.findall(_ARRAY, side)] for side in found.groups())
    sides = tuple(
        tuple(tuple(int(n) if n.isdigit() else n for n in axes) for axes in side) for side in arrays
    )
    if (most := max(len(axes) for side in sides for axes in side)) > MOST_AXES:
        raise ShapeError(f"an array has at most {MOST_AXES} axes, but the signature has {most}", user_line())
    return sides


def _by_name(function: Any, skipped: int = 0) -> tuple[list[inspect.Parameter], bool]:
    """The parameters that can be given by name, and whether it takes any name at all."""
    found = list(inspect.signature(function).parameters.values())
    named = [each for k, each in enumerate(found) if k >= skipped or each.kind is each.KEYWORD_ONLY]
    plain = [each for each in named if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return plain, any(each.kind is each.VAR_KEYWORD for each in found)


class Definition:
    """`axes` and `names` are those of the inputs and then the outputs."""

    def __init__(self, function: Callable[..., Any], signature: str, grid: Any, out: Any) -> None:
        inputs, outputs = _parse(signature)
        self.function, self.signature, self.grid, self.out = function, signature, grid, out
        self.name, self.axes, self.inputs = name_of(function), inputs + outputs, len(inputs)
        parameters = inspect.signature(function).parameters.values()
        self.constants = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        self._open = any(each.kind is each.VAR_KEYWORD for each in parameters)
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        if any(each.kind is each.VAR_POSITIONAL for each in parameters):
            names += [f"arg{k}" for k in range(len(names), len(self.axes))]
        if len(names) != len(self.axes):
            raise TraceError(
                f"the signature {signature!r} has {len(inputs)} inputs and {len(outputs)} outputs, "
                f"but `{self.name}` takes {len(names)} arrays",
                user_line(),
                "Take the inputs and then the outputs by position, and constants after a `*`.",
            )
        self.names = tuple(names)
        self._out_takes = _by_name(out, self.inputs) if callable(out) else ([], False)
        self._grid_takes = _by_name(grid) if callable(grid) else ([], False)

    def reach(self, *constants: Mapping[str, Any]) -> Reach:
        """All that it could read besides its arguments, with any of these sets of constants."""
        values = [value for each in constants for value in each.values()]
        return Reach(self.function, self.grid, self.out, *values)

    def arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Every array in its place, with None for an output that is left out, and the given constants."""
        arrays, constants = [*args, *[None] * (len(self.names) - len(args))], dict(kwargs)
        for k, name in enumerate(self.names):
            if k >= len(args) and name in constants:
                arrays[k] = constants.pop(name)
        unknown = [name for name in constants if name not in self.constants and not self._open]
        missing = [name for name, x in zip(self.names[: self.inputs], arrays, strict=False) if x is None]
        if len(args) > len(self.names):
            problem = f"takes at most {len(self.names)} arrays, but got {len(args)}"
        elif unknown:
            problem = f"got `{unknown[0]}` twice" if unknown[0] in self.names else f"has no `{unknown[0]}`"
        elif missing:
            problem = f"needs its input `{missing[0]}`"
        else:
            return arrays, constants
        outputs = [f"{name}=None" for name in self.names[self.inputs :]]
        listed = [*self.names[: self.inputs], *outputs, *["*"] * bool(self.constants), *self.constants]
        raise KindError(f"`{self.name}` {problem}", user_line(), f"Call {self.name}({', '.join(listed)}).")

    def with_defaults(self, constants: Mapping[str, Any]) -> dict[str, Any]:
        defaults = getattr(inspect.unwrap(self.function), "__kwdefaults__", None)
        if defaults is None:
            found = _by_name(self.function, len(self.names))[0]
            defaults = {each.name: each.default for each in found if each.default is not each.empty}
        return {**defaults, **constants}

    def planned(self, inputs: Sequence[Any], constants: Mapping[str, Any]) -> tuple[Spec, ...] | None:
        """What `out=` says of the outputs."""
        if (found := self.out) is None:
            return None
        if callable(found):
            wanted = self.with_defaults(constants) if any(self._out_takes) else {}
            found = found(*inputs, **self._picked(self._out_takes, wanted, "out"))
        found = found if isinstance(found, tuple | list) else (found,)
        count = len(self.axes) - self.inputs
        if len(found) != count or not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in found):
            problem = f"`out` of `{self.name}` must give {count} Specs, but gave {found}"
            raise ShapeError(problem, user_line(), "Return plait.Spec(shape, dtype), or a tuple of them.")
        return tuple([x if type(x) is Spec else Spec(x.shape, x.dtype) for x in found])

    def bind(
        self, given: Sequence[Layout | None], constants: Mapping[str, Any], planned: Sequence[Spec] | None
    ) -> Binding:
        constants, sizes = self.with_defaults(constants), _Sizes(self)
        named = [axis for axes in self.axes for axis in axes if axis in self.constants or axis in constants]
        for name in map(str, named):
            if constants.get(name) is not None:
                sizes.fix(name, constants[name])
        for k, layout in enumerate(given):
            if layout is not None:
                sizes.match(k, layout.shape)
            elif planned is not None:
                sizes.match(k, planned[k - self.inputs].shape)
        dtypes = [layout.dtype for layout in given[: self.inputs] if layout and not layout.weak]
        dtypes += [layout.dtype for layout in given if layout] or [F64]
        layouts = tuple(
            layout or Layout(sizes.shape(k), dtypes[0] if planned is None else planned[k - self.inputs].dtype)
            for k, layout in enumerate(given)
        )
        constants |= {name: operator.index(_shown(sizes.values[name])) for name in map(str, named)}
        if missing := [name for name in self.constants if name not in constants]:
            problem = f"`{self.name}` needs the constant `{missing[0]}`"
            raise KindError(problem, user_line(), f"Pass {missing[0]}=..., or give it a default.")
        grid = self.grid_for(sizes.values, constants)
        return Binding(layouts, sizes.values, constants, grid, key_of(constants))

    def _picked(
        self, takes: tuple[list[inspect.Parameter], bool], known: dict[str, Any], what: str
    ) -> dict[str, Any]:
        for each in takes[0]:
            if each.name not in known and each.default is each.empty:
                raise TraceError(
                    f"`{what}` of `{self.name}` takes `{each.name}`, which is no size or constant",
                    user_line(),
                    f"It may take these by name: {', '.join(known) or 'none'}.",
                )
        return known if takes[1] else {each.name: known[each.name] for each in takes[0] if each.name in known}

    def grid_for(self, sizes: Mapping[str, Size], constants: Mapping[str, Any]) -> Shape:
        grid = (1,) if self.grid is None else self.grid
        if callable(grid):
            known = {name: _shown(size) for name, size in sizes.items()} | dict(constants)
            grid = grid(**self._picked(self._grid_takes, known, "grid"))
        try:
            extents = tuple(map(as_size, grid if isinstance(grid, tuple | list) else (grid,)))
        except TypeError:
            problem = f"the grid of `{self.name}` must be a tuple of ints, but is {grid!r}"
            raise KindError(problem, user_line(), "Divide with pl.cdiv.") from None
        numbers = [extent for extent in extents if isinstance(extent, int)]
        if not all(0 <= n < PROGRAM_LIMIT for n in numbers) or np.prod(numbers, dtype=F64) > _MOST_PROGRAMS:
            remedy = "Each extent is at least 0 and below 2**32, and their product is at most 2**50."
            raise ShapeError(f"`{self.name}` cannot have the grid {extents}", user_line(), remedy)
        return extents or (1,)

    def scalar(self, k: int, layout: Layout) -> Literal["weak", "strong"] | None:
        """How argument `k` arrives, if it does as a scalar."""
        return None if self.axes[k] or k >= self.inputs else "weak" if layout.weak else "strong"


def _shown(size: Size) -> int | Number:
    """A size is symbolic only within a fused function that is compiled for run-time extents."""
    tracer = current()
    return size if isinstance(size, int) or tracer is None else tracer.extent(size)  # type: ignore[return-value]


class _Sizes:
    """The value of each name in a signature, and where it came from."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.values: dict[str, Size] = {}
        self._origins: dict[str | int, str] = {}

    def _error(self, problem: str, remedy: str) -> ShapeError:
        kernel = self.definition
        return ShapeError(
            f"`{kernel.name}` has the signature {kernel.signature}, but {problem}", user_line(), remedy
        )

    def fix(self, name: str, value: Any) -> None:
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 <= value < SIZE_LIMIT:
            raise self._error(f"the constant {name} is {value!r}", "A size is an int that is not negative.")
        self.values[name], self._origins[name] = int(value), "as a constant"

    def match(self, k: int, shape: Sequence[Size | None]) -> None:
        axes, name = self.definition.axes[k], self.definition.names[k]
        if len(axes) != len(shape):
            raise self._error(
                f"`{name}` has shape {tuple(shape)}, with {len(shape)} axes instead of {len(axes)}",
                "A kernel does not broadcast. Reshape the array, or name all its axes in the signature.",
            )
        for axis, extent in zip(axes, shape, strict=True):
            if extent is None:
                continue
            if isinstance(extent, int) and extent >= SIZE_LIMIT:
                raise self._error(f"`{name}` has shape {tuple(shape)}", "Each extent must be below 2**40.")
            wanted = axis if isinstance(axis, int) else self.values.setdefault(axis, extent)
            origin = self._origins.setdefault(axis, f"in `{name}`")
            if wanted != extent and not ((tracer := current()) and tracer.assume.equate(wanted, extent)):
                before = f"where {axis} is {wanted} {origin}" if isinstance(axis, str) else f"not {wanted}"
                other = f", or {axis}={extent}" if origin == "as a constant" else ""
                raise self._error(
                    f"`{name}` of shape {tuple(shape)} has an extent of {extent}, {before}",
                    f"Pass arrays whose sizes agree with the signature{other}.",
                )

    def shape(self, k: int) -> Shape:
        axes = self.definition.axes[k]
        if unknown := [axis for axis in axes if isinstance(axis, str) and axis not in self.values]:
            raise self._error(
                f"nothing gives the size {unknown[0]} of the output `{self.definition.names[k]}`",
                "Pass the output, make the size a keyword-only parameter, or give the kernel an `out=`.",
            )
        return tuple(axis if isinstance(axis, int) else self.values[axis] for axis in axes)

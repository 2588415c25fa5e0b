"""A function compiled ahead of its calls, for given shapes and dtypes."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from plait.base.errors import PlaitError, ScheduleError, ShapeError
from plait.base.source import user_line
from plait.capture import arrays
from plait.capture.guards import MISSING
from plait.capture.mirror import Inlined
from plait.capture.spec import Spec
from plait.compiler import Compiled, Kernel
from plait.runtime.targets import AUTOMATIC, TARGETS, listed
from plait.schedule.schedule import Stage
from plait.streams.host import DEEPEST
from plait.streams.overloaded import Overloaded
from plait.streams.promise import TensorAsync

R_co = TypeVar("R_co", covariant=True)


def checked_target(target: object, origin: str = "") -> str:
    if target not in TARGETS:
        raise PlaitError(
            f"there is no target {target!r}{origin}", remedy=f"The targets are {listed(TARGETS)}."
        )
    return str(target)


def default_target() -> str:
    named = os.environ.get("PLAIT_TARGET")
    return checked_target(named, " (from PLAIT_TARGET)") if named else AUTOMATIC


_ANOTHER_PROGRAM = "Compile another program for such arguments, or call the fused function itself."


class Program(Inlined, ABC, Overloaded[..., R_co]):
    """What `compile` returns. Call it with arrays that fit what it was compiled for."""

    _compiled: Compiled

    if not TYPE_CHECKING:

        @abstractmethod
        def __call__(self, /, *args, **kwargs): ...

    @property
    def kernels(self) -> Sequence[Kernel]:
        """The generated kernels, in launch order."""
        return self._compiled.kernels

    def source(self, stage: str) -> str:
        """The text of a stage: "graph", "loops", and then "llvm" or "asm", or for CUDA "cuda" or "ptx"."""
        return self._compiled.source(stage)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a plait.Program cannot be pickled, since it is machine code for this machine. Pickle the fused "
            "function or the kernel, or a function that builds the schedule, and compile where it is to run."
        )

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def computed_with(self, stage: Stage) -> tuple[Stage, ...]:
        """The stages in whose loops `compute_with` put this one; none if it was not set."""
        raise ScheduleError("this program comes from a fused function, not from a schedule with stages")


class FusedProgram(Program[R_co]):
    def __init__(
        self,
        function: Callable[..., R_co],
        compiled: Compiled,
        probe: Callable[..., Any],
        expected: dict[str, Spec],
        name: Callable[..., dict[str, Any]],
    ) -> None:
        self._inlined = function  # a strict fused function, which takes the calls that `probe` does not
        self._compiled, self._probe, self._expected, self._name = compiled, probe, expected, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> R_co:  # type: ignore[override]
        result: R_co = self._probe(*args, **kwargs)
        if result is not MISSING:
            return result
        check_arrays(self._expected, dict(arrays_in(self._name(*args, **kwargs))))
        return self._inlined(*args, **kwargs)

    def __repr__(self) -> str:
        specs = ", ".join(f"{name}: {spec}" for name, spec in self._expected.items())
        return f"<plait.Program {getattr(self._inlined, '__name__', '')}({specs})>"


def check_arrays(expected: dict[str, Spec], given: dict[str, Any]) -> None:
    for name in {**expected, **given}:
        spec, value = expected.get(name), given.get(name)
        found = "no array" if value is None else f"shape {tuple(value.shape)} and dtype {value.dtype}"
        if spec is None or value is None or not _fits(value, spec):
            alike = spec is not None and value is not None and dtype_name(value) == spec.dtype.name
            remedy = "Compile with None for the extents that vary." if alike else _ANOTHER_PROGRAM
            problem = f"the program was compiled for {spec or 'no array'} as `{name}`, but got {found}"
            raise ShapeError(problem, user_line(), remedy)


def spec_of(array: Any) -> Spec:
    """For a tensor too: PyTorch names its dtypes as NumPy does."""
    return array if type(array) is Spec else Spec(array.shape, dtype_name(array))


def dtype_name(array: Any) -> str:
    return str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")


def _fits(array: Any, spec: Spec) -> bool:
    if len(array.shape) != len(spec.shape) or dtype_name(array) != spec.dtype.name:
        return False
    return all(wanted in (None, extent) for wanted, extent in zip(spec.shape, array.shape, strict=True))


def arrays_in(arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The arrays and Specs among named arguments, each with its place."""

    def walk(place: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if type(value) in (Spec, TensorAsync) or arrays.is_array(value):
            yield place, value
        elif isinstance(value, tuple | list | dict) and depth:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk(f"{place}[{key!r}]", item, depth - 1)

    for name, value in arguments.items():
        yield from walk(name, value, DEEPEST)

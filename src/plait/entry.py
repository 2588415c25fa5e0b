"""One trace of a function, compiled, behind the generated function that checks its guards and runs it."""

from __future__ import annotations

import functools
import itertools
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from plait import launched
from plait.base import events
from plait.base.errors import PlaitError, TraceError
from plait.base.sizes import Symbol
from plait.base.source import PLAIT_FOLDER, Line, user_line
from plait.capture import classes, trust
from plait.capture.arrays import run_plain
from plait.capture.guards import MISSING, Guards
from plait.capture.mirror import History, Mirror, line_outside_libraries
from plait.capture.originals import original
from plait.capture.results import Results
from plait.compiler import Compiled, compile_graph
from plait.runtime.launch import runner_on
from plait.runtime.observe import name_kernels
from plait.runtime.plan import LibraryCall
from plait.runtime.targets import CPU, Machine, is_real_gpu, machine_for
from plait.streams import gpu
from plait.streams.dispatch import first_promise, has_tensors
from plait.streams.host import leaves_of
from plait.streams.promise import TensorAsync
from plait.streams.tensor import Tensor
from plait.trace import Trace, Tracer
from plait.trace.dispatch import MOST_OPERATIONS, OUTSIDE

Miss = Callable[[tuple[Any, ...], dict[str, Any]], Any]
Recover = Callable[[Exception, tuple[Any, ...], dict[str, Any]], Any]

_MISTAKES = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)
_LIBRARY_ERRORS = (ValueError, IndexError, ArithmeticError)
_TOO_DEEP = "the function's calls, or what it reads or returns, nest too deeply to be traced"
_FLATTEN = "Use flat containers and loops, or raise the limit with sys.setrecursionlimit."
_STAND_INS = ("Traced", "Number", "Local", "Opaque")


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    """If the guards hold, both functions run the call. If not, `probe` returns MISSING, and `enter` asks on.

    `compiled` is None if the call runs as plain NumPy, or is a launch.
    """

    enter: Callable[..., Any]
    probe: Callable[..., Any]
    compiled: Compiled | None


@dataclass(frozen=True, slots=True)
class Failure:
    """A trace that ended in `error`. The guards say which calls would end there too."""

    error: Exception
    guards: Guards

    @property
    def blames_tracing(self) -> bool:
        """A guess, for when the plain function cannot be run to see whether it fails too."""
        return isinstance(self.error, TraceError) or any(map(self.names, _STAND_INS))

    def names(self, stand_in: str) -> bool:
        """Whether the error complains of this class of stand-ins."""
        return isinstance(self.error, TypeError | AttributeError) and any(
            f"{before}{stand_in}" in str(self.error) for before in ("'", "not ", "got ")
        )

    def refusal(self) -> TraceError:
        places = list(traceback.walk_tb(self.error.__traceback__))
        if isinstance(self.error, TraceError):
            return _at_the_users_call(self.error, places)
        if isinstance(self.error, RecursionError):
            return TraceError(_TOO_DEEP, line_outside_libraries(reversed(places)) or user_line(), _FLATTEN)
        raised = f"{type(self.error).__name__}: {self.error}"
        error = TraceError(
            f"the function needs real values: on traced ones it raised {raised}",
            line_outside_libraries(reversed(places)),
            OUTSIDE,
        )
        error.__cause__ = self.error
        return error

    def fallback(self, function: Callable[..., Any], miss: Miss) -> Entry:
        _require_no_launch(self.guards)
        plain = self.guards.name(functools.partial(run_plain, function))
        return _entry(self.guards, [f"return {plain}(*args, **kwargs)"], miss, None)


def _at_the_users_call(error: TraceError, places: list[tuple[FrameType, int]]) -> TraceError:
    """An error from within a library, moved to the line that the user can change."""
    places = [place for place in places if line_outside_libraries([place]) or _is_foreign(place[0])]
    for (caller, number), (callee, _) in reversed(list(itertools.pairwise(places))):
        if _is_foreign(callee) and not _is_foreign(caller) and _is_foreign(places[-1][0]):
            package = str(callee.f_globals.get("__name__")).partition(".")[0]
            problem = f"in {package}'s `{callee.f_code.co_qualname}`, {error.problem}"
            moved = TraceError(problem, Line(caller.f_code.co_filename, number), OUTSIDE)
            return error if package == "random" else moved.with_traceback(error.__traceback__)
    return error


def _is_foreign(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    installed = trust.is_standard(file) or f"-packages{os.sep}" in file
    return installed and not trust.is_pure(str(frame.f_globals.get("__name__")).partition(".")[0])


def build(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    history: History,
    miss: Miss,
    recover: Recover,
    *,
    ahead: bool = False,
    target: str = "cpu",
    name: str = "",
) -> Entry | Failure:
    """Trace and compile. `ahead` of a call, Specs are allowed, and earlier calls do not shape the code.

    With a TensorAsync among the arguments, the entry launches, and compiling is left to the device thread.
    Otherwise `recover` is given a call that ends in an error that depends on the data.
    """
    first = first_promise((args, kwargs))
    gpu.common_device((first, *args, *kwargs.values()))  # before anything asks the driver
    overload = (
        TensorAsync if first is not None else Tensor if has_tensors(leaves_of((args, kwargs))) else None
    )

    def attempt(real_numbers: bool) -> tuple[Mirror, tuple[Trace, Results] | Failure]:
        with events.span("trace", name), Tracer() as tracer:
            mirror = Mirror(tracer, history, specs=ahead, real_numbers=real_numbers, overload=overload)
            tracer.most_operations, tracer.sees_error_state = MOST_OPERATIONS, True
            mirror.device = None if first is None else first.device
            try:
                with mirror.substitutes.quietly():
                    return mirror, _trace(mirror, function, args, kwargs)
            except TraceError as error:
                return mirror, Failure(error, mirror.guards)
            except Exception:
                mirror.functions.flush()
                raise
            finally:
                mirror.close()

    mirror, traced = attempt(real_numbers=False)
    if isinstance(traced, Failure) and (traced.names("Number") or mirror.tracer.holds_numbers):
        # Some native code, such as bfloat16(s), takes nothing but a real float. So does `if np.array(s)`.
        mirror, traced = attempt(real_numbers=True)
    if isinstance(traced, Failure):
        return traced
    mirror.functions.flush()
    trace, results = traced
    _require_condition(mirror, trace)
    machine = machine_for(target, mirror.device or CPU)
    if first is not None:
        if target == "eager":
            body = launched.eager_body(mirror, results, first, args, name, function)
        else:
            bind = lambda: _bound(trace, _compile(trace, machine, name), {}, aligned=True)  # noqa: E731
            body = launched.body(mirror, results, first, args, name, target != "sim", bind)
        return _entry(mirror.guards, body, miss, None)
    if overload is Tensor and any(isinstance(a, tuple | list | dict) for a in (*args, *kwargs.values())):
        _require_no_launch(mirror.guards)
    compiled = _compile(trace, machine, name, alone=ahead, overlap=mirror.aliases.overlap)
    call = _call(mirror, trace, compiled, aligned=overload is Tensor)
    body = [f"out = {call}", *results.lines, f"return {results.value}"]
    if errors := trace.errors + _LIBRARY_ERRORS * any(type(s) is LibraryCall for s in compiled.plan.launches):
        named = mirror.guards.name
        tried = [f"try: {body[0]}", f"except {named(errors)} as error: failure = error", "else:"]
        body = [
            *tried,
            *[f"    {line}" for line in body[1:]],
            f"return {named(recover)}(failure, args, kwargs)",
        ]
    elif results.lines == ["r0 = out[0]"]:
        body = [f"return {call}[0]"]
    return _entry(mirror.guards, body, miss, compiled)


def _trace(
    mirror: Mirror, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Trace, Results] | Failure:
    try:
        given, named = mirror.arguments(args, kwargs)
        mirror.tracer.namespace = mirror.fixed(np)
        mirror.tracer.original = functools.partial(original, mirror)
        stand_in = mirror.fixed(function)
    except RecursionError:
        raise TraceError(_TOO_DEEP, user_line(), _FLATTEN) from None
    try:
        results = Results(mirror, stand_in(*given, **named))
    except Exception as error:
        mirror.finish()  # a store before the error must still happen, and a refusal may have caused it
        if isinstance(error, PlaitError) or _is_our_fault(error):
            raise
        return Failure(_outside_the_mirror(error), mirror.guards)
    mirror.finish()
    return mirror.tracer.finish(results.leaves), results


def _is_our_fault(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code.co_filename.startswith(PLAIT_FOLDER) and not isinstance(error, _MISTAKES)


def _outside_the_mirror(error: Exception) -> Exception:
    """The same error, but of the user's own class if it is of a twin's."""
    if (cls := classes.original(type(error))) is None:
        return error
    real: Exception = classes.native_base(cls).__new__(cls, *error.args)
    real.args = error.args
    vars(real).update(vars(error))
    return real.with_traceback(error.__traceback__)


def _compile(
    trace: Trace, machine: Machine, name: str, alone: bool = False, overlap: bool = False
) -> Compiled:
    with events.span("compile", name):
        compiled = compile_graph(trace.graph, machine, alone=alone, stores=trace.stores, overlap=overlap)
    name_kernels(compiled.plan, name)
    return compiled


def _bound(
    trace: Trace, compiled: Compiled, sizes: Mapping[Symbol, int], aligned: bool
) -> Callable[..., Sequence[Any]]:
    machine = compiled.target
    run = runner_on(machine, compiled.plan, sizes, aligned, trace.constants) if trace.graph.outputs else None
    return trace.bind(run, sizes, gpu.taken if is_real_gpu(machine) else None)


def _require_no_launch(guards: Guards) -> None:
    """An item of a dict that the trace did not read has no guard of its own."""
    guards.require(f"{guards.name(first_promise)}((args, kwargs)) is None")


def _require_condition(mirror: Mirror, trace: Trace) -> None:
    """The last guard is the trace's own."""
    if trace.condition is not None:
        guards, inputs = mirror.guards, "".join(f"{source.name}, " for source in mirror.inputs)
        sizes = ", ".join(f"{guards.name(symbol)}: {value}" for symbol, value in mirror.sizes.items())
        guards.require(f"{guards.name(trace.condition)}(({inputs}), {{{sizes}}})")


def _call(mirror: Mirror, trace: Trace, compiled: Compiled, aligned: bool) -> str:
    """The expression for the traced leaves."""
    guards, symbols = mirror.guards, tuple(mirror.sizes)
    inputs = "".join(f"{source.name}, " for source in mirror.inputs)

    def bind(*values: int) -> Callable[..., Any]:
        return _bound(trace, compiled, dict(zip(symbols, values, strict=True)), aligned)

    if not symbols:
        return f"{guards.name(bind())}({inputs})"
    return f"{guards.name(functools.lru_cache(256)(bind))}({', '.join(mirror.sizes.values())})({inputs})"


def _entry(guards: Guards, body: list[str], miss: Miss, compiled: Compiled | None) -> Entry:
    enter, probe = guards.functions(body, (miss, lambda args, kwargs: MISSING))
    return Entry(enter, probe, compiled)

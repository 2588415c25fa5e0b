"""The road from a NumPy call to the rule that records it, and the errors met on the way."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from plait.base.errors import PlaitError, ShapeError, TraceError
from plait.base.source import user_line

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[object, Callable[..., Any]] = {}
"""For a NumPy function or method, what records it. A rule takes the tracer and then NumPy's arguments."""

MOST_OPERATIONS = 50_000
OUTSIDE = "Do that outside the fused function, and pass the result in."
NO_MUTATION = "Compute a new array instead, as in y = y + 1 or y = np.where(mask, value, y)."
NO_FLOAT_ERRORS = "Fused code does not notice those. Test the result with np.isfinite instead."
_KEEP_THE_SHAPE = (
    "Its shape depends on the data. Keep the shape, with np.where(mask, x, 0) or a reduction's `where=`."
)


class _Thread(threading.local):
    tracer: Tracer | None = None


thread = _Thread()


def current() -> Tracer | None:
    """The tracer that is recording on this thread."""
    return thread.tracer


def rule(*functions: object) -> Callable[[F], F]:
    def register(implementation: F) -> F:
        RULES.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def named(names: str) -> frozenset[Any]:
    """NumPy's functions with these names, such as `sum` or `linalg.norm`."""
    return frozenset(operator.attrgetter(name)(np) for name in names.split())


ABOUT_DTYPES = named("result_type can_cast common_type iscomplexobj isrealobj")
CONVERTING = named("array asarray asanyarray ascontiguousarray")


def refuse(problem: str, remedy: str = OUTSIDE, owner: Tracer | None = None) -> TraceError:
    """The error to raise. Tracers remember it, because the function may catch it and carry on."""
    if remedy == OUTSIDE and thread.tracer is not None:
        remedy = thread.tracer.outside
    error = TraceError(problem, user_line(), remedy)
    for tracer in (thread.tracer, owner):
        if tracer is not None and tracer.recording and tracer.refusal is None:
            tracer.refusal = error
    return error


def check_owner(owner: Tracer) -> None:
    """Refuse a value of any trace but this thread's."""
    if owner is thread.tracer:
        return
    if owner.recording:
        problem = "a traced value is used on another thread, or in another trace, than the one that made it"
        raise refuse(problem, "Pass it as an argument, and start threads outside the fused function.", owner)
    raise refuse(
        "a traced value is used after its trace has ended",
        "Return it from the fused function instead of storing it.",
    )


def unnoticed(kind: str, flag: int) -> None:
    """NumPy's handler of floating-point errors during a trace."""


def require_no_float_errors(tracer: Tracer) -> None:
    if tracer.sees_error_state:
        modes = np.geterr().values()
        if "raise" in modes or (np.geterrcall() is not unnoticed and ("call" in modes or "log" in modes)):
            raise refuse("the function has NumPy raise or report floating-point errors", NO_FLOAT_ERRORS)


def record(tracer: Tracer, implementation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Apply a rule. The nodes that it makes, and the mistakes that it finds, get the user's line."""
    check_owner(tracer)
    line = tracer.line = user_line()
    tracer.count()
    require_no_float_errors(tracer)
    if tracer.locals:
        args, kwargs = map_nested(tracer.present, (args, kwargs))
    try:
        return tracer.recorded(implementation(tracer, *args, **kwargs))
    except PlaitError:
        raise
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        if type(error) is ValueError:
            raise ShapeError(str(error).rstrip(), line) from None
        if line is not None and (note := f"  {line.quote()}") not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise


def nested(value: Any) -> list[Any]:
    """The leaves of tuples, lists, dicts and slices."""
    leaves: list[Any] = []
    map_nested(leaves.append, value)
    return leaves


def map_nested(change: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_nested(change, item) for item in value])
    if kind is dict:
        return {key: map_nested(change, item) for key, item in value.items()}
    if kind is slice:
        return slice(*map_nested(change, (value.start, value.stop, value.step)))
    if issubclass(kind, list):  # the stand-in for a captured one
        return [map_nested(change, item) for item in value]
    return change(value)


def unfused(name: str) -> TraceError:
    remedy = _KEEP_THE_SHAPE if name.rpartition(".")[2] in ("argwhere", "unique", "compress") else OUTSIDE
    return refuse(f"{name} has no fused form", remedy)

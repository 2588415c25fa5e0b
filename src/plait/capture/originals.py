"""The real objects behind stand-ins, for a kernel's constants: a kernel guards what it can reach itself."""

from __future__ import annotations

from typing import Any

from plait.capture import classes, trust
from plait.capture.mirror import Mirror
from plait.trace import Traced
from plait.trace.number import Number, pinned


def original(mirror: Mirror, value: Any) -> Any:
    """The trace then holds for those very objects, and for equal numbers."""
    kind, origin = type(value), mirror.origin(value)
    if kind is Number:
        return pinned(value)
    real = type(origin[0]) if origin else classes.original(kind) or kind
    if real is tuple or classes.is_named_tuple(real):
        return tuple.__new__(real, [original(mirror, item) for item in tuple.__iter__(value)])
    if real is list:
        return [original(mirror, item) for item in value]
    if real is dict:
        return {key: original(mirror, item) for key, item in value.items()}
    if origin is not None and kind is not Traced:
        mirror.guards.require_object(origin[1], origin[0])
        return origin[0]
    # What the function has made itself may hide numbers, which a second attempt then leaves real.
    mirror.tracer.holds_numbers |= not trust.is_constant(value)
    return value

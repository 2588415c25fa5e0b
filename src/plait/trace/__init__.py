"""Runs a NumPy function on stand-ins for its arguments, and records what it does as a graph."""

from plait.trace.array import Traced
from plait.trace.binding import Trace
from plait.trace.dispatch import current
from plait.trace.number import Number, is_traced
from plait.trace.tracer import Tracer

__all__ = ["Number", "Trace", "Traced", "Tracer", "current", "is_traced"]

"""Stages, and the three primitives that they lower to: issue, commit and wait."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from plait.base.dtypes import I64
from plait.base.errors import ScheduleError
from plait.base.source import Line
from plait.lang.eager import Eager, define
from plait.lang.tracer import AsyncScope, KernelTracer, KindError, active
from plait.lang.values import constant_int
from plait.lang.vector import Vector, node_of, wrap
from plait.tiles import ir

_MOST_QUEUES = 1 << 16


def _counted(tracer: KernelTracer, value: Any, what: str, remedy: str) -> int:
    if (number := constant_int(tracer, value, what)) < 0:
        raise ScheduleError(f"{what} cannot be negative, but is {number}", tracer.line, remedy)
    return number


def _queue(tracer: KernelTracer, value: Any) -> int:
    if not 0 <= (queue := constant_int(tracer, value, "a queue")) < _MOST_QUEUES:
        remedy = f"Queues are numbered from 0 to {_MOST_QUEUES - 1}."
        raise ScheduleError(f"there is no queue {queue}", tracer.line, remedy)
    return queue


def _numbers(tracer: KernelTracer, value: Any, what: str) -> tuple[int, ...]:
    given = value if isinstance(value, tuple | list) else (value,)
    if len(given) not in (1, 3):
        remedy = "Give one, or three for the prologue, body and epilogue of a pipelined inner loop."
        raise ScheduleError(f"{what} cannot be {len(given)} numbers", tracer.line, remedy)
    return tuple(_counted(tracer, each, what, "Count from 0.") for each in given)


def stage(stage: Any, order: Any = None) -> AbstractContextManager[None]:
    """Puts statements of a `for_loop`'s body in a stage: iteration `i` runs them at tick `i + stage`.

    `order` is their place within a tick, by default as written. A stage that holds a pipelined loop may be
    given three numbers, for that loop's prologue, body and epilogue.
    """
    tracer = active("pl.stage")
    stages = _numbers(tracer, stage, "a stage")
    orders = None if order is None else _numbers(tracer, order, "an order")
    return _staged(tracer, stages, orders, tracer.line)


@contextmanager
def _staged(
    tracer: KernelTracer, stages: tuple[int, ...], orders: tuple[int, ...] | None, line: Line | None
) -> Iterator[None]:
    scope = tracer.scope
    if scope.name != "for_loop" or scope.staging or tracer.async_scope:
        place = "async_scope" if tracer.async_scope else "stage" if scope.staging else scope.name
        raise ScheduleError(
            f"a stage must be directly in the body of a for_loop, not of the {place} around it",
            line,
            "Wrap whole statements of the loop's body, each in one stage.",
        )
    first, scope.staging = len(scope.steps), True
    try:
        yield
    finally:
        scope.staging = False
    if not isinstance(tracer, Eager):
        scope.steps[first:] = [ir.Stage(stages, orders, tuple(scope.steps[first:]), line)]


def async_scope(queue: int = 0) -> AbstractContextManager[None]:
    """Each store inside is issued on `queue`, with the loads and arithmetic of the scope that feed it.

    It reads and writes at any moment until a wait covers it. The scope itself waits for nothing.
    """
    tracer = active("pl.async_scope")
    return _issuing(tracer, AsyncScope(_queue(tracer, queue), tracer.line))


@contextmanager
def _issuing(tracer: KernelTracer, scope: AsyncScope) -> Iterator[None]:
    if outer := tracer.async_scope:
        remedy = "End the first one before the second begins."
        raise ScheduleError(f"an async_scope is inside the one at {outer.line}", scope.line, remedy)
    tracer.async_scope, first = scope, len(tracer.scope.steps)
    try:
        yield
    finally:
        tracer.async_scope = None
    if not isinstance(tracer, Eager):
        scope.steps = tuple(tracer.scope.steps[first:])
        tracer.async_scopes.append(scope)


def async_commit(queue: int = 0) -> Vector:
    """Make a group of the queue's uncommitted operations, if need be an empty one, and give its token."""
    tracer = active("pl.async_commit")
    number, token = _queue(tracer, queue), tracer.leaf((), I64)
    if isinstance(tracer, Eager):
        group = tracer.memory.tracker.queues.commit(number, tracer.line)
        define(token, np.asarray(group))
        tracer.tokens[token] = number, group
    else:
        tracer.add(ir.Commit(token, number, str(tracer.line or ""), tracer.line))
    return wrap(tracer, token)


def async_wait(queue: int | Vector = 0, in_flight: int | None = None) -> None:
    """Wait until at most the newest `in_flight` groups of a queue are unfinished: by default, none.

    In place of both, give the token of the group that must finish. Inside an `async_scope` the wait holds
    up only that scope's queue.
    """
    tracer = active("pl.async_wait")
    engine = tracer.async_scope.queue if tracer.async_scope else None
    token, number, count = None, 0, 0
    if not isinstance(queue, Vector):
        number = _queue(tracer, queue)
        remedy = "It counts the groups that may still be unfinished: 0 waits for all."
        count = 0 if in_flight is None else _counted(tracer, in_flight, "`in_flight`", remedy)
    elif in_flight is None:
        token = node_of(queue)
    else:
        remedy = "Write pl.async_wait(token), or pl.async_wait(queue, in_flight=n) with constant ints."
        raise KindError(
            "a wait takes a token or a queue and a count, but this has parts of both", tracer.line, remedy
        )
    if not isinstance(tracer, Eager):
        tracer.add(ir.Wait(number, count, token, engine, "", tracer.line))
        return
    queues = tracer.memory.tracker.queues
    if token is not None:
        if token not in tracer.tokens:  # a constant that starts a carried token; tracing refuses all else
            return
        number, group = tracer.tokens[token]
        count = queues.newer(number, group)
    queues.wait(number, count, engine, tracer.line)

"""Turns a wait for a token into a wait for a count: the groups committed since, on the path with fewest."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, TypeAlias

from plait.base.errors import TraceError
from plait.base.sizes import bounds
from plait.graph.ir import Constant, Node
from plait.tiles.ir import (
    Commit,
    Cond,
    Loop,
    Region,
    Step,
    TileKernel,
    Values,
    Wait,
    While,
    as_size,
    flatten,
    walk,
)
from plait.tiles.rebuild import rebuilt

_FOLLOWED_TRIPS = 8  # of those that a loop is sure to make; carried tokens have settled long before


class _Age(NamedTuple):
    """`queues` are those that a token may be of, with None if the value may be no token at all."""

    queues: frozenset[int | None]
    newer: int
    group: str


_NO_TOKEN = _Age(frozenset([None]), 0, "")
_NO_GROUP = _Age(frozenset(), 1 << 62, "")  # a constant, which may start a carried token
_State: TypeAlias = dict[Node, _Age]


def count_tokens(kernel: TileKernel) -> TileKernel:
    if not any(isinstance(step, Wait) and step.token is not None for step in walk(kernel.body.steps)):
        return kernel
    flow = _Flow()
    flow.through(kernel.body, {}, (), ())
    return replace(kernel, body=rebuilt(kernel.body, flow.counted))


def _either(a: _Age, b: _Age) -> _Age:
    if _NO_GROUP in (a, b):
        return b if a == _NO_GROUP else a
    return _Age(a.queues | b.queues, min(a.newer, b.newer), a.group if a.group == b.group else "")


def _join(a: _State, b: _State) -> _State:
    return {value: _either(a.get(value, _NO_TOKEN), b.get(value, _NO_TOKEN)) for value in a | b}


def _renamed(state: _State, new: Values, old: Values) -> _State:
    """The state in which the values `new` are what `old` were."""
    moved = {to: state[value] for to, value in zip(new, old, strict=True) if value in state}
    moved |= {to: _NO_GROUP for to, value in zip(new, old, strict=True) if isinstance(value.op, Constant)}
    return {value: age for value, age in state.items() if value not in new} | moved


def _trip_bounds(trips: Node) -> tuple[float, float]:
    return (0, float("inf")) if (size := as_size(trips)) is None else bounds(size)


class _Flow:
    def __init__(self) -> None:
        self.waits: dict[Wait, _Age] = {}

    def through(self, body: Region, state: _State, args: Values, results: Values) -> _State:
        """The state after a region, whose params get `args` and whose results become `results`."""
        inner = _renamed(state, body.params, args)
        for step in flatten(body.steps):
            inner = self.step(step, inner)
        inner = _renamed(inner, results, body.results[: len(results)])
        return {value: age for value, age in inner.items() if value in state or value in results}

    def step(self, step: Step, state: _State) -> _State:
        match step:
            case Commit(token, queue, group):
                aged = {v: age._replace(newer=age.newer + (queue in age.queues)) for v, age in state.items()}
                return aged | {token: _Age(frozenset([queue]), 0, group)}
            case Wait(token=Node() as token):
                age = state.get(token, _NO_TOKEN)
                self.waits[step] = _either(self.waits.get(step, age), age)
            case Cond(results, _, if_true, if_false):
                return _join(*[self.through(side, state, (), results) for side in (if_true, if_false)])
            case Loop(results, _, trips, inits, body):
                return self.loop(body, _renamed(state, results, inits), results, *_trip_bounds(trips))
            case While(results, inits, test, body):
                state = self.through(test, _renamed(state, results, inits), results, ())
                return self.settled(state, results, body, test)
        return state

    def loop(self, body: Region, state: _State, carried: Values, least: float, most: float) -> _State:
        if most <= 0:
            self.settled(state, carried, body)  # its waits never run, but they need a queue
            return state
        for trip in range(int(min(max(least, 0), _FOLLOWED_TRIPS))):
            before, state = state, self.through(body, state, carried, carried)
            if trip + 1 == most:
                return state
        after = self.settled(state, carried, body)
        if least > _FOLLOWED_TRIPS:  # every trip ages a token from outside alike
            for value in after.keys() - carried:
                more = (state[value].newer - before[value].newer) * (int(least) - _FOLLOWED_TRIPS)
                after[value] = after[value]._replace(newer=after[value].newer + more)
        return after

    def settled(self, state: _State, carried: Values, body: Region, test: Region | None = None) -> _State:
        """What holds after any number of trips. Counts only fall and sets only grow, so this ends."""
        while True:
            after = self.through(body, state, carried, carried)
            after = _join(state, self.through(test, after, carried, ()) if test else after)
            if after == state:
                return after
            state = after

    def counted(self, step: Step) -> Step:
        match step:
            case Wait(token=Node()):
                queues, newer, group = self.waits[step]
                queue, *others = queues or {None}
                if queue is None or None in others:
                    remedy = "Pass what `async_commit` returned, unchanged. A carried token may start as 0."
                    raise TraceError("this value is not always a token", step.line, remedy)
                if others:
                    listed = " or ".join(sorted(map(str, (queue, *others))))
                    raise TraceError(
                        f"this token may be of queue {listed}, but a wait is for one queue",
                        step.line,
                        "Keep a token for each queue.",
                    )
                return replace(step, queue=queue, in_flight=newer, token=None, needs=group)
        return step

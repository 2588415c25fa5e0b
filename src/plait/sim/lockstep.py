"""Runs many trips of a loop at once, as the rows of NumPy arrays. It is only a short cut.

Whether the trips were independent is seen afterwards, from what they touched. If not, their stores are
undone and they run in turn. Anything that would be an error is undone too, and left to the interpreter.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from plait.base.source import Line
from plait.loops.evaluate import Evaluator, Names
from plait.loops.expr import Buffer
from plait.loops.ir import Allocate, Block, For, If, Let, Store, is_block, walk
from plait.loops.primitives import Value
from plait.pipeline.races import Verb
from plait.sim.memory import Array, Memory, poison
from plait.sim.tracker import Tracker

_FEWEST_TRIPS = 3
_MOST_ROWS = 2048


class _NotInStepError(Exception):
    pass


class _Touch(NamedTuple):
    """`trips` has a column for each loop that is in step, outermost first: which of its trips a row is in."""

    memory: Memory
    verb: Verb
    places: Array  # of every row and lane, or of those that are `active`
    active: Array | None
    trips: tuple[Array, ...]
    line: Line | None

    def owners(self, level: int) -> Array:
        shape = self.places.shape if self.active is None else self.active.shape
        owners = np.broadcast_to(self.trips[level], shape)
        return owners.ravel() if self.active is None else owners[self.active]


class _Private(NamedTuple):
    """A buffer that is allocated in the loop: `size` elements for each row."""

    memory: Memory
    size: Value
    defined: Array | None


class Lockstep:
    def __init__(self, memories: Mapping[Buffer, Memory], tracker: Tracker) -> None:
        self.memories, self.tracker = memories, tracker
        self.values = Evaluator({}, self.load)
        self.rows, self.levels = 1, 0
        self.line: Line | None = None
        self.private: dict[Buffer, _Private] = {}
        self.touches: list[_Touch] = []
        self.undo: list[tuple[Array, Array, Array]] = []
        self.dependent: set[int] = set()
        self._fits: dict[int, bool] = {}

    def run(self, loop: For, names: Names) -> bool:
        """Whether it has run the loop, and told the tracker."""
        if id(loop) not in self._fits:
            self._fits[id(loop)] = all(
                isinstance(s, For | If | Allocate | Let | Store) for s in walk(loop.body)
            )
        if not self._fits[id(loop)]:
            return False
        self.values.names, self.touches, self.undo = dict(names), [], []
        if not self.in_step(loop, self.values.size(loop.stop)):
            return False
        for touch in self.touches:
            assert touch.memory.tracked is not None
            self.tracker.touch(touch.memory.tracked, touch.verb, touch.places, touch.line)
        return True

    @contextmanager
    def taking(self, rows: Array) -> Iterator[Names]:
        """Goes on with these of the present rows, which may repeat."""
        names, count = self.values.names, self.rows
        self.values.names = {k: v[rows] if getattr(v, "ndim", 0) == 2 else v for k, v in names.items()}
        self.rows = len(rows)
        try:
            yield self.values.names
        finally:
            self.values.names, self.rows = names, count

    def where(self, condition: Value, block: Block) -> None:
        if not block or not np.any(condition):
            return
        if np.all(condition):
            self.block(block)
            return
        with self.taking(np.flatnonzero(condition)):
            self.block(block)

    def block(self, block: Block) -> None:
        for statement in block:
            self.line = statement.line
            match statement:
                case Store(buffer, index, value, mask):
                    if stored := self.values.stored(index, value, mask):
                        self.store(buffer, *stored)
                case Let(var, value):
                    self.values.names[var] = self.values.value(value)
                case If(condition, body, otherwise):
                    self.where(taken := self.values.value(condition), body)
                    self.where(~taken, otherwise)
                case Allocate(buffers, body):
                    self.allocate(buffers, body)
                case For(var, stop, kind, body) if not self.in_step(
                    statement, stops := self.values.size(stop)
                ):
                    if is_block(kind) and np.max(stops) > 1:
                        raise _NotInStepError
                    for trip in range(np.max(stops)):
                        self.values.names[var.key] = trip
                        self.where(trip < stops, body)

    def allocate(self, buffers: tuple[Buffer, ...], body: Block) -> None:
        first, stored = len(self.touches), len(self.undo)
        for buffer in buffers:
            size = max(np.max(self.values.size(buffer.size or 0)), 0)
            memory = Memory(buffer.name, poison(size * self.rows, buffer.dtype))
            self.private[buffer] = _Private(
                memory, size, None if buffer.padded else np.zeros(size * self.rows, bool)
            )
            self.values.names[buffer] = np.arange(self.rows)[:, None] * size
        try:
            self.block(body)
        finally:
            gone = [self.private.pop(buffer) for buffer in buffers]
        ids = {id(array) for each in gone for array in (each.memory.data, each.defined)}
        self.touches[first:] = [touch for touch in self.touches[first:] if id(touch.memory.data) not in ids]
        self.undo[stored:] = [entry for entry in self.undo[stored:] if id(entry[0]) not in ids]

    def in_step(self, loop: For, stops: Value) -> bool:
        """Runs all trips of the loop, for all rows, unless they turn out to need their order."""
        most = int(np.max(stops))
        if id(loop) in self.dependent or most < (2 if is_block(loop.kind) else _FEWEST_TRIPS):
            return False
        level, touched, stored, count = self.levels, len(self.touches), len(self.undo), self.rows
        self.levels += 1
        try:
            for first in range(0, most, step := max(_MOST_ROWS // count, 1)):
                trips = np.arange(first, min(first + step, most))
                rows, columns = np.nonzero(np.broadcast_to(trips < stops, (count, len(trips))))
                with self.taking(rows) as names:
                    names[loop.var.key], names[level] = (
                        trips[columns, None],
                        (rows * most + trips[columns])[:, None],
                    )
                    self.block(loop.body)
            _check_independent(self.touches[touched:], level)
        except _NotInStepError:
            for data, places, old in reversed(self.undo[stored:]):
                data[places] = old
            del self.touches[touched:], self.undo[stored:]
            self.dependent.add(id(loop))
            return False
        finally:
            self.levels = level
        return True

    def access(
        self, buffer: Buffer, verb: Verb, at: Value, mask: Value | None
    ) -> tuple[Array, Array, Array | None]:
        """The data, the places in it, and which rows and lanes those are for unless all."""
        own = self.private.get(buffer)
        memory, names = own.memory if own else self.memories[buffer], self.values.names
        places = at + (names[buffer] if own else np.full((self.rows, 1), memory.origin))
        within, active = at if own else places, None
        if mask is not None and not mask.all():
            places, within, active = np.broadcast_arrays(places, within, mask)
            places, within = places[active], within[active]
        if within.size and within.view(np.uint64).max() >= (own.size if own else memory.data.size):
            raise _NotInStepError
        if own and own.defined is not None:
            if verb == "written":
                self.put(own.defined, places, True)
            elif not own.defined[places].all():
                raise _NotInStepError
        if own or memory.tracked:
            trips = tuple([names[level] for level in range(self.levels)])
            self.touches.append(_Touch(memory, verb, places, active, trips, self.line))
        return memory.data, places, active

    def put(self, data: Array, places: Array, values: Value) -> None:
        self.undo.append((data, places, data[places]))
        data[places] = values

    def load(self, buffer: Buffer, at: Value, mask: Value | None) -> Value:
        data, places, active = self.access(buffer, "read", at, mask)
        if active is None:
            return data[places]
        result = np.zeros(active.shape, buffer.dtype)
        result[active] = data[places]
        return result

    def store(self, buffer: Buffer, at: Value, value: Value, mask: Value | None) -> None:
        data, places, active = self.access(buffer, "written", at, mask)
        self.put(data, places, value if active is None else np.broadcast_to(value, active.shape)[active])


def _check_independent(touches: list[_Touch], level: int) -> None:
    """What one trip writes, no other may touch."""
    for key in {id(touch.memory.data) for touch in touches if touch.verb == "written"}:
        own = [touch for touch in touches if id(touch.memory.data) == key and touch.places.size]
        if not own:
            continue
        low = min(touch.places.min() for touch in own)
        writers = np.full(max(touch.places.max() for touch in own) - low + 1, -1)
        for touch in own:
            if touch.verb == "written":
                writers[touch.places.ravel() - low] = touch.owners(level)
        for touch in own:
            found = writers[touch.places.ravel() - low]
            if ((found >= 0) & (found != touch.owners(level))).any():
                raise _NotInStepError

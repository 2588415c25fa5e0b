"""Runs the statements of a loop-IR kernel, one after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plait.base.dtypes import BOOL, I64
from plait.base.source import Line
from plait.loops.evaluate import Evaluator, Names
from plait.loops.expr import Buffer
from plait.loops.ir import (
    Accumulate,
    Allocate,
    AtomicAdd,
    Bind,
    Block,
    Commit,
    Copy,
    Dot,
    For,
    If,
    Issue,
    Kernel,
    Let,
    Prefetch,
    Redirect,
    Staged,
    Statement,
    Store,
    Wait,
    While,
    Window,
    is_block,
    walk,
    written,
)
from plait.loops.passes.folds import expand_folds
from plait.loops.primitives import Value
from plait.pipeline.races import Verb
from plait.sim.lockstep import Lockstep
from plait.sim.memory import Array, Memory, flattened, poison, window_elements
from plait.sim.queues import Event
from plait.sim.tracker import Tracker


def interpret(
    kernel: Kernel,
    arrays: Sequence[Array],
    sizes: Sequence[int],
    events: list[Event] | None = None,
    offsets: Sequence[int] = (),
) -> None:
    """Does what the compiled kernel would with these buffers and sizes. `events` gets its steps.

    The first buffers start `offsets` bytes into their arrays.
    """
    machine = _Machine(Tracker(events))
    machine.names.update({symbol.key: int(n) for symbol, n in zip(kernel.sizes, sizes, strict=True)})
    for k, (buffer, array) in enumerate(zip(kernel.buffers, arrays, strict=True)):
        machine.bind_argument(buffer, array, offsets[k] // array.itemsize if k < len(offsets) else 0)
    body = (
        expand_folds(kernel.body)
        if any(isinstance(s, Accumulate) for s in walk(kernel.body))
        else kernel.body
    )
    with np.errstate(all="ignore"):
        machine.block(body, events is not None)
    machine.tracker.finish()


def _is_bookkeeping(buffer: Buffer) -> bool:
    """A predicate, an index or a token."""
    return buffer.memory == "local" and buffer.size == 1 and buffer.dtype in (BOOL, I64)


def _shown_name(buffer: Buffer, line: Line | None) -> str:
    """The compiler names the buffers of values, so those go by the variable that the user's line sets."""
    return (buffer.memory == "local" and line and line.assigned()) or buffer.name


class _Machine:
    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.names: Names = {}
        self.memories: dict[Buffer, Memory] = {}
        self.values = Evaluator(self.names, self.load)
        self.size = self.values.size
        self.lockstep = Lockstep(self.memories, tracker)
        self.line: Line | None = None  # of the statement that is running
        self._summaries: dict[int, tuple[bool, str, Line | None]] = {}

    def bind_argument(self, buffer: Buffer, array: Array, offset: int) -> None:
        data, origin = flattened(array)
        strides = [step // array.itemsize for step in array.strides]
        tracked = self.tracker.track(buffer.name, array.shape, strides=strides, span=(data.size, origin))
        self.memories[buffer] = Memory(
            buffer.name, data, origin + offset, None if buffer.memory == "input" else tracked
        )

    def allocate(self, buffer: Buffer) -> None:
        size = max(self.size(buffer.size or 0), 0)
        shape, strides = ([self.size(n) for n in part] for part in buffer.layout or ((size,), (1,)))
        # Vector code reads whole registers from a padded buffer, and discards the lanes that nothing wrote.
        tracked = self.tracker.track(
            buffer.name, shape, scratch=not buffer.padded, line=buffer.line, strides=strides, span=(size, 0)
        )
        self.memories[buffer] = Memory(buffer.name, poison(size, buffer.dtype), 0, tracked)

    def summary(self, statement: Statement) -> tuple[bool, str, Line | None]:
        """Whether it is free of asynchronous statements, what it writes last, and where."""
        if (found := self._summaries.get(id(statement))) is None:
            inner = list(walk((statement,)))
            plain = not any(isinstance(s, Issue | Commit | Wait) for s in inner)
            own = {buffer for s in inner if isinstance(s, Allocate) for buffer in s.buffers}
            writes = [
                (_shown_name(buffer, s.line), s.line)
                for s in inner
                for buffer in written(s)
                if buffer not in own and not _is_bookkeeping(buffer)
            ]
            name, line = writes[-1] if writes else ("", None)
            found = self._summaries[id(statement)] = plain, name, line or statement.line
        return found

    def block(self, block: Block, announce: bool) -> None:
        """With `announce`, each largest synchronous statement that writes something is an event."""
        for statement in block:
            if announce and not isinstance(statement, If) and (summary := self.summary(statement))[0]:
                if summary[1] and not (isinstance(statement, For) and self.size(statement.stop) <= 0):
                    self.tracker.queues.run(*summary[1:])
                self.statement(statement, False)
            else:
                self.statement(statement, announce)

    def statement(self, statement: Statement, announce: bool) -> None:
        self.line = statement.line
        match statement:
            case Store(buffer, index, value, mask):
                if stored := self.values.stored(index, value, mask):
                    self.store(buffer, *stored)
            case Let(var, value):
                self.names[var] = self.values.value(value)
            case Bind(symbol, value):
                self.names[symbol.key] = self.values.value(value).item()
            case If(condition, body, otherwise):
                self.block(body if self.values.value(condition).item() else otherwise, announce)
            case For():
                self.loop(statement, announce)
            case While(condition, body):
                while self.values.value(condition).item():
                    self.block(body, announce)
                    self.line = statement.line
            case Allocate(buffers, body):
                for buffer in buffers:
                    self.allocate(buffer)
                self.block(body, announce)
            case Staged(body=body):
                self.block(body, announce)
            case Redirect(buffer, condition, source, offset, otherwise):
                taken = self.values.value(condition).item()
                memory = self.memories[source if taken else otherwise]
                self.memories[buffer] = replace(
                    memory, origin=memory.origin + (self.size(offset) if taken else 0)
                )
            case AtomicAdd(buffer, index, value):
                data, places = self.access(buffer, "added to", self.values.value(index).reshape(-1))
                data[places] += self.values.value(value)
            case Copy():
                self.copy(statement)
            case Dot():
                self.dot(statement)
            case Issue(queue, body):
                _, name, line = self.summary(statement)
                with self.tracker.operation(queue, name, statement.line or line):
                    self.block(body, False)
            case Commit(queue):
                self.tracker.queues.commit(queue, statement.line)
            case Wait(queue, in_flight, engine):
                self.tracker.queues.wait(queue, in_flight, engine, statement.line)
            case Prefetch():
                pass
            case _:
                raise TypeError(f"cannot interpret {type(statement).__name__}")

    def loop(self, loop: For, announce: bool) -> None:
        if self.lockstep.run(loop, self.names):
            return
        trips, key = range(self.size(loop.stop)), loop.var.key
        if not is_block(loop.kind):
            for self.names[key] in trips:
                self.block(loop.body, announce)
            return
        with self.tracker.programs():
            for self.names[key] in trips:
                with self.tracker.program((self.names[key],)):
                    self.block(loop.body, announce)

    def access(self, buffer: Buffer, verb: Verb, at: Array) -> tuple[Array, Array]:
        memory = self.memories[buffer]
        places = memory.places(at)
        if memory.tracked is not None:
            self.tracker.touch(memory.tracked, verb, places, self.line)
        return memory.data, places

    def load(self, buffer: Buffer, at: Value, mask: Value | None) -> Value:
        if mask is None or mask.all():
            data, places = self.access(buffer, "read", at.reshape(-1))
            return data[places].reshape(at.shape)
        at, mask = np.broadcast_arrays(at, mask)
        data, places = self.access(buffer, "read", at[mask])
        result = np.zeros(at.shape, buffer.dtype)
        result[mask] = data[places]
        return result

    def store(self, buffer: Buffer, at: Value, value: Value, mask: Value | None) -> None:
        if mask is not None and not mask.all():
            at, value, mask = np.broadcast_arrays(at, value, mask)
            at, value = at[mask], value[mask]
        data, places = self.access(buffer, "written", np.asarray(at))
        data[places] = value

    def elements(self, window: Window) -> tuple[Buffer, Array, Array]:
        return window.array.buffer, *window_elements(window, self.size)

    def copy(self, copy: Copy) -> None:
        (source, here, exists), (target, there, wanted) = (
            self.elements(copy.source),
            self.elements(copy.target),
        )
        taken = exists & wanted
        if copy.mask is not None:
            taken &= self.load(*self.elements(copy.mask))
        tile = self.load(source, here, taken)
        if copy.fill is None:
            self.store(target, there, tile, taken)
        else:
            self.store(target, there, np.where(taken, tile, self.values.value(copy.fill).reshape(())), wanted)

    def dot(self, dot: Dot) -> None:
        target, at, _ = self.elements(dot.c)
        rows, columns = (slice(None if n is None else max(self.size(n), 0)) for n in (dot.rows, dot.columns))
        a, b = (
            self.load(buffer, here[used], exists[used]).astype(target.dtype)
            for (buffer, here, exists), used in (
                (self.elements(dot.a), (rows,)),
                (self.elements(dot.b), (..., columns)),
            )
        )
        at, product = at[rows, columns], a @ b
        self.store(target, at, self.load(target, at, None) + product if dot.accumulates else product, None)

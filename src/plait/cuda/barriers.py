"""Puts a barrier wherever a thread may touch what another has touched since the last one, and one writes.

It goes by whole buffers. An asynchronous copy counts twice: it must not overtake anything when it is issued,
and it has happened when a wait returns. That nothing touches its elements in between is the pipeline
verifier's business.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from plait.cuda.ir import Parallel, Scope, ThreadProgram
from plait.loops.expr import Buffer, Load, subexpressions
from plait.loops.ir import (
    Allocate,
    AtomicAdd,
    Barrier,
    Block,
    For,
    If,
    Issue,
    Nested,
    Statement,
    Wait,
    While,
    expressions,
    walk,
    written,
)

Touches: TypeAlias = frozenset[tuple[Buffer, str]]
"""Buffers, each with "read", "write" or "add"."""

_SCOPES: dict[str, Scope] = {"shared": "block", "output": "block", "global": "grid"}
_NOTHING: Touches = frozenset()


def insert_barriers(program: ThreadProgram, overlap: Callable[[Buffer, Buffer], bool]) -> Block:
    return _Analysis(program, overlap).block(program.kernel.body, _NOTHING)[0]


class _Analysis:
    def __init__(self, program: ThreadProgram, overlap: Callable[[Buffer, Buffer], bool]) -> None:
        self.program, self.overlap = program, overlap
        self.summaries: dict[int, tuple[Touches, bool]] = {}
        self.results: dict[tuple[int, Touches], tuple[Block, Touches]] = {}  # or nested loops would take ages
        self.in_flight = _NOTHING.union(
            *[self.summary(s)[0] for s in walk(program.kernel.body) if isinstance(s, Issue)]
        )

    def scope(self, buffer: Buffer) -> Scope:
        return self.program.scopes.get(buffer) or _SCOPES.get(buffer.memory, "thread")

    def own(self, statement: Statement) -> Touches:
        found = [(e.buffer, "read") for e in subexpressions(*expressions(statement)) if isinstance(e, Load)]
        found += [(b, "add" if isinstance(statement, AtomicAdd) else "write") for b in written(statement)]
        # A shared buffer that is private to a thread may lie where another's was.
        return frozenset(t for t in found if t[0].memory == "shared" or self.scope(t[0]) != "thread")

    def summary(self, statement: Statement) -> tuple[Touches, bool]:
        """What it touches, and whether it issues or waits."""
        if id(statement) not in self.summaries:
            inner = statement.body if isinstance(statement, Nested) else ()
            parts = [
                self.summary(s) for s in inner + (statement.otherwise if isinstance(statement, If) else ())
            ]
            touches = self.own(statement).union(*[touches for touches, _ in parts])
            queued = isinstance(statement, Issue | Wait) or any(queued for _, queued in parts)
            self.summaries[id(statement)] = touches, queued
        return self.summaries[id(statement)]

    def conflicts(self, earlier: Touches, later: Touches) -> set[Scope]:
        found: set[Scope] = set()
        for a, first in earlier:
            for b, second in later:
                if a is b:
                    harmless = first == second and (first != "write" or self.program.writes_once)
                    found.update([] if harmless or self.scope(a) == "thread" else [self.scope(a)])
                elif not first == second == "read" and self.overlap(a, b):
                    found.add("block")
        return found

    def before(self, pending: Touches, touches: Touches) -> tuple[Block, Touches]:
        """The barrier that is needed before these accesses, and what is still pending after it."""
        scopes = self.conflicts(pending, touches)
        if "grid" in scopes:
            return (Barrier(grid=True),), _NOTHING
        if scopes:
            return (Barrier(),), frozenset(touch for touch in pending if self.scope(touch[0]) == "grid")
        return (), pending

    def block(self, block: Block, pending: Touches) -> tuple[Block, Touches]:
        result: list[Statement] = []
        for statement in block:
            if (key := (id(statement), pending)) not in self.results:
                self.results[key] = self.statement(statement, pending)
            new, pending = self.results[key]
            result += new
        return tuple(result), pending

    def statement(self, statement: Statement, pending: Touches) -> tuple[Block, Touches]:
        touches, queued = self.summary(statement)
        if isinstance(statement, Wait):
            return (statement,), pending | self.in_flight
        whole = isinstance(statement, Parallel | Issue) or not isinstance(statement, Nested)
        if whole or not (queued or self.conflicts(touches, touches)):
            barrier, pending = self.before(pending, touches)
            return (*barrier, statement), pending if isinstance(statement, Issue) else pending | touches
        if isinstance(statement, Allocate):
            body, pending = self.block(statement.body, pending)
            return (replace(statement, body=body),), pending
        # A test only guards copies, mostly, or a loop runs often: the barrier is better before them.
        waits = any(isinstance(s, Wait) for s in walk((statement,)))
        barrier, pending = self.before(
            pending, self.own(statement) if waits and isinstance(statement, If) else touches
        )
        pending |= self.own(statement)
        if isinstance(statement, If):
            (body, first), (otherwise, second) = (
                self.block(b, pending) for b in (statement.body, statement.otherwise)
            )
            return (*barrier, replace(statement, body=body, otherwise=otherwise)), first | second
        assert isinstance(statement, For | While)
        while True:
            body, after = self.block(statement.body, pending)
            if after <= pending:
                return (*barrier, replace(statement, body=body)), pending
            pending |= after

"""Maps the asynchronous queues onto the one that each thread has, and onto `cp.async`, its one operation.

Any other operation runs at its issue. A wait keeps its count: the groups of other queues only come after
the one that it needs, or before it, so with them it can only wait for more.
"""

from __future__ import annotations

from dataclasses import replace

from plait.cuda.ir import Parallel
from plait.loops.expr import Buffer, Load, subexpressions
from plait.loops.ir import (
    Allocate,
    Bind,
    Block,
    Commit,
    For,
    If,
    Issue,
    Let,
    Nested,
    Statement,
    Store,
    Wait,
    While,
    expressions,
    map_blocks,
    walk,
)
from plait.loops.substitute import live
from plait.pipeline.rings import Ring


def map_queues(body: Block, writes_once: bool) -> Block:
    body = _keep_copies(body, writes_once, frozenset(), False)
    return _wait_first(_keep_queues(body, {s.queue for s in walk(body) if isinstance(s, Issue)}))


def _keep_copies(block: Block, writes_once: bool, reused: frozenset[Buffer], looping: bool) -> Block:
    """A buffer is `reused` if a loop allocates it: a copy in flight could land in the next iteration's."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Issue) and not _is_copy(statement, writes_once, reused):
            statement = Allocate((), statement.body, statement.line)
        inside = reused
        if isinstance(statement, Allocate) and looping:
            inside = reused | {buffer for buffer in statement.buffers if not isinstance(buffer, Ring)}
        loops = looping or isinstance(statement, For | While)
        result.append(map_blocks(statement, lambda b, r=inside, x=loops: _keep_copies(b, writes_once, r, x)))  # type: ignore[misc]
    return tuple(result)


def _is_copy(issue: Issue, writes_once: bool, reused: frozenset[Buffer]) -> bool:
    """Whether it only fills shared memory from outside, in stores whose order does not matter."""
    inside = list(walk(issue.body))
    stores = [s for s in inside if not isinstance(s, For | If | Allocate | Let | Bind)]
    own = {buffer for s in inside if isinstance(s, Allocate) for buffer in s.buffers}
    shared = [s for s in stores if not (isinstance(s, Store) and s.buffer.memory == "local")]
    reads = {e.buffer.memory for s in inside for e in subexpressions(*expressions(s)) if isinstance(e, Load)}
    return (
        all(
            isinstance(s, Store) and s.buffer.memory == "shared" and s.buffer not in reused | own
            for s in shared
        )
        and any(isinstance(s, Store) and isinstance(s.value, Load) for s in shared)
        and "shared" not in reads
        and (writes_once or _steps(issue.body) == 1)
    )


def _steps(block: Block) -> float:
    """How many parallel steps write shared memory, one after another."""
    total = 0.0
    for statement in block:
        if isinstance(statement, Parallel | Store):
            total += any(isinstance(s, Store) and s.buffer.memory == "shared" for s in walk((statement,)))
        elif isinstance(statement, If):
            total += max(_steps(statement.body), _steps(statement.otherwise))
        elif isinstance(statement, Nested):
            total += _steps(statement.body) * (2 if isinstance(statement, For) else 1)
    return total


def _keep_queues(block: Block, queues: set[int]) -> Block:
    return tuple(
        new
        for old in block
        if not isinstance(old, Commit | Wait) or old.queue in queues
        for new in live(map_blocks(old, lambda inner: _keep_queues(inner, queues)))
    )


def _wait_first(block: Block) -> Block:
    """Moves a tick's wait before its copies, with one group less in flight.

    Those copies overwrite what the last tick read, and so need a barrier. That one then serves the wait too.
    """
    statements = [map_blocks(statement, _wait_first) for statement in block]
    for k in range(2, len(statements)):
        copies, commit, (wait, rest) = statements[k - 2], statements[k - 1], _leading_wait(statements[k])
        kinds = {type(s) for s in walk((copies,))} & {Issue, Commit, Wait}
        follows = isinstance(commit, Commit) and wait is not None and wait.queue == commit.queue
        if kinds == {Issue} and follows and wait and wait.in_flight:
            earlier = replace(wait, in_flight=wait.in_flight - 1)
            statements[k - 2 : k + 1] = Allocate((), (earlier, copies)), commit, rest
    return tuple(statements)


def _leading_wait(statement: Statement) -> tuple[Wait | None, Statement]:
    """The wait that a statement begins with, and the statement without it."""
    if isinstance(statement, Wait):
        return statement, Allocate((), ())
    if isinstance(statement, Allocate):
        for k, inner in enumerate(statement.body):
            if not isinstance(inner, Bind):
                wait, rest = _leading_wait(inner)
                return wait, replace(statement, body=(*statement.body[:k], rest, *statement.body[k + 1 :]))
    return None, statement

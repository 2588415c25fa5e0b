"""What is worked out once for a kernel: the statements that matter, and where its scalars come from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from plait.base.sizes import Size, Symbol, symbols
from plait.loops.expr import Buffer, Expr, Holds, Index, Load, Var, subexpressions
from plait.loops.ir import (
    Bind,
    Block,
    Commit,
    Copy,
    For,
    If,
    Issue,
    Kernel,
    Let,
    Nested,
    Statement,
    Store,
    Wait,
    While,
    expressions,
    walk,
    windows,
    written,
)
from plait.pipeline.verifier.footprints import Access, accesses, own_accesses
from plait.pipeline.verifier.horizon import horizon

Name: TypeAlias = Buffer | Symbol | Var


def sizes_in(*roots: Expr) -> list[Size]:
    return [n for e in subexpressions(*roots) if isinstance(e, Index | Holds) for n in (e.base, e.stride)]


def _sources(statement: Statement) -> set[Name]:
    """What a statement itself reads."""
    found = subexpressions(*expressions(statement))
    names: set[Name] = {e.buffer if isinstance(e, Load) else e for e in found if isinstance(e, Load | Var)}
    names |= symbols(*sizes_in(*expressions(statement)), statement.stop if isinstance(statement, For) else 0)
    for window in windows(statement):
        names |= symbols(*window.starts, window.array.offset)
    return names | {window.array.buffer for window in windows(statement)[:-1]}


def _results(statement: Statement) -> tuple[Name, ...]:
    match statement:
        case Let(name) | Bind(name):
            return (name,)
    return written(statement)


def is_scalar(statement: Statement) -> bool:
    """Whether it computes one number."""
    match statement:
        case Store(index=value) | Let(value=value) | Bind(value=value):
            return value.lanes == 1
        case Copy(target=target):
            return math.prod(target.shape) == 1
    return False


def _closure(start: Iterable[Name], edges: list[tuple[set[Name], set[Name]]]) -> set[Name]:
    reached, count = set(start), -1
    while count != len(reached):
        count = len(reached)
        for before, after in edges:
            if not before.isdisjoint(reached):
                reached |= after
    return reached


class Outline:
    """Statements are looked up by `id`, since comparing them would walk their bodies."""

    def __init__(self, kernel: Kernel, by_hand: bool) -> None:
        self.by_hand = by_hand
        statements = list(walk(kernel.body))
        sources = {id(s): _sources(s) for s in statements}
        issued = [inner for s in statements if isinstance(s, Issue) for inner in walk(s.body)]
        changed = {buffer for s in statements for buffer in written(s)}
        self.watched = changed & {name for s in issued for name in (*sources[id(s)], *written(s))}
        """The buffers that can race: an operation touches them, and something writes them."""

        self.followed: list[Statement] = []
        """The statements that a run goes into. Others are seen whole, by their accesses."""
        self.accesses: dict[int, list[Access]] = {}
        self.asynchronous: set[int] = set()
        self._survey(kernel.body, sources)
        self.is_followed = set(map(id, self.followed))

        flows = [(sources[id(s)], set(_results(s))) for s in statements]
        self.from_data = _closure(kernel.buffers, flows)
        backward = [(set(_results(s)), sources[id(s)]) for s in self.followed if is_scalar(s)]
        self.loops = [s for s in self.followed if isinstance(s, For)]
        self.counting = _closure(symbols(*[loop.stop for loop in self.loops]), backward)
        """What trip counts are computed from."""
        tests = [name for s in self.followed if isinstance(s, If | While) for name in sources[id(s)]]
        addresses = [symbol for each in self.accesses.values() for a in each for symbol in a.free]
        self.needed = _closure([*self.counting, *tests, *addresses], backward)
        """The scalars that a run computes."""
        self.clobbers = {
            id(s): {name for inner in walk((s,)) for name in _results(inner)} & self.needed
            for s in statements
            if id(s) in self.accesses
        }
        self.matters = {
            id(s)
            for s in statements
            if id(s) in self.accesses
            and (
                id(s) in self.asynchronous
                or self.clobbers[id(s)]
                or any(self.accesses.get(id(inner)) for inner in walk((s,)))
            )
        }
        self.steering = symbols(*self.control())
        """The symbols on which it depends what runs."""
        self.placing = symbols(*[access.index for each in self.accesses.values() for access in each])
        """Those on which it depends what is touched, edges aside."""
        self.horizon = horizon(self, statements)

    def _survey(self, block: Block, sources: dict[int, set[Name]]) -> None:
        for statement in block:
            inside = list(walk((statement,)))
            if any(isinstance(s, Issue | Commit | Wait) for s in inside):
                self.asynchronous.add(id(statement))
            elif isinstance(statement, For | While):
                touches = any(self.watched & {*sources[id(s)], *written(s)} for s in inside)
                if not (touches and any(isinstance(s, Bind) for s in inside)):
                    self._keep(statement, accesses(statement) if touches else iter(()))
                    continue
            self.followed.append(statement)
            self._keep(statement, own_accesses(statement))
            if isinstance(statement, Nested):
                self._survey(
                    statement.body + (statement.otherwise if isinstance(statement, If) else ()), sources
                )

    def _keep(self, statement: Statement, found: Iterator[Access]) -> None:
        self.accesses[id(statement)] = [access for access in found if access.buffer in self.watched]

    def deciding(self) -> list[Statement]:
        """What decides which asynchronous statements run, and the scalars that these may use."""
        return [
            s for s in self.followed if id(s) in self.asynchronous or (is_scalar(s) and self.clobbers[id(s)])
        ]

    def control(self) -> list[Size]:
        """The sizes in those statements."""
        found: list[Size] = []
        for statement in self.deciding():
            found += sizes_in(*expressions(statement))
            found += [statement.stop] if isinstance(statement, For) else []
        return found

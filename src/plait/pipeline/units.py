"""A pipelined loop's body as a list of units: the statements that move as a whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from plait.base.dtypes import BOOL
from plait.base.errors import ScheduleError
from plait.base.source import Line
from plait.loops.expr import Buffer, Holds
from plait.loops.ir import (
    Allocate,
    Array,
    Bind,
    Block,
    Commit,
    Copy,
    For,
    If,
    Issue,
    Let,
    Staged,
    Statement,
    Wait,
    allocate,
    allocated,
    walk,
    written,
)
from plait.loops.substitute import relocate
from plait.pipeline.accesses import Access, accesses, buffers_used

MOST_STAGES = 64

QUEUES = Buffer("the queues", BOOL, "shared")
"""Written by hand-written primitives and read by whatever these protect, which keeps them all in order."""


@dataclass(frozen=True, eq=False)
class Unit:
    """One without a `stage` is placed by the transform, and is never asynchronous."""

    body: Block
    accesses: tuple[Access, ...]
    line: Line | None
    stage: int | None = None
    order: int = 0


class Parts(NamedTuple):
    """A pipelined loop, and the rings that live through it."""

    rings: tuple[Buffer, ...]
    prologue: Block
    body: Block
    epilogue: Block

    def joined(self) -> Block:
        return allocate(self.rings, (*self.prologue, *self.body, *self.epilogue))


def is_primitive(statement: Statement) -> bool:
    return isinstance(statement, Issue | Commit | Wait)


def issued_buffers(block: Block) -> list[Buffer]:
    """Those that the block's asynchronous operations touch."""
    return list(dict.fromkeys(b for s in walk(block) if isinstance(s, Issue) for b in buffers_used(s.body)))


def copy_of(value: Buffer, line: Line | None) -> tuple[Buffer, Copy]:
    assert isinstance(value.size, int)
    kept = replace(value, name=f"{value.name}_kept")
    source, target = (Array.packed(buffer, (value.size,)).whole for buffer in (value, kept))
    return kept, Copy(source, target, line=line)


class Body:
    """`locals` are the buffers that each iteration has for itself.

    `guarded` are the arrays that hand-written operations touch, anywhere in the kernel. `finish`
    pipelines the loops inside a block, and `split` one inner loop; each is told if its stage is asynchronous.
    """

    def __init__(
        self,
        loop: For,
        guarded: Set[Buffer],
        finish: Callable[[Block, bool], Block],
        split: Callable[[For, bool], Parts],
    ) -> None:
        assert loop.pipeline is not None
        self.guarded, self.finish, self.split = guarded, finish, split
        self.queues = loop.pipeline.async_stages
        self.locals: list[Buffer] = []
        self.captured: set[Buffer] = set()  # by hand-written operations in the body
        self.units: list[Unit] = []
        self.orders: dict[int, Line | None] = {}
        for statement in self.flatten(loop.body):
            if isinstance(statement, Staged):
                self.add_staged(statement)
            else:
                self.add((statement,), None, None, 0)
        stages = {unit.stage for unit in self.units if unit.stage is not None}
        self.staged = bool(stages)
        self.last_stage = max({loop.pipeline.versions - 1, *stages})
        if self.last_stage >= MOST_STAGES:
            raise ScheduleError(
                f"a loop has at most {MOST_STAGES} stages, not {self.last_stage + 1}", loop.line
            )
        known = stages or ({0} if self.last_stage else set())
        if unknown := sorted(set(self.queues) - known):
            raise ScheduleError(
                f"async_stages names queue {unknown[0]}, but no statement of the loop is in that stage",
                loop.line,
                f"Its stages are {sorted(known)}." if known else "Wrap its statements in pl.stage.",
            )

    def flatten(self, block: Block) -> Iterator[Statement]:
        for place, statement in enumerate(block):
            if isinstance(statement, Let | Bind):  # what sees it cannot move away from it
                yield Allocate((), block[place:], statement.line)
                return
            if isinstance(statement, Allocate) and statement.buffers:
                self.locals += statement.buffers
                yield from self.flatten(statement.body)
            elif isinstance(statement, If) and _guards_stages(statement):
                for inner in self.flatten(statement.body):
                    if isinstance(inner, Staged):
                        yield replace(inner, body=(replace(statement, body=inner.body),))
                    else:
                        yield replace(statement, body=(inner,))
            else:
                yield statement

    def touched(self, block: Block) -> list[Access]:
        found = accesses(block)
        primitives = [s for s in walk(block) if is_primitive(s)]
        found += [Access(QUEUES, False, a.line) for a in found if a.buffer in self.guarded][:1]
        return found + [Access(QUEUES, True, s.line) for s in primitives[:1]]

    def add(self, block: Block, line: Line | None, stage: int | None, order: int) -> None:
        line = line or next((s.line for s in walk(block) if s.line), None)
        # An operation may outlive its tick, so it gets the values of other statements in memory of its own.
        made = {buffer for s in walk(block) for buffer in written(s)}
        for value in issued_buffers(block):
            if value.memory == "local" and value in self.locals and value not in made:
                kept, copy = copy_of(value, line)
                block = (Allocate((kept,), (copy, *relocate(block, {value: (kept, 0)})), line),)
        self.captured.update(issued_buffers(block))
        body = self.finish(block, stage in self.queues)
        self.units.append(Unit(body, tuple(self.touched(block)), line, stage, order))

    def add_staged(self, staged: Staged) -> None:
        stages, orders = staged.stage, self.claim_orders(staged)
        if min(stages) < 0:
            raise ScheduleError(f"a stage cannot be negative, but this is {min(stages)}", staged.line)
        primitive = next(filter(is_primitive, walk(staged.body)), None)
        if primitive is not None and not set(stages).isdisjoint(self.queues):
            raise ScheduleError(
                "an asynchronous stage cannot issue, commit or wait by hand",
                primitive.line,
                "Take the stage out of async_stages, or leave the primitives to it.",
            )
        if len(orders) == 1:
            self.add(staged.body, staged.line, stages[0], orders[0])
        else:
            self.add_nested(staged, list(zip(stages * (3 // len(stages)), orders, strict=True)))

    def claim_orders(self, staged: Staged) -> tuple[int, ...]:
        count = max(len(staged.stage), len(staged.order or ()))
        orders = staged.order or tuple(range(len(self.orders), len(self.orders) + count))
        if len(staged.stage) not in (1, count) or count not in (1, 3) or len(orders) != count:
            raise ScheduleError(
                "a stage and its order are one number each, or three for a pipelined inner loop", staged.line
            )
        for order in orders:
            if order in self.orders:
                other = self.orders[order]
                raise ScheduleError(
                    f"order {order} is repeated"
                    + (f": it is also that of\n  {other.quote()}" if other else ""),
                    staged.line,
                    "Give every statement an order of its own. One without counts its place as written.",
                )
            self.orders[order] = staged.line
        return orders

    def add_nested(self, staged: Staged, places: list[tuple[int, int]]) -> None:
        """The prologue, body and epilogue of the inner pipeline become three units."""
        statements = list(self.flatten(staged.body))
        inner = [(k, found) for k, s in enumerate(statements) if (found := _pipelined_loop(s))]
        if len(inner) != 1:
            raise ScheduleError(
                f"three numbers are for a stage that holds one pipelined loop, but this holds {len(inner)}",
                staged.line,
                "Give it one number, or give its loop stages.",
            )
        if places != sorted(places):
            raise ScheduleError(
                "the inner loop's prologue, body and epilogue must run in that order", staged.line,
                "The stages may not fall, nor the orders within one stage.",
            )  # fmt: skip
        ((place, (scalars, loop)),) = inner
        first: list[Statement] = []
        for statement in statements[:place]:
            # The first value of a carried one is not needed before the body, and may not exist earlier.
            if not first and all(buffer.memory == "local" for buffer in buffers_used((statement,))):
                self.add((statement,), None, None, 0)
            else:
                first.append(statement)
        issued = any(stage in self.queues for stage, _ in places)
        parts = self.split(loop, issued)
        self.locals += parts.rings
        self.captured.update(issued_buffers(staged.body))
        by_hand = [access for access in self.touched(loop.body) if access.buffer is QUEUES]
        around = (tuple(first), ()), ((), ()), ((), tuple(statements[place + 1 :]))
        unfinished: list[Access] = []  # what an earlier part issued goes on during the later ones
        for part, (before, after), (stage, order) in zip(parts[1:], around, places, strict=True):
            whole = (Allocate((), (*scalars, *part)),) if scalars and part else part
            touched = (*self.touched((*before, *after)), *accesses(whole), *unfinished, *by_hand)
            body = (*self.finish(before, issued), *whole, *self.finish(after, issued))
            self.units.append(Unit(body, touched, staged.line, stage, order))
            reached = issued_buffers(part)
            unfinished += [access for access in accesses(whole) if access.buffer in reached]

    def restage(self, unit: Unit, stage: int, order: int) -> None:
        self.units[self.units.index(unit)] = replace(unit, stage=stage, order=order)


def _guards_stages(branch: If) -> bool:
    """Whether it is a test of indices around stages, which each of them can make for itself."""
    inside = allocated(branch.body)[1]
    stages = any(isinstance(s, Staged) or (isinstance(s, If) and _guards_stages(s)) for s in inside)
    return stages and isinstance(branch.condition, Holds) and not branch.otherwise


def _pipelined_loop(statement: Statement) -> tuple[Block, For] | None:
    """The loop that the statement is, and the scalars that are bound for it."""
    match statement:
        case For() if statement.pipeline is not None:
            return (), statement
        case Allocate((), (*scalars, last)) if all(isinstance(s, Let | Bind) for s in scalars):
            inner = _pipelined_loop(last)
            return inner and ((*scalars, *inner[0]), inner[1])
    return None

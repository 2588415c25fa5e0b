"""The pipelining transform: from an annotated loop to a prologue, a body and an epilogue.

With `S` the highest stage, a statement of stage `s` runs iteration `t - s` at tick `t`. Wherever it is
written out, a `Bind` gives the loop's own symbol that value, so all its instances are the same statement.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from itertools import count, groupby

from plait.base import sizes
from plait.base.errors import ScheduleError
from plait.base.sizes import Size, Symbol, maximum, minimum
from plait.loops.expr import Buffer, Index, index
from plait.loops.ir import (
    Allocate,
    Bind,
    Block,
    Commit,
    For,
    Issue,
    Kernel,
    Let,
    Redirect,
    Staged,
    Statement,
    Wait,
    allocate,
    map_blocks,
    state_parts,
    walk,
)
from plait.loops.passes.bound import guarded
from plait.loops.substitute import live, relocate, substitute
from plait.pipeline.placement import place, stage_loads
from plait.pipeline.rings import Ring, count_versions
from plait.pipeline.units import Body, Parts, Unit, is_primitive, issued_buffers
from plait.pipeline.waits import Group, Need, Site, Ticks

_MOST_PEELED = 8  # ticks of a prologue or an epilogue that are written out


def transform_pipelines(kernel: Kernel) -> Kernel:
    in_flight = {buffer for buffer in issued_buffers(kernel.body) if buffer.memory not in ("input", "local")}
    queues = {s.queue for s in walk(kernel.body) if isinstance(s, Issue)}
    return replace(kernel, body=_Transform(in_flight, queues).block(kernel.body, False))


def inline_iterations(kernel: Kernel) -> Kernel:
    """The kernel with sizes in the place of the symbols that are bound to them."""

    def visit(block: Block) -> Block:
        result: list[Statement] = []
        for position, statement in enumerate(block):
            match statement:
                case Bind(symbol, Index(base=value)):
                    return (*result, *visit(substitute(block[position + 1 :], {symbol: value})))
                case Allocate((), (Bind(_, Index()), *_) as body):
                    inner = visit(body)
                    result += (Allocate((), inner),) if any(map(_binds, inner)) else inner
                case _:
                    result += live(map_blocks(statement, visit))
        return tuple(result)

    return replace(kernel, body=visit(kernel.body))


def _binds(statement: Statement) -> bool:
    return isinstance(statement, Let | Bind | Redirect)


class _Transform:
    """`by_hand` are the buffers that hand-written asynchronous operations touch, and `busy` the queues
    of those operations and of the stages around the present loop.

    What is `issued` already runs on an engine, where a pipeline cannot have queues of its own.
    """

    def __init__(self, by_hand: Set[Buffer], busy: Set[int]) -> None:
        self.by_hand, self.busy = by_hand, busy

    def block(self, block: Block, issued: bool) -> Block:
        return tuple(new for old in block for new in self.statement(old, issued))

    def statement(self, statement: Statement, issued: bool) -> Block:
        match statement:
            case For() if statement.pipeline is not None:
                return self.loop(statement, issued, in_parts=False).joined()
            case Staged(line=line):
                raise ScheduleError("a stage must be directly in the body of its loop", line)
        return (map_blocks(statement, lambda body: self.block(body, issued or isinstance(statement, Issue))),)

    def loop(self, loop: For, issued: bool, *, in_parts: bool) -> Parts:
        assert loop.pipeline is not None
        inside = _Transform(self.by_hand, {*self.busy, *loop.pipeline.async_stages})
        body = Body(
            loop,
            self.by_hand,
            lambda block, inner: inside.block(block, issued or inner),
            lambda inner_loop, inner: inside.loop(inner_loop, issued or inner, in_parts=True),
        )
        first_queue = 0
        if not body.staged:
            if not body.last_stage or not stage_loads(body, loop.var):
                plain = allocate(body.locals, tuple(s for unit in body.units for s in unit.body))
                return Parts((), (), live(replace(loop, body=plain, pipeline=None)), ())
            # On a shared queue, these loads and other work would wait for each other.
            taken = {s.queue for unit in body.units for s in walk(unit.body) if isinstance(s, Commit)}
            taken |= self.busy
            body.queues, first_queue = (0,), next(queue for queue in count() if queue not in taken)
        if issued:
            body.queues = ()
        # Writing out the epilogue of `stages=n` would copy all of the body, only to count its waits down.
        rolled = body.last_stage > _MOST_PEELED or (loop.pipeline.versions > 1 and not in_parts)
        return _Writer(loop, body, rolled, first_queue).parts()


class _Writer:
    def __init__(self, loop: For, body: Body, rolled: bool, first_queue: int) -> None:
        self.loop, self.last, self.first_queue = loop, body.last_stage, first_queue
        body.units = [unit for unit in body.units if unit.body or unit.accesses]
        self.placement = place(body, loop)
        trips = max(loop.stop, 0) if isinstance(loop.stop, int) else None
        self.ticks = Ticks(self.placement, body.queues, self.last, trips, rolled)
        self.rings: dict[Buffer, Ring] = {}
        self.scratch: dict[Unit | None, list[Buffer]] = {}  # of one asynchronous unit, or of a tick
        parts = state_parts(tuple(s for unit in body.units for s in unit.body))
        needs = [need for b in body.locals for need in self.keep(b, parts.get(b, (b,)), body)]
        self.waits = self.ticks.plan(needs)
        self.bodies = {unit: self.with_rings(unit) for unit in body.units}

    def keep(self, buffer: Buffer, alike: tuple[Buffer, ...], body: Body) -> list[Need]:
        """Find a place for one of an iteration's buffers."""
        users: dict[Unit, bool] = {}
        for unit in body.units:
            if writes := [access.writes for access in unit.accesses if access.buffer in alike]:
                users[unit] = any(writes)
        issued = [unit for unit in users if unit in self.ticks.group_of]
        if len(set(map(self.placement.stage, users))) <= 1 and (not issued or len(users) == 1):
            self.scratch.setdefault(issued[0] if issued else None, []).append(buffer)
            return []
        if buffer in body.captured:
            raise ScheduleError(
                "an async_scope uses a value or a scratch buffer of another stage",
                next((s.line for unit in users for s in walk(unit.body) if is_primitive(s)), self.loop.line),
                "Put both in one stage, or allocate the buffer outside the loop.",
            )
        versions, needs = count_versions(users, self.ticks)
        if isinstance(limit := self.loop.var.limit, int):
            versions = max(min(versions, limit), 1)
        self.rings[buffer] = Ring.of(buffer, versions, self.loop.var, sum(users.values()))
        return needs

    def with_rings(self, unit: Unit) -> Block:
        def recount(block: Block) -> Block:
            return tuple(
                replace(s, slots=tuple(map(self.outer_slot, s.slots)))
                if isinstance(s, Commit)
                else map_blocks(s, recount)
                for s in block
            )

        places = {tile: (ring, ring.offset) for tile, ring in self.rings.items()}
        block = relocate(recount(unit.body), places)
        if any(map(_binds, block)):
            block = (Allocate((), block, unit.line),)
        if group := self.ticks.group_of.get(unit):
            return (Issue(self.queue(group), allocate(self.scratch.get(unit, ()), block), unit.line),)
        return block

    def outer_slot(self, slot: tuple[Buffer, Size]) -> tuple[Buffer, Size]:
        """An inner pipeline's version, counted through all the copies that its ring now has."""
        inner, version = slot
        if isinstance(inner, Ring) and inner in self.rings:
            return inner, self.rings[inner].version * inner.versions + version
        return slot

    def parts(self) -> Parts:
        loop, last, var = self.loop, self.last, self.loop.var
        if self.ticks.rolled:
            early, late = Symbol(f"{var}p", 0, last), Symbol(f"{var}t", 0, var.limit)

            def exists(iteration: Size) -> list[Size]:
                return [iteration, loop.stop - 1 - iteration]

            filling = self.tick(("prologue", 0), early.size, range(last), exists)
            prologue = live(For(early, last, "serial", filling, loop.line))
            steady = self.tick(
                ("body", 0), late.size + last, range(last + 1), lambda i: [] if i == late.size else exists(i)
            )
            stop, epilogue = loop.stop, []
        else:
            trips = maximum(loop.stop, 0)
            late = Symbol(f"{var}t", 0, None if var.limit is None else maximum(var.limit - last, 0))
            prologue = tuple(
                s
                for t in range(last)
                for s in guarded(self.tick(("prologue", t), t, range(t + 1), lambda i: []), [trips - 1 - t])
            )
            steady = self.tick(("body", 0), late.size + last, range(last + 1), lambda i: [])
            stop = loop.stop - last
            epilogue = [
                s
                for t in range(last)
                for s in self.tick(("epilogue", t), trips + t, range(t + 1, last + 1), lambda i: [i])
            ]
        body = live(For(late, stop, loop.kind, steady, loop.line))
        return Parts(tuple(self.rings.values()), prologue, body, (*epilogue, *self.wait(("end", 0), None)))

    def tick(self, site: Site, tick: Size, stages: range, tests: Callable[[Size], list[Size]]) -> Block:
        """`tests` of an iteration are what is negative if it does not exist."""

        def stage(event: Unit | Group) -> int:
            return event.queue if isinstance(event, Group) else self.placement.stage(event)

        result: list[Statement] = []
        events = [event for event in self.ticks.events if stage(event) in stages]
        for (number, commits), run in groupby(events, lambda e: (stage(e), isinstance(e, Group))):
            iteration = tick - number
            present = tests(iteration)
            statements: list[Statement] = [] if commits else [Bind(self.loop.var, index(iteration))]
            for event in run:
                if isinstance(event, Group):
                    statements.append(self.commit(event, iteration, present if self.ticks.rolled else []))
                else:
                    statements += (*self.wait(site, event), *self.bodies[event])
            block = tuple(statements) if commits else (Allocate((), tuple(statements)),)
            result += block if commits and self.ticks.rolled else guarded(block, present)
        used = {a.buffer for event in events if isinstance(event, Unit) for a in event.accesses}
        scratch = [buffer for buffer in self.scratch.get(None, ()) if buffer in used]
        return allocate(scratch, tuple(result)) if result else ()

    def queue(self, group: Group) -> int:
        return group.queue + self.first_queue

    def name(self, group: Group) -> str:
        return f"{self.loop.var}.{group.queue}.{group.number}"

    def commit(self, group: Group, iteration: Size, tests: list[Size]) -> Commit:
        filled = {access.buffer for unit in group.units for access in unit.accesses if access.writes}
        rings = [ring for tile, ring in self.rings.items() if tile in filled]
        size = sum((ring.tile.size or 0) * ring.dtype.itemsize for ring in rings)
        size *= sizes.product(minimum(maximum(test + 1, 0), 1) for test in tests)
        slots = tuple((ring, iteration % ring.versions) for ring in rings)
        return Commit(self.queue(group), self.name(group), slots, size, group.units[-1].line)

    def wait(self, site: Site, unit: Unit | None) -> Iterator[Wait]:
        issuer = self.ticks.group_of.get(unit) if unit else None
        for group, in_flight in self.waits.get((site, unit), {}).values():
            engine = self.queue(issuer) if issuer else None
            yield Wait(self.queue(group), in_flight, engine, self.name(group), (unit or self.loop).line)

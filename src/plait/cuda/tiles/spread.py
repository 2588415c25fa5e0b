"""Writes a sweep as what one thread does: a loop over its registers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from plait.base import sizes
from plait.base.dtypes import F32, F64
from plait.base.sizes import Shape, Size, Symbol, dense_strides, dot
from plait.cuda.collectives import all_reduce
from plait.cuda.ir import Parallel, thread_symbol
from plait.cuda.target import WIDEST_ACCESS
from plait.cuda.tiles.assign import Assignment
from plait.cuda.tiles.layouts import Layout, runs
from plait.cuda.tiles.sweeps import Sweep
from plait.graph.reductions import REDUCTIONS, SHORT_CHAIN
from plait.loops.expr import Buffer, Const, Expr, Holds, Index, Load, Prim, holds, index, load, rewrite
from plait.loops.ir import Accumulate, AtomicAdd, Block, If, Statement, Store, allocate, map_expressions
from plait.loops.nests import repeat
from plait.loops.passes.vectorize import widened
from plait.loops.substitute import all_hold, both, fold, live


class Spreader:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment, self.tiles, self.threads = assignment, assignment.tiles, assignment.threads
        self.thread = thread_symbol(self.threads).size
        self.homes: dict[Buffer, Buffer] = {}

    def home(self, buffer: Buffer) -> Buffer:
        """What a buffer of the tile program becomes."""
        if buffer.memory != "local":
            return buffer
        if buffer not in self.homes:
            layout = self.tiles.get(buffer)
            self.homes[buffer] = (
                replace(buffer, memory="shared", padded=False)
                if layout is None
                else Buffer(buffer.name, buffer.dtype, "local", layout.registers)
            )
        return self.homes[buffer]

    def inside(self, point: Shape, shape: Shape) -> Expr:
        return all_hold(extent - 1 - at for at, extent in zip(point, shape, strict=True))

    def converted(self, buffer: Buffer) -> tuple[Buffer, Block]:
        """A shared copy of a tile that is in registers, and the statements that fill it."""
        layout, shape = self.tiles[buffer], self.assignment.shapes[buffer]
        copy = Buffer(f"{buffer.name}_shared", buffer.dtype, "shared", buffer.size)

        def write(coordinates: Shape) -> Store:
            point = layout.point(len(shape), self.thread, coordinates)
            value = load(self.home(buffer), index(layout.register(coordinates)))
            return Store(copy, index(dot(point, dense_strides(shape))), value, self.inside(point, shape))

        return copy, self.stores(layout, write, len(shape) - 1, owned=True)

    def stores(self, layout: Layout, write: Callable[[Shape], Store], axis: int | None, owned: bool) -> Block:
        """A store for each register, in vectors along `axis`. If `owned`, one thread makes it for all."""
        vector = next((k for k, digit in enumerate(layout.digits) if digit.step == (axis, 1)), None)
        if vector is not None and layout.digits[vector].extent > WIDEST_ACCESS:
            vector = None

        def body(coordinates: Shape) -> Block:
            store = write(coordinates)
            return live(store if vector is None else widened(store, layout.variable(vector)))

        block = layout.each(body, vector)
        return (Parallel((), live(If(all_hold(layout.ownership(self.thread) * owned), block))),)

    def sweep(self, sweep: Sweep) -> tuple[list[Buffer], Block]:
        """The shared copies that it needs, and its statements."""
        copies: dict[Buffer, Buffer] = {}
        before: list[Statement] = []
        for read in sweep.reads:
            held = read.buffer in self.tiles and read.buffer not in copies
            if held and self.assignment.serving(sweep, read.buffer, read.args[0]) is None:
                copies[read.buffer], statements = self.converted(read.buffer)
                before += statements
        return list(copies.values()), (*before, *_Sweeper(self, sweep, copies).statements())


class _Sweeper:
    def __init__(self, spreader: Spreader, sweep: Sweep, copies: dict[Buffer, Buffer]) -> None:
        self.spreader, self.sweep, self.copies = spreader, sweep, copies
        self.assignment, self.layout = spreader.assignment, spreader.assignment.layouts[sweep]

    def at(self, coordinates: Shape) -> tuple[Callable[[Expr], Expr], Expr]:
        """What turns the sweep's expressions into those for one register, and whether it runs there."""
        spreader, sweep = self.spreader, self.sweep
        point = self.layout.point(len(sweep.shape), spreader.thread, coordinates)
        inside = spreader.inside(point, sweep.shape)
        values: dict[Symbol, Size] = dict(zip(sweep.loops, point, strict=True))
        done: dict[Expr, Expr] = {}
        for read in sweep.reads:
            if register := self.assignment.serving(sweep, read.buffer, read.args[0]):
                done[read] = load(spreader.home(read.buffer), index(register(coordinates)))

        def rule(expr: Expr) -> Expr:
            match expr:
                case Index(base=base):
                    return index(sizes.substitute(base, values))
                case Holds(base=base):
                    return holds(sizes.substitute(base, values))
                case Load(buffer=buffer, args=(at, *mask)):
                    source = self.copies.get(buffer) or spreader.home(buffer)
                    return fold(load(source, at, both(mask[0] if mask else None, inside)))
            return fold(expr)

        inside = both(inside, rewrite(sweep.condition, rule, done))  # it guards the statement's loads too
        return lambda expr: rewrite(expr, rule, done), inside

    def statements(self) -> Block:
        statement = self.sweep.statement
        if isinstance(statement, Store):
            return self.store(statement)
        if isinstance(statement, Accumulate):
            return self.reduce(statement)
        if not isinstance(statement, AtomicAdd):
            return (map_expressions(statement, self.at(())[0]),)

        def add(coordinates: Shape) -> Block:
            spell, inside = self.at(coordinates)
            return live(If(inside, (map_expressions(statement, spell),)))

        owner = all_hold(self.layout.ownership(self.spreader.thread))
        return (Parallel((), live(If(owner, self.layout.each(add)))),)

    def store(self, store: Store) -> Block:
        spreader, sweep = self.spreader, self.sweep
        target, register = (
            spreader.home(store.buffer),
            self.assignment.serving(sweep, store.buffer, store.index),
        )
        assert (register is not None) == (target.memory == "local")

        def write(coordinates: Shape) -> Store:
            spell, inside = self.at(coordinates)
            if register is not None:  # one without an element may as well be written
                condition = spell(sweep.condition)
                return Store(target, index(register(coordinates)), spell(store.value), condition, store.line)
            return Store(target, spell(store.index), spell(store.value), inside, store.line)

        accesses = [(store.buffer, store.index), *[(read.buffer, read.args[0]) for read in sweep.reads]]
        strides = [
            sweep.strides(at)
            for buffer, at in accesses
            if buffer not in spreader.tiles or buffer in self.copies
        ]
        axis = next((each.index(1) for each in strides if 1 in each and not sweep.ordered), None)
        return spreader.stores(self.layout, write, axis, owned=register is None)

    def reduce(self, statement: Accumulate) -> Block:
        """The state is neutral so far. Each thread folds its own elements, and then they fold together."""
        spreader, sweep, layout = self.spreader, self.sweep, self.layout
        register = self.assignment.serving(sweep, statement.buffers[0], statement.index)
        access = self.assignment.access(sweep, statement.buffers[0], statement.index)
        assert register is not None and access is not None
        results = buffers = tuple(map(spreader.home, statement.buffers))
        count, combine, values = results[0].size or 0, statement.fold, statement.values
        start: Block = ()
        end: Block = ()
        chain = math.prod(extent for extent, step in layout.digits if access.moved(step) is None)
        match values:
            case (Prim(name="cast", args=(value,)),) if combine.name == "sum" and chain <= SHORT_CHAIN:
                if values[0].dtype == F64 and value.dtype.itemsize <= 4 and value.dtype.kind not in "biu":
                    # A short chain and then a tree lose no more than the rules allow a sum in float32.
                    combine, values = REDUCTIONS["sum"].fold(F32, long=False), (value.cast(F32),)
                    (own,) = buffers = (replace(results[0], dtype=F32),)
                    start = repeat("state", count, lambda k: [Store(own, index(k), combine.neutral[0])])
                    end = repeat(
                        "state", count, lambda k: [Store(results[0], index(k), load(own, index(k)).cast(F64))]
                    )

        def add(coordinates: Shape) -> Block:
            spell, inside = self.at(coordinates)
            at, state = index(register(coordinates)), tuple(map(spell, values))
            return live(Accumulate(combine, buffers, at, state, inside, statement.line))

        assert isinstance(sweep.condition, Const)
        crossing = [step if access.moved(step) is None else None for step in layout.bits]
        digits = [(1 << first, 1 << bits) for first, bits, _ in runs(crossing)]
        folded = all_reduce(combine, buffers, count, digits, spreader.threads)
        return allocate(buffers * bool(start), (*start, *layout.each(add), *folded, *end))

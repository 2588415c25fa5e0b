"""From the tile IR to the loop IR, in which copies, products and asynchronous statements are still whole."""

from __future__ import annotations

from collections.abc import Sequence

from plait.base.dtypes import BOOL
from plait.base.sizes import minimum
from plait.graph.ir import Concat, Node
from plait.loops import ir as loops
from plait.loops.expr import Buffer, const, index, load
from plait.loops.ir import Array, Block, Kind
from plait.loops.substitute import live
from plait.runtime.targets import Machine
from plait.tiles import ir
from plait.tiles.accesses import Accesses
from plait.tiles.demand import used_extents
from plait.tiles.frame import Context
from plait.tiles.values import Facts, is_staged

_GRID: tuple[Kind, ...] = ("block.x", "block.y", "block.z")


def lower_tiles(kernel: ir.TileKernel, target: Machine, *, in_place: bool) -> loops.Kernel:
    """Without `in_place`, every load and store is a `Copy` and every product is whole, as they were written.

    With it, interior tiles are read and written where they lie, and ragged products are cut short.
    """
    facts = Facts(kernel.body)
    context = Context(facts, target, used_extents(kernel.body) if in_place else {})
    lowering = _Lowering(context, kernel.body, in_place and not facts.asynchronous)
    body = lowering.finish()
    for axis, var in reversed(list(enumerate(kernel.ids))):
        body = live(loops.For(var, var.limit or 0, _GRID[min(axis, 2)], body))
    return loops.Kernel(tuple(array.buffer for array in kernel.arrays), kernel.sizes, body, kernel.grid)


class _Lowering(Accesses):
    def __init__(self, context: Context, region: ir.Region, in_place: bool, issued: bool = False) -> None:
        super().__init__(context, region, in_place, issued)
        self.region = region

    def inner(self, region: ir.Region, in_place: bool = True) -> _Lowering:
        return _Lowering(self.context, region, self.in_place and in_place, self.issued)

    def run(self, steps: Sequence[ir.Step]) -> None:
        for step in steps:
            if self.facts.asynchronous:
                self.owned.clear()  # an operation in flight may still read a value that is dead here
            self.step(step)
            self.position += 1

    def finish(self, arrays: Sequence[Array] = ()) -> Block:
        """The region's code, which leaves its results in `arrays`."""
        moves = list(zip(self.region.results, arrays, strict=True))
        self.wish(moves)
        self.run(self.region.steps)
        self.deliver(moves)
        return self.block()

    def wish(self, moves: Sequence[tuple[Node, Array]]) -> None:
        self.wishes.update(moves)
        for step in reversed(self.steps):
            if isinstance(step, ir.Dot) and step.acc is not None and step.result in self.wishes:
                self.wishes.setdefault(step.acc, self.wishes[step.result])

    def step(self, step: ir.Step) -> None:
        if isinstance(step, Node | ir.Arange):
            if isinstance(step, Node) and self.facts.users[step] and step not in self.facts.free:
                if isinstance(step.op, Concat) and not self.fuses_well(step, step.op.axis):
                    self.join(step, step.op.axis)
                else:
                    self.pending[step] = None
            return
        if isinstance(step, ir.Store) and (step in self.done or self.store_in_place(step)):
            return
        self.need(ir.uses(step))
        match step:
            case ir.Load():
                self.load(step)
            case ir.Store():
                self.store(step)
            case ir.Gather():
                self.gather(step)
            case ir.Scatter():
                self.scatter(step)
            case ir.Dot():
                self.dot(step)
            case ir.Pick():
                self.pick(step)
            case ir.Alloc(array):
                self.buffers.append(array.buffer)
            case ir.Loop():
                self.loop(step)
            case ir.While():
                self.repeat(step)
            case ir.Cond():
                self.branch(step)
            case ir.Issue():
                self.issue(step)
            case ir.Commit(token, queue, group, line):
                self.statements.append(loops.Commit(queue, group, line=line))
                if self.facts.users[token]:
                    place = self.hold(token, self.fresh(token, "token")).array.buffer
                    self.statements.append(loops.Store(place, index(0), index(0), None, line))
            case ir.Wait(queue, in_flight, _, engine, needs, line):
                self.statements.append(loops.Wait(queue, in_flight, engine, needs, line))
            case _:
                raise AssertionError("a stage is not directly in a loop")

    # Regions

    def carry(self, step: ir.Loop | ir.While) -> list[Array]:
        """An array for each carried value, which holds the first now and the last after the loop."""
        arrays = []
        for k, (init, result) in enumerate(zip(step.inits, step.results, strict=True)):
            others = list(ir.uses(step))
            others.remove(step.inits[k])
            arrays.append(self.take(init, others, result, step.line))
            self.hold(result, arrays[-1])
        self.context.carries.update(array.buffer for array in arrays)
        return arrays

    def iteration(self, body: ir.Region, arrays: list[Array], in_place: bool = True) -> Block:
        inner = self.inner(body, in_place)
        for param, array in zip(body.params, arrays, strict=True):
            inner.hold(param, array)
        return inner.stages(arrays) if is_staged(body) else inner.finish(arrays)

    def loop(self, step: ir.Loop) -> None:
        arrays = self.carry(step)
        with self.one_statement(step.line):
            trips = self.size(step.trips)
            if ir.as_size(step.trips) is None and step.var.limit is not None:
                trips = minimum(trips, step.var.limit)
            body = self.iteration(step.body, arrays, step.pipeline is None)
            self.statements.append(loops.For(step.var, trips, "serial", body, step.line, step.pipeline))

    def repeat(self, step: ir.While) -> None:
        arrays = self.carry(step)
        flag = Buffer(f"again{next(self.context.numbers)}", BOOL, "local", 1)
        self.windows.update((param, a.whole) for param, a in zip(step.test.params, arrays, strict=True))
        test = self.inner(step.test).finish([Array.packed(flag, ())])
        again = load(flag, index(0))
        body = (*test, loops.If(again, self.iteration(step.body, arrays), (), step.line))
        start = loops.Store(flag, index(0), const(True, BOOL), None, step.line)
        self.statements.append(
            loops.Allocate((flag,), (start, loops.While(again, body, step.line)), step.line)
        )

    def branch(self, step: ir.Cond) -> None:
        predicate, arrays = self.scalar(step.predicate), []
        for result in step.results:
            arrays.append(self.fresh(result))
            self.hold(result, arrays[-1])
        arms = []
        for region in ir.regions(step):
            inner = self.inner(region)
            inner.owned.update(dict.fromkeys(array.buffer for array in arrays))
            arms.append(inner.finish(arrays))
        self.statements += live(loops.If(predicate, arms[0], arms[1], step.line))

    def issue(self, step: ir.Issue) -> None:
        """The operation must see a carried value as it is now, so it gets a copy."""
        sources = self.facts.sources(*step.body.captures)
        carried = {
            v: self.windows[v] for v in sources if self.windows[v].array.buffer in self.context.carries
        }
        for value, window in carried.items():
            self.windows[value] = self.fresh(value).whole
            self.copy(window, self.windows[value], step.line)
        body = _Lowering(self.context, step.body, in_place=False, issued=True).finish()
        self.windows.update(carried)
        self.statements.append(loops.Issue(step.queue, body, step.line))

    def stages(self, arrays: list[Array]) -> Block:
        """A body with stages. A carried value that only one of them touches is updated in place there."""
        body, sources = self.region, self.facts.sources
        moves = dict(enumerate(zip(body.results, arrays, strict=True)))
        self.wish(list(moves.values()))
        read: set[Node] = set()
        for part in body.steps:
            steps = list(ir.flatten([part]))
            first, end, self.owned = len(self.statements), self.position + len(steps), {}
            made = {value for step in steps for value in ir.defines(step)}
            own = []
            for k, param in enumerate(body.params):
                if (
                    k in moves
                    and body.results[k] in made
                    and self.last_read.get(param, -1) < end
                    and param not in read
                ):
                    self.hold(param, arrays[k])
                    own.append(moves.pop(k))
            read.update(sources(*[value for step in steps for value in ir.uses(step)]))
            self.run(steps)
            self.flush()
            self.deliver(own)
            if isinstance(part, ir.Stage):
                inside = tuple(self.statements[first:])
                self.statements[first:] = [loops.Staged(part.stage, part.order, inside, part.line)]
        self.deliver(moves.values())
        return self.block()

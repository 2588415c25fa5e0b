"""From the tile IR to the loop IR, in which copies, products and asynchronous statements are still whole."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from plait.base.dtypes import BOOL
from plait.base.sizes import Size, minimum
from plait.cpu.target import Target
from plait.graph.ir import Constant, Node
from plait.loops import ir as loops
from plait.loops.expr import Buffer, const, index, load
from plait.loops.ir import Array, Block, Copy, Kind, Window
from plait.loops.nests import redirect, when
from plait.loops.substitute import live
from plait.tiles import elements, ir
from plait.tiles.demand import used_extents
from plait.tiles.frame import Context, Frame
from plait.tiles.values import Facts, is_staged, is_zero

_GRID: tuple[Kind, ...] = ("block.x", "block.y", "block.z")
_SHORTEST_ROW = 64  # bytes. Tiles with shorter rows are faster packed, or in registers


def lower_tiles(kernel: ir.TileKernel, target: Target, *, in_place: bool) -> loops.Kernel:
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


class _Lowering(Frame):
    def __init__(self, context: Context, region: ir.Region, in_place: bool, issued: bool = False) -> None:
        super().__init__(context, region, in_place)
        self.region, self.issued = region, issued
        self.done: set[ir.Step] = set()  # stores that an earlier step has carried out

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
            case ir.Gather(result, array, indices, fill, line):
                lanes = self.context.target.vector_bytes // 4
                where, filler = [self.window(i) for i in indices], self.scalar(fill)
                target = self.hold(result, self.fresh(result))
                self.add(elements.gather(target, array, where, filler, lanes, line), step)
            case ir.Scatter(array, indices, value, add, line):
                where = [self.window(i) for i in indices]
                self.add(elements.scatter(array, where, self.window(value), add, line), step)
            case ir.Dot():
                self.dot(step)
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

    def add(self, block: Block, step: ir.Gather | ir.Scatter | ir.Store) -> None:
        self.statements.append(loops.Allocate((), block, step.line))

    # Memory

    def tile(self, array: Array, starts: Sequence[Node], like: Node) -> Window:
        shape = Array.packed(array.buffer, like.shape).whole.shape
        return Window(array, tuple(self.size(start) for start in starts), shape)

    def mask(self, step: ir.Load | ir.Store) -> Window | None:
        return None if step.mask is None else self.window(step.mask)

    def has_long_rows(self, array: Array, value: Node) -> bool:
        length = value.shape[-1] if value.shape else 0
        long = isinstance(length, int) and length * value.dtype.itemsize >= _SHORTEST_ROW
        return self.in_place and long and array.strides[-1] == 1

    def load(self, step: ir.Load) -> None:
        result, array, facts = step.result, step.array, self.facts
        mask = self.mask(step)
        later = mask is None and self.is_stable(array.buffer)  # the array will still hold the value
        if later and isinstance(step.fill.op, Constant):
            affine = self.in_place or all(ir.as_size(start) is not None for start in step.starts)
            copied = (self.in_place or self.issued) and affine and facts.only_stored(result, array)
            if copied or (self.in_place and is_zero(step.fill) and facts.only_multiplied(result)):
                self.windows[result] = self.tile(array, step.starts, result)
                self.context.fills[result] = self.scalar(step.fill)
                return
        with self.one_statement(step.line):
            source, fill = self.tile(array, step.starts, result), self.scalar(step.fill)
            if not (later and self.has_long_rows(array, result)):
                target = self.hold(result, self.fresh(result))
                self.statements.append(Copy(source, target, fill, mask, step.line))
            elif margins := source.margins:
                spare = self.fresh(result)
                self.statements += when(
                    margins, tuple, lambda: (Copy(source, spare.whole, fill, None, step.line),)
                )
                choice, place = redirect(source, margins, spare, step.line)
                self.statements += choice
                self.windows[result] = place.whole
            else:
                self.windows[result] = Array(array.buffer, result.shape, source.strides, source.offset).whole

    def store(self, step: ir.Store) -> None:
        value, mask = self.window(step.value), self.mask(step)
        with self.one_statement(step.line):
            target = self.tile(step.array, step.starts, step.value)
            if step.add:
                self.add(elements.add_tile(target, value, mask, step.line), step)
            else:
                self.statements.append(
                    Copy(value, target, self.context.fills.get(step.value), mask, step.line)
                )

    def store_in_place(self, step: ir.Store) -> bool:
        """Lets the fusion write an interior tile itself, if it can."""
        value = step.value
        if step.mask or step.add or not self.has_long_rows(step.array, value):
            return False
        self.need(step.starts)
        if value not in self.pending or self.last_read[value] > self.position:
            return False
        target = self.tile(step.array, step.starts, value)
        if margins := target.margins:
            spare = self.fresh(value)
            choice, place = redirect(target, margins, spare, step.line)
            self.statements += choice
            self.flush((value, place))
            self.statements += when(margins, tuple, lambda: (Copy(spare.whole, target, line=step.line),))
        else:
            self.flush((value, Array(step.array.buffer, value.shape, target.strides, target.offset)))
        return True

    def dot(self, step: ir.Dot) -> None:
        result, factors = step.result, (step.a, step.b)
        acc = None if step.acc is None or is_zero(step.acc) else step.acc
        if acc is not None:
            c = self.hold(result, self.take(acc, factors, result, step.line))
        else:
            c = self.stored_at_once(result) or self.hold(result, self.room(result, factors))
        a, b = map(self.window, factors)
        used: Sequence[Size] = self.context.needs.get(result, result.shape)
        rows, columns = (None if n == full else n for n, full in zip(used, result.shape, strict=True))
        self.statements.append(loops.Dot(a, b, c, acc is not None, rows, columns, step.line))

    def stored_at_once(self, result: Node) -> Window | None:
        """Where the next effect stores a product, if that is its only use and it can be computed there."""
        later = islice(self.steps, self.position + 1, None)
        store = next((step for step in later if not isinstance(step, Node)), None)
        if not isinstance(store, ir.Store) or self.facts.users[result] != [store] or store.mask or store.add:
            return None
        if not self.has_long_rows(store.array, result) or None in map(ir.as_size, store.starts):
            return None
        target = self.tile(store.array, store.starts, result)
        if target.margins_of(self.context.needs[result]):
            return None
        self.done.add(store)
        return target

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

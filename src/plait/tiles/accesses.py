"""Lowers the steps that touch arrays, and products. On a CPU most tiles need never be copied.

An interior tile is read or written where it lies, through a `Redirect`; only one at an edge goes through a
buffer. A load that only feeds products, or only a store, leaves its window to them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from plait.base.sizes import Size, dense_strides, product
from plait.cuda.target import Gpu
from plait.graph.ir import Concat, Constant, Node
from plait.loops import ir as loops
from plait.loops.expr import Expr, const
from plait.loops.ir import Array, Block, Copy, Window
from plait.loops.nests import redirect, when
from plait.tiles import elements, ir
from plait.tiles.frame import Context, Frame
from plait.tiles.values import is_zero

_SHORTEST_ROW = 64  # bytes. Tiles with shorter rows are faster packed, or in registers
_SEAM = 16  # elements


class Accesses(Frame):
    """A region is `issued` if it is, or lies in, an asynchronous operation."""

    def __init__(self, context: Context, region: ir.Region, in_place: bool, issued: bool) -> None:
        super().__init__(context, region, in_place)
        self.issued = issued
        self.done: set[ir.Step] = set()  # stores that an earlier step has carried out

    def tile(self, array: Array, starts: Sequence[Node], like: Node) -> Window:
        shape = Array.packed(array.buffer, like.shape).whole.shape
        return Window(array, tuple(self.size(start) for start in starts), shape)

    def mask_margins(self, step: ir.Load | ir.Store) -> list[Size] | None:
        """None of the tile is masked off if none of these is negative."""
        if step.mask is None:
            return []
        return self.facts.ranges.margins.get(step.mask) if self.in_place else None

    def may_stay(self, step: ir.Load | ir.Store, value: Node) -> bool:
        """Whether an interior tile is best used where it lies."""
        length = value.shape[-1] if value.shape else 0
        long = isinstance(length, int) and length * value.dtype.itemsize >= _SHORTEST_ROW
        return self.in_place and long and step.array.strides[-1] == 1 and self.mask_margins(step) is not None

    def copy_unless(
        self,
        margins: list[Size] | None,
        instead: Block,
        step: ir.Load | ir.Store,
        source: Window,
        target: Window,
        fill: Expr | None,
    ) -> None:
        """Computes the step's mask and copies under it, unless there are margins and none is negative."""
        first = len(self.statements)
        mask = None if step.mask is None else self.window(step.mask)
        self.statements.append(Copy(source, target, fill, mask, step.line))
        if margins is not None:
            self.statements[first:] = when(margins, lambda: instead, lambda: tuple(self.statements[first:]))

    def copy_tile(self, step: ir.Load | ir.Store, source: Window, target: Window, fill: Expr | None) -> None:
        plain = Copy(source, target, fill, None, step.line)
        self.copy_unless(self.mask_margins(step), (plain,), step, source, target, fill)

    def load(self, step: ir.Load) -> None:
        result, array, facts = step.result, step.array, self.facts
        later = self.is_stable(array.buffer)  # the array will still hold the value
        if later and step.mask is None and isinstance(step.fill.op, Constant):
            affine = self.in_place or all(ir.as_size(start) is not None for start in step.starts)
            copied = (self.in_place or self.issued) and affine and facts.only_stored(result, array)
            if copied or (self.in_place and is_zero(step.fill) and facts.only_multiplied(result)):
                self.windows[result] = self.tile(array, step.starts, result)
                self.context.fills[result] = self.scalar(step.fill)
                return
        with self.one_statement(step.line):
            source, fill = self.tile(array, step.starts, result), self.scalar(step.fill)
            if isinstance(self.context.target, Gpu) and 1 in source.strides[:-1] and source.strides[-1] != 1:
                # It keeps the array's order, so that it can be copied in vectors, and asynchronously.
                order = sorted(range(len(source.shape)), key=lambda axis: source.strides[axis] == 1)
                place = replace(self.fresh(result), strides=dense_strides(result.shape, order))
                self.windows[result] = place.whole
                self.copy_tile(step, source, place.whole, fill)
            elif not (later and self.may_stay(step, result)):
                self.copy_tile(step, source, self.hold(result, self.fresh(result)), fill)
            elif margins := source.margins + (self.mask_margins(step) or []):
                spare = self.fresh(result)
                self.copy_unless(margins, (), step, source, spare.whole, fill)
                choice, place = redirect(source, margins, spare, step.line)
                self.statements += choice
                self.windows[result] = place.whole
            else:
                self.windows[result] = source.as_array().whole

    def store(self, step: ir.Store) -> None:
        value = self.window(step.value)
        with self.one_statement(step.line):
            target = self.tile(step.array, step.starts, step.value)
            if step.add:
                mask = None if step.mask is None else self.window(step.mask)
                self.add(elements.add_tile(target, value, mask, step.line), step)
            else:
                self.copy_tile(step, value, target, self.context.fills.get(step.value))

    def store_in_place(self, step: ir.Store) -> bool:
        """Lets the fusion write an interior tile itself, if it can."""
        value = step.value
        if step.add or not self.may_stay(step, value):
            return False
        self.need(step.starts)
        if value not in self.pending or self.last_read[value] > self.position:
            return False
        target = self.tile(step.array, step.starts, value)
        if margins := target.margins + (self.mask_margins(step) or []):
            spare = self.fresh(value)
            choice, place = redirect(target, margins, spare, step.line)
            self.statements += choice
            self.flush((value, place))
            self.copy_unless(margins, (), step, spare.whole, target, None)
        else:
            self.flush((value, target.as_array()))
        return True

    def fuses_well(self, node: Node, axis: int) -> bool:
        """Whether a concatenation's seams lie between vectors, and it is the only one of its fusion."""
        if isinstance(self.context.target, Gpu):  # there a copy to a part of a tile goes through memory
            return True
        aligned = all(product(piece.shape[axis:]) % _SEAM == 0 for piece in node.args)
        return aligned and not any(isinstance(other.op, Concat) for other in self.pending)

    def join(self, node: Node, axis: int) -> None:
        """Copies each piece to its place. A fusion would choose among them under masks, at every use."""
        self.need(node.args)
        whole, corner = self.hold(node, self.fresh(node)), [0] * len(node.shape)
        for piece in [self.window(arg) for arg in node.args if 0 not in arg.shape]:
            self.copy(piece, whole.part(tuple(corner), piece.shape), node.line)
            corner[axis] += piece.shape[axis]

    def pick(self, step: ir.Pick) -> None:
        result, whole = step.result, self.window(step.tile).as_array()
        with self.one_statement(step.line):
            source, target = self.tile(whole, step.starts, result), self.hold(result, self.fresh(result))
            self.statements.append(Copy(source, target, const(0, result.dtype), None, step.line))

    def gather(self, step: ir.Gather) -> None:
        indices, fill = [self.window(i) for i in step.indices], self.scalar(step.fill)
        target, machine = self.hold(step.result, self.fresh(step.result)), self.context.target
        lanes = 1 if isinstance(machine, Gpu) else machine.vector_bytes // 4
        self.add(elements.gather(target, step.array, indices, fill, lanes, step.line), step)

    def scatter(self, step: ir.Scatter) -> None:
        indices, values = [self.window(i) for i in step.indices], self.window(step.value)
        self.add(elements.scatter(step.array, indices, values, step.add, step.line), step)

    def add(self, block: Block, step: ir.Gather | ir.Scatter | ir.Store) -> None:
        block = elements.for_all_threads(block) if isinstance(self.context.target, Gpu) else block
        self.statements.append(loops.Allocate((), block, step.line))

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
        if not self.may_stay(store, result) or None in map(ir.as_size, store.starts):
            return None
        target = self.tile(store.array, store.starts, result)
        if target.margins_of(self.context.needs[result]):
            return None
        self.done.add(store)
        return target

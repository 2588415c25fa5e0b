"""Reductions across the threads of a block: by shuffles within a warp, and through shared memory beyond."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from plait.base.dtypes import I32
from plait.base.sizes import Size, cdiv, dense_strides, dot, product
from plait.cuda.ir import Parallel, thread_symbol
from plait.cuda.target import WARP
from plait.loops.expr import Buffer, Expr, Intrinsic, Var, const, holds, index, load, select
from plait.loops.ir import Accumulate, Allocate, Block, Fold, Let, State, Statement, Store
from plait.loops.nests import repeat
from plait.loops.passes.bound import guarded

Digit: TypeAlias = tuple[Size, Size]
"""A stride and an extent: the part `thread // stride % extent` of a thread's number."""

_MOST_BYTES = 32 << 10  # of shared memory: more elements are exchanged in turns
_FEW_STEPS = 8  # so many partial results each thread may as well fold for itself
_SYMMETRIC = ("sum", "prod", "any", "all")  # the folds whose operands can swap without changing a bit


def all_reduce(
    fold: Fold, buffers: Sequence[Buffer], count: Size, digits: Iterable[Digit], threads: Size
) -> Block:
    """Folds each of the `count` states in local `buffers` across the threads that differ only in `digits`.

    All of them get the same bits. Every thread of the block must reach this, and the states must be settled.
    """
    return _Reduction(fold, tuple(buffers), count, digits, threads).statements()


class _Reduction:
    def __init__(
        self, fold: Fold, buffers: tuple[Buffer, ...], count: Size, digits: Iterable[Digit], threads: Size
    ) -> None:
        self.fold, self.buffers, self.count, self.threads = fold, buffers, count, threads
        self.thread = thread_symbol(threads).size
        self.masks: list[int] = []  # the bits of the lane's number that shuffles cover
        self.rest: list[Digit] = []
        for stride, extent in digits:
            if isinstance(threads, int) and threads % WARP == 0:
                while isinstance(stride, int) and isinstance(extent, int) and extent % 2 == 0:
                    if stride >= WARP or stride & stride - 1:
                        break
                    self.masks.append(stride)
                    stride, extent = stride * 2, extent // 2
            self.rest += [(stride, extent)] * (extent != 1)
        self.members = product(extent for _, extent in self.rest)

    def statements(self) -> Block:
        within = repeat("state", self.count, lambda k: self.shuffled(k, self.masks), "unroll")
        if not self.rest:
            return within
        size = sum(buffer.dtype.itemsize for buffer in self.buffers)
        step = 1
        if isinstance(self.count, int) and isinstance(slots := self.slots, int):
            most = max(min(self.count, _MOST_BYTES // (size * slots)), 1)
            step = next(n for n in range(most, 0, -1) if self.count % n == 0)
        return within + repeat("turn", self.count // step, lambda k: self.exchanged(k * step, step), "unroll")

    def state(self, at: Size, buffers: Sequence[Buffer] = ()) -> State:
        return tuple(load(buffer, index(at)) for buffer in buffers or self.buffers)

    def assign(self, at: Size, values: State, buffers: Sequence[Buffer] = ()) -> Block:
        """Each part of the new state may read all of the old one."""
        lets = [Let(Var(value.dtype, 1, (), "part"), value) for value in values] if values[1:] else []
        pairs = zip(buffers or self.buffers, [let.var for let in lets] or values, strict=True)
        return (*lets, *[Store(buffer, index(at), value) for buffer, value in pairs])

    def shuffled(self, at: Size, masks: Iterable[int]) -> Block:
        result: list[Statement] = []
        for mask in masks:
            ours = self.state(at)
            lets = [
                Let(Var(x.dtype, 1, (), "other"), Intrinsic(x.dtype, 1, (x, const(mask, I32)), "exchange"))
                for x in ours
            ]
            theirs: State = tuple(let.var for let in lets)
            if self.fold.name not in _SYMMETRIC:
                upper = holds(self.thread // mask % 2 - 1)
                ours, theirs = (
                    tuple(select(upper, y, x) for x, y in zip(a, b, strict=True))
                    for a, b in ((ours, theirs), (theirs, ours))
                )
            result += (*lets, *self.assign(at, self.fold.combine(ours, theirs)))
        return tuple(result)

    @property
    def slots(self) -> Size:
        return self.threads // (1 << len(self.masks))

    def slot(self, member: Size | None = None) -> Size:
        """The number of this thread, or of a member of its group, without the bits that shuffles cover."""
        number: Size = self.thread
        for mask in sorted(self.masks, reverse=True):
            number = number // (2 * mask) * mask + number % mask
        places = dense_strides(tuple(extent for _, extent in self.rest))
        for (stride, extent), place in zip(self.rest, places, strict=True) if member is not None else ():
            below = sum(not isinstance(stride, int) or mask < stride for mask in self.masks)
            moved = (member or 0) // place % extent - self.thread // stride % extent
            number += moved * (stride // (1 << below))
        return number

    @property
    def member(self) -> Size:
        places = dense_strides(tuple(extent for _, extent in self.rest))
        return dot([self.thread // stride % extent for stride, extent in self.rest], places)

    def exchanged(self, first: Size, count: int) -> Block:
        """Some states go to shared memory, and each thread gets their folds."""
        fold, members, slots = self.fold, self.members, self.slots
        shared = tuple(Buffer("partials", b.dtype, "shared", count * slots) for b in self.buffers)
        leads = [-(self.thread // mask % 2) for mask in self.masks]

        def each(body: Callable[[Size], Block]) -> Block:
            return repeat("state", count, body, "unroll")

        def folded(k: Size, into: tuple[Buffer, ...], at: Size) -> Block:
            def add(member: Size) -> Block:
                return (
                    Accumulate(fold, into, index(at), self.state(k * slots + self.slot(member + 1), shared)),
                )

            start = self.assign(at, self.state(k * slots + self.slot(0), shared), into)
            return start + repeat("member", members - 1, add)

        def by_lanes(k: Size) -> Block:
            assert isinstance(members, int)
            width = 1 << (members - 1).bit_length()
            there = holds(members - 1 - self.thread % width)
            found = self.state(k * slots + self.slot(self.thread % width % members), shared)
            padded: list[Expr] = [select(there, x, y) for x, y in zip(found, fold.neutral, strict=True)]
            masks = [1 << bit for bit in range(width.bit_length() - 1)]
            return self.assign(first + k, tuple(padded)) + self.shuffled(first + k, masks)

        def publish(k: Size) -> Block:
            return self.assign(k * slots + self.slot(), self.state(first + k), shared)

        body: Block = (Parallel((), guarded(each(publish), leads)),)
        if isinstance(members, int) and 2 < members <= WARP == 1 << len(self.masks):
            body += each(by_lanes)
        elif count == 1 or (isinstance(members, int) and members * count <= _FEW_STEPS):
            body += each(lambda k: folded(k, self.buffers, first + k))
        else:  # the members share out the states, and leave each result in the place of its first part
            own = tuple(Buffer("total", buffer.dtype, "local", 1) for buffer in self.buffers)

            def share(turn: Size) -> Block:
                k = turn * members + self.member
                result = self.assign(k * slots + self.slot(0), self.state(0, own), shared)
                return guarded(folded(k, own, 0) + result, [*leads, count - 1 - k])

            body += (Parallel(own, repeat("share", cdiv(count, members), share)),)
            body += each(lambda k: self.assign(first + k, self.state(k * slots + self.slot(0), shared)))
        return (Allocate(shared, body),)

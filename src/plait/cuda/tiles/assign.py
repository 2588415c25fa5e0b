"""Decides where each tile lives: in registers, with a layout, or in shared memory.

Products fix the layouts of their results. These spread to the sweeps that write or read them, from those to
their other tiles, and so on through loops and branches, whose carried values are buffers like any other.
Where none arrives, the largest sweep left takes the layout that suits its memory accesses. A tile that some
reader cannot find in its own registers is *converted*: it goes through shared memory.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from plait.base.sizes import Shape, Size, dense_strides, dot
from plait.cuda.target import WIDEST_ACCESS
from plait.cuda.tiles.layouts import Access, Extents, Layout, access_of, blocked
from plait.cuda.tiles.sweeps import Product, Sweep
from plait.loops.expr import Buffer, Expr, Index
from plait.loops.ir import Accumulate, Window
from plait.pipeline.rings import Ring

_SMALL = 256  # elements: a smaller tile is not worth converting for the sake of its accesses


def whole_shape(
    buffer: Buffer, extents: Extents, strides: Sequence[Size | None], offset: Size
) -> Extents | None:
    """The shape in which these loops write each element of a buffer once, if they do."""
    axes = [(stride, n) for stride, n in zip(strides, extents, strict=True) if n != 1 and stride != 0]
    if isinstance(buffer, Ring) or offset != 0 or not all(isinstance(stride, int) for stride, _ in axes):
        return None
    axes.sort(reverse=True)
    shape = tuple(n for _, n in axes)
    packed = dense_strides(shape) == tuple(stride for stride, _ in axes)
    return shape if packed and math.prod(shape) == buffer.size else None


def _written_shape(work: Sweep | Product, buffer: Buffer) -> Extents | None:
    if isinstance(work, Product):
        return whole_shape(buffer, work.shape, work.dot.c.strides, work.dot.c.offset)
    at = work.writes[0][1]
    if not isinstance(at, Index):
        return None
    strides = work.strides(at)
    moving = dot([loop.size for loop in work.loops], [stride or 0 for stride in strides])
    return whole_shape(buffer, work.shape, strides, at.base - moving)


def register_shapes(works: Sequence[Sweep | Product]) -> dict[Buffer, Extents]:
    """The local buffers that can lie in registers: all their writers write them whole, in one shape."""
    found: defaultdict[Buffer, set[Extents | None]] = defaultdict(set)
    for work in works:
        for buffer in [work.dot.c.array.buffer] if isinstance(work, Product) else dict(work.writes):
            if buffer.memory == "local":
                found[buffer].add(_written_shape(work, buffer))
    single = {buffer: shapes.pop() for buffer, shapes in found.items() if len(shapes) == 1}
    return {buffer: shape for buffer, shape in single.items() if shape is not None}


class Assignment:
    """`tiles` has the layouts of the buffers in registers. Every other local buffer is shared."""

    def __init__(self, sweeps: Sequence[Sweep], shapes: dict[Buffer, Extents], threads: int) -> None:
        self.sweeps, self.shapes, self.threads = sweeps, shapes, threads
        self.tiles: dict[Buffer, Layout] = {}
        self.layouts: dict[Sweep, Layout] = {}
        self.writers: defaultdict[Buffer, list[Sweep]] = defaultdict(list)
        self.readers: defaultdict[Buffer, list[tuple[Sweep, Expr]]] = defaultdict(list)
        self.accesses: dict[tuple[Sweep, Buffer, Expr], Access | None] = {}
        self.offers: defaultdict[int, deque[tuple[Sweep, Layout]]] = defaultdict(deque)  # by size
        for sweep in sweeps:
            for buffer, _ in sweep.writes:
                self.writers[buffer].append(sweep)
            for read in sweep.reads:
                self.readers[read.buffer].append((sweep, read.args[0]))
        self.folded = {b for s in sweeps if isinstance(s.statement, Accumulate) for b, _ in s.writes}

    def access(self, sweep: Sweep, buffer: Buffer, at: Expr) -> Access | None:
        if buffer not in self.shapes or not isinstance(at, Index):
            return None
        if (key := (sweep, buffer, at)) not in self.accesses:
            self.accesses[key] = access_of(at.base, sweep.loops, self.shapes[buffer])
        return self.accesses[key]

    def factor_access(self, product: Product, window: Window) -> Access | None:
        buffer, (loops, flat) = window.array.buffer, product.place(window)
        return access_of(flat, loops, self.shapes[buffer]) if buffer in self.shapes else None

    def serving(self, sweep: Sweep, buffer: Buffer, at: Expr) -> Callable[[Shape], Size] | None:
        access = self.access(sweep, buffer, at)
        if buffer not in self.tiles or access is None:
            return None
        return self.tiles[buffer].serving(self.layouts[sweep], access)

    # Propagation

    def give(self, buffer: Buffer, layout: Layout) -> None:
        """A tile's writers must follow its layout. Its readers are offered it."""
        pending = [(buffer, layout)]
        while pending:
            buffer, layout = pending.pop()
            if buffer in self.tiles:
                continue
            self.tiles[buffer] = layout
            for sweep in self.writers[buffer]:
                if sweep in self.layouts:
                    continue
                if isinstance(sweep.statement, Accumulate):
                    # The same reduction, in another tick of a pipeline.
                    twins = [s for s in self.writers[buffer] if isinstance(s.statement, Accumulate)]
                    pending += self._adopt(sweep, next(filter(None, map(self.layouts.get, twins))))
                else:
                    access = self.access(sweep, buffer, sweep.writes[0][1])
                    assert access is not None and access.matches(sweep.shape, self.shapes[buffer])
                    pending += self._adopt(sweep, layout.through(access.inverse()))
            for sweep, at in self.readers[buffer]:
                access = self.access(sweep, buffer, at)
                if access is not None and access.matches(sweep.shape, self.shapes[buffer]):
                    self.offers[sweep.size].append((sweep, layout.through(access.inverse())))

    def _adopt(self, sweep: Sweep, layout: Layout) -> list[tuple[Buffer, Layout]]:
        """The layouts that this implies, those of the tiles that it writes last."""
        self.layouts[sweep] = layout
        wanted = []
        for buffer, at in [*[(read.buffer, read.args[0]) for read in sweep.reads], *sweep.writes]:
            access, written = self.access(sweep, buffer, at), (buffer, at) in sweep.writes
            if access is None or not access.covers(sweep.shape, self.shapes[buffer]):
                continue
            if written or (buffer not in self.folded and self._suits(buffer, layout.through(access))):
                wanted.append((buffer, layout.through(access)))
        return wanted

    def _suits(self, buffer: Buffer, layout: Layout) -> bool:
        """Whether a tile can be loaded straight into this layout."""
        for sweep in self.writers[buffer]:
            access = self.access(sweep, buffer, sweep.writes[0][1])
            if access is not None and not self._coalesces(sweep, layout.through(access.inverse())):
                return False
        return True

    def _contiguous(self, sweep: Sweep) -> list[tuple[Buffer, list[Size | None]]]:
        """Its accesses to memory that have a contiguous axis, those to arrays first."""
        found = [*sweep.writes, *[(read.buffer, read.args[0]) for read in sweep.reads]]
        strides = [(buffer, sweep.strides(at)) for buffer, at in found if buffer not in self.shapes]
        return sorted((pair for pair in strides if 1 in pair[1]), key=lambda pair: not _is_array(pair[0]))

    def _coalesces(self, sweep: Sweep, layout: Layout) -> bool:
        for buffer, strides in self._contiguous(sweep) if sweep.size >= _SMALL else ():
            axis = strides.index(1)
            wanted = min(WIDEST_ACCESS // max(buffer.dtype.itemsize, 2), sweep.shape[axis])
            if _is_array(buffer) and layout.run_along(axis) < wanted:
                return False
        return True

    def _own_layout(self, sweep: Sweep) -> Layout:
        """It follows its first access to memory, or else the tile that it reduces."""
        found = self._contiguous(sweep)
        if isinstance(sweep.statement, Accumulate):
            found += [(read.buffer, sweep.strides(read.args[0])) for read in sweep.reads]
        order, itemsize = list(reversed(range(len(sweep.shape)))), 4
        for buffer, strides in found[:1]:
            far = [abs(stride) if isinstance(stride, int) and stride else math.inf for stride in strides]
            order, itemsize = sorted(order, key=far.__getitem__), buffer.dtype.itemsize
        return blocked(sweep.shape, order, WIDEST_ACCESS // itemsize, self.threads)

    def _may_choose(self, sweep: Sweep) -> bool:
        """One that only starts a reduction's state follows that reduction."""
        leads = isinstance(sweep.statement, Accumulate) or self.folded.isdisjoint(dict(sweep.writes))
        return leads and sweep not in self.layouts

    def complete(self) -> None:
        """Gives every sweep a layout, the larger ones first, since smaller ones can follow those."""
        self.layouts.update((sweep, self._serial(sweep)) for sweep in self.sweeps if sweep.ordered)
        for first in sorted(self.sweeps, key=lambda sweep: (-sweep.size, not self._contiguous(sweep))):
            offers = self.offers[first.size]
            while offers and self._may_choose(first):
                sweep, layout = offers.popleft()
                if self._may_choose(sweep) and self._coalesces(sweep, layout):
                    self._take(sweep, layout)
            if self._may_choose(first):
                self._take(first, self._own_layout(first))

    def _take(self, sweep: Sweep, layout: Layout) -> None:
        for buffer, implied in reversed(self._adopt(sweep, layout)):
            self.give(buffer, implied)

    def _serial(self, sweep: Sweep) -> Layout:
        """Every thread could do it all, in C order, and so the first one does."""
        serial = blocked(sweep.shape, list(reversed(range(len(sweep.shape)))), 1, 1)
        return Layout((None,) * (self.threads.bit_length() - 1), serial.digits)

    def share(self, pinned: set[Buffer], factors: dict[Buffer, list[bool]]) -> None:
        """Moves to shared memory the tiles that would otherwise be converted as often as they are written.

        `factors` say for each use in a product whether it finds the tile in its registers.
        """
        for buffer in list(self.tiles):
            found = [self.serving(sweep, buffer, at) is not None for sweep, at in self.readers[buffer]]
            found += factors.get(buffer, [])
            stays = all(found) or (any(found) and len(self.writers[buffer]) > 1)
            if not stays and buffer not in pinned and buffer not in self.folded:
                del self.tiles[buffer]


def _is_array(buffer: Buffer) -> bool:
    return buffer.memory in ("input", "output")

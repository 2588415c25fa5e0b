"""Chooses a kernel's layout from its shapes and the GPU's properties.

Memory is kept busy by about 32 KiB in flight for each processor. Most numbers are powers of two, so that many
lengths get the same calls, and with them one general kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from plait.auto.anchors import SMALL
from plait.auto.gpu.layout import Layout, is_constant, is_regular, roles_of
from plait.auto.gpu.loads import read_again
from plait.auto.groups import SHORT, Group, Run, volume
from plait.auto.tiling import covering
from plait.auto.turning import transposed_run
from plait.base.sizes import symbols
from plait.cuda.target import WARP, WIDEST_ACCESS, Gpu
from plait.graph.ir import Input, Reduce
from plait.graph.reductions import REDUCTIONS, SHORT_CHAIN

TINY = SMALL // 8
BLOCK = 128  # threads, unless more must work together
LARGE_BLOCK = 512  # the most threads that can each have 128 registers
_KEPT_BYTES = 192  # of a row, in each thread's registers
_KEPT_ELEMENTS = 32
_IN_FLIGHT = 64  # bytes that a thread loads at once; twice that if a processor has only one block
_MOST_STEPS = 8  # that are written out
_MOST_INSTRUCTIONS = 4096  # that are written out
_SEGMENT = 8  # vectors that fill a cache line
_SPARE_BYTES = 4 << 10  # of shared memory, for what else a block exchanges


def layouts(group: Group, gpu: Gpu) -> Iterator[Layout]:
    """The best first. Any but the last may turn out to need too much shared memory."""
    return _Chooser(group, gpu).layouts()


def _floor(number: int) -> int:
    """The greatest power of two that is no more, or 1."""
    return 1 << max(number, 1).bit_length() - 1


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _rounded(number: int) -> int:
    """Up to three significant bits."""
    unit = max(_floor(number) // 4, 1)
    return _cdiv(number, unit) * unit


class _Chooser:
    def __init__(self, group: Group, gpu: Gpu) -> None:
        self.group, self.gpu = group, gpu
        self.large = [  # the accesses that walk through an array once, unlike those that repeat a small one
            (member, access.node, access)
            for member, accesses in group.accesses.items()
            for access in accesses
            if access.node and access.weight >= group.largest.size * access.node.dtype.itemsize
        ]
        arrays = {array for _, array, _ in self.large}
        self.itemsize = max(node.dtype.itemsize for node in arrays or [group.largest.node])
        self.inputs = [node.dtype.itemsize for node in arrays if isinstance(node.op, Input)]
        self.roles = [roles_of(group, node) for node, space in group.members.items() if space.size]
        self.width = min(max((roles.width for roles in self.roles), default=1), SHORT)  # more is a loop
        self.constant = all(is_constant(roles.along) for roles in self.roles)

    def layouts(self) -> Iterator[Layout]:
        group = self.group
        fixed = not symbols(*[factor.extent for space in group.members.values() for factor in space.factors])
        is_map = not any(group.private.values())
        if (fixed and group.largest.size <= TINY) or not self.roles:
            yield replace(self.tiny(is_map), tiny=True)
        elif is_map:
            yield self.transpose() if transposed_run(group) else self.map()
        elif group.vector is None or group.folds:
            yield from self.rows()
        else:
            yield from self.columns(group.vector)

    # What the forms have in common

    def lanes(self, run: Run, alone: bool) -> int:
        """The widest vector with which every row starts aligned. A run that is `alone` makes one row."""
        members = run.links[0]
        if not any(m in members and access.stride(run.factors(m)[-1]) == 1 for m, _, access in self.large):
            return 1
        widest = WIDEST_ACCESS // self.itemsize
        return widest if alone or not is_constant([run]) else math.gcd(widest, run.length)

    def unroll(self, lanes: int, size: int) -> int:
        """How many steps load `size` bytes together, or as near to that as keeps the code small."""
        lanes *= self.width
        wanted = size // (lanes * self.itemsize * max(len(self.inputs), 1))
        return _floor(min(wanted, 2 * _MOST_STEPS, _MOST_INSTRUCTIONS // (lanes * max(self.group.cost, 1))))

    def register_steps(self, lanes: int, extra: int = 0) -> int:
        """How many steps' elements fit in registers, with `extra` bytes for each."""
        size = max(sum(max(size, 4) for size in self.inputs), 4, self.itemsize) + extra
        elements = min(_KEPT_BYTES // size, _KEPT_ELEMENTS, _MOST_INSTRUCTIONS // max(self.group.cost, 1))
        return max(min(elements // (lanes * self.width), _MOST_STEPS * (1 if lanes > 1 else 2)), 1)

    def shared_steps(self, lanes: int, reserved: int = 0) -> int:
        """How many steps' elements a large block can keep in shared memory."""
        loads, members = read_again(self.group)
        size = sum(node.dtype.itemsize for node in (*[load.node for load in loads], *members))
        room = self.gpu.shared_per_block - reserved - _SPARE_BYTES
        return (
            room // (LARGE_BLOCK * lanes * covering(self.width) * size)
            if size and self.constant and is_regular(self.group)
            else 0
        )

    def in_shared(self, layout: Layout, tasks: int, steps: int, room: int) -> Iterator[Layout]:
        """Keeps the `steps` of each task in blocks that have `room` for so many, if the GPU has enough."""
        processors = self.gpu.processors
        if steps > room * layout.parts:
            if steps > room * processors or not is_constant(self.group.shared):
                return
            slices = _cdiv(tasks, processors // _cdiv(steps, room))  # all blocks together hold one at a time
            blocks = _cdiv(tasks, slices)
            layout = replace(layout, parts=processors // blocks, blocks=blocks)
        steps = _cdiv(steps, layout.parts)
        counts = range(self.unroll(layout.lanes, 2 * _IN_FLIGHT), 0, -1)
        unroll = next(n for n in counts if _cdiv(steps, n) * n <= room)  # it is padded to whole loops
        yield replace(layout, keep="shared", unroll=_cdiv(steps, _cdiv(steps, unroll)))

    # The forms

    def tiny(self, is_map: bool) -> Layout:
        if is_map:
            return Layout("map", 1, BLOCK)
        if self.group.vector is None or self.group.folds:
            return Layout("rows", 1, WARP, 2, blocks=int(self.group.folds))
        return Layout("columns", 1, WARP, 1, 2)

    def map(self) -> Layout:
        shared = self.group.shared
        lanes = self.lanes(shared[-1], len(shared) == 1)
        waves = volume(shared) // (lanes * self.gpu.processors * self.gpu.threads_per_processor)
        return Layout("map", lanes, BLOCK, unroll=min(self.unroll(lanes, _IN_FLIGHT), _floor(waves), 4))

    def transpose(self) -> Layout:
        """A warp covers a cache line of each of four rows, on both sides."""
        return Layout("transpose", min(WIDEST_ACCESS // self.itemsize, _SEGMENT), _SEGMENT, WARP)

    def rows(self) -> Iterator[Layout]:
        group, processors = self.group, self.gpu.processors
        main = max(self.roles, key=lambda roles: roles.vectors(1))
        alone = not group.shared and len(main.along) == 1 and not main.outside
        lanes = self.lanes(main.along[-1], alone) if main.along else 1
        whole = max(roles.vectors(lanes) for roles in self.roles)
        rows, parts = max(volume(group.shared), 1), 1
        if is_constant(group.shared) and not group.folds:
            parts = max(min(processors // _rounded(rows), _floor(whole // (2 * LARGE_BLOCK))), 1)
        vectors = _cdiv(whole, parts)
        folded = [node for link in group.links[:1] for node, factor in link.items() if factor.reduced]
        most = self.register_steps(lanes, sum(max(node.dtype.itemsize, 4) for node in folded))
        x = LARGE_BLOCK if parts > 1 else self.threads_for_row(vectors, rows, lanes, most)
        layout = Layout(
            "rows", lanes, x, max(BLOCK // x, 1), parts=parts, blocks=_rounded(rows) * (parts > 1)
        )
        if group.passes > 1 and not folded:
            most *= 2  # better one block on a processor than a second pass through memory
        if self.constant and _cdiv(vectors, x) <= most:
            layout = replace(layout, keep="registers")
        else:
            few = rows * parts <= 2 * processors
            x = LARGE_BLOCK if few or self.constant else LARGE_BLOCK // 2
            layout = replace(layout, x=x, y=1, unroll=self.unroll(lanes, _IN_FLIGHT * (2 if few else 1)))
            if not folded:
                yield from self.in_shared(layout, rows, _cdiv(whole, x), self.shared_steps(lanes))
        yield from self.folding(layout, rows) if folded else [layout]

    def threads_for_row(self, vectors: int, rows: int, lanes: int, most: int) -> int:
        """A warp needs no barrier, so it takes a row if it can. Few rows are spread further."""
        steps = min(most, _IN_FLIGHT // (lanes * self.itemsize))
        threads = max(covering(_cdiv(vectors, steps)), min(covering(vectors), _SEGMENT))
        if vectors <= WARP * most:
            threads = min(threads, WARP)
        while threads < vectors and rows * threads < self.gpu.processors * LARGE_BLOCK:
            threads *= 2
        return min(threads, LARGE_BLOCK)

    def folding(self, layout: Layout, rows: int) -> Iterator[Layout]:
        """Blocks go through the rows, each with its own sums. Several on a processor load in turns."""
        tasks = _cdiv(rows, layout.y)
        for each in dict.fromkeys((LARGE_BLOCK // (layout.x * layout.y), 1)):
            blocks = min(self.gpu.processors * each, covering(tasks))
            chain = min(covering(_cdiv(tasks, blocks)), SHORT_CHAIN if is_constant(self.group.shared) else 8)
            yield replace(layout, blocks=blocks, chain=chain)

    def columns(self, run: Run) -> Iterator[Layout]:
        group, processors = self.group, self.gpu.processors
        lanes = min(self.lanes(run, alone=False), _SEGMENT)
        columns = max(volume(r for r in group.shared if r is not run) * _cdiv(run.length, lanes), 1)
        rows, most = max(roles.vectors(1) for roles in self.roles), self.register_steps(lanes)
        known = is_constant(group.shared)
        plenty = known and columns >= processors * LARGE_BLOCK
        if (self.constant and rows <= 2 * _MOST_STEPS) or (plenty and group.passes < 2):
            yield self.whole_columns(lanes, self.constant and rows <= most)
            return
        x = min(covering(columns), _SEGMENT if lanes > 1 else WARP)
        y, tiles = WARP // x, _cdiv(columns, x)
        block = LARGE_BLOCK // 2 if known and tiles >= 2 * processors and group.passes < 2 else LARGE_BLOCK
        z = max(
            min(covering(_cdiv(rows, y * min(most, _IN_FLIGHT // (lanes * self.itemsize)))), block // WARP), 2
        )
        steps = _cdiv(rows, y * z)
        parts = max(min(processors // _rounded(tiles), _floor(steps // 4)), 1) if known else 1
        layout = Layout(
            "columns",
            lanes,
            x,
            y,
            z,
            self.unroll(lanes, _IN_FLIGHT * (2 if block == LARGE_BLOCK else 1)),
            parts,
            blocks=_rounded(tiles) * (parts > 1),
            scatter=self.state_bytes() > 0 and lanes > 1 and x * lanes <= y * z,
        )
        room = min(self.shared_steps(lanes, self.state_bytes() * z * x * lanes), SHORT_CHAIN)
        if self.constant and _cdiv(steps, parts) <= most:
            layout = replace(layout, keep="registers")
        else:
            yield from self.in_shared(layout, tiles, steps, room)
        yield layout

    def whole_columns(self, lanes: int, kept: bool) -> Layout:
        """Each thread has columns of its own."""
        if not kept:
            return Layout("columns", lanes, BLOCK, unroll=self.unroll(lanes, _IN_FLIGHT))
        near = all(not (r.inside or r.short) and all(run.distance < 1 for run in r.along) for r in self.roles)
        return Layout("columns", lanes, BLOCK, keep="registers", short_rows=near and lanes == 1)

    def state_bytes(self) -> int:
        """Of all reductions together, for one column."""
        states = {
            (node.op.name, node.args): REDUCTIONS[node.op.name].fold(node.args[0].dtype, False).neutral
            for node in self.group.members
            if isinstance(node.op, Reduce)
        }
        return sum(part.dtype.itemsize for state in states.values() for part in state)

"""Chooses a kernel's layout from its shapes and the GPU's properties.

Memory is kept busy by about 32 KiB in flight for each processor. Most numbers are powers of two, so that many
lengths get the same calls, and with them one general kernel.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from plait.auto.anchors import SMALL
from plait.auto.gpu.layout import Keep, Layout, is_constant, roles_of
from plait.auto.gpu.loads import read_again
from plait.auto.groups import Group, Run, volume
from plait.auto.spaces import Access
from plait.auto.tiling import covering, transposed_run
from plait.base.sizes import symbols
from plait.cuda.target import WARP, WIDEST_ACCESS, Gpu
from plait.graph.ir import Input, Reduce
from plait.graph.reductions import REDUCTIONS, SHORT_CHAIN

TINY = SMALL // 8
BLOCK = 128  # threads, unless more must work together
LARGE_BLOCK = 512  # the most threads that can each have 128 registers
_KEPT_BYTES = 192  # of a row, in each thread's registers
_MOST_STEPS = 8  # that are written out
_MOST_INSTRUCTIONS = 2048  # that are written out
_SEGMENT = 8  # vectors that fill a cache line
_LEAST_SIDE = 32  # of a tile that is transposed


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
        members = group.members
        accesses = [(n, a) for n, each in group.accesses.items() for a in each if a.node and a.weight >= 1]
        heaviest = max((a.weight for _, a in accesses), default=0)
        self.large = [
            (n, a) for n, a in accesses if a.weight * 32 >= heaviest and self.spans(a, members[n].size)
        ]
        arrays = {a.node for _, a in self.large if a.node}
        self.itemsize = max((n.dtype.itemsize for n in arrays), default=group.largest.node.dtype.itemsize)
        self.inputs = [node.dtype.itemsize for node in arrays if isinstance(node.op, Input)]
        self.reduces = any(isinstance(node.op, Reduce) for node in members)
        self.roles = [roles_of(group, node) for node, space in members.items() if space.size]
        self.constant = all(is_constant(roles.along) for roles in self.roles)

    @staticmethod
    def spans(access: Access, size: int) -> bool:
        return access.node is not None and access.weight >= size * access.node.dtype.itemsize

    def layouts(self) -> Iterator[Layout]:
        group = self.group
        fixed = all(not symbols(*[f.extent for f in space.factors]) for space in group.members.values())
        is_map = not any(group.private.values())
        if (fixed and group.largest.size <= TINY) or not self.roles:
            yield replace(self.tiny(is_map), tiny=True)
        elif is_map:
            yield self.transpose() if transposed_run(group) else self.map()
        elif group.vector is None or group.folds:
            yield from self.rows()
        else:
            yield from self.columns(group.vector)

    def tiny(self, is_map: bool) -> Layout:
        if is_map:
            return Layout("map", 1, BLOCK)
        if self.group.vector is None:
            return Layout("rows", 1, WARP, 2, blocks=int(self.group.folds))
        return Layout("columns", 1, WARP, 1, 2)

    def lanes(self, run: Run, alone: bool) -> int:
        """A vector is as wide as an access can be, if every row starts on one. A run `alone` has one row."""
        node = next(iter(run.links[0]))
        members = [n for n, _ in self.large if n in run.links[0]] or [node]
        if not any(a.stride(run.factors(n)[-1]) == 1 for n in members for a in self.large_of(n)):
            return 1
        widths = [size // self.itemsize for size in (WIDEST_ACCESS, 4) if size > self.itemsize]
        return next((n for n in widths if alone or not is_constant([run]) or run.length % n == 0), 1)

    def large_of(self, member: object) -> list[Access]:
        return [access for node, access in self.large if node is member]

    def unroll(self, lanes: int, vectors: int) -> int:
        """Steps that together load this many vectors, if the code stays small."""
        loads = max(len(self.inputs), 1)
        return _floor(min(vectors // loads, _MOST_INSTRUCTIONS // (2 * lanes * max(self.group.cost, 1))))

    def map(self) -> Layout:
        shared = self.group.shared
        lanes = self.lanes(shared[-1], len(shared) == 1)
        plenty = volume(shared) // (lanes * self.gpu.processors * self.gpu.threads_per_processor)
        return Layout("map", lanes, BLOCK, unroll=min(self.unroll(lanes, 4), _floor(plenty)))

    def transpose(self) -> Layout:
        """A warp covers a cache line of each of four rows, on both sides."""
        lanes = min(WIDEST_ACCESS // self.itemsize, _SEGMENT)
        return Layout("transpose", lanes, _SEGMENT, _LEAST_SIDE)

    def kept_steps(self, lanes: int, extra: int = 0) -> int:
        """How many steps' elements fit in registers, with `extra` bytes for each."""
        size = max(sum(max(size, 4) for size in self.inputs), 4, self.itemsize) + extra
        elements = min(_KEPT_BYTES // size, 32, 2 * _MOST_INSTRUCTIONS // max(self.group.cost, 1))
        return max(min(elements // lanes, _MOST_STEPS * (1 if lanes > 1 else 2)), 1)

    def shared_steps(self, lanes: int, reserved: int) -> int:
        """How many steps' elements a large block can keep in shared memory."""
        loads, members = read_again(self.group)
        size = sum(node.dtype.itemsize for node in (*[load.node for load in loads], *members))
        room = self.gpu.shared_per_block - reserved - (4 << 10)
        return min(room // (LARGE_BLOCK * lanes * size), SHORT_CHAIN) if size and self.constant else 0

    def rows(self) -> Iterator[Layout]:
        group, processors = self.group, self.gpu.processors
        main = roles_of(group, group.largest.node).along or max(self.roles, key=lambda r: r.vectors(1)).along
        alone = not group.shared and len(group.private[group.largest.node]) == 1
        lanes = self.lanes(main[-1], alone) if main else 1
        vectors = max(roles.vectors(lanes) for roles in self.roles)
        rows = max(volume(group.shared), 1)
        parts = 1
        if is_constant(group.shared) and not group.folds:
            parts = max(min(processors // _rounded(rows), _floor(vectors // (2 * LARGE_BLOCK))), 1)
        vectors = _cdiv(vectors, parts)
        folded = [n for link in group.links[:1] for n, factor in link.items() if factor.reduced]
        most = self.kept_steps(lanes, sum(max(node.dtype.itemsize, 4) for node in folded))
        # A warp needs no barrier, so it takes a row if it can. Short rows still take whole cache lines.
        x = covering(_cdiv(vectors, min(most, 4)))
        x = max(x, min(covering(vectors), _SEGMENT * (1 if lanes > 1 else 2)))
        if vectors <= WARP * most:
            x = min(x, WARP)
        while x < vectors and rows * parts * x < processors * LARGE_BLOCK:
            x *= 2
        x = min(x, LARGE_BLOCK) if parts == 1 else LARGE_BLOCK
        steps = _cdiv(vectors, x)
        layout = Layout(
            "rows", lanes, x, max(BLOCK // x, 1), parts=parts, blocks=_rounded(rows) * (parts > 1)
        )
        if self.constant and steps <= most * (2 if group.passes > 1 and not folded and lanes < 8 else 1):
            layout = replace(layout, keep="registers")
        else:
            few = rows * parts <= 2 * processors
            x = LARGE_BLOCK if few or self.constant else LARGE_BLOCK // 2
            layout = replace(layout, x=x, y=1, unroll=self.unroll(lanes, 8 if few else 4))
            if not folded and _cdiv(vectors, x) <= self.shared_steps(lanes, 0):
                yield replace(layout, keep="shared", unroll=self.unroll(lanes, 8))
        if folded:
            yield from self.folding(layout, rows)
        else:
            yield layout

    def folding(self, layout: Layout, rows: int) -> Iterator[Layout]:
        """Blocks go through the rows, each with its own sums. Several on a processor load in turns."""
        tasks = _cdiv(rows, layout.y)
        for each in dict.fromkeys((LARGE_BLOCK // (layout.x * layout.y), 1)):
            blocks = min(self.gpu.processors * each, covering(tasks))
            chain = min(covering(_cdiv(tasks, blocks)), SHORT_CHAIN if is_constant(self.group.shared) else 8)
            yield replace(layout, blocks=blocks, chain=chain)

    def columns(self, run: Run) -> Iterator[Layout]:
        group, processors = self.group, self.gpu.processors
        lanes = min(self.lanes(run, False), _SEGMENT)
        columns = max(volume(r for r in group.shared if r is not run) * _cdiv(run.length, lanes), 1)
        rows, most = max(roles.vectors(1) for roles in self.roles), self.kept_steps(lanes)
        if (self.constant and rows <= 2 * _MOST_STEPS) or (
            group.passes < 2 and columns >= processors * LARGE_BLOCK and is_constant(group.shared)
        ):
            keep: Keep = "registers" if self.constant and rows <= most else "nothing"
            yield Layout("columns", lanes, BLOCK, unroll=self.unroll(lanes, 4), keep=keep)
            return
        x = min(covering(columns), _SEGMENT if lanes > 1 else WARP)
        y, tiles = WARP // x, _cdiv(columns, x)
        z = max(min(covering(_cdiv(rows, y * min(most, 4))), LARGE_BLOCK // WARP), 2)
        steps = _cdiv(rows, y * z)
        scatter = self.reduces and lanes > 1 and x * lanes <= y * z
        layout = Layout("columns", lanes, x, y, z, self.unroll(lanes, 8), scatter=scatter)
        known = is_constant(group.shared)
        parts = max(min(processors // _rounded(tiles), _floor(steps // 4)), 1) if known else 1
        spread = replace(layout, parts=parts, blocks=_rounded(tiles) if parts > 1 else 0)
        if self.constant and _cdiv(steps, parts) <= most:
            yield replace(spread, keep="registers")
            return
        if capacity := self.shared_steps(lanes, self.state_bytes() * z * x * lanes):
            if _cdiv(steps, parts) <= capacity:
                yield replace(spread, keep="shared", unroll=min(layout.unroll, 4))
            elif known and (least := _cdiv(steps, capacity)) <= processors:
                # All blocks together hold a slice of the columns at a time.
                slices = _cdiv(tiles, processors // least)
                blocks = _cdiv(tiles, slices)
                yield replace(layout, keep="shared", parts=processors // blocks, blocks=blocks)
        yield spread

    def state_bytes(self) -> int:
        """Of all reductions together, for one column."""
        states = {
            (node.op.name, node.args): REDUCTIONS[node.op.name].fold(node.args[0].dtype, False).neutral
            for node in self.group.members
            if isinstance(node.op, Reduce)
        }
        return sum(part.dtype.itemsize for state in states.values() for part in state)

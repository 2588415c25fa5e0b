"""Where a stage's elements lie on a GPU: in each thread, in each block, or once for the launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from plait.base.sizes import Shape, Size, at_most, bounds
from plait.cuda.ir import Scope
from plait.graph.ir import Node
from plait.loops.expr import Memory
from plait.loops.ir import Kind
from plait.schedule.axes import loop_index
from plait.schedule.flow import Flow
from plait.schedule.launch import BLOCK_KINDS, THREAD_KINDS, Launch
from plait.schedule.lower import extent_of, offset_of
from plait.schedule.memory import memory_of

SHARED_BYTES = 64 << 10
"""The most shared memory that lowering takes unasked. Every GPU has that, and room for the collectives."""
_REPEATED_ELEMENTS = 64  # more are not worth keeping in each of the threads that have the same value
_COPIED_ELEMENTS = 128  # of an output, for its consumers


@dataclass(frozen=True, slots=True)
class Storage:
    """Elements pass among a `scope`. Along the kinds of `owners`, only the first thread stores them."""

    memory: Memory
    scope: Scope
    axes: tuple[int, ...]  # of the stage, in the order of the layout
    size: Size
    start: Size = 0  # of a block's own part
    owners: tuple[Kind, ...] = ()


class Memories:
    """Chooses the storage of one stage after another, until the shared memory is spent."""

    def __init__(self, flow: Flow, kinds: Mapping[Node, list[Kind]], launch: Launch) -> None:
        self.flow, self.kinds, self.launch = flow, kinds, launch
        self.of: dict[Node, Storage] = {}
        self.shared_bytes: float = 0

    def offset(self, node: Node, place: Shape | None) -> Size:
        return self.of[node].start + offset_of(self.flow[node], self.of[node].axes, place)

    def crossed(self, node: Node) -> set[Kind]:
        """The kinds along which an element is read by another than the thread that computed it."""
        flow, launch = self.flow, self.launch
        own = {kind: k for kind, k in launch.spread(node).items() if k >= flow[node].store}
        found: set[Kind] = set()
        for consumer in flow.consumers(node) if own else ():
            theirs = {
                kind: loop_index(k, flow[consumer].axes[k].extent)
                for kind, k in launch.loops[consumer].items()
            }
            for read in flow.reads(consumer):
                if read.node is node:
                    place = flow.locate(consumer, read)
                    found |= {kind for kind, k in own.items() if place[k] != theirs.get(kind)}
        return found

    def output_scope(self, node: Node) -> Scope:
        """Among whom the elements of an output pass, if it has no copy."""
        if not self.flow.consumers(node):
            return "thread"
        passed = {*self.crossed(node), *self.launch.repeated(node, THREAD_KINDS + BLOCK_KINDS)}
        return "grid" if passed.intersection(BLOCK_KINDS) else "block" if passed else "thread"

    def choose(self, node: Node, itemsize: int) -> Storage | None:
        """`None` for an output that is read back, or not read at all."""
        is_output = node in self.flow.outputs
        if is_output and not self.flow.consumers(node):
            return None
        storage = self._nearest(node, itemsize, None if is_output else self.flow[node].memory)
        if is_output:
            large = storage.memory == "local" and not at_most(storage.size, _COPIED_ELEMENTS)
            # Reading it back must not make blocks wait for each other that otherwise need not.
            if (large or storage.memory == "global") and (
                storage.scope == "grid" or self.output_scope(node) != "grid"
            ):
                return None
        if storage.memory == "shared" and self.flow[node].memory != "shared":
            self.shared_bytes += self._bytes(node, storage.size, itemsize)
        self.of[node] = storage
        return storage

    def _nearest(self, node: Node, itemsize: int, wanted: Memory | None) -> Storage:
        nest, launch = self.flow[node], self.launch
        if wanted is not None:
            memory_of(self.flow, node, self.kinds)  # raises if a CPU would
        spread, crossed = launch.spread(node), self.crossed(node)
        repeated = tuple(launch.repeated(node, THREAD_KINDS))
        own = [
            k for k in range(nest.store, len(nest.axes)) if not (nest.axes[k].reduced or k in spread.values())
        ]
        size = extent_of(nest, own)
        # A ring's version is not a constant, and only shared memory can be filled asynchronously.
        unfit = nest.versions > 1 or (repeated and not at_most(size, _REPEATED_ELEMENTS))
        if not crossed and (wanted or ("shared" if unfit else "local")) == "local":
            return Storage("local", "thread", tuple(own), size)
        # Neighbouring threads write neighbouring vectors, wherever their loops are in the nest.
        lanes = [k for k in own if self.kinds[node][k] == "vector"]
        threads = [spread[kind] for kind in reversed(THREAD_KINDS) if kind in spread]
        axes = (*[k for k in own if k not in lanes], *threads, *lanes)
        if crossed.intersection(BLOCK_KINDS):
            axes = (*[spread[kind] for kind in reversed(BLOCK_KINDS) if kind in spread], *axes)
            owners = (*repeated, *launch.repeated(node, BLOCK_KINDS))
            return Storage("global", "grid", axes, extent_of(nest, axes), 0, owners)
        size = extent_of(nest, axes)
        scope: Scope = "block" if crossed or repeated else "thread"
        fits = self.shared_bytes + self._bytes(node, size, itemsize) <= SHARED_BYTES
        if wanted == "shared" or (fits and wanted != "global"):
            return Storage("shared", scope, axes, size, 0, repeated)
        return Storage("global", scope, axes, size * launch.blocks, size * launch.block.size, repeated)

    def _bytes(self, node: Node, size: Size, itemsize: int) -> float:
        return bounds(size * itemsize * self.flow[node].versions)[1]

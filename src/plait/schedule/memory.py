"""Which memory a stage needs: shared between threads, global between blocks."""

from __future__ import annotations

from collections.abc import Mapping

from plait.graph.ir import Node
from plait.loops.expr import Memory
from plait.loops.ir import Kind, is_block
from plait.schedule.axes import loop_index
from plait.schedule.flow import Flow

SPACES: tuple[Memory, ...] = ("local", "shared", "global")


def memory_of(flow: Flow, node: Node, kinds: Mapping[Node, list[Kind]]) -> Memory:
    """`kinds` are those of each stage's loops, which it may have from a stage that it shares them with."""
    nest = flow[node]

    def parallel(stage: Node) -> dict[Kind, int]:
        return {kind: k for k, kind in enumerate(kinds[stage]) if k >= nest.store and "." in kind}

    crossed: dict[Kind, Node] = {}  # kinds along which an element is read by others than who wrote it
    for consumer in flow.consumers(node):
        writers, readers = parallel(node), parallel(consumer)
        for read in flow.reads(consumer):
            for kind in writers | readers if read.node is node else ():
                if kind not in writers or kind not in readers or nest.axes[writers[kind]].reduced:
                    crossed[kind] = consumer
                    continue
                reader = loop_index(readers[kind], flow[consumer].axes[readers[kind]].extent)
                if flow.locate(consumer, read)[writers[kind]] != reader:
                    crossed[kind] = consumer
    wanted = None if node in flow.outputs else nest.memory
    if not crossed:
        return wanted or "local"
    kind = max(crossed, key=is_block)
    needed: Memory = "global" if is_block(kind) else "shared"
    if SPACES.index(wanted or needed) < SPACES.index(needed):
        raise flow.error(
            node,
            f"{flow.describe(crossed[kind])} reads it across {kind}, so it cannot be {wanted}",
            f'Use set_memory("{needed}"), or leave the choice to lowering.',
        )
    return wanted or needed

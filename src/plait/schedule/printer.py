"""A schedule's loop nests as text."""

from __future__ import annotations

from collections.abc import Iterator

from plait.base.dtypes import SHORT_NAMES
from plait.base.errors import ScheduleError
from plait.graph.ir import Node, Reduce
from plait.graph.printer import format_type, op_name
from plait.loops.ir import Kind
from plait.schedule.flow import Flow
from plait.schedule.lower import loop_kinds
from plait.schedule.memory import memory_of
from plait.schedule.sorting import Loop, Tree, sort_stages


def format_nests(flow: Flow) -> str:
    """A schedule that cannot be lowered says why, and lists its stages."""
    try:
        return "\n".join(_Printer(flow).lines())
    except ScheduleError as error:
        stages = [
            f"{flow.describe(node)}: [{', '.join(map(str, flow[node].axes))}], "
            f"store position {flow[node].store}, compute-with position {flow[node].compute_with}"
            for node in flow.stages()
        ]
        return "\n".join([f"cannot be lowered: {error.problem}", *stages])


class _Printer:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.tree, self.targets = sort_stages(flow)
        self.kinds: dict[Node, list[Kind]] = {node: [] for node in flow.stages()}
        loop_kinds(flow, self.tree, self.kinds)

    def lines(self) -> Iterator[str]:
        flow = self.flow
        for node in flow.graph.inputs:
            yield f"input {flow[node].name}: {format_type(node)}"
        for output in flow.graph.outputs:
            nest = flow[output.node]
            yield f"output {nest.name}: {format_type(output.node)}" + ", streamed" * nest.streamed
        yield from self.block(self.tree, 0)

    def block(self, tree: Tree, depth: int) -> Iterator[str]:
        flow, indent = self.flow, "  " * depth
        for item in tree:
            for node in item.stages if isinstance(item, Loop) else (item,):
                if (nest := flow[node]).store == depth and node not in flow.outputs:
                    extents = ",".join(str(axis.extent) for axis in nest.axes[depth:] if not axis.reduced)
                    memory = memory_of(flow, node, self.kinds)
                    yield f"{indent}allocate {nest.name}: {memory} {SHORT_NAMES[node.dtype]}[{extents}]"
            if isinstance(item, Loop):
                kind, extent = self.kinds[item.stages[0]][depth], flow[item.stages[0]].axes[depth].extent
                yield f"{indent}for i{depth} in {'range' if kind == 'serial' else kind}({extent}):"
                yield from self.block(item.body, depth + 1)
            else:
                yield indent + self.statement(item)

    def statement(self, node: Node) -> str:
        flow, nest = self.flow, self.flow[node]
        operands = [flow[producer].name for producer in flow.producers(node)]
        if any(flow[arg].recomputed and flow[arg].args for arg in nest.args):
            operands = [f"recomputed from {', '.join(operands) or 'constants'}"]
        reduced = ", ".join(f"i{k}" for k, axis in enumerate(nest.axes) if axis.reduced)
        name = (
            nest.op.name if isinstance(nest.op, Reduce) else op_name(node) if nest.op is node.op else "copy"
        )
        text = f"{nest.name} = {name}({', '.join(operands)})" + f" over {reduced}" * bool(reduced)
        text += f"  # store position {nest.store}"
        if node in self.targets:
            target, position = self.targets[node]
            text += f", compute_with {flow[target].name} at {position}"
        return text

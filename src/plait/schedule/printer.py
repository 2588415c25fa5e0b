"""A schedule's loop nests as text."""

from __future__ import annotations

from collections.abc import Iterator

from plait.base.dtypes import SHORT_NAMES
from plait.base.errors import ScheduleError
from plait.graph.ir import Cast, Constant, Node, Reduce, SizeValue
from plait.graph.printer import format_type, op_name
from plait.schedule.axes import format_extent
from plait.schedule.circular import versions_of
from plait.schedule.flow import Flow
from plait.schedule.lower import as_lowered, kinds_of
from plait.schedule.memory import memory_of
from plait.schedule.sorting import Loop, Tree, sort_stages

_LONGEST = 80  # characters of recomputed operands


def format_nests(flow: Flow) -> str:
    """A schedule that cannot be lowered says why, and lists its stages."""
    try:
        return "\n".join(_Printer(as_lowered(flow)).lines())
    except ScheduleError as error:
        stages = [
            f"{flow.describe(node)}: {list(flow[node].axes)}, "
            f"store position {flow[node].store}, compute-with position {flow[node].compute_with}"
            for node in flow.stages()
        ]
        return "\n".join([f"cannot be lowered: {error.problem}", *stages])


class _Printer:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.tree, self.targets = sort_stages(flow)
        self.kinds = kinds_of(flow, self.tree)
        self.texts: dict[Node, str] = {}  # as an operand
        for node, nest in flow.nests.items():
            self.texts[node] = self.call(node) if nest.recomputed else nest.name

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
        ahead = versions_of(flow, tree, depth)
        for item in tree:
            for node in item.stages if isinstance(item, Loop) else (item,):
                if (nest := flow[node]).store == depth and node not in flow.outputs:
                    extents = ",".join(format_extent(a.origin) for a in nest.axes[depth:] if not a.reduced)
                    memory = memory_of(flow, node, self.kinds)
                    text = f"{indent}allocate {nest.name}: {memory} {SHORT_NAMES[node.dtype]}[{extents}]"
                    yield text + (f", circular_buffer({ahead[item]})" if item in ahead else "")
            if isinstance(item, Loop):
                kind = self.kinds[item.stages[0]][depth]
                extent = format_extent(flow[item.stages[0]].axes[depth].origin)
                yield f"{indent}for i{depth} in {'range' if kind == 'serial' else kind}({extent}):"
                yield from self.block(item.body, depth + 1)
            else:
                yield indent + self.statement(item)

    def call(self, node: Node) -> str:
        """The operation, with recomputed operands written out if they are short."""
        flow, nest = self.flow, self.flow[node]
        match nest.op:
            case Constant(int()) as constant:
                value = constant.value(node.dtype)
                return f"{value:.7g}" if isinstance(value, float) else str(value)
            case SizeValue(size):
                return str(size)
            case Reduce(name):
                pass
            case Cast():
                name = "copy" if nest.args[0].dtype == node.dtype else SHORT_NAMES[node.dtype]
            case _:
                name = op_name(node)
        operands = ", ".join(self.texts[arg] for arg in nest.args)
        if len(operands) > _LONGEST and any(flow[arg].recomputed for arg in nest.args):
            operands = (
                f"recomputed from {', '.join(flow[p].name for p in flow.producers(node)) or 'constants'}"
            )
        return f"{name}({operands})"

    def statement(self, node: Node) -> str:
        flow, nest = self.flow, self.flow[node]
        reduced = ", ".join(f"i{k}" for k, axis in enumerate(nest.axes) if axis.reduced)
        text = f"{nest.name} = {self.call(node)}" + f" over {reduced}" * bool(reduced)
        text += f"  # store position {nest.store}"
        if node in self.targets:
            target, position = self.targets[node]
            text += f", compute_with {flow[target].name} at {position}"
        return text

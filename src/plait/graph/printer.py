"""The graph as text, for people and for caches."""

from __future__ import annotations

from plait.base.dtypes import SHORT_NAMES
from plait.base.sizes import Shape
from plait.graph.ir import (
    Call,
    Concat,
    Constant,
    Contract,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Output,
    Reduce,
    Scan,
    SizeValue,
    Slice,
    Transpose,
    free_symbols,
)


def names(graph: Graph) -> dict[Node, str]:
    return {node: f"v{i}" for i, node in enumerate(graph.nodes)}


def format_type(node: Node) -> str:
    return f"{SHORT_NAMES[node.dtype]}{_list(node.shape)}"


def op_name(node: Node) -> str:
    return node.op.name if isinstance(node.op, Map | Reduce) else type(node.op).__name__.lower()


def format_graph(graph: Graph) -> str:
    name = names(graph)
    lines = [f"graph({', '.join(name[node] for node in graph.inputs)}):"]
    for node in graph.nodes:
        operands = ", ".join([name[arg] for arg in node.args] + _attributes(node))
        lines.append(f"  {name[node]}: {format_type(node)} = {op_name(node)}({operands})")
    results = [name[out.node] + _placement(out) for out in graph.outputs]
    return "\n".join([*lines, f"  return {', '.join(results)}"])


def graph_key(graph: Graph) -> str:
    """Graphs with equal keys may share code. That rests on the ranges of symbols too, which do not print."""
    return "\n".join([format_graph(graph), *[symbol.key for symbol in free_symbols(graph)]])


def _placement(output: Output) -> str:
    if output.strides is not None:
        over = "" if output.overwrites is None else f" over input {output.overwrites}"
        return f" with strides {_list(output.strides)}{over}"
    return "" if list(output.order) == sorted(output.order) else f" in order {_list(output.order)}"


def _list(sizes: Shape) -> str:
    return f"[{','.join(map(str, sizes))}]"


def _attributes(node: Node) -> list[str]:
    match node.op:
        case Input(strides):
            return [f"strides={_list(strides)}"]
        case Constant(int()) as constant if (value := constant.value(node.dtype)) == value:
            return [repr(value)]
        case Constant(bits):  # a run-time parameter, or a NaN, whose sign can be observed
            return [f"bits={bits}"]
        case SizeValue(size):
            return [str(size)]
        case Reduce(_, axes, result):
            return [f"axes={_list(axes)}"] + [f"result={result}"] * bool(result)
        case Transpose(order):
            return [f"order={_list(order)}"]
        case Slice(starts, steps):
            return [f"starts={_list(starts)}", f"steps={_list(steps)}"]
        case Contract(softmax, symmetric):
            return [f"softmax={softmax}"] * bool(softmax) + ["symmetric"] * symmetric
        case Call(routine, results, index):
            return [routine.name] + [f"result={index}"] * (len(results) > 1)
        case Concat(axis):
            return [f"axis={axis}"]
        case Scan(name, axis):
            return [name, f"axis={axis}"]
        case Gather(axes):
            return [f"axes=[{','.join('*' if k is None else str(k) for k in axes)}]"]
    return []

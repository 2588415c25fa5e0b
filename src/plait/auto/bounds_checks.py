"""Has the indices of a gather checked in the pass that uses them, so that they are read only once."""

from __future__ import annotations

from dataclasses import replace

from plait.auto.anchors import SMALL, elements
from plait.base.dag import postorder
from plait.base.dtypes import BOOL
from plait.graph.ir import Cast, Constant, Gather, Graph, Map, Node, Reduce


def check_in_passing(graph: Graph) -> Graph:
    """A reduction takes along what it reads. So a check gets `| False & result`, which costs nothing."""
    if not any(isinstance(node.op, Gather) for node in graph.nodes):
        return graph
    read = {arg for node in graph.nodes for arg in node.args}
    nodes, outputs = dict.fromkeys(graph.nodes), list(graph.outputs)
    for k, check in enumerate(output.node for output in graph.outputs):
        if check not in read and (result := _result_for(check, graph)) is not None:
            never = Node(Constant(0), (), (), BOOL, check.line)
            truth = Node(Cast(), (result,), result.shape, BOOL, check.line)
            nothing = replace(truth, op=Map("logical_and"), args=(never, truth))
            same = replace(truth, op=Map("logical_or"), args=(*check.args, nothing))
            outputs[k] = replace(outputs[k], node=replace(check, args=(same,)))
            del nodes[check]
            nodes |= dict.fromkeys((never, truth, nothing, same, outputs[k].node))
    return Graph(graph.inputs, tuple(nodes), tuple(outputs))


def _result_for(check: Node, graph: Graph) -> Node | None:
    """The one output of the indices' shape, if it is made element by element from what they pick."""
    if not (isinstance(check.op, Reduce) and check.op.name == "any" and not check.shape):
        return None
    shape = check.args[0].shape
    results = [output.node for output in graph.outputs if output.node.shape == shape]
    if len(results) != 1 or elements(shape) <= SMALL:
        return None

    def cone(root: Node) -> list[Node]:
        def below(node: Node) -> list[Node]:
            return [
                arg for arg in node.args if isinstance(node.op, Map | Cast | Gather) and arg.shape == shape
            ]

        return postorder([root], below)

    indices = {index for node in cone(results[0]) if isinstance(node.op, Gather) for index in node.args[1:]}
    return None if indices.isdisjoint(cone(check.args[0])) else results[0]

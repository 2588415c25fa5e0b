"""Lets a kernel store a result straight into an input of the graph, which it may be reading too."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from plait.auto.segment import Segment
from plait.auto.windows import Reader, Storage, axis_symbols
from plait.base.dag import postorder
from plait.base.dtypes import BOOL
from plait.base.sizes import Shape, Size, dense_strides
from plait.base.strided import may_share
from plait.graph.indexing import Element
from plait.graph.ir import Cast, Constant, Graph, Input, Map, Node, Reduce, Reshape, View
from plait.graph.ranges import kept_shape


@dataclass(frozen=True, slots=True)
class Region:
    """Elements of an input of the whole graph. The stride of an axis of 1 is 0."""

    input: Node
    offset: Size
    shape: Shape
    strides: Shape

    @staticmethod
    def of(input: Node, offset: Size, shape: Shape, strides: Shape) -> Region:
        return Region(
            input, offset, shape, tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))
        )

    def is_packed(self, order: tuple[int, ...]) -> bool:
        return self == Region.of(self.input, self.offset, self.shape, dense_strides(self.shape, order))

    def meets(self, other: Region) -> bool:
        layouts = [(each.offset, each.shape, each.strides) for each in (self, other)]
        return self.input is other.input and may_share(*layouts)


def reads_of(step: Segment, region: Region) -> Iterator[tuple[Node, bool]]:
    """The views of a fusion's inputs that may meet the region, and whether each is just that region."""
    fusion, storage = step.fusion, Storage(step.fusion)
    offsets = step.offsets or (0,) * len(fusion.inputs)
    given = zip(fusion.inputs, step.inputs, offsets, strict=False)
    pending = {node: offset for node, source, offset in given if source is region.input}
    for node in fusion.nodes:
        if isinstance(node.op, View) and node.args[0] in pending:
            pending[node] = pending[node.args[0]]
        users = storage.readers[node]
        if node in pending and (node in storage.returned or not all(isinstance(x.op, View) for x in users)):
            loops, point = axis_symbols(node.shape)
            window = Reader(storage, loops).window(storage.views(Element(node, point))[-1])
            if window is None:
                yield node, False
                continue
            steps = iter(window.strides.values())
            strides = tuple(0 if n == 1 else next(steps) for n in node.shape)
            if (read := Region(region.input, pending[node] + window.offset, node.shape, strides)).meets(
                region
            ):
                yield node, read == region and node not in storage.returned


def stored_in(step: Segment, place: int, region: Region, on_gpu: bool) -> Segment | None:
    """The kernel with the output at `place` in the region, unless that would spoil what it reads."""
    reads, fusion = dict(reads_of(step, region)), step.fusion
    outputs = list(fusion.outputs)
    if reads or not region.is_packed(outputs[place].order):
        outputs[place] = replace(outputs[place], strides=region.strides)
    if not reads:
        return replace(step, fusion=replace(fusion, outputs=tuple(outputs)))
    if not all(reads.values()):
        return None
    old = Node(Input(region.strides), (), region.shape, region.input.dtype)
    # A GPU's barriers go by whole buffers, so there the two stay apart, and only the result may read.
    outputs[place] = replace(outputs[place], overwrites=None if on_gpu else len(fusion.inputs))
    ordered = _reading(Graph((*fusion.inputs, old), (old, *fusion.nodes), tuple(outputs)), reads, old)
    result = ordered.outputs[place].node
    if _readers(ordered, old) != {result}:
        if on_gpu or (others := _readers(ordered, old, through=result)) is None:
            return None
        before, ordered = ordered, _after(ordered, place, [node for node in ordered.nodes if node in others])
        # The old result is no longer stored, so what reads it may now read another output's old values.
        for output in ordered.outputs:
            if output.overwrites is not None and output.node is not ordered.outputs[place].node:
                other = ordered.inputs[output.overwrites]
                if _readers(ordered, other) != _readers(before, other):
                    return None
    offsets = (*(step.offsets or (0,) * len(fusion.inputs)), region.offset)
    return _without_unused(
        replace(step, fusion=ordered, inputs=(*step.inputs, region.input), offsets=offsets)
    )


def _reading(fusion: Graph, views: dict[Node, bool], old: Node) -> Graph:
    """The fusion in which all but views read `old` in the place of those."""
    new: dict[Node, Node] = {}
    for node in fusion.nodes:
        args = tuple(old if arg in views and not isinstance(node.op, View) else new[arg] for arg in node.args)
        new[node] = replace(node, args=args) if args else node
    fusion = fusion.rebuilt(new)
    live = set(postorder([output.node for output in fusion.outputs], lambda node: node.args))
    return replace(
        fusion, nodes=tuple(node for node in fusion.nodes if node in live or node in fusion.inputs)
    )


def _readers(fusion: Graph, old: Node, through: Node | None = None) -> set[Node] | None:
    """The outputs and reductions that read each element of `old` at their own place; None if one does not.

    Any schedule stores these, and computes what lies between before them.
    """
    stored = {output.node for output in fusion.outputs} - {through}
    carriers, readers = {old}, set[Node]()
    for node in fusion.nodes:
        if not carriers.isdisjoint(node.args):
            if not (
                isinstance(node.op, Reduce) or (isinstance(node.op, Map | Cast) and node.shape == old.shape)
            ):
                return None
            (readers if node in stored or isinstance(node.op, Reduce) else carriers).add(node)
    return readers


def _after(fusion: Graph, place: int, readers: list[Node]) -> Graph:
    """The fusion in which each element of an output depends on the elements of the readers at its place."""
    result = fusion.outputs[place].node
    made = [always := Node(Constant.of(True, BOOL), (), (), BOOL, result.line)]
    for reader in readers:
        if isinstance(reader.op, Reduce):
            shape = kept_shape(result.shape, reader.op.axes)
            made.append(reader := replace(reader, op=Reshape(), args=(reader,), shape=shape))
        made.append(other := replace(reader, op=Cast(), args=(reader,), dtype=result.dtype))
        made.append(result := replace(result, op=Map("where"), args=(always, result, other)))
    outputs = [replace(out, node=result) if k == place else out for k, out in enumerate(fusion.outputs)]
    return Graph(fusion.inputs, (*fusion.nodes, *made), tuple(outputs))


def _without_unused(step: Segment) -> Segment:
    fusion = step.fusion
    read = {arg for node in fusion.nodes for arg in node.args}
    kept = [k for k, node in enumerate(fusion.inputs) if node in read]
    outputs = [
        o if o.overwrites is None else replace(o, overwrites=kept.index(o.overwrites)) for o in fusion.outputs
    ]
    nodes = tuple(node for node in fusion.nodes if node in read or node not in fusion.inputs)
    return replace(
        step,
        fusion=Graph(tuple(fusion.inputs[k] for k in kept), nodes, tuple(outputs)),
        inputs=tuple(step.inputs[k] for k in kept),
        offsets=tuple(step.offsets[k] for k in kept),
    )

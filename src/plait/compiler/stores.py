"""Puts the new contents of inputs in place: by the kernel that computes them if it can, or by a copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import replace

from plait.auto.in_place import Region, reads_of, stored_in
from plait.auto.partition import Partition
from plait.auto.segment import Segment
from plait.base.sizes import dense_strides
from plait.graph.ir import Cast, Graph, Input, Library, Node, Output, call_of
from plait.graph.stores import Store
from plait.library.fusions import is_product

_COPY = "it stores into an argument whose old values were needed until now"
_SAVE = "it keeps old values of an argument for a later scatter"
_SCATTER = "it changes an argument in place, once no check can fail"


def place_stores(
    parts: Partition, stores: Sequence[Store], last: bool, on_gpu: bool
) -> tuple[Partition, dict[Node, Region]]:
    """The new steps, and for the results of theirs that are stored, where. With `last`, copies do it all."""
    steps, outputs, final = list(parts.steps), list(parts.outputs), []
    placed: dict[Node, Region] = {}
    makers = {node: k for k, step in enumerate(steps) for node in step.outputs}
    readers: dict[Node, list[int]] = defaultdict(list)
    for k, step in enumerate(steps):
        for node in dict.fromkeys(step.inputs):
            readers[node].append(k)
    # If a library call raises, the arguments must be as they were.
    calls = [
        k for k, s in enumerate(steps) if (call := call_of(s.fusion)) and isinstance(call.routine, Library)
    ]
    first = len(steps) if last else max(calls, default=-1) + 1

    def directly(node: Node, region: Region) -> Segment | None:
        step = steps[at := makers[node]]
        later = [steps[k] for k in readers[region.input] if k > at]
        if at < first or call_of(step.fusion) or any(any(reads_of(each, region)) for each in later):
            return None
        if any(region.meets(placed[other]) for other in step.outputs if other in placed):
            return None
        packed = region.is_packed(parts.orders[node])
        if is_product(step.fusion):
            return step if packed and not any(reads_of(step, region)) else None
        return (
            stored_in(step, step.outputs.index(node), region, on_gpu) if packed or not readers[node] else None
        )

    spoilt = {*parts.inputs} if last else {parts.inputs[store.input] for store in stores}
    saves: list[Segment] = []
    for store in stores:
        node, outputs[store.output] = outputs[store.output], parts.inputs[store.input]
        region = Region.of(parts.inputs[store.input], store.offset, node.shape, store.strides)
        if store.scattered:
            copies, scatter = _scatter(steps[makers[node]], region, spoilt)
            saves += copies
            final.append(scatter)
        elif (direct := directly(node, region)) is None:
            final.append(_copy(node, parts.orders[node], region))
            node = final[-1].outputs[0]
        else:
            steps[makers[node]] = direct
        placed[node] = region
    moved = {makers[parts.outputs[store.output]] for store in stores if store.scattered}
    kept = [step for k, step in enumerate(steps) if k not in moved]
    return replace(parts, steps=(*saves, *kept, *final), outputs=tuple(outputs)), placed


def _scatter(step: Segment, region: Region, spoilt: Set[Node]) -> tuple[list[Segment], Segment]:
    """Copies of what it reads of arrays that will be `spoilt`, and the scatter from those into the region."""
    (output,), args = step.fusion.outputs, list(step.fusion.inputs)
    inputs, offsets, saves = list(step.inputs), list(step.offsets), []
    for k, arg in enumerate(step.fusion.inputs):
        if inputs[k] in spoilt:
            copy = replace(arg, op=Cast(), args=(arg,))
            fusion = Graph((arg,), (arg, copy), (Output(copy, tuple(range(len(arg.shape)))),))
            saves.append(Segment(fusion, (inputs[k],), (copy,), _SAVE, (offsets[k],)))
            args[k], inputs[k], offsets[k] = replace(arg, op=Input(dense_strides(arg.shape))), copy, 0
    call = replace(output.node, args=tuple(args))
    fusion = Graph(call.args, (*args, call), (Output(call, output.order, region.strides),))
    return saves, Segment(fusion, tuple(inputs), step.outputs, _SCATTER, tuple(offsets))


def _copy(node: Node, order: tuple[int, ...], region: Region) -> Segment:
    source = replace(node, op=Input(dense_strides(node.shape, order)), args=())
    copy = replace(node, op=Cast(), args=(source,))
    fusion = Graph((source,), (source, copy), (Output(copy, order, region.strides),))
    return Segment(fusion, (node,), (copy,), _COPY)

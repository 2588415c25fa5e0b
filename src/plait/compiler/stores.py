"""Puts the new contents of inputs in place: by the kernel that computes them if it can, or by a copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from plait.auto.in_place import Region, reads_of, stored_in
from plait.auto.partition import Partition
from plait.auto.segment import Segment
from plait.base.sizes import dense_strides
from plait.graph.ir import Call, Cast, Graph, Input, Library, Node, Output, Scatter, call_of
from plait.graph.stores import Store
from plait.library.fusions import is_product

_COPY = "it stores into an argument whose old values were needed until now"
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

    for store in stores:
        node, outputs[store.output] = outputs[store.output], parts.inputs[store.input]
        shape = node.shape if store.scatter is None else store.shape
        region = Region.of(parts.inputs[store.input], store.offset, shape, store.strides)
        if store.scatter is not None:
            operands = parts.outputs[store.output - len(store.scatter.axes) : store.output + 1]
            final.append(_scatter(store.scatter, operands, region))
            node = final[-1].outputs[0]
        elif (direct := directly(node, region)) is None:
            final.append(_copy(node, parts.orders[node], region))
            node = final[-1].outputs[0]
        else:
            steps[makers[node]] = direct
        placed[node] = region
    return replace(parts, steps=(*steps, *final), outputs=tuple(outputs)), placed


def _scatter(routine: Scatter, operands: tuple[Node, ...], region: Region) -> Segment:
    args = tuple(replace(node, op=Input(dense_strides(node.shape)), args=()) for node in operands)
    kind = region.shape, region.input.dtype
    call = Node(Call(routine, (kind,)), args, *kind, operands[-1].line)
    fusion = Graph(args, (*args, call), (Output(call, tuple(range(len(region.shape))), region.strides),))
    return Segment(fusion, operands, (call,), _SCATTER, (0,) * len(args))


def _copy(node: Node, order: tuple[int, ...], region: Region) -> Segment:
    source = replace(node, op=Input(dense_strides(node.shape, order)), args=())
    copy = replace(node, op=Cast(), args=(source,))
    fusion = Graph((source,), (source, copy), (Output(copy, order, region.strides),))
    return Segment(fusion, (node,), (copy,), _COPY)

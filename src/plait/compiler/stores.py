"""Puts the new contents of inputs in place: by the kernel that computes them if it can, or by a copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from plait.auto.partition import Partition
from plait.auto.segment import Segment
from plait.base.sizes import Shape, Size, dense_strides
from plait.graph.ir import Cast, Graph, Input, Library, Node, Output, call_of
from plait.graph.stores import Store
from plait.library.fusions import is_product

_COPY = "it stores into an argument whose old values were needed until now"


@dataclass(frozen=True, slots=True)
class Window:
    """Elements of an input of the whole graph."""

    input: Node
    offset: Size
    shape: Shape
    strides: Shape


def place_stores(
    parts: Partition, stores: Sequence[Store], last: bool
) -> tuple[Partition, dict[Node, Window]]:
    """The new steps, and for the results of theirs that are stored, where. With `last`, copies do it all."""
    steps, placed = list(parts.steps), {}
    makers = {node: k for k, step in enumerate(steps) for node in step.outputs}
    last_read = {node: k for k, step in enumerate(steps) for node in step.inputs}
    # If a library call raises, the arguments must be as they were.
    calls = [
        k for k, step in enumerate(steps) if (c := call_of(step.fusion)) and isinstance(c.routine, Library)
    ]
    first = len(steps) if last else max(calls, default=-1) + 1
    for store in stores:
        node = parts.outputs[store.output]
        window = Window(parts.inputs[store.input], store.offset, node.shape, store.strides)
        at = makers[node]
        plain = not call_of(steps[at].fusion) and not is_product(steps[at].fusion)
        if plain and at >= first and node not in last_read and last_read.get(window.input, -1) < at:
            steps[at] = _into(steps[at], node, window)
        else:
            steps.append(_copy(node, parts.orders[node], window))
            node = steps[-1].outputs[0]
        placed[node] = window
    outputs = list(parts.outputs)
    for store in stores:
        outputs[store.output] = parts.inputs[store.input]
    return replace(parts, steps=tuple(steps), outputs=tuple(outputs)), placed


def _into(step: Segment, node: Node, window: Window) -> Segment:
    outputs = [
        replace(output, strides=window.strides) if own is node else output
        for own, output in zip(step.outputs, step.fusion.outputs, strict=True)
    ]
    return replace(step, fusion=replace(step.fusion, outputs=tuple(outputs)))


def _copy(node: Node, order: tuple[int, ...], window: Window) -> Segment:
    source = replace(node, op=Input(dense_strides(node.shape, order)), args=())
    copy = replace(node, op=Cast(), args=(source,))
    fusion = Graph((source,), (source, copy), (Output(copy, order, window.strides),))
    return Segment(fusion, (node,), (copy,), _COPY)

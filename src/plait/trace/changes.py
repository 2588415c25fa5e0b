"""The windows of arguments that a function has written, and the values that they end with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING

from plait.base.sizes import Shape, Size, dot
from plait.graph.ir import Call, Node, Output
from plait.graph.stores import Store
from plait.trace.boxes import contains, hull, volume
from plait.trace.elementwise import apply
from plait.trace.layout import named_order
from plait.trace.memory import Memory, Route
from plait.trace.patches import sliced

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

_MOST_WINDOWS = 16  # more are stored as one, if they fill at least a part of the box around them
_FILLED = 1 / 8


def stores_of(tracer: Tracer, inputs: Sequence[Node], outputs: list[Output]) -> tuple[Store, ...]:
    """Their values are added to `outputs`. If a check fails, those are the old ones."""
    stores: list[Store] = []
    failures = [check.failed for check in tracer.checks] if tracer.changed else []
    failed = reduce(partial(apply, tracer, "logical_or"), failures) if failures else None
    for memory in tracer.changed:
        if len(memory.scattered) == memory.version:
            stores += _scatters(tracer, memory, inputs.index(memory.node), failed, outputs)
            continue
        for old, new, offset, strides in _windows(tracer, memory):
            node = new if failed is None else apply(tracer, "where", failed, old, new)
            place = tracer.assume.resolve(offset), tracer.assume.resolve_all(strides)
            stores.append(Store(len(outputs), inputs.index(memory.node), *place))
            outputs.append(Output(node, named_order("K", (node.shape, strides))))
    return tuple(stores)


def _scatters(
    tracer: Tracer, memory: Memory, argument: int, failed: Node | None, outputs: list[Output]
) -> Iterator[Store]:
    """An argument that was changed only at indices is not copied: those writes are made last, in place."""
    for step, routine, operands in memory.scattered:
        (offset, shape, strides), dtype = memory.place(step), memory.node.dtype
        call = Call(replace(routine, turn=len(outputs)), ((shape, dtype),))
        node = tracer.emit(call, operands if failed is None else (*operands, failed), shape, dtype)
        place = tracer.assume.resolve(offset), tracer.assume.resolve_all(strides)
        yield Store(len(outputs), argument, *place, scattered=True)
        outputs.append(Output(node, tuple(range(len(shape)))))


def _windows(tracer: Tracer, memory: Memory) -> Iterator[tuple[Node, Node, Size, Shape]]:
    """For each: its first value, its last, and its offset and strides. Some may overlap."""
    contents, assume = memory.contents, tracer.assume
    assert contents is not None
    routes = {step: Route(tracer, contents.box, step) for step in memory.written.values()}
    if len(routes) > _MOST_WINDOWS:
        box = reduce(partial(hull, assume), [route.box for route in routes.values()])
        if sum(volume(r.box) for r in routes.values() if r.fills_its_box) >= _FILLED * volume(box):
            offset = dot([span.start for span in box], memory.strides)
            yield sliced(tracer, memory.node, box), contents.read(box), offset, memory.strides
            return
    largest: list[Route] = []
    for step, route in sorted(routes.items(), key=lambda item: -volume(item[1].box)):
        if not any(contains(assume, other.box, route.box) for other in largest):
            largest += [route] * (route.fills_its_box and len(largest) < _MOST_WINDOWS)
            offset, _, strides = memory.place(step)
            yield (step or memory).node, memory.read(step), offset, strides

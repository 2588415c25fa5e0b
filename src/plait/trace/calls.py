"""Work that the graph holds whole: the user's kernels, and calls of libraries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from plait.base.dtypes import DType
from plait.base.sizes import Shape, dense_strides
from plait.graph.ir import Call, Library, Native, Node
from plait.trace.array import Traced
from plait.trace.dispatch import refuse
from plait.trace.writes import store, target

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer


def call_library(
    tracer: Tracer, routine: Library, inputs: Sequence[Traced], results: Sequence[tuple[Shape, DType]]
) -> tuple[Traced, ...]:
    """The routine's results, which have these shapes and dtypes, in C order."""
    return _results(tracer, routine, [value.node for value in inputs], results)


def call_kernel(
    tracer: Tracer, routine: Native, inputs: Sequence[Traced], outputs: Sequence[Traced | tuple[Shape, DType]]
) -> tuple[Traced, ...]:
    """The kernel's outputs: traced arrays that it updates, or the shapes and dtypes of new zeros."""
    given = {k: output for k, output in enumerate(outputs) if isinstance(output, Traced)}
    check_outputs(tracer, routine.name, [*given.values()])
    kinds = [(x.extents, x.dtype) if isinstance(x, Traced) else x for x in outputs]
    args = [value.node for value in (*inputs, *given.values())]
    results = _results(tracer, routine, args, kinds, tuple(given))
    return tuple(store(given[k], x.node) if k in given else x for k, x in enumerate(results))


def check_outputs(tracer: Tracer, name: str, outputs: Sequence[Traced]) -> None:
    """A kernel works on a copy of each output, so it would not see one through another."""
    memories = [
        target(tracer, output, f"an output of the kernel {name}").memory or output for output in outputs
    ]
    if len(set(map(id, memories))) < len(memories):
        raise refuse(f"the kernel {name} is given one array as two outputs", "Pass separate arrays.")


def _results(
    tracer: Tracer,
    routine: Library | Native,
    args: Sequence[Node],
    results: Sequence[tuple[Shape, DType]],
    updated: tuple[int, ...] = (),
) -> tuple[Traced, ...]:
    if not tracer.whole_graph:
        raise refuse(
            f"{routine.name} cannot be called here: it is no operation that can be scheduled",
            "Call it from plain Python, or from a function under plait.fuse.",
        )
    kinds = tuple((tuple(shape), tracer.supported(dtype)) for shape, dtype in results)
    nodes = [
        tracer.emit(Call(routine, kinds, k, updated), tuple(args), *kind) for k, kind in enumerate(kinds)
    ]
    return tuple(Traced(tracer, node, dense_strides(node.shape)) for node in nodes)

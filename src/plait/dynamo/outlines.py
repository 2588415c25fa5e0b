"""What a call on tensors will give, found by tracing it without data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from plait.base.dag import postorder
from plait.base.dtypes import SHORT_NAMES
from plait.base.sizes import Shape, dense_strides
from plait.capture.mirror import History, Mirror
from plait.capture.spec import Spec
from plait.runtime.addressed import evaluator
from plait.trace import Traced, Tracer
from plait.trace.host import SIZES, subterms
from plait.trace.layout import named_order
from plait.trace.local import settled_form

TENSOR = "<a tensor>"
"""Marks a tensor's place among the constants."""

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in SHORT_NAMES}


@dataclass(frozen=True)
class Outline:
    """`open_axes` are the tensors' axes of symbolic extent. `sizes` takes those extents."""

    function: Callable[..., Any]
    constants: Sequence[Any]
    keywords: Sequence[str]
    single: bool
    results: Sequence[tuple[Shape, Shape, torch.dtype]]
    open_axes: Sequence[tuple[int, int]]
    comparisons: Sequence[Callable[[int, int], bool]]
    sizes: Callable[..., Any]

    def call(self, tensors: Sequence[Any]) -> Any:
        args, kwargs = _arguments(self.constants, self.keywords, tensors)
        return self.function(*args, **kwargs)

    def layouts(self, tensors: Sequence[torch.Tensor]) -> list[tuple[Any, Any, torch.dtype]] | None:
        """The shape, strides and dtype of each result; None for sizes that the trace did not foresee."""
        facts, found = self.sizes(*[tensors[k].shape[axis] for k, axis in self.open_axes])
        if not all(compare(n, 0) for compare, n in zip(self.comparisons, facts, strict=True)):
            return None
        return [(shape, steps, each[2]) for (shape, steps), each in zip(found, self.results, strict=True)]


def _arguments(
    constants: Sequence[Any], keywords: Sequence[str], arrays: Sequence[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    given, count = iter(arrays), len(constants) - len(keywords)
    values = [next(given) if type(x) is str and x == TENSOR else x for x in constants]
    return tuple(values[:count]), dict(zip(keywords, values[count:], strict=True))


def outline(
    function: Callable[..., Any],
    constants: Sequence[Any],
    keywords: Sequence[str],
    kinds: Sequence[tuple[torch.dtype, Sequence[int | None]]],
) -> Outline | str:
    """Or the reason why the call is more than a function from its tensors to new ones."""
    if not kinds or any(dtype not in _DTYPES for dtype, _ in kinds):
        return "it is given no tensor, or one of a dtype that Plait lacks"
    args, kwargs = _arguments(constants, keywords, [Spec(shape, _DTYPES[dtype]) for dtype, shape in kinds])
    with Tracer() as tracer:
        mirror = Mirror(tracer, History(), specs=True, real_numbers=True, overload=None)
        try:
            with mirror.substitutes.quietly():
                given, named = mirror.arguments(args, kwargs)
                result = mirror.fixed(function)(*given, **named)
                leaves = [settled_form(x) for x in (result if type(result) is tuple else [result])]
                mirror.finish()
                if not leaves or any(type(leaf) is not Traced for leaf in leaves):
                    return "it returns something other than a computed array or a tuple of them"
                trace = tracer.finish(leaves)
        except Exception as error:  # the real call will raise it, or fall back
            return f"tracing it without data raised {type(error).__name__}: {error}"
        finally:
            mirror.close()
    # The graph would not know that it depends on memory other than its arguments', or changes any.
    if trace.stores or not all(source.direct for source in mirror.inputs):
        return "it changes an array, or reads one that is not an argument"
    memories = [leaf.memory for leaf in leaves if leaf.memory is not None]
    if len({*map(id, leaves)}) < len(leaves) or len({*memories}) < len(memories):
        return "its results share memory"
    if any(memory.source is not None for memory in memories):
        return "it returns a view of an argument"
    if any(term is SIZES for term in postorder(tracer.guards, subterms)):
        return "what it does depends on the value of a size that changes"
    shapes = [tracer.assume.resolve_all(leaf.extents) for leaf in leaves]
    orders = [named_order("K", (leaf.extents, leaf.element_strides)) for leaf in leaves]
    sizes = [(shape, dense_strides(shape, order)) for shape, order in zip(shapes, orders, strict=True)]
    facts = tracer.assume.facts
    return Outline(
        function,
        constants,
        keywords,
        type(result) is not tuple,
        [(*each, getattr(torch, leaf.dtype.name)) for each, leaf in zip(sizes, leaves, strict=True)],
        [(k, axis) for k, (_, shape) in enumerate(kinds) for axis, n in enumerate(shape) if n is None],
        [compare for compare, _ in facts],
        evaluator(list(mirror.sizes), ([size for _, size in facts], sizes)),
    )

"""Prefetches along the long runs of memory that a kernel walks through in order.

The hardware does that too, but stops at the end of each page, and falls behind where a loop has much else
to load.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from plait.base.sizes import Size, Symbol, bounds, evaluate, linear, symbols, terms
from plait.cpu.prefetch.footprints import Footprint, footprints
from plait.cpu.target import LINE
from plait.loops.expr import Buffer, index
from plait.loops.ir import Block, For, Kernel, Prefetch, Statement, map_blocks, walk

_AHEAD = 4 << 10  # bytes
_LONGEST_STEP = 1 << 10  # bytes: more lines at once would stall the loop
_LONG_RUN = 512 << 10  # bytes: a shorter one is likely to be in a core's own cache
_MOST_RUNS = 8  # in one loop
_TYPICAL = 1 << 20  # for a size that is not known yet


def prefetch_runs(kernel: Kernel) -> Kernel:
    """A kernel that has prefetches of its own is left as it is."""
    if any(isinstance(statement, Prefetch) for statement in walk(kernel.body)):
        return kernel
    fetched: set[Buffer] = set()  # a later pass over one of these finds it in the cache

    def visit(statement: Statement, loops: tuple[For, ...]) -> Statement:
        if isinstance(statement, For):
            loops = (*loops, statement)
            if not any(isinstance(inner, For) for inner in walk(statement.body)):
                runs = [each for each in _leading(statement.body) if each.buffer not in fetched]
                runs = [each for each in runs if _is_long(each, loops)][:_MOST_RUNS]
                fetched.update(each.buffer for each in runs)
                hints = tuple(hint for each in runs for hint in _hints(each, statement))
                return replace(statement, body=(*hints, *statement.body))
        return map_blocks(statement, lambda body: tuple(visit(inner, loops) for inner in body))

    return replace(kernel, body=tuple(visit(statement, ()) for statement in kernel.body))


def _leading(body: Block) -> Iterator[Footprint]:
    """Of the accesses that follow each other through an array, as a stencil's do, the one in front."""
    groups: dict[tuple[Buffer, Size], dict[int, Footprint]] = defaultdict(dict)
    for each in footprints(body):
        if not each.axes and not each.buffer.streamed:
            offset = terms(each.base).get((), 0)
            groups[each.buffer, each.base - offset][offset] = each
    for group in groups.values():
        offsets = sorted(group)
        for offset, following in zip(offsets, [*offsets[1:], None], strict=True):
            if following is None or (following - offset) * group[offset].buffer.dtype.itemsize > _LONG_RUN:
                yield group[offset]


def _step(footprint: Footprint, var: Symbol) -> Size:
    """The bytes by which it moves in one iteration, or 0 if that varies."""
    line = linear(footprint.base, var)
    return 0 if line is None else line[0] * footprint.buffer.dtype.itemsize


def _is_long(footprint: Footprint, loops: Sequence[For]) -> bool:
    """Whether the loops, from the innermost on, each go on about where the one inside has stopped."""
    counters = {loop.var for loop in loops}

    def typical(size: Size) -> int:
        known = {s: 0 if s in counters else int(min(bounds(s.size)[1], _TYPICAL)) for s in symbols(size)}
        return evaluate(size, known)

    run = _step(footprint, loops[-1].var)
    if not isinstance(run, int) or not 0 < run <= _LONGEST_STEP:
        return False
    if run > 4 * typical(footprint.length) * footprint.buffer.dtype.itemsize + LINE:  # it skips most lines
        return False
    for loop in reversed(loops):
        if not 0 < (step := typical(_step(footprint, loop.var))) <= run + run // 4:
            break
        run = max(run, step * typical(loop.stop))
    return run >= _LONG_RUN


def _hints(footprint: Footprint, loop: For) -> Iterator[Prefetch]:
    step, buffer = _step(footprint, loop.var), footprint.buffer
    assert isinstance(step, int)
    for ahead in range(_AHEAD, _AHEAD + step, LINE):
        at = index(footprint.base + ahead // buffer.dtype.itemsize)
        yield Prefetch(buffer, at, footprint.write, line=loop.line)

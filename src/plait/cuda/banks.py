"""Swizzles each shared buffer so that its accesses meet in the banks as little as they can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from plait.base.sizes import Size, Symbol, symbols
from plait.cuda.ir import Swizzle
from plait.cuda.target import WARP, WIDEST_ACCESS
from plait.loops.evaluate import size_function
from plait.loops.expr import Buffer, Index, Intrinsic, Load, subexpressions
from plait.loops.ir import Bind, Block, Store, expressions, walk

_BANKS, _WORD = 32, 4
_ROW = _BANKS * _WORD  # bytes
_SHIFTS = 7


class _Access(NamedTuple):
    first: Size
    bytes: int  # of one thread


def choose_swizzles(body: Block, thread: Symbol) -> dict[Buffer, Swizzle]:
    found: defaultdict[Buffer, set[_Access]] = defaultdict(set)
    for buffer, access in _accesses(body):
        found[buffer].add(access)
    bound = [s for s in walk(body) if isinstance(s, Bind) and isinstance(s.value, Index)]
    swizzles = {}
    for buffer, accesses in found.items():
        itemsize = buffer.dtype.itemsize
        warps = [(_warp(a.first, thread, bound, other), a.bytes) for a in accesses for other in (0, 1)]
        least = (_ROW // itemsize).bit_length() - 1
        choices = [Swizzle(0, 0)] + [Swizzle(least + k, mask) for mask in (1, 3, 7) for k in range(_SHIFTS)]
        costs: list[int] = []
        for swizzle in choices:
            costs.append(
                sum(_conflicts(_moved(at, swizzle, itemsize) * itemsize, width) for at, width in warps)
            )
            if not costs[-1]:
                break
        if best := costs.index(min(costs)):
            swizzles[buffer] = choices[best]
    return swizzles


def _accesses(body: Block) -> Iterator[tuple[Buffer, _Access]]:
    for statement in walk(body):
        nodes = subexpressions(*expressions(statement))
        rows = {e.args[0] for e in nodes if isinstance(e, Intrinsic) and e.name.startswith("load_matrices")}
        found = [(e.buffer, e.args[0], e in rows) for e in nodes if isinstance(e, Load)]
        found += [(statement.buffer, statement.index, False)] if isinstance(statement, Store) else []
        for buffer, at, is_row in found:
            if buffer.memory == "shared" and isinstance(at, Index):
                lanes = at.lanes & -at.lanes if at.stride == 1 else 1
                yield (
                    buffer,
                    _Access(
                        at.base,
                        WIDEST_ACCESS if is_row else min(lanes * buffer.dtype.itemsize, WIDEST_ACCESS),
                    ),
                )


def _warp(at: Size, thread: Symbol, bound: list[Bind], other: int) -> np.ndarray[Any, Any]:
    """The indices in the first warp, with all loops in the iteration `other`."""
    names: defaultdict[str, Any] = defaultdict(lambda: other)
    names[thread.key] = np.arange(WARP)
    for bind in bound:
        if isinstance(bind.value, Index) and thread in symbols(bind.value.base):
            names[bind.symbol.key] = size_function(bind.value.base)(names)
    return np.broadcast_to(size_function(at)(names), WARP)


def _moved(at: np.ndarray[Any, Any], swizzle: Swizzle, itemsize: int) -> np.ndarray[Any, Any]:
    return np.asarray(at ^ (at >> swizzle.shift & swizzle.mask) * (WIDEST_ACCESS // itemsize))


def _conflicts(addresses: np.ndarray[Any, Any], width: int) -> int:
    """Wide accesses are served a part of the warp at a time. A bank gives one word in each pass."""
    unit = max(width, _WORD)
    extra = 0
    for part in (addresses // unit).reshape(unit // _WORD, -1).tolist():
        banks = [place % (_ROW // unit) for place in set(part)]
        extra += max(map(banks.count, banks)) - 1
    return extra

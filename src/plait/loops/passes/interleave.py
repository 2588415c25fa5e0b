"""Turns neighbouring strided accesses into contiguous ones and shuffles.

Vectors with one stride and consecutive bases are the columns of a small matrix in memory. Reading its
rows and transposing them in registers is several times faster than gathering each column. This is
what makes transposes, and vectors that run across short rows, fast.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from plait.base.sizes import Size, terms
from plait.loops.expr import Buffer, Expr, Index, Load, Var, index, load, rewrite, shuffle, subexpressions
from plait.loops.ir import Block, Let, Statement, Store, expressions, map_blocks, map_expressions, walk

T = TypeVar("T")
_MAX_COLUMNS = 16


def interleave_accesses(block: Block) -> Block:
    block = tuple(map_blocks(statement, interleave_accesses) for statement in block)
    return _stores(_loads(block))


def _runs(accesses: Iterable[tuple[Buffer, Expr, T]]) -> Iterator[tuple[Buffer, Index, list[list[T]]]]:
    """Each run of columns: its buffer, the index of the first, and the accesses to each column."""
    groups: dict[tuple[Buffer, Size, Size, int], dict[int, list[T]]] = defaultdict(lambda: defaultdict(list))
    for buffer, at, access in accesses:
        if isinstance(at, Index) and at.stride not in (0, 1, -1) and _is_power_of_two(at.lanes):
            offset = terms(at.base).get((), 0)
            groups[buffer, at.base - offset, at.stride, at.lanes][offset].append(access)
    for (buffer, base, stride, lanes), columns in groups.items():
        while columns:
            first, count = min(columns), 1
            while first + count in columns and count != stride and count < _MAX_COLUMNS:
                count += 1
            if count != stride:
                count = min(1 << count.bit_length() - 1, lanes)
            run = [columns.pop(first + k) for k in range(count)]
            if count == stride or count >= 4:
                yield buffer, index(base + first, stride, lanes), run


def _is_power_of_two(n: int) -> bool:
    return n & (n - 1) == 0


def _join(parts: list[Expr]) -> Expr:
    """The vectors end to end, followed by as many spare lanes as make their number a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [shuffle(range(2 * a.lanes), a, b) for a, b in pairs]
    return parts[0]


def _columns(vectors: list[Expr]) -> list[Expr]:
    """The k columns of the row-major matrix that k vectors hold."""
    count, lanes = len(vectors), vectors[0].lanes
    if not _is_power_of_two(count):
        whole = _join(vectors)
        return [shuffle(range(k, count * lanes, count), whole) for k in range(count)]
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [shuffle(range(odd, 2 * lanes, 2), a, b) for odd in (0, 1) for a, b in pairs]
    return vectors


def _loads(block: Block) -> Block:
    found = subexpressions(*[expr for statement in block for expr in expressions(statement)])
    plain = [e for e in found if isinstance(e, Load) and e.buffer.memory == "input" and len(e.args) == 1]
    done: dict[Expr, Expr] = {}
    for buffer, at, run in _runs((e.buffer, e.args[0], e) for e in plain):
        count, lanes = len(run), at.lanes
        vectors: list[Expr]
        if count == at.stride:
            vectors = [load(buffer, index(at.base + k * lanes, 1, lanes)) for k in range(count)]
        else:
            rows: list[Expr] = [load(buffer, index(at.base + r * at.stride, 1, count)) for r in range(lanes)]
            vectors = [_join(rows[r : r + lanes // count]) for r in range(0, lanes, lanes // count)]
        for loads, column in zip(run, _columns(vectors), strict=True):
            done.update(dict.fromkeys(loads, column))
    if not done:
        return block
    return tuple(map_expressions(s, lambda root: rewrite(root, lambda expr: expr, done)) for s in block)


def _stores(block: Block) -> Block:
    """Holds back the stores of a packed run until its last, where nothing in between reads the output."""
    stores = [(i, s) for i, s in enumerate(block) if isinstance(s, Store) and s.buffer.memory == "output"]
    changed: dict[int, list[Statement]] = {}
    for buffer, at, run in _runs((s.buffer, s.index, (i, s)) for i, s in stores if s.mask is None):
        places = [i for column in run for i, _ in column]
        between = walk(block[min(places) : max(places) + 1])
        read = subexpressions(*[expr for statement in between for expr in expressions(statement)])
        if not len(places) == len(run) == at.stride or any(
            isinstance(e, Load) and e.buffer is buffer for e in read
        ):
            continue
        columns: list[Expr] = []
        for ((i, store),) in run:
            var = Var(buffer.dtype, store.value.lanes, (), "column")
            changed[i] = [Let(var, store.value, store.line)]
            columns.append(var if var.lanes == at.lanes else shuffle([0] * at.lanes, var))
        whole, count, lanes = _join(columns), len(run), at.lanes
        for start in range(0, count * lanes, lanes):
            value = shuffle([e % count * lanes + e // count for e in range(start, start + lanes)], whole)
            changed[max(places)].append(
                Store(buffer, index(at.base + start, 1, lanes), value, None, store.line)
            )
    return tuple(new for i, old in enumerate(block) for new in changed.get(i, [old]))

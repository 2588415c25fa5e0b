"""The decisions for one kernel on a CPU: vector widths, tiles, and which loops go to the threads."""

from __future__ import annotations

from dataclasses import dataclass

from plait.auto.anchors import SMALL, elements
from plait.auto.groups import ENOUGH_TASKS, SHORT, Group, Run, vector_run, volume
from plait.auto.turning import transposed_run, turned_inputs, turned_loop, turned_rows_collide
from plait.cpu.target import LINE, Target
from plait.graph.indexing import domain
from plait.graph.ir import Cast, Gather, Graph, Input, Node, Output, Reduce
from plait.graph.reductions import REDUCTIONS, SHORT_CHAIN

CHAIN = 16  # additions in float32 before a sum moves to float64
CACHE_BYTES = 1 << 19  # what a core can count on keeping between two passes
_WIDE_TILE = 1024  # columns: enough of each row for the hardware to prefetch along it
NARROW_TILE = 256  # columns: the least that is still read at nearly full speed
_TALL = 2048  # rows: more cannot be walked down in narrow tiles without missing the TLB
_LIGHT = 40  # the cost up to which a body is cheap enough to repeat
_HEAVY = 200  # the cost from which even two copies of a body take too long to compile
_MOST_COLUMNS = 8
_POLYNOMIAL = 12  # the cost of the cheapest elementary function
_STREAMED_BYTES = 24 << 20  # a kernel that moves more overruns the last-level cache


@dataclass(frozen=True, slots=True)
class Tiling:
    native: int  # lanes in a register
    narrowest: int  # lanes in a vector along a short loop
    widest: int  # lanes in a vector of several registers, whose chains of instructions overlap
    tile: int  # elements of the shared vector loop that the members finish together; 0 for one vector
    streams: int  # rows of a tile that are read at once, from places far apart; 0 for neighbouring rows
    ahead: bool  # neighbouring rows of a tile are reduced in blocks, each loaded during the one before
    chain: int  # steps in float32 before a reduction moves to float64
    transposed: Run | None  # a shared loop along which an input is contiguous, though vectors are not
    outer: bool  # threads share the shared loops, rather than each member's own
    unroll: bool  # short loops are worth writing out

    def lanes(self, run: Run) -> int:
        if self.transposed is not None:
            return self.native
        return min(self.widest, max(self.narrowest, covering(run.length)))


def choose_tiling(group: Group, target: Target, pipelined: bool) -> Tiling:
    size, vector = group.largest.size, group.vector
    # What is computed once for a row, such as the float64 division of a mean, does not narrow the vectors.
    costs = {node: cost for member in group.members.values() for node, cost in member.cone.items()}
    parts = [n for n in costs if n is group.largest.node or 2 * elements(domain(n)) >= size]
    widths, cost = [n.dtype.itemsize for n in parts], sum(costs[n] for n in parts)
    itemsize = max(widths)
    native = min(target.vector_bytes // itemsize, 32)
    own = volume(private := group.private[group.largest.node])
    across_short_rows = vector is not None and vector.distance > 0.9 and own > 1
    # Each lane has small matrices of its own. Their loops are written out, and so overlap by themselves.
    matrices = vector is not None and own > 2 * SHORT and all(run.is_short_inside(vector) for run in private)
    # Vectors across short rows are shuffled out of one register for each column of each array.
    columns = volume(_short_rows(group))
    crowded = columns > 1 and columns * len(_large_arrays(group)) > _MOST_COLUMNS
    if group.cost > _HEAVY or matrices or crowded:
        widest = native
    else:
        widest = native * (2 if cost > _LIGHT or across_short_rows or columns > 1 else 4)
    if 2 * sum(costs[n] for n in parts if isinstance(n.op, Gather)) > cost > _LIGHT:
        widest = native * 4  # each step of a search waits for the last, so only other lanes can overlap it
    reductions = {node: node.op for node in group.members if isinstance(node.op, Reduce)}
    welford = any(REDUCTIONS[op.name].settles for op in reductions.values())
    if welford:  # its state fills the registers, so a vector is just a cache line
        widest = max(native, LINE // min(widths))
        if vector is not None and widest == native < vector.length <= 2 * native:  # or it takes two passes
            widest *= 2
    squares = any(turned_loop(group, node) for node in group.members)
    if squares or turned_inputs(group):
        widest = native
    tasks = volume(run for run in group.shared if run is not vector)
    tile = streams = 0
    ahead = False
    if vector is not None:
        if squares:  # a wider tile would walk along too many rows of the array that lies across it
            tiles = [n for n in (NARROW_TILE, NARROW_TILE // 4) if tasks * vector.length >= ENOUGH_TASKS * n]
            tile = max(tiles, default=0) if turned_rows_collide(group) else 0
        elif own > 2 * SHORT and not matrices and _large_arrays(group):
            fitting = [
                columns
                for columns in (_WIDE_TILE, NARROW_TILE, widest)
                if tasks * vector.length >= ENOUGH_TASKS * columns
                and (group.passes < 2 or own * columns * itemsize <= CACHE_BYTES)
            ]
            tile = fitting[0] if fitting and own <= _TALL else min(_WIDE_TILE, covering(vector.length))
            # The hardware prefetches along several distant rows, but not back and forth among near ones.
            ahead = pipelined and tile > widest and welford and all(map(_is_welford_of_input, reductions))
            if tile > widest and not ahead:
                streams = (16 if welford else 8) // (1 if len(_large_arrays(group)) <= 2 else 2)
        tasks *= -(-vector.length // (tile or widest))
    # Ending a chain is dear where it merges Welford's states, or drains a polynomial's long latency.
    dearest = max(member.cone.get(n, 0) for member in group.members.values() for n in parts)
    polynomial = vector is None and group.passes > 1 and dearest >= _POLYNOMIAL
    chain = SHORT_CHAIN if ahead or (polynomial and not welford) else CHAIN
    transposed = transposed_run(group)
    # Tiny arrays get one schedule whatever their lengths, so that one general kernel serves them all.
    tiny = size <= SMALL // 8
    unroll = not tiny and (group.cost <= _LIGHT or transposed is None)
    outer = tasks >= ENOUGH_TASKS or size <= SMALL
    return Tiling(
        native, widest if tiny else native, widest, tile, streams, ahead, chain, transposed, outer, unroll
    )


def _short_rows(group: Group) -> list[Run]:
    """The loops of a pointwise kernel that lie between the lanes of its vectors."""
    return [] if any(group.private.values()) else [r for r in group.shared if r.is_short_inside(group.vector)]


def _is_welford_of_input(node: Node) -> bool:
    assert isinstance(node.op, Reduce)
    (operand,) = node.args
    return node.op.name == "welford" and isinstance(
        (operand.args[0] if isinstance(operand.op, Cast) else operand).op, Input
    )


def covering(length: int) -> int:
    return 1 << (length - 1).bit_length()


def _large_arrays(group: Group) -> set[Node | None]:
    """The arrays that the kernel walks through once, unlike small ones that it reads again and again."""
    accesses = [access for each in group.accesses.values() for access in each]
    return {access.node for access in accesses if access.weight >= group.largest.size > SMALL}


def is_streamed(output: Output, fusion: Graph, group: Group, tiling: Tiling) -> bool:
    """Whether an output is written in whole, aligned cache lines, and would not stay in the cache anyway."""
    node = output.node
    arrays = (*fusion.inputs, *[other.node for other in fusion.outputs])
    sizes = {array: elements(array.shape) * array.dtype.itemsize for array in arrays}
    large = sizes[node] >= _STREAMED_BYTES // 8 and sum(sizes.values()) >= _STREAMED_BYTES
    if not large or isinstance(node.op, Reduce) or output.strides is not None:
        return False
    vector = group.vector or vector_run(group.private[node])
    store = next(access for access in group.accesses[node] if access.node is node)
    columns = volume(_short_rows(group))
    if vector is None or store.stride(vector.factors(node)[-1]) != columns:
        return False
    length, itemsize = vector.length * columns, node.dtype.itemsize
    whole_lines = length * itemsize % LINE == 0 or length == elements(node.shape)
    return whole_lines and tiling.lanes(vector) * columns * itemsize >= LINE

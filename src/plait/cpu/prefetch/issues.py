"""What becomes of issues, commits and waits.

An issue that only copies from inputs into a ring becomes prefetches. The copy is made when its consumer is
about to run, into a single version, or not at all if that can read the input in place. Any other issue runs
at once, which is always legal, and what it will read in the next iteration is prefetched.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from plait.base.sizes import Size, Symbol, substitute, symbols
from plait.cpu.prefetch.footprints import Footprint, footprints
from plait.cpu.prefetch.in_place import in_place
from plait.cpu.prefetch.spreading import at_once
from plait.cpu.prefetch.work import Work
from plait.cpu.target import LINE, Target
from plait.loops.expr import Buffer, Call, Index, subexpressions
from plait.loops.ir import (
    Accumulate,
    Allocate,
    Bind,
    Block,
    Commit,
    Dot,
    For,
    If,
    Issue,
    Kernel,
    Statement,
    Wait,
    While,
    allocate,
    expressions,
    is_block,
    map_blocks,
    walk,
)
from plait.loops.substitute import relocate
from plait.pipeline import inline_iterations
from plait.pipeline.accesses import accesses, allocations, buffers_used
from plait.pipeline.rings import Ring


def lower_async(kernel: Kernel, target: Target) -> Kernel:
    statements = list(walk(kernel.body))
    if any(isinstance(statement, Issue | Commit | Wait) for statement in statements):
        copies = {ring: s.body for s in statements if isinstance(s, Issue) for ring in _filled_rings(s)}
        lowering = _Lowering(copies, Work.of(kernel, target.vector_bytes))
        kernel = replace(kernel, body=lowering.block(kernel.body, None, {}, []))
    return inline_iterations(kernel)


def _filled_rings(issue: Issue) -> list[Ring]:
    """The rings that an issue writes, if it computes nothing and could as well run whenever they are read."""
    private = allocations(issue.body)
    found = [access for access in accesses(issue.body) if access.buffer not in private]
    written = list(dict.fromkeys(access.buffer for access in found if access.writes))
    rings = [b for b in written if isinstance(b, Ring) and b.writers == 1 and not isinstance(b.tile, Ring)]
    inner = list(walk(issue.body))
    computes = any(isinstance(s, Dot | Accumulate | While) for s in inner) or any(
        isinstance(expr, Call) for s in inner for expr in subexpressions(*expressions(s))
    )
    pure = all(access.buffer.memory == "input" or access.buffer in rings for access in found)
    return rings if pure and not computes else []


class _Lowering:
    """`copies` has the statements that fill each ring that the CPU does without."""

    def __init__(self, copies: Mapping[Ring, Block], work: Work) -> None:
        self.copies, self.work = copies, work

    def block(
        self, block: Block, loop: For | None, known: Mapping[Symbol, Size], ahead: list[Footprint]
    ) -> Block:
        """Adds to `ahead` what `loop` should prefetch. `known` has the iterations that are bound in it."""
        result: list[Statement] = []
        for position, statement in enumerate(block):
            match statement:
                case Commit() | Wait():
                    pass
                case Bind(symbol, Index(base=value)):
                    rest = self.with_copies(block[position + 1 :], symbol)
                    rest = self.block(rest, loop, {**known, symbol: substitute(value, known)}, ahead)
                    return (*result, statement, *rest) if rest else tuple(result)
                case Issue():
                    result += self.issue(statement, loop, known, ahead)
                case For():
                    result.append(self.loop(statement))
                case Allocate(buffers, body):
                    kept = tuple(buffer for buffer in buffers if buffer not in self.copies)
                    if body := self.block(body, loop, known, ahead):
                        result.append(replace(statement, buffers=kept, body=body))
                case _:
                    new = map_blocks(statement, lambda body: self.block(body, loop, known, ahead))
                    result += () if isinstance(new, If) and not (new.body or new.otherwise) else (new,)
        return tuple(result)

    def loop(self, loop: For) -> For:
        ahead: list[Footprint] = []
        body = self.block(loop.body, None if is_block(loop.kind) else loop, {}, ahead)
        if not body:  # a prologue
            return replace(loop, body=at_once(ahead, loop.line, self.work))
        if ahead:
            ahead += [each.at({loop.var: loop.var.size + 1}) for each in self.allocating_stores(body)]
        inner = {s.symbol for s in walk(body) if isinstance(s, Bind)}
        # Even past the last iteration: that is often where the next run of this loop begins.
        wanted = [each for each in ahead if loop.var in each.symbols and inner.isdisjoint(each.symbols)]
        hints = tuple(footprint.prefetches(loop.line) for footprint in dict.fromkeys(wanted))
        return replace(loop, body=(Issue(0, hints, loop.line), *body) if hints else body)

    def issue(
        self, issue: Issue, loop: For | None, known: Mapping[Symbol, Size], ahead: list[Footprint]
    ) -> Block:
        reads = [each for each in footprints(issue.body) if not each.write]
        if rings := self.deferred(issue):
            if loop is None or loop.var not in symbols(known.get(rings[0].var, 0)):
                return at_once(reads, issue.line, self.work)
            ahead += [each.at(known) for each in reads]
            return ()
        if loop is not None:
            ahead += [each.at(known).at({loop.var: loop.var.size + 1}) for each in reads]
        return (Allocate((), issue.body, issue.line),)

    def deferred(self, issue: Issue) -> list[Ring]:
        """One that only came to look like a copy, by reading another in place, stays where it is."""
        return [ring for ring in _filled_rings(issue) if ring in self.copies]

    def with_copies(self, block: Block, iteration: Symbol) -> Block:
        """The statements of one iteration, each after the copies that it is the first to need."""
        kept: list[Buffer] = []
        while found := self.first_reader(block, iteration):
            position, ring = found
            rings = [other for other, copy in self.copies.items() if copy is self.copies[ring]]
            tiles = [replace(each.tile) for each in rings]  # new ones wherever the iteration is written out
            back: dict[Buffer, tuple[Buffer, Size]] = {
                each: (tile, -each.offset) for each, tile in zip(rings, tiles, strict=True)
            }
            copy, rest = relocate(self.copies[ring], back), relocate(block[position:], back)
            direct = in_place(copy, tiles[0], rest) if len(tiles) == 1 else None
            block = (*block[:position], *(direct or (*copy, *rest)))
            kept += () if direct else tiles
        return allocate(kept, block)

    def first_reader(self, block: Block, iteration: Symbol) -> tuple[int, Ring] | None:
        for position, statement in enumerate(block):
            if not (isinstance(statement, Issue) and self.deferred(statement)):
                for ring in buffers_used((statement,)):
                    if isinstance(ring, Ring) and ring in self.copies and ring.var == iteration:
                        return position, ring
        return None

    def allocating_stores(self, block: Block) -> list[Footprint]:
        """A store that misses the cache must read its line first, unless it is streamed."""
        stores = [each for each in footprints(block) if each.write and not each.buffer.streamed]
        return [each for each in stores if self.work.typical(each.bytes) >= LINE]

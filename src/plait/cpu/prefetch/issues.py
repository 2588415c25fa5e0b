"""What becomes of issues, commits and waits.

An issue that only copies from inputs into a ring becomes prefetches. The copy is made when its consumer is
about to run, into a single version, or not at all if that can read the input in place. Any other issue runs
at once, which is always legal, and what it will read in the next iteration is prefetched.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from plait.base.sizes import Size, Symbol, applications, dot, linear, substitute, symbols
from plait.cpu.prefetch.footprints import LINE, Footprint, footprints
from plait.cpu.prefetch.spreading import at_once, typical_bytes
from plait.loops.expr import Buffer, Call, Expr, Index, Load, index, load, rewrite, subexpressions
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
    Store,
    Wait,
    While,
    allocate,
    expressions,
    is_block,
    map_blocks,
    map_expressions,
    walk,
    windows,
)
from plait.loops.substitute import relocate
from plait.pipeline import inline_iterations
from plait.pipeline.accesses import accesses, allocations
from plait.pipeline.rings import Ring


def lower_async(kernel: Kernel) -> Kernel:
    statements = list(walk(kernel.body))
    if any(isinstance(statement, Issue | Commit | Wait) for statement in statements):
        copies = {ring: s.body for s in statements if isinstance(s, Issue) for ring in _filled_rings(s)}
        kernel = replace(kernel, body=_Lowering(copies).block(kernel.body, None, {}, []))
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

    def __init__(self, copies: Mapping[Ring, Block]) -> None:
        self.copies = copies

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
            return replace(loop, body=at_once(ahead, loop.line))
        if ahead:
            plain = inline_iterations(Kernel((), (), body)).body
            ahead += [each.at({loop.var: loop.var.size + 1}) for each in _allocating_stores(plain)]
        inner = {s.symbol for s in walk(body) if isinstance(s, Bind)}
        # Even past the last iteration: that is often where the next run of this loop begins.
        wanted = [each for each in ahead if loop.var in each.symbols and inner.isdisjoint(each.symbols)]
        hints = tuple(footprint.prefetches(loop.line) for footprint in dict.fromkeys(wanted))
        return replace(loop, body=(Issue(0, hints, loop.line), *body) if hints else body)

    def issue(
        self, issue: Issue, loop: For | None, known: Mapping[Symbol, Size], ahead: list[Footprint]
    ) -> Block:
        reads = [each for each in footprints(issue.body) if not each.write]
        if rings := _filled_rings(issue):
            if loop is None or loop.var not in symbols(known.get(rings[0].var, 0)):
                return at_once(reads, issue.line)
            ahead += [each.at(known) for each in reads]
            return ()
        if loop is not None:
            ahead += [each.at(known).at({loop.var: loop.var.size + 1}) for each in reads]
        return (Allocate((), issue.body, issue.line),)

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
            direct = _in_place(copy, tiles[0], rest) if len(tiles) == 1 else None
            block = (*block[:position], *(direct or (*copy, *rest)))
            kept += () if direct else tiles
        return allocate(kept, block)

    def first_reader(self, block: Block, iteration: Symbol) -> tuple[int, Ring] | None:
        for position, statement in enumerate(block):
            if not (isinstance(statement, Issue) and _filled_rings(statement)):
                for ring in (access.buffer for access in accesses((statement,))):
                    if isinstance(ring, Ring) and ring in self.copies and ring.var == iteration:
                        return position, ring
        return None


def _allocating_stores(block: Block) -> list[Footprint]:
    """A store that misses the cache must read its line first, unless it is streamed."""
    return [
        each
        for each in footprints(block)
        if each.write and not each.buffer.streamed and typical_bytes(each) >= LINE
    ]


def _in_place(copy: Block, tile: Buffer, readers: Block) -> Block | None:
    """The readers with the source in the place of `tile`, if `copy` is plain loops and that is as cheap."""
    nest = list(walk(copy))
    match [s for s in nest if not isinstance(s, For | If | Allocate)]:
        case [
            Store(_, Index(lanes=1, base=to), Load(buffer=source, args=(Index(lanes=1, base=base),)), None)
        ]:
            pass
        case _:
            return None
    counters = [s.var for s in nest if isinstance(s, For)]
    steps: list[tuple[Size, Size]] = []  # in the tile and in the source, outermost first
    for var in counters:
        ours, theirs = linear(to, var), linear(base, var)
        if ours is None or theirs is None or not symbols(ours[0], theirs[0]).isdisjoint(counters):
            return None
        to, base = ours[1], theirs[1]
        if steps and steps[-1][0] * theirs[0] == steps[-1][1] * ours[0]:
            steps.pop()
        steps.append((ours[0], theirs[0]))

    def address(at: Size) -> Size:
        digits = []
        for step, _ in steps:
            digits.append(at // step)
            at -= digits[-1] * step
        return base + dot(digits, [step for _, step in steps])

    done: dict[Expr, Expr] = {}
    for statement in walk(readers):
        if any(window.array.buffer is tile for window in windows(statement)):
            return None
        for expr in subexpressions(*expressions(statement)):
            if isinstance(expr, Load) and expr.buffer is tile:
                at, *mask = expr.args
                if not isinstance(at, Index) or at.lanes > 1:
                    return None
                there = address(at.base - to)
                if not {*applications(there)} <= {*applications(at.base), *applications(base)}:
                    return None
                done[expr] = load(source, index(there), *mask)

    def redirect(block: Block) -> Block:
        return tuple(
            map_blocks(map_expressions(s, lambda root: rewrite(root, lambda expr: expr, done)), redirect)
            for s in block
        )

    return redirect(readers)

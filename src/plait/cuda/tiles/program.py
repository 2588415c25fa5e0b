"""From a tile kernel, whose copies and products are still whole, to a thread program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from plait.base.sizes import Size, Symbol, product
from plait.cuda.ir import ThreadProgram, block_symbol
from plait.cuda.target import MOST_THREADS, WARP
from plait.cuda.tiles import tensor_cores
from plait.cuda.tiles.assign import Assignment, register_shapes
from plait.cuda.tiles.products import Products, is_chained
from plait.cuda.tiles.spread import Spreader
from plait.cuda.tiles.sweeps import Product, Sweep, is_spread, sweeps_of
from plait.loops.expr import Buffer, index
from plait.loops.forwarding import forward_copies
from plait.loops.ir import (
    Allocate,
    Array,
    Bind,
    Block,
    Copy,
    Dot,
    For,
    If,
    Kernel,
    Nested,
    Statement,
    allocate,
    expressions,
    is_block,
    map_blocks,
)
from plait.loops.substitute import all_of

_USUAL_THREADS = 128
_MOST_PRODUCT_THREADS = 256  # with more, a thread could not have all its registers
# The registers that a thread's part of one tile may take before a block gets more threads.
_PLAIN_SHARE, _MULTIPLY_ADD_SHARE, _TENSOR_CORE_SHARE = 32, 64, 128


def distribute(kernel: Kernel) -> ThreadProgram:
    ids: list[Symbol] = []
    body = kernel.body
    while len(body) == 1 and isinstance(body[0], For) and is_block(body[0].kind):
        ids.append(body[0].var)
        body = body[0].body
    blocks = product(symbol.limit or 0 for symbol in ids)
    binds = []
    rest: Size = block_symbol(blocks).size
    for k, symbol in reversed(list(enumerate(ids))):
        binds.append(Bind(symbol, index(rest % (symbol.limit or 0) if k else rest)))
        rest //= symbol.limit or 0
    distributor = _Distributor(forward_copies(body, _loads_scratch))
    body = (*reversed(binds), *distributor.block(distributor.body))
    return ThreadProgram(replace(kernel, body=body), distributor.threads, blocks, writes_once=False)


def _loads_scratch(copy: Copy) -> bool:
    """Products read shared memory where it lies, such as the ring of a pipeline that is written by hand."""
    memories = copy.source.array.buffer.memory, copy.target.array.buffer.memory
    return memories == ("shared", "local") and not copy.source.margins


def _threads(sweeps: Sequence[Sweep], products: Sequence[Product], chained: bool) -> int:
    """Enough for vectors of four, and more if the tiles would fill the registers."""
    largest = max([sweep.size for sweep in sweeps] + [math.prod(p.shape) for p in products], default=1)
    threads = min(max(largest // 4, WARP), _USUAL_THREADS)
    if not products:
        threads = max(threads, min(largest // _PLAIN_SHARE, MOST_THREADS // 2))
    for each in products:
        words = math.prod(each.shape) * max(each.dot.c.array.buffer.dtype.itemsize // 4, 1)
        share = _TENSOR_CORE_SHARE if tensor_cores.fits(each.dot) else _MULTIPLY_ADD_SHARE
        wanted = words // (_PLAIN_SHARE if chained else share)
        wanted = min(wanted, each.shape[0] * 2) if chained else wanted  # a warp has at least 16 rows
        threads = max(threads, min(wanted, _MOST_PRODUCT_THREADS))
    return 1 << (threads - 1).bit_length()


class _Distributor:
    def __init__(self, body: Block) -> None:
        self.works: dict[int, list[Sweep | Product]] = {}
        self.survey(body)
        shapes = register_shapes(self.all_works())
        if any(isinstance(w, Product) and w.dot.c.array.buffer not in shapes for w in self.all_works()):
            self.works.clear()
            self.survey(body := _with_own_results(body, set(shapes)))
            shapes = register_shapes(self.all_works())
        self.body = body
        sweeps = [work for work in self.all_works() if isinstance(work, Sweep)]
        products = [work for work in self.all_works() if isinstance(work, Product)]
        chained = is_chained(products, sweeps)
        self.threads = _threads(sweeps, products, chained)
        assignment = Assignment(sweeps, shapes, self.threads)
        self.products = Products(products, assignment, chained)
        assignment.complete()
        assignment.share({each.dot.c.array.buffer for each in products}, self.products.uses())
        self.spreader = Spreader(assignment)

    def all_works(self) -> list[Sweep | Product]:
        return [work for works in self.works.values() for work in works]

    def survey(self, block: Block) -> None:
        """Statements are known by `id`, since comparing them would walk their bodies."""
        for statement in block:
            if isinstance(statement, Dot):
                self.works[id(statement)] = [Product(statement)]
            elif is_spread(statement):
                self.works[id(statement)] = list(sweeps_of(statement))
            else:
                if expressions(statement):
                    self.works[id(statement)] = [Sweep((), all_of(()), map_blocks(statement, lambda _: ()))]
                if isinstance(statement, Nested):
                    self.survey(statement.body + (statement.otherwise if isinstance(statement, If) else ()))

    def block(self, block: Block) -> Block:
        result: list[Statement] = []
        for position, statement in enumerate(block):
            works = self.works.get(id(statement), [])
            if isinstance(statement, Dot) or is_spread(statement):
                for work in works:
                    if isinstance(work, Product):
                        result += self.products.statements(work, self.spreader)
                    else:
                        result += allocate(*self.spreader.sweep(work))
                continue
            new = map_blocks(statement, self.block)
            if isinstance(new, Allocate):
                new = replace(new, buffers=tuple(map(self.spreader.home, new.buffers)))
            for work in works:  # a test or a binding, which all threads evaluate alike
                assert isinstance(work, Sweep)
                copies, (*before, head) = self.spreader.sweep(work)
                bodies = iter(
                    (new.body, new.otherwise) if isinstance(new, If) else (getattr(new, "body", ()),)
                )
                new = map_blocks(head, lambda _, bodies=bodies: next(bodies))  # type: ignore[misc]
                if copies:  # what it binds must stay in scope
                    return (*result, *allocate(copies, (*before, new, *self.block(block[position + 1 :]))))
            result.append(new)
        return tuple(result)


def _with_own_results(block: Block, in_registers: set[Buffer]) -> Block:
    """A product whose result must lie in shared memory works on a copy."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Dot) and statement.c.array.buffer not in in_registers:
            c, line = statement.c, statement.line
            buffer = Buffer("product", c.array.buffer.dtype, "local", math.prod(c.shape))
            own = Array.packed(buffer, c.shape).whole
            first = (Copy(c, own, line=line),) * statement.accumulates
            result.append(Allocate((buffer,), (*first, replace(statement, c=own), Copy(own, c, line=line))))
        else:
            result.append(map_blocks(statement, lambda inner: _with_own_results(inner, in_registers)))
    return tuple(result)

"""Chooses each product's form and layout, and brings its factors to where that form reads them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from plait.base.sizes import Shape
from plait.cuda.tiles import multiply_add, tensor_cores
from plait.cuda.tiles.assign import Assignment
from plait.cuda.tiles.factors import Shared
from plait.cuda.tiles.layouts import Layout
from plait.cuda.tiles.spread import Spreader
from plait.cuda.tiles.sweeps import Product, Sweep
from plait.loops.expr import Buffer, Expr, const, index, load
from plait.loops.ir import Block, Statement, Store, Window, allocate


def is_chained(products: Sequence[Product], sweeps: Sequence[Sweep]) -> bool:
    """Whether the left factor of a product comes from the result of one, as attention's weights do."""
    reached, count = {product.dot.c.array.buffer for product in products}, 0
    while count != len(reached):
        count = len(reached)
        for sweep in sweeps:
            if any(read.buffer in reached for read in sweep.reads):
                reached.update(buffer for buffer, _ in sweep.writes if buffer.memory == "local")
    return any(product.dot.a.array.buffer in reached for product in products)


class Products:
    def __init__(self, products: Sequence[Product], assignment: Assignment, chained: bool) -> None:
        self.products, self.assignment = products, assignment
        self.on_cores: set[Product] = set()
        threads = assignment.threads
        for product in sorted(products, key=lambda product: not tensor_cores.fits(product.dot)):
            c = product.dot.c.array.buffer
            if tensor_cores.fits(product.dot):
                layout = tensor_cores.result_layout(product.shape, threads, chained)
            else:
                layout = multiply_add.result_layout(product.shape, threads, c.dtype.itemsize, chained)
            access = assignment.factor_access(product, product.dot.c)
            assert access is not None
            assignment.give(c, layout.through(access))
            if tensor_cores.fits(product.dot) and self.layout(product) == layout:
                self.on_cores.add(product)

    def layout(self, product: Product, window: Window | None = None) -> Layout:
        """Of its result, or of a factor that is all of a tile in registers, along the window's axes."""
        window = window or product.dot.c
        access = self.assignment.factor_access(product, window)
        assert access is not None
        return self.assignment.tiles[window.array.buffer].through(access.inverse())

    def finds_left_factor(self, product: Product) -> bool:
        """Whether it can use `a` where it lies in registers."""
        a, assignment = product.dot.a, self.assignment
        access, held = assignment.factor_access(product, a), assignment.tiles.get(a.array.buffer)
        if access is None or held is None:
            return False
        if product in self.on_cores:
            return (
                held.serving(tensor_cores.left_layout(self.layout(product), a.shape[1]), access) is not None
            )
        whole = (
            access.matches(a.shape, assignment.shapes[a.array.buffer]) and a.array.buffer.dtype.itemsize >= 4
        )
        return whole and multiply_add.can_exchange(self.layout(product, a), a.shape[1], self.layout(product))

    def uses(self) -> dict[Buffer, list[bool]]:
        found: dict[Buffer, list[bool]] = {}
        for product in self.products:
            found.setdefault(product.dot.a.array.buffer, []).append(self.finds_left_factor(product))
            found.setdefault(product.dot.b.array.buffer, []).append(False)
        return found

    def statements(self, product: Product, spreader: Spreader) -> Block:
        dot, layout, thread = product.dot, self.layout(product), spreader.thread
        c = spreader.home(dot.c.array.buffer)
        copies: list[Buffer] = []
        body: list[Statement] = []

        def shared(window: Window) -> Shared:
            if window.array.buffer not in spreader.tiles:
                return Shared(spreader.home(window.array.buffer), window)
            copy, statements = spreader.converted(window.array.buffer)
            copies.append(copy)
            body.extend(statements)
            return Shared(copy, window)

        b = shared(dot.b.transposed((1, 0)))
        a = None if self.finds_left_factor(product) else shared(dot.a)
        if not dot.accumulates:
            body += layout.each(lambda at: [Store(c, index(layout.register(at)), const(0, c.dtype))])
        if product in self.on_cores:
            left = a or self.fragments(product, spreader)
            body += tensor_cores.multiply(dot, left, b, c, layout, thread)
        else:
            body += multiply_add.multiply(dot, a or self.held(product, spreader), b, c, layout, thread)
        return allocate(copies, tuple(body))

    def fragments(self, product: Product, spreader: Spreader) -> Callable[[Shape], Expr]:
        a = product.dot.a
        access, buffer = self.assignment.factor_access(product, a), a.array.buffer
        wanted = tensor_cores.left_layout(self.layout(product), a.shape[1])
        register = access and spreader.tiles[buffer].serving(wanted, access)
        assert register is not None
        return lambda coordinates: load(spreader.home(buffer), index(register(coordinates)))

    def held(self, product: Product, spreader: Spreader) -> multiply_add.Held:
        layout = self.layout(product, product.dot.a)
        return multiply_add.Held(spreader.home(product.dot.a.array.buffer), layout, layout.register)

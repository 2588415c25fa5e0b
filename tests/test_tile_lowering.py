"""The copies that lowering saves, and the cases in which it must not save them."""

import numpy as np
import pytest
from kernel_helpers import assert_same, randoms, target  # noqa: F401

import plait
import plait.lang as pl
from plait.base.sizes import Symbol
from plait.cpu.target import AVX2
from plait.cpu.tiles import expand_tiles
from plait.lang.arguments import Argument
from plait.lang.recording import trace_kernel
from plait.loops.expr import Holds, Load, subexpressions
from plait.loops.ir import Copy, Dot, For, If, Store, expressions, walk
from plait.loops.printer import format_kernel
from plait.tiles.lower import lower_tiles

M, N = (Symbol(name, 0, 1 << 40).size for name in "mn")


def lowered(function, *shapes, grid=()):
    last = len(shapes) - 1
    arguments = [Argument(f"x{k}", np.dtype("float32"), s, writable=k == last) for k, s in enumerate(shapes)]
    return lower_tiles(trace_kernel(function, arguments, grid), AVX2, in_place=True)


def of_kind(block, kind):
    return [statement for statement in walk(block) if isinstance(statement, kind)]


def test_an_interior_tile_is_neither_copied_nor_masked():
    def double(x, y):
        at = pl.program_id(0) * 4, pl.program_id(1) * 64
        pl.store(y, at, pl.load(x, at, (4, 64)) * 2)

    kernel = lowered(double, (M, N), (M, N), grid=(pl.cdiv(M, 4), pl.cdiv(N, 64)))
    at_edges = [copy for test in of_kind(kernel.body, If) for copy in of_kind(test.otherwise, Copy)]
    assert at_edges == of_kind(kernel.body, Copy) and len(at_edges) == 2
    stores = of_kind(kernel.body, Store)
    assert stores and all(store.mask is None for store in stores)
    found = subexpressions(*[expr for store in stores for expr in expressions(store)])
    assert not any(isinstance(e, Holds) or (isinstance(e, Load) and len(e.args) > 1) for e in found)


def test_tiles_that_provably_fit_need_no_test():
    def move(x, y):
        pl.store(y, (0, pl.program_id(0) * 16), pl.load(x, (pl.program_id(0) * 16, 0), (16, 16)).T)

    kernel = expand_tiles(lowered(move, (64, 16), (16, 64), grid=(4,)), AVX2)
    assert not of_kind(kernel.body, If) and "shuffle" in format_kernel(kernel)


def test_an_accumulator_stays_in_one_buffer():
    def decayed(a, b, c):
        @pl.for_loop(0, a.shape[1], 32, init_args=[pl.constant((16, 16), "float32", 0)])
        def loop(k, acc):
            return pl.dot(pl.load(a, (0, k), (16, 32)), pl.load(b, (k, 0), (32, 16)), acc * 0.5)

        pl.store(c, (0, 0), loop[0])

    loop = next(
        s for s in of_kind(lowered(decayed, (16, N), (N, 16), (16, 16)).body, For) if of_kind(s.body, Dot)
    )
    (dot,) = of_kind(loop.body, Dot)
    assert not of_kind(loop.body, Copy)
    assert {store.buffer for store in of_kind(loop.body, Store)} == {dot.c.array.buffer}
    assert dot.a.array.buffer.memory == dot.b.array.buffer.memory == "input"


@pytest.mark.parametrize(
    ("finish", "rows", "columns"),
    [
        (np.tanh, True, True),
        (lambda x: x / x.sum(1, keepdims=True), True, False),
        (lambda x: x[::-1], False, False),
    ],
)
def test_a_ragged_product_is_cut_to_what_is_used(finish, rows, columns):
    def product(a, b, c):
        pl.store(c, (0, 0), finish(pl.dot(pl.load(a, (0, 0), (32, 8)), pl.load(b, (0, 0), (8, 32)))))

    (dot,) = of_kind(lowered(product, (M, 8), (8, N), (M, N)).body, Dot)
    assert (dot.rows is not None, dot.columns is not None) == (rows, columns)


@pytest.mark.usefixtures("target")
def test_a_carry_that_feeds_other_rows_is_not_cut():
    @plait.kernel("(16,16),(m,m)->(m,m)")
    def power(a, like, c):
        w = pl.load(a, (0, 0), (16, 16))
        pl.store(c, (0, 0), pl.for_loop(3, init_args=[w])(lambda _, x: pl.dot(w, x))[0])

    a = np.sign(randoms((16, 16)))
    assert_same(power(a, np.empty((5, 5), "float32")), np.linalg.matrix_power(a, 4)[:5, :5])


UPDATES = {
    "transposed": lambda x, y: (x.T + 1, y),
    "reversed": lambda x, y: (x[::-1] + x, y),
    "read by the other": lambda x, y: (x + 1, y + x.sum(0)),
    "read by a reduction": lambda x, y: (x - x.max(0), y),
    "swapped views": lambda x, y: (y.T, x[::-1]),
    "twice the same": lambda x, y: (x + y,) * 2,
    "its own factor": lambda x, y: (dot(x, y, x) % 5, y),
    "accumulated and kept": lambda x, y: (dot(y, y, x) % 5, x),
}


def dot(a, b, acc):
    return acc + a @ b if isinstance(a, np.ndarray) else pl.dot(a, b, acc)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_carried_value_is_overwritten_only_when_that_is_safe(update):
    @plait.kernel("(2,40,40)->(2,40,40)")
    def steps(x, y):
        start = [pl.load(x, (k, 0, 0), (40, 40)) for k in range(2)]
        for k, value in enumerate(pl.for_loop(3, init_args=start)(lambda _, *pair: update(*pair))):
            pl.store(y, (k, 0, 0), value)

    pair = x = np.round(randoms((2, 40, 40)) * 3) + 0
    for _ in range(3):
        pair = update(*pair)
    assert_same(steps(x), np.stack(pair))


@pytest.mark.usefixtures("target")
def test_a_loaded_tile_keeps_its_value_when_the_array_changes():
    @plait.kernel("(n)->(n)")
    def shift(x, y):
        old = pl.load(y, (0,), (64,))
        pl.for_loop(2)(lambda i: pl.store(y, (i * 32,), pl.load(x, (i * 32,), (32,))))
        pl.store(y, (64,), old + 1)
        pl.store(y, (1,), pl.load(y, (0,), (64,)) * 2)

    x, y = randoms(128), randoms(128, seed=1)
    expected = np.concatenate([x[:1], x[:64] * 2, y[1:64] + 1])
    assert_same(shift(x, y), expected)


@pytest.mark.usefixtures("target")
def test_a_store_is_kept_though_only_a_product_reads_it_again():
    @plait.kernel("(4,16)->(4,16),(4,4)")
    def keep(x, kept, gram):
        pl.store(kept, (0, 0), pl.load(x, (0, 0), (4, 16)))
        tile = pl.load(kept, (0, 0), (4, 16))
        pl.store(gram, (0, 0), pl.dot(tile, tile.T))

    x = np.round(randoms((4, 16)) * 3)
    kept, gram = keep(x)
    assert_same(kept, x)
    assert_same(gram, x @ x.T)


def test_a_mask_of_indices_is_computed_only_where_it_matters():
    def clipped(x, y):
        i = pl.program_id(0) * 64
        mask = (i + pl.arange(64) < x.shape[0] - 5) & (2 * pl.arange(64) + i >= 3)
        pl.store(y, (i,), pl.load(x, (i,), (64,), mask=mask) + 1, mask=mask)

    body = lowered(clipped, (N,), (N,), grid=(pl.cdiv(N, 64),)).body
    rare = [id(inner) for test in of_kind(body, If) for inner in walk(test.otherwise)]
    usual = [s for s in of_kind(body, Copy | Store) if id(s) not in rare]
    assert usual and all(isinstance(s, Store) and s.buffer.dtype == "float32" for s in usual)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("block", [4, 32])
@pytest.mark.parametrize("compare", [np.less, np.less_equal, np.greater, np.greater_equal])
def test_masks_of_indices_at_every_place_in_a_tile(block, compare):
    @plait.kernel("(n),(m)->(n),(n)", grid=lambda n: (pl.cdiv(n, block),))
    def masked(x, limit, loaded, stored):
        i = pl.program_id(0) * block
        mask = compare(limit.shape[0] - pl.arange(block), i)
        pl.store(loaded, (i,), pl.load(x, (i,), (block,), fill=-1, mask=mask))
        pl.store(stored, (i,), pl.load(x, (i,), (block,)) * 2, mask=mask)

    x = randoms(100)
    for limit in (0, 30, 31, 32, 33, 63, 64):
        loaded, stored = masked(x, np.empty(limit))
        assert_same(loaded, np.where(compare(limit, np.arange(100)), x, -1))
        assert_same(stored, np.where(compare(limit, np.arange(100)), x * 2, 0))

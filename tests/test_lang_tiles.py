"""Tiles and memory operations, on every target."""

import functools

import ml_dtypes
import numpy as np
import pytest
from guard_pages import guarded
from kernel_helpers import assert_same, gemm, on_tiles, randoms, target  # noqa: F401

import plait
import plait.lang as pl
from plait.cpu.storage import plan_storage

pytestmark = pytest.mark.usefixtures("target")
BF16 = ml_dtypes.bfloat16
X, Y = randoms((5, 7)), randoms((5, 7), seed=1)

EXACT = {
    "operators": lambda x, y: (x + y) * 3 - abs(-y) / 2 + x**2 + 7 // y + x % 2,
    "comparisons": lambda x, y: (x < y) & ~(x >= 0.5) | (x == y) ^ (y < 1),
    "where and clip": lambda x, y: np.where(x > y, x.clip(-1).clip(max=1), np.maximum(y, 0)),
    "casts": lambda x, y: (x * 50).astype("int8") * 3 + y.astype("float16"),
    "extremes": lambda x, y: x.max(axis=1, keepdims=True) - np.min(y, axis=0) + x.argmax(),
    "slices": lambda x, y: x[1:4, ::2] + y[::-2, 3:] + x[0, -1] + y[2, None, :4],
    "views": lambda x, y: x.T.reshape(-1) + np.flip(y).ravel() + np.broadcast_to(x[0], (5, 7)).flatten(),
    "joins": lambda x, y: np.concatenate([x, y[:2]]) + np.stack(list(x.T[:, :1]) * 1),
    "splits": lambda x, y: (
        np.split(x, [3], axis=1)[1] * np.zeros_like(y, shape=(4,)) + divmod(x, 2)[0][:, 3:]
    ),
    "real arrays": lambda x, y: (
        x * np.arange(7, dtype="float32") + np.ones((5, 1), "float32") + [[1], [2], [3], [4], [5]]
    ),
    "augmented assignment": lambda x, y: _accumulate(x, y),
    "empty tiles": lambda x, y: np.concatenate([x[:0], y]) + x[:, :0].sum(axis=1, keepdims=True),
}


def _accumulate(x, y):
    total = x = x + 0
    total = total + 0
    total += y
    return total - x


@pytest.mark.parametrize("name", EXACT)
def test_numpy_on_tiles(name):
    assert_same(on_tiles(EXACT[name], X, Y), EXACT[name](X, Y))


ROUNDED = {
    "elementary": lambda x, y: np.exp(x) * np.tanh(y) + np.log1p(abs(x)) + abs(x) ** y,
    "moments": lambda x, y: (x - x.mean(0)) / np.sqrt(x.var(0) + 1) + y.sum() + np.linalg.norm(y),
    "products": lambda x, y: x @ y.T + np.dot(x[0], y[1]) + x @ y[0] + np.einsum("ik,jk->ij", x, y),
    "batched products": lambda x, y: np.stack([x, y]) @ y.T + np.outer(x[:, 0], y[:, 0]),
    "a fused function": lambda x, y: plait.fuse(lambda a: np.exp(a) / np.exp(a).sum())(x) + y,
}


@pytest.mark.parametrize("name", ROUNDED)
def test_rounded_numpy_on_tiles(name):
    found, expected = on_tiles(ROUNDED[name], X, Y), ROUNDED[name](X, Y)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5)


def f32(*values):
    return np.array(values, "float32")


PITFALLS = {
    "max of nan": (lambda x: x.max(), f32(np.nan, 6, 8), np.float32(np.nan)),
    "argmax of nan": (lambda x: x.argmax(), f32(np.inf, np.nan), 1),
    "no contraction": (lambda x: np.sqrt(x * x - x[::-1] * x[::-1]), f32(0.1, 0.1), f32(0, 0)),
    "half overflow": (lambda x: x * x / x, np.float16([300]), np.float16([np.inf])),
    "floor division": (lambda x: x // [2, -2, -2], np.array([-7, 7, -7]), [-4, -4, 3]),
    "remainder": (lambda x: x % [2, -2, -2], np.array([-7, 7, -7]), [1, -1, -1]),
    "cdiv": (lambda x: pl.cdiv(x, np.array([2, -2, -2])), np.array([-7, 7, -7]), [-3, -3, 4]),
    "by zero": (lambda x: x[0] // x[1:] + x[0] % x[1:], np.array([-(2**63), 0, -1]), [0, -(2**63)]),
    "wrapping": (lambda x: (x * 30 + 30).astype("int64"), np.int8([4]), [-106]),
    "through bfloat16": (lambda x: x.astype(BF16).astype("float32"), f32(1 + 2**-12, 3.14), f32(1, 3.140625)),
    "padding lanes": (lambda x: x.max(1), -np.ones((3, 4), "float32"), f32(-1, -1, -1)),
    "padding in sums": (lambda x: np.exp(x).sum(), np.zeros(10, "float32"), np.float32(10)),
    "variance": (lambda x: x.var(), np.tile(f32(99_999, 100_001), 2048), np.float32(1)),
    "full precision": (
        lambda x: pl.dot(x, np.eye(16, dtype="float32")),
        np.full((16, 16), 1 + 2**-12, "float32"),
        np.full((16, 16), 1 + 2**-12, "float32"),
    ),
}


@pytest.mark.parametrize("name", PITFALLS)
def test_pitfalls(name):
    function, array, expected = PITFALLS[name]
    assert_same(on_tiles(function, array), expected)


def test_a_long_sum_does_not_drift(target):  # noqa: F811
    count = 2**14 if target == "sim" else 2**20
    found = on_tiles(lambda x: x.sum(0), np.full((count, 2), 0.1, "float32"))
    np.testing.assert_allclose(found, count / 10, rtol=1e-6)


@pytest.mark.parametrize(
    ("left", "right", "acc", "result"),
    [
        ("float32", "float32", None, "float32"),
        ("float64", "float64", "float64", "float64"),
        ("float16", "float16", None, "float32"),
        (BF16, BF16, "float32", "float32"),
        ("float16", BF16, "float16", "float32"),
        ("float32", "float32", "float64", "float64"),
        ("int8", "int8", "int32", "int32"),
    ],
)
def test_dot(left, right, acc, result):
    a, b, c = randoms((7, 19), left), randoms((19, 21), right, 1), randoms((7, 21), acc or result, 2)
    found = on_tiles(lambda a, b, c: pl.dot(a, b, c if acc else None), a, b, c)
    assert found.dtype == result
    expected = a.astype("f8") @ b.astype("f8") + c.astype("f8") * bool(acc)
    np.testing.assert_allclose(found, expected, atol=1e-12 if left == "float64" else 1e-5)


@pytest.mark.parametrize(("m", "k", "n"), [(16, 8, 16), (33, 21, 19), (1, 1, 1), (5, 0, 3), (0, 4, 4)])
def test_gemm(m, k, n, target):  # noqa: F811
    a, b = guarded(randoms((m, k))), guarded(randoms((n, k), seed=1).T)
    np.testing.assert_allclose(gemm.on(target)(a, b), a.astype("f8") @ b, atol=1e-5)


def padded(array, starts, shape, fill):
    """What a load gives, element by element."""
    result = np.full(shape, fill, array.dtype)
    for offsets in np.ndindex(shape):
        index = [
            start + offset
            for start, offset in zip(starts, (0,) * (len(starts) - len(shape)) + offsets, strict=True)
        ]
        if all(0 <= i < n for i, n in zip(index, array.shape, strict=True)):
            result[offsets] = array[tuple(index)]
    return result


FAR = [2**63 - 1, 2**63 - 3, -(2**63), 2**62, -(2**62), 2**32, -(2**32)]
STARTS = [
    (0, 0),
    (-2, -3),
    (3, 4),
    (-1, 6),
    (5, 0),
    (0, -9),
    (1, 1),
    *[(n, 0) for n in FAR],
    *[(0, n) for n in FAR],
]


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("shape", [(3, 9), (9,), ()])
def test_edges(shape, at_end):
    @plait.kernel(f"(m,n),(),()->({','.join(map(str, shape))}),(m,n),(m,n)")
    def move(x, i, j, tile, stored, added):
        pl.store(tile, (0,) * len(shape), pl.load(x, (i, j), shape, fill=-1))
        pl.store(stored, (i, j), pl.constant(shape, "float32", 2))
        pl.atomic_add(added, (i, j), pl.constant(shape, "float32", 2))

    x, places = guarded(X, at_end), np.arange(X.size).reshape(X.shape)
    for starts in STARTS:
        tile, stored, added = move(x, *starts, None, guarded(Y, at_end), guarded(Y, at_end))
        assert_same(tile, padded(X, starts, shape, -1))
        touched = np.isin(places, padded(places, starts, shape, -1))
        assert_same(stored, np.where(touched, 2, Y))
        assert_same(added, np.where(touched, Y + 2, Y))


def test_constant_offsets_may_be_any_int():
    @plait.kernel("(n)->(3,4)")
    def far(x, y):
        for row, start in enumerate((2**70, -(2**70), -2)):
            pl.store(y, (row, 0), pl.load(x, (start,), (4,), fill=9))

    assert_same(far(f32(1, 2, 3)), [f32(9, 9, 9, 9), f32(9, 9, 9, 9), f32(9, 9, 1, 2)])


def test_masks():
    @plait.kernel("(m,n)->(m,n),(m,n),(m,n)")
    def masked(x, loaded, stored, added):
        rows, columns = pl.arange(8)[:, None], pl.arange(8)
        tile = pl.load(x, (0, 0), (8, 8), fill=x.shape[0], mask=rows <= columns)
        pl.store(loaded, (0, 0), tile)
        pl.store(stored, (0, 0), 3, mask=tile > 0)
        pl.atomic_add(added, (0, 0), tile, mask=columns % 2 == 0)
        pl.store(added, (0, 0), tile, mask=x.shape[0] < 0)

    loaded, stored, added = masked(guarded(X))
    assert_same(loaded, np.where(np.arange(5)[:, None] <= np.arange(7), X, 5))
    assert_same(stored, (loaded > 0) * np.float32(3))
    assert_same(added, np.where(np.arange(7) % 2 == 0, loaded, 0))


@pytest.mark.parametrize("dtype", ["int64", "int8", "uint64"])
def test_gather(dtype):
    @plait.kernel("(m,n),(k),(l)->(k,l),(l)")
    def pick(x, rows, columns, y, first, *, k, l):  # noqa: E741
        j = pl.load(columns, (0,), (l,))
        pl.store(y, (0, 0), pl.gather(x, (pl.load(rows, (0,), (k,))[:, None], j), fill=-1))
        pl.store(first, (0,), pl.gather(x, (0, j)))

    rows, columns = (
        np.array([4, -1, 0, 5, -(2**63)]).astype(dtype),
        np.array([6, 7, -7, 2**62 + 9, 1]).astype(dtype),
    )
    found, first = pick(guarded(X), rows, columns)
    assert_same(found, [[padded(X, (int(i), int(j)), (), -1) for j in columns] for i in rows])
    assert_same(first, [padded(X, (0, int(j)), (), 0) for j in columns])


def test_a_captured_array_is_a_table():
    table = np.array([5, 6, 7], ">i2")
    assert_same(
        on_tiles(lambda x: pl.gather(table, (x,), fill=-1), np.array([2, 3, 0])), np.int16([7, -1, 5])
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_scatter(dtype):
    @plait.kernel("(n),(n)->(4),(4)")
    def spread(values, where, last, total, *, n):
        index, tile = pl.load(where, (0,), (n,)), pl.load(values, (0,), (n,))
        pl.scatter(last, (index,), tile)
        pl.scatter(total, index, tile, add=True)

    values, where = np.arange(1, 9).astype(dtype), np.array([3, 0, 3, -1, 4, 0, 3, 2**62])
    last, total = spread(values, where, *[guarded(np.full(4, 50, dtype)) for _ in range(2)])
    assert_same(last, np.array([6, 50, 50, 7], dtype))
    assert_same(total, np.array([58, 50, 50, 61], dtype))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_programs_add_atomically(dtype, target):  # noqa: F811
    @plait.kernel("(n)->(2),()", grid=lambda n: (n,))
    def count(x, bins, total):
        pl.scatter(bins, (pl.arange(4) % 2,), 1, add=True)
        pl.atomic_add(total, (), pl.load(x, (pl.program_id(0),), ()))

    n = 50_000 if target == "cpu" else 20
    bins, total = count(np.ones(n, dtype))
    assert_same(bins, np.full(2, 2 * n, dtype))
    assert_same(total, np.array(n, dtype))


def test_memory_operations_keep_their_order():
    @plait.kernel("(8)->(8),(8)")
    def shuffle(x, y, z):
        scratch = pl.alloc((2, 8), "float32")
        pl.store(y, (0,), pl.load(x, (0,), (8,)))
        before = pl.load(y, (0,), (8,))
        pl.store(y, (1,), before)
        pl.store(scratch, (0, 0), np.stack([before, pl.load(y, (0,), (8,))]))
        kept = pl.load(scratch, (1, 0), (8,))
        pl.store(scratch, (1, 0), kept * 0)
        pl.store(z, (0,), before * 100 + kept + pl.gather(scratch, (1, pl.arange(8))))

    x = np.arange(1, 9, dtype="float32")
    y, z = shuffle(x)
    assert_same(y, f32(1, 1, 2, 3, 4, 5, 6, 7))
    assert_same(z, x * 100 + y)


@pytest.mark.host
def test_large_tiles_stay_off_the_stack(target):  # noqa: F811
    rows = 8 if target == "sim" else 2048

    @plait.kernel("()->(4)", grid=(4,))
    def big(x, y):
        scratch = pl.alloc((rows, 2048), "float32")
        pl.store(scratch, (0, 0), pl.constant((rows, 2048), "float32", x + pl.program_id(0)))
        pl.store(y, (pl.program_id(0),), pl.load(scratch, (0, 0), (rows, 2048)).mean())

    assert_same(big(np.float32(1)), f32(1, 2, 3, 4))


@pytest.mark.host
def test_tiles_that_are_dead_give_their_memory_to_later_ones():
    def workspace(steps):
        @plait.kernel("(m,n)->(m,n)")
        def grow(x, y):
            kept = pl.load(x, (0, 0), (512, 1024)) + 1

            @pl.for_loop(x.shape[0])
            def loop(i):
                for _ in range(steps):
                    pl.store(y, (0, 0), pl.load(y, (0, 0), (512, 1024)) + kept)

        x = randoms((3, 5), "int32")
        assert_same(grow.on("cpu")(x), (x + 1) * 3 * steps)
        return plan_storage(grow.on("cpu").compile(x).kernels[0]._tiles.loops.body).worker_bytes

    assert workspace(6) == workspace(2)


PICKS = {
    "row": lambda t, i: t[i],
    "column": lambda t, i: t[:, i],
    "from the end": lambda t, i: t[..., -1 - i],
    "element": lambda t, i: t[i, None, 2 * i],
    "window": lambda t, i: t[i : i + 2, ::-2],
    "block": lambda t, i: t[1:, 4 * i : (i + 1) * 4 + 2 : 2],
    "of a view": lambda t, i: t.T[::-1][i + 1],
    "of a broadcast": lambda t, i: np.broadcast_to(t[:, :1] * 2, (5, 20))[i, i : i + 9],
    "nothing": lambda t, i: t[i, i:i],
}


@pytest.mark.parametrize("name", PICKS)
@pytest.mark.parametrize("source", ["loop", "memory"])
def test_run_time_indices_of_a_tile(name, source, target):  # noqa: F811
    def pick(tile, i):
        return PICKS[name](tile, i).ravel()

    @plait.kernel("(m,n),(k)->(k,p)")
    def picks(x, order, y):
        tile = pl.load(x, (0, 0), (5, 20))

        @pl.for_loop(4, stages=2)
        def loop(i):
            j = i if source == "loop" else pl.load(order, (i,), ())
            pl.store(y, (i, 0), pick(tile, j))

    x, order = guarded(randoms((5, 20))), np.int8([0, 1, 2, 3] if source == "loop" else [2, 0, 3, 1])
    expected = np.stack([pick(x, int(i)) for i in order])
    assert_same(picks(x, order, np.zeros_like(expected)), expected)


def test_a_carried_tile_is_indexed_by_its_loop(target):  # noqa: F811
    @plait.kernel("(n,n),(n)->(n)")
    def solve(lower, b, x, *, n):
        matrix = pl.load(lower, (0, 0), (n, n))

        @pl.for_loop(n, init_args=[pl.load(b, (0,), (n,))])
        def loop(i, rest):
            return np.where(pl.arange(n) > i, rest - matrix[:, i] * rest[i], rest)

        pl.store(x, (0,), loop[0])

    lower, x = np.tril(randoms((19, 19), "int32"), -1) + np.eye(19, dtype="int32"), randoms(19, "int32")
    assert_same(solve(lower, lower @ x), x)
    assert "failed" not in solve.on("cpu").compile(lower, x).source("graph")


def test_a_scan_by_shifts_and_a_long_chain_of_views(target):  # noqa: F811
    def scan(tile):
        for shift in (1, 2, 4, 8, 16, 32):
            tile = tile + np.concatenate([np.zeros((2, shift), "int32"), tile[:, :-shift]], 1)
        return tile

    x = randoms((2, 64), "int32")
    assert_same(on_tiles(scan, x), np.cumsum(x, 1, "int32"))
    assert_same(on_tiles(lambda tile: functools.reduce(lambda t, _: t[::-1], range(1101), tile), x), x[::-1])


def test_stores_cast_within_a_kind():
    @plait.kernel("(2)->(2),(2),(2)")
    def narrow(x, half, small, wide):
        tile = pl.load(x, (0,), (2,))
        pl.store(half, (0,), tile)
        pl.store(small, (0,), tile.astype("int64") + 255)
        pl.store(wide, (0,), pl.program_id(0) + 200)

    outputs = narrow(
        np.array([1 + 2**-12, 3.14]), np.zeros(2, BF16), np.zeros(2, "int8"), np.zeros(2, "uint8")
    )
    for found, expected in zip(outputs, ([1, 3.140625], [0, 2], [200, 0]), strict=True):
        assert found.tolist() == expected


WEAK = {
    "float32": lambda x, n: x.astype("float32") / n * n**-0.5 + (n - 1) / 2,
    "float16": lambda x, n: np.where(x > 1, x.astype("float16"), n) + np.maximum(x.astype("float16"), n),
    "bfloat16": lambda x, n: x.astype(BF16) * n,
    "int8": lambda x, n: x.astype("int8") * (n // 10) + n % 7 + (n > 3),
    "uint8 compared": lambda x, n: (x.astype("uint8") < n) & (x.astype("uint8") > -n),
    "clip": lambda x, n: x.astype("int8").clip(-n, n) + np.clip(x.astype("float32"), 0, n - 298),
    "beside an array": lambda x, n: np.where(x > 1, n, np.float32([1, 2, 3, 4])),
    "an array clipped": lambda x, n: np.clip(np.float32([1, 2, 3, 4]), 0, n - 298),
    "select": lambda x, n: np.select([x > 2, x > 0], [n - 1, x.astype("float32")], default=n),
    "select by name": lambda x, n: np.select(condlist=[x > 1], choicelist=[x.astype("int16")], default=n),
    "bools": lambda x, n: x.astype("int8") * ((n > 1) + (n > 2)) - ((n > 1) & (n < 2)) * 1,
    "a NumPy function": lambda x, n: x.astype("float32") * np.sqrt(n) + np.minimum(n, 4),
    "negative": lambda x, n: (
        x + (-n - 1) // 7 * 1000 + (1 - n) % 7 * 10 + n // -7 + pl.cdiv(-n, 7) + (-n >> 3)
    ),
}


@pytest.mark.parametrize("name", WEAK)
def test_sizes_promote_like_python_ints(name):
    x = np.arange(300) % 4
    expected = WEAK[name](x[:4], 300)

    @plait.kernel("(n)->(4)", out=lambda x: expected)
    def run(x, y):
        result = WEAK[name](pl.load(x, (0,), (4,)), x.shape[0])
        assert result.dtype == expected.dtype
        pl.store(y, (0,), result)

    np.testing.assert_allclose(run(x).astype("f8"), expected.astype("f8"), rtol=1e-7)


def test_a_size_beyond_a_narrow_dtype_gives_the_exact_result_wrapped():
    @plait.kernel("(n)->(4,2)")
    def run(x, y):
        tile, n = pl.load(x, (0,), (2,)), x.shape[0]
        pl.store(y, (0, 0), np.stack([np.minimum(tile, n), tile // n, tile % n, tile + n]))

    assert run(np.int8([100, -100] * 130)).tolist() == [[100, -100], [0, -1], [100, -96], [104, -96]]


def test_index_arithmetic_wraps_as_int64_does():
    @plait.kernel("(n)->()", out=plait.Spec((), "int64"))
    def run(x, y):
        n = x.shape[0] << 30
        pl.store(y, (), (n * n * 3 + n) // 7 + (n * n * 3 < 0))

    n = 2**31
    assert run(np.zeros(2)) == (n * n * 3 + n - 2**64) // 7 + 1


def test_the_grid():
    @plait.kernel("->(2,3,4)", grid=(2, 3, 4), out=plait.Spec((2, 3, 4), "int32"))
    def place(y):
        i, j, k = map(pl.program_id, range(3))
        pl.store(y, (i, j, k), (i * pl.num_programs(1) + j) * pl.num_programs(2) + k)

    assert_same(place(), np.arange(24, dtype="int32").reshape(2, 3, 4))


@pytest.mark.parametrize("mask", [lambda x, _: x == 0, lambda x, tile: tile != x, lambda x, _: x > 0])
def test_a_buffer_cannot_be_compared(mask):
    @plait.kernel("(n)->(n)")
    def run(x, y):
        tile = pl.load(x, (0,), (4,))
        pl.store(y, (0,), np.where(mask(x, tile), 1, tile))

    with pytest.raises(TypeError, match=r"(?s)`x` is a buffer.*pl\.load"):
        run(np.zeros(4))

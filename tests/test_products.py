"""Products in fused functions. The data are small whole numbers, so that results are NumPy's very bits."""

import contextlib
import os
import random

import numpy as np
import pytest
from fusing import assert_same, strict
from guard_pages import guarded
from ml_dtypes import bfloat16
from targets import COMPILED, MACHINE_CODE, SOURCE
from tracing import agree, cases, compiled

import plait
import plait.lang as pl
from plait import compiler
from plait.graph.ir import Library
from plait.library import fusions
from plait.runtime import blas, threads
from plait.trace import current
from plait.trace.calls import call_library

EXAMPLES = int(os.environ.get("PLAIT_TEST_EXAMPLES", "120")) // 3
INF, NAN = np.inf, np.nan


def whole(*shape, dtype="f4", seed=0):
    return np.random.default_rng([seed, *shape]).choice([-2, -1, 1, 2, 3], shape).astype(dtype)


def methods(fn, *args):
    """What each step is."""
    steps = strict(fn).explain(*args).split("\n\n")[1:]
    return [
        next((name for name in ("GEMM", "syrk", "gemv", "flash") if name in step), "plain") for step in steps
    ]


@pytest.fixture
def counts(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    compiler.clear_memory()
    compiler.counts.clear()
    return compiler.counts


X, W, BIAS = whole(3, 20, 24), whole(24, 40), whole(40)


@pytest.mark.parametrize(
    "fn",
    cases(
        """
        x @ w
        np.maximum(x @ w + b, 0) * 2 + x[..., :1]
        (h := x @ w + b, h * h, h > 0, h.astype("i2"))
        (x @ w + b * 2).reshape(3, 20, 5, 8).transpose(0, 2, 1, 3) - b.reshape(5, 1, 8)
        (w.T @ x.mT).mT + b
        np.einsum("btk,kn->nbt", x, w) / 3
        np.einsum("bthd,hdn->btn", x.reshape(3, 20, 4, 6), w.reshape(4, 6, 40))
        np.tensordot(x, x, ([0, 1], [0, 1]))
        x[::-1, 1:, 3:] @ w[:2:-1, 1::2]
        np.broadcast_to(x[0], x.shape) @ w
        (x * 0.5) @ w.astype("f8")
        x @ x.mT
        (x @ w)[None] + np.where(b > 0, b, -np.inf)
        """,
        "x, w, b",
    ),
)
def test_neighbours_join_one_gemm(fn):
    assert methods(fn, X, W, BIAS) == ["GEMM"]
    for at_end in (False, True):
        assert agree(fn, *[guarded(array, at_end) for array in (X, W, BIAS)], how=compiled)


@pytest.mark.parametrize(
    ("fn", "steps"),
    [
        (lambda x, w, b: np.maximum(x @ w, 0) @ w.T + x, "GEMM GEMM"),
        (lambda x, w, b: abs(x @ w) * (x @ w[::-1]), "GEMM GEMM"),
        (lambda x, w, b: (y := x @ w + b) - y.max(-1, keepdims=True), "GEMM plain"),
        (lambda x, w, b: (x - x.max(-1, keepdims=True)) ** 4 % 5 @ w, "plain GEMM"),
        (lambda x, w, b: x @ w + b.sum(), "plain GEMM"),
        (lambda x, w, b: (y := x @ x.mT) + y.mT, "GEMM plain"),
        (lambda x, w, b: (x @ w)[:, ::2] + 1, "GEMM plain"),
        (lambda x, w, b: np.concatenate([x, x], -1) @ np.concatenate([w, -w[::-1]]), "plain GEMM"),
        (lambda x, w, b: x.transpose(1, 0, 2).reshape(20, 72) @ x.reshape(72, 20), "plain GEMM"),
        (lambda x, w, b: (h := x % 2, h @ w, (h @ w).sum(0)), "plain GEMM plain"),
        (lambda x, w, b: np.maximum(w @ b, 0), "plain"),
        (lambda x, w, b: x[..., :3] @ w[:3] + b, "plain"),
        (lambda x, w, b: x.reshape(-1, 4, 4) @ x.reshape(-1, 4, 4), "plain"),
        (lambda x, w, b: x.reshape(-1, 4, 6) @ x.reshape(-1, 6, 4), "GEMM" if COMPILED == "cpu" else "plain"),
        (lambda x, w, b: x.astype("i1") * 50 @ w.astype("i1"), "GEMM"),
        (lambda x, w, b: (x > 2) @ (w > 2), "plain"),
        (lambda x, w, b: x @ np.ones_like(w), "plain"),
    ],
)
def test_where_the_cuts_are(fn, steps):
    assert methods(fn, X, W, BIAS) == steps.split()
    assert_same(strict(fn)(X, W, BIAS), fn(X, W, BIAS))


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "i4"])
def test_batches_of_small_matrices(dtype):
    """Later shapes meet the general kernels of earlier ones."""
    product = strict(lambda a, b: a @ b - a[..., :1])
    for at_end, (m, k, n) in enumerate(
        [(7, 9, 5), (6, 11, 7), (8, 8, 8), (5, 5, 5), (20, 64, 33), (47, 4, 17)]
    ):
        a, b = (guarded(whole(30, *shape, dtype=dtype), at_end % 2) for shape in ((m, k), (k, n)))
        assert_same(product(a, b), a @ b - a[..., :1])


def test_gelu_and_a_residual_in_the_epilogue():
    def layer(x, w, b, residual):
        h = x @ w / 8 + b
        return 0.5 * h * (1 + np.tanh(0.8 * (h + 0.044715 * h**3))) + residual

    args = whole(70, 90), whole(90, 130), whole(130), whole(70, 130)
    assert methods(layer, *args) == ["GEMM"]
    np.testing.assert_allclose(strict(layer)(*args), layer(*args), rtol=1e-6, atol=1e-6, strict=True)


@pytest.mark.parametrize("half", [np.float16, bfloat16])
@pytest.mark.parametrize("shapes", [((20, 3000), (3000, 20)), ((20, 3000), (3000,))])
def test_halves_accumulate_in_float32_and_round_before_the_epilogue(half, shapes):
    a, b = (abs(whole(*shape)).astype(half) for shape in shapes)
    expected = (a.astype("f4") @ b.astype("f4")).astype(half).astype("f4") + 1
    assert_same(strict(lambda a, b: np.dot(a, b).astype("f4") + 1)(a, b), expected)


@pytest.mark.parametrize("order", "CF")
def test_a_prologue_does_not_reach_the_padding(order):
    def dequantised(x, w, scale):
        return (x + 1) @ (w.astype("f4") * scale)

    x, w, scale = abs(whole(8, 37)), abs(whole(37, 50, dtype="i1")).copy(order), abs(whole(50))
    scale[3] = INF  # 0 * inf beyond the last term would make it NaN
    assert methods(dequantised, x, w, scale) == ["GEMM"]
    assert_same(strict(dequantised)(x, w, scale), dequantised(x, w, scale))


def test_infinities_and_nan_stay_in_their_rows_and_columns():
    a, b = whole(50, 70), whole(70, 45)
    a[3, 69], a[49, 0], b[0, 44], b[5, 7], a[8, 5] = INF, NAN, -INF, INF, 0
    with np.errstate(invalid="ignore"):
        assert_same(strict(np.matmul)(a, b), (a[:, :, None] * b).sum(1))


@pytest.mark.parametrize("size", [16, 200])
def test_float32_is_not_narrowed(size):
    x = np.full((size, size), 1 + 2**-12, "f4")
    assert_same(strict(np.matmul)(x, np.eye(size, dtype="f4")), x)


def test_empty_products():
    assert_same(strict(np.matmul)(np.ones((10, 0)), np.ones(0)), np.zeros(10))
    assert_same(strict(lambda a, b: a @ b + 1)(np.ones((40, 0)), np.ones((0, 30))), np.ones((40, 30)))
    assert_same(strict(lambda a, b: (a @ b)[:0] * 2)(X, W), np.ones((0, 20, 40), "f4"))


def test_one_program_takes_every_size(counts):
    def layer(x, w, b):
        return np.maximum(x @ w.T + b, 0)

    specs = [plait.Spec((None,) * rank, "float32") for rank in (3, 2, 1)]
    program = strict(layer).compile(*specs)
    for batch, m, n, k in [
        (2, 70, 300, 500),
        (1, 1, 1, 1),
        (3, 5, 7, 0),
        (0, 5, 7, 9),
        (2, 5, 0, 9),
        (2, 600, 1, 3),
    ]:
        args = [guarded(array) for array in (whole(batch, m, k), whole(n, k), whole(n))]
        assert_same(program(*args), layer(*args))
    assert counts["compiles"] == len(program.kernels) == 1


def test_new_sizes_cost_a_handful_of_compiles_and_change_no_bit(counts):
    def layer(x, w, k):
        return x[k:] @ w * (k + 2)

    rng = np.random.default_rng(0)
    fused, calls = strict(layer), []
    for k in range(30):
        calls.append(
            (
                rng.standard_normal((80 + 2 * k, 300 + k), "f4"),
                rng.standard_normal((300 + k, 140 + k), "f4"),
                k,
            )
        )
    results = [fused(*args) for args in calls]
    assert counts["compiles"] <= 5
    for args, result in list(zip(calls, results, strict=True))[9::10]:
        assert_same(strict(layer).compile(*args)(*args), result)


@contextlib.contextmanager
def threads_limited_to(count):
    before = threads._chosen
    plait.set_num_threads(count)
    try:
        yield
    finally:
        threads._chosen = before
        threads.connect()


@pytest.mark.host
def test_the_number_of_threads_changes_no_bit():
    a, b = np.random.default_rng(0).standard_normal((2, 400, 400), "f4")
    fused, results = strict(np.matmul), []
    for count in (1, 3):
        with threads_limited_to(count):
            results.append(fused(a, b))
    assert_same(*results)


def test_a_hit_on_disk_traces_no_library_kernel(counts, monkeypatch):
    expected = strict(lambda x, w: x @ w + 1)(X, W)
    compiler.clear_memory()
    monkeypatch.setattr(fusions, "trace_kernel", None)
    assert_same(strict(lambda x, w: x @ w + 1)(X, W), expected)
    assert (counts["compiles"], counts["disk_hits"]) == (1, 1)


def test_a_program_shows_its_product():
    first = strict(fn := lambda x, w: (x @ w).sum(0)).compile(X, W)
    texts = [first.source(stage) for stage in ("graph", "loops", SOURCE, MACHINE_CODE)]
    assert len(first.kernels) == 2
    assert "contract(" in texts[0] and "contract(" in first.kernels[0].source("graph") and "fma" in texts[1]
    assert texts[1] == strict(fn).compile(X, W).source("loops")


@pytest.mark.parametrize("terms", [8192, 9001])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_a_long_sum_with_a_small_result_is_cut_into_parts(terms, dtype):
    def covariance(x):
        return x.T @ x[:, ::-1] / 2

    x = guarded(np.sign(whole(terms, 12, dtype=dtype)))
    assert "GEMM with batch=(16,), m=12, n=12" in strict(covariance).explain(x)
    assert_same(strict(covariance)(x), covariance(x))


def test_the_parts_of_a_long_symmetric_product_are_mirrored():
    def covariance(x):
        return (y := x - 1).T @ y

    x = guarded(whole(8200, 150))
    assert all(word in strict(covariance).explain(x) for word in ("batch=(16,), m=150", "symmetric"))
    assert_same(strict(covariance)(x), covariance(x))


@pytest.mark.parametrize(
    ("fn", "symmetric"),
    [
        (lambda x: (x @ x.mT - x[:, :, :1] * 2, x @ x.mT > x[:, None, :, 0]), True),
        (lambda x: np.dot(x[0, 1:].astype("f2"), x[0, 1:].astype("f2").T), True),
        (lambda x: x[0, 1:] @ x[0, :-1].T, False),
        (lambda x: x[0, :-1] @ x[0].T, False),
        (lambda x: x @ x[0].T, False),
    ],
)
def test_a_matrix_times_its_transpose_is_mirrored_before_its_epilogue(fn, symmetric):
    x = guarded(whole(2, 300, 70))
    assert ("symmetric" in strict(fn).explain(x)) == symmetric
    assert_same(strict(fn)(x), fn(x))


LARGE = whole(1100, 2100)


@pytest.mark.parametrize(
    ("fn", "steps"),
    [
        (lambda x: x[:256] @ x[:256].T, "syrk"),
        (lambda x: np.einsum("ki,kj->ij", *[x.reshape(-1, 300)[5:, 7:]] * 2), "syrk"),
        (lambda x: x[:256] @ x[1:257].T, "GEMM"),
        (lambda x: x[:256, ::2] @ x[:256, ::2].T, "GEMM"),
        (lambda x: x[:256, :256] @ x[:256, :256].T, "GEMM"),
        (lambda x: x[:256] @ x[:256].T + 1, "GEMM"),
        (lambda x: x[:1, :1100] @ x, "gemv"),
        (lambda x: np.sign((x[:, 0] % 2) @ x)[:1100] @ x * 2, "plain gemv plain gemv plain"),
        (lambda x: x[1:] @ x[0], "plain"),
        (lambda x: np.sign(x @ x[0]) @ x, "plain"),
        (lambda x: (y := x.reshape(-1, 275)).T @ y, "syrk"),
        (lambda x: (x @ x[0], x.sum(1)), "plain"),
    ],
)
@pytest.mark.host
def test_blas_is_called_where_it_is_faster_and_no_kernel_needs_the_cores(fn, steps):
    assert methods(fn, LARGE) == steps.split()
    program = strict(fn).compile(LARGE)
    assert len(program.kernels) == steps.count("plain") + steps.count("GEMM")
    assert_same(program(LARGE), fn(LARGE))


@pytest.mark.parametrize(
    "fn",
    cases(
        """
        np.maximum(x @ v, 0) + v[:1100]
        v[None] @ x.T * 2
        """,
        "x, v",
    ),
)
def test_a_large_matrix_by_a_vector_beside_other_work_is_a_gemm(fn):
    def both(x, v, other):
        return fn(x, v), other + 1

    args = LARGE, whole(2100), whole(40_000)
    assert sorted(methods(both, *args)) == ["GEMM", "plain"]
    assert_same(strict(both)(*args), both(*args))


def test_a_chain_of_products_with_a_vector_shares_its_kernels(counts):
    def chain(x, weights):
        for w in weights:
            x = x + np.sign(w @ x)
        return x

    args = whole(256), [whole(256, 256, seed=k) for k in range(6)]
    assert_same(strict(chain)(*args), chain(*args))
    assert counts["compiles"] == 1


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.host
def test_the_next_block_of_a_factor_is_prefetched_and_never_read(order):
    args = guarded(whole(70, 600)), guarded(np.asarray(whole(600, 150), order=order))
    program = strict(np.matmul).compile(*args)
    assert "next_block" in program.source("loops")
    assert_same(program(*args), np.matmul(*args))


def test_a_few_columns_become_rows_if_the_other_factor_lies_by_columns():
    def gradient(x, d):
        return x.T @ d - d[0]

    args = guarded(whole(50, 70)), guarded(whole(50, 10))
    assert "m=10, n=70" in strict(gradient).explain(*args)
    assert_same(strict(gradient)(*args), gradient(*args))


@pytest.mark.host
def test_blas_gets_no_more_threads_than_plait_may_use():
    from threadpoolctl import threadpool_info  # a machine with a GPU need not have it

    seen = []

    class Watched(np.ndarray):
        def __matmul__(self, other):
            seen.extend(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
            return np.asarray(self) @ other

    before = threadpool_info()
    with threads_limited_to(1):
        assert_same(blas.product((24,), W.view(Watched), BIAS), W @ BIAS)
    assert set(seen) <= {1}
    assert threadpool_info() == before


def with_library_call(function, results):
    """A function that calls `function` between two kernels."""

    def traced(x):
        operands = [(x * 2)[::-1, 1:], x[:0]]
        if current() is None:  # after an error in the plan, the plain function is run
            return function(*operands)
        a, b = call_library(current(), Library("test", function), operands, results)
        return a.T + 1, b, x[:0] + 1

    return strict(traced)


def test_a_library_call_stands_between_kernels():
    results = [((24, 39), W.dtype), ((), np.dtype("i8"))]
    fused = with_library_call(lambda x, empty: (np.asfortranarray(np.sort(x)), empty.size), results)
    assert "2 kernels and 1 library call" in fused.explain(W)
    assert_same(fused(W), (np.sort((W * 2)[::-1, 1:]).T + 1, np.array(0), W[:0]))
    with pytest.raises(plait.TraceError, match="a library call should give"):
        with_library_call(lambda x, empty: (x[1:], 0), results)(W)


def test_a_library_call_on_a_stream_and_in_a_profile():
    fused = strict(lambda x: x @ x[0] + 1)
    with plait.profile(), plait.Stream("cpu") as stream:
        assert_same(fused(stream.put(LARGE)).result().numpy(), LARGE @ LARGE[0] + 1)


def test_on_the_simulator():
    def fn(x, w, b):
        return (x[1:, :, 2:] @ w[:1:-1] + b).max(0)

    assert_same(strict(fn).on("sim")(X, W, BIAS), fn(X, W, BIAS))


def test_a_deep_network_compiles_each_layer_once(counts):
    def network(x, w):
        for _ in range(200):
            x = np.sign(x @ w + 0.5)
        return x

    x, w = whole(20, 20), whole(20, 20, seed=1)
    assert_same(strict(network)(x, w), network(x, w))
    assert counts["compiles"] == 1


# Random programs


def strided(rng, shape, dtype):
    """Whole numbers in a random order of axes, some reversed, stepped or broadcast, against a guard page."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 1, 1, -1, 2, 0]) for _ in shape]
    extents = [n * abs(step) if step else 1 for n, step in zip(shape, steps, strict=True)]
    base = whole(*[extents[axis] for axis in order], dtype=dtype, seed=rng.getrandbits(16))
    view = base.transpose(np.argsort(order))[(..., *[slice(None, None, step or 1) for step in steps])]
    return np.broadcast_to(guarded(view, rng.random() < 0.5), shape)


def random_product(rng):
    """A function of two arrays, and their shapes."""
    extent = dict(zip("ijk", rng.choices([1, 3, 17, 24, 40, 67], k=3), strict=True))
    extent |= {label: rng.choice([1, 2, 3]) for label in "abcd"}
    kind = rng.choice(["matmul", "tensordot", "einsum"])
    if kind == "matmul":
        batches = [[rng.choice([1, extent[label]]) for label in "ab"[rng.randrange(3) :]] for _ in "ab"]
        return np.matmul, (*batches[0], extent["i"], extent["k"]), (*batches[1], extent["k"], extent["j"])
    left, right = ["i", "k"], ["j", "k"]
    for label in "abcd":
        for side in rng.choice([(), (left,), (right,), (left, right)]):
            side.append(label)
    left, right = rng.sample(left, len(left)), rng.sample(right, len(right))
    shapes = [tuple(extent[label] for label in side) for side in (left, right)]
    if kind == "tensordot":
        axes = [[side.index(label) for label in left if label in right] for side in (left, right)]
        return (lambda a, b: np.tensordot(a, b, axes)), *shapes
    kept = [label for label in sorted({*left, *right} - {"k"}) if label in "ij" or rng.random() < 0.7]
    text = f"{''.join(left)},{''.join(right)}->{''.join(rng.sample(kept, len(kept)))}"
    return (lambda a, b: np.einsum(text, a, b)), *shapes


MOST = 10_000 if COMPILED == "cuda-emu" else np.inf  # elements of a factor


def random_step(rng, y):
    """A function of the last value and of another array, and that array's shape."""
    side = tuple(rng.choice([1, n]) for n in y.shape[rng.randrange(y.ndim + 1) :])
    order, axis = rng.sample(range(y.ndim), y.ndim), rng.randrange(y.ndim)
    steps = [
        lambda y, z: y + z,
        lambda y, z: np.where(z > 0, y, -z),
        lambda y, z: np.maximum(y, z * 2 + 1),
        lambda y, z: y.astype("f8") / 4,
        lambda y, z: y.transpose(order),
        lambda y, z: y.reshape(*y.shape[: axis // 2], -1, *y.shape[axis + 1 :]),
        lambda y, z: y - y.max(axis, keepdims=True),
        lambda y, z: np.flip(y, axis),
        lambda y, z: np.sign(y) @ np.sign(y).mT if y.ndim > 1 and y.shape[-2] < 100 and y.size < MOST else y,
    ]
    return rng.choice(steps), side


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_products_with_random_strides_and_neighbours(seed):
    rng = random.Random(seed)
    product, *shapes = random_product(rng)
    dtypes = rng.choice([("f4", "f4")] * 4 + [("f8", "f8"), ("f4", "i1"), ("f2", "f4"), ("i4", "i2")])
    args = [strided(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    before = [rng.choice([lambda x: x, lambda x: x, lambda x: x * 2, lambda x: x % 2 + 1]) for _ in args]
    steps = []

    def function(a, b, *sides):
        values = [product(before[0](a), before[1](b))]
        for step, side in zip(steps, sides, strict=True):
            values.append(step(values[-1], side))
        return values

    for _ in range(rng.randrange(6)):
        step, shape = random_step(rng, function(*args)[-1])
        steps.append(step)
        args.append(strided(rng, shape, "f4"))
    picks = [k for k in range(len(steps)) if rng.random() < 0.3] + [-1]

    def picked(*args):
        values = function(*args)
        return [values[k] for k in picks]

    assert_same(strict(picked)(*args), picked(*args))


@plait.kernel("(m,n)->(m,n),(m,n)")
def accumulate(x, total, negated):
    tile = pl.load(x, (0, 0), (12, 12))
    pl.store(total, (0, 0), pl.load(total, (0, 0), (12, 12)) + tile)
    pl.store(negated, (0, 0), -tile[:6])


def updated(a, b):
    total = b.copy("F")
    accumulate(a, total, np.zeros_like(a))
    return total


LINKS = [
    lambda a, b: a @ b % 5,
    lambda a, b: np.sign(a) @ np.sign(b),
    lambda a, b: (a + b) % 7,
    lambda a, b: np.maximum(a, b),
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: a.reshape(3, 4, 12).swapaxes(0, 1).reshape(12, 12),
    lambda a, b: np.minimum(a, b.max(0)),
    lambda a, b: np.broadcast_to(a.sum() % 3, (12, 12)),
    lambda a, b: np.sign(a @ b[0]) + b,
    lambda a, b: accumulate(a)[1],
    updated,
]


@pytest.mark.parametrize("seed", range(EXAMPLES // 2))
def test_random_networks_of_products_reductions_and_kernels(seed):
    rng = random.Random(seed)
    links = [(rng.choice(LINKS), -rng.randint(1, min(k, 4)), rng.randrange(k)) for k in range(2, 12)]
    picks = [*rng.sample(range(12), 2), -1]

    def network(*values):
        for link, first, second in links:
            values += (link(values[first], values[second]),)
        return [values[k] for k in picks]

    args = [strided(rng, (12, 12), "f4") for _ in range(2)]
    assert_same(strict(network)(*args), network(*args))


def test_a_kernel_updates_a_temporary_in_its_own_order_and_leaves_its_source():
    def fn(x):
        return (y := x * 2), updated(x, y), y.sum(0)

    assert agree(fn, whole(12, 12), how=compiled)
    assert "the kernel accumulate()" in strict(fn).explain(whole(12, 12))

"""A softmax between two products runs as flash attention, with NumPy's results."""

import math
import os
import random
import tracemalloc

import numpy as np
import pytest
from fusing import assert_same, strict
from guard_pages import guarded
from ml_dtypes import bfloat16

import plait
from plait import compiler

INF, NAN = np.inf, np.nan
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def normal(*shape, seed=0):
    return guarded(np.random.default_rng([seed, *shape]).standard_normal(shape, "f4"))


def softmax(s, axis=-1):
    e = np.exp(s - s.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def check(fn, *args, kernels=1, tolerance=2e-5):
    fused = strict(fn)
    text = fused.explain(*args)
    assert text.count("flash attention") == 1
    assert kernels in (None, text.count("\nkernel"))
    result, expected = fused(*args), fn(*args)
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result.astype("f8"), expected.astype("f8"), tolerance, tolerance, strict=True)


Q, K, V = normal(2, 3, 70, 20), normal(2, 3, 210, 20), normal(2, 3, 210, 12)
CAUSAL = np.tri(70, 210, 30, bool)


def log_sum_exp(s):
    top = s.max(-1, keepdims=True)
    return np.log(np.exp(s - top).sum(-1, keepdims=True)) + top


def in_place(s):
    s = s * 1.0
    s -= s.max(-1, keepdims=True)
    np.exp(s, out=s)
    s /= s.sum(-1, keepdims=True)
    return s


SPELLINGS = {
    "plain": lambda s, v: softmax(s) @ v,
    "new axes": lambda s, v: (e := np.exp(s - np.amax(s, -1)[..., None])) / np.sum(e, -1)[..., None] @ v,
    "written twice": lambda s, v: (
        np.exp(s - s.max(3)[..., None]) / np.exp(s - s.max(3)[..., None]).sum(3)[..., None] @ v
    ),
    "reciprocal": lambda s, v: 1 / (e := np.exp(s - s.max(-1, keepdims=True))).sum(-1, keepdims=True) * e @ v,
    "initial": lambda s, v: (e := np.exp(s - s.max(-1, None, True, -INF))) / e.sum(-1, keepdims=True) @ v,
    "divided last": lambda s, v: (e := np.exp(s - s.max(-1, keepdims=True))) @ v / e.sum(-1, keepdims=True),
    "no maximum": lambda s, v: np.exp(s) / np.exp(s).sum(-1, keepdims=True) @ v,
    "log-sum-exp": lambda s, v: np.exp(s - log_sum_exp(s)) @ v,
    "log-softmax": lambda s, v: (
        np.exp((x := s - s.max(-1, keepdims=True)) - np.log(np.exp(x).sum(-1, keepdims=True))) @ v
    ),
    "in place": lambda s, v: in_place(s) @ v,
    "transposed": lambda s, v: (v.mT @ softmax(s.mT, -2)).mT,
    "einsum": lambda s, v: np.einsum("bhqk,bhkd->bqhd", softmax(s), v),
    "in float64": lambda s, v: softmax(s.astype("f8")).astype("f4") @ v,
    "promoted": lambda s, v: softmax(s / np.sqrt(20)) @ v,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    check(lambda q, k, v: SPELLINGS[name](q @ k.mT / math.sqrt(20), v), Q, K, V)


MASKS = {
    "where": (lambda s, m: np.where(m, s, -INF), CAUSAL),
    "negated": (lambda s, m: np.where(~m, -1e9, s), CAUSAL),
    "added": (lambda s, m: s + m, np.where(CAUSAL, 0, -INF).astype("f4")),
    "large": (lambda s, m: s + (1 - m) * -1e4, CAUSAL.astype("f4")),
    "least": (lambda s, m: s + m, np.where(CAUSAL, 0, np.finfo("f4").min).astype("f4")),
    "padding": (lambda s, m: np.where(m[:, None, None], s, -INF), np.arange(210) >= np.array([[0], [200]])),
    "positions": (
        lambda s, m: np.where(m[:70, None] + 9 >= m, s - 0.1 * abs(m[:70, None] - m), -INF),
        np.arange(210, dtype="f4"),
    ),
    "capped": (lambda s, m: np.where(m, 5 * np.tanh(s / 5), -INF), CAUSAL),
    "constant": (lambda s, m: np.where(np.tril(np.ones((70, 210), bool)), s, -INF), CAUSAL),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_with_values_that_are_not_finite(name):
    apply, mask = MASKS[name]

    def attention(q, k, v, mask):
        return softmax(apply(q @ k.mT * 0.2, mask)) @ v

    q, k, v = (guarded(x, at_end=False) for x in (Q, K, V))
    check(attention, q, k, v, guarded(mask))
    # Keys that no query sees still reach the result, as 0 * inf or inf - inf.
    v[0, 0, 205, 3], v[0, 1, 1, 4], v[0, 2, 50, 5], k[1, 0, 209, 0], k[1, 1, 150, 0] = (
        INF,
        -INF,
        NAN,
        NAN,
        1e30,
    )
    q[1, 2, 5, 5], q[1, 2, 69, 0] = INF, NAN
    check(attention, q, k, v, mask)


def test_rows_of_infinities():
    bias = np.zeros((70, 210), "f4")
    bias[:3], bias[1, -1], bias[2, 0], bias[3, 100], bias[4, 7], bias[5] = (
        -INF,
        0,
        0,
        INF,
        NAN,
        np.finfo("f4").min,
    )
    result = strict(fn := lambda q, k, v, bias: softmax(q @ k.mT + bias) @ v)(Q, K, V, bias)
    assert np.isnan(result[..., [0, 3, 4], :]).all()
    assert_same(result[..., 1:3, :], V[..., [-1, 0], :])
    check(fn, Q, K, V, bias)


def test_a_weight_that_underflows_only_in_the_end_makes_nan_of_infinity():
    q, k, v = np.ones((8, 2), "f4"), np.zeros((400, 2), "f4"), np.ones((400, 3), "f4")
    k[150], k[399], v[0, 0], v[399, 1] = 30, 60, INF, INF
    check(fn := lambda q, k, v: softmax(q @ k.T) @ v, q, k, v)
    assert_same(strict(fn)(q, k, v)[0], np.array([NAN, INF, 1], "f4"))


def test_values_near_overflow_and_logits_near_ten_billion():
    check(fn := lambda q, k, v: softmax(q @ k.mT) @ v, Q * 0, K, np.full_like(V, 1e38))
    check(fn, np.round(Q) * 2**16, np.round(K) * 2**15, V)


def test_a_softmax_without_a_maximum_overflows_as_written():
    q = Q.copy()
    q[0, 0, 0] *= 1000
    check(lambda q, k, v: SPELLINGS["no maximum"](q @ k.mT / 4, v), q, K, V)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f2", 4e-3), ("f8", 1e-13)])
def test_dtypes(dtype, tolerance):
    check(
        lambda q, k, v: softmax(q @ k.mT / 4) @ v, *[x.astype(dtype) for x in (Q, K, V)], tolerance=tolerance
    )


SHAPES = [
    (9, 33, 2, 1),
    (300, 96, 64, 64),
    (20, 40, 300, 270),
    (1, 200, 300, 70),
    (3, 300, 9, 5),
    (2, 2, 2, 2),
    (1, 70, 8, 1),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(shape):
    m, n, d, columns = shape
    check(
        lambda q, k, v: softmax(q @ k.T / d**0.5) @ v, normal(m, d), normal(n, d), normal(n, columns, seed=1)
    )


def test_grouped_heads_by_broadcasting_and_by_repeating():
    q = normal(2, 6, 70, 20)
    check(lambda q, k, v: softmax(q.reshape(2, 3, 2, 70, 20) @ k[:, :, None].mT) @ v[:, :, None], q, K, V)
    check(lambda q, k, v: softmax(q @ k.repeat(2, 1).mT) @ np.repeat(v, 2, axis=-3), q, K, V)


def test_heads_that_are_merged_and_split_around_a_mask():
    def attention(q, k, v, mask):
        scores = (q.reshape(6, 70, 20) @ k.reshape(6, 210, 20).mT).reshape(2, 3, 70, 210) + mask
        return softmax(scores.reshape(6, 70, 210)) @ v.reshape(6, 210, 12)

    check(attention, Q, K, V, normal(2, 1, 70, 210))


def test_a_transformer_block_copies_nothing():
    def block(x, w, out):
        q, k, v = (x @ w).reshape(2, 70, 3, 4, 8).transpose(2, 0, 3, 1, 4)
        heads = softmax(q @ k.mT / 8) @ v
        return x + heads.transpose(0, 2, 1, 3).reshape(2, 70, 32) @ out

    check(block, normal(2, 70, 32), normal(32, 96) / 4, normal(32, 32), kernels=3)


@pytest.mark.parametrize(
    "fn",
    [
        lambda s, v: ((p := softmax(s)) @ v, p),
        lambda s, v: (softmax(s) @ v, s.sum()),
        lambda s, v: (softmax(s, -2) @ v,),
        lambda s, v: ((e := np.exp(s - s.max(-1, keepdims=True))) / e.sum(-2, keepdims=True) @ v,),
        lambda s, v: (np.exp(s - s.max(-1, keepdims=True)) / np.exp(s).sum(-1, keepdims=True) @ v,),
        lambda s, v: (softmax(s + s[..., ::-1]) @ v,),
        lambda s, v: (softmax(s - s.mean(-2, keepdims=True)) @ v,),
        lambda s, v: (softmax(s) @ s.mT,),
    ],
)
def test_what_only_looks_like_attention(fn):
    fused = strict(lambda q, k, v: fn(q @ k.mT / 4, v))
    assert "flash" not in fused.explain(Q, K, V)
    for result, expected in zip(fused(Q, K, V), fn(Q @ K.mT / 4, V), strict=True):
        np.testing.assert_allclose(result, expected, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("half", ["f2", bfloat16])
def test_weights_that_are_rounded_on_purpose_stay_rounded(half):
    result = strict(lambda q, k, v: softmax(q @ k.mT).astype(half) @ v)(Q, K, np.eye(210, dtype="f4"))
    assert_same(result, result.astype(half).astype("f4"))
    np.testing.assert_allclose(result, softmax(Q @ K.mT), 2**-7, 1e-7)


def test_an_exponential_that_is_widened_on_purpose_stays_wide():
    def attention(q, k, v):
        e = np.exp(((s := q @ k.mT) - s.max(-1, keepdims=True)).astype("f8"))
        return e / e.sum(-1, keepdims=True) @ v

    args = np.round(Q), np.round(K), V
    np.testing.assert_allclose(strict(attention)(*args), attention(*args), 1e-12, 1e-12, strict=True)


def test_float16_without_a_maximum_overflows_as_written():
    q, k = np.full((20, 4), 3, "f2"), np.ones((30, 4), "f2")
    assert np.isnan(strict(lambda q, k: SPELLINGS["no maximum"](q @ k.T, k))(q, k)).all()


@pytest.mark.parametrize("queries", [1, 20])
def test_a_long_row_of_equal_weights_keeps_five_digits(queries):
    keys = np.zeros((2**15, 4), "f4")
    np.testing.assert_allclose(plait.attention(keys[:queries], keys, keys + 0.1), 0.1, 1e-5)


def test_very_many_tiny_heads_are_two_products():
    q, fused = normal(300, 6, 8), strict(fn := lambda q: softmax(q @ q.mT) @ q)
    assert "flash" not in fused.explain(q)
    np.testing.assert_allclose(fused(q), fn(q), 2e-5, 2e-5, strict=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("PLAIT_TEST_EXAMPLES", "120")) // 15))
def test_random_shapes_layouts_and_masks(seed):
    rng = random.Random(seed)
    heads, m, n = rng.choice([1, 2, 5]), rng.choice([1, 2, 3, 8, 17, 130]), rng.choice([9, 64, 96, 290])
    d, columns = rng.choice([2, 16, 40, 100]), rng.choice([1, 7, 64, 70])

    def array(*shape):
        order = rng.sample(range(3), 3)
        x = normal(*[shape[axis] for axis in order], seed=rng.getrandbits(16)).transpose(np.argsort(order))
        return np.flip(x, rng.randrange(3)) if rng.random() < 0.3 else x

    def shared(extent):
        return rng.choice([1, extent])

    q, k, v = array(heads, m, d), array(shared(heads), n, d), array(shared(heads), n, columns)
    mask = array(shared(heads), shared(m), n)
    mask[..., rng.randrange(n) : rng.randrange(2 * n)] = -5
    v[0, rng.randrange(n), 0] = rng.choice([0, 0, INF, NAN])
    apply = rng.choice(
        [
            lambda s, mask: s + mask,
            lambda s, mask: np.where(mask > -1, s, -INF),
            lambda s, mask: (
                s + np.where(mask > -1, 0, -1e5).astype("f4") * (mask.max(-1, keepdims=True) > -1)
            ),
        ]
    )
    spelling = SPELLINGS[rng.choice(["plain", "divided last", "transposed", "promoted"])]

    def attention(q, k, v, mask):
        return spelling(apply(q @ k.mT / d**0.5, mask), v) * 2 + q[..., :1]

    check(attention, q, k, v, mask, kernels=None)


def test_one_program_takes_every_size():
    def attention(q, k, v):
        return softmax(q @ k.mT) @ v

    program = strict(attention).compile(*[plait.Spec((None, None, None), "float32")] * 3)
    assert len(program.kernels) == 1
    for heads, m, n, d, columns in [(2, 70, 100, 70, 80), (1, 1, 1, 1, 1), (0, 3, 3, 3, 3), (2, 5, 6, 0, 7)]:
        args = normal(heads, m, d), normal(heads, n, d), normal(heads, n, columns, seed=1)
        np.testing.assert_allclose(program(*args), attention(*args), 1e-4, 1e-4, strict=True)


def test_new_lengths_cost_a_handful_of_compiles_and_change_no_bit():
    compiler.clear_memory()
    compiler.counts.clear()
    calls = [(normal(4, n, 16), normal(4, n, 16, seed=1), normal(4, n, 16, seed=2)) for n in range(180, 200)]
    results = [plait.attention(*args, causal=True) for args in calls]
    assert compiler.counts["compiles"] <= 4
    assert_same(plait.attention.compile(*calls[12], causal=True)(*calls[12], causal=True), results[12])


def test_decoding_takes_every_length_in_one_program():
    q, cache = normal(8, 1, 16), normal(2, 2, 300, 16)
    program = plait.attention.compile(q, *[plait.Spec((2, None, 16), "float32")] * 2)
    for length in (1, 7, 300):
        k, v = cache[:, :, :length].copy()
        expected = softmax(q @ k.repeat(4, 0).mT / 4) @ v.repeat(4, 0)
        np.testing.assert_allclose(program(q, k, v), expected, 2e-5, 2e-5, strict=True)


def test_one_causal_program_takes_every_pair_of_lengths():
    program = plait.attention.compile(*[plait.Spec((2, None, 16), "float32")] * 3, causal=True)
    for m, n in [(70, 200), (1, 9), (9, 3), (130, 130), (0, 4)]:
        q, k, v = normal(2, m, 16), normal(2, n, 16, seed=1), normal(2, n, 16, seed=2)
        expected = softmax(np.where(np.tri(m, n, n - m, bool), q @ k.mT / 4, -INF)) @ v
        np.testing.assert_allclose(program(q, k, v, causal=True), expected, 2e-5, 2e-5, strict=True)
    assert len(program.kernels) == 1


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.large
def test_memory_is_linear_in_the_length(causal):
    q = normal(4096, 16)
    tracemalloc.start()
    try:
        plait.attention.compile(q, q, q, causal=causal)  # the compiler's own memory does not count
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        plait.attention(q, q, q, causal=causal)
        assert tracemalloc.get_traced_memory()[1] - before < 4096 * 4096 // 4
    finally:
        tracemalloc.stop()


def test_the_function_takes_lists():
    q, k, v = np.zeros((1, 4)), np.ones((3, 4)), [[1.0], [2.0], [6.0]]
    np.testing.assert_allclose(plait.attention(q, k, v, [[True, False, True]]), [[3.5]])


def test_the_function_that_comes_with_plait():
    q, mask = normal(2, 6, 70, 20), normal(2, 1, 1, 210) > -1
    k, v = K.repeat(2, 1), V.repeat(2, 1)
    expected = softmax(np.where(np.tri(70, 210, 140, bool) & mask, q @ k.mT * 0.3, -INF)) @ v
    for result in (
        plait.attention(q, K, V, mask, causal=True, scale=0.3),
        plait.attention(q, K, V, np.where(mask, 0, -INF), causal=True, scale=0.3),
        strict(lambda *args: plait.attention(*args, causal=True, scale=0.3))(q, K, V, mask),
    ):
        np.testing.assert_allclose(result, expected, 2e-5, 2e-5, strict=True)
    halves = [x.astype(bfloat16) for x in (Q, K, V)]
    result = plait.attention(*halves)
    wide = [x.astype("f4") for x in halves]
    assert result.dtype == bfloat16
    np.testing.assert_allclose(
        result.astype("f4"), softmax(wide[0] @ wide[1].mT / 20**0.5) @ wide[2], 4e-3, 1e-5
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((normal(4, 5, 20), K[0], V[0]), "4 heads of queries cannot share 3"),
        ((Q, K[..., :5], V), "as many features"),
        ((Q, K, V[..., :3, :]), "as many positions"),
        ((Q[0, 0, 0], K, V), "at least two axes"),
        ((np.ones((3, 3), int),) * 3, "takes floats"),
    ],
)
def test_mistakes_in_its_arguments(args, message):
    with pytest.raises(ValueError, match=message):
        plait.attention(*args)
